"""Made-up plans for start-up, while no request owns a lane or a block."""

import numpy as np

from atomlike.protocol.cache_spec import ZERO_STATE
from atomlike.protocol.plan import BlockTableUpdate, Plan, SamplingMetadata
from atomlike.worker.sizing import PoolSizes

_PREFIX_TOKENS = 300  # enough for attention to split its work


def _tokens(count: int, vocabulary: int) -> bytes:
    return np.random.default_rng(count).integers(vocabulary, size=count, dtype=np.int32).tobytes()


def _seats(count: int) -> list[SamplingMetadata]:
    """With the settings that take the most memory to sample for."""
    return [
        SamplingMetadata(
            req_pool_idx=lane, prompt_len=1, temperature=1.0, top_p=0.9, logit_bias={0: 1.0}, logprobs=20
        )
        for lane in range(count)
    ]


def largest_step(sizes: PoolSizes, step_tokens: int, vocabulary: int) -> Plan:
    """The most rows, and the most that sample. They all share block 0, so the results mean nothing."""
    sequences = min(sizes.max_num_seqs, step_tokens)
    counts = [min(len(rows), sizes.max_model_len) for rows in np.array_split(range(step_tokens), sequences)]
    return Plan(
        req_pool_indices=list(range(sequences)),
        start_positions=[0] * sequences,
        query_lens=counts,
        num_samples=[1] * sequences,
        token_ids=_tokens(sum(counts), vocabulary),
        sampling_metadata=_seats(sequences),
        state_reads=[ZERO_STATE] * sequences,
    )


class Fork:
    """A prefix, and decode steps whose rows each continue it in a block of their own."""

    def __init__(self, sizes: PoolSizes, most_tokens: int, vocabulary: int) -> None:
        self._vocabulary, size = vocabulary, sizes.groups[0].block_tokens
        self._tabled = [index for index, group in enumerate(sizes.groups) if group.kind.name != "recurrent"]
        blocks = min(group.blocks for group in sizes.groups)
        # With no prefix a row attends only to itself, and the last bit of its FP8 value would decide a lot.
        wanted = max(_PREFIX_TOKENS, size)
        self._blocks = min(min(most_tokens, wanted, sizes.max_model_len - 1) // size, blocks // 2)
        self._length = self._blocks * size
        self.most_rows = min(sizes.max_num_seqs, blocks - self._blocks)

    def prefix(self) -> Plan | None:
        """None if the pools are too small for one. The state after it goes to block 0."""
        if not self._length:
            return None
        return Plan(
            req_pool_indices=[0],
            start_positions=[0],
            query_lens=[self._length],
            num_samples=[1],
            token_ids=_tokens(self._length, self._vocabulary),
            sampling_metadata=_seats(1),
            block_table_updates=[
                BlockTableUpdate(group, 0, 0, list(range(self._blocks))) for group in self._tabled
            ],
            state_reads=[ZERO_STATE],
            state_writes=[(self._length - 1, 0)],
        )

    def decode(self, rows: int) -> Plan:
        own = range(self._blocks, self._blocks + rows)
        return Plan(
            req_pool_indices=list(range(rows)),
            start_positions=[self._length] * rows,
            query_lens=[1] * rows,
            num_samples=[1] * rows,
            token_ids=_tokens(rows, self._vocabulary),
            sampling_metadata=_seats(rows),
            block_table_updates=[
                BlockTableUpdate(group, lane, 0, [*range(self._blocks), block])
                for group in self._tabled
                for lane, block in enumerate(own)
            ],
            state_reads=[0 if self._length else ZERO_STATE] * rows,
            state_writes=list(enumerate(own)),
        )
