"""Calls at sizes that AITER takes, and how they are compared."""

from dataclasses import replace
from functools import partial

import torch

from atomlike.ops import calls
from atomlike.ops.calls import Activation, Routing
from atomlike.ops.guard import row_error, tolerance
from atomlike.ops.reference import REFERENCE
from atomlike.ops.weights import Weight
from tests.support.op_cases import CASES, DECODE, DRAFTS, FP8, PREFILL, Maker


def dense(m, *shape):
    return m.floats(*shape).to(m.dtype)


def norm(m):
    return calls.RMSNorm(dense(m, 5, 128)[:, 64:], m.floats(64, mean=1.0), 1e-2, m.out(5, 64))


def activate(m, kind="silu", swapped=False):
    halves = dense(m, 5, 128).chunk(2, 1)
    return calls.Activate(*(halves[::-1] if swapped else halves), Activation(kind), m.out(5, 64))


def mix(m):
    return calls.AttentionResidual(
        tuple(dense(m, 5, 64) for _ in range(3)), m.floats(64, spread=0.2), 1e-2, m.out(5, 64)
    )


def route(m, routing, bias=False):
    ids, weights = (m.out(7, routing.top_k, dtype=dtype) for dtype in (torch.int32, torch.float32))
    return calls.SelectExperts(
        m.floats(7, 32), m.floats(32, spread=0.2) if bias else None, routing, ids, weights
    )


def rope_write(m, cache="bfloat16", norm=None):
    metadata, live = m.attention_metadata(DRAFTS, 16)
    rows, turns = len(metadata.req_pool_indices), 3 * m.floats(len(metadata.req_pool_indices), 16)
    q, k, v = (m.x(rows, heads, 32) for heads in (4, 2, 2))
    caches = [m.pool(m.normal(*live.shape, 2, 32), cache) for _ in "kv"]
    angles = torch.cat((turns.cos(), turns.sin()), 1)
    return calls.RopeWrite(q, k, v, norm, norm, 0.0, angles, 0, metadata, *caches, m.out(rows, 4, 32))


def attend(m, sequences=DECODE, latent=False, **keywords):
    sizes = {"heads": 4, "kv_heads": 1, "head_dim": 48} if latent else {"heads": 4, "head_dim": 32}
    return CASES["attend-decode"](m, sequences=sequences, latent=latent, v_head_dim=32, **sizes, **keywords)


def weight(m, format, *shape):
    made = m.weight(format.removesuffix("_blocks"), *shape)
    if not format.endswith("_blocks"):
        return made
    return Weight(
        made.format, made.data, made.n, made.k, made.scale[..., ::128, :].repeat_interleave(128, -2), 128
    )


def linear(m, format, rows=70, bias=False):
    bias = m.floats(256) if bias else None
    return calls.Linear(m.x(rows, 256), weight(m, format, 256, 256), bias, m.out(rows, 256))


def experts(m, format="own", rows=768, first=0, kind="silu", num_experts=3):
    """Three experts are local, and each row chooses two out of `num_experts`."""
    weights, ids = m.floats(rows, num_experts).softmax(-1).topk(2)
    matrices = weight(m, format, 3, 512, 256), weight(m, format, 3, 256, 256)
    x, out = m.x(rows, 256), m.out(rows, 256)
    return calls.FusedMoE(
        x, ids.int(), weights, *matrices, None, None, Activation(kind), first, num_experts, out
    )


TAKEN = {
    "norm": norm,
    "activate": activate,
    "mix": mix,
    "route-softmax": partial(route, routing=Routing(3)),
    "route-grouped": partial(route, routing=Routing(4, "sigmoid", True, 2.5, 4, 2), bias=True),
    "rope_write": rope_write,
    "attend-decode": attend,
    "attend-sinks": partial(attend, sequences=DRAFTS, sinks=True),
    "attend-prefill": partial(attend, sequences=PREFILL),
    "attend-split": partial(attend, sequences=((600, 1),)),
    "attend-fp8": partial(attend, cache="fp8"),
    "attend-latent": partial(attend, latent=True),
    "attend-latent_fp8": partial(attend, latent=True, cache="fp8"),
    "linear-rows": partial(linear, format="fp8_rows", bias=True),
    "linear-blocks": partial(linear, format="fp8_blocks"),
    "experts-plain": experts,
    "experts-shard": partial(experts, rows=1280, first=1, num_experts=5),
    "experts-rows": partial(experts, format="fp8_rows"),
    "experts-blocks": partial(experts, format="fp8_blocks"),
}
DECLINED = {
    "odd width": CASES["norm-rows"],
    "another activation": partial(activate, kind="sigmoid"),
    "up before gate": partial(activate, swapped=True),
    "five groups": CASES["route-grouped"],
    "FP8 cache write": partial(rope_write, cache="fp8"),
    "QK-norm": partial(rope_write, norm=torch.ones(32)),
    "window": partial(attend, window=19),
    "DCP": partial(attend, latent=True, dcp=True),
    "latent prefill": partial(attend, sequences=PREFILL, latent=True),
    "latent prefill over an FP8 cache": partial(attend, sequences=PREFILL, latent=True, cache="fp8"),
    "latent drafts over an FP8 cache": partial(attend, sequences=DRAFTS, latent=True, cache="fp8"),
    "a step that is not causal": partial(attend, sequences=DRAFTS, causal=False),
    "block size 6": partial(attend, block_size=6),
    "plain matrix": partial(linear, format="own"),
    "decode product": partial(linear, format="fp8_rows", rows=8),
    "a scale for each row and group": partial(linear, format="fp8"),
    "an INT8 product": partial(linear, format="int8_rows"),
    "an INT4 product": partial(linear, format="int4"),
    "an NVFP4 product, whose scales are FP8": partial(linear, format="nvfp4"),
    "INT4 experts": partial(experts, format="int4"),
    "NVFP4 experts": partial(experts, format="nvfp4"),
    "MXFP4 experts": partial(experts, format="mxfp4"),
    "idle experts": partial(experts, rows=64),
    "a shard whose experts get 64 rows each": partial(experts, num_experts=24),
    "SiTU experts": partial(experts, kind="situ"),
}


def compare(backend, name, device="cpu", dtype=torch.bfloat16, fp8=FP8):
    ours, theirs = (TAKEN[name](Maker(each, dtype, fp8=fp8)) for each in (device, "cpu"))
    assert backend.accepts(ours)
    backend.kernels[type(ours)](ours)
    REFERENCE.kernels[type(theirs)](theirs)
    if isinstance(ours, calls.Attend):
        real = theirs.metadata.seq_lens > 0
        ours, theirs = replace(ours, out=ours.out.cpu()[real]), replace(theirs, out=theirs.out[real])
    for field in theirs.writes:
        if (expected := getattr(theirs, field)) is not None:
            assert row_error(getattr(ours, field).cpu(), expected) <= tolerance(theirs, dtype), field
