"""Predicts from recent timings how long a KV load and a step will take. The fresh poll goes by these."""

import math
from collections import deque

from atomlike.engine.batch import ScheduledBatch

_LOADS_KEPT, _LOADS_COMPARED = 64, 8
_STEPS_KEPT, _STEPS_COMPARED = 8, 3


class LoadForecast:
    """Errs on the long side, because a wait that just misses its landing gains nothing."""

    def __init__(self) -> None:
        self._recent: deque[tuple[int, float]] = deque(maxlen=_LOADS_KEPT)  # (size, seconds), newest first

    def record(self, size: int, seconds: float) -> None:
        self._recent.appendleft((size, seconds))

    def predict(self, size: int) -> float:
        """The seconds for a load of `size`, which is at least 1. Infinite until a load has been timed."""
        nearest = sorted(self._recent, key=lambda load: abs(load[0].bit_length() - size.bit_length()))
        # A load has a fixed cost and a cost for each block, so twice the size takes at most twice as long.
        bounds = sorted(seconds * max(size / other, 1) for other, seconds in nearest[:_LOADS_COMPARED])
        # The slowest is left out. It may be the first of all, which had to pair the two servers.
        return bounds[max(len(bounds) - 2, 0)] if bounds else math.inf


class StepForecast:
    """Errs on the short side, because a plan that is built too late leaves the device idle."""

    def __init__(self) -> None:
        # (tokens, context, seconds), newest first
        self._recent: deque[tuple[int, int, float]] = deque(maxlen=_STEPS_KEPT)

    def record(self, batch: ScheduledBatch, seconds: float) -> None:
        self._recent.appendleft((batch.num_tokens, _context(batch), seconds))

    @property
    def shortest(self) -> float:
        return min((seconds for _, _, seconds in self._recent), default=0)

    def predict(self, batch: ScheduledBatch) -> float:
        tokens, context = batch.num_tokens, _context(batch)
        # A step with half the tokens, or half the context, takes at least half as long.
        scaled = [(min(tokens / t, context / c, 1), seconds) for t, c, seconds in self._recent]
        nearest = sorted(scaled, key=lambda step: -step[0])[:_STEPS_COMPARED]
        return min((share * seconds for share, seconds in nearest), default=0)


def _context(batch: ScheduledBatch) -> int:
    return sum(batch.start_positions) + batch.num_tokens
