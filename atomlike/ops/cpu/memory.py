"""Allocates on huge pages, because streaming from memory is up to 30% slower on small ones."""

import contextlib
import math
import mmap

import torch
from torch import Tensor

HUGE_PAGE = 2 << 20
_SLAB = 256 << 20
_CACHE_LINE = 64


def reserve(size: int, huge_pages: bool = True) -> Tensor:
    """Zeroed bytes that take up memory only once they are written."""
    no_reserve = 0x4000  # MAP_NORESERVE, which the mmap module lacks before Python 3.13
    pages = mmap.mmap(-1, size + HUGE_PAGE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | no_reserve)
    with contextlib.suppress(OSError):  # the kernel may be built without huge pages
        pages.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
    memory = torch.frombuffer(pages, dtype=torch.uint8)
    return memory[-memory.data_ptr() % HUGE_PAGE :][:size]


class Slabs:
    """Places tensors one after another, so that small ones share their huge pages."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._free):
            self._free = reserve(max(size + -size % HUGE_PAGE, _SLAB))
        tensor = self._free[:size].view(dtype).view(shape)
        self._free = self._free[size + -size % _CACHE_LINE :]
        return tensor
