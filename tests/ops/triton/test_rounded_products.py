"""Products whose inputs are rounded, on gfx950's FP8 and FP4 matrix instructions, against the reference."""

import math
from contextlib import nullcontext
from unittest import mock

import pytest
import torch

from atomlike.ops import calls
from atomlike.ops.backend import Backend, choose
from atomlike.ops.formats import MXFP4, decode_scales
from atomlike.ops.guard import guard, row_error
from atomlike.ops.ops import Ops
from atomlike.ops.reference import REFERENCE
from atomlike.ops.rounding import Rounding
from atomlike.ops.triton import TRITON, launches_for, product_tiles, run
from atomlike.ops.triton.cards import CARDS, Tile
from atomlike.ops.triton.compiler import Source
from atomlike.ops.triton.execute import execute
from atomlike.ops.triton.launch import Launch
from atomlike.ops.triton.rounding import rounded
from tests.support import rounded_cases
from tests.support.devices import GFX950, run_on
from tests.support.op_cases import Maker
from tests.support.targets import emulated, in_process_for
from tests.support.tiers import EXHAUSTIVE, tiered

CARD = CARDS["gfx950"]
_ON_GFX950 = pytest.mark.parametrize("device", [GFX950, rounded_cases.GFX950_CARD])


def rounds_exactly(device, how):
    x = Maker().normal(9, 320) * 4.0 ** torch.arange(-4, 5)[:, None]
    x[0, :160], x[1, 40], x[2, 7] = 0, 1e30, math.nan
    x[3, :32] = torch.arange(-8, 24) / 4  # ties between E2M1's values
    # A tie between E4M3's values, and the least of them, which a needlessly large exponent would lose.
    x[4, :3] = torch.tensor([448, 17, 2**-9])
    x = x.bfloat16()
    launch, codes, scales = rounded(x.to(device), how, CARD)
    execute([launch], codes.device)
    values = MXFP4.decode(codes.cpu()) if how.bits == 4 else codes.cpu().float()
    scales = torch.where(scales == 255, math.nan, decode_scales(scales)) if how.group == 32 else scales
    values *= scales.cpu().repeat_interleave(how.group, 1)[:, :320]
    torch.testing.assert_close(values, how(x), rtol=0, atol=0, equal_nan=True)


@_ON_GFX950
@pytest.mark.parametrize(("format", "group"), [("fp8", 128), ("fp8", 320), ("mxfp8", 32), ("mxfp4", 32)])
def test_inputs_are_rounded_as_the_reference_rounds_them(device, format, group):
    run_on(device, rounds_exactly, Rounding(format, group))


def test_the_reference_takes_the_least_scale_that_clips_nothing():
    x = torch.zeros(2, 32)
    x[:, :4] = torch.tensor([[6.0, 0.3, -2.5, 3.5], [6.5, 0.3, -2.5, 3.5]])
    assert Rounding("mxfp4", 32)(x)[:, :4].tolist() == [[6, 0.5, -2, 4], [6, 0, -2, 4]]
    assert Rounding("fp8", 2)(torch.tensor([[896.0, 35, 7, 3]])).tolist() == [[896, 36, 7, 3]]


def agrees(device, name, tile=None):
    ours, theirs, exact = (rounded_cases.build(name, each) for each in (device, "cpu", "cpu"))
    with mock.patch.object(product_tiles, "candidates", lambda *_: (tile,)) if tile else nullcontext():
        run(ours, CARD)
    REFERENCE.kernels[type(theirs)](theirs)
    REFERENCE.kernels[type(exact)](rounded_cases.unrounded(exact))
    # An expert's intermediate value can fall on the other side of a tie, which changes its row a little.
    errors = (ours.out.cpu().float() - theirs.out.float()).norm(dim=1) / theirs.out.float().norm(dim=1).mean()
    assert errors.mean() < 0.004 and errors.max() < 0.02
    assert (row_error(exact.out, theirs.out) > 0.02) == rounded_cases.rounds(theirs)
    assert (ours.out._base[[0, -1]] == 77).all()


_IN_CI = ("linear-fp8", "linear-mxfp8", "experts-fp8_rows", "experts-mxfp4", "shuffled-mxfp8")


@_ON_GFX950
@pytest.mark.slow
@pytest.mark.parametrize("name", tiered(rounded_cases.CASES, _IN_CI, compiled=_IN_CI[:2]))
def test_against_the_reference(device, name):
    run_on(device, agrees, name)


@_ON_GFX950
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.slow if name == "experts-fp8" else EXHAUSTIVE)
        for name in rounded_cases.LARGE
    ],
)
def test_with_the_tile_of_a_large_step(device, name):
    """The first GEMM of the experts then rounds its own result."""
    run_on(device, agrees, name, Tile(64, 256, 128, warps=8))


def instructions(name):
    launches = launches_for(rounded_cases.build(name), CARD)
    return {
        op for each in launches if isinstance(each, Launch) for op in Source(each, "gfx950").compile().matrix
    }


@pytest.mark.slow
@pytest.mark.parametrize("name", _IN_CI)
def test_they_use_the_native_instructions(name):
    used = in_process_for("gfx950", instructions, name)
    assert used and all(op.endswith("f8f6f4") for op in used)


def keeps_nan_in_its_row(device, name):
    call = rounded_cases.build(name, device)
    call.x[3, 5] = math.nan
    run(call, CARD)
    assert call.out.isnan().any(1).nonzero().tolist() == [[3]]


@_ON_GFX950
@pytest.mark.slow
@pytest.mark.parametrize("name", ["linear-fp8", "experts-mxfp4"])
def test_nan_stays_in_its_row(device, name):
    run_on(device, keeps_nan_in_its_row, name)


def guard_with_a_broken_library(name):
    broken = Backend("aiter", {calls.FusedMoE: lambda call: call.out.zero_()})
    ops = Ops(torch.device("cpu"), torch.bfloat16, choose(broken, TRITON, REFERENCE))
    [result] = guard(ops, [rounded_cases.build(name)], max_num_tokens=70)
    return list(result.dropped), list(result.errors)


@pytest.mark.slow
def test_triton_takes_over_experts_in_aiters_layout_after_a_failed_guard():
    assert emulated("gfx950", guard_with_a_broken_library, "shuffled-mxfp8") == (["aiter"], ["triton"])
