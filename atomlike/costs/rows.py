"""The cost rows of one role: which steps it runs, on which path, and what they add up to."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

import torch

from atomlike.config import EngineConfig
from atomlike.costs.floors import floor
from atomlike.costs.meta_rank import Counted, MetaRank
from atomlike.costs.resident import ResidentSegment
from atomlike.costs.standard_path import Charge, StandardPath
from atomlike.costs.step import Step
from atomlike.costs.work import Peaks
from atomlike.models.loader.checkpoint import dummy_checkpoint
from atomlike.models.spec import LatentAttentionSpec, MoESpec
from atomlike.mono.gpu.lower import takes
from atomlike.mono.gpu.target import Target
from atomlike.mono.program import bucket
from atomlike.ops.calls import Call
from atomlike.ops.probes import signature
from atomlike.ops.triton.cards import CARDS
from atomlike.worker.chunking import chunk_rule
from atomlike.worker.gpu.graphs import capture_sizes
from atomlike.worker.gpu.mixed_graphs import is_better_launched, mixed_sizes
from atomlike.worker.sizing import cache_dtype, num_records

CONTEXTS = (8192, 131072)
_DECODE_ROWS = (1, 32)
_REPLAYED_STEPS = 2  # with two steps in flight, a sequence's records go back this many steps


@dataclass
class OpCost:
    calls: int = 0
    floor_ms: float = 0.0
    work_ms: float = 0.0
    library_ms: float = 0.0  # the part of `work_ms` in libraries' kernels, which count as ideal
    kernels: dict[str, float] = field(default_factory=dict)  # `work_ms` by kernel


@dataclass
class CostRow:
    role: str
    work: str
    path: str  # mono, graph (of a decode step), mixed (a graph of any step) or eager
    floor_ms: float = 0.0
    work_ms: float = 0.0
    launches: int = 0
    collectives: int = 0
    handoffs: int = 0
    ops: dict[str, OpCost] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class RoleSetup:
    """What a role's servers are started with."""

    name: str  # prefill, decode or unified
    config: EngineConfig
    config_json: Mapping[str, Any]
    draft_config_json: Mapping[str, Any] | None
    arch: str
    peaks: Peaks
    step_tokens: int  # the most tokens in a step
    mono: bool
    aiter: bool
    replayssm: bool


class RoleCosts:
    def __init__(self, role: RoleSetup) -> None:
        self._role, config = role, role.config
        checkpoint = dummy_checkpoint(role.config_json, config)
        self._spec, dtype = checkpoint.spec, getattr(torch, checkpoint.dtype)
        self._standard = StandardPath(role.arch, role.peaks, dtype, with_aiter=role.aiter, mono=role.mono)
        self._target = Target(CARDS[role.arch], role.peaks.units)
        self._max_model_len = config.max_model_len or self._spec.max_position_embeddings
        self._max_query_len = 1 + (config.num_speculative_tokens if config.method else 0)
        self._capacity = max(role.step_tokens, bucket(self._spec.mono.max_rows))
        stages = config.pipeline_parallel_size
        self._ranks = [
            MetaRank(
                role.config_json,
                role.draft_config_json,
                config,
                self._standard.ops,
                stage,
                kv_dtype=cache_dtype(config.kv_cache_dtype, checkpoint.dtype, role.arch),
                num_records=num_records(config, stages + 1) if role.replayssm else 0,
                max_model_len=self._max_model_len,
                max_num_tokens=self._capacity,
            )
            for stage in range(stages)
        ]
        self._padded_calls: dict[int, list[Counted]] = {}  # by rows, and then by stage
        self._segments: dict[Call, ResidentSegment] = {}  # by their first call
        self._charges: dict[object, list[Charge]] = {}

    def steps(self) -> Iterator[Step]:
        """A decode step's rows belong to as many sequences as the role allows. Any more rows are drafts."""
        role, config, layers = self._role, self._role.config, self._spec.layers
        moe = next((each.feed_forward for each in layers if isinstance(each.feed_forward, MoESpec)), None)
        mla = next((each.mixer for each in layers if isinstance(each.mixer, LatentAttentionSpec)), None)
        model = Step(
            1,
            1,
            1,
            itemsize=self._standard.ops.dtype.itemsize,
            dcp_size=config.decode_context_parallel_size,
            block_size=config.block_size,
            expert_fraction=moe.top_k / moe.num_experts if moe else 0.0,
            expanded_dims=(mla.qk_nope_head_dim, mla.v_head_dim) if mla else (0, 0),
        )
        contexts = sorted({min(context, self._max_model_len) for context in CONTEXTS})
        most = min(config.max_num_seqs * self._max_query_len, role.step_tokens)
        sizes = sorted({min(rows, most) for rows in (*_DECODE_ROWS, most)})
        for rows in sizes if role.name != "prefill" else ():
            query_len = -(-rows // config.max_num_seqs)
            batch = replace(
                model, num_seqs=rows // query_len, query_len=query_len, replayed=_REPLAYED_STEPS * query_len
            )
            yield from (replace(batch, context=context) for context in contexts)
        rule = chunk_rule(self._spec, config.pipeline_parallel_size, role.step_tokens, on_gpu=True)
        for context in contexts if role.name != "decode" else ():
            chunk = min(rule.chunk_tokens(context), context)
            yield replace(model, query_len=chunk, context=context, decoding=False)

    def _path(self, step: Step) -> tuple[str, int]:
        """The path that a worker chooses for the step, and the rows that it pads the step to."""
        config, rows = self._role.config, step.num_tokens
        if step.decoding and self._role.mono and rows <= self._spec.mono.max_rows:
            return "mono", bucket(rows)
        graphs: list[tuple[str, int]] = []
        if step.decoding:
            sizes = capture_sizes(config.max_num_seqs * self._max_query_len, self._capacity)
            graphs += [("graph", size) for size in sizes]
        if not is_better_launched(step.plan(), self._spec):
            graphs += [("mixed", size) for size in mixed_sizes(config, self._role.step_tokens)]
        fitting = [(path, size) for path, size in graphs if size >= rows and not config.enforce_eager]
        return fitting[0] if fitting else ("eager", rows)

    def _calls(self, step: Step) -> list[Counted]:
        path, rows = self._path(step)
        if path == "eager":
            return [rank.exact(step.plan()) for rank in self._ranks]
        if path == "mixed":
            return [rank.mixed(step.plan(), rows) for rank in self._ranks]
        if rows not in self._padded_calls:
            self._padded_calls[rows] = [rank.padded(rows, self._max_query_len) for rank in self._ranks]
        return self._padded_calls[rows]

    def row(self, step: Step) -> CostRow:
        kind, rows = "decode" if step.decoding else "prefill", step.num_tokens
        work = f"{kind}, {rows:,} row{'s' * (rows > 1)} at {step.context:,} tokens"
        row, ops = CostRow(self._role.name, work, self._path(step)[0]), defaultdict[str, OpCost](OpCost)
        for rank, calls in zip(self._ranks, self._calls(step), strict=True):
            steps = {call: rank.seen_by(call, step) for call, _ in calls}
            for call, times in calls:
                ops[call.name].calls += times
                seconds = sum(map(self._role.peaks.seconds, floor(call, steps[call])))
                ops[call.name].floor_ms += 1e3 * times * seconds
            for is_resident, run in groupby(calls, lambda each: row.path == "mono" and takes(each[0])):
                counted = list(run)
                charges = (self._resident if is_resident else self._launched)(counted, steps, row)
                for (call, times), each in zip(counted, charges, strict=True):
                    _add(ops[call.name], each, times)
        row.ops = dict(sorted(ops.items(), key=lambda item: -item[1].work_ms))
        row.floor_ms = sum(op.floor_ms for op in ops.values())
        row.work_ms = sum(op.work_ms for op in ops.values())
        return row

    def _launched(self, calls: Counted, steps: Mapping[Call, Step], row: CostRow) -> list[list[Charge]]:
        """Each call's charges. Its launches and collectives are added to `row`."""
        charges = []
        for call, times in calls:
            if (key := (signature(call), steps[call])) not in self._charges:
                self._charges[key] = self._standard.charges(call, steps[call])
            charges.append(self._charges[key])
            collectives = sum(charge.kernel == "RCCL" for charge in charges[-1])
            row.collectives += times * collectives
            row.launches += times * (len(charges[-1]) - collectives)
        return charges

    def _resident(self, calls: Counted, steps: Mapping[Call, Step], row: CostRow) -> list[list[Charge]]:
        """Each call's charges in one segment. Its launch and hand-offs are added to `row`."""
        first, launches = calls[0]
        if first not in self._segments:
            self._segments[first] = ResidentSegment([call for call, _ in calls], self._target)
        segment = self._segments[first]
        row.launches += launches
        row.handoffs += sum(times * count for (_, times), count in zip(calls, segment.handoffs, strict=True))
        return segment.charges([steps[call] for call, _ in calls], self._role.peaks)


def _add(op: OpCost, charges: Sequence[Charge], count: int) -> None:
    for charge in charges:
        name, ms = charge.kernel + " (ideal)" * charge.library, 1e3 * count * charge.seconds
        op.work_ms += ms
        op.library_ms += ms * charge.library
        op.kernels[name] = op.kernels.get(name, 0.0) + ms


def role_costs(role: RoleSetup) -> list[CostRow]:
    costs = RoleCosts(role)
    return [costs.row(step) for step in costs.steps()]
