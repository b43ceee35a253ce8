"""One cache group's blocks: who leases them, and which prefix each still holds."""

from collections import OrderedDict
from collections.abc import Iterable

from atomlike.protocol.cache_spec import CacheGroup


class BlockPool:
    """A block is blank, leased, or idle: leased by nobody but still findable by its key."""

    def __init__(self, index: int, group: CacheGroup) -> None:
        self.index = index
        self.kind = group.kind
        self.size = group.blocks
        self.block_tokens = group.block_tokens
        self.available = group.blocks  # blank or idle
        self.leases: list[int] = []  # by block; grows, so that untouched memory stays untouched
        self._blank: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._by_key: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def blank(self) -> int:
        return self.available - len(self._idle)

    def blocks_for(self, length: int) -> int:
        return -(-length // self.block_tokens)

    def first_read(self, position: int) -> int:
        """The earliest position whose entry the token at `position` attends to."""
        return max(position - self.kind.window + 1, 0) if self.kind.window else 0

    def take(self) -> int:
        """Lease a block to write. The caller has checked `available`."""
        if self._blank:
            block = self._blank.pop()
        elif len(self.leases) < self.size:
            block = len(self.leases)
            self.leases.append(0)
        else:
            block, _ = self._idle.popitem(last=False)
            del self._by_key[self._key_of.pop(block)]
        self.leases[block] = 1
        self.available -= 1
        return block

    def take_many(self, count: int) -> list[int]:
        reused = max(len(self._blank) - count, 0)
        blocks = self._blank[reused:]
        del self._blank[reused:]
        for block in blocks:
            self.leases[block] = 1
        self.available -= len(blocks)
        return blocks + [self.take() for _ in range(count - len(blocks))]

    def lease(self, blocks: Iterable[int]) -> None:
        """Share blocks that are leased or idle."""
        for block in blocks:
            if not self.leases[block]:
                del self._idle[block]
                self.available -= 1
            self.leases[block] += 1

    def release(self, blocks: Iterable[int]) -> None:
        """Of these, the first is evicted first."""
        for block in blocks:
            left = self.leases[block] = self.leases[block] - 1
            assert left >= 0, f"block {block} was released twice"
            if not left:
                self.available += 1
                if block in self._key_of:
                    self._idle[block] = None
                else:
                    self._blank.append(block)

    def find(self, key: bytes) -> int | None:
        return self._by_key.get(key)

    def publish(self, block: int, key: bytes) -> None:
        """Make a leased block findable. Nothing may write it from now on."""
        if key not in self._by_key and block not in self._key_of:
            self._by_key[key] = block
            self._key_of[block] = key

    def forget(self, key: bytes) -> None:
        block = self._by_key.pop(key, None)
        if block is not None:
            del self._key_of[block]
            if not self.leases[block]:
                del self._idle[block]
                self._blank.append(block)
