"""Measures how far mono's results for a step are from the standard path's.

The two paths round differently, and two things would make that look like a fault. Small differences grow
from layer to layer. And where a router's scores for two experts are nearly tied, the paths may choose
differently, which changes a row altogether.

So the standard path is made to follow mono. Wherever a sublayer's output joins the residual stream, and at
each router's logits, its own tensor is compared with mono's, and it then continues from mono's tensor. Every
sublayer is thus judged alone, on the same input and with the same experts, however deep the model is.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from torch import Tensor

from atomlike.mono.program import Program
from atomlike.ops.calls import Add, AddRMSNorm, Call, MixStreams, SelectExperts
from atomlike.ops.guard import row_error
from atomlike.ops.ops import Ops

# For each of these ops, the input that is compared with mono's and then replaced by it.
_FOLLOWED: dict[type[Call], str] = {Add: "x", AddRMSNorm: "x", MixStreams: "x", SelectExperts: "logits"}


def _followed_input(call: Call) -> Tensor | None:
    return getattr(call, _FOLLOWED[type(call)]) if type(call) in _FOLLOWED else None


def _followed(calls: Sequence[Call]) -> Iterator[Tensor]:
    return (tensor for call in calls if (tensor := _followed_input(call)) is not None)


class _Following(Ops):
    def __init__(self, ops: Ops, mono_tensors: Iterator[Tensor]) -> None:
        super().__init__(ops.device, ops.dtype, ops.choices, ops.pack)
        self._mono_tensors = mono_tensors
        self.errors: list[float] = []

    def run(self, call: Call) -> None:
        if (own := _followed_input(call)) is not None:
            mono_tensor = next(self._mono_tensors)[: len(own)]
            self.errors.append(row_error(mono_tensor, own))
            call = replace(call, **{_FOLLOWED[type(call)]: mono_tensor})
        super().run(call)


def followed_copy(program: Program) -> Program:
    """`program` reuses the memory of the followed tensors, so they come from this copy, which keeps them."""
    return program.keeping(_followed)


def distance(
    ops: Ops,
    program: Program,
    num_tokens: int,
    standard: Callable[[Ops], Sequence[Tensor]],
    *,
    logits: bool,
    copy: Program | None = None,
) -> float:
    """The worst row's L2 error, relative to its norm. Unrelated results give about 1.4.

    `standard` computes the step that `program` has recorded. `logits` says that its results are logits,
    which are centred before the comparison because adding a constant to a row changes nothing. `copy` is
    the program's `followed_copy`, if the caller has built it already.
    """
    # Mono runs first, so that the keys and states that it reads can only be its own.
    mono_results = program.run(num_tokens)
    # The followed tensors come from a copy of `program`, which runs the same kernels on the same inputs.
    # A fault of `program` alone still shows, in `mono_results`.
    copy = copy or followed_copy(program)
    copy.run(num_tokens)
    following = _Following(ops, _followed(copy.calls))
    standard_results = standard(following)
    if logits:
        mono_results, standard_results = (
            [x - x.mean(1, keepdim=True) for x in results] for results in (mono_results, standard_results)
        )
    return max([*following.errors, *map(row_error, mono_results, standard_results)])
