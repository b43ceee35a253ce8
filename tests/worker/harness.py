"""Drives a real worker with hand-made plans, one lane to a sequence."""

from itertools import count

import numpy as np

from atomlike.config import make_config
from atomlike.distributed.parallel_state import ParallelState
from atomlike.protocol.cache_spec import ZERO_STATE
from atomlike.protocol.plan import BlockTableUpdate, Plan, SamplingMetadata
from atomlike.worker.model_runner import ModelRunner


class Driver:
    def __init__(self, folder, **settings):
        config = make_config(model=folder, device="cpu", max_model_len=512, max_num_seqs=64, **settings)
        self.worker = ModelRunner(config, ParallelState(config))
        self._fresh = [count() for _ in self.worker.info.groups]
        self._lanes = count()
        self._computed, self._state = {}, {}
        self._seats, self._tables = [], []

    def seat(self, prompt_len=0, **settings):
        lane = next(self._lanes)
        self._computed[lane], self._state[lane] = 0, ZERO_STATE
        self._seats.append(SamplingMetadata(req_pool_idx=lane, prompt_len=prompt_len, **settings))
        for index, group in enumerate(self.worker.info.groups):
            if group.kind.name != "recurrent":
                blocks = [next(self._fresh[index]) for _ in range(-(-512 // group.block_tokens))]
                self._tables.append(BlockTableUpdate(index, lane, 0, blocks[::-1]))
        return lane

    def step(self, tokens_by_lane, samples=None, extras=None):
        lanes, counts = list(tokens_by_lane), [len(tokens) for tokens in tokens_by_lane.values()]
        reads, writes = [], []
        for group in self.worker.info.groups:
            if group.kind.name == "recurrent":
                reads = [self._state[lane] for lane in lanes]
                self._state |= {lane: 2 * lane + (self._state[lane] == 2 * lane) for lane in lanes}
                writes = [
                    (int(end) - 1, self._state[lane])
                    for lane, end in zip(lanes, np.cumsum(counts), strict=True)
                ]
        plan = Plan(
            req_pool_indices=lanes,
            start_positions=[self._computed[lane] for lane in lanes],
            query_lens=counts,
            num_samples=samples or [1] * len(lanes),
            token_ids=np.concatenate(list(tokens_by_lane.values())).astype(np.int32).tobytes(),
            sampling_metadata=self._seats,
            block_table_updates=self._tables,
            state_reads=reads,
            state_writes=writes,
            extras=extras or {},
        )
        self._seats, self._tables = [], []
        for lane, added in zip(lanes, counts, strict=True):
            self._computed[lane] += added
        self.worker.submit(plan)
        return self.worker.collect()
