"""Who runs in the next step, and who holds which blocks and lanes meanwhile."""

from array import array
from collections import OrderedDict

from atomlike.engine.batch import ScheduledBatch
from atomlike.engine.kv_cache.block_table import StateBlocks
from atomlike.engine.kv_cache.manager import STATES_PER_SEQUENCE, KVCacheManager
from atomlike.engine.sequence import PARENT, Sequence, SequenceGroup, SequenceStatus
from atomlike.protocol.executor import WorkerInfo
from atomlike.protocol.kv_connector import BlockSpan
from atomlike.protocol.plan import PLACEHOLDER_TOKEN


class Scheduler:
    """First come, first served, with decodes ahead of prefills in each step. When blocks run out, the
    youngest sequence gives up its own and is computed again later."""

    def __init__(self, info: WorkerInfo, caching: bool, speculating: bool = False) -> None:
        self.memory = KVCacheManager(info.groups, caching)
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.parked: set[Sequence] = set()
        self.ready: OrderedDict[Sequence, None] = OrderedDict()
        self.running: list[Sequence] = []  # oldest first
        self.preemptions = 0
        self.in_flight = 0  # steps
        self._budget = info.max_num_batched_tokens
        self._seats = min(info.max_num_seqs, self._budget)
        if self.memory.states:
            self._seats = min(self._seats, max(self.memory.states.size // STATES_PER_SEQUENCE, 1))
        self._lanes = list(reversed(range(self._seats)))
        self._runs_ahead = info.async_scheduling and not speculating  # a draft follows known tokens
        self._stages = 1 if info.async_scheduling else info.depth
        self._short = False  # of blocks, in the last step that was built

    def add(self, job: SequenceGroup, urgent: bool = False) -> None:
        """Queue a job's unfinished choices, behind one stem if they have a prompt to share or to load."""
        queued = job.unfinished()
        if queued and (job.handoff or (len(queued) > 1 and job.length > 1)):
            job.stem = Sequence(job, PARENT)
            job.stem.known -= not job.handoff  # each choice samples from a last prompt row of its own
            queued = [job.stem]
        for sequence in queued:
            self._queue(sequence, urgent)

    def branch(self, job: SequenceGroup) -> None:
        """The stem has its whole prompt: let every unfinished choice go on from there."""
        stem, job.stem = job.stem, None
        assert stem is not None
        for choice in job.unfinished():
            choice.cache = stem.cache.fork(stem.committed)
            choice.tokens.inherit_keys(stem.tokens)
            choice.scheduled = choice.committed = stem.committed
            choice.move(SequenceStatus.READY)
            self.ready[choice] = None
        self.remove(stem)

    def remove(self, sequence: Sequence) -> None:
        """Finish a sequence, in whatever state."""
        state = sequence.state
        sequence.move(SequenceStatus.FINISHED)
        self.waiting.pop(sequence, None)
        self.ready.pop(sequence, None)
        self.parked.discard(sequence)
        if state is SequenceStatus.RUNNING:
            self.running.remove(sequence)
        if state not in (SequenceStatus.NEW, SequenceStatus.WAITING) and not sequence.in_flight:
            self.vacate(sequence)

    def vacate(self, sequence: Sequence) -> None:
        """Free the blocks and lane of a sequence that no plan in flight includes."""
        sequence.cache.release()
        del sequence.cache
        if sequence.lane >= 0:
            self._lanes.append(sequence.lane)
        sequence.lane = -1

    def settle(self, sequence: Sequence, length: int, end: int) -> None:
        """A step that computed up to `end` is good up to `length`."""
        sequence.committed = length
        if length < end:
            sequence.scheduled = length
        cache = sequence.cache
        if length >= cache.due or cache.states:
            cache.settle(length, end, sequence.tokens if self.memory.caching else None)

    def park(self) -> tuple[Sequence, list[BlockSpan]] | None:
        """If the head of the queue is a prompt to load and there is room, give it blocks to load into."""
        stem = next(iter(self.waiting), None)
        admitted = len(self.running) + len(self.ready) + len(self.parked)
        if stem is None or not stem.job.handoff or admitted >= self._seats:
            return None
        opened = self.memory.open_for_load(stem.tokens, admitted)
        if opened is None:
            return None
        stem.cache, spans, stem.job.cached_tokens = opened
        del self.waiting[stem]
        stem.move(SequenceStatus.PARKED)
        self.parked.add(stem)
        return stem, spans

    def seat_ready(self) -> None:
        while self.ready and self._lanes:
            self._seat(self.ready.popitem(last=False)[0])

    def schedule(self) -> ScheduledBatch | None:
        """The next step, or None if nothing can run until a step comes back or a transfer ends."""
        if self._short and self.in_flight:
            return None  # those steps may free blocks, and only a sequence in none of them can be preempted
        self.seat_ready()
        # A pipeline stays full only if its decodes are spread over its stages.
        most_decodes = len(self.running) if self._short else -(-len(self.running) // self._stages)
        self._short = False
        step = ScheduledBatch()
        prefilling = [s for s in self.running if s.scheduled < s.prefill_end]
        self._add_decodes(step, self._decodable()[:most_decodes])
        for sequence in prefilling:
            if sequence.scheduled < sequence.known:
                self._add_rows(step, sequence)
        while self.waiting and self._lanes and not self._short and step.rows < self._budget:
            if not self._admit(next(iter(self.waiting))):
                break
            self._add_rows(step, self.running[-1])
        if not step.rows:
            return None
        self.in_flight += 1
        return step

    def _decodable(self) -> list[Sequence]:
        decodable = [
            s
            for s in self.running
            if s.prefill_end <= s.scheduled
            and (s.scheduled < s.known or (s.runs_ahead and s.scheduled + 1 < s.job.limit))
        ]
        if self.memory.states and self.in_flight:  # running ahead takes a state block more
            behind, ahead = [s for s in decodable if not s.in_flight], [s for s in decodable if s.in_flight]
            return behind + ahead[: self.memory.spare_states(len(behind))]
        return decodable

    def _add_decodes(self, step: ScheduledBatch, sequences: list[Sequence]) -> None:
        """The hot path. Most sequences need only a row, and are added together, a column at a time."""
        simple = [s for s in sequences if s.scheduled < s.room and not s.drafts]
        preemptions = self.preemptions
        for sequence in [s for s in sequences if s.scheduled >= s.room or s.drafts]:
            if sequence.room and not sequence.drafts and sequence.grow(step):
                simple.append(sequence)
            else:
                self._add_rows(step, sequence)
        if preemptions != self.preemptions:
            simple = [s for s in simple if s.state is SequenceStatus.RUNNING]
        states = self.memory.states
        fitting = min(self._budget - step.rows, states.available if states else len(simple))
        simple, left_over = simple[:fitting], simple[fitting:]
        if states:
            each = [s.cache.states for s in simple if s.cache.states]
            StateBlocks.advance_all(states, each, [s.scheduled + 1 for s in simple], step)
        step.add_decodes(simple)
        for sequence in left_over:
            self._add_rows(step, sequence)

    def _add_rows(self, step: ScheduledBatch, sequence: Sequence) -> None:
        """Schedule as much of a sequence as the budget and the pools allow."""
        if sequence.state is not SequenceStatus.RUNNING:
            return  # preempted while this step was being built
        start, known, cache = sequence.scheduled, sequence.known, sequence.cache
        wanted = max(known, start + 1) + len(sequence.drafts)
        wanted = min(wanted, start + self._budget - step.rows)
        if wanted == start:
            return
        while (end := cache.reserve(wanted)) <= start:
            self._short = True
            if not self._preempt_for(sequence):
                return
        owed = len(self.running) - len(step.sequences)  # state blocks that this step may yet need
        if sequence.drafts:
            end = min(end, known + self.memory.spare_states(owed))
        drafts = sequence.drafts[: max(end - known, 0)]
        samples = 0 if end < known or sequence.index == PARENT else 1 + len(drafts)
        packed = array("i", drafts).tobytes()
        if extra := sequence.extra(start, end, samples, packed):
            step.extras[len(step.sequences)] = extra
        if drafts:
            step.drafts[len(step.sequences)] = drafts
        if start < known:
            step.token_ids.frombytes(sequence.tokens.packed(start, min(end, known)) + packed)
        else:
            step.token_ids.append(PLACEHOLDER_TOKEN)
        if start < sequence.prefill_end:
            step.prefill_rows += end - start
        step.add(sequence, end - start, samples)
        sequence.drafts = []
        if cache.states:
            wanted_states = [at for at in cache.states.snapshots if start < at < end]
            inner = wanted_states[: max(cache.states.pool.available - owed, 0)]
            cache.states.advance(step, sorted({*inner, *range(end - len(drafts), end + 1)}))
        sequence.describe(step)

    def _admit(self, sequence: Sequence) -> bool:
        job = sequence.job
        if job.handoff:
            return False
        reusable = len(job.scores or ()) if job.scoring else sequence.known - 1
        opened = self.memory.open(sequence.tokens, sequence.known, reusable, len(self.running))
        if opened is None:
            return False
        sequence.cache, hit = opened
        sequence.scheduled = sequence.committed = hit
        if job.cached_tokens is None:
            job.cached_tokens = min(hit, job.length)
        del self.waiting[sequence]
        self._seat(sequence)
        return True

    def _seat(self, sequence: Sequence) -> None:
        sequence.move(SequenceStatus.RUNNING)
        sequence.lane = self._lanes.pop()
        sequence.seated = False
        sequence.room = 0
        sequence.prefill_end = max(sequence.job.length, sequence.known - 1)
        sequence.runs_ahead = self._runs_ahead and sequence.plain and sequence.index != PARENT
        self.running.append(sequence)

    def _queue(self, sequence: Sequence, urgent: bool) -> None:
        sequence.move(SequenceStatus.WAITING)
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=not urgent)

    def _preempt_for(self, sequence: Sequence) -> bool:
        """Take the blocks of a younger sequence. The youngest just waits: what it lacks is held by its
        elders or by transfers, since every request fits alone."""
        if self.in_flight:
            return False
        if self.ready:
            victim, _ = self.ready.popitem()
        elif self.running[-1] is not sequence and not self.running[-1].in_flight:
            victim = self.running.pop()
        else:
            return False
        self.vacate(victim)
        victim.drafts, victim.room = [], 0
        self._queue(victim, urgent=True)
        self.preemptions += 1
        return True
