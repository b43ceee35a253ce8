"""Allocates on huge pages, because streaming from memory is up to 30% slower on small ones."""

import contextlib
import math
import mmap
from dataclasses import replace

import torch
from torch import Tensor

from atomlike.ops.weights import PANEL, Weight, to_panels

_HUGE_PAGE = 2 << 20
_SLAB = 256 << 20
_CACHE_LINE = 64


def reserve(size: int) -> Tensor:
    """Zeroed bytes that take up memory only once they are written."""
    no_reserve = 0x4000  # MAP_NORESERVE, which the mmap module lacks before Python 3.13
    pages = mmap.mmap(-1, size + _HUGE_PAGE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | no_reserve)
    with contextlib.suppress(OSError):  # the kernel may be built without huge pages
        pages.madvise(mmap.MADV_HUGEPAGE)
    memory = torch.frombuffer(pages, dtype=torch.uint8)
    return memory[-memory.data_ptr() % _HUGE_PAGE :][:size]


class Packer:
    """Packs weights into panels, one after another, so that small ones share their huge pages."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def __call__(self, weight: Weight) -> Weight:
        scale = None if weight.scale is None else self._panels(weight.scale)
        return replace(weight, data=self._panels(weight.data), scale=scale, packed=True)

    def _panels(self, rows: Tensor) -> Tensor:
        shape = (*rows.shape[:-2], -(-rows.shape[-2] // PANEL), rows.shape[-1], PANEL)
        size = math.prod(shape) * rows.element_size()
        if size > len(self._free):
            self._free = reserve(max(size, _SLAB))
        panels = self._free[:size].view(rows.dtype).view(shape)
        self._free = self._free[size + -size % _CACHE_LINE :]
        to_panels(rows, panels)
        return panels
