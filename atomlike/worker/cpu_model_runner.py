"""The model runner for a CPU. It is synchronous: `submit` runs the whole plan."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace

from msgspec import structs
from torch import Tensor

from atomlike.config import EngineConfig
from atomlike.distributed.parallel_state import ParallelState
from atomlike.mono.cpu import CpuRuntime
from atomlike.mono.program import bucket
from atomlike.protocol.executor import WorkerInfo
from atomlike.protocol.plan import ModelRunnerOutput, Plan
from atomlike.worker.decode_loop import DecodeLoop
from atomlike.worker.model_runner import ModelRunner
from atomlike.worker.native_sampler import NativeSampler
from atomlike.worker.prefill import MAX_RECORDED_TOKENS, RecordedPrefill
from atomlike.worker.sampler import NUM_SAMPLE_SETTINGS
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
        self._native_samplers: dict[int, NativeSampler] = {}  # by the padded number of tokens
        self._decode_loops: dict[int, DecodeLoop] = {}  # likewise
        self._outputs: deque[SamplerOutput] = deque()

    def memory_for_pools(self) -> tuple[int, int]:
        return self.host_memory_for_pools()

    def _record_prefill(self) -> RecordedPrefill | None:
        if self._runtime is None or not self.mono.info.enabled:
            return None
        if self.mono.program(1).launched:  # a collective over gloo would send the padding rows too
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
        if padded not in self._native_samplers and self._runtime:
            all_logits = self.mono.program(padded).outputs[0]
            self._native_samplers[padded] = NativeSampler(self._runtime, all_logits, NUM_SAMPLE_SETTINGS)
        return self.sampler.sample(plan, logits, self._native_samplers.get(padded))

    @property
    def info(self) -> WorkerInfo:
        simple_layout = self.config.pipeline_parallel_size == self.config.decode_context_parallel_size == 1
        multi_step = self._runtime is not None and simple_layout and self.mono.info.enabled
        return structs.replace(super().info, multi_step=multi_step and not self.mono.program(1).launched)

    def submit(self, plan: Plan) -> None:
        output = self.launch(plan)
        if plan.max_steps > 1 and output.host_token_ids:  # so no row needs torch between two steps
            loop, metadata = self._decode_loop(plan.num_tokens), self.sampler.metadata(plan)
            output.token_ids, output.host_token_ids = None, loop.run(plan, metadata, self.interrupts)
            output.num_steps = len(output.host_token_ids) // plan.num_tokens
        self._outputs.append(output)

    def _decode_loop(self, num_tokens: int) -> DecodeLoop:
        padded = bucket(num_tokens)
        if padded not in self._decode_loops:
            assert self._runtime is not None
            program, sample = self.mono.program(padded), self._native_samplers[padded].call
            calls = [*program.calls, sample]
            if self.draft_runner:
                calls += self.draft_runner.context_calls(program.outputs[-1], sample.out)
            self._decode_loops[padded] = DecodeLoop(
                self._runtime,
                calls,
                sample,
                self.inputs.padded_batch(padded, 1),
                self.config.block_size,
                self.parallel.tp_group,
            )
        return self._decode_loops[padded]

    def collect(self) -> ModelRunnerOutput:
        return self._outputs.popleft().read()

    def close(self) -> None:
        self._outputs.clear()
