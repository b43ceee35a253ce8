"""Every kernel as gfx950 and gfx942 code, on the emulator, against the reference."""

import pytest
import torch

from atomlike import envs
from atomlike.ops.triton import run
from atomlike.ops.triton.emulation import emulated_gpu
from tests.support import op_cases
from tests.support.devices import GFX942, GFX950, cache_fp8, run_on
from tests.support.targets import emulated


def check(device, name, dtype):
    gpu = emulated_gpu(envs.emulated_arch())
    before = gpu.counts.instructions
    op_cases.check(name, run, device, dtype, fp8=cache_fp8(device))
    assert (gpu.counts.instructions == before) == (name == "linear-many_own")  # that one is torch's GEMM


@pytest.mark.parametrize("name", op_cases.CASES)
@pytest.mark.parametrize("device", [GFX950, GFX942])
def test_in_bfloat16(device, name):
    run_on(device, check, name, torch.bfloat16)


@pytest.mark.slow
@pytest.mark.parametrize("name", op_cases.CASES)
def test_in_float16(name):
    emulated("gfx950", check, "cpu", name, torch.float16)
