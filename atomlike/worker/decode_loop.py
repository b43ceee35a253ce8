"""Runs a CPU plan's steps after the first in one native call, which is in csrc/decode_loop.h.

Between two steps, even a thin Python loop takes about 0.1 ms, by which time the kernels' threads are asleep.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from atomlike.mono.cpu import CpuRuntime
from atomlike.ops.batch import ForwardBatch
from atomlike.ops.calls import Call, ProcessGroup, Sample
from atomlike.protocol.executor import PlanInterrupts
from atomlike.protocol.plan import Plan, SamplingMetadata
from atomlike.worker.sampler import uniform


@dataclass(frozen=True)
class _LoopInputs:
    """The tensors that the loop reads, and moves on by one position in each step. The first three are [T]."""

    input_ids: Tensor
    positions: Tensor
    req_pool_indices: Tensor
    # These five are by cache group. The last two are int32 [groups], and are read only once.
    seq_lens: list[Tensor]
    slot_mappings: list[Tensor]
    block_tables: list[Tensor]
    block_entries: Tensor
    tokens_per_entry: Tensor
    sample: Sample  # the last of a row's settings is its random number


class DecodeLoop:
    """It is for a model with neither recurrent layers nor DCP, whose program is all resident."""

    def __init__(
        self,
        runtime: CpuRuntime,
        calls: Sequence[Call],
        sample: Sample,
        batch: ForwardBatch,
        block_size: int,
        tp_group: ProcessGroup | None,
    ) -> None:
        """`calls` are a whole step, which reads `batch`. `sample` is the one that draws its tokens."""
        groups = list(batch.attention.values())
        inputs = _LoopInputs(
            batch.input_ids,
            batch.positions,
            groups[0].req_pool_indices,
            [group.seq_lens for group in groups],
            [group.slot_mapping for group in groups],
            [group.block_table for group in groups],
            torch.tensor([kind.block_entries(block_size) for kind in batch.attention], dtype=torch.int32),
            torch.tensor([kind.tokens_per_entry for kind in batch.attention], dtype=torch.int32),
            sample,
        )
        self._run = runtime.build_loop(calls, inputs, tp_group)

    def run(self, plan: Plan, metadata: list[SamplingMetadata], interrupts: PlanInterrupts) -> list[int]:
        """Go on from the first step, which has just run. Returns all the tokens, sequence by sequence."""
        uniforms = []
        if any(each.temperature for each in metadata):
            uniforms = [
                uniform(each.seed, each.choice, start + step + 1)
                for step in range(1, plan.max_steps)
                for each, start in zip(metadata, plan.start_positions, strict=True)
            ]
        stop_ids = [each.stop_ids for each in metadata]
        return self._run(plan.max_steps, stop_ids, uniforms, interrupts.last_start, interrupts.descriptors)
