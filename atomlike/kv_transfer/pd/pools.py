"""A rank's KV pools and staging buffers, as its transport sees them."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from atomlike.kv_transfer.copy_list import BATCH_BYTES
from atomlike.kv_transfer.transports import MemoryRegion, Transport
from atomlike.protocol.cache_spec import PoolLayout

SEAL_BYTES = 16


@dataclass(frozen=True)
class StagingBuffer:
    """Host memory for one batch of packed pieces, followed by a seal (see messages.py)."""

    memory: Tensor
    region: MemoryRegion

    @property
    def seal(self) -> memoryview:
        return self.memory[BATCH_BYTES:].numpy().data


class RegisteredPools:
    def __init__(self, transport: Transport, layouts: Sequence[PoolLayout], memory: Sequence[Tensor]) -> None:
        self.transport, self.layouts = transport, layouts
        self.memory = [pool.view(-1) for pool in memory]
        # Pools that share an arena are the same bytes, and a transport may refuse to register those twice.
        by_address: dict[int, MemoryRegion | None] = {}
        for pool, layout in zip(self.memory, layouts, strict=True):
            if len(pool) and pool.data_ptr() not in by_address:
                by_address[pool.data_ptr()] = transport.register(pool, layout)
        self.regions = [by_address[pool.data_ptr()] if len(pool) else None for pool in self.memory]
        # A buffer stays registered with the transport, so it is reused and never freed.
        self.free_buffers: list[StagingBuffer] = []

    def take_buffer(self) -> StagingBuffer:
        return (
            self.free_buffers.pop()
            if self.free_buffers
            else StagingBuffer(*self.transport.buffer(BATCH_BYTES + SEAL_BYTES))
        )
