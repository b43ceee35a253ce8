"""Faults in the next pages of a decode's CPU pool ahead of time, so that no transfer waits on page faults.

A pool takes up memory only as it is written, lowest blocks first. In a virtual machine that first write can
be several times slower than the network. The pages ahead may be in use by another cache group, so they are
faulted in without being written.
"""

import asyncio
import contextlib
import ctypes
import mmap
import sys
from collections.abc import Mapping, Sequence

from torch import Tensor

from atomlike.protocol.cache_spec import PoolLayout

PREFAULT_TOKENS = 5000
MAX_PREFAULT_BYTES = 256 << 20
_PAUSE_S = 0.05  # This lets the request that has just landed take its first step.
_MADV_POPULATE_WRITE = 23  # It leaves the contents alone. Before Linux 5.14 it fails, which is harmless.


class Prefaulter:
    def __init__(self, layouts: Sequence[PoolLayout], pools: Sequence[Tensor]) -> None:
        self._pools = pools
        self._sizes = {
            group: min(
                PREFAULT_TOKENS * layout.block_bytes // (layout.parts[0].rows * layout.kind.tokens_per_entry),
                MAX_PREFAULT_BYTES,
            )
            for group, layout in enumerate(layouts)
            if layout.kind.name == "paged"
            and layout.parts
            and pools[group].is_cpu
            and sys.platform == "linux"
        }
        self._ends = dict(self._sizes)
        for group, size in self._sizes.items():
            _populate(pools[group][:size])

    def extend(self, reached: Mapping[int, int]) -> None:
        """Prefault beyond `reached`, the offset up to which transfers have written each cache group."""
        loop = asyncio.get_running_loop()
        for group in reached.keys() & self._sizes.keys():
            begin, end = max(self._ends[group], reached[group]), reached[group] + self._sizes[group]
            if begin < min(end, len(self._pools[group])):
                self._ends[group] = end
                loop.call_later(_PAUSE_S, _populate_on_a_thread, self._pools[group][begin:end])


def _populate_on_a_thread(memory: Tensor) -> None:
    # No thread can start if the process is at a limit. An exception here would end it, over a speed-up.
    with contextlib.suppress(RuntimeError):
        asyncio.get_running_loop().run_in_executor(None, _populate, memory)


def _populate(memory: Tensor) -> None:
    skew = memory.data_ptr() % mmap.PAGESIZE
    start, size = ctypes.c_void_p(memory.data_ptr() - skew), ctypes.c_size_t(len(memory) + skew)
    ctypes.CDLL(None).madvise(start, size, _MADV_POPULATE_WRITE)
