"""Back ends, and how a call finds the one that runs it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from atomlike.ops import calls
from atomlike.ops.calls import Call, ProcessGroup
from atomlike.ops.rounding import InputFormat
from atomlike.ops.weights import Weight

Kernel = Callable[[Any], None]


@dataclass(eq=False)
class Backend:
    """Kernels for some or all ops, by call type."""

    name: str
    kernels: Mapping[type[Call], Kernel]
    # Whether the kernel takes this call's shapes and types. If not, the next back end is asked.
    accepts: Callable[[Call], bool] = lambda call: True
    # Called with the tensors whose values an update has replaced, if the back end keeps what it made of them.
    weights_changed: Callable[[Sequence[Tensor]], None] = lambda tensors: None
    # Called by all ranks of a group together, before the back end is asked to take any of its collectives.
    # If those cannot raise an error, it returns a tensor that is nonzero once one of them has timed out.
    connect: Callable[[ProcessGroup], Tensor | None] = lambda group: None


@dataclass
class Dispatcher:
    """The part of `Ops` that allocates outputs and runs calls."""

    device: torch.device
    dtype: torch.dtype  # of activations
    choices: dict[type[Call], list[Backend]]  # for each op, in order of preference
    pack: Callable[[Weight], Weight] = lambda weight: weight  # converts to the layout that the kernels read
    # For each format that a weight's inputs may be meant for, the `input_format` that the loader gives it.
    input_formats: Mapping[InputFormat, InputFormat] = field(default_factory=dict)
    # If this is set, each call runs inside the context that it returns. The profiler labels ops this way.
    observer: Callable[[Call], AbstractContextManager[object]] | None = None
    collective_timeouts: list[Tensor] = field(default_factory=list)  # see `Backend.connect`

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.device)

    def backend_for(self, call: Call) -> Backend:
        for backend in self.choices[type(call)]:
            if backend.accepts(call):
                return backend
        raise NotImplementedError(f"no back end takes this {call.name} call")

    def has_kernel(self, op: type[Call]) -> bool:
        """Whether any back end but the reference has this op."""
        return any(backend.name != "reference" for backend in self.choices.get(op, ()))

    def weights_changed(self, tensors: Sequence[Tensor]) -> None:
        for backend in {backend for choices in self.choices.values() for backend in choices}:
            backend.weights_changed(tensors)

    def connect(self, group: ProcessGroup) -> None:
        """Let the back ends set up their own collectives. Otherwise the group's library runs them."""
        for backend in self.choices[calls.AllReduce]:
            if (flag := backend.connect(group)) is not None:
                self.collective_timeouts.append(flag)

    def run(self, call: Call) -> None:
        kernel = self.backend_for(call).kernels[type(call)]
        if self.observer is None:
            kernel(call)
        else:
            with self.observer(call):
                kernel(call)


def choose(*backends: Backend) -> dict[type[Call], list[Backend]]:
    """For each op, list those of `backends` that have a kernel for it, in the order given."""
    return {op: [backend for backend in backends if op in backend.kernels] for op in calls.CALLS}
