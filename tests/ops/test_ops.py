from contextlib import contextmanager
from dataclasses import replace

import torch

from atomlike.ops.select import make_ops


def test_an_observer_wraps_each_call_until_it_is_removed():
    ops, x = make_ops(torch.device("cpu"), torch.float32, 1, "reference"), torch.ones(2, 8)
    seen = []

    @contextmanager
    def observer(call):
        call.out.zero_()
        yield
        seen.append((call.name, call.out.sum().item()))

    ops.observer = observer
    ops.add(x, x)
    ops.observer = None
    ops.add(x, x)
    assert seen == [("add", 32)]


def test_add_gives_the_type_that_is_asked_for():
    ops = replace(make_ops(torch.device("cpu"), torch.float32, 1, "reference"), dtype=torch.bfloat16)
    x, small = torch.ones(2, 8), torch.full((2, 8), 2.0**-12)
    assert ops.add(x, small).dtype == torch.bfloat16
    assert ops.add(x, small, dtype=torch.float32).equal(x + small)
