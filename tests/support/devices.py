"""One test for Triton's interpreter, for the emulator and, under `pytest -m gpu`, for a real card."""

import pytest
import torch

from atomlike.ops.device import architecture
from tests.support.interpreter import interpreted
from tests.support.targets import EMULATED, emulated

NEEDS_GPU = (pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))
CUDA = pytest.param("cuda", marks=NEEDS_GPU)
GFX950, GFX942 = (pytest.param(arch, marks=[pytest.mark.slow, pytest.mark.compiled]) for arch in EMULATED)
# For what CI has time to emulate with only the newest Triton.
GFX950_ONCE, GFX942_ONCE = (pytest.param(arch, marks=pytest.mark.slow) for arch in EMULATED)
each_device = pytest.mark.parametrize("device", ["cpu", GFX950_ONCE, CUDA])


def run_on(device, function, *args):
    """`function(torch's name for the device, *args)`, which must be at module level."""
    if device in EMULATED:
        return emulated(device, function, "cpu", *args)
    return interpreted(function, device, *args) if device == "cpu" else function(device, *args)


def cache_fp8(device):
    fnuz = architecture(torch.device(device)).startswith("gfx94")
    return torch.float8_e4m3fnuz if fnuz else torch.float8_e4m3fn
