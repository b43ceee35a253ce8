"""Speculation with a drafter that runs in the worker: MTP, EAGLE3 or DSpark.

Each plan orders the drafts that the sequence's next step will verify. They come back with its output. If the
next step is planned before that, it has placeholders for them, which the worker fills in.
"""

from dataclasses import dataclass, field

from atomlike.config import EngineConfig
from atomlike.engine.batch import ScheduledBatch
from atomlike.engine.scheduler import Scheduler
from atomlike.engine.sequence import Sequence, SequenceStatus
from atomlike.engine.spec_decode.draft_length import USUAL_RATE, Acceptance, confident_lengths
from atomlike.engine.spec_decode.speculator import Speculator, room_for_drafts, set_drafts
from atomlike.protocol.executor import WorkerInfo
from atomlike.protocol.plan import PLACEHOLDER_TOKEN, ModelRunnerOutput
from atomlike.protocol.token_ids import unpack_ids


@dataclass
class _Drafts:
    """Those of a sequence's newest plan."""

    token_ids: list[int] = field(default_factory=list)  # placeholders, until that plan is back
    # These are of the newest drafts that are back, and stand in for those of any that are still being made.
    confidences: list[float] = field(default_factory=list)


class DrafterSpeculator(Speculator):
    def __init__(self, config: EngineConfig, scheduler: Scheduler, info: WorkerInfo) -> None:
        super().__init__(config, scheduler, info)
        self._uses_confidence = config.confidence_schedule
        self._drafts: dict[Sequence, _Drafts] = {}
        self._overall = Acceptance(temperature=0, num_tokens=0)  # of all sequences

    def record_acceptance(self, sequence: Sequence, num_drafted: int, num_accepted: int) -> None:
        super().record_acceptance(sequence, num_drafted, num_accepted)
        self._overall.record_step(num_drafted, num_accepted)

    def observe(self, batch: ScheduledBatch, output: ModelRunnerOutput) -> None:
        super().observe(batch, output)
        for index, count in batch.num_to_draft.items():
            sequence = batch.sequences[index]
            if sequence.status is SequenceStatus.FINISHED:
                continue
            drafts = self._drafts[sequence]
            drafts.confidences = output.draft_confidences.get(index, [])
            if not sequence.num_plans_in_flight:
                drafts.token_ids = output.draft_token_ids[index][:count]

    def remove(self, sequence: Sequence) -> None:
        # A sequence may end before its first retry. Without this, short requests would never draft again.
        if sequence.tokens.output and not self._acceptance_of(sequence).verified_at:
            self._overall.record(accepted=True)
        super().remove(sequence)
        self._drafts.pop(sequence, None)

    def _initial_rate(self) -> float:
        """A drafter that has been failing everywhere is not tried at once on a new sequence."""
        return min(self._overall.rate, USUAL_RATE)

    def _propose(self, decoding: list[Sequence]) -> list[Sequence]:
        limit, confidences = self._limit(len(decoding), self._info.max_num_batched_tokens), []
        for sequence in decoding:
            drafts = self._drafts.get(sequence) or _Drafts()
            set_drafts(sequence, drafts.token_ids[: min(limit, room_for_drafts(sequence))])
            confidences.append(drafts.confidences[: len(sequence.draft_token_ids)])
        if self._uses_confidence:
            lengths = confident_lengths(confidences, self._timing(len(decoding)).cost)
            for sequence, length in zip(decoding, lengths, strict=True):
                # One draft is always verified, so that a drafter which never pays is found out and stopped.
                del sequence.draft_token_ids[max(length, 1) :]
        return []

    def _complete(self, batch: ScheduledBatch) -> None:
        super()._complete(batch)
        size = len(batch.sequences)
        limit, cost = self._limit(size, self._info.max_num_batched_tokens), self._timing(size).cost
        for index, sequence in enumerate(batch.sequences):
            end = sequence.num_planned_tokens
            if not batch.num_samples[index]:
                if next_token := sequence.tokens.packed(end, end + 1):
                    batch.next_token_ids[index] = int(unpack_ids(next_token)[0])
                continue
            room = sequence.seq_group.max_len - (end - batch.num_drafts.get(index, 0)) - 2
            count = self._draft_length(sequence, cost, min(limit, room)) if min(limit, room) > 0 else 0
            if count and self._scheduler.add_lookahead(batch, sequence, self._max_drafts):
                batch.num_to_draft[index] = count
                self._acceptance_of(sequence).spend_retry(is_last=False)
            drafts = self._drafts.setdefault(sequence, _Drafts())
            drafts.token_ids = [PLACEHOLDER_TOKEN] * batch.num_to_draft.get(index, 0)

    def _draft_length(self, sequence: Sequence, cost: float, limit: int) -> int:
        if self._forced_length:
            return limit
        length = self._acceptance_of(sequence).length_or_retry(cost, limit, sequence.num_tokens)
        return limit if length and self._uses_confidence else length

    def _drafts_paid_for(self, batch: ScheduledBatch) -> float:
        """A draft is made in one step and verified in the next, so each bears half of its cost."""
        return (sum(batch.num_drafts.values()) + sum(batch.num_to_draft.values())) / 2
