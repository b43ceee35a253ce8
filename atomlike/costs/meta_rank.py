"""Records the steps of one rank of a pipeline stage on the meta device, as its worker would run them."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from atomlike.config import EngineConfig
from atomlike.costs.shortened import ShortenedDecoder
from atomlike.costs.step import Step
from atomlike.models.loader.footprint import load_shapes
from atomlike.mono.gpu.lower import REUSE_DELAY
from atomlike.ops.batch import ForwardBatch
from atomlike.ops.calls import Call
from atomlike.ops.ops import Ops
from atomlike.ops.record import record
from atomlike.protocol.cache_spec import CacheKind
from atomlike.protocol.plan import Plan
from atomlike.worker.input_batch import InputBatch, LogitsIndices
from atomlike.worker.kv_pools import KVPools
from atomlike.worker.sizing import separate_groups

Counted = list[tuple[Call, int]]  # a step's calls, each with the number of equal layers that make it


class MetaRank:
    def __init__(
        self,
        config_json: Mapping[str, Any],
        draft_config_json: Mapping[str, Any] | None,
        config: EngineConfig,
        ops: Ops,
        stage: int,
        *,
        kv_dtype: str,
        num_records: int,
        max_model_len: int,
        max_num_tokens: int,
    ) -> None:
        self._ops = ops
        whole, _, shard = load_shapes(config_json, config, ops, stage, 0, draft_config_json)
        self._shortened = ShortenedDecoder(whole)
        self._decoder = self._shortened.decoder
        parts = self._decoder.cache_parts(config.block_size, kv_dtype)
        groups = separate_groups(config, parts, max_model_len, num_records)
        pools = KVPools(groups, parts, ops.device)
        if num_records:
            pools.add_records(self._decoder.record_widths(), config.max_num_seqs, num_records, ops.empty(0))
        self._caches = pools.caches
        self._kinds: dict[object, CacheKind] = {}  # by the metadata of the steps recorded so far
        self._inputs = InputBatch(
            groups,
            max_num_seqs=config.max_num_seqs,
            max_num_tokens=max_num_tokens,
            max_model_len=max_model_len,
            dcp_group=shard.dcp_group,
            device=ops.device,
            to_device=self._to_device,
        )

    def padded(self, num_tokens: int, max_query_len: int) -> Counted:
        """A decode step as a graph or mono has it: for any sequences of any length, with so many rows."""
        return self._recorded(self._inputs.padded_batch(num_tokens, max_query_len))

    def mixed(self, plan: Plan, num_tokens: int) -> Counted:
        """A step as a graph for prompts has it. The rows that need logits are taken out after the graph."""
        sampled = self._ops.empty(sum(plan.num_samples), dtype=torch.int32)
        everything = len(sampled) == num_tokens
        return self._recorded(self._inputs.mixed_batch(num_tokens), None if everything else sampled)

    def exact(self, plan: Plan) -> Counted:
        """A step that is launched call by call."""
        self._inputs.fill(plan)
        return self._recorded(self._inputs.batch(plan, LogitsIndices(plan).tensor(self._to_device)))

    def seen_by(self, call: Call, step: Step) -> Step:
        """`step` in terms of the cache that one of this rank's calls reads, which may be compressed."""
        kind = self._kinds.get(getattr(call, "metadata", None))
        return step.over(kind) if kind else step

    def _to_device(self, array: NDArray) -> Tensor:
        return torch.from_numpy(array).to(self._ops.device)

    def _recorded(self, batch: ForwardBatch, sampled: Tensor | None = None) -> Counted:
        decoder = self._decoder
        self._kinds |= {metadata: kind for kind, metadata in batch.attention.items()}
        received = decoder.empty_inputs(self._ops, len(batch.input_ids))

        def forward(ops: Ops) -> Sequence[Tensor]:
            outputs = decoder.forward(ops, batch, self._caches, received)
            if decoder.lm_head is None:
                return outputs
            return [decoder.logits(ops, ops.take(outputs[0], sampled)), *outputs[1:]]

        return list(self._shortened.counted(record(self._ops, forward, reuse_delay=REUSE_DELAY).calls))
