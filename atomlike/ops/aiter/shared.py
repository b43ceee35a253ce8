"""What the adapters have in common."""

from collections.abc import Callable
from functools import wraps
from importlib import import_module
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

T = TypeVar("T")
HALVES = (torch.bfloat16, torch.float16)


def find(path: str) -> Any:
    """Look up a name under `aiter`. Doing so on use means that a name which has moved fails only one op."""
    module, _, name = f"aiter.{path}".rpartition(".")
    return getattr(import_module(module), name)


def once_per_tensor(derive: Callable[..., T]) -> Callable[..., T]:
    """Keep what is derived from a weight for as long as the weight lives. The first call may wait for the
    device, so it must come in the warm-up, before any graph is captured."""
    kept = WeakIdKeyDictionary()

    @wraps(derive)
    def lookup(tensor: Tensor, *args: Any) -> T:
        if tensor not in kept:
            kept[tensor] = derive(tensor, *args)
        return kept[tensor]

    return lookup


def aligned(*tensors: Tensor) -> bool:
    """Whether every vector is whole 16-byte words, as the HIP kernels load them."""
    sizes = (
        size * x.itemsize for x in tensors for size in (x.shape[-1], x.storage_offset(), *x.stride()[:-1])
    )
    return all(size % 16 == 0 for size in sizes)
