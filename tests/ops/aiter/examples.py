"""Calls at sizes that AITER takes, and how they are compared."""

from dataclasses import astuple, replace
from functools import partial

import torch

from atomlike.ops import calls
from atomlike.ops.aiter import expert_layout
from atomlike.ops.calls import Activation, Routing
from atomlike.ops.guard import row_error, tolerance
from atomlike.ops.reference import REFERENCE
from atomlike.ops.weights import ExpertRole
from tests.support.op_cases import ACTIVATIONS, CASES, DECODE, DRAFTS, FP8, PREFILL, Maker


def dense(m, *shape):
    return m.floats(*shape).to(m.dtype)


def norm(m):
    return calls.RMSNorm(dense(m, 5, 128)[:, 64:], m.floats(64, mean=1.0), 1e-2, m.out(5, 64))


def activate(m, kind="silu", swapped=False):
    halves = dense(m, 5, 128).chunk(2, 1)
    return calls.Activate(*(halves[::-1] if swapped else halves), ACTIVATIONS[kind], m.out(5, 64))


def mix(m):
    return calls.AttentionResidual(
        tuple(dense(m, 5, 64) for _ in range(3)), m.floats(64, spread=0.2), 1e-2, m.out(5, 64)
    )


def mix_streams(m, hidden=1280, **keywords):
    call = CASES["mix_streams-between"](m, hidden=hidden, **keywords)
    return replace(call, x=call.x.contiguous(), streams=call.streams.contiguous())


def route(m, routing, bias=False):
    ids, weights = (m.out(7, routing.top_k, dtype=dtype) for dtype in (torch.int32, torch.float32))
    return calls.SelectExperts(
        m.floats(7, 32), m.floats(32, spread=0.2) if bias else None, routing, ids, weights
    )


def rope_write(m, cache="bfloat16", norm=None, interleaved=False):
    metadata, live = m.attention_metadata(DRAFTS, 16)
    rows, turns = len(metadata.req_pool_indices), 3 * m.floats(len(metadata.req_pool_indices), 16)
    q, k, v = (m.x(rows, heads, 32) for heads in (4, 2, 2))
    caches = [m.pool(m.normal(*live.shape, 2, 32), cache) for _ in "kv"]
    angles = torch.cat((turns.cos(), turns.sin()), 1)
    return calls.RopeWrite(
        q, k, v, norm, norm, 0.0, angles, 0, metadata, *caches, m.out(rows, 4, 32), interleaved
    )


def attend(m, sequences=DECODE, latent=False, **keywords):
    sizes = {"heads": 4, "kv_heads": 1, "head_dim": 48} if latent else {"heads": 4, "head_dim": 32}
    return CASES["attend-decode"](m, sequences=sequences, latent=latent, v_head_dim=32, **sizes, **keywords)


def flash(m, sequences=((0, 70), (30, 64), (200, 1), (9, 3), (100, 80))):
    sizes = {"heads": 4, "head_dim": 128, "v_head_dim": 128}
    return CASES["attend-decode"](m, sequences=sequences, cache="fp8", **sizes)


def expanded(m, sequences=((0, 9), (5, 20), (150, 37)), dims=(32, 128, 64, 128)):
    return CASES["attend_expanded-chunks"](m, sequences=sequences, dims=dims, heads=2)


def select(m, sequences=((0, 20), (90, 50), (-1, 1)), **keywords):
    call = CASES["select_entries-decode"](m, sequences=sequences, heads=2, **keywords)
    return replace(call, q=call.q.to(torch.float16))  # the interpreter cannot multiply bfloat16


def weight(m, format, *shape, inputs="fp8"):
    made = m.weight(format.removesuffix("_blocks"), *shape)
    if format.endswith("_blocks"):
        made = replace(made, scale=made.scale[..., ::128, :].repeat_interleave(128, -2)[..., : made.n, :])
    return replace(made, input_format=inputs if format.startswith(("fp8", "mxfp4")) else None)


def linear(m, format, rows=70, bias=False, n=256, inputs="fp8"):
    bias = m.floats(n) if bias else None
    return calls.Linear(m.x(rows, 256), weight(m, format, n, 256, inputs=inputs), bias, m.out(rows, n))


_ACTIVATIONS = ACTIVATIONS | {"swiglu": Activation("clamped", 1.702, 7.0)}


def experts(
    m, format="own", inputs="fp8", rows=5, first=0, kind="silu", num_experts=3, hidden=256, size=256,
    biases=0, arch="gfx950", pack=expert_layout.pack,
):  # fmt: skip
    """Three experts are local, and each row chooses two out of `num_experts`."""
    weights, ids = m.floats(rows, num_experts).softmax(-1).topk(2)
    activation, stacks = _ACTIVATIONS[kind], []
    for projection, shape in {"gate_up": (2 * size, hidden), "down": (hidden, size)}.items():
        role = ExpertRole(projection, astuple(activation), biases > 0, num_experts > 3)
        stack = replace(weight(m, format, 3, *shape, inputs=inputs), role=role)
        stacks.append(pack(stack, arch=arch, dtype=m.dtype))
    given = [m.floats(3, width) if nth < biases else None for nth, width in enumerate((2 * size, hidden))]
    x, out = m.x(rows, hidden), m.out(rows, hidden)
    return calls.FusedMoE(x, ids.int(), weights, *stacks, *given, activation, first, num_experts, out)


_GPT_OSS = {"format": "mxfp4", "kind": "swiglu", "hidden": 480, "size": 480, "biases": 2}
_KIMI = {"format": "mxfp4", "kind": "situ", "size": 384}
_V4 = {"format": "mxfp4", "kind": "clamped_silu", "size": 384}

TAKEN = {
    "norm": norm,
    "activate": activate,
    "activate-clamped": partial(activate, kind="clamped_silu"),
    "mix": mix,
    "mix_streams": mix_streams,
    "route-sqrtsoftplus": partial(route, routing=Routing(6, "sqrtsoftplus", scale=2.5), bias=True),
    "route-softmax": partial(route, routing=Routing(3)),
    "route-grouped": partial(route, routing=Routing(4, "sigmoid", True, 2.5, 4, 2), bias=True),
    "rope_write": rope_write,
    "attend-decode": attend,
    "attend-sinks": partial(attend, sequences=DRAFTS, sinks=True),
    "attend-prefill": partial(attend, sequences=PREFILL),
    "attend-split": partial(attend, sequences=((600, 1),)),
    "attend-fp8": partial(attend, cache="fp8"),
    "attend-flash": flash,
    "attend_expanded": expanded,
    "attend-latent": partial(attend, latent=True),
    "attend-latent_fp8": partial(attend, latent=True, cache="fp8"),
    "select_entries": select,
    "linear-rows": partial(linear, format="fp8_rows", bias=True),
    "linear-blocks": partial(linear, format="fp8_blocks"),
    "linear-ragged_blocks": partial(linear, format="fp8_blocks", n=192),
    "experts-plain": experts,
    "experts-padded": partial(experts, size=240),
    "experts-shard": partial(experts, rows=70, first=1, num_experts=5),
    "experts-padded_rows": partial(experts, format="fp8_rows", size=240),
    "experts-gpt_oss": partial(experts, inputs="mxfp8", **_GPT_OSS),
    "experts-gpt_oss_unrounded": partial(experts, inputs=None, rows=300, **_GPT_OSS),
    "experts-gpt_oss_later_rank": partial(experts, inputs="mxfp8", **_GPT_OSS | {"biases": 1}),
    "experts-kimi_shard": partial(experts, inputs="mxfp8", first=2, num_experts=6, **_KIMI),
    "experts-kimi_unrounded": partial(experts, inputs=None, **_KIMI),
    "experts-kimi_mxfp4": partial(experts, inputs="mxfp4", **_KIMI),
    "experts-clamped_silu": partial(experts, inputs="mxfp8", **_V4),
    "experts-mxfp8": partial(experts, format="mxfp4", inputs="mxfp8"),
    "experts-mxfp4": partial(experts, format="mxfp4", inputs="mxfp4"),
    "experts-rows": partial(experts, format="fp8_rows"),
    "experts-blocks": partial(experts, format="fp8_blocks"),
    "experts-one_block": partial(experts, format="fp8_blocks", size=128),
    "experts-rows_of_one_block": partial(experts, format="fp8_rows", size=128),
}
DECLINED = {
    "odd width": CASES["norm-rows"],
    "another activation": partial(activate, kind="sigmoid"),
    "up before gate": partial(activate, swapped=True),
    "five groups": CASES["route-grouped"],
    "experts from a table": CASES["route-hashed"],
    "hyper-connections of another width": partial(mix_streams, hidden=256),
    "hyper-connections in front of the head": partial(mix_streams, head=True),
    "interleaved RoPE": partial(rope_write, interleaved=True),
    "SiTU with no bound": lambda m: replace(
        experts(m, **_KIMI), activation=calls.Activation("situ", 4.0, 2.0**40)
    ),
    "FP8 experts with a limit": partial(experts, format="fp8_blocks", kind="clamped_silu"),
    "experts with a limit and 4-bit inputs": partial(experts, inputs="mxfp4", **_V4),
    "FP8 cache write": partial(rope_write, cache="fp8"),
    "QK-norm": partial(rope_write, norm=torch.ones(32)),
    "window": partial(attend, window=19),
    "DCP": partial(attend, latent=True, dcp=True),
    "latent prefill": partial(attend, sequences=PREFILL, latent=True),
    "latent prefill over an FP8 cache": partial(attend, sequences=PREFILL, latent=True, cache="fp8"),
    "latent drafts over an FP8 cache": partial(attend, sequences=DRAFTS, latent=True, cache="fp8"),
    "a step that is not causal": partial(attend, sequences=DRAFTS, causal=False),
    "expanded heads of another size": partial(expanded, dims=(32, 64, 64, 128)),
    "a short turn behind a long prefix": partial(expanded, sequences=((2000, 20), (0, 100))),
    "a few rows' selections": partial(select, sequences=DRAFTS),
    "a selection with its scores": partial(select, dcp=True),
    "a selection of runs": partial(select, weighted=False, span=8),
    "block size 6": partial(attend, block_size=6),
    "plain matrix": partial(linear, format="own"),
    "decode product": partial(linear, format="fp8_rows", rows=8),
    "a scale for each row and group": partial(linear, format="fp8"),
    "an INT8 product": partial(linear, format="int8_rows"),
    "an INT4 product": partial(linear, format="int4"),
    "an NVFP4 product, whose scales are FP8": partial(linear, format="nvfp4"),
    "INT4 experts": partial(experts, format="int4"),
    "NVFP4 experts": partial(experts, format="nvfp4"),
    "a product whose inputs must not be rounded": partial(linear, format="fp8_rows", inputs=None),
    "FP8 experts whose inputs must not be rounded": partial(experts, format="fp8_rows", inputs=None),
    "experts with a scale for each row and group": partial(experts, format="fp8"),
    "experts in the base layout": partial(experts, pack=lambda weight, **_: weight),
    "experts that padding would grow by a third": partial(experts, size=192),
    "FP8 experts on gfx942": partial(experts, format="fp8_rows", arch="gfx942"),
    "plain SiTU experts": partial(experts, kind="situ"),
    "another limit than gpt-oss's": partial(experts, inputs="mxfp8", **_GPT_OSS | {"kind": "clamped"}),
    "a shard of unrounded SiTU experts": partial(experts, inputs=None, num_experts=6, **_KIMI),
}


def compare(backend, name, device="cpu", dtype=torch.bfloat16, fp8=FP8, most=1.0):
    ours, theirs = (TAKEN[name](Maker(each, dtype, fp8=fp8)) for each in (device, "cpu"))
    assert backend.accepts(ours)
    backend.kernels[type(ours)](ours)
    REFERENCE.kernels[type(theirs)](theirs)
    if isinstance(ours, calls.Attend):
        real = theirs.metadata.seq_lens > 0
        ours, theirs = replace(ours, out=ours.out.cpu()[real]), replace(theirs, out=theirs.out[real])
    for field in theirs.writes:
        if (expected := getattr(theirs, field)) is not None:
            assert row_error(getattr(ours, field).cpu(), expected) <= min(tolerance(theirs, dtype), most), (
                field
            )
