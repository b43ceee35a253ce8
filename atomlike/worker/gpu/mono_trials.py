"""Made-up decode steps at start-up, which show whether mono is right and where it is faster."""

import logging
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from atomlike.mono.compare import distance, followed_copy
from atomlike.mono.program import bucket
from atomlike.ops.ops import Ops
from atomlike.protocol.plan import Plan
from atomlike.worker.gpu.device import Device
from atomlike.worker.gpu.dummy_plans import SharedPrefixPlans
from atomlike.worker.gpu.step_graphs import StepGraphs
from atomlike.worker.model_runner import ModelRunner

TIMED_OUT = "a wait in the resident grid timed out; is something else running on this GPU?"
# How far rounding alone can take mono's results from the standard path's, by the activations' width.
_ROUNDING_32_BIT, _ROUNDING_16_BIT = 0.02, 0.1
logger = logging.getLogger(__name__)


class MonoTrials:
    """All ranks call `compare` together, and `time` too."""

    def __init__(self, runner: ModelRunner, device: Device, buckets: Sequence[int]) -> None:
        self._runner, self._device, self._buckets = runner, device, buckets

    def compare(self) -> str | None:
        """Run the same decode steps on mono and on the standard path. Say what is wrong, if anything is."""
        bound = _ROUNDING_32_BIT if self._runner.ops.dtype == torch.float32 else _ROUNDING_16_BIT
        problem = None  # a rank that finds one goes on, because the others expect it in their collectives
        for size, plan in self._steps():
            if (error := self._distance(size, plan)) is None:
                advice = "lower --gpu-memory-utilization"
                return problem or f"there is no memory to check it at {size} row(s); {advice}"
            problem = problem or self.timeout()
            if error > bound:
                problem = problem or f"it is off by {error:.2g} from the standard path at {size} row(s)"
            logger.info("at %d row(s), mono and the standard path differ by %.2g", size, error)
        return problem

    def _distance(self, size: int, plan: Plan) -> float | None:
        """This is None on every rank if any of them has no memory for the copy of the program."""
        runner, program = self._runner, self._runner.mono.program(size)

        def standard(ops: Ops) -> Sequence[Tensor]:
            runner.prepare_inputs(plan)
            return runner.decode(ops, runner.inputs.batch(plan, None))

        try:
            copy = followed_copy(program)
        except torch.OutOfMemoryError:
            copy = None
        if any(runner.parallel.share(copy is None, bool)):
            return None
        logits = runner.parallel.is_last_stage
        return distance(runner.ops, program, plan.num_tokens, standard, logits=logits, copy=copy)

    def time(self, graphs: StepGraphs) -> dict[int, tuple[float, float]]:
        """The seconds of a step on mono and as a graph, for each bucket that steps can reach."""
        runner = self._runner

        def on_graph(size: int, num_tokens: int) -> None:
            hidden, *_ = graphs.decode.replay(size, num_tokens)
            if runner.parallel.is_last_stage:
                runner.decoder.logits(runner.ops, hidden)

        seconds = {}
        for size, plan in self._steps():
            num_tokens = plan.num_tokens
            if bucket(num_tokens) == size and (graph_size := graphs.decode.padded_size(num_tokens)):
                on_mono = self._device.seconds(partial(graphs.run_mono, size, num_tokens))
                runner.prepare_inputs(plan, graph_size)
                seconds[size] = on_mono, self._device.seconds(partial(on_graph, graph_size, num_tokens))
        return seconds

    def timeout(self) -> str | None:
        """The reason to turn mono off, if one of its waits has timed out on this rank."""
        runtime = self._runner.mono.runtime
        return TIMED_OUT if runtime is not None and runtime.failed() else None

    def _steps(self) -> Iterator[tuple[int, Plan]]:
        """For each bucket, a decode step that fills it as far as the settings allow, with its inputs set."""
        runner, max_num_tokens = self._runner, self._runner.max_num_batched_tokens
        max_prefix_len = (
            min(group.block_tokens for group in runner.sizes.groups)
            if self._device.simulated
            else max_num_tokens
        )
        plans = SharedPrefixPlans(runner.sizes, max_prefix_len, runner.model.spec.vocab_size)
        if prefill := plans.prefill():
            runner.launch(prefill, allow_mono=False)
        generator = torch.Generator(runner.parallel.device).manual_seed(0)
        for tensor in runner.intermediate_tensors:
            if tensor.is_floating_point():
                tensor.normal_(generator=generator)
            else:  # a list of selected entries: the first one, and then padding
                tensor.fill_(-1)[..., 0] = 0
        for size in self._buckets:
            num_tokens = min(size, max_num_tokens)
            num_seqs = min(num_tokens, plans.max_num_seqs)
            plan = plans.decode(num_seqs, min(num_tokens // num_seqs, runner.max_decode_query_len))
            runner.update_state(plan)
            runner.prepare_inputs(plan, size)
            yield size, plan
