"""Drives a real model runner with hand-made plans. A sequence is known by its request-pool index."""

from itertools import count

import numpy as np

from atomlike.config import make_config
from atomlike.distributed.parallel_state import ParallelState
from atomlike.protocol.cache_spec import ZERO_STATE, disjoint_blocks
from atomlike.protocol.plan import BlockTableUpdate, Plan, SamplingMetadata
from atomlike.worker.cpu_model_runner import CpuModelRunner


class Driver:
    def __init__(self, folder, **settings):
        config = make_config(model=folder, device="cpu", max_model_len=512, max_num_seqs=64, **settings)
        self.runner = CpuModelRunner(config, ParallelState(config))
        groups = self.runner.info.groups
        counts = [
            128 if group.kind.name == "recurrent" else group.blocks_for(2048 * groups[-1].block_tokens)
            for group in groups
        ]
        self._blocks = disjoint_blocks(groups, counts)
        self._fresh = [iter(blocks) for blocks in self._blocks]
        self._next_index = count()
        self._computed, self._state = {}, {}
        self._new_metadata, self._new_tables = [], []

    def add_sequence(self, prompt_len=0, **settings):
        seq = next(self._next_index)
        self._computed[seq], self._state[seq] = 0, ZERO_STATE
        self._new_metadata.append(SamplingMetadata(req_pool_idx=seq, prompt_len=prompt_len, **settings))
        for index, group in enumerate(self.runner.info.groups):
            if group.kind.name != "recurrent":
                blocks = [next(self._fresh[index]) for _ in range(group.blocks_for(512))]
                self._new_tables.append(BlockTableUpdate(index, seq, 0, blocks[::-1]))
        return seq

    def step(self, tokens_by_index, samples=None, extras=None, max_steps=1):
        seqs, counts = list(tokens_by_index), [len(tokens) for tokens in tokens_by_index.values()]
        reads, writes = [], []
        for group, blocks in zip(self.runner.info.groups, self._blocks, strict=True):
            if group.kind.name == "recurrent":
                reads = [self._state[seq] for seq in seqs]
                self._state |= {seq: blocks[2 * seq + (self._state[seq] == blocks[2 * seq])] for seq in seqs}
                writes = [
                    (int(end) - 1, self._state[seq]) for seq, end in zip(seqs, np.cumsum(counts), strict=True)
                ]
        plan = Plan(
            req_pool_indices=seqs,
            start_positions=[self._computed[seq] for seq in seqs],
            query_lens=counts,
            num_samples=samples or [1] * len(seqs),
            token_ids=np.concatenate(list(tokens_by_index.values())).astype(np.int32).tobytes(),
            sampling_metadata=self._new_metadata,
            block_table_updates=self._new_tables,
            state_reads=reads,
            state_writes=writes,
            extras=extras or {},
            max_steps=max_steps,
        )
        self._new_metadata, self._new_tables = [], []
        self.runner.submit(plan)
        output = self.runner.collect()
        for seq, added in zip(seqs, counts, strict=True):
            self._computed[seq] += added * output.num_steps
        return output
