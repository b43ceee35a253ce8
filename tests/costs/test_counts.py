"""Each kernel's cost function, against the bytes and matrix instructions that the emulator counts."""

import pytest

import atomlike.mono.gpu
import atomlike.ops
from atomlike.costs.kernels import work_of
from atomlike.costs.registry import KERNEL_COSTS
from atomlike.costs.step import Step
from atomlike.mono.gpu import kernel as mono_kernel
from atomlike.ops.triton.launch import Launch
from tests.costs import counted
from tests.support.targets import emulated
from tests.support.tiers import tiered

_REPEATING = {"select-prefill", "select-runs", "attend-selected"}  # other cases have their kernels too


def _check(name):
    counted.check_launches(*counted.planned(name))


@pytest.mark.slow
@pytest.mark.parametrize("name", tiered(counted.CASES, {*counted.CASES} - _REPEATING))
def test_bytes_and_matrix_instructions_are_the_emulators(name):
    emulated("gfx950", _check, name)


def test_every_kernel_has_a_cost_function():
    kernels = counted.kernels_in(atomlike.ops) | counted.kernels_in(atomlike.mono.gpu)
    assert kernels - {mono_kernel.mono.fn} == set(KERNEL_COSTS)


def test_the_cases_reach_every_kernel():
    launches = [each for name in counted.CASES for each in counted.planned(name)[0]]
    reached = {each.kernel.fn for each in launches if isinstance(each, Launch)}
    assert {each.__name__ for each in counted.kernels_in(atomlike.ops) - reached} == set()


def test_a_kernel_without_a_cost_function_is_an_error():
    with pytest.raises(NotImplementedError, match=r"kernel\.mono has no cost function"):
        work_of(Launch(mono_kernel.mono, (1, 1, 1), {}, 1, 1), Step(1, 1, 1))
