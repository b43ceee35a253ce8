"""Every kernel as gfx950 and gfx942 code, on the emulator, against the reference."""

import pytest
import torch

from atomlike import envs
from atomlike.ops.triton import launches_for, run
from atomlike.ops.triton.cards import CARDS
from atomlike.ops.triton.emulation import emulated_gpu
from atomlike.ops.triton.launch import Launch
from tests.support import op_cases
from tests.support.devices import GFX950_ONCE, cache_fp8, run_on
from tests.support.targets import emulated
from tests.support.tiers import tiered, tiered_cases


def check(device, name, dtype):
    gpu = emulated_gpu(envs.emulated_arch())
    before = gpu.counts.instructions
    op_cases.check(name, run, device, dtype, fp8=cache_fp8(device))
    assert (gpu.counts.instructions == before) == (name == "linear-many_own")  # that one is torch's GEMM


@pytest.mark.parametrize("name", tiered_cases(op_cases.CASES, compiled=op_cases.REPRESENTATIVE))
@pytest.mark.parametrize("device", [GFX950_ONCE])
def test_in_bfloat16(device, name):
    run_on(device, check, name, torch.bfloat16)


# gfx942 has FP8 types of its own, whose conversions differ between Triton's releases.
_FP8 = ("linear-fp8", "linear-nvfp4", "rope_write-fp8", "attend-decode_fp8")


@pytest.mark.slow
@pytest.mark.parametrize("name", tiered(op_cases.CASES, op_cases.REPRESENTATIVE, compiled=_FP8))
def test_in_bfloat16_as_gfx942(name):
    emulated("gfx942", check, "cpu", name, torch.bfloat16)


@pytest.mark.slow
@pytest.mark.parametrize("name", tiered(op_cases.CASES, op_cases.REPRESENTATIVE))
def test_in_float16(name):
    emulated("gfx950", check, "cpu", name, torch.float16)


def test_the_representative_cases_reach_every_kernel():
    def kernels(names):
        launches = (
            each
            for name in names
            for each in launches_for(op_cases.build(name, dtype=torch.bfloat16), CARDS["gfx950"])
        )
        return {each.kernel.__name__ for each in launches if isinstance(each, Launch)}

    assert kernels(op_cases.REPRESENTATIVE) == kernels(op_cases.CASES)
