"""What an engine and its ranks say about offload, over the side channel. Both are of the same release.

The engine opens with `Attach`. A rank answers each job with `JobDone`, after the `BlocksMoved` and the
`UsageReport` that the job has caused. It also sends those two unasked, as its slow tiers write.
"""

from msgspec import Struct

from atomlike.config import TierName
from atomlike.kv_transfer.channel import Dialect, Message
from atomlike.protocol.cache_spec import PoolLayout

MAX_HASHES = 65_536  # in one message, which keeps it far below the side channel's limit


class OffloadMessage(Message, frozen=True, tag=True):
    pass


def dialect(secret: str) -> Dialect:
    return Dialect("KV offload", b"atomlike-kv", 1, OffloadMessage, secret)


class OffloadAddress(Struct, frozen=True):
    """How the engine reaches one rank. The rank makes up the secret, so that nobody else can."""

    host: str
    port: int
    secret: str
    layouts: list[PoolLayout]  # by cache group


class Attach(OffloadMessage, frozen=True):
    """Answered with the first `UsageReport`."""


class BlockJob(Struct, frozen=True):
    """Some blocks of one cache group, in the order of their positions."""

    group: int
    namespace: bytes
    hashes: list[bytes]
    blocks: list[int]  # empty for a job that does not touch the pool


class RunJob(OffloadMessage, frozen=True):
    key: int | None  # without one, there is no answer
    action: str  # the name of a method of `RankStore`: match, load, save or forget
    job: BlockJob


class JobDone(OffloadMessage, frozen=True):
    key: int
    error: str | None


class CloseTiers(OffloadMessage, frozen=True):
    """Finish the writes and close the tiers. The rank then ends the connection."""


class BlocksMoved(OffloadMessage, frozen=True):
    """These are now known to be in a tier, or not to be. On disk a rank also evicts the blocks of others."""

    tier: TierName
    namespace: bytes
    present: bool
    hashes: list[bytes]


class TierUsage(Struct):
    """One rank's share of a tier's metrics. All but `errors` are bytes."""

    limit: float = 0
    used: float = 0
    saved: int = 0
    loaded: int = 0
    dropped: int = 0
    errors: int = 0


class UsageReport(OffloadMessage, frozen=True):
    tiers: dict[TierName, TierUsage]
