"""How far mono's results for a step lie from the standard path's.

The two paths round differently, and two things would make that look like a fault. Small differences grow
from layer to layer. And where a router's scores for two experts are nearly tied, the paths may choose
differently, which changes a row altogether.

So the standard path is made to follow mono. Wherever a sublayer's output joins the residual stream, and at
each router's logits, its own tensor is compared with mono's, and it goes on with mono's. Every sublayer is
thus judged alone, on the same input and with the same experts, however deep the model is.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from torch import Tensor

from atomlike.mono.program import Program
from atomlike.ops.calls import Add, AddRMSNorm, Call, SelectExperts
from atomlike.ops.guard import row_error
from atomlike.ops.ops import Ops

_FOLLOWED: dict[type[Call], str] = {
    Add: "x",
    AddRMSNorm: "x",
    SelectExperts: "logits",
}  # an input of each of these ops


def _followed(calls: Sequence[Call]) -> Iterator[Tensor]:
    return (getattr(call, _FOLLOWED[type(call)]) for call in calls if type(call) in _FOLLOWED)


class _Following(Ops):
    def __init__(self, ops: Ops, monos_tensors: Iterator[Tensor]) -> None:
        super().__init__(ops.device, ops.dtype, ops.choices, ops.pack)
        self._monos_tensors = monos_tensors
        self.errors: list[float] = []

    def run(self, call: Call) -> None:
        if name := _FOLLOWED.get(type(call)):
            own = getattr(call, name)
            monos = next(self._monos_tensors)[: len(own)]
            self.errors.append(row_error(monos, own))
            call = replace(call, **{name: monos})
        super().run(call)


def distance(
    ops: Ops, program: Program, rows: int, standard: Callable[[Ops], Sequence[Tensor]], *, logits: bool
) -> float:
    """The worst row's error, as a share of its length. Unrelated results lie about 1.4 apart.

    `standard` computes the step that `program` has recorded. `logits` says that its results are logits,
    which mean the same whatever is added to a row.
    """
    ours = program.run(rows)  # first, so that the keys and states that it reads can only be its own
    # `program` has reused the memory of the followed tensors, so they come from a copy that keeps them.
    # The copy runs the same kernels on the same inputs, so any fault of `program` alone shows in `ours`.
    copy = program.keeping(_followed)
    copy.run(rows)
    following = _Following(ops, _followed(copy.calls))
    theirs = standard(following)
    if logits:
        ours, theirs = ([x - x.mean(1, keepdim=True) for x in results] for results in (ours, theirs))
    return max([*following.errors, *map(row_error, ours, theirs)])
