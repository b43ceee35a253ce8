"""How far mono's results for a step lie from the standard path's.

The two paths round differently. Where a router's scores for two experts are nearly tied, that can make them
choose differently, and a row's results then differ as much as a fault would make them. So the standard path
is made to follow mono's choices: at each router its own logits are compared with mono's, and it then routes
by mono's. A near-tie changes nothing, while a fault before, in or after the router still shows.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import Tensor

from atomlike.mono.program import Program
from atomlike.ops.calls import Call, Route
from atomlike.ops.guard import row_error
from atomlike.ops.ops import Ops


class _FollowingRouters(Ops):
    def __init__(self, ops: Ops, program: Program) -> None:
        super().__init__(ops.device, ops.dtype, ops.choices, ops.pack)
        self._router_logits = (call.logits for call in program.calls if isinstance(call, Route))
        self.errors: list[float] = []

    def run(self, call: Call) -> None:
        if isinstance(call, Route):
            logits = next(self._router_logits)[: len(call.logits)]
            self.errors.append(row_error(logits, call.logits))
            call = replace(call, logits=logits)
        super().run(call)


def distance(
    ops: Ops, program: Program, rows: int, standard: Callable[[Ops], Sequence[Tensor]], *, logits: bool
) -> float:
    """The worst row's error, as a share of its length. Unrelated results lie about 1.4 apart.

    `standard` computes the step that `program` has recorded. `logits` says that its results are logits,
    which mean the same whatever is added to a row.
    """
    ours = program.run(rows)  # first, so that the keys and states that it reads can only be its own
    following = _FollowingRouters(ops, program)
    theirs = standard(following)
    if logits:
        ours, theirs = ([x - x.mean(1, keepdim=True) for x in results] for results in (ours, theirs))
    return max([*following.errors, *map(row_error, ours, theirs)])
