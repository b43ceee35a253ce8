"""Made-up plans for start-up, while no request owns a lane or a block."""

import numpy as np

from atomlike.protocol.plan import EMPTY_STATE, Plan, Seat, TableWrite
from atomlike.worker.sizing import Sizes

_PREFIX_TOKENS = 300  # enough for attention to split its work


def _tokens(count: int, vocabulary: int) -> bytes:
    return np.random.default_rng(count).integers(vocabulary, size=count, dtype=np.int32).tobytes()


def _seats(count: int) -> list[Seat]:
    """With the settings that take the most memory to sample for."""
    return [
        Seat(lane=lane, prompt_length=1, temperature=1.0, top_p=0.9, logit_bias={0: 1.0}, logprobs=20)
        for lane in range(count)
    ]


def largest_step(sizes: Sizes, step_tokens: int, vocabulary: int) -> Plan:
    """The most rows, and the most that sample. They all share block 0, so the results mean nothing."""
    sequences = min(sizes.lanes, step_tokens)
    counts = [min(len(rows), sizes.max_model_len) for rows in np.array_split(range(step_tokens), sequences)]
    return Plan(
        lanes=list(range(sequences)),
        starts=[0] * sequences,
        counts=counts,
        samples=[1] * sequences,
        tokens=_tokens(sum(counts), vocabulary),
        seats=_seats(sequences),
        state_reads=[EMPTY_STATE] * sequences,
    )


class Fork:
    """A prefix, and decode steps whose rows each continue it in a block of their own."""

    def __init__(self, sizes: Sizes, most_tokens: int, vocabulary: int) -> None:
        self._vocabulary, size = vocabulary, sizes.groups[0].block_tokens
        self._tabled = [index for index, group in enumerate(sizes.groups) if group.kind.name != "recurrent"]
        blocks = min(group.blocks for group in sizes.groups)
        # With no prefix a row attends only to itself, and the last bit of its FP8 value would decide a lot.
        wanted = max(_PREFIX_TOKENS, size)
        self._blocks = min(min(most_tokens, wanted, sizes.max_model_len - 1) // size, blocks // 2)
        self._length = self._blocks * size
        self.most_rows = min(sizes.lanes, blocks - self._blocks)

    def prefix(self) -> Plan | None:
        """None if the pools are too small for one. The state after it goes to block 0."""
        if not self._length:
            return None
        return Plan(
            lanes=[0],
            starts=[0],
            counts=[self._length],
            samples=[1],
            tokens=_tokens(self._length, self._vocabulary),
            seats=_seats(1),
            table_writes=[TableWrite(group, 0, 0, list(range(self._blocks))) for group in self._tabled],
            state_reads=[EMPTY_STATE],
            state_writes=[(self._length - 1, 0)],
        )

    def decode(self, rows: int) -> Plan:
        own = range(self._blocks, self._blocks + rows)
        return Plan(
            lanes=list(range(rows)),
            starts=[self._length] * rows,
            counts=[1] * rows,
            samples=[1] * rows,
            tokens=_tokens(rows, self._vocabulary),
            seats=_seats(rows),
            table_writes=[
                TableWrite(group, lane, 0, [*range(self._blocks), block])
                for group in self._tabled
                for lane, block in enumerate(own)
            ],
            state_reads=[0 if self._length else EMPTY_STATE] * rows,
            state_writes=list(enumerate(own)),
        )
