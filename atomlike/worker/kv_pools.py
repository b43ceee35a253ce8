"""A rank's cache pools: allocated once, at addresses that never change."""

import mmap
import os
from collections.abc import Sequence

import torch
from torch import Tensor

from atomlike.ops.calls import ProcessGroup
from atomlike.ops.cpu.memory import reserve
from atomlike.protocol.cache_spec import CacheGroup, CachePart, PoolLayout
from atomlike.worker.sizing import part_offsets


class KVPools:
    def __init__(
        self,
        groups: Sequence[CacheGroup],
        parts: Sequence[CachePart],
        device: torch.device,
        context: ProcessGroup | None = None,
        *,
        shared: bool = False,
    ) -> None:
        layouts, memories = [], []
        self.caches: dict[tuple[int, str], Tensor] = {}  # [blocks, rows, heads, width] by (layer, name)
        for group in groups:
            own = tuple(part for part in parts if part.kind == group.kind)
            *offsets, size = part_offsets(own)
            memory, path = _allocate(group.blocks * size, device, shared)
            memories.append(memory.view(group.blocks, size))
            for part, offset in zip(own, offsets, strict=True):
                items = memories[-1][:, offset : offset + part.nbytes].view(getattr(torch, part.dtype))
                self.caches[part.layer, part.name] = items.unflatten(1, (part.rows, part.heads, part.width))
            thinned = context if group.kind.name == "paged" else None
            layouts.append(
                PoolLayout(
                    kind=group.kind,
                    parts=own,
                    offsets=tuple(offsets),
                    block_bytes=size,
                    blocks=group.blocks,
                    address=memory.data_ptr(),
                    device=str(device),
                    context_rank=thinned.rank if thinned else 0,
                    context_size=thinned.size if thinned else 1,
                    shared_path=path,
                )
            )
        self.layouts = tuple(layouts)
        self.memory = tuple(memories)  # uint8 [blocks, block bytes] per group


def _allocate(size: int, device: torch.device, shared: bool) -> tuple[Tensor, str | None]:
    if device.type != "cpu" or size == 0:
        return torch.zeros(size, dtype=torch.uint8, device=device), None
    if not shared:
        return reserve(size), None
    # Unlike a file in /dev/shm, this is not capped at Docker's 64 MB, and cannot outlive the process.
    descriptor = os.memfd_create("atomlike-kv")
    os.ftruncate(descriptor, size)
    memory = torch.frombuffer(mmap.mmap(descriptor, size), dtype=torch.uint8)
    return memory, f"/proc/{os.getpid()}/fd/{descriptor}"
