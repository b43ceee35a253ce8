"""The outputs of plans that the device may still be running."""

from dataclasses import dataclass

import numpy as np
from msgspec import structs
from numpy.typing import NDArray
from torch import Tensor

from atomlike.protocol.plan import PLACEHOLDER_TOKEN, ModelRunnerOutput, Plan
from atomlike.protocol.token_ids import unpack_ids
from atomlike.worker.gpu.device import Device
from atomlike.worker.sampler_output import LogprobsTensors, SamplerOutput


@dataclass(frozen=True)
class PreviousTokens:
    """The tokens that a plan sampled, kept on the device to replace the next plan's placeholder tokens."""

    plan: Plan
    token_ids: Tensor  # `SamplerOutput.token_ids`

    def placeholders(self, next_plan: Plan) -> NDArray | None:
        """[2, placeholders]: each one's row in `next_plan`, and the index of its token in `token_ids`."""
        rows = np.flatnonzero(unpack_ids(next_plan.token_ids) == PLACEHOLDER_TOKEN)
        if not rows.size:
            return None
        last_samples = (np.cumsum(self.plan.num_samples) - 1).tolist()
        last_sample_of = dict(zip(self.plan.req_pool_indices, last_samples, strict=True))
        req_pool_indices = np.repeat(next_plan.req_pool_indices, next_plan.query_lens)[rows].tolist()
        return np.array([rows, [last_sample_of[index] for index in req_pool_indices]])


class AsyncOutput:
    """Queues the copy of a step's output to the host right behind it, so that no later step delays that."""

    def __init__(
        self,
        device: Device,
        plan: Plan,
        previous: PreviousTokens | None,
        output: SamplerOutput,
        timeout_flag: Tensor | None,
    ) -> None:
        """`plan` and `previous` are kept to run the step again, should `timeout_flag` turn out nonzero."""
        self.plan, self.previous = plan, previous

        def to_host(tensors: LogprobsTensors) -> LogprobsTensors:
            return LogprobsTensors(*map(device.to_host, structs.astuple(tensors)))

        self._output = structs.replace(
            output,
            token_ids=None if output.token_ids is None else device.to_host(output.token_ids),
            logprobs=[(rows, to_host(tensors)) for rows, tensors in output.logprobs],
            prompt_logprobs=[(sequence, to_host(tensors)) for sequence, tensors in output.prompt_logprobs],
            hidden_sums={sequence: device.to_host(total) for sequence, total in output.hidden_sums.items()},
        )
        self._timeout_flag = None if timeout_flag is None else device.to_host(timeout_flag)
        self._synchronize = device.record_event()

    def wait(self) -> ModelRunnerOutput | None:
        """Wait for the step. The result is None if it ran on mono and timed out."""
        self._synchronize()
        return None if self._timeout_flag is not None and self._timeout_flag.item() else self._output.read()
