"""What passes on the side channel. A session is one pairing of a decode engine with a prefill engine.

    decode engine -> prefill engine   Hello, then Pull, Renew and Cancel; Progress and Done come back
    prefill engine -> its ranks       Pair, then Send and Cancel; Progress and Done come back
    prefill rank -> decode rank       Link, then Scatter, Verify and Seal
    decode engine -> its ranks        Admit, then Fence
    anyone -> prefill engine          Release

Hello, Pair, Scatter, Verify, Seal, Admit and Fence get Ready, and Link gets Inbox. Any may get Refused.
"""

from msgspec import Struct

from atomlike.kv_transfer.transports import Region
from atomlike.protocol.cache_spec import PoolLayout
from atomlike.protocol.kv_connector import BlockSpan

LAYOUT_VERSION = 1  # of tickets, of these messages, and of what a PoolLayout means


class Identity(Struct, frozen=True, kw_only=True):
    """What peers must agree on. Block size and parallel sizes may differ."""

    layout_version: int
    kv_connector: str
    protocol: str
    dtype: str
    kv_cache_dtype: str
    model: str  # the checkpoint's fingerprint


class Rank(Struct, frozen=True, kw_only=True):
    """A rank's endpoint. The lists have an entry per cache group."""

    host: str  # as peers are told
    port: int
    place: str  # processes in the same place reach it at `bound_host`
    bound_host: str
    layouts: list[PoolLayout]
    pools: list[Region | None]  # None: to be filled through the inbox
    scatters: bool  # whether it will copy from an inbox to its pools
    protocol: str = ""  # the one that Mooncake really uses; empty for other connectors
    nics: list[str] = []  # empty unless the protocol is RDMA


class Message(Struct, frozen=True, tag=True):
    pass


class Ready(Message, frozen=True):
    pass


class Refused(Message, frozen=True):
    reason: str


class Hello(Message, frozen=True):
    identity: Identity
    engine_id: str  # of the prefill that is expected
    session: str
    receivers: list[Rank]
    checksum: bool


class Pull(Message, frozen=True):
    key: int  # decode's own name for the transfer
    transfer_id: str
    spans: list[BlockSpan]


class Renew(Message, frozen=True):
    """Answered with Done for each transfer that prefill no longer knows."""

    transfer_ids: dict[int, str]  # by key


class Cancel(Message, frozen=True):
    key: int


class Progress(Message, frozen=True):
    pass


class Done(Message, frozen=True):
    """The writer's word that it will not touch this transfer's blocks again."""

    key: int
    nbytes: int = 0
    error: str | None = None


class Release(Message, frozen=True):
    transfer_id: str


class Pair(Message, frozen=True):
    session: str
    senders: list[Rank]
    receivers: list[Rank]
    checksum: bool


class Send(Message, frozen=True):
    key: int
    length: int
    held: list[BlockSpan]
    wanted: list[BlockSpan]


class Link(Message, frozen=True):
    """A prefill rank writes only while its link is open, and so its closing is proof that it has stopped."""

    session: str


class Inbox(Message, frozen=True):
    region: Region


class Scatter(Message, frozen=True):
    """Copy from the inbox to a pool. Offsets and lengths are little-endian int64."""

    group: int
    offsets: bytes
    lengths: bytes
    seal: bytes


class Verify(Message, frozen=True):
    group: int
    offsets: bytes
    lengths: bytes
    checksum: int


class Seal(Message, frozen=True):
    """Has this value, written after the data and by the same path, reached the end of the inbox?"""

    seal: bytes
    reached: dict[int, int] = {}  # by cache group: how far into the pool the data went


class Admit(Message, frozen=True):
    session: str


class Fence(Message, frozen=True):
    """Take no more links for the session, and answer when all that it has have closed."""
