"""Makes the tiers a second level of the prefix cache.

A prompt's paged blocks are saved as prefill makes them, and generated ones when their choice ends, so decode
steps pay nothing. Windows and recurrent states take far more room for a token. They are saved only at
checkpoints, from which a later request is likely to resume: where the prompt diverges from the earlier ones,
at the prompt's last block boundary, and at the last one of the output.
"""

import itertools
import logging
import time
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field

from atomlike.config import KVOffloadConfig, TierName
from atomlike.engine.batch import ScheduledBatch
from atomlike.engine.connectors import Connector
from atomlike.engine.kv_cache.block_pool import BlockPool
from atomlike.engine.kv_cache.observer import CacheObserver
from atomlike.engine.kv_cache.pinned_blocks import PinnedBlocks
from atomlike.engine.kv_cache.prefix_hits import PrefixHit, block_ends, longest_hit
from atomlike.engine.kv_cache.tokens import SequenceTokens
from atomlike.engine.offload.load_costs import LoadCosts
from atomlike.engine.offload.tier_index import TierIndex
from atomlike.engine.scheduler import Scheduler
from atomlike.engine.sequence import Sequence, SequenceGroup, SequenceStatus
from atomlike.protocol import metrics
from atomlike.protocol.block_store import BlockStore, Done, HashedBlocks, TierChanged
from atomlike.protocol.executor import WorkerInfo
from atomlike.protocol.kv_connector import BlockSpan
from atomlike.protocol.metrics import SharedStats
from atomlike.protocol.worker_control import WorkerState

# After a load fails, the index knows which blocks are lost. So a second one can fetch those before them.
_MAX_FAILED_LOADS = 2

logger = logging.getLogger(__name__)


@dataclass
class _OffloadedRequest:
    checkpoints: set[int] = field(default_factory=set)
    lookup: int | None = None  # its key
    saves: set[int] = field(default_factory=set)  # their keys
    num_saved_tokens: int = 0  # of the prompt, in the paged groups
    num_failed_loads: int = 0
    has_skipped_load: bool = False
    own_hit: int = 0  # that of the pools alone, at the latest search


@dataclass(frozen=True)
class _TierLoad:
    sequence: Sequence
    hit: int
    tier: TierName  # the slowest that it reads
    num_tokens: int  # what it adds to the pools' own hit
    started_at: float

    def covers(self, tokens: SequenceTokens, length: int) -> bool:
        """Whether the prefix that it brings begins with the first `length` of these tokens."""
        return length <= self.hit and self.sequence.tokens.block_hash(length) == tokens.block_hash(length)


class OffloadManager(Connector):
    """This is also the scheduler's `TierLoader`."""

    def __init__(
        self,
        config: KVOffloadConfig,
        store: BlockStore,
        scheduler: Scheduler,
        info: WorkerInfo,
        stats: SharedStats,
        observer: CacheObserver | None,
    ) -> None:
        self._config, self._store, self._scheduler, self._stats = config, store, scheduler, stats
        self._pools = scheduler.kv_cache.pools
        self._alignment = self._pools[0].hit_alignment
        self._has_checkpoints = any(pool.kind.name != "paged" for pool in self._pools)
        self._weights = info.fingerprint, info.weights_digest
        self._index = TierIndex(config.tiers, len(self._pools), observer)
        self._costs = LoadCosts()
        # Only this server changes its host tier, so the index has all that a lookup could find there.
        self._waits_for_lookups = config.load and config.tiers != ["host"]
        self._requests: dict[int, _OffloadedRequest] = {}
        self._keys = itertools.count()
        self._outstanding: set[int] = set()  # the keys of all lookups, loads and saves
        self._lookups: set[int] = set()
        self._loads: dict[int, _TierLoad] = {}
        self._last_saves: set[int] = set()  # those with blocks that their sequences have let go of
        self._pinned = PinnedBlocks(self._pools)

    def fileno(self) -> int:
        return self._store.fileno()

    @property
    def is_awaited(self) -> bool:
        return bool(self._loads or (self._waits_for_lookups and self._lookups))

    @property
    def is_busy(self) -> bool:
        return bool(self._outstanding)

    @property
    def frees_blocks_soon(self) -> bool:
        return bool(self._last_saves)

    def take_events(self) -> int:
        num_landed = 0
        for event in self._store.poll():
            if isinstance(event, TierChanged):
                self._index.update(event.tier, event.group, event.stored, event.removed)
                continue
            for keys in (self._outstanding, self._lookups, self._last_saves):
                keys.discard(event.key)
            if event.key in self._pinned:
                self._pinned.release(event.key)
            if load := self._loads.pop(event.key, None):
                num_landed += self._end_load(load, event)
        return num_landed

    def set_weights(self, state: WorkerState) -> None:
        if (state.fingerprint, state.weights_digest) != self._weights:
            self._weights = state.fingerprint, state.weights_digest
            self._store.set_weights(*self._weights)
            self._index.remove()

    def on_request(self, seq_group: SequenceGroup) -> None:
        """Look the prompt up. That also keeps its blocks fresh in the tiers, even if the pools have them."""
        request = self._requests[seq_group.id] = _OffloadedRequest({self._aligned(seq_group.prompt_len - 1)})
        tokens = seq_group.unfinished()[0].tokens
        if not (last := self._aligned(len(tokens) - 1)):
            return
        # A state or a window before the latest that is known has been left behind, and must not stay fresh.
        known = self._longest_stored(tokens, last).length if self._has_checkpoints else 0
        request.lookup = self._match(tokens, [_ends_for_hits(pool, known, last) for pool in self._pools])
        self._lookups.add(request.lookup)

    def on_request_ended(self, seq_group: SequenceGroup) -> None:
        self._requests.pop(seq_group.id, None)

    def on_corrupt(self, sequence: Sequence) -> None:
        hashes = sequence.tokens.hashes_so_far()
        self._index.remove(hashes)
        self._store.forget([hashes] * len(self._pools))

    def on_preempted(self, sequence: Sequence) -> None:
        self._last_saves |= self._requests[sequence.seq_group.id].saves & self._outstanding

    def on_step(self, batch: ScheduledBatch, seconds: float) -> None:
        if batch.num_prefill_tokens:
            self._costs.record_prefill(batch.num_tokens, seconds)

    # Loading.

    def find_hit(self, sequence: Sequence) -> PrefixHit | None:
        request = self._requests[sequence.seq_group.id]
        hit = self._choose_hit(request, sequence.tokens, self._aligned(sequence.max_prefix_hit))
        if hit and not request.num_saved_tokens:
            # These are the places at which the pools keep a snapshot. A parent lacks the prompt's last token.
            request.checkpoints = {hit.paged_length, self._aligned(sequence.num_tokens - 1)}
        return hit

    def load(self, sequence: Sequence, hit: int) -> None:
        tokens = sequence.tokens
        targets = [
            HashedBlocks(tokens.block_hashes(block_ends(pool, hit)[-len(blocks) :]) if blocks else [], blocks)
            for pool, blocks in zip(self._pools, sequence.blocks.unfilled(hit), strict=True)
        ]
        self._store.load(key := self._pin(targets), targets)
        tier = self._index.slowest_tier([target.hashes for target in targets])
        num_tokens = hit - self._requests[sequence.seq_group.id].own_hit
        self._loads[key] = _TierLoad(sequence, hit, tier, num_tokens, time.monotonic())

    def _choose_hit(
        self, request: _OffloadedRequest, tokens: SequenceTokens, max_hit: int
    ) -> PrefixHit | None:
        own, fewest = longest_hit(self._pools, tokens, max_hit), max(self._config.min_load_tokens or 0, 1)
        request.own_hit = own.length
        if max_hit - own.length < fewest or not self._config.load:
            return own
        if self._waits_for_lookups and request.lookup in self._lookups:
            return None
        hit = self._longest_stored(tokens, max_hit)
        may_load = hit.length - own.length >= fewest and request.num_failed_loads < _MAX_FAILED_LOADS
        if not (may_load and self._is_worth_loading(request, tokens, own.length, hit.length)):
            return PrefixHit(own.length, hit.paged_length)
        # Two loads of one prefix would each take blocks for it. Once the first has landed, those are shared.
        first_end = min(own.paged_length + self._alignment, hit.length) if hit.paged_length else hit.length
        if any(load.covers(tokens, first_end) for load in self._loads.values()):
            return None
        return PrefixHit(hit.length, hit.paged_length, needs_load=True)

    def _longest_stored(self, tokens: SequenceTokens, max_hit: int) -> PrefixHit:
        return longest_hit(self._pools, tokens, max_hit, self._index.holders)

    def _is_worth_loading(
        self, request: _OffloadedRequest, tokens: SequenceTokens, start: int, end: int
    ) -> bool:
        if self._config.min_load_tokens is not None:
            return True
        needed = [_after(start, block_ends(pool, end)) for pool in self._pools]
        tier = self._index.slowest_tier([*map(tokens.block_hashes, needed)])
        if self._costs.is_worth_loading(tier, end - start):
            return True
        if not request.has_skipped_load:  # the scheduler asks again at each step until there is room
            request.has_skipped_load = True
            self._costs.record_skip(tier, end - start)
            self._stats.add(metrics.SKIPPED_LOADS)
        return False

    def _end_load(self, load: _TierLoad, done: Done) -> bool:
        """Returns whether the load has given a sequence its prefix."""
        sequence = load.sequence
        if sequence.status is SequenceStatus.FINISHED:
            return False
        if done.error:
            logger.warning("a load from the KV tiers failed, so its tokens are computed: %s", done.error)
            self._stats.add(metrics.FAILED_LOADS)
            self._requests[sequence.seq_group.id].num_failed_loads += 1
            self._scheduler.fail_load(sequence)
            return False
        self._costs.record_load(load.tier, load.num_tokens, done.at - load.started_at)
        self._stats.observe(metrics.LOAD_TIME, done.at - load.started_at)
        self._stats.add(metrics.TIER_TOKENS, load.num_tokens)
        self._scheduler.end_load(sequence, load.hit)
        return True

    # Saving.

    def on_computed(self, sequence: Sequence) -> None:
        request = self._requests[sequence.seq_group.id]
        if self._config.save and request.num_saved_tokens < sequence.seq_group.prompt_len:
            self._save(request, sequence, request.num_saved_tokens)

    def on_finishing(self, choice: Sequence) -> None:
        if not (self._config.save and choice.num_computed_tokens):
            return
        request = self._requests[choice.seq_group.id]
        tokens, length, is_last = choice.tokens, _savable(choice), choice.seq_group.num_unfinished == 1
        if self._has_checkpoints:
            request.checkpoints.add(longest_hit(self._pools, tokens, length).length)
        # A tier may have evicted the prompt during a long answer. The index can tell once its saves are done.
        checks_prompt = is_last and not request.saves & self._outstanding
        self._save(request, choice, 0 if checks_prompt else request.num_saved_tokens)
        self._last_saves |= request.saves & self._outstanding
        if request.saves and is_last:
            # The first blocks were saved first, but must be evicted last, since the others need them.
            self._match(tokens, self._ends_to_save(request, 0, length))

    def _save(self, request: _OffloadedRequest, sequence: Sequence, start: int) -> None:
        """Save what has been cached after the first `start` tokens, and some tier lacks."""
        tokens, length = sequence.tokens, _savable(sequence)
        sources, ends = [], self._ends_to_save(request, start, length)
        for pool, index in zip(self._pools, self._index.groups, strict=True):
            lacking = index.not_everywhere(_hashes(tokens, ends[pool.index]))
            hashes = list(filter(pool.cached_hashes.__contains__, lacking))
            sources.append(HashedBlocks(hashes, pool.find_all(hashes)))
        request.num_saved_tokens = max(request.num_saved_tokens, min(length, tokens.prompt_len))
        if any(source.blocks for source in sources):
            request.saves.add(key := self._pin(sources))
            self._store.save(key, sources)
            if any(sources[pool.index].blocks for pool in self._pools if pool.kind.name != "paged"):
                self._last_saves.add(key)  # the sequence moves on from a checkpoint

    def _ends_to_save(self, request: _OffloadedRequest, start: int, length: int) -> list[Iterable[int]]:
        """By cache group: where the blocks end that the tiers keep of the tokens from `start` to `length`."""
        passed = [checkpoint for checkpoint in request.checkpoints if start < checkpoint <= length]
        return [
            _after(start, block_ends(pool, length))
            if pool.kind.name == "paged"
            else sorted({end for checkpoint in passed for end in block_ends(pool, checkpoint)})
            for pool in self._pools
        ]

    def _match(self, tokens: SequenceTokens, ends: list[Iterable[int]]) -> int:
        key = self._new_key()
        self._store.match(key, [_hashes(tokens, each) for each in ends])
        return key

    def _pin(self, blocks: list[HashedBlocks]) -> int:
        """Keep these blocks until the `Done` of the key that is returned."""
        key = self._new_key()
        self._pinned.pin(key, [BlockSpan(0, each.blocks) for each in blocks])
        return key

    def _new_key(self) -> int:
        key = next(self._keys)
        self._outstanding.add(key)
        return key

    def _aligned(self, length: int) -> int:
        return length - length % self._alignment


def _savable(sequence: Sequence) -> int:
    """The tokens that have both KV and a block hash. With some drafters, a hash covers the next token too."""
    return min(sequence.num_computed_tokens, len(sequence.tokens) - sequence.seq_group.hash_lookahead)


def _ends_for_hits(pool: BlockPool, shortest: int, longest: int) -> Iterable[int]:
    """Where the blocks end that a hit of between these lengths could read."""
    size, alignment = pool.block_tokens, pool.hit_alignment
    if pool.kind.name == "recurrent":
        return range(max(shortest, alignment), longest + 1, alignment)
    ends = range(block_ends(pool, shortest).start, longest + 1, size)
    if pool.kind.window and size < alignment:
        return [end for end in ends if pool.serves_a_hit(end // size - 1)]
    return ends


def _after(start: int, ends: range) -> range:
    return ends[bisect_right(ends, start) :]


def _hashes(tokens: SequenceTokens, ends: Iterable[int]) -> list[bytes]:
    return tokens.block_hashes(ends) if isinstance(ends, range) else list(map(tokens.block_hash, ends))
