"""Adds up an embedding request's hidden states, which arrive as one sum for each chunk of its prompt."""

import numpy as np

from atomlike.protocol.pooling import PoolingParams


class Pooler:
    """Averages the hidden states of a prompt's last positions: only one of them, or else all.

    The workers' sums are exact, so the total has the same bits however the prompt was cut into chunks. It
    is kept here and not on the workers, so it outlives a preemption, and a step can be redone.
    """

    def __init__(self, params: PoolingParams, prompt_len: int) -> None:
        self._params = params
        # The first position that is still to be added. A prefix hit must not pass it.
        self.next_position = prompt_len - 1 if params.method == "last" else 0
        self._count = prompt_len - self.next_position
        self._total: np.ndarray | None = None  # float64 [hidden_size]

    def num_rows(self, start: int, end: int) -> int:
        """How many of its last rows a step over positions `start` to `end` must sum."""
        return max(end - max(start, self.next_position), 0)

    def add(self, hidden_sum: bytes, end: int) -> bool:
        """Take the sum from a step that ended at position `end`. Returns False if it is not finite."""
        part = np.frombuffer(hidden_sum, np.float64)
        self._total = part if self._total is None else self._total + part
        self.next_position = end
        return bool(np.isfinite(part).all())

    def embedding(self) -> bytes:
        """Little-endian float32, once every position has been added."""
        assert self._total is not None
        vector = self._total[: self._params.dimensions] / self._count
        if self._params.normalize and (length := np.sqrt(np.square(vector).sum())):
            vector /= length
        return vector.astype("<f4").tobytes()
