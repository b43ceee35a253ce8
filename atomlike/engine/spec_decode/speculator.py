"""How many tokens to draft for each sequence. Drafts change the time an answer takes, never its tokens."""

from dataclasses import dataclass
from time import perf_counter
from typing import Protocol

from atomlike.engine.batch import ScheduledBatch
from atomlike.engine.scheduler import Scheduler
from atomlike.engine.sequence import Sequence
from atomlike.protocol.executor import WorkerInfo
from atomlike.protocol.plan import ModelRunnerOutput

_MEMORY = 0.9  # how much of a record survives each judged token
_TIMING_WEIGHT = 0.2
_COST_DECAY = 0.002  # per plain step, or one dear spell would stop drafting, and so measuring, for good
_STEPS_PER_BASELINE = 64  # one step in this many has no drafts, so that their cost stays known
# A draft's cost, in plain steps of its sequence. The ceiling lets near-certain drafts through a noisy clock.
_FIRST_COST, _LEAST_COST, _MOST_COST = 0.15, 0.03, 0.8
_MARGIN = 1.1  # on that cost: near break-even, a noisy chance loses more than it wins
_REST = 8  # tokens before a second chance, for a proposer whose tries are not free
_PROVEN = 4  # recent hits that earn another


class Proposer(Protocol):
    @property
    def free(self) -> bool:
        """Whether proposing costs next to nothing. Then guesses are judged even when not worth verifying."""

    def propose(self, sequences: list[Sequence], counts: list[int]) -> list[list[int]]:
        """Up to `counts[i]` tokens that may follow the known tokens of `sequences[i]`."""

    def observe(self, step: ScheduledBatch, result: ModelRunnerOutput) -> None:
        """Called for each committed step, prefills included. A drafter that feeds on the target's hidden
        states learns here which rows of which lanes were kept: those below each sequence's `committed`."""

    def forget(self, sequence: Sequence) -> None:
        """The sequence has finished."""

    def close(self) -> None: ...


@dataclass
class _Record:
    """One sequence's recent luck."""

    hits: float = 1.4
    tries: float = 2.0
    guess: tuple[int, int] | None = None  # (index in the output, token): proposed but not verified
    verified_at: int = 0  # the known length after its drafts were last verified
    rested: bool = False
    resume_at: int = 0  # output length

    @property
    def chance(self) -> float:
        return self.hits / self.tries

    def note(self, hit: bool) -> None:
        self.hits = self.hits * _MEMORY + hit
        self.tries = self.tries * _MEMORY + 1


def best_length(chance: float, cost: float, most: int) -> int:
    """The draft length that gives most tokens per unit of time, if each draft is right with `chance`."""
    length, tokens, reached = 0, 1.0, chance
    while length < most and reached * (1 + length * cost) > tokens * cost:
        length, tokens, reached = length + 1, tokens + reached, reached * chance
    return length


@dataclass
class _Timing:
    """What steps cost at about one batch size."""

    plain: float = 0.0  # seconds per sequence, with no drafts
    cost: float = _FIRST_COST
    since_plain: int = _STEPS_PER_BASELINE

    def note(self, seconds: float, sequences: int, drafts: int) -> None:
        if not drafts:
            seconds /= sequences
            # A step is often slowed by chance and never sped up, so a quicker one is believed at once.
            self.plain = (
                min(seconds, self.plain + _TIMING_WEIGHT * (seconds - self.plain)) if self.plain else seconds
            )
            self.since_plain = 0
            self.cost += _COST_DECAY * (min(_FIRST_COST, self.cost) - self.cost)
        elif self.plain:
            cost = min(max((seconds / self.plain - sequences) / drafts, _LEAST_COST), _MOST_COST)
            self.cost += _TIMING_WEIGHT * (cost - self.cost)
            self.since_plain += 1


class Speculator:
    def __init__(self, proposer: Proposer, most: int, scheduler: Scheduler, info: WorkerInfo) -> None:
        self._proposer = proposer
        self._most = most
        self._scheduler = scheduler
        self._info = info
        self._records: dict[Sequence, _Record] = {}
        self._timings: dict[int, _Timing] = {}
        self._began = 0.0  # the newest round of drafting
        self._catching_up = False  # in that round, which therefore says little about the next

    def draft(self) -> None:
        """Set `drafts` on the sequences that the next step can decode."""
        self._scheduler.seat_ready()
        decoding = [
            sequence
            for sequence in self._scheduler.running
            if sequence.prefill_end <= sequence.scheduled < sequence.known and not sequence.in_flight
        ]
        if not decoding:
            return
        self._began, self._catching_up = perf_counter(), False
        timing = self._timing(len(decoding))
        if timing.since_plain >= _STEPS_PER_BASELINE or not (most := self._most_for(len(decoding))):
            return
        lengths = {s: self._length(s, timing.cost, most) for s in decoding if not s.drafts}
        asked = [sequence for sequence, length in lengths.items() if length or self._proposer.free]
        if not self._proposer.free:
            self._catching_up = any(self._records[s].verified_at < s.known - 1 for s in asked)
        proposals = self._proposer.propose(asked, [max(lengths[sequence], 1) for sequence in asked])
        for sequence, drafts in zip(asked, proposals, strict=True):
            if lengths[sequence]:
                sequence.drafts = sequence.matcher.trim(drafts) if sequence.matcher else drafts
            elif drafts:
                self._records[sequence].guess = (len(sequence.tokens.output), drafts[0])

    def score(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        record = self._records[sequence]
        record.verified_at = sequence.known + accepted + 1
        for hit in [True] * accepted + [False] * (accepted < drafted):
            record.note(hit)
        if record.hits >= _PROVEN:
            record.rested = False

    def observe(self, step: ScheduledBatch, result: ModelRunnerOutput) -> None:
        if not step.prefill_rows and not self._catching_up:
            sequences = len(step.sequences)
            self._timing(sequences).note(perf_counter() - self._began, sequences, step.rows - sequences)
        self._proposer.observe(step, result)

    def forget(self, sequence: Sequence) -> None:
        self._records.pop(sequence, None)
        self._proposer.forget(sequence)

    def _timing(self, sequences: int) -> _Timing:
        return self._timings.setdefault(sequences.bit_length(), _Timing())

    def _most_for(self, sequences: int) -> int:
        """Drafts take no row or state block that a sequence needs, and never push a step off mono."""
        rows, mono = self._info.max_num_batched_tokens, self._info.mono
        if mono.enabled and sequences <= mono.max_rows:
            rows = min(rows, mono.max_rows)
        spare = self._scheduler.memory.spare_states(sequences)
        return max(min(self._most, rows // sequences - 1, spare // sequences), 0)

    def _length(self, sequence: Sequence, cost: float, most: int) -> int:
        record, output = self._records.setdefault(sequence, _Record()), sequence.tokens.output
        if record.guess and record.guess[0] < len(output):
            record.note(output[record.guess[0]] == record.guess[1])
            record.guess = None
        length = best_length(record.chance, cost * _MARGIN, most)
        if not length and not self._proposer.free and not record.rested:
            if not record.resume_at:
                record.resume_at = len(output) + _REST
            elif len(output) >= record.resume_at:
                self._records[sequence] = _Record(rested=True)
                length = 1
        return min(length, sequence.job.limit - sequence.known - 1)
