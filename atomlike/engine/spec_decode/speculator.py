"""What every method of speculation has in common: draft lengths, timings and forced acceptance.

Drafts change the time that an answer takes, and never its tokens, unless acceptance is forced. A subclass
says where they come from: a proposer in the engine, or a drafter in the worker.
"""

import random
from abc import ABC, abstractmethod
from time import perf_counter

from atomlike.config import EngineConfig
from atomlike.engine.batch import ScheduledBatch
from atomlike.engine.scheduler import Scheduler
from atomlike.engine.sequence import Sequence
from atomlike.engine.spec_decode.draft_length import USUAL_RATE, Acceptance, StepTiming
from atomlike.protocol.executor import WorkerInfo
from atomlike.protocol.plan import ModelRunnerOutput

_INITIAL_COST = 0.15  # of a draft, as a share of its sequence's plain step, until it has been measured


class Speculator(ABC):
    def __init__(self, config: EngineConfig, scheduler: Scheduler, info: WorkerInfo) -> None:
        self._max_drafts, self._forced_length = config.num_speculative_tokens, config.forced_acceptance_length
        self._scheduler = scheduler
        self._info = info
        self._initial_cost = _INITIAL_COST
        self._acceptance: dict[Sequence, Acceptance] = {}
        self._timings: dict[int, StepTiming] = {}  # by the batch size's power of two
        self._last_commit_at = 0.0
        self._is_prefilling = False  # whether the newest batch has prompt tokens, while others decode
        self._spare_states = 0  # for drafts, before the newest batch took any
        self._rng = random.Random(0)

    def schedule(self) -> ScheduledBatch | None:
        """The scheduler's next batch, with drafts."""
        started_at, scheduler = perf_counter(), self._scheduler
        scheduler.run_ready_sequences()
        decoding = [
            s
            for s in scheduler.running
            if s.prefill_end <= s.num_planned_tokens and (s.can_run_ahead or not s.num_plans_in_flight)
        ]
        self._spare_states = scheduler.num_spare_states(len(decoding))
        held = {s for s in decoding if s.num_plans_in_flight and self._is_near_min_tokens(s)}
        held.update(self._propose(decoding) if decoding else ())
        if batch := scheduler.schedule(held):
            batch.started_at, self._is_prefilling = started_at, bool(batch.num_prefill_tokens and decoding)
            self._complete(batch)
        return batch

    def max_steps(self, batch: ScheduledBatch) -> int:
        """The most steps that the batch's plan may run. Nothing is drafted between them, so a sequence gets
        more only as its last accepted draft recedes."""
        if batch.num_drafts or batch.num_to_draft or self._forced_length:
            return 1
        return 1 + min(s.num_tokens - self._acceptance_of(s).accepted_at for s in batch.sequences) // 2

    def record_acceptance(self, sequence: Sequence, num_drafted: int, num_accepted: int) -> None:
        acceptance = self._acceptance_of(sequence)
        acceptance.verified_at = sequence.num_tokens + num_accepted + 1
        if num_accepted:
            acceptance.accepted_at = acceptance.verified_at
        acceptance.record_step(num_drafted, num_accepted)

    def observe(self, batch: ScheduledBatch, output: ModelRunnerOutput) -> None:
        """Called after each step has been committed, prefill steps included."""
        now, size = perf_counter(), len(batch.sequences)
        seconds, self._last_commit_at = now - max(batch.started_at, self._last_commit_at), now
        if not batch.num_prefill_tokens and (num_drafts := self._drafts_paid_for(batch)) is not None:
            self._timing(size).record(seconds / output.num_steps, size, num_drafts)

    def remove(self, sequence: Sequence) -> None:
        """The sequence has finished."""
        self._acceptance.pop(sequence, None)

    @abstractmethod
    def _propose(self, decoding: list[Sequence]) -> list[Sequence]:
        """Set `draft_token_ids` on these sequences. Returns those that must wait for their plan in flight."""

    @abstractmethod
    def _drafts_paid_for(self, batch: ScheduledBatch) -> float | None:
        """How many drafts the batch's time is due to, or None if it is not typical."""

    def _complete(self, batch: ScheduledBatch) -> None:
        """Add to a batch that has just been built."""
        if self._forced_length:
            for index, count in batch.num_drafts.items():
                batch.num_forced[index] = min(int(self._forced_length - 1 + self._rng.random()), count)

    def _limit(self, num_sequences: int, max_tokens: int) -> int:
        """The most drafts for each sequence. They take no row or state block that a sequence needs."""
        # A step with prompt tokens cannot show the time of a plain one, so it is not kept free of drafts.
        if self._timing(num_sequences).needs_plain_step and not (self._forced_length or self._is_prefilling):
            return 0
        by_states = self._spare_states // num_sequences
        return max(min(self._max_drafts, max_tokens // num_sequences - 1, by_states), 0)

    def _is_near_min_tokens(self, sequence: Sequence) -> bool:
        """Whether the drafts in flight decide which rows of its next step have the stop tokens masked."""
        seq_group = sequence.seq_group
        distance = seq_group.prompt_len + seq_group.params.min_tokens - sequence.num_planned_tokens
        return (
            sequence.num_planned_tokens > sequence.num_tokens
            and bool(seq_group.stop_ids and seq_group.params.min_tokens)
            and abs(distance) <= self._max_drafts + 1
        )

    def _initial_rate(self) -> float:
        """The acceptance rate that a new sequence starts from."""
        return USUAL_RATE

    def _acceptance_of(self, sequence: Sequence) -> Acceptance:
        if sequence not in self._acceptance:
            temperature = sequence.seq_group.params.temperature
            self._acceptance[sequence] = Acceptance(temperature, sequence.num_tokens, self._initial_rate())
        return self._acceptance[sequence]

    def _timing(self, num_sequences: int) -> StepTiming:
        key = num_sequences.bit_length()
        if key not in self._timings:
            self._timings[key] = StepTiming(self._initial_cost, self._initial_cost)
        return self._timings[key]


def room_for_drafts(sequence: Sequence) -> int:
    """How many drafts its next step can have before `max_tokens`, if those in flight are all accepted."""
    return max(sequence.seq_group.max_len - sequence.num_planned_tokens - 2, 0)


def set_drafts(sequence: Sequence, drafts: list[int]) -> None:
    sequence.draft_token_ids = sequence.matcher.valid_prefix(drafts) if sequence.matcher else drafts
