"""The model runner for a GPU. It queues a step without waiting, so that the next is prepared meanwhile."""

import logging
import time
from collections import deque
from collections.abc import Sequence

import torch
from msgspec import structs
from torch import Tensor

from atomlike.config import EngineConfig
from atomlike.distributed.parallel_state import ParallelState
from atomlike.models.expansion import absorbed_only, expansion_bytes, expansion_calls
from atomlike.mono.program import bucket
from atomlike.ops import calls, selection_scratch
from atomlike.ops.probes import caches_of
from atomlike.protocol.plan import ModelRunnerOutput, Plan
from atomlike.worker.gpu import dummy_plans
from atomlike.worker.gpu.agreement import guard_on_all_ranks
from atomlike.worker.gpu.async_output import AsyncOutput, check_collectives
from atomlike.worker.gpu.device import Device, device_for
from atomlike.worker.gpu.mixed_graphs import is_better_launched
from atomlike.worker.gpu.mono_trials import TIMED_OUT, MonoTrials
from atomlike.worker.gpu.run_ahead import PreviousStep
from atomlike.worker.gpu.step_graphs import StepGraphs
from atomlike.worker.model_runner import ModelRunner
from atomlike.worker.sampler import NUM_SAMPLE_SETTINGS
from atomlike.worker.sizing import GPU_STEP_TOKENS, PoolSizes, num_records, separate_groups

# Kept free for what running the largest step does not measure: decode graphs, mono's buffers, and the
# scratch memory of attention over long sequences.
_RESERVED_BYTES = 1 << 30
_RESERVED_TP_BYTES = 1 << 30  # more under TP, for mono's mailboxes and the tables of a model that large
logger = logging.getLogger(__name__)


class GpuModelRunner(ModelRunner):
    plans_per_stage = 2
    default_max_num_batched_tokens = GPU_STEP_TOKENS
    memory_may_move = True

    def __init__(self, config: EngineConfig, parallel: ParallelState, device: Device | None = None) -> None:
        # These come first, because the base class calls `memory_for_pools`, which runs a step.
        self.device = device or device_for(parallel.device)
        self._in_flight: deque[AsyncOutput] = deque()
        self._previous: PreviousStep | None = None
        self._graphs = StepGraphs(self, self.device)
        super().__init__(config, parallel, self.device.to_device)
        started = time.monotonic()
        self._warm_up()
        logger.info("rank %d warmed up in %.1f s", parallel.rank, time.monotonic() - started)

    # Start-up.

    def memory_for_pools(self) -> tuple[int, int]:
        """Measure what is left free by the largest step, which runs on temporary pools of one block."""
        if self.device.simulated:
            return self.host_memory_for_pools()
        config, num_tokens = self.config, self.max_num_batched_tokens
        records = num_records(config, self.depth) if self.model.record_widths else 0
        groups = separate_groups(config, self.model.cache_parts, 1, records)
        sizes = PoolSizes(groups, config.max_num_seqs, min(self.model.max_model_len, num_tokens))
        self.allocate(sizes, num_rings=1)
        guard_on_all_ranks(self.ops, self._all_calls(), num_tokens, self.parallel)
        num_drafts = self.max_decode_query_len - 1
        plan = dummy_plans.largest_step(sizes, num_tokens, self.model.spec.vocab_size, num_drafts)
        with absorbed_only(self.ops):
            free = self.device.measure_free_memory(
                lambda: self.launch(plan, allow_mono=False), config.gpu_memory_utilization
            )
        free -= expansion_bytes(
            self.decoder,
            num_tokens,
            self.model.max_model_len,
            self.ops.dtype.itemsize,
            self.model.kv_cache_dtype,
        )
        free -= selection_scratch.reserved_bytes(
            self.model.cache_parts, num_tokens, self.model.spec.mono.max_rows, self.model.max_model_len
        )
        reserved = _RESERVED_BYTES + (_RESERVED_TP_BYTES if self.parallel.tp_group else 0)
        return (max(0, free - self._graphs.measure_bytes() - reserved),) * 2

    def _all_calls(self) -> list[calls.Call]:
        """A decode step's calls, and examples of those that only prefill, sampling and drafting make."""
        empty, spec = self.ops.empty, self.model.spec
        logits, hidden = empty(1, spec.vocab_size, dtype=torch.float32), empty(1, spec.hidden_size)
        index = empty(1, dtype=torch.int32)
        return [
            *self.decode_calls(),
            *expansion_calls(self.decoder, self.ops, self.pools.caches),
            *(self.draft_runner.example_calls() if self.draft_runner else ()),
            *(calls.Take(x, index, torch.empty_like(x)) for x in (hidden, hidden.float())),
            calls.Sample(logits, empty(1, NUM_SAMPLE_SETTINGS, dtype=torch.float32), index),
            calls.LogSumExp(logits, empty(1, dtype=torch.float32)),
        ]

    def prepare_ops(self) -> None:
        """Check the kernels against the reference back end."""
        if not self.device.compiles:
            return
        unchecked = self._all_calls()
        if not self.device.simulated:
            # `memory_for_pools` has checked them all, but a kernel that reads or writes a pool is compiled
            # differently if the pool has 2 GB or more.
            unchecked = [call for call in unchecked if caches_of(call)]
        guard_on_all_ranks(self.ops, unchecked, self.max_num_batched_tokens, self.parallel)

    def _warm_up(self, *, check_mono: bool = True) -> None:
        """Build mono's program for each bucket and check it, and then capture the graphs."""
        # The interpreter and the emulator are so slow that they check only the smallest bucket.
        largest = 1 if self.device.simulated else bucket(self.mono.info.max_rows)
        buckets = [1 << power for power in range(largest.bit_length())]
        if self.mono.info.enabled:
            drafting = self.draft_runner.build_programs if self.draft_runner else None
            self.mono.disable_if_any_rank_failed(self.mono.try_building(buckets, drafting))
        trials = MonoTrials(self, self.device, buckets)
        if self.mono.info.enabled and check_mono:
            self.mono.disable_if_any_rank_failed(trials.compare())
        if not (self.device.simulated or self.config.enforce_eager):
            self._graphs.capture(buckets)
            if self.mono.info.enabled and check_mono:
                self.mono.keep_where_faster(trials.time(self._graphs))
                self.mono.disable_if_any_rank_failed(trials.timeout())
        self._synchronize()
        check_collectives(self.ops.collective_timeouts)

    # Sleep.

    def drop_addresses(self) -> None:
        self._synchronize()
        self._graphs.drop()
        self.mono.drop_programs()

    def free_cached_memory(self) -> None:
        self.device.free_cached_memory()

    def rebuild_addresses(self) -> None:
        self._warm_up(check_mono=False)

    # A step.

    def prepare_inputs(self, plan: Plan, num_padded_tokens: int = 0, *, mixed: bool = False) -> None:
        """Also complete, on the device, a plan that was made before the previous one had ended."""
        super().prepare_inputs(plan, num_padded_tokens, mixed=mixed)
        if self._previous:
            self._previous.complete(plan, self.inputs, self.to_device)

    def run_standard(self, plan: Plan, logits_indices: Tensor | None) -> Sequence[Tensor]:
        num_tokens = plan.num_tokens
        is_decode = logits_indices is None and max(plan.query_lens) <= self.max_decode_query_len
        if is_decode and (size := self._graphs.decode.padded_size(num_tokens)):
            self.prepare_inputs(plan, size)
            return self._graphs.decode.replay(size, num_tokens)
        size = self._graphs.mixed.padded_size(num_tokens)
        if size is None or is_better_launched(plan, self.model.spec):
            return super().run_standard(plan, logits_indices)
        self.prepare_inputs(plan, size, mixed=True)
        hidden, *features = self._graphs.mixed.replay(size, num_tokens)
        return [self.ops.take(hidden, logits_indices), *features]

    def run_mono(self, plan: Plan) -> Sequence[Tensor] | None:
        self.prepare_inputs(plan, size := bucket(plan.num_tokens))
        outputs = self._graphs.run_mono(size, plan.num_tokens)
        # Intermediate tensors cannot be taken back once they are sent, so a pipeline stage waits here to
        # learn whether mono timed out. Without a pipeline, `collect` finds that out.
        if (
            self.config.pipeline_parallel_size > 1
            and (flag := self._timeout_flag()) is not None
            and flag.item()
        ):
            self._disable_mono()
            return None
        return outputs

    def _timeout_flag(self) -> Tensor | None:
        """A tensor that is nonzero on every rank of this stage if mono has timed out on any of them."""
        flag = self.mono.runtime.timeout_flag if self.mono.runtime else None
        if flag is None or self.parallel.tp_group is None:
            return flag
        on_any_rank = self.ops.all_reduce(flag.float()[None], self.parallel.tp_group)
        flag.copy_(on_any_rank[0] != 0)  # or the next launch would wait long for a peer that has given up
        return on_any_rank

    def _disable_mono(self) -> None:
        self._synchronize()  # queued work still uses the programs' memory
        self._graphs.drop_mono()
        self.mono.disable(TIMED_OUT)

    def _synchronize(self) -> None:
        wait = self.device.record_event()
        wait()

    def submit(self, plan: Plan) -> None:
        output = self.launch(plan)
        drafted_on_mono = bool(output.drafted) and self.mono.info.enabled
        may_have_timed_out = (output.mono or drafted_on_mono) and self.config.pipeline_parallel_size == 1
        flag = self._timeout_flag() if may_have_timed_out else None
        self._in_flight.append(
            AsyncOutput(self.device, plan, self._previous, output, flag, self.ops.collective_timeouts)
        )
        if output.token_ids is not None:
            self._previous = PreviousStep(plan, output)

    def collect(self) -> ModelRunnerOutput:
        while (output := self._in_flight[0].wait()) is None:
            # Mono timed out, which spoils this step and those behind it. No plan overwrites what an earlier
            # one in flight reads, so they can all be run again on the standard path.
            spoiled, self._in_flight = self._in_flight, deque()
            self._disable_mono()
            self._previous = spoiled[0].previous
            for step in spoiled:
                self.submit(step.plan)
        self._in_flight.popleft()
        return structs.replace(output, emulated_instructions=self.device.emulated_instructions)

    def close(self) -> None:
        self._in_flight.clear()
