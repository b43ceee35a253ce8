"""The step loop's side of KV events. It only lists hashes, and hands the lists over once in each turn."""

from collections.abc import Callable, Sequence

from msgspec import Struct

from atomlike.config import TierName
from atomlike.engine.kv_cache.tokens import SequenceTokens
from atomlike.protocol.cache_spec import CacheGroup
from atomlike.protocol.kv_events import POOL, TIER_MEDIA, Medium


class Change(Struct, gc=False):
    """Blocks of one cache group that have entered or left one medium."""

    medium: Medium
    group: int
    is_stored: bool
    hashes: list[bytes]
    # These are set for consecutive blocks of one sequence, if they are published with their tokens.
    parent: bytes = b""  # the hash of all that comes before them
    starts_prompt: bool = False  # then `parent` is the digest of the salt
    packed_ids: bytes = b""


def salt_digest(salt: str) -> bytes:
    """What events carry in place of a salt, which is a secret and may stand for an API key."""
    return SequenceTokens(b"", salt, 1).block_hash(0)


def main_group(groups: Sequence[CacheGroup]) -> int | None:
    """The one group whose events carry tokens, and so the only one that most subscribers learn of."""
    kinds = [group.kind.name for group in groups]
    return next((kinds.index(kind) for kind in ("paged", "windowed") if kind in kinds), None)


class EventRecorder:
    """A `CacheObserver` that joins each run of like changes into one."""

    def __init__(
        self, groups: Sequence[CacheGroup], publish: Callable[[list[Change]], bool], with_tiers: bool = True
    ) -> None:
        """`publish` must not block. If it returns False, it is offered the same changes again later."""
        self._publish = publish
        self._with_tiers = with_tiers
        self._main = main_group(groups)
        self._block_tokens = [group.block_tokens for group in groups]
        self._changes: list[Change] = []
        # While the last change is a run of the main group's blocks: their sequence, and where they end.
        self._run_tokens: SequenceTokens | None = None
        self._run_end = 0

    def on_cached(self, group: int, tokens: SequenceTokens, end: int) -> None:
        block_hash, start = tokens.block_hash(end), end - self._block_tokens[group]
        if tokens is self._run_tokens and start == self._run_end and group == self._main:
            self._changes[-1].hashes.append(block_hash)
            self._run_end = end
        elif self._cancel_eviction(group, block_hash):
            pass
        elif group == self._main:
            self._append(Change(POOL, group, True, [block_hash], tokens.block_hash(start), start == 0))
            self._run_tokens, self._run_end = tokens, end
        else:
            self._hashes_of(POOL, group, is_stored=True).append(block_hash)

    def on_evicted(self, group: int, block_hash: bytes) -> None:
        self._hashes_of(POOL, group, is_stored=False).append(block_hash)

    def on_tier_changed(
        self, tier: TierName, group: int, stored: Sequence[bytes], removed: Sequence[bytes]
    ) -> None:
        for is_stored, hashes in ((True, stored), (False, removed)):
            if hashes and self._with_tiers:
                self._hashes_of(TIER_MEDIA[tier], group, is_stored=is_stored).extend(hashes)

    def flush(self) -> None:
        if self._changes:
            self._end_run()
            if self._publish(self._changes):
                self._changes = []

    def _cancel_eviction(self, group: int, block_hash: bytes) -> bool:
        """A block that was computed again replaces its old copy, which is no news to a subscriber."""
        if not self._ends_with(POOL, group, is_stored=False) or self._changes[-1].hashes[-1] != block_hash:
            return False
        self._changes[-1].hashes.pop()
        if not self._changes[-1].hashes:
            self._changes.pop()
        return True

    def _ends_with(self, medium: Medium, group: int, *, is_stored: bool) -> bool:
        if not self._changes:
            return False
        last = self._changes[-1]
        return last.is_stored == is_stored and last.group == group and last.medium == medium

    def _hashes_of(self, medium: Medium, group: int, *, is_stored: bool) -> list[bytes]:
        """The list that takes more hashes of this sort, without tokens."""
        if not self._ends_with(medium, group, is_stored=is_stored):
            self._append(Change(medium, group, is_stored, []))
        return self._changes[-1].hashes

    def _append(self, change: Change) -> None:
        self._end_run()
        self._changes.append(change)

    def _end_run(self) -> None:
        """Copy the run's tokens, so that no other thread reads a sequence that is still growing."""
        if self._run_tokens is not None:
            run = self._changes[-1]
            start = self._run_end - len(run.hashes) * self._block_tokens[run.group]
            run.packed_ids, self._run_tokens = self._run_tokens.packed(start, self._run_end), None
