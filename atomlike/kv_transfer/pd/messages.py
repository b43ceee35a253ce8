"""P/D's messages on the side channel.

A session is one pairing of a decode engine with a prefill engine. Within it, a link is the connection from
one prefill rank to one decode rank.

    decode engine -> its ranks        AdmitSession, then FenceSession
    decode engine -> prefill engine   Hello, then PullTransfer, RenewLeases and CancelTransfer
    prefill engine -> its ranks       StartSession, then SendTransfer and CancelTransfer
    prefill rank -> decode rank       OpenLink, then Scatter, VerifyChecksum and AwaitSeal
    anyone -> prefill engine          ReleaseLease

A transfer is answered with TransferProgress and then TransferDone, and OpenLink with LinkOpened. Hello, the
three session messages and the rest of a link's messages are answered with Ack. Any may get Refused.

A transport may report a write as complete while it is still on its way. So after its data the sender writes a
seal, a random value, to the end of the receiver's staging buffer. Once the receiver sees the seal, the data
has arrived too.

Peers may run different releases, so tags and field names on the wire must not change with the names here.
tests/kv_transfer/test_wire_format.py holds them.
"""

from msgspec import Struct, field

from atomlike.kv_transfer.channel import Dialect, Message
from atomlike.kv_transfer.transports import MemoryRegion
from atomlike.protocol.cache_spec import PoolLayout
from atomlike.protocol.kv_connector import BlockSpan

LAYOUT_VERSION = 1  # This versions the tickets, these messages, and the meaning of a PoolLayout.


class PeerIdentity(Struct, frozen=True, kw_only=True):
    """What peers must agree on. Block size and parallel sizes may differ."""

    layout_version: int
    kv_connector: str
    protocol: str
    dtype: str
    kv_cache_dtype: str
    model: str  # the checkpoint's fingerprint


class RankEndpoint(Struct, frozen=True, kw_only=True):
    """How to reach one rank and its pools. `layouts` and `pools` have an entry per cache group."""

    host: str  # the address that peers are given
    port: int
    network_id: str = field(name="place")  # Processes with the same id connect to `bound_host` instead.
    bound_host: str
    layouts: list[PoolLayout]
    pools: list[MemoryRegion | None]  # None for a pool that must be filled through the staging buffer
    can_scatter: bool = field(name="scatters")  # whether it will copy from a staging buffer to its pools
    protocol: str = ""  # the one that Mooncake really uses; empty for other connectors
    nics: list[str] = []  # empty unless the protocol is RDMA


class PDMessage(Message, frozen=True):
    pass


DIALECT = Dialect("P/D", b"atomlike-pd", LAYOUT_VERSION, PDMessage)


class Ack(PDMessage, frozen=True, tag="Ready"):
    """The last message was accepted and carried out."""


class Hello(PDMessage, frozen=True, tag="Hello"):
    """Start a session. Prefill answers once a trial write has reached each decode rank that it will write."""

    identity: PeerIdentity
    engine_id: str  # the id in the ticket, which no longer matches if prefill has restarted
    session: str
    receivers: list[RankEndpoint]
    checksum: bool


class PullTransfer(PDMessage, frozen=True, tag="Pull"):
    """Write the prompt that is held under `transfer_id` into these blocks of decode's."""

    key: int  # decode's own name for the transfer
    transfer_id: str
    spans: list[BlockSpan]


class RenewLeases(PDMessage, frozen=True, tag="Renew"):
    """Keep holding these prompts. Prefill answers with TransferDone for each one that it no longer holds."""

    transfer_ids: dict[int, str]  # by key


class CancelTransfer(PDMessage, frozen=True, tag="Cancel"):
    """Stop after the batch that is being written. TransferDone still follows."""

    key: int


class TransferProgress(PDMessage, frozen=True, tag="Progress"):
    """A batch has been written. This keeps decode's watchdog from giving up on a long transfer."""


# The error of a transfer whose hold was freed on purpose, which happens when its client has left.
GIVEN_UP = "its request was ended on prefill"


class TransferDone(PDMessage, frozen=True, tag="Done"):
    """Everything that was written has arrived, and nothing more will be, so decode may reuse the blocks.

    This holds for a failed transfer too. A sender that cannot promise it ends the session instead.
    """

    key: int
    nbytes: int = 0
    error: str | None = None


class ReleaseLease(PDMessage, frozen=True, tag="Release"):
    """No decode will fetch this prompt, so prefill may free it."""

    transfer_id: str


class StartSession(PDMessage, frozen=True, tag="Pair"):
    """Open a link to each of the `receivers` that needs some of this rank's KV."""

    session: str
    senders: list[RankEndpoint]
    receivers: list[RankEndpoint]
    checksum: bool


class SendTransfer(PDMessage, frozen=True, tag="Send"):
    """Copy a prompt of `length` tokens from prefill's `held` blocks to decode's `wanted` blocks."""

    key: int
    length: int
    held: list[BlockSpan]
    wanted: list[BlockSpan]


class OpenLink(PDMessage, frozen=True, tag="Link"):
    """A prefill rank writes only while its link is open, so a closed link proves that it has stopped."""

    session: str


class LinkOpened(PDMessage, frozen=True, tag="Inbox"):
    """`region` is the staging buffer that the decode rank has set aside for this link."""

    region: MemoryRegion


class Scatter(PDMessage, frozen=True, tag="Scatter"):
    """Wait for `seal`, then copy from the staging buffer to a pool. The arrays are little-endian int64."""

    group: int
    offsets: bytes
    lengths: bytes
    seal: bytes


class VerifyChecksum(PDMessage, frozen=True, tag="Verify"):
    """Compare the CRC-32 of these ranges of a pool with `checksum`."""

    group: int
    offsets: bytes
    lengths: bytes
    checksum: int


class AwaitSeal(PDMessage, frozen=True, tag="Seal"):
    """Answer once `seal` has arrived at the end of the staging buffer."""

    seal: bytes
    reached: dict[int, int] = field(default_factory=dict)  # by cache group: how far the data went


class AdmitSession(PDMessage, frozen=True, tag="Admit"):
    """Accept links that name this session."""

    session: str


class FenceSession(PDMessage, frozen=True, tag="Fence"):
    """Accept no more links for the session, and answer once all of its links have closed."""
