"""Runs plans on one rank. With a single rank, this is the engine's executor too."""

import logging
from collections import deque
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from atomlike import machine
from atomlike.config import EngineConfig
from atomlike.distributed.parallel_state import ParallelState
from atomlike.mono.cpu import CpuRuntime
from atomlike.mono.program import bucket
from atomlike.ops.batch import ForwardBatch
from atomlike.ops.calls import Call, LogSumExp, Sample
from atomlike.ops.device import emulated_arch
from atomlike.ops.ops import Ops
from atomlike.ops.record import record
from atomlike.protocol.executor import WorkerInfo
from atomlike.protocol.plan import ModelRunnerOutput, Plan
from atomlike.worker.input_batch import InputBatch, Picks
from atomlike.worker.kv_pools import KVPools
from atomlike.worker.model import LoadedModel
from atomlike.worker.mono_runner import MonoRunner
from atomlike.worker.prefill import MOST_RECORDED_ROWS, RecordedPrefill
from atomlike.worker.profiler import Profiler
from atomlike.worker.sampler import Draw, Sampler
from atomlike.worker.sizing import (
    CPU_SHARES,
    CPU_STEP_TOKENS,
    CPU_WORKING_BYTES,
    PoolSizes,
    RankMemory,
    block_bytes,
    intermediates_held,
    size_pools,
)

_SCORED_ROWS = 64  # prompt logprobs hold the logits of this many rows at a time
logger = logging.getLogger(__name__)


class ModelRunner:
    """Synchronous, as suits a CPU. The GPU's worker overrides the class attributes and the hooks."""

    overlap = 1  # plans in flight for each pipeline stage
    default_step_tokens = CPU_STEP_TOKENS
    mirrors_inputs = False  # whether inputs and tokens live on a device, apart from the host

    def __init__(self, config: EngineConfig, world: ParallelState) -> None:
        self.config, self.world = config, world
        self.model = LoadedModel(config, world)
        self.ops, self.decoder = self.model.ops, self.model.decoder
        self.step_tokens = config.max_num_batched_tokens or self.default_step_tokens
        self.depth = config.pipeline_parallel_size + self.overlap - 1
        self.sampler = Sampler(self.ops, self.send)
        self.most_rows = max(self.step_tokens, bucket(self.model.spec.mono.max_rows))  # padding included
        self.rows_per_sequence = 1 + (config.num_speculative_tokens if config.method else 0)  # in decode
        self.carry = self.ops.empty(
            self.decoder.num_intermediate_tensors, self.most_rows, self.model.spec.hidden_size
        )
        self._carries_held = intermediates_held(len(self.carry), world.reserve_carries(self.carry))
        self._prefill: RecordedPrefill | None = None  # a GPU worker runs a step while it sizes the pools
        self._allocate()
        self.prepare_ops()
        self.resident = MonoRunner(self.model, world, self.decode_step)
        self._prefill = self._record_prefill()
        self._profiler = Profiler(config.torch_profiler_dir, world.name, self.ops, self.resident.runtime)
        self._draws: deque[Draw] = deque()
        self._backends = self._name_backends()

    def _allocate(self) -> None:
        rooms = self.world.share(RankMemory(*self.pool_memory(), block_bytes(self.model.parts)), RankMemory)
        self.place(size_pools(self.config, rooms, self.model.context, self.step_tokens, self.depth))
        if self.world.rank == 0:
            for layout in self.pools.layouts:
                size = layout.blocks * layout.block_bytes / 1e9
                logger.info("%s cache: %d blocks, %.2f GB", layout.kind.name, layout.blocks, size)

    def place(self, sizes: PoolSizes) -> None:
        """Allocate the pools and the inputs."""
        self.sizes, world, transfer = sizes, self.world, self.config.kv_transfer_config
        shared = transfer is not None and (transfer.kv_role, transfer.kv_connector) == ("kv_consumer", "shm")
        self.pools = KVPools(self.sizes.groups, self.model.parts, world.device, world.context, shared=shared)
        self.inputs = InputBatch(
            self.sizes.groups,
            lanes=self.sizes.max_num_seqs,
            max_rows=self.most_rows,
            max_model_len=self.sizes.max_model_len,
            context=world.context,
            device=world.device,
            send=self.send if self.mirrors_inputs else None,
        )

    def _record_prefill(self) -> RecordedPrefill | None:
        runtime, rows = self.resident.runtime, min(self.most_rows, MOST_RECORDED_ROWS)
        if self.mirrors_inputs or not (self.resident.info.enabled and isinstance(runtime, CpuRuntime)):
            return None
        if self.resident.program(1).launched:  # a collective would carry the padding rows too
            return None
        batch = self.inputs.padded_batch(rows, rows)
        return RecordedPrefill(
            runtime,
            self.ops,
            rows,
            lambda ops, picks: self.forward(ops, replace(batch, logits_indices=picks)),
        )

    # Hooks for a device.

    def send(self, array: NDArray) -> Tensor:
        return torch.from_numpy(array)

    def pool_memory(self) -> tuple[int, int]:
        """The bytes that pools should take, and the most they may. Pages cost nothing until they are used."""
        carries = self._carries_held * self.carry.shape[1:].numel() * self.carry.itemsize
        free = max(0, machine.free_memory() // self.world.neighbours - CPU_WORKING_BYTES - carries)
        return int(free * CPU_SHARES[0]), int(free * CPU_SHARES[1])

    def prepare_ops(self) -> None:
        """Called once the pools exist, before any op runs on them."""

    def fill(self, plan: Plan, padded_rows: int = 0) -> None:
        self.inputs.fill(plan, padded_rows)

    def run_resident(self, plan: Plan) -> Sequence[Tensor] | None:
        """The carry, or on the last stage the logits. None if the standard path must do the step."""
        rows = plan.num_tokens
        self.fill(plan, bucket(rows))
        return self.resident.program(rows).run(rows)

    def run_standard(self, plan: Plan, picks: Tensor | None) -> Sequence[Tensor]:
        """The carry, or on the last stage the hidden states of the picked rows."""
        self.fill(plan)
        rows = plan.num_tokens
        if self._prefill and plan.query_lens != plan.num_samples and rows <= MOST_RECORDED_ROWS:
            return self._prefill.run(rows, picks)
        return self.forward(self.ops, self.inputs.batch(plan, picks))

    # A step.

    def apply(self, plan: Plan) -> None:
        """All that comes before the plan's rows."""
        self.sampler.seat(plan.sampling_metadata)
        self.inputs.write_tables(plan)
        for copy in plan.block_copies:
            memory = self.pools.memory[copy.group]
            memory[copy.target] = memory[copy.source]

    def launch(self, plan: Plan, mono: bool = True) -> Draw:
        """`mono`: whether the step may be resident."""
        self.apply(plan)
        if not plan.req_pool_indices:
            return Draw()
        if self.decoder.num_intermediate_tensors:
            self.world.receive_carry(self.carry[:, : plan.num_tokens])
        outputs, picks = self.run_resident(plan) if mono and self.resident.admits(plan) else None, None
        if outputs is None:
            picks = Picks(plan)
            outputs = self.run_standard(plan, picks.tensor(self.send))
        if not self.world.is_last_stage:
            self.world.send_carry(outputs)
            return Draw()
        if picks is not None:
            return self._answer(plan, outputs[0], picks)
        shortcut = None if self.mirrors_inputs else self.resident.shortcut(plan.num_tokens)
        draw = self.sampler.draw(plan, outputs[0], shortcut)
        draw.mono = True
        return draw

    def _answer(self, plan: Plan, hidden: Tensor, picks: Picks) -> Draw:
        draw = Draw()
        if picks.sampled:
            sampled = (
                hidden if len(picks.sampled) == len(hidden) else hidden[self.send(picks.among(picks.sampled))]
            )
            draw = self.sampler.draw(plan, self.decoder.logits(self.ops, sampled))
        for sequence, rows in picks.scored.items():
            extra, [offset] = plan.extras[sequence], picks.among([rows.start])
            targets = self.send(np.frombuffer(extra.prompt_logprob_ids or b"", np.int32).copy())
            states = hidden[offset : offset + len(rows)]
            for some, ids in zip(states.split(_SCORED_ROWS), targets.split(_SCORED_ROWS), strict=True):
                scores = self.sampler.score(
                    self.decoder.logits(self.ops, some), ids, extra.num_prompt_logprobs
                )
                draw.prompt_scores.append((sequence, scores))
        return draw

    def forward(self, ops: Ops, batch: ForwardBatch) -> Sequence[Tensor]:
        return self.decoder.forward(
            ops, batch, self.pools.caches, self.carry[:, : len(batch.input_ids)].unbind()
        )

    def decode_step(self, ops: Ops, rows: int) -> Sequence[Tensor]:
        """Runs `decode` on the current inputs, padded to `rows` rows."""
        return self.decode(ops, self.inputs.padded_batch(rows, self.rows_per_sequence))

    def decode(self, ops: Ops, batch: ForwardBatch) -> Sequence[Tensor]:
        """Returns every row's logits, or on an earlier pipeline stage the next stage's inputs."""
        outputs = self.forward(ops, batch)
        return [self.decoder.logits(ops, outputs[0])] if self.world.is_last_stage else outputs

    def decode_calls(self, rows: int = 1) -> list[Call]:
        return record(self.ops, lambda ops: self.decode_step(ops, rows)).calls

    def _name_backends(self) -> dict[str, str]:
        """Which back end runs each op of a decode step."""
        names = {op.name: self.ops.choices[op][0].name for op in (Sample, LogSumExp)}
        for call in self.decode_calls():
            names[call.name] = self.ops.backend_for(call).name
        return dict(sorted(names.items()))

    # The executor's protocol.

    @property
    def info(self) -> WorkerInfo:
        model, emulated = self.model, emulated_arch(self.world.device)
        return WorkerInfo(
            architecture=model.spec.architecture,
            fingerprint=model.checkpoint.fingerprint,
            device=f"emulated {emulated}" if emulated else self.world.device.type,
            dtype=model.dtype,
            kv_cache_dtype=model.kv_dtype,
            threads=model.threads,
            vocab_size=model.spec.vocab_size,
            eos_token_ids=tuple(model.checkpoint.eos_token_ids),
            max_model_len=self.sizes.max_model_len,
            max_num_batched_tokens=self.step_tokens,
            max_num_seqs=self.sizes.max_num_seqs,
            groups=self.sizes.groups,
            depth=self.depth,
            async_scheduling=self.overlap > 1 and self.config.pipeline_parallel_size == 1,
            ops=self._backends,
            mono=self.resident.info,
        )

    def submit(self, plan: Plan) -> None:
        self._draws.append(self.launch(plan))

    def collect(self) -> ModelRunnerOutput:
        return self._draws.popleft().read()

    def start_profile(self) -> None:
        self._profiler.start()

    def stop_profile(self) -> list[str]:
        return [self._profiler.stop()]

    def close(self) -> None:
        self._draws.clear()
