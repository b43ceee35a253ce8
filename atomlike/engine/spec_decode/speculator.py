"""Decides how many tokens to draft for each sequence.

Drafts change the time that an answer takes, and never its tokens. The length that pays follows from two
running estimates: each sequence's acceptance rate, and what one draft token costs at this batch size.
"""

from dataclasses import dataclass
from time import perf_counter
from typing import Protocol

from atomlike.engine.batch import ScheduledBatch
from atomlike.engine.scheduler import Scheduler
from atomlike.engine.sequence import Sequence
from atomlike.protocol.executor import Executor, WorkerInfo
from atomlike.protocol.plan import ModelRunnerOutput

_ACCEPTANCE_DECAY = 0.9  # the weight that a sequence's earlier results keep at each new one
_TIMING_WEIGHT = 0.2  # the weight of each new timing
# After a slow spell the cost may be so high that nothing is drafted, and then it is never measured again.
# So each step without drafts moves it this share of the way back to its initial value.
_COST_DECAY = 0.002
_STEPS_PER_BASELINE = 64  # one step in this many has no drafts, so that the time of a plain step stays known
# A draft token's cost, as a share of its sequence's plain step. The cap keeps drafts that are nearly
# certain to be accepted going when the clock is noisy.
_INITIAL_COST, _MIN_COST, _MAX_COST = 0.15, 0.03, 0.8
_COST_MARGIN = 1.1  # near break-even, a noisy acceptance rate loses more than it wins
# An expensive proposer that has been stopped for a sequence gets one retry, this many tokens later.
_RETRY_AFTER_TOKENS = 8
_ACCEPTED_TO_EARN_RETRY = 4  # with this many recently accepted drafts, it earns another retry


class Proposer(Protocol):
    """A source of draft tokens."""

    @property
    def is_cheap(self) -> bool:
        """Whether proposing costs next to nothing.

        If so, it is asked even while its drafts are not worth verifying, and they are only compared with
        the real tokens. That keeps the acceptance rate up to date.
        """

    @property
    def executor(self) -> Executor | None:
        """The workers of its own model, if it has one. They sleep and wake with the target's."""

    def propose(self, sequences: list[Sequence], counts: list[int]) -> list[list[int]]:
        """Up to `counts[i]` tokens that may follow the known tokens of `sequences[i]`."""

    def observe(self, batch: ScheduledBatch, output: ModelRunnerOutput) -> None:
        """Called after each step of the target model has been committed, prefill steps included."""

    def remove(self, sequence: Sequence) -> None:
        """The sequence has finished."""

    def reset_prefix_cache(self) -> None:
        """Forget what it has cached of earlier requests."""

    def close(self) -> None: ...


@dataclass
class _Acceptance:
    """How one sequence's recent drafts have fared. The counts decay, and start at a rate of 0.7."""

    accepted: float = 1.4
    drafted: float = 2.0
    unverified: tuple[int, int] | None = None  # (index in the output, token) of a draft that was not run
    verified_at: int = 0  # `num_tokens` just after its drafts were last verified
    retried: bool = False
    retry_at: int = 0  # a length of the output

    @property
    def rate(self) -> float:
        return self.accepted / self.drafted

    def record(self, accepted: bool) -> None:
        self.accepted = self.accepted * _ACCEPTANCE_DECAY + accepted
        self.drafted = self.drafted * _ACCEPTANCE_DECAY + 1


def best_length(acceptance_rate: float, cost: float, max_length: int) -> int:
    """The number of drafts that gives the most tokens per unit of time. A plain step takes one unit."""
    length, expected_tokens, next_accepted = 0, 1.0, acceptance_rate
    while length < max_length and next_accepted * (1 + length * cost) > expected_tokens * cost:
        length, expected_tokens = length + 1, expected_tokens + next_accepted
        next_accepted *= acceptance_rate
    return length


@dataclass
class _StepTiming:
    """What steps cost at about one batch size."""

    plain_s: float = 0.0  # per sequence, in a step with no drafts
    cost: float = _INITIAL_COST
    steps_since_plain: int = _STEPS_PER_BASELINE

    def record(self, seconds: float, num_sequences: int, num_drafts: int) -> None:
        if not num_drafts:
            seconds /= num_sequences
            # Noise only ever slows a step down, so a quicker timing is believed at once.
            averaged = self.plain_s + _TIMING_WEIGHT * (seconds - self.plain_s)
            self.plain_s = min(seconds, averaged) if self.plain_s else seconds
            self.steps_since_plain = 0
            self.cost += _COST_DECAY * (min(_INITIAL_COST, self.cost) - self.cost)
        elif self.plain_s:
            cost = min(max((seconds / self.plain_s - num_sequences) / num_drafts, _MIN_COST), _MAX_COST)
            self.cost += _TIMING_WEIGHT * (cost - self.cost)
            self.steps_since_plain += 1


class Speculator:
    def __init__(self, proposer: Proposer, max_drafts: int, scheduler: Scheduler, info: WorkerInfo) -> None:
        self.proposer = proposer
        self._max_drafts = max_drafts
        self._scheduler = scheduler
        self._info = info
        self._acceptance: dict[Sequence, _Acceptance] = {}
        self._timings: dict[int, _StepTiming] = {}  # by the batch size's power of two
        self._round_started_at = 0.0  # a round is one call of the proposer, and the step that verifies it
        self._catching_up = False  # the proposer had old tokens to compute, so this round's time is untypical

    def propose_drafts(self) -> None:
        """Set `draft_token_ids` on the sequences that the next step can decode."""
        self._scheduler.run_ready_sequences()
        decoding = [
            s
            for s in self._scheduler.running
            if s.prefill_end <= s.num_planned_tokens < s.num_tokens and not s.num_plans_in_flight
        ]
        if not decoding:
            return
        self._round_started_at, self._catching_up = perf_counter(), False
        timing = self._timing(len(decoding))
        if timing.steps_since_plain >= _STEPS_PER_BASELINE or not (limit := self._limit(len(decoding))):
            return
        lengths = {s: self._draft_length(s, timing.cost, limit) for s in decoding if not s.draft_token_ids}
        asked = [sequence for sequence, length in lengths.items() if length or self.proposer.is_cheap]
        if not self.proposer.is_cheap:
            self._catching_up = any(self._acceptance[s].verified_at < s.num_tokens - 1 for s in asked)
        proposals = self.proposer.propose(asked, [max(lengths[sequence], 1) for sequence in asked])
        for sequence, drafts in zip(asked, proposals, strict=True):
            if lengths[sequence]:
                sequence.draft_token_ids = (
                    sequence.matcher.valid_prefix(drafts) if sequence.matcher else drafts
                )
            elif drafts:
                self._acceptance[sequence].unverified = (len(sequence.tokens.output), drafts[0])

    def record_acceptance(self, sequence: Sequence, num_drafted: int, num_accepted: int) -> None:
        acceptance = self._acceptance[sequence]
        acceptance.verified_at = sequence.num_tokens + num_accepted + 1
        # The drafts after the first rejected one say nothing, because they followed a wrong token.
        for accepted in [True] * num_accepted + [False] * (num_accepted < num_drafted):
            acceptance.record(accepted)
        if acceptance.accepted >= _ACCEPTED_TO_EARN_RETRY:
            acceptance.retried = False

    def observe(self, batch: ScheduledBatch, output: ModelRunnerOutput) -> None:
        if not batch.num_prefill_tokens and not self._catching_up:
            seconds, num_sequences = perf_counter() - self._round_started_at, len(batch.sequences)
            self._timing(num_sequences).record(seconds, num_sequences, batch.num_tokens - num_sequences)
        self.proposer.observe(batch, output)

    def remove(self, sequence: Sequence) -> None:
        self._acceptance.pop(sequence, None)
        self.proposer.remove(sequence)

    def _timing(self, num_sequences: int) -> _StepTiming:
        return self._timings.setdefault(num_sequences.bit_length(), _StepTiming())

    def _limit(self, num_sequences: int) -> int:
        """The most drafts for each sequence.

        Drafts take no row or state block that a sequence needs, and never make a step too large for mono.
        """
        max_tokens, mono = self._info.max_num_batched_tokens, self._info.mono
        if mono.enabled and num_sequences <= mono.max_rows:
            max_tokens = min(max_tokens, mono.max_rows)
        spare_states = self._scheduler.num_spare_states(num_sequences)
        return max(min(self._max_drafts, max_tokens // num_sequences - 1, spare_states // num_sequences), 0)

    def _draft_length(self, sequence: Sequence, cost: float, limit: int) -> int:
        acceptance, output = self._acceptance.setdefault(sequence, _Acceptance()), sequence.tokens.output
        if acceptance.unverified and acceptance.unverified[0] < len(output):
            index, token = acceptance.unverified
            acceptance.record(output[index] == token)
            acceptance.unverified = None
        length = best_length(acceptance.rate, cost * _COST_MARGIN, limit)
        if not length and not self.proposer.is_cheap and not acceptance.retried:
            if not acceptance.retry_at:
                acceptance.retry_at = len(output) + _RETRY_AFTER_TOKENS
            elif len(output) >= acceptance.retry_at:
                self._acceptance[sequence] = _Acceptance(retried=True)
                length = 1
        return min(length, sequence.seq_group.max_len - sequence.num_tokens - 1)
