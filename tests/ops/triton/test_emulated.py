"""Every kernel as gfx950 and gfx942 code, on the emulator, against the reference."""

import pytest
import torch

from atomlike.ops.triton import run
from tests.support import op_cases
from tests.support.devices import GFX942, GFX950, cache_fp8, run_on
from tests.support.targets import emulated


def check(device, name, dtype):
    op_cases.check(name, run, device, dtype, fp8=cache_fp8(device))


@pytest.mark.parametrize("name", op_cases.CASES)
@pytest.mark.parametrize("device", [GFX950, GFX942])
def test_in_bfloat16(device, name):
    run_on(device, check, name, torch.bfloat16)


@pytest.mark.slow
@pytest.mark.parametrize("name", op_cases.CASES)
def test_in_float16(name):
    emulated("gfx950", check, "cpu", name, torch.float16)
