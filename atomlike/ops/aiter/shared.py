"""What the adapters have in common."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import wraps
from importlib import import_module
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

T = TypeVar("T")
HALVES = (torch.bfloat16, torch.float16)
# For each function that `once_per_tensor` wraps: by tensor, the other arguments and the result.
_derived: dict[Callable[..., Any], WeakIdKeyDictionary] = {}
# While this is set, it answers `find`. The cost model runs the adapters this way, where there is no AITER.
STAND_IN = ContextVar[Callable[[str], Any] | None]("stand_in", default=None)


def find(path: str) -> Any:
    """Look up a name under `aiter`. Doing so on use means that a name which has moved fails only one op."""
    if stand_in := STAND_IN.get():
        return stand_in(path)
    module, _, name = f"aiter.{path}".rpartition(".")
    return getattr(import_module(module), name)


def once_per_tensor(derive: Callable[..., T]) -> Callable[..., T]:
    """Keep what is derived from a weight for as long as the weight lives. The first call may wait for the
    device, so it must come in the warm-up, before any graph is captured."""
    kept = _derived[derive] = WeakIdKeyDictionary()

    @wraps(derive)
    def lookup(tensor: Tensor, *args: Any) -> T:
        if tensor not in kept:
            kept[tensor] = args, derive(tensor, *args)
        return kept[tensor][1]

    return lookup


narrowed = once_per_tensor(Tensor.to)  # AITER's norm weights have the activations' type


def derive_again(changed: Sequence[Tensor]) -> None:
    """Update what was derived from these weights. Graphs hold its address, so this works in place."""
    storages = {tensor.untyped_storage().data_ptr() for tensor in changed}
    for derive, kept in _derived.items():
        for tensor, (args, old) in list(kept.items()):
            if old is None or tensor.untyped_storage().data_ptr() not in storages:
                continue
            if (new := derive(tensor, *args)) is None:
                raise ValueError("the new scales are finer than those that AITER's kernels were chosen for")
            old.copy_(new)


def aligned(*tensors: Tensor) -> bool:
    """Whether every vector is whole 16-byte words, as the HIP kernels load them."""
    sizes = (
        size * x.itemsize for x in tensors for size in (x.shape[-1], x.storage_offset(), *x.stride()[:-1])
    )
    return all(size % 16 == 0 for size in sizes)
