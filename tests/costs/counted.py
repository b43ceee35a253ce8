"""Calls over equal sequences, which the cost model can describe, and what the emulator counts of them."""

import contextvars
import importlib
import math
import os
import pkgutil
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from atomlike.costs.kernels import work_of
from atomlike.costs.step import Step
from atomlike.emulator import Counts
from atomlike.ops import aiter, calls
from atomlike.ops.aiter.shared import STAND_IN
from atomlike.ops.triton import collectives, launches_for
from atomlike.ops.triton.cards import CARDS
from atomlike.ops.triton.emulation import emulated_gpu
from atomlike.ops.triton.launch import LISTENER, Launch
from tests.support import op_cases, rounded_cases, sparse_cases

CARD = CARDS["gfx950"]
# The cost functions leave out most of a step's metadata, which is a few integers for each row.
_METADATA_BYTES_PER_ROW = 40


@dataclass(frozen=True)
class RoutedStep(Step):
    """A step whose routing is known, and not only expected."""

    loads: tuple[int, ...] = ()  # the rows of each local expert

    def expert_tiles(self, num_tokens, tile_rows=None):
        return sum(math.ceil(load / (tile_rows or num_tokens)) for load in self.loads) / len(self.loads)

    def expert_rows(self, num_tokens):
        return sum(self.loads) / len(self.loads)


def rowwise(build):
    """A case whose cost depends only on its rows, and on its routing."""

    def case(m):
        call = (op_cases.CASES[build] if isinstance(build, str) else build)(m)
        rows = call.num_rows
        if not isinstance(call, calls.FusedMoE):
            return call, Step(rows, 1, 1)
        loads = call.ids.flatten().bincount(minlength=call.num_experts)[call.first :][: len(call.down.data)]
        return call, RoutedStep(rows, 1, 1, loads=tuple(loads.tolist()))

    return case


def sequences(build, num_seqs, query_len, context, replayed=0, **keywords):
    """A case of one of op_cases' builders that take `sequences`."""
    cached = context - query_len
    each = (cached, query_len, cached - replayed, cached) if replayed else (cached, query_len)
    step = Step(num_seqs, query_len, context, decoding=query_len <= 16, replayed=replayed)
    return lambda m: (build(m, sequences=(each,) * num_seqs, **keywords), step)


def _embed(m):
    return calls.Embed(m.ints([3, 9, 20, 4]), m.weight("own", 37, 960), 0, 1.0, m.out(4, 960))


class _LoneRank:
    """Rank 0 of four. It signals itself in place of each peer, so that its waits end."""

    rank, size = 0, 4
    peers = SimpleNamespace(allocate=lambda size: [torch.zeros(size, dtype=torch.uint8) for _ in range(4)])


_LONE_RANK = _LoneRank()


def collective(op, x_shape, out_shape):
    def build(m):
        buffers = collectives.BUFFERS[_LONE_RANK] = collectives.PeerBuffers(_LONE_RANK)
        buffers.counters = buffers.counters[:1] * _LONE_RANK.size
        return op(m.out(*x_shape), _LONE_RANK, m.out(*out_shape))

    return rowwise(build)


_GQA = {"heads": 16, "kv_heads": 2, "head_dim": 128, "v_head_dim": 128, "cache": "fp8"}
MLA = {"heads": 16, "kv_heads": 1, "head_dim": 576, "v_head_dim": 512, "latent": True, "cache": "fp8"}
_EXPANDED = {"dims": (512, 128, 64, 128), "heads": 2, "format": "fp8", "cache": "fp8"}
_INDEXER = {"heads": 32, "head_dim": 128, "top_k": 64, "cache": "fp8"}
_RUNS = {"span": 128, "top_k": 4, "cache": "fp8"}
_AS_THEY_ARE = (
    "take", "add", "concat", "norm-heads", "add_norm-plain", "activate-situ", "angles", "mix-three",
    "route-grouped", "sample-wide", "log_sum_exp-wide", "linear-fp8", "linear-mxfp4", "linear-deep_int4",
    "linear-many_logits", "linear-float32", "head_linear-own", "experts-own", "experts-mxfp4",
    "mean_squares", "norm_all_heads", "scale_by_position",
    "experts-many_shard", "layer_norm", "join_selections", "rotate-merged", "route-hashed",
)  # fmt: skip
# Each makes a call and its step from an `op_cases.Maker`. Between them they must reach every kernel.
CASES = {
    **{name: rowwise(name) for name in _AS_THEY_ARE},
    **{
        f"rounded-{name}": rowwise(rounded_cases.CASES[name])
        for name in ("linear-deep", "linear-mxfp4", "experts-shard", "experts-mxfp8")
    },
    "mix_streams": rowwise(partial(op_cases.mix_streams, rows=5, hidden=300)),
    "compress-drafts": sequences(op_cases.compress, 3, 4, 41, head_dim=128, cache="fp8"),
    "compress-prefill": sequences(op_cases.compress, 1, 170, 270, ratio=128, overlap=False),
    "embed": rowwise(_embed),
    "all_reduce-one_shot": collective(calls.AllReduce, (8, 7168), (8, 7168)),
    "all_reduce-two_shot": collective(calls.AllReduce, (32, 7168), (32, 7168)),
    "all_gather": collective(calls.AllGather, (8, 12, 576), (8, 4, 12, 576)),
    "all_to_all": collective(calls.AllToAll, (8, 4, 12, 512), (8, 4, 12, 512)),
    "rope_write": sequences(op_cases.rope_write, 3, 4, 40, normed=True, cache="fp8"),
    "attend-decode": sequences(op_cases.attend, 2, 1, 1000, **_GQA),
    "attend-window": sequences(op_cases.attend, 2, 1, 300, window=128, **_GQA),
    "attend-chunked": sequences(op_cases.attend, 1, 20, 266, window=128, chunked=True, **_GQA),
    "attend-prefill": sequences(op_cases.attend, 1, 70, 200, **_GQA),
    "attend-latent": sequences(op_cases.attend, 2, 4, 500, **MLA),
    "attend-straddling": sequences(op_cases.attend, 2, 7, 500, **MLA | {"heads": 12}),
    "attend_expanded": sequences(op_cases.attend_expanded, 1, 130, 400, chunk_entries=260, **_EXPANDED),
    "select-rounds": sequences(sparse_cases.select_entries, 2, 1, 4500, **_INDEXER),
    "select-prefill": sequences(sparse_cases.select_entries, 2, 6, 600, **_INDEXER),
    "select-runs": sequences(
        sparse_cases.select_entries, 1, 70, 1000, heads=2, head_dim=128, weighted=False, **_RUNS
    ),
    "attend-selected": sequences(
        sparse_cases.attend_selected, 2, 1, 900, heads=16, dims=(576, 512), top_k=256, cache="fp8"
    ),
    "attend-selected_runs": sequences(
        sparse_cases.attend_selected, 2, 1, 1024, heads=16, dims=(128, 128), latent=False, **_RUNS
    ),
    "aiter-attend": sequences(op_cases.attend, 3, 1, 1000, **_GQA),
    "aiter-prefill": sequences(op_cases.attend, 2, 70, 200, **_GQA),
    "conv-prefill": sequences(op_cases.conv, 1, 70, 100, snapshots=1000),
    "conv-drafts": sequences(op_cases.conv, 2, 3, 40, snapshots=1),
    "delta-drafts": sequences(op_cases.delta, 2, 3, 40, snapshots=1),
    "delta-replay": sequences(op_cases.delta, 2, 3, 40, replayed=6),
    "delta-prefill": sequences(op_cases.delta, 1, 128, 200, snapshots=1000),
    "delta-prefill_keyed": sequences(op_cases.delta, 1, 128, 200, snapshots=1000, keyed=True),
}


def planned(name):
    """The case's launches, and its step."""
    call, step = CASES[name](op_cases.Maker(dtype=torch.bfloat16))
    return _adapters_launches(call) if name.startswith("aiter-") else launches_for(call, CARD), step


def _adapters_launches(call):
    """The kernels of our own that AITER's adapter launches. AITER's functions do nothing."""
    launches, context = [], contextvars.copy_context()
    context.run(LISTENER.set, launches.append)
    context.run(STAND_IN.set, lambda name: lambda *args, **options: (None, torch.empty(0, 0)))
    with mock.patch.dict(os.environ):
        os.environ.pop("ATOMLIKE_EMULATE", None)  # the emulator would run them, and not list them
        context.run(aiter.backend().kernels[type(call)], call)
    return launches


def counts_of(launch):
    gpu = emulated_gpu("gfx950")
    conditions, before = gpu.conditions, gpu.counts
    gpu.conditions, gpu.counts = replace(conditions, count_distinct=True), Counts()
    try:
        gpu.run(launch)
        return gpu.counts
    finally:
        gpu.conditions, gpu.counts = conditions, before + gpu.counts


def check(launch, step, counts, slack=0):
    work = work_of(launch, step)
    near = partial(pytest.approx, rel=0.02, abs=slack + _METADATA_BYTES_PER_ROW * step.num_tokens)
    assert (launch.kernel.__name__, work.read, work.written, work.flops.total) == (
        launch.kernel.__name__,
        near(counts.distinct_bytes_loaded),
        near(counts.distinct_bytes_stored),
        pytest.approx(counts.matrix_flops),
    )


def check_launches(launches, step):
    for launch in launches:
        if isinstance(launch, Launch):
            check(launch, step, counts_of(launch))
        else:
            launch()


def kernels_in(package):
    """The Python functions of a package's kernels. Every kernel's first parameter is `at`."""
    found = set()
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        if not module.name.startswith("atomlike.ops.cpu"):
            values = vars(importlib.import_module(module.name)).values()
            found |= {each.fn for each in values if getattr(each, "arg_names", [""])[:1] == ["at"]}
    return {function for function in found if function.__name__ != "tile_coords"}
