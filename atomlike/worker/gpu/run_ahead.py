"""Completes a plan that was made while the step before it was still running.

Such a plan has placeholders for that step's sampled tokens and drafts, and assumes that all of its drafts
were accepted. Both are put right on the device, from tensors that the host has not seen yet.
"""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from atomlike.protocol.plan import PLACEHOLDER_TOKEN, Plan
from atomlike.protocol.token_ids import unpack_ids
from atomlike.worker.input_batch import InputBatch, ToDevice
from atomlike.worker.sampler_output import SamplerOutput


@dataclass(frozen=True)
class PreviousStep:
    plan: Plan
    output: SamplerOutput  # on the device

    def complete(self, plan: Plan, inputs: InputBatch, to_device: ToDevice) -> None:
        """`inputs` has just been filled from `plan`."""
        first_rows = np.cumsum(plan.query_lens) - plan.query_lens
        ahead = np.flatnonzero(unpack_ids(plan.token_ids)[first_rows] == PLACEHOLDER_TOKEN).tolist()
        if not ahead:
            return
        index_of = {req_pool_idx: index for index, req_pool_idx in enumerate(self.plan.req_pool_indices)}
        earlier = [index_of[plan.req_pool_indices[index]] for index in ahead]
        last_samples = np.cumsum(self.plan.num_samples)[earlier] - 1
        last_rows = np.cumsum(self.plan.query_lens)[earlier] - 1
        sequences, rows, sources, samples, source_rows = to_device(
            np.array([ahead, first_rows[ahead], earlier, last_samples, last_rows])
        )
        if self.output.num_rejected is not None:
            rejected = self.output.num_rejected[sources]
            samples = samples - rejected
            rewind = rejected.new_zeros(len(first_rows))
            rewind[sequences] = rejected
            inputs.rewind(plan, rewind)
            if self.plan.state_writes and not self.plan.state_replays:
                inputs.state_reads[rows] = self._states_by_row(to_device)[source_rows - rejected]
        inputs.input_ids[rows] = self.output.sampled()[samples]
        if self.output.draft_token_ids is not None:
            drafted = {sequence: index for index, sequence in enumerate(self.output.drafted)}
            places = [
                (first_rows[index] + 1 + offset, drafted[source], offset)
                for index, source in zip(ahead, earlier, strict=True)
                for offset in range(plan.query_lens[index] - 1)
            ]
            if places:
                draft_rows, blocks, offsets = to_device(np.array(places).T.copy())
                inputs.input_ids[draft_rows] = self.output.draft_token_ids[blocks, offsets]

    def _states_by_row(self, to_device: ToDevice) -> Tensor:
        """int32 [T]: the block that has the recurrent state after each row that has written one."""
        rows, blocks = np.array(self.plan.state_writes).T
        by_row = np.zeros(self.plan.num_tokens, np.int32)
        by_row[rows] = blocks
        return to_device(by_row)
