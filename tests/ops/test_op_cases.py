"""The shared op cases cover every op, and their check can fail."""

import pytest

from atomlike.ops import calls
from atomlike.ops.record import operands
from atomlike.ops.reference import REFERENCE
from tests.support import op_cases


def test_every_op_but_the_collectives_has_a_case():
    assert [op for op in calls.CALLS if not op_cases.names(op)] == list(calls.COLLECTIVES)


@pytest.mark.parametrize("name", op_cases.CASES)
def test_the_reference_reads_nothing_stale(name):
    def run(call):
        REFERENCE.kernels[type(call)](call)
        assert not getattr(call, call.writes[0]).isnan().any()

    op_cases.check(name, run)


@pytest.mark.parametrize("name", ["linear-int8", "attend-decode", "route-softmax", "delta-decode"])
def test_a_slightly_wrong_kernel_fails(name):
    def run(call):
        REFERENCE.kernels[type(call)](call)
        [tensor for tensor, written in operands(call) if written][-1].mul_(1.001)

    with pytest.raises(AssertionError, match="not close"):
        op_cases.check(name, run)
