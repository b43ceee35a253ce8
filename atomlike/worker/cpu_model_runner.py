"""The model runner for a CPU. It is synchronous: `submit` runs the whole step."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from atomlike.config import EngineConfig
from atomlike.distributed.parallel_state import ParallelState
from atomlike.mono.cpu import CpuRuntime
from atomlike.mono.program import bucket
from atomlike.ops.calls import Sample
from atomlike.protocol.plan import ModelRunnerOutput, Plan
from atomlike.worker.model_runner import ModelRunner
from atomlike.worker.prefill import MAX_RECORDED_TOKENS, RecordedPrefill
from atomlike.worker.sampler import NUM_SAMPLE_SETTINGS, NativeSample
from atomlike.worker.sampler_output import SamplerOutput
from atomlike.worker.sizing import CPU_STEP_TOKENS


class CpuModelRunner(ModelRunner):
    plans_per_stage = 1
    default_max_num_batched_tokens = CPU_STEP_TOKENS

    def __init__(self, config: EngineConfig, parallel: ParallelState) -> None:
        super().__init__(config, parallel, to_device=None)
        # With the native kernels, mono's runtime also runs prefill steps and sampling from recordings.
        self._runtime = self.mono.runtime if isinstance(self.mono.runtime, CpuRuntime) else None
        self._prefill = self._record_prefill()
        self._native_samples: dict[int, NativeSample] = {}  # by the padded number of tokens
        self._outputs: deque[SamplerOutput] = deque()

    def memory_for_pools(self) -> tuple[int, int]:
        return self.host_memory_for_pools()

    def _record_prefill(self) -> RecordedPrefill | None:
        if self._runtime is None or not self.mono.info.enabled:
            return None
        if self.mono.program(1).launched:  # a collective would have to send all the padding rows too
            return None
        max_num_tokens = min(self.max_padded_tokens, MAX_RECORDED_TOKENS)
        batch = self.inputs.padded_batch(max_num_tokens, max_num_tokens)
        return RecordedPrefill(
            self._runtime,
            self.ops,
            max_num_tokens,
            lambda ops, logits_indices: self.forward(ops, replace(batch, logits_indices=logits_indices)),
        )

    def run_standard(self, plan: Plan, logits_indices: Tensor | None) -> Sequence[Tensor]:
        num_tokens, has_prefill = plan.num_tokens, plan.query_lens != plan.num_samples
        if self._prefill and has_prefill and num_tokens <= MAX_RECORDED_TOKENS:
            self.prepare_inputs(plan)
            return self._prefill.run(num_tokens, logits_indices)
        return super().run_standard(plan, logits_indices)

    def sample_after_mono(self, plan: Plan, logits: Tensor) -> SamplerOutput:
        padded = bucket(plan.num_tokens)
        if padded not in self._native_samples and self._runtime:
            self._native_samples[padded] = _record_sample(self._runtime, self.mono.program(padded).outputs[0])
        return self.sampler.sample(plan, logits, self._native_samples.get(padded))

    def submit(self, plan: Plan) -> None:
        self._outputs.append(self.launch(plan))

    def collect(self) -> ModelRunnerOutput:
        return self._outputs.popleft().read()

    def close(self) -> None:
        self._outputs.clear()


def _record_sample(runtime: CpuRuntime, logits: Tensor) -> NativeSample:
    """Sampling from a mono program's `logits`, [padded tokens, vocab_size], with no call into torch.

    Such a call costs 0.2 ms here, because the step has pushed torch's code out of the CPU's caches.
    """
    settings = np.zeros((len(logits), NUM_SAMPLE_SETTINGS), np.float32)
    token_ids = np.zeros(len(logits), np.int32)
    run = runtime.build([Sample(logits, torch.from_numpy(settings), torch.from_numpy(token_ids))])

    def sample(rows: list[tuple[float, ...]]) -> list[int]:
        settings[: len(rows)] = rows
        run(len(rows))
        return token_ids[: len(rows)].tolist()

    return sample
