"""The host tier: blocks in this process's own memory."""

from collections import OrderedDict
from collections.abc import Sequence

from atomlike import machine
from atomlike.errors import ConfigError
from atomlike.kv_transfer.offload.tiers import BlockKey, Buffer


def check_memory(setting: str, gib: float) -> None:
    """A tier that outgrows the memory gets the server killed, perhaps hours after it has started."""
    if gib > (limit := machine.memory_limit() / 2**30):
        raise ConfigError(f"{setting} asks for {gib:g} GiB on this host, which has {limit:.1f} GiB of memory")


class HostTier:
    damaged_blocks = 0

    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes, self.used_bytes = limit_bytes, 0
        self._blocks: OrderedDict[BlockKey, Buffer] = OrderedDict()  # the least recently used first

    def contains(self, keys: Sequence[BlockKey]) -> list[bool]:
        for key in reversed(keys):
            if key in self._blocks:
                self._blocks.move_to_end(key)
        return [key in self._blocks for key in keys]

    def get(self, keys: Sequence[BlockKey], nbytes: int) -> list[Buffer | None]:
        return [self._blocks.get(key) for key in keys]

    def put(self, keys: Sequence[BlockKey], blocks: Sequence[Buffer]) -> tuple[list[bool], list[BlockKey]]:
        for key, block in zip(reversed(keys), reversed(blocks), strict=True):
            self.remove([key])
            if len(block) <= self.limit_bytes:
                self._blocks[key] = block
                self.used_bytes += len(block)
        evicted = []
        while self.used_bytes > self.limit_bytes:
            key, block = self._blocks.popitem(last=False)
            self.used_bytes -= len(block)
            evicted.append(key)
        return [key in self._blocks for key in keys], evicted

    def remove(self, keys: Sequence[BlockKey]) -> None:
        for key in keys:
            if (block := self._blocks.pop(key, None)) is not None:
                self.used_bytes -= len(block)

    def close(self) -> None:
        self._blocks.clear()
        self.used_bytes = 0
