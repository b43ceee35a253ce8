"""Runs plans without waiting for the device, so that the next one is built while this one computes."""

import logging
import time
from collections import deque
from collections.abc import Sequence
from functools import partial

import torch
from msgspec import structs
from numpy.typing import NDArray
from torch import Tensor

from atomlike.config import EngineConfig
from atomlike.distributed.parallel_state import ParallelState
from atomlike.mono.compare import distance
from atomlike.mono.program import bucket
from atomlike.ops import calls
from atomlike.ops.ops import Ops
from atomlike.ops.probes import caches_of
from atomlike.ops.reference import REFERENCE
from atomlike.protocol.cache_spec import CacheGroup
from atomlike.protocol.plan import ModelRunnerOutput, Plan
from atomlike.worker.gpu import trials
from atomlike.worker.gpu.agreement import guard_on_all_ranks
from atomlike.worker.gpu.device import Device, device_for
from atomlike.worker.gpu.flight import Drawn, Flight
from atomlike.worker.gpu.graphs import Graphs, sizes_for
from atomlike.worker.model_runner import ModelRunner
from atomlike.worker.sizing import GPU_STEP_TOKENS, PoolSizes

_RESERVE = 1 << 30  # for what the largest step does not show: graphs, mono's buffers, long caches' scratch
# The distance between mono and the standard path that rounding explains, by the activations' type.
_ROUNDING_32_BIT, _ROUNDING_16_BIT = 0.02, 0.1
_TIMED_OUT = "a wait in the resident grid timed out; is something else running on this GPU?"
logger = logging.getLogger(__name__)


class GpuModelRunner(ModelRunner):
    overlap = 2
    default_step_tokens = GPU_STEP_TOKENS
    mirrors_inputs = True

    def __init__(self, config: EngineConfig, world: ParallelState, device: Device | None = None) -> None:
        self.device = device or device_for(world.device)
        self._flights: deque[Flight] = deque()
        self._drawn: Drawn | None = None
        self._graphs = self._resident_graphs = Graphs(self.device, (), self._padded_forward)
        super().__init__(config, world)
        started = time.monotonic()
        self._warm_up()
        logger.info("rank %d warmed up in %.1f s", world.rank, time.monotonic() - started)

    # Start-up.

    def pool_memory(self) -> tuple[int, int]:
        """Measured, by running the largest step over pools of one block."""
        if self.device.simulated:
            return super().pool_memory()
        config, vocabulary = self.config, self.model.spec.vocab_size
        tokens = config.block_size * config.decode_context_parallel_size
        kinds = sorted({part.kind for part in self.model.parts})
        groups = tuple(CacheGroup(kind=kind, blocks=1, block_tokens=tokens) for kind in kinds)
        self.place(PoolSizes(groups, config.max_num_seqs, min(self.model.context, self.step_tokens)))
        guard_on_all_ranks(
            self.ops, [*self.decode_calls(), *self._other_calls()], self.step_tokens, self.world
        )
        plan = trials.largest_step(self.sizes, self.step_tokens, vocabulary)
        room = self.device.room(lambda: self.launch(plan, mono=False), config.gpu_memory_utilization)
        return (max(0, room - _RESERVE),) * 2

    def _other_calls(self) -> list[calls.Call]:
        """Those that a step makes outside the decode forward."""
        empty, spec = self.ops.empty, self.model.spec
        logits, hidden = empty(1, spec.vocab_size, dtype=torch.float32), empty(1, spec.hidden_size)
        index = empty(1, dtype=torch.int32)
        return [
            *(calls.Take(x, index, torch.empty_like(x)) for x in (hidden, hidden.float())),
            calls.Sample(logits, empty(1, 5, dtype=torch.float32), index),
            calls.LogSumExp(logits, empty(1, dtype=torch.float32)),
        ]

    def prepare_ops(self) -> None:
        if not self.device.compiles:
            return
        unchecked = [*self.decode_calls(), *self._other_calls()]
        if not self.device.simulated:
            # `pool_memory` has checked these, but a kernel over a pool of 2 GB or more compiles differently.
            unchecked = [call for call in unchecked if caches_of(call)]
        guard_on_all_ranks(self.ops, unchecked, self.step_tokens, self.world)

    def _warm_up(self) -> None:
        # Comparing one bucket is all that the interpreter and the emulator have time for.
        most = 1 if self.device.simulated else bucket(self.resident.info.max_rows)
        buckets = [1 << power for power in range(most.bit_length())]
        if self.resident.info.enabled:
            self.resident.veto(self.resident.try_building(buckets))
        if self.resident.info.enabled:
            self.resident.veto(self._compare_mono(buckets))
        if not (self.device.simulated or self.config.enforce_eager):
            self._capture(buckets)
        self.device.mark()()

    def _compare_mono(self, buckets: Sequence[int]) -> str | None:
        """What is wrong with mono, going by the standard path's results for the same step."""
        most_tokens = self.sizes.groups[0].block_tokens if self.device.simulated else self.step_tokens
        fork = trials.Fork(self.sizes, most_tokens, self.model.spec.vocab_size)
        if prefix := fork.prefix():
            self.launch(prefix, mono=False)
        self.carry.normal_(generator=torch.Generator(self.world.device).manual_seed(0))
        problem = None  # a rank that finds one goes on, because the others expect it in their collectives
        for size in buckets:
            plan = fork.decode(min(size, fork.most_rows, self.step_tokens))
            self.apply(plan)
            self.fill(plan, size)
            program, standard = self.resident.program(size), partial(self._standard_decode, plan)
            error = distance(
                self.ops, program, len(plan.req_pool_indices), standard, logits=self.world.is_last_stage
            )
            if self.resident.runtime and self.resident.runtime.failed():
                problem = problem or _TIMED_OUT
            elif error > (_ROUNDING_32_BIT if self.ops.dtype == torch.float32 else _ROUNDING_16_BIT):
                problem = problem or f"it is off by {error:.2g} from the standard path at {size} row(s)"
            logger.info("at %d row(s), mono and the standard path differ by %.2g", size, error)
        return problem

    def _standard_decode(self, plan: Plan, ops: Ops) -> Sequence[Tensor]:
        self.fill(plan)
        return self.decode(ops, self.inputs.batch(plan, None))

    def _capture(self, buckets: Sequence[int]) -> None:
        sizes = sizes_for(self.sizes.max_num_seqs * self.rows_per_sequence, self.most_rows)
        slow = {
            call.name
            for call in (*self.decode_calls(), *self.decode_calls(sizes[-1]))
            if self.ops.backend_for(call) is REFERENCE and not isinstance(call, calls.COLLECTIVES)
        }
        if names := sorted(slow.union(*self.world.share(slow, set[str]))):
            logger.warning("no graphs: the reference back end, which runs %s, reads results back", names)
            return
        self.inputs.fill(
            Plan(req_pool_indices=[], start_positions=[], query_lens=[], num_samples=[], token_ids=b""),
            self.most_rows,
        )
        self._graphs = Graphs(self.device, sizes, self._padded_forward)
        if self.resident.info.enabled and self.resident.program(1).launched:  # else it is one launch already
            self._resident_graphs = Graphs(self.device, buckets, lambda n: self.resident.program(n).run(n))

    def _padded_forward(self, rows: int) -> Sequence[Tensor]:
        return self.forward(self.ops, self.inputs.padded_batch(rows, self.rows_per_sequence))

    # A step.

    def send(self, array: NDArray) -> Tensor:
        return self.device.send(array)

    def fill(self, plan: Plan, padded_rows: int = 0) -> None:
        super().fill(plan, padded_rows)
        if self._drawn and (pending := self._drawn.pending(plan)) is not None:
            rows, sources = self.send(pending)
            self.inputs.tokens[rows] = self._drawn.tokens[sources]

    def run_standard(self, plan: Plan, picks: Tensor | None) -> Sequence[Tensor]:
        rows = plan.num_tokens
        size = self._graphs.holding(rows)
        if size is None or picks is not None or max(plan.query_lens) > self.rows_per_sequence:
            return super().run_standard(plan, picks)
        self.fill(plan, size)
        return self._graphs.replay(size, rows)

    def run_resident(self, plan: Plan) -> Sequence[Tensor] | None:
        rows = plan.num_tokens
        if size := self._resident_graphs.holding(rows):
            self.fill(plan, size)
            outputs: Sequence[Tensor] | None = self._resident_graphs.replay(size, rows)
        else:
            outputs = super().run_resident(plan)
        # A carry cannot be called back, so a pipeline stage must know before it passes one on.
        if self.config.pipeline_parallel_size > 1 and (alarm := self._alarm()) is not None and alarm.item():
            self._give_up_mono()
            return None
        return outputs

    def _alarm(self) -> Tensor | None:
        """Nonzero on every rank of this stage if a wait has timed out on any."""
        alarm = self.resident.runtime.timeout_flag if self.resident.runtime else None
        if alarm is None or self.world.tensor is None:
            return alarm
        return self.ops.all_reduce(alarm.float()[None], self.world.tensor)

    def _give_up_mono(self) -> None:
        self.device.mark()()  # what is queued still uses the programs' memory
        self._resident_graphs = Graphs(self.device, (), self._padded_forward)
        self.resident.turn_off(_TIMED_OUT)

    def submit(self, plan: Plan) -> None:
        draw = self.launch(plan)
        unchecked = draw.mono and self.config.pipeline_parallel_size == 1
        alarm = self._alarm() if unchecked else None
        self._flights.append(Flight(self.device, plan, self._drawn, draw, alarm))
        if draw.tokens is not None:
            self._drawn = Drawn(plan, draw.tokens)

    def collect(self) -> ModelRunnerOutput:
        while (result := self._flights[0].land()) is None:
            # No plan writes what an earlier one in flight reads, so all of them can be run again.
            void, self._flights = self._flights, deque()
            self._give_up_mono()
            self._drawn = void[0].before
            for flight in void:
                self.submit(flight.plan)
        self._flights.popleft()
        return structs.replace(result, emulated_instructions=self.device.emulated_instructions)

    def close(self) -> None:
        self._flights.clear()
