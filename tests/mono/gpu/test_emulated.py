"""The resident kernel in bfloat16, as machine code, with the card's whole grid and weak memory."""

import pytest
import torch

from atomlike.mono.compare import distance
from atomlike.mono.gpu import GpuRuntime
from atomlike.mono.gpu.lower import takes
from atomlike.mono.program import Program
from atomlike.ops.guard import row_error
from atomlike.ops.select import make_ops
from tests.mono.gpu.steps import TinyStep, poison
from tests.support import op_cases
from tests.support.checkpoints import FAMILIES
from tests.support.devices import CUDA, GFX942_ONCE, GFX950_ONCE, cache_fp8, run_on
from tests.support.tiers import DISTINCT_FAMILIES, EXHAUSTIVE, tiered

ROUNDING = 8 * torch.finfo(torch.bfloat16).eps  # of a row's length, after up to four layers


def _step(device, family):
    step = TinyStep(family, device, torch.bfloat16)
    ops = make_ops(torch.device(device), torch.bfloat16, 1, "triton")
    program, caches = Program(runtime := GpuRuntime(ops), ops, step.forward), []

    def on_the_reference(following):
        caches.append(step.snapshot())
        step.reset()
        return step.forward(following)

    step.reset()
    poison(program.calls)
    assert distance(step.ops, program, step.bucket, on_the_reference, logits=True) < ROUNDING
    assert max(map(row_error, caches[0], step.snapshot())) < ROUNDING
    assert not runtime.failed()


# DeepSeek-V4's kernel takes a minute to compile, so CI runs only its own ops here.
_IN_CI = [family for family in DISTINCT_FAMILIES if family != "deepseek_v4"]


@pytest.mark.slow
@pytest.mark.parametrize("family", tiered(FAMILIES, _IN_CI, compiled=("llama", "qwen3_next")))
def test_every_family_as_gfx950(family):
    run_on("gfx950", _step, family)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("device", [CUDA])
def test_every_family(device, family):
    run_on(device, _step, family)


@pytest.mark.parametrize("family", tiered(["llama", "qwen3_5_moe"], ["llama"]))
@pytest.mark.parametrize("device", [GFX942_ONCE])
def test_on_mi300x(device, family):
    run_on(device, _step, family)


def _op(device, name):
    runtime = GpuRuntime(make_ops(torch.device(device), torch.bfloat16, 1, "triton"))

    def resident(call):
        runtime.build([call])(call.num_rows)

    op_cases.check(name, resident, device, torch.bfloat16, fp8=cache_fp8(device))
    assert not runtime.failed()


@pytest.mark.parametrize(
    "name", ["conv-replay", "delta-replay", pytest.param("delta-replay_mixed_keyed", marks=EXHAUSTIVE)]
)
@pytest.mark.parametrize("device", [GFX950_ONCE, CUDA])
def test_replay(device, name):
    run_on(device, _op, name)


@pytest.mark.parametrize("device", [GFX950_ONCE, CUDA])
def test_hyper_connections(device):
    run_on(device, _op, "mix_streams-between")


# The families' tiny checkpoints have none of these formats.
QUANTIZED = [
    name
    for name in op_cases.CASES
    if any(format in name for format in ("int8", "fp8", "int4", "fp4")) and takes(op_cases.build(name))
]
REPRESENTATIVE = [name for name in QUANTIZED if name in op_cases.REPRESENTATIVE]


@pytest.mark.parametrize("name", QUANTIZED)
@pytest.mark.parametrize("device", [CUDA])
def test_quantized_weights_and_caches(device, name):
    run_on(device, _op, name)


@pytest.mark.slow
@pytest.mark.parametrize("name", tiered(QUANTIZED, REPRESENTATIVE, compiled=REPRESENTATIVE))
def test_quantized_weights_and_caches_as_gfx950(name):
    run_on("gfx950", _op, name)


@pytest.mark.slow
@pytest.mark.parametrize("name", tiered(QUANTIZED, REPRESENTATIVE))
def test_quantized_weights_and_caches_as_gfx942(name):
    run_on("gfx942", _op, name)
