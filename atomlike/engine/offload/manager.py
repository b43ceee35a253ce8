"""Makes the tiers a second level of the prefix cache.

A prompt's paged blocks are saved as prefill makes them, and generated ones when their choice ends, so decode
steps pay nothing. Windows and recurrent states take far more room for a token. They are saved only at
checkpoints, from which a later request is likely to resume: where the prompt diverges from the earlier ones,
at the prompt's last block boundary, and at the last one of the output.
"""

import itertools
import logging
import time
from dataclasses import dataclass, field

from atomlike.config import TIER_NAMES, KVOffloadConfig, TierName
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
    checkpoints: set[int] = field(default_factory=set)  # those that prefill has yet to pass
    lookup: int | None = None  # its key
    saves: set[int] = field(default_factory=set)  # their keys
    num_saved_tokens: int = 0  # of the prompt, in the paged groups
    num_failed_loads: int = 0
    has_skipped_load: bool = False


@dataclass(frozen=True)
class _TierLoad:
    sequence: Sequence
    hit: int
    tier: TierName  # the slowest that it reads
    num_tokens: int  # what it adds to the pools' own hit
    started_at: float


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
        self._last_saves: set[int] = set()  # of choices that have ended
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
        request = self._requests[seq_group.id] = _OffloadedRequest()
        if last := self._aligned(seq_group.prompt_len - 1):
            request.checkpoints.add(last)
            request.lookup = self._match(seq_group.choices[0].tokens, last)
            self._lookups.add(request.lookup)

    def on_request_ended(self, seq_group: SequenceGroup) -> None:
        self._requests.pop(seq_group.id, None)

    def on_corrupt(self, sequence: Sequence) -> None:
        hashes = sequence.tokens.hashes_so_far()
        self._index.remove(hashes)
        self._store.forget([hashes] * len(self._pools))

    def on_step(self, batch: ScheduledBatch, seconds: float) -> None:
        if batch.num_prefill_tokens:
            self._costs.record_prefill(batch.num_tokens, seconds)

    # Loading.

    def find_hit(self, sequence: Sequence) -> PrefixHit | None:
        request, tokens = self._requests[sequence.seq_group.id], sequence.tokens
        max_hit, fewest = self._aligned(sequence.max_prefix_hit), max(self._config.min_load_tokens or 0, 1)
        own = longest_hit(self._pools, tokens, max_hit)
        if max_hit - own.length < fewest or not self._config.load:
            request.checkpoints.add(own.paged_length)
            return own
        if self._waits_for_lookups and request.lookup in self._lookups:
            return None
        hit = longest_hit(self._pools, tokens, max_hit, self._index.groups)
        request.checkpoints.add(hit.paged_length)
        may_load = hit.length - own.length >= fewest and request.num_failed_loads < _MAX_FAILED_LOADS
        if may_load and self._is_worth_loading(request, tokens, own.length, hit.length):
            return PrefixHit(hit.length, hit.paged_length, needs_load=True)
        return PrefixHit(own.length, hit.paged_length)

    def load(self, sequence: Sequence, hit: int) -> None:
        tokens = sequence.tokens
        targets = [
            HashedBlocks([tokens.block_hash(end) for end in by_end], list(by_end.values()))
            for by_end in sequence.blocks.unfilled(hit)
        ]
        key, own = self._pin(targets), longest_hit(self._pools, tokens, hit).length
        self._store.load(key, targets)
        tier = self._slowest_tier([target.hashes for target in targets])
        self._loads[key] = _TierLoad(sequence, hit, tier, hit - own, time.monotonic())

    def _is_worth_loading(
        self, request: _OffloadedRequest, tokens: SequenceTokens, start: int, end: int
    ) -> bool:
        if self._config.min_load_tokens is not None:
            return True
        needed = [[tokens.block_hash(n) for n in block_ends(pool, end) if n > start] for pool in self._pools]
        tier = self._slowest_tier(needed)
        if self._costs.is_worth_loading(tier, end - start):
            return True
        if not request.has_skipped_load:  # the scheduler asks again at each step until there is room
            request.has_skipped_load = True
            self._costs.record_skip(tier, end - start)
            self._stats.add(metrics.SKIPPED_LOADS)
        return False

    def _slowest_tier(self, hashes: list[list[bytes]]) -> TierName:
        groups = zip(self._index.groups, hashes, strict=True)
        tiers = {index.fastest_tier(block_hash) for index, each in groups for block_hash in each}
        return next((tier for tier in reversed(TIER_NAMES) if tier in tiers), TIER_NAMES[0])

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
            self._save(request, sequence)

    def on_finishing(self, choice: Sequence) -> None:
        if not (self._config.save and choice.num_computed_tokens):
            return
        request = self._requests[choice.seq_group.id]
        if any(pool.kind.name != "paged" for pool in self._pools):
            request.checkpoints.add(longest_hit(self._pools, choice.tokens, _savable(choice)).length)
        self._save(request, choice)
        self._last_saves |= request.saves & self._outstanding
        if request.saves and choice.seq_group.num_unfinished == 1:
            # The first blocks were saved first, but must be evicted last, since the others need them.
            self._match(choice.tokens, _savable(choice))

    def _save(self, request: _OffloadedRequest, sequence: Sequence) -> None:
        """Save what has been cached since the last call, and some tier lacks."""
        tokens, length = sequence.tokens, _savable(sequence)
        passed = {checkpoint for checkpoint in request.checkpoints if checkpoint <= length}
        sources = []
        for pool, index in zip(self._pools, self._index.groups, strict=True):
            if pool.kind.name == "paged":
                ends = list(block_ends(pool, length)[request.num_saved_tokens // pool.block_tokens :])
            else:
                ends = sorted({end for checkpoint in passed for end in block_ends(pool, checkpoint)})
            sources.append(source := HashedBlocks([], []))
            for block_hash in map(tokens.block_hash, ends):
                if not index.is_everywhere(block_hash) and (block := pool.find(block_hash)) is not None:
                    source.hashes.append(block_hash)
                    source.blocks.append(block)
        request.checkpoints -= passed
        request.num_saved_tokens = max(request.num_saved_tokens, min(length, tokens.prompt_len))
        if any(source.blocks for source in sources):
            request.saves.add(key := self._pin(sources))
            self._store.save(key, sources)

    def _match(self, tokens: SequenceTokens, length: int) -> int:
        key = self._new_key()
        self._store.match(key, [_hashes_for_hits(pool, tokens, length) for pool in self._pools])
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


def _hashes_for_hits(pool: BlockPool, tokens: SequenceTokens, length: int) -> list[bytes]:
    """Of the blocks that a hit of up to `length` tokens could read."""
    size = pool.block_tokens
    entries = (
        entry for entry in range(length // size) if pool.kind.name == "paged" or pool.serves_a_hit(entry)
    )
    return [tokens.block_hash((entry + 1) * size) for entry in entries]
