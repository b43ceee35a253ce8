"""A rank's KV pools and staging buffers, as its transport sees them."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from atomlike.kv_transfer.copy_list import BATCH_BYTES
from atomlike.kv_transfer.transports import Region, Transport
from atomlike.protocol.cache_spec import PoolLayout

SEAL_BYTES = 16


@dataclass(frozen=True)
class Buffer:
    """Room for one batch, and then for a seal."""

    memory: Tensor
    region: Region

    @property
    def seal(self) -> memoryview:
        return self.memory[BATCH_BYTES:].numpy().data


class Pools:
    def __init__(self, transport: Transport, layouts: Sequence[PoolLayout], memory: Sequence[Tensor]) -> None:
        self.transport, self.layouts = transport, layouts
        self.memory = [pool.view(-1) for pool in memory]
        self.regions = [
            transport.register(pool, layout) if len(pool) else None
            for pool, layout in zip(self.memory, layouts, strict=True)
        ]
        self.spare: list[Buffer] = []  # a buffer stays registered, so it is reused and never freed

    def take_buffer(self) -> Buffer:
        return self.spare.pop() if self.spare else Buffer(*self.transport.buffer(BATCH_BYTES + SEAL_BYTES))
