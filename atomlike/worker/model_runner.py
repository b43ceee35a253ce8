"""Runs plans on one rank. This is what the CPU's and the GPU's model runners have in common.

`launch` is one step: update the block tables, write the input tensors, run the model on mono or on the
standard path, sample, verify any drafts, and make new ones. In the shapes below, T is the number of tokens in
the step.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from atomlike import machine
from atomlike.config import EngineConfig
from atomlike.distributed.parallel_state import ParallelState
from atomlike.kv_transfer.transports.registry import TRANSPORTS
from atomlike.models.drafter import AutoregressiveDrafter, DSpark
from atomlike.mono.program import bucket
from atomlike.ops.batch import ForwardBatch
from atomlike.ops.calls import Call, LogSumExp, Sample
from atomlike.ops.device import emulated_arch
from atomlike.ops.ops import Ops
from atomlike.ops.record import record
from atomlike.protocol.executor import PlanInterrupts, WorkerInfo
from atomlike.protocol.plan import ModelRunnerOutput, Plan
from atomlike.protocol.token_ids import unpack_ids
from atomlike.worker.chunking import chunk_rule
from atomlike.worker.input_batch import InputBatch, LogitsIndices, ToDevice
from atomlike.worker.kv_pools import KVPools
from atomlike.worker.model import LoadedModel
from atomlike.worker.mono_runner import MonoRunner
from atomlike.worker.pooling import sum_rows
from atomlike.worker.profiler import Profiler
from atomlike.worker.sampler import Sampler
from atomlike.worker.sampler_output import SamplerOutput
from atomlike.worker.sizing import (
    CPU_SHARES,
    CPU_WORKING_BYTES,
    PoolSizes,
    RankMemory,
    block_bytes,
    intermediates_held,
    size_pools,
)
from atomlike.worker.spec_decode.autoregressive import AutoregressiveDraftRunner
from atomlike.worker.spec_decode.block import BlockDraftRunner
from atomlike.worker.spec_decode.draft_runner import DraftRunner
from atomlike.worker.spec_decode.verify import count_rejected

_PROMPT_LOGPROB_CHUNK = 64  # prompt logprobs hold the logits of this many tokens at a time
logger = logging.getLogger(__name__)


class ModelRunner(ABC):
    plans_per_stage: ClassVar[int]  # how many plans one pipeline stage may have in flight
    default_max_num_batched_tokens: ClassVar[int]
    memory_may_move: ClassVar[bool] = False  # whether sleep may give the weights and pools new addresses

    def __init__(self, config: EngineConfig, parallel: ParallelState, to_device: ToDevice | None) -> None:
        """`to_device` is None if the kernels read the host's arrays, so that nothing needs a copy."""
        self.config, self.parallel, self._copy_inputs = config, parallel, to_device
        self.to_device: ToDevice = to_device or torch.from_numpy
        self.model = LoadedModel(config, parallel)
        self.ops, self.decoder, spec = self.model.ops, self.model.decoder, self.model.spec
        self.max_num_batched_tokens = config.max_num_batched_tokens or self.default_max_num_batched_tokens
        self.max_padded_tokens = max(self.max_num_batched_tokens, bucket(spec.mono.max_rows))
        self.max_decode_query_len = 1 + (config.num_speculative_tokens if config.method else 0)
        self.depth = config.pipeline_parallel_size + self.plans_per_stage - 1
        self.interrupts = PlanInterrupts()
        self.sampler = Sampler(self.ops, self.to_device, self.max_decode_query_len - 1)
        # This stage's input, for up to `max_padded_tokens`. The first stage has no such tensors.
        self.intermediate_tensors = [
            x.zero_() for x in self.decoder.empty_inputs(self.ops, self.max_padded_tokens)
        ]
        sent_bytes = parallel.reserve_send_buffers(self.intermediate_tensors)
        self._intermediate_bytes = intermediates_held(
            sum(x.nbytes for x in self.intermediate_tensors), sent_bytes
        )
        self._size_and_allocate_pools()
        self.prepare_ops()
        self.mono = MonoRunner(self.model, parallel, self.padded_decode)
        self._profiler = Profiler(config.torch_profiler_dir, parallel.name, self.ops, self.mono.runtime)
        self._backend_names = self._name_backends()

    # Start-up.

    def _size_and_allocate_pools(self) -> None:
        record_bytes = sum(self.model.record_widths.values()) * self.ops.dtype.itemsize
        own = RankMemory(*self.memory_for_pools(), block_bytes(self.model.cache_parts), record_bytes)
        by_rank = self.parallel.share(own, RankMemory)
        self.allocate(
            size_pools(
                self.config, by_rank, self.model.max_model_len, self.max_num_batched_tokens, self.depth
            )
        )
        if self.parallel.rank == 0:
            limits = " or ".join(f"{group.blocks} {group.kind}" for group in self.sizes.groups)
            size = max(layout.blocks * layout.block_bytes for layout in self.pools.layouts)
            logger.info("KV cache: %.2f GB, for up to %s blocks", size / 1e9, limits)

    @abstractmethod
    def memory_for_pools(self) -> tuple[int, int]:
        """How many bytes the KV pools should take, and how many they may take at most."""

    def host_memory_for_pools(self) -> tuple[int, int]:
        """`memory_for_pools` for pools in the host's memory, whose pages cost nothing until they are used."""
        needed = CPU_WORKING_BYTES + self._intermediate_bytes
        if offload := self.config.kv_offload_config:
            gib = offload.host_gib + (offload.mooncake_gib if offload.mooncake_master else 0)
            needed += int(gib * 2**30 / (self.config.ranks * self.config.data_parallel_size))
        free = max(0, machine.free_memory() // self.parallel.ranks_on_host - needed)
        return int(free * CPU_SHARES[0]), int(free * CPU_SHARES[1])

    def allocate(self, sizes: PoolSizes, num_rings: int | None = None) -> None:
        """Allocate the KV pools and the input tensors. By default, every sequence has a ring of records."""
        self.sizes, transfer = sizes, self.config.kv_transfer_config
        device, dcp_group = self.parallel.device, self.parallel.dcp_group
        shared = False
        if transfer and transfer.kv_role == "kv_consumer":
            shared = TRANSPORTS[transfer.kv_connector].maps_pools
        self.pools = KVPools(sizes.groups, self.model.cache_parts, device, dcp_group, shared=shared)
        if length := max(group.num_records for group in sizes.groups):
            rings = num_rings or sizes.max_num_seqs
            self.pools.add_records(self.model.record_widths, rings, length, self.ops.empty(0))
        lookahead = self.config.num_speculative_tokens if self.config.has_drafter else 0
        self.inputs = InputBatch(
            sizes.groups,
            max_num_seqs=sizes.max_num_seqs,
            max_num_tokens=self.max_padded_tokens,
            max_model_len=sizes.max_model_len + lookahead,
            dcp_group=dcp_group,
            device=device,
            to_device=self._copy_inputs,
        )
        self.draft_runner = self._make_draft_runner()

    def _make_draft_runner(self) -> DraftRunner | None:
        drafter = self.model.drafter.model if self.model.drafter else None
        shared = self.ops, self.inputs, self.pools.caches, self.to_device
        if isinstance(drafter, DSpark):
            return BlockDraftRunner(drafter, *shared, self.config.num_speculative_tokens)
        return (
            AutoregressiveDraftRunner(drafter, *shared)
            if isinstance(drafter, AutoregressiveDrafter)
            else None
        )

    def prepare_ops(self) -> None:  # noqa: B027
        """A hook that is called once the pools exist, before any op has run on them."""

    def _name_backends(self) -> dict[str, str]:
        """The name of the back end that runs each op of a decode step."""
        names = {op.name: self.ops.choices[op][0].name for op in (Sample, LogSumExp)}
        for call in self.decode_calls():
            names[call.name] = self.ops.backend_for(call).name
        return dict(sorted(names.items()))

    # A step.

    def launch(self, plan: Plan, allow_mono: bool = True) -> SamplerOutput:
        """Run a plan or, on a GPU, queue it. Only the last pipeline stage's result has tokens."""
        self.update_state(plan)
        if not plan.req_pool_indices:
            return SamplerOutput()
        if self.intermediate_tensors:
            self.parallel.receive_intermediate_tensors(self._stage_inputs(plan.num_tokens))
        outputs = self.run_mono(plan) if allow_mono and self.mono.admits(plan) else None
        logits_indices = None
        if outputs is None:
            logits_indices = LogitsIndices(plan)
            outputs = self.run_standard(plan, logits_indices.tensor(self.to_device))
        if not self.parallel.is_last_stage:
            self.parallel.send_intermediate_tensors(outputs)
            return SamplerOutput()
        if logits_indices is not None:
            output = self._sample_from_hidden_states(plan, outputs[0], logits_indices)
        else:
            output = self.sample_after_mono(plan, outputs[0])
            output.mono = True
        if plan.num_drafts:
            output.num_rejected = count_rejected(
                plan, self.inputs.input_ids, output.sampled(), self.to_device
            )
        if self.draft_runner:
            mono = self.mono if allow_mono and self.mono.info.enabled else None
            self.draft_runner.run(plan, outputs[-1], output, mono)
        return output

    def update_state(self, plan: Plan) -> None:
        """Apply what comes before a plan's forward pass: sampling metadata, block tables and copies."""
        self.sampler.update_metadata(plan.sampling_metadata)
        self.inputs.write_tables(plan)
        for copy in plan.block_copies:
            memory = self.pools.memory[copy.group]
            memory[copy.target] = memory[copy.source]

    def prepare_inputs(self, plan: Plan, num_padded_tokens: int = 0, *, mixed: bool = False) -> None:
        self.inputs.fill(plan, num_padded_tokens, mixed=mixed)

    def run_mono(self, plan: Plan) -> Sequence[Tensor] | None:
        """What `decode` returns for the plan, or None if the standard path must run it after all."""
        num_tokens = plan.num_tokens
        self.prepare_inputs(plan, bucket(num_tokens))
        return self.mono.program(num_tokens).run(num_tokens)

    def run_standard(self, plan: Plan, logits_indices: Tensor | None) -> Sequence[Tensor]:
        """What `forward` returns for the plan."""
        self.prepare_inputs(plan)
        return self.forward(self.ops, self.inputs.batch(plan, logits_indices))

    def sample_after_mono(self, plan: Plan, logits: Tensor) -> SamplerOutput:
        """`logits` is [T, vocab_size], because every token of a mono step is sampled from."""
        return self.sampler.sample(plan, logits, rewound=self.inputs.rewound)

    def _sample_from_hidden_states(self, plan: Plan, hidden: Tensor, indices: LogitsIndices) -> SamplerOutput:
        """`hidden` is [rows in `indices`, hidden_size]. This also scores and pools prompts."""
        output = SamplerOutput()
        if indices.sampled:
            sampled = hidden  # [sum(num_samples), hidden_size]
            if len(indices.sampled) < len(hidden):
                sampled = hidden[self.to_device(indices.locate(indices.sampled))]
            logits = self.decoder.logits(self.ops, sampled)
            output = self.sampler.sample(plan, logits, rewound=self.inputs.rewound)
        for sequence, rows in indices.prompt_logprob_rows.items():
            extras = plan.extras[sequence]
            next_ids = self.to_device(unpack_ids(extras.prompt_logprob_ids or b"").copy())  # [len(rows)]
            chunks = indices.select(hidden, rows).split(_PROMPT_LOGPROB_CHUNK)
            for chunk, ids in zip(chunks, next_ids.split(_PROMPT_LOGPROB_CHUNK), strict=True):
                logprobs = self.sampler.logprobs(
                    self.decoder.logits(self.ops, chunk), ids, extras.num_prompt_logprobs
                )
                output.prompt_logprobs.append((sequence, logprobs))
        for sequence, rows in indices.pooled_rows.items():
            output.hidden_sums[sequence] = sum_rows(indices.select(hidden, rows), self.model.spec.logit_scale)
        return output

    # The forward pass. These methods take `ops`, so that they can be recorded as well as run.

    def forward(self, ops: Ops, batch: ForwardBatch) -> Sequence[Tensor]:
        """The next stage's intermediate tensors.

        The last stage returns the final hidden states of `batch.logits_indices` instead, and then the
        features for a drafter, if there is one.
        """
        return self.decoder.forward(ops, batch, self.pools.caches, self._stage_inputs(len(batch.input_ids)))

    def _stage_inputs(self, num_tokens: int) -> list[Tensor]:
        return [tensor[:num_tokens] for tensor in self.intermediate_tensors]

    def decode(self, ops: Ops, batch: ForwardBatch) -> Sequence[Tensor]:
        """`forward`, except that the last stage returns every token's logits: float32 [T, vocab_size]."""
        outputs = self.forward(ops, batch)
        return (
            [self.decoder.logits(ops, outputs[0]), *outputs[1:]] if self.parallel.is_last_stage else outputs
        )

    def padded_decode(self, ops: Ops, num_padded_tokens: int) -> Sequence[Tensor]:
        """`decode` on whatever the input tensors hold, padded to that many tokens."""
        return self.decode(ops, self.inputs.padded_batch(num_padded_tokens, self.max_decode_query_len))

    def decode_calls(self, num_tokens: int = 1) -> list[Call]:
        """The calls that a decode step would make. None of them is run."""
        return record(self.ops, lambda ops: self.padded_decode(ops, num_tokens)).calls

    # Hooks for sleep, in a model runner whose memory may move. All ranks call them together.

    def drop_addresses(self) -> None:  # noqa: B027
        """Forget all that holds the address of a weight or of a pool."""

    def free_cached_memory(self) -> None:  # noqa: B027
        """Give the device what has been released."""

    def rebuild_addresses(self) -> None:  # noqa: B027
        """Make again what `drop_addresses` has dropped."""

    # What an executor calls.

    @property
    def info(self) -> WorkerInfo:
        model, emulated = self.model, emulated_arch(self.parallel.device)
        stages, on_gpu = self.config.pipeline_parallel_size, self.parallel.device.type != "cpu"
        chunks = chunk_rule(model.spec, stages, self.max_num_batched_tokens, on_gpu=on_gpu)
        return WorkerInfo(
            architecture=model.spec.architecture,
            fingerprint=model.files.fingerprint,
            weights_digest=model.digest.value,
            device=f"emulated {emulated}" if emulated else self.parallel.device.type,
            dtype=model.dtype,
            kv_cache_dtype=model.kv_cache_dtype,
            threads=model.threads,
            vocab_size=model.spec.vocab_size,
            eos_token_ids=tuple(model.checkpoint.eos_token_ids),
            max_model_len=self.sizes.max_model_len,
            max_num_batched_tokens=self.max_num_batched_tokens,
            max_num_seqs=self.sizes.max_num_seqs,
            groups=self.sizes.groups,
            depth=self.depth,
            async_scheduling=self.plans_per_stage > 1 and stages == 1,
            ops=self._backend_names,
            mono=self.mono.info,
            chunk_rule=chunks if stages > 1 else None,
            hidden_size=model.spec.hidden_size,
            has_lm_head=model.checkpoint.has_lm_head,
            pooling=model.checkpoint.pooling,
        )

    @abstractmethod
    def submit(self, plan: Plan) -> None: ...

    @abstractmethod
    def collect(self) -> ModelRunnerOutput:
        """Wait for the oldest plan that has been submitted and not yet collected."""

    def start_profile(self) -> None:
        self._profiler.start()

    def stop_profile(self) -> list[str]:
        return [self._profiler.stop()]

    @abstractmethod
    def close(self) -> None:
        """Drop the outputs that have not been collected."""
