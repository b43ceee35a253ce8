"""A tier keeps one rank's blocks as opaque bytes. This module is the tiers' interface.

A tier never sees a KV pool, only buffers in host memory. So a call that hangs can be abandoned, and cannot
write to a block that has been given to another request since.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Buffer = NDArray[np.uint8]  # flat and contiguous
BATCH_BYTES = 16 << 20  # the most that one `get` or `put` moves, unless it is a single block


class BlockKey(NamedTuple):
    """Equal keys mean equal bytes, on any server."""

    namespace: bytes  # a digest of the weights, the dtypes, the layout, and this rank's part of a cache group
    block_hash: bytes  # a digest of the caller's salt and the tokens


class TierError(Exception):
    """The tier cannot be used at the moment. The message says why."""


class Tier(Protocol):
    """Calls come from one thread at a time. Any of them may raise TierError or OSError."""

    limit_bytes: int
    damaged_blocks: int  # how many `get` has found so far

    @property
    def used_bytes(self) -> int:
        """0 if the tier cannot tell. Any thread may read this."""

    def contains(self, keys: Sequence[BlockKey]) -> list[bool]:
        """Also marks the blocks as recently used, so that the last would be evicted first."""

    def get(self, keys: Sequence[BlockKey], nbytes: int) -> list[Buffer | None]:
        """Blocks of `nbytes` each, or None for one that is missing or damaged. A damaged one is removed."""

    def put(self, keys: Sequence[BlockKey], blocks: Sequence[Buffer]) -> tuple[list[bool], list[BlockKey]]:
        """Returns whether each block is in the tier now, and the keys that are known to have been evicted.

        Nothing changes a buffer afterwards, so the tier may keep it.
        """

    def remove(self, keys: Sequence[BlockKey]) -> None: ...

    def close(self) -> None: ...
