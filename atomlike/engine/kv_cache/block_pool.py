"""One cache group's blocks: their reference counts, and the prefix cache that finds them by hash."""

from collections import OrderedDict
from collections.abc import Iterable

from atomlike.protocol.cache_spec import CacheGroup, window_blocks


class BlockPool:
    """A block with no references is free. It is either empty, or evictable: still cached under its hash."""

    def __init__(self, index: int, group: CacheGroup) -> None:
        self.index = index  # of the cache group
        self.kind = group.kind
        self.size = group.blocks
        self.block_tokens = group.block_tokens
        self.num_free = group.blocks
        # By block. A block is first used only when no earlier one is empty, so that on a CPU the pool's
        # untouched pages take no memory.
        self.ref_count: list[int] = []
        self._empty: list[int] = []
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}

    @property
    def num_empty(self) -> int:
        """How many blocks can be allocated without evicting a cached one."""
        return self.num_free - len(self._evictable)

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_tokens)

    def blocks_needed(self, num_tokens: int) -> int:
        """The fewest blocks in which a sequence of that many tokens can run."""
        if self.kind.name == "recurrent":
            return 2  # one to read and one to write
        if self.kind.window:
            return min(self.blocks_for(num_tokens), window_blocks(self.kind, self.block_tokens))
        return self.blocks_for(num_tokens)

    def window_start(self, position: int) -> int:
        """The earliest position that the token at `position` attends to."""
        return max(position - self.kind.window + 1, 0) if self.kind.window else 0

    def allocate(self) -> int:
        """Take a block to write to. The caller has checked `num_free`."""
        if self._empty:
            block = self._empty.pop()
        elif len(self.ref_count) < self.size:
            block = len(self.ref_count)
            self.ref_count.append(0)
        else:
            block, _ = self._evictable.popitem(last=False)
            del self._block_by_hash[self._hash_by_block.pop(block)]
        self.ref_count[block] = 1
        self.num_free -= 1
        return block

    def allocate_many(self, count: int) -> list[int]:
        first = max(len(self._empty) - count, 0)
        blocks = self._empty[first:]
        del self._empty[first:]
        for block in blocks:
            self.ref_count[block] = 1
        self.num_free -= len(blocks)
        return blocks + [self.allocate() for _ in range(count - len(blocks))]

    def share(self, blocks: Iterable[int]) -> None:
        """Add a reference to each of these blocks, which are in use or cached."""
        for block in blocks:
            if not self.ref_count[block]:
                del self._evictable[block]
                self.num_free -= 1
            self.ref_count[block] += 1

    def free(self, blocks: Iterable[int]) -> None:
        """Drop a reference to each. Those that stay cached will be evicted in this order."""
        for block in blocks:
            left = self.ref_count[block] = self.ref_count[block] - 1
            assert left >= 0, f"block {block} was freed twice"
            if not left:
                self.num_free += 1
                if block in self._hash_by_block:
                    self._evictable[block] = None
                else:
                    self._empty.append(block)

    def find(self, block_hash: bytes) -> int | None:
        return self._block_by_hash.get(block_hash)

    def cache_block(self, block: int, block_hash: bytes) -> None:
        """Put a block that is in use into the prefix cache. Nothing may write to it from now on."""
        if block_hash not in self._block_by_hash and block not in self._hash_by_block:
            self._block_by_hash[block_hash] = block
            self._hash_by_block[block] = block_hash

    def evict_all(self) -> None:
        for block_hash in list(self._block_by_hash):
            self.evict(block_hash)

    def evict(self, block_hash: bytes) -> None:
        """Take a hash out of the prefix cache. Whoever is using its block keeps it."""
        block = self._block_by_hash.pop(block_hash, None)
        if block is not None:
            del self._hash_by_block[block]
            if not self.ref_count[block]:
                del self._evictable[block]
                self._empty.append(block)
