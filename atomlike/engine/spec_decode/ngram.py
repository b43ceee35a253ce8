"""Drafts by looking up the latest tokens earlier in the same sequence."""

from array import array

from atomlike.engine.batch import ScheduledBatch
from atomlike.engine.sequence import Sequence
from atomlike.protocol.plan import ModelRunnerOutput
from atomlike.protocol.token_ids import ID_BYTES

_SUFFIXES = (2, 3, 5, 8)  # lengths to look for; the longest that is found wins
_STEP_TOKENS, _LEAST_TOKENS = 65536, 1024  # searched in one step, and for one sequence however many share it


def continuation(ids: bytes, count: int) -> list[int]:
    """What followed the latest earlier occurrence of the ids' longest listed suffix."""
    follows, before = 0, len(ids) - ID_BYTES
    for length in _SUFFIXES:
        suffix = ids[-length * ID_BYTES :]
        while (at := ids.rfind(suffix, 0, before)) > 0 and at % ID_BYTES:  # bytes that straddle two ids
            before = at + len(suffix) - 1
        if at < 0:
            break
        follows = before = at + len(suffix)
    if not follows:
        return []
    seen = array("i", ids[follows : follows + count * ID_BYTES]).tolist()
    return (seen * count)[:count]  # a match close to the end is a cycle


class NgramProposer:
    free = True

    def propose(self, sequences: list[Sequence], counts: list[int]) -> list[list[int]]:
        horizon = max(_STEP_TOKENS // max(len(sequences), 1), _LEAST_TOKENS)
        return [
            continuation(sequence.tokens.packed(max(sequence.known - horizon, 0), sequence.known), count)
            for sequence, count in zip(sequences, counts, strict=True)
        ]

    def observe(self, step: ScheduledBatch, result: ModelRunnerOutput) -> None:
        """The tokens are all that it needs."""

    def forget(self, sequence: Sequence) -> None:
        """It keeps nothing."""

    def close(self) -> None:
        """It holds nothing."""
