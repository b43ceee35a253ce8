"""KV events as they go over the wire, in vLLM's format, and what a subscriber needs in order to use them."""

from collections.abc import Iterable
from typing import Literal

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from atomlike.config import TierName
from atomlike.protocol.cache_spec import CacheKind

# Where a block can be, fastest first. The block pool is "GPU" on a CPU too, as in vLLM.
Medium = Literal["GPU", "CPU", "DISK", "EXTERNAL", "SHARED"]
POOL: Medium = "GPU"
TIER_MEDIA: dict[TierName, Medium] = {
    "host": "CPU",
    "disk": "DISK",
    "lmcache": "EXTERNAL",
    "mooncake": "SHARED",
}
SEQUENCE_BYTES = 8  # a batch's sequence number is big-endian
END_OF_REPLAY = b"\xff" * SEQUENCE_BYTES  # -1 in place of a sequence number
MAX_HASHES_PER_EVENT = 1 << 14  # of an event without tokens, so that applying one takes a few milliseconds


class BlockStored(Struct, tag=True, omit_defaults=True, gc=False):
    block_hashes: list[int]
    parent_block_hash: int | None
    token_ids: list[int]
    block_size: int
    lora_id: None
    medium: Medium
    lora_name: None
    # For each block. A salted prompt's first block has `[digest of the salt]`, and no other has any.
    extra_keys: list[list[bytes] | None] | None = None
    group_idx: int | None = None
    kv_cache_spec_kind: str | None = None
    kv_cache_spec_sliding_window: int | None = None


class BlockRemoved(Struct, tag=True, omit_defaults=True, gc=False):
    block_hashes: list[int]
    medium: Medium
    group_idx: int | None = None


class AllBlocksCleared(Struct, tag=True, gc=False):
    pass


KVEvent = BlockStored | BlockRemoved | AllBlocksCleared


class KVEventBatch(Struct, array_like=True, gc=False):
    ts: float
    events: list[KVEvent]
    data_parallel_rank: int


class BlockHashing(Struct, frozen=True):
    """Servers that agree on this, and on the tokens and the salt, give a block the same hash."""

    block_size: int  # the tokens that each link of the chain of hashes adds
    lookahead: int  # the tokens after a block that its hash covers too


class PublishedGroup(Struct, frozen=True):
    kind: CacheKind
    block_size: int


class KVEventSource(Struct, frozen=True, kw_only=True):
    """One replica's publisher. A bound endpoint is given as it was bound, so it has its real port."""

    endpoint: str
    is_bound: bool  # otherwise the publisher connects to a subscriber at `endpoint`
    replay_endpoint: str | None
    topic: str
    hashing: BlockHashing
    groups: tuple[PublishedGroup, ...]  # by `group_idx`


def short_hashes(block_hashes: Iterable[bytes]) -> NDArray[np.uint64]:
    """The last 64 bits of each hash, which is how vLLM shortens them."""
    return np.frombuffer(b"".join([block_hash[-8:] for block_hash in block_hashes]), ">u8").astype(np.uint64)


def wire_hashes(hashes: NDArray[np.uint64], group: int) -> list[int]:
    """What events call these blocks of a cache group.

    Each group's blocks get hashes of their own. Otherwise a subscriber that ignores `group_idx` would take
    the eviction of a window or a recurrent state for that of the paged block at the same position.
    """
    named: list[int] = (hashes ^ np.uint64(group)).tolist()
    return named
