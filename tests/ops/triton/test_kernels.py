"""Every kernel against the reference: interpreted, emulated, and with `-m gpu` on a card."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch

from atomlike.ops import calls
from atomlike.ops.reference import REFERENCE
from atomlike.ops.triton import TRITON, run
from atomlike.ops.triton.cards import CARDS, INTERPRETER, PORTABLE, card_of
from tests.support import op_cases
from tests.support.devices import CUDA, GFX950, NEEDS_GPU, cache_fp8, run_on
from tests.support.interpreter import interpreted
from tests.support.op_cases import PAD, Maker
from tests.support.tiers import EXHAUSTIVE, tiered, tiered_cases

# Enough compute units to be worth splitting for, so that both forms of a kernel are met.
SPLITTING = replace(INTERPRETER, units=16, kv_span=128, logits=4096)


@pytest.fixture(params=["cpu", GFX950, CUDA])
def on_device(request):
    """Calls `function(device, ...)` where that device's kernels can run."""
    return partial(run_on, request.param)


def check(device, name, dtype, card=None):
    fp8 = torch.float8_e4m3fnuz if card == CARDS["gfx942"] else cache_fp8(device)
    op_cases.check(name, partial(run, card=card), device, dtype, fp8=fp8)


def test_every_op_has_a_kernel():
    assert set(TRITON.kernels) == set(calls.CALLS)


@pytest.mark.parametrize("name", tiered_cases(op_cases.CASES))
def test_interpreted(name):
    interpreted(check, "cpu", name, torch.float32, SPLITTING)


@pytest.mark.slow
@pytest.mark.parametrize("name", tiered(op_cases.CASES, op_cases.REPRESENTATIVE))
def test_interpreted_in_float16_with_the_tiles_of_mi355x(name):
    interpreted(check, "cpu", name, torch.float16, CARDS["gfx950"])


@pytest.mark.slow
@pytest.mark.parametrize("card", [CARDS["gfx942"], PORTABLE], ids=["gfx942", "portable"])
@pytest.mark.parametrize(
    "name",
    ["rope_write-fp8", "attend-decode_fp8", "attend-prefill_window", "experts-many_shard", "delta-prefill"],
)
def test_interpreted_with_other_tiles(name, card):
    interpreted(check, "cpu", name, torch.float32, card)


@pytest.mark.parametrize(
    "dtype", [pytest.param(getattr(torch, name), marks=NEEDS_GPU, id=name) for name in op_cases.FORMATS[:3]]
)
@pytest.mark.parametrize("name", op_cases.CASES)
def test_on_a_gpu(name, dtype):
    check("cuda", name, dtype)


def agree(device, name, keywords, change=None):
    """A case with other keywords, or changed by a function."""
    ours, theirs = (op_cases.CASES[name](Maker(each), **keywords) for each in (device, "cpu"))
    if change:
        change(ours), change(theirs)
    run(ours, SPLITTING if card_of(torch.device(device)) is INTERPRETER else None)
    REFERENCE.kernels[type(theirs)](theirs)
    for field in theirs.writes:
        if getattr(theirs, field) is not None:
            actual, expected = getattr(ours, field).cpu(), getattr(theirs, field)
            torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, equal_nan=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "keywords"),
    [
        ("linear-int8", {"rows": 520}),  # widened once, for torch
        ("linear-mxfp4", {"rows": 520}),
        ("experts-own", {"rows": 2}),  # fewer pairs than experts, and two of one expert
        ("experts-shard", {"rows": 1}),
        ("experts-own", {"rows": 40}),
        ("attend-drafts", {"sequences": ((5, 2), (300, 9), PAD), "heads": 70, "kv_heads": 1}),
        # A tile looks for its sequence among 256 at a time.
        ("attend-drafts", {"sequences": ((0, 1),) * 256 + ((3, 2), (9, 3)), "heads": 2, "kv_heads": 1}),
        ("attend-prefill_window", {"sequences": ((400, 40),), "window": 300}),
        ("delta-prefill", {"sequences": ((7, 33), (3, 4), (0, 27)), "snapshots": 3}),
        ("linear-float32", {"rows": 0}),
    ],
)
def test_sizes_that_take_other_paths(on_device, name, keywords):
    on_device(agree, name, keywords)


def as_captured(call):
    """A graph's batch has bounds far above the step's, and as many sequences as rows."""
    starts = call.metadata.query_start_loc
    bounds = {"max_query_len": 20}
    if isinstance(call, calls.Attend):
        bounds |= {"max_seq_len": 100_000, "query_lens": (), "prefix_lens": ()}
    call.metadata = replace(
        call.metadata, query_start_loc=torch.cat((starts, starts[-1:].repeat(5))), **bounds
    )


@pytest.mark.parametrize("name", ["attend-drafts", "delta-drafts", "delta-replay"])
def test_loose_bounds_and_empty_sequences_change_nothing(on_device, name):
    on_device(agree, name, {}, as_captured)


def run_once_already(call):
    REFERENCE.kernels[type(call)](call)
    call.out.fill_(math.nan)


_LONGEST = {"sequences": ((75, 64, 70, 72), (3, 2, 1, None)), "ring_len": 69}


@pytest.mark.parametrize("device", ["cpu", pytest.param("gfx950", marks=EXHAUSTIVE), CUDA])
@pytest.mark.parametrize(
    ("name", "keywords"),
    [
        ("conv-replay", _LONGEST),
        ("conv-replay", {"sequences": op_cases.REPLAYING_MIXED, "conv_kernel_size": 2}),
        pytest.param("delta-replay", _LONGEST, marks=EXHAUSTIVE),
        # Several tiles share a head, and so its part of each record.
        (
            "delta-replay",
            {"sequences": op_cases.REPLAYING[:2], "keyed": True, "bound": -5.0, "v_head_dim": 130},
        ),
    ],
)
def test_a_step_that_replays_can_be_redone(device, name, keywords):
    run_on(device, agree, name, keywords, run_once_already)


def break_the_second_sequence(call):
    getattr(call, "k" if isinstance(call, calls.GatedDeltaRule) else "x")[37] = math.nan


@pytest.mark.parametrize("name", ["delta-prefill", "delta-prefill_keyed", "conv-prefill", "experts-many"])
def test_nan_in_one_sequence_stays_there(on_device, name):
    on_device(agree, name, {}, break_the_second_sequence)


def routed_ids(device, name):
    call = op_cases.build(name, device)
    call.logits[0], call.logits[1], call.logits[3, ::2] = math.nan, -math.inf, math.inf
    run(call)
    return call.ids.tolist()


@pytest.mark.parametrize("name", op_cases.names(calls.SelectExperts))
def test_broken_logits_still_choose_distinct_experts_that_exist(on_device, name):
    for ids in on_device(routed_ids, name):
        assert len(set(ids) & set(range(30))) == len(ids)


def draws(device, seed):
    op_cases.check("sample-small", run, device, seed=seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1, 9))
def test_more_draws(on_device, seed):
    on_device(draws, seed)


@pytest.mark.parametrize("name", [pytest.param(name, marks=NEEDS_GPU) for name in op_cases.CASES])
def test_a_captured_launch_replays(name):
    def replayed(call):
        run(op_cases.build(name, "cuda", torch.bfloat16, fp8=fp8))  # compiles
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            run(call)
        graph.replay()

    fp8 = cache_fp8("cuda")
    op_cases.check(name, replayed, "cuda", torch.bfloat16, fp8=fp8)
