"""A rank's KV pools, one for each cache group. They are allocated once, at addresses that never change.

The pools of groups that share an arena are views of the same bytes. So a block that has not been written yet
may hold another group's data, which can read as NaN, and no kernel may let such rows reach a result.
"""

import mmap
import os
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from atomlike.ops.calls import ProcessGroup
from atomlike.ops.cpu.memory import reserve
from atomlike.protocol.cache_spec import CacheGroup, CachePart, PoolLayout
from atomlike.worker.sizing import block_bytes, block_strides, part_offsets


class KVPools:
    def __init__(
        self,
        groups: Sequence[CacheGroup],
        parts: Sequence[CachePart],
        device: torch.device,
        dcp_group: ProcessGroup | None = None,
        *,
        shared: bool = False,
    ) -> None:
        """With `shared`, other processes on this host can map a CPU's pools, as some transports need."""
        layouts, memories = [], []
        # By (layer, name): views into the pools, each [blocks, part.rows, part.heads, part.width].
        self.caches: dict[tuple[int, str], Tensor] = {}
        strides = block_strides(groups, block_bytes(parts))
        sizes = [group.addressable_blocks * stride for group, stride in zip(groups, strides, strict=True)]
        arena_bytes = max(
            size if group.shared_pages else 0 for group, size in zip(groups, sizes, strict=True)
        )
        arena = _allocate(arena_bytes, device, shared)
        for group, stride, size in zip(groups, strides, sizes, strict=True):
            own = tuple(part for part in parts if part.kind == group.kind)
            offsets = part_offsets(own)[:-1]
            memory, path = arena if group.shared_pages and own else _allocate(size, device, shared)
            memories.append(memory.view(group.addressable_blocks, stride))
            for part, offset in zip(own, offsets, strict=True):
                items = memories[-1][:, offset : offset + part.nbytes].view(getattr(torch, part.dtype))
                self.caches[part.layer, part.name] = items.unflatten(1, (part.rows, part.heads, part.width))
            split_over = dcp_group if group.kind.name == "paged" else None
            layouts.append(
                PoolLayout(
                    kind=group.kind,
                    parts=own,
                    offsets=tuple(offsets),
                    block_bytes=stride,
                    blocks=group.addressable_blocks,
                    address=memory.data_ptr(),
                    device=str(device),
                    context_rank=split_over.rank if split_over else 0,
                    context_size=split_over.size if split_over else 1,
                    shared_path=path,
                )
            )
        self.records: list[Tensor] = []
        self.layouts = tuple(layouts)
        self.memory = tuple(memories)  # for each group, uint8 [blocks, bytes from one block to the next]

    def add_records(
        self, widths: Mapping[tuple[int, str], int], rings: int, length: int, like: Tensor
    ) -> None:
        """Adds ReplaySSM's records to `caches`. Each is [rings, length, width], of the type of `like`."""
        for key, width in widths.items():
            memory, _ = _allocate(rings * length * width * like.itemsize, like.device, shared=False)
            self.records.append(memory)
            self.caches[key] = memory.view(like.dtype).view(rings, length, width)


def _allocate(size: int, device: torch.device, shared: bool) -> tuple[Tensor, str | None]:
    """Zeroed bytes and, if they are shared, the path from which another process can map them."""
    if device.type != "cpu" or size == 0:
        return torch.zeros(size, dtype=torch.uint8, device=device), None
    if not shared:
        return reserve(size), None
    # Unlike a file in /dev/shm, this is not capped at Docker's 64 MB, and cannot outlive the process.
    descriptor = os.memfd_create("atomlike-kv")
    os.ftruncate(descriptor, size)
    memory = torch.frombuffer(mmap.mmap(descriptor, size), dtype=torch.uint8)
    return memory, f"/proc/{os.getpid()}/fd/{descriptor}"
