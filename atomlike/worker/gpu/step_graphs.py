"""All the graphs that one rank replays: decode steps, steps with prompt tokens, drafts and mono programs."""

import logging
from collections.abc import Sequence
from functools import partial

from torch import Tensor

from atomlike.ops import calls
from atomlike.ops.ops import Ops
from atomlike.ops.record import record
from atomlike.ops.reference import REFERENCE
from atomlike.worker.gpu.device import Device
from atomlike.worker.gpu.graphs import CudaGraphs, capture_sizes
from atomlike.worker.gpu.mixed_graphs import mixed_sizes
from atomlike.worker.model_runner import ModelRunner
from atomlike.worker.spec_decode.draft_runner import PaddedPass

logger = logging.getLogger(__name__)


class StepGraphs:
    """Holds no graphs until `capture` is called."""

    def __init__(self, runner: ModelRunner, device: Device) -> None:
        self._runner, self._device = runner, device
        self._none = CudaGraphs(device, (), self._padded_forward)
        self.decode = self.mixed = self._mono = self._none

    def measure_bytes(self) -> int:
        """Graphs cannot use the memory of launched steps. Measure what the larger ones will hold."""
        runner = self._runner

        def run_all() -> None:
            outputs = []
            for size in reversed(mixed_sizes(runner.config, runner.max_num_batched_tokens)):
                runner.inputs.fill_padding(size, mixed=True)
                outputs.append(self._mixed_forward(runner.ops, size))
            if drafts := runner.draft_runner:
                drafts.fill_padding(drafts.graph_sizes[-1])
                outputs.extend(each(drafts.graph_sizes[-1], runner.ops) for each in drafts.padded_passes)

        if runner.config.enforce_eager:
            return 0
        measure = self._device.measure_free_memory
        return max(0, measure(lambda: None, 1.0) - measure(run_all, 1.0))

    def capture(self, mono_buckets: Sequence[int]) -> None:
        """All ranks call this together."""
        runner, mono = self._runner, self._runner.mono
        max_num_tokens = runner.sizes.max_num_seqs * runner.max_decode_query_len
        sizes = capture_sizes(max_num_tokens, runner.max_padded_tokens)
        if not self._can_capture([*runner.decode_calls(), *runner.decode_calls(sizes[-1])], "graphs"):
            return
        self.capture_mixed_steps()
        self._capture_drafts()
        runner.inputs.fill_padding(runner.max_padded_tokens)
        self.decode = CudaGraphs(self._device, sizes, self._padded_forward)
        # A mono program with no ordinary launches between its segments is a single launch already.
        if mono.info.enabled and mono.program(1).launched:
            self._mono = CudaGraphs(self._device, mono_buckets, lambda size: mono.program(size).run(size))

    def capture_mixed_steps(self) -> None:
        runner = self._runner
        if not (sizes := mixed_sizes(runner.config, runner.max_num_batched_tokens)):
            return
        largest = partial(self._mixed_forward, num_padded_tokens=sizes[-1])
        if self._can_capture(record(runner.ops, largest).calls, "graphs for prompts"):
            forward = partial(self._mixed_forward, runner.ops)
            pad = partial(runner.inputs.fill_padding, mixed=True)
            self.mixed = CudaGraphs(self._device, sizes, forward, pad)

    def _capture_drafts(self) -> None:
        runner, drafts, needed = self._runner, self._runner.draft_runner, []
        if drafts:
            for size in (1, drafts.graph_sizes[-1]):
                needed += drafts.pass_calls(size)
        # Every rank of a pipeline takes part in this check, although only the last stage has the drafter.
        if runner.config.has_drafter and self._can_capture(needed, "graphs for drafts") and drafts:
            needed.clear()  # These calls hold activations.

            def captured(padded_pass: PaddedPass) -> CudaGraphs:
                sizes, pad = drafts.graph_sizes, drafts.fill_padding
                return CudaGraphs(self._device, sizes, lambda size: padded_pass(size, runner.ops), pad)

            drafts.replays = [captured(each).replay for each in drafts.padded_passes]

    def _can_capture(self, needed: Sequence[calls.Call], what: str) -> bool:
        """All ranks call this together, and get the same answer."""
        on_reference = {
            call.name
            for call in needed
            if self._runner.ops.backend_for(call) is REFERENCE and not isinstance(call, calls.COLLECTIVES)
        }
        if names := sorted(on_reference.union(*self._runner.parallel.share(on_reference, set[str]))):
            logger.warning("no %s: the reference back end, which runs %s, reads results back", what, names)
        return not names

    def _padded_forward(self, num_padded_tokens: int) -> Sequence[Tensor]:
        runner = self._runner
        batch = runner.inputs.padded_batch(num_padded_tokens, runner.max_decode_query_len)
        return runner.forward(runner.ops, batch)

    def _mixed_forward(self, ops: Ops, num_padded_tokens: int) -> Sequence[Tensor]:
        return self._runner.forward(ops, self._runner.inputs.mixed_batch(num_padded_tokens))

    def run_mono(self, size: int, num_tokens: int) -> Sequence[Tensor]:
        """Run mono's program for the bucket `size`, as a graph if it has one."""
        if self._mono.sizes:
            return self._mono.replay(size, num_tokens)
        return self._runner.mono.program(size).run(num_tokens)

    def drop_mono(self) -> None:
        self._mono = self._none

    def drop(self) -> None:
        self.decode = self.mixed = self._mono = self._none
        if self._runner.draft_runner:
            self._runner.draft_runner.replays = []
