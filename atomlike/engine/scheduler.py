"""Decides which sequences run in the next step, and gives them KV blocks and request-pool indices."""

from array import array
from bisect import insort
from collections.abc import Collection, Iterator
from itertools import chain, islice
from typing import Protocol

from atomlike.engine.batch import ScheduledBatch
from atomlike.engine.kv_cache.manager import STATES_PER_SEQUENCE, KVCacheBlocks, KVCacheManager
from atomlike.engine.kv_cache.prefix_hits import PrefixHit
from atomlike.engine.kv_cache.state_blocks import advance_decodes
from atomlike.engine.sampling import sampling_extras
from atomlike.engine.sequence import PARENT, Sequence, SequenceGroup, SequenceStatus, mark_plan_returned
from atomlike.engine.sequence_queue import SequenceQueue
from atomlike.protocol.executor import WorkerInfo
from atomlike.protocol.kv_connector import BlockSpan
from atomlike.protocol.plan import PLACEHOLDER_TOKEN

_MAX_LOOKAHEAD = 32  # how far into the queue a step looks for a sequence that may go ahead of the others


class TierLoader(Protocol):
    """Extends prefix hits with the blocks that the offload tiers hold."""

    @property
    def frees_blocks_soon(self) -> bool:
        """Whether some blocks are held only by saves, which never wait for a slow tier."""

    def find_hit(self, sequence: Sequence) -> PrefixHit | None:
        """The hit that a waiting sequence should start from, or None while it must wait for the tiers."""

    def load(self, sequence: Sequence, hit: int) -> None:
        """Start to fill the sequence's `unfilled` blocks. `end_load` or `fail_load` is called later."""

    def on_preempted(self, sequence: Sequence) -> None: ...


class Scheduler:
    """By priority, and then first come, first served, with decodes ahead of prefills in each step.

    When blocks run out, the last sequence in that order is preempted: it gives up its blocks, and is
    recomputed later.

    A waiting sequence is overtaken only while KV transfers hold the blocks that it needs, since a transfer
    may stall for long. The transfers of those that overtook it do not count, so its turn always comes.
    """

    def __init__(self, info: WorkerInfo, enable_prefix_caching: bool) -> None:
        self.kv_cache = KVCacheManager(info.groups, enable_prefix_caching)
        self.tiers: TierLoader | None = None
        self.waiting = SequenceQueue()
        self._overtaken_by: dict[Sequence, set[int]] = {}  # request ids, for each waiting sequence
        self.waiting_for_remote_kvs: set[Sequence] = set()
        self.ready = SequenceQueue()
        self.running: list[Sequence] = []  # by priority, and then in the order in which they left the queue
        self._num_dequeued = 0
        self.num_preemptions = 0
        self._num_plans_in_flight = 0
        self._token_budget = info.max_num_batched_tokens
        self._chunk_rule = info.chunk_rule
        self._max_num_seqs = min(info.max_num_seqs, self._token_budget)
        if state_pool := self.kv_cache.state_pool:
            states_each = min(
                state_pool.group.states_per_sequence or STATES_PER_SEQUENCE, STATES_PER_SEQUENCE
            )
            self._max_num_seqs = min(self._max_num_seqs, max(state_pool.size // states_each, 1))
        self._free_indices = list(reversed(range(self._max_num_seqs)))
        self._async_scheduling = info.async_scheduling
        self._num_microbatches = 1 if info.async_scheduling else info.depth
        self._out_of_blocks = False  # when the last batch was built

    # A sequence's life.

    def add(self, seq_group: SequenceGroup, at_front: bool = False) -> None:
        """Queue a request's unfinished choices, behind a parent if they have a prompt to share or load."""
        queued = seq_group.unfinished()
        if queued and (seq_group.handoff or (len(queued) > 1 and seq_group.prompt_len > 1)):
            # Unless prefill has sampled, each choice computes the last prompt token, to sample from it.
            num_tokens = seq_group.prompt_len if seq_group.handoff else seq_group.prompt_len - 1
            seq_group.parent = Sequence(seq_group, PARENT, num_tokens)
            seq_group.parent.tokens.inherit_hashes(queued[0].tokens)
            queued = [seq_group.parent]
        for sequence in queued:
            self._enqueue(sequence, at_front)

    def fork(self, seq_group: SequenceGroup) -> None:
        """The parent has all of its tokens, so every unfinished choice now goes on from its blocks."""
        parent, seq_group.parent = seq_group.parent, None
        assert parent is not None
        for choice in seq_group.unfinished():
            choice.start_from(parent.blocks.fork(parent.num_computed_tokens), parent.num_computed_tokens)
            choice.tokens.inherit_hashes(parent.tokens)
            choice.turn = parent.turn
            choice.set_status(SequenceStatus.READY)
            self.ready.add(choice)
        self.finish(parent)

    def finish(self, sequence: Sequence) -> None:
        """End a sequence, whatever its status."""
        status = sequence.status
        sequence.set_status(SequenceStatus.FINISHED)
        self.waiting.discard(sequence)
        self._overtaken_by.pop(sequence, None)
        self.ready.discard(sequence)
        self.waiting_for_remote_kvs.discard(sequence)
        if status is SequenceStatus.RUNNING:
            self.running.remove(sequence)
        if status not in (SequenceStatus.NEW, SequenceStatus.WAITING) and not sequence.num_plans_in_flight:
            self._free(sequence)

    def on_batch_returned(self, batch: ScheduledBatch) -> None:
        """The oldest plan is back. Sequences that finished while it was in flight can now be freed."""
        self._num_plans_in_flight -= 1
        mark_plan_returned(batch.sequences)
        finished = SequenceStatus.FINISHED  # an enum lookup is slow
        for sequence in [s for s in batch.sequences if s.status is finished and not s.num_plans_in_flight]:
            self._free(sequence)

    def allocate_for_remote_kvs(self) -> tuple[Sequence, list[BlockSpan]] | None:
        """Give blocks to the next sequence that expects its prompt from prefill, to load the KV into.

        This may be called while plans are in flight, because none of them touches a free block.
        """
        admitted = self._num_admitted
        # A load takes none of a step's tokens. So it need not wait for the sequences ahead that will be
        # computed here, as long as it leaves them their places and their blocks.
        ahead: list[int] = []
        for parent in self._first_waiting():
            if admitted + len(ahead) >= self._max_num_seqs:
                return None
            if not parent.seq_group.handoff:
                if not self._is_blocked_by_transfers(parent):
                    ahead.append(parent.num_tokens)
            elif allocated := self.kv_cache.allocate_for_load(parent.tokens, admitted + len(ahead), ahead):
                blocks, spans, parent.seq_group.num_cached_tokens = allocated
                self._set_loading(parent, blocks)
                return parent, spans
            elif not self._is_blocked_by_transfers(parent):
                return None
        return None

    def end_load(self, sequence: Sequence, hit: int) -> None:
        """The tiers have given a sequence its first `hit` tokens, so prefill can go on from there."""
        if (states := sequence.blocks.states) and states.is_unfilled:
            states.cache_loaded(sequence.tokens, hit)
        sequence.mark_computed(hit, hit)
        sequence.seq_group.record_prefix_hit(hit)
        self.waiting_for_remote_kvs.remove(sequence)
        sequence.set_status(SequenceStatus.READY)
        self.ready.add(sequence)

    def fail_load(self, sequence: Sequence) -> None:
        self.waiting_for_remote_kvs.remove(sequence)
        self._free(sequence)
        self._enqueue(sequence, at_front=True)

    def blocked_by_quarantine(self) -> list[Sequence]:
        """The waiting sequences that cannot fit until some quarantined blocks are released."""
        if not (quarantined := self.kv_cache.pinned.quarantined):
            return []
        return [s for s in self.waiting if not self.kv_cache.fits_beside(quarantined, s.num_tokens)]

    def run_ready_sequences(self) -> None:
        while self.ready and self._free_indices:
            sequence = self.ready.first
            is_outranked = self.waiting and _priority(self.waiting.first) < _priority(sequence)
            if not (is_outranked and self._admit(self.waiting.first)):
                self.ready.discard(sequence)
                self._set_running(sequence)

    # Building a batch.

    def schedule(self, held: Collection[Sequence] = ()) -> ScheduledBatch | None:
        """The next batch, or None if nothing can run until a plan comes back or a transfer ends.

        The sequences in `held` are not to be scheduled ahead of their plans in flight.
        """
        if self._out_of_blocks and self._num_plans_in_flight:
            return None  # those plans may free blocks, and a sequence cannot be preempted while it is in one
        self.run_ready_sequences()
        # A pipeline stays full only if the decodes are spread over as many batches as it has stages.
        max_decodes = -(-len(self.running) // (1 if self._out_of_blocks else self._num_microbatches))
        self._out_of_blocks = False
        batch = ScheduledBatch()
        prefilling = [s for s in self.running if s.num_planned_tokens < s.prefill_end]
        self._add_decodes(batch, self._decodable(held)[:max_decodes])
        if prefilling or self.waiting:
            self._add_prefills(batch, prefilling)
        if not batch.num_tokens:
            return None
        self._num_plans_in_flight += 1
        return batch

    def add_steps(self, batch: ScheduledBatch, max_steps: int) -> None:
        """Give the only batch in flight the blocks for up to `max_steps` steps, if it has only plain decodes.

        Nothing is preempted for this. The further steps count as planned only once they have been committed.
        """
        sequences, size = batch.sequences, self.kv_cache.hash_block_size
        if batch.num_prefill_tokens or batch.extras or self._out_of_blocks:
            return
        if any(sequence.last_output_time is None for sequence in sequences):
            return  # a first token must not wait
        # No sequence may take a block early that another will need sooner. The pools may share their pages.
        pools = self.kv_cache.pools
        blocks_each = min([pool.num_free for pool in pools]) // (len(sequences) * len(pools))
        max_steps = min(max_steps, *[s.seq_group.max_len - s.num_tokens for s in sequences])
        for sequence, start in zip(sequences, batch.start_positions, strict=True):
            if sequence.fast_path_end < start + max_steps:
                end = min(start + max_steps, sequence.fast_path_end + blocks_each * size)
                max_steps = sequence.blocks.allocate(end) - start
                sequence.blocks.write_updates(sequence.req_pool_idx, batch.cache_updates)
                sequence.fast_path_end = sequence.blocks.capacity
        batch.max_steps = max_steps

    def add_lookahead(self, batch: ScheduledBatch, sequence: Sequence, count: int) -> bool:
        """Give one of the batch's sequences blocks for `count` more positions, if that preempts nothing."""
        if self._out_of_blocks:
            return False
        end = sequence.num_planned_tokens + count
        if sequence.blocks.capacity < end:
            sequence.blocks.allocate(end)
            sequence.blocks.write_updates(sequence.req_pool_idx, batch.cache_updates)
        return sequence.blocks.capacity >= end

    def num_spare_states(self, num_needed: int) -> int:
        return self.kv_cache.num_spare_states(num_needed, len(self.running))

    def _decodable(self, held: Collection[Sequence]) -> list[Sequence]:
        """The running sequences that are past their prefill, and whose next token can be scheduled."""
        decodable = [
            s
            for s in self.running
            if s.prefill_end <= s.num_planned_tokens
            and (
                s.num_planned_tokens < s.num_tokens
                or (s.can_run_ahead and s.num_planned_tokens + 1 < s.seq_group.max_len and s not in held)
            )
        ]
        if self.kv_cache.state_pool and self._num_plans_in_flight:  # running ahead takes one more state block
            idle = [s for s in decodable if not s.num_plans_in_flight]
            ahead = [s for s in decodable if s.num_plans_in_flight]
            return idle + ahead[: self.num_spare_states(len(idle))]
        return decodable

    def _add_decodes(self, batch: ScheduledBatch, sequences: list[Sequence]) -> None:
        """This is the hot path. Most sequences need only their token, and those are added all together."""
        fast = [s for s in sequences if s.num_planned_tokens < s.fast_path_end and not s.draft_token_ids]
        grown = self._add_slow_decodes(batch, sequences, fast) if len(fast) < len(sequences) else []
        fitting, state_pool = self._token_budget - batch.num_tokens, self.kv_cache.state_pool
        if state_pool and len(state_pool.empty_pages) < len(fast):
            fitting = min(fitting, state_pool.num_free)
        fast, left_over = fast[:fitting], fast[fitting:]
        if state_pool:
            states = [s.blocks.states for s in fast if s.blocks.states]
            lengths = [s.num_planned_tokens + 1 for s in fast]
            advance_decodes(state_pool, states, lengths, batch.num_tokens, batch.cache_updates)
        batch.add_decodes(fast)
        for sequence in grown:
            if sequence in left_over:
                sequence.fast_path_end = 0  # so that the workers hear of its new block when it next runs
            else:
                sequence.blocks.write_updates(sequence.req_pool_idx, batch.cache_updates)
        for sequence in left_over:
            self._add_tokens(batch, sequence)

    def _add_slow_decodes(
        self, batch: ScheduledBatch, sequences: list[Sequence], fast: list[Sequence]
    ) -> list[Sequence]:
        """Schedule the sequences that are not `fast`. Those that lack only a block get one, and join `fast`.

        Returns the ones that have joined.
        """
        num_preemptions, grown = self.num_preemptions, []
        for sequence in [
            s for s in sequences if s.num_planned_tokens >= s.fast_path_end or s.draft_token_ids
        ]:
            only_lacks_a_block = sequence.fast_path_end and not sequence.draft_token_ids
            if only_lacks_a_block and sequence.blocks.append_block(sequence.fast_path_end):
                sequence.fast_path_end += self.kv_cache.hash_block_size
                grown.append(sequence)
            else:
                self._add_tokens(batch, sequence)
        if num_preemptions != self.num_preemptions:
            for each in (fast, grown):
                each[:] = [s for s in each if s.status is SequenceStatus.RUNNING]
        fast += grown
        return grown

    def _add_prefills(self, batch: ScheduledBatch, prefilling: list[Sequence]) -> None:
        """Continue the prompts that have begun, and then admit waiting sequences while the step has room."""
        backlog = self._prefill_backlog(prefilling)
        for sequence in prefilling:
            if sequence.num_planned_tokens < sequence.num_tokens:
                self._add_tokens(batch, sequence, self._prefill_room(batch, backlog))
        while self.waiting and self._free_indices and not self._out_of_blocks:
            may_run = self._prefill_room(batch, backlog) > 0  # a load takes none of the step's tokens
            if not (may_run or self.tiers) or not (admitted := self._admit_next(may_run)):
                break
            backlog = max(backlog - admitted.prefill_start, 0)  # its prefix hit is known only now
            self._add_tokens(batch, admitted, self._prefill_room(batch, backlog))

    def _prefill_backlog(self, prefilling: list[Sequence]) -> int:
        """The prompt tokens that a pipeline has to get through.

        A prompt counts whole until its last chunk has been planned, so that its chunks are of one size.
        """
        if self._chunk_rule is None:
            return 0
        waiting = islice(self.waiting, len(self._free_indices))
        begun = sum(s.prefill_end - s.prefill_start for s in prefilling)
        return begun + sum(s.num_tokens for s in waiting if not s.seq_group.handoff)

    def _prefill_room(self, batch: ScheduledBatch, backlog: int) -> int:
        room = self._token_budget - batch.num_tokens
        if self._chunk_rule is None:
            return room
        return min(room, self._chunk_rule.chunk_tokens(backlog) - batch.num_prefill_tokens)

    def _add_tokens(self, batch: ScheduledBatch, sequence: Sequence, room: int | None = None) -> None:
        """Schedule as many of a sequence's tokens and drafts as `room` and the block pools allow.

        By default, it may take all that is left of the step's budget.
        """
        if sequence.status is not SequenceStatus.RUNNING:
            return  # it is loading, or was preempted while this batch was being built
        start, num_tokens, blocks = sequence.num_planned_tokens, sequence.num_tokens, sequence.blocks
        drafts_start = max(num_tokens, start + 1)
        room = self._token_budget - batch.num_tokens if room is None else room
        wanted_end = min(drafts_start + len(sequence.draft_token_ids), start + room)
        replayed = blocks.replayed_states if start >= sequence.prefill_end else None
        if replayed:
            wanted_end = min(wanted_end, replayed.max_end(start))
        if wanted_end <= start:
            return
        while (end := blocks.allocate(wanted_end)) <= start:
            self._out_of_blocks = True
            if not self._preempt_for(sequence):
                return
        # Each running sequence that is not in the batch yet may still need a state block in this step.
        states_needed = len(self.running) - len(batch.sequences)
        if sequence.draft_token_ids:
            end = min(end, drafts_start + self.num_spare_states(states_needed))
        drafts, sequence.draft_token_ids = sequence.draft_token_ids[: max(end - drafts_start, 0)], []
        num_samples = 0 if end < num_tokens or not sequence.samples else 1 + len(drafts)
        if start < num_tokens:
            token_ids = array("i", sequence.tokens.packed(start, min(end, num_tokens))) + array("i", drafts)
        else:
            token_ids = array("i", [PLACEHOLDER_TOKEN, *drafts])
        if drafts:
            batch.num_drafts[len(batch.sequences)] = len(drafts)
        if start < sequence.prefill_end:
            batch.num_prefill_tokens += end - start
        batch.add(
            sequence, token_ids, num_samples, sampling_extras(sequence, start, end, num_samples, drafts)
        )
        if replayed:
            replayed.replay(start, sequence.num_computed_tokens, batch.cache_updates)
        elif states := blocks.states:
            # Keep the state after each token that may turn out to be the last right one, and at snapshots.
            snapshots = [length for length in states.snapshot_lengths if start < length < end]
            affordable = snapshots[: max(states.pool.num_free - states_needed, 0)]
            lengths = sorted({*affordable, *range(end - len(drafts), end + 1)})
            states.advance(lengths, batch.num_tokens - 1, batch.cache_updates)

    def _admit_next(self, may_run: bool) -> Sequence | None:
        for sequence in self._first_waiting():
            if self._admit(sequence, may_run):
                return sequence
            if not self._is_blocked_by_transfers(sequence):
                break
        return None

    def _first_waiting(self) -> Iterator[Sequence]:
        return islice(self.waiting, _MAX_LOOKAHEAD)

    def _is_blocked_by_transfers(self, sequence: Sequence) -> bool:
        """Whether a waiting sequence would not fit even if everything that is running were to finish."""
        transfers = self.kv_cache.pinned.keys_except(self._overtaken_by[sequence])
        num_loading = len(self.waiting_for_remote_kvs)
        return bool(transfers) and not self.kv_cache.fits_beside(transfers, sequence.num_tokens, num_loading)

    def _dequeue(self, sequence: Sequence) -> None:
        for earlier in self.waiting:
            if earlier is sequence:
                break
            self._overtaken_by[earlier].add(sequence.seq_group.id)
        self.waiting.discard(sequence)
        del self._overtaken_by[sequence]
        sequence.turn = self._num_dequeued
        self._num_dequeued += 1

    def _admit(self, sequence: Sequence, may_run: bool = True) -> bool:
        """If a waiting sequence fits, run it from its longest cached prefix, or start to load that prefix."""
        tokens, tiers, kv_cache = sequence.tokens, self.tiers, self.kv_cache
        if sequence.seq_group.handoff:
            return False  # `allocate_for_remote_kvs` admits it
        if tiers and not (
            self._has_place(sequence) and kv_cache.might_fit(tokens, sequence.num_tokens, len(self.running))
        ):
            return False  # this is asked at each step, and searching the tiers takes long for a long prompt
        hit = tiers.find_hit(sequence) if tiers else kv_cache.find_hit(tokens, sequence.max_prefix_hit)
        if hit is None or not (may_run or hit.needs_load):
            return False
        num_others = self._num_admitted if hit.needs_load else len(self.running)
        if (blocks := kv_cache.allocate(tokens, sequence.num_tokens, hit, num_others)) is None:
            return False
        if tiers and hit.needs_load:
            self._set_loading(sequence, blocks)
            tiers.load(sequence, hit.length)
        else:
            sequence.start_from(blocks, hit.length)
            sequence.seq_group.record_prefix_hit(hit.length)
            self._dequeue(sequence)
            self._set_running(sequence)
        return True

    def _has_place(self, sequence: Sequence) -> bool:
        """Whether a request-pool index is left beside those of the ready and loading sequences ahead."""
        loading = (s for s in self.waiting_for_remote_kvs if not s.seq_group.handoff)
        ahead = sum(_priority(s) <= _priority(sequence) for s in chain(self.ready, loading))
        return ahead < len(self._free_indices)

    @property
    def _num_admitted(self) -> int:
        return len(self.running) + len(self.ready) + len(self.waiting_for_remote_kvs)

    def _set_loading(self, sequence: Sequence, blocks: KVCacheBlocks) -> None:
        sequence.start_from(blocks, 0)
        self._dequeue(sequence)
        sequence.set_status(SequenceStatus.WAITING_FOR_REMOTE_KVS)
        self.waiting_for_remote_kvs.add(sequence)

    def _set_running(self, sequence: Sequence) -> None:
        sequence.set_status(SequenceStatus.RUNNING)
        sequence.req_pool_idx = self._free_indices.pop()
        sequence.metadata_sent = False
        sequence.fast_path_end = 0
        sequence.prefill_start = sequence.num_planned_tokens
        sequence.prefill_end = max(sequence.seq_group.prompt_len, sequence.num_tokens - 1)
        sequence.can_run_ahead = (
            self._async_scheduling and not sequence.depends_on_output and sequence.samples
        )
        insort(self.running, sequence, key=lambda s: (_priority(s), s.turn))

    def _enqueue(self, sequence: Sequence, at_front: bool) -> None:
        sequence.set_status(SequenceStatus.WAITING)
        self._overtaken_by[sequence] = set()
        self.waiting.add(sequence, at_front)

    def _preempt_for(self, sequence: Sequence) -> bool:
        """Free the blocks of a sequence that comes after this one, if there is one.

        The last sequence just waits. Every request fits the cache alone, so the blocks that it lacks are
        held by earlier sequences or by transfers, and will be freed. A ready sequence gives way whatever its
        priority, if no running one can, because it may be waiting for this one's request-pool index.
        """
        if self._num_plans_in_flight or (self.tiers and self.tiers.frees_blocks_soon):
            return False
        last = self.running[-1]
        may_take_last = last is not sequence and not last.num_plans_in_flight
        if self.ready and not (may_take_last and _priority(last) > _priority(self.ready.last)):
            self.ready.discard(victim := self.ready.last)
        elif may_take_last:
            victim = self.running.pop()
        else:
            return False
        self._free(victim)
        if self.tiers:
            self.tiers.on_preempted(victim)
        victim.draft_token_ids, victim.fast_path_end = [], 0
        self._enqueue(victim, at_front=True)
        self.num_preemptions += 1
        return True

    def _free(self, sequence: Sequence) -> None:
        """Free the blocks and the request-pool index of a sequence that is in no plan in flight."""
        sequence.blocks.free()
        del sequence.blocks
        if sequence.req_pool_idx >= 0:
            self._free_indices.append(sequence.req_pool_idx)
        sequence.req_pool_idx = -1


def _priority(sequence: Sequence) -> int:
    return sequence.seq_group.params.priority
