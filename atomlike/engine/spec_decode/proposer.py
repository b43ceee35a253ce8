"""Speculation with a proposer, which runs in the engine and sees only token ids."""

from typing import Protocol

from atomlike.config import EngineConfig
from atomlike.engine.batch import ScheduledBatch
from atomlike.engine.scheduler import Scheduler
from atomlike.engine.sequence import Sequence
from atomlike.engine.spec_decode.speculator import Speculator, room_for_drafts, set_drafts
from atomlike.protocol.executor import Executor, WorkerInfo

_INITIAL_MODEL_COST = 0.3  # of a draft from a whole model, as a share of its sequence's plain step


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

    def remove(self, sequence: Sequence) -> None:
        """The sequence has finished."""

    def reset_prefix_cache(self) -> None:
        """Forget what it has cached of earlier requests."""

    def close(self) -> None: ...


class ProposerSpeculator(Speculator):
    """A proposer needs a sequence's newest token. So while any sequence drafts, none is scheduled ahead."""

    def __init__(
        self, proposer: Proposer, config: EngineConfig, scheduler: Scheduler, info: WorkerInfo
    ) -> None:
        super().__init__(config, scheduler, info)
        self._proposer = proposer
        self._catching_up = False  # the proposer had old tokens to compute, so this step's time is untypical
        if not proposer.is_cheap:
            self._initial_cost = _INITIAL_MODEL_COST

    def remove(self, sequence: Sequence) -> None:
        super().remove(sequence)
        self._proposer.remove(sequence)

    def _propose(self, decoding: list[Sequence]) -> list[Sequence]:
        max_tokens, mono = self._info.max_num_batched_tokens, self._info.mono
        if mono.enabled and len(decoding) <= mono.max_rows:  # these drafts are not worth leaving mono for
            max_tokens = min(max_tokens, mono.max_rows)
        if not (limit := self._limit(len(decoding), max_tokens)):
            return []
        cost = self._timing(len(decoding)).cost
        lengths = {s: self._draft_length(s, cost, limit) for s in decoding if not s.draft_token_ids}
        drafts = self._ask_cheap(lengths) if self._proposer.is_cheap else self._ask_costly(lengths)
        for sequence, token_ids in drafts.items():
            if not sequence.num_plans_in_flight:
                set_drafts(sequence, token_ids)
        in_flight = [s for s in decoding if s.num_plans_in_flight]
        return in_flight if any(s in drafts for s in in_flight) else []

    def _ask_cheap(self, lengths: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        """The drafts of each sequence that has some. A sequence in flight is asked only to find that out."""
        proposals = self._proposer.propose(list(lengths), [max(length, 1) for length in lengths.values()])
        drafts = {}
        for (sequence, length), token_ids in zip(lengths.items(), proposals, strict=True):
            if token_ids and length:
                drafts[sequence] = token_ids
            elif token_ids:
                self._acceptance_of(sequence).unverified = (len(sequence.tokens.output), token_ids[0])
        return drafts

    def _ask_costly(self, lengths: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        """The drafts of each sequence that wants some. Those of a sequence in flight are left empty."""
        drafts: dict[Sequence, list[int]] = {sequence: [] for sequence, length in lengths.items() if length}
        asked = [sequence for sequence in drafts if not sequence.num_plans_in_flight]
        for sequence in asked:
            acceptance = self._acceptance_of(sequence)
            acceptance.spend_retry(is_last=True)
            self._catching_up |= acceptance.verified_at < sequence.num_tokens - 1
        drafts.update(zip(asked, self._proposer.propose(asked, [lengths[s] for s in asked]), strict=True))
        return drafts

    def _draft_length(self, sequence: Sequence, cost: float, limit: int) -> int:
        acceptance, output = self._acceptance_of(sequence), sequence.tokens.output
        if acceptance.unverified and acceptance.unverified[0] < len(output):
            index, token = acceptance.unverified
            acceptance.record(output[index] == token)
            acceptance.unverified = None
        if self._forced_length:
            length = limit
        elif self._proposer.is_cheap:
            length = acceptance.length(cost, limit)
        else:
            length = acceptance.length_or_retry(cost, limit, sequence.num_tokens, catches_up=True)
        return min(length, room_for_drafts(sequence))

    def _drafts_paid_for(self, batch: ScheduledBatch) -> float | None:
        was_catching_up, self._catching_up = self._catching_up, False
        return None if was_catching_up else sum(batch.num_drafts.values())
