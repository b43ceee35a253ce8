"""All that the step loop knows about the tiers that keep KV blocks. No method here blocks.

A block is named by its cache group and its block hash. The engine gives each call a key that is never reused,
and every `match`, `load` and `save` ends with exactly one `Done` event for its key, whatever a tier does.
Until then the engine keeps the blocks of a load or a save, and afterwards nothing touches them.

What the tiers hold is reported apart from that, by `TierChanged`. The engine keeps an index of it. The index
may be out of date, which costs only a failed load.
"""

from collections.abc import Sequence
from typing import Protocol

from msgspec import Struct

from atomlike.config import TierName


class HashedBlocks(Struct, frozen=True, array_like=True):
    """Some blocks of one cache group, in the order of their positions."""

    hashes: list[bytes]
    blocks: list[int]  # for each hash, its block in the group's pool


class TierChanged(Struct, frozen=True):
    """A block is in a tier if every rank's part of it is. It does no harm to report a block twice."""

    tier: TierName
    group: int
    stored: list[bytes] = []
    removed: list[bytes] = []


class Done(Struct, frozen=True):
    key: int
    at: float  # time.monotonic()
    error: str | None = None  # a load that fails may have written anything to its blocks


StoreEvent = TierChanged | Done


class BlockStore(Protocol):
    """Each sequence that a method takes has an entry for every cache group."""

    def match(self, key: int, hashes: Sequence[list[bytes]]) -> None:
        """Look for these blocks, and mark them as recently used, with the later ones to be evicted first.

        Before `Done`, events tell what was found in the tiers that others can change, and what was not.
        """

    def load(self, key: int, targets: Sequence[HashedBlocks]) -> None:
        """Fill these blocks, each from the fastest tier that has it. No plan in flight may touch them.

        If the load fails, the blocks that could not be read are reported as removed before `Done`.
        """

    def save(self, key: int, sources: Sequence[HashedBlocks]) -> None:
        """Put these blocks into every tier that lacks them.

        `Done` comes once they have been copied out of the pools, and does not wait for a slow tier.
        """

    def forget(self, hashes: Sequence[list[bytes]]) -> None:
        """Remove these blocks from every tier, after any earlier save of them."""

    def set_weights(self, fingerprint: str, weights_digest: str) -> None:
        """From now on, use only the blocks of these weights. No later event is about the earlier ones.

        No match, load or save may be outstanding.
        """

    def poll(self) -> list[StoreEvent]:
        """The events since the last call, in order. With none it makes no system call."""

    def fileno(self) -> int:
        """A descriptor that is readable exactly while `poll` has events."""

    def close(self) -> None:
        """Give the slow tiers a moment to write what they have been given."""
