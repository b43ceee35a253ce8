"""One cache group's blocks: their reference counts, and the prefix cache that finds them by hash."""

from collections import OrderedDict
from collections.abc import Iterable
from itertools import islice

from atomlike.engine.kv_cache.arena import Arena
from atomlike.engine.kv_cache.observer import CacheObserver
from atomlike.engine.kv_cache.tokens import SequenceTokens
from atomlike.protocol.cache_spec import CacheGroup, window_blocks

# Cached blocks that are unlikely to be hit are evicted first, once they take this share of the memory.
_UNLIKELY_SHARE = 1 / 8


class BlockPool:
    """A block with no references is free. It is either empty, or evictable: still cached under its hash.

    The pool borrows its memory from an arena, in pages. A page is live if any of its blocks is in use, and
    idle if it is not live but holds something cached. In this class a page is exactly one block.
    """

    def __init__(self, index: int, group: CacheGroup, arena: Arena, hit_alignment: int) -> None:
        self.index = index  # of the cache group
        self.group, self.kind, self.size = group, group.kind, group.blocks
        self.block_tokens, self.blocks_per_page = group.block_tokens, group.blocks_per_page
        self.hit_alignment = hit_alignment  # a prefix hit is a multiple of this, because of all the groups
        self.num_used = 0
        self.ref_count: list[int] = []  # by block, as far as the highest page that the pool has ever had
        self.num_pages = 0
        self.empty_pages: list[int] = []
        self.reserved_pages = self.working_pages = group.reserved_pages  # `Arena` explains both
        self.others: list[BlockPool] = []  # the pools that share the arena
        self.observer: CacheObserver | None = None
        self._arena, self._clock = arena, arena.clock
        # These give the time of the last use, and have the least recently used first.
        self._evictable: OrderedDict[int, int] = OrderedDict()
        self._idle_pages = self._evictable
        self._unlikely: OrderedDict[int, None] = OrderedDict()  # cached blocks, oldest first
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}
        self.cached_hashes = self._block_by_hash.keys()
        arena.add(self)

    # What the pool has room for.

    @property
    def num_free(self) -> int:
        """How many blocks can be allocated. Allocating in another pool of the arena may lower this."""
        if not self.others:
            return self.size - self.num_used
        pages = self._arena.size
        for other in self.others:
            pages -= max(other.num_live_pages, other.reserved_pages)
        return min(pages * self.blocks_per_page, self.size) - self.num_used

    def has_free(self, count: int) -> bool:
        """Whether `num_free` is at least `count`. Pages that the pool has need no look at the others."""
        return (
            len(self.empty_pages) >= count and self.num_used + count <= self.size
        ) or self.num_free >= count

    @property
    def num_empty(self) -> int:
        """How many blocks can be allocated without evicting a cached one."""
        taken = sum([max(o.num_pages - len(o.empty_pages), o.working_pages) for o in self.others])
        blocks = max(self._arena.size - taken, self.num_pages) * self.blocks_per_page
        return min(blocks - self.num_used - len(self._evictable), self.num_free)

    @property
    def num_live_pages(self) -> int:
        return self.num_used

    @property
    def has_empty_block(self) -> bool:
        return bool(self.empty_pages)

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

    def serves_a_hit(self, entry: int) -> bool:
        """Whether a sequence could read the block at this place in a table after a prefix hit."""
        end = (entry + 1) * self.block_tokens
        return end % self.hit_alignment == 0 or self.window_start(end + -end % self.hit_alignment) < end

    # References.

    def allocate(self) -> int:
        """Take a block to write to. The caller has checked `num_free`."""
        return self.allocate_many(1)[0]

    def try_allocate(self) -> int | None:
        """`allocate`, or None if no block is free. A page that the pool has needs no look at the others."""
        if not self.empty_pages or self.num_used == self.size:
            return self.allocate() if self.num_free else None
        block = self.empty_pages.pop()
        self.ref_count[block] = 1
        self.num_used += 1
        return block

    def allocate_many(self, count: int) -> list[int]:
        """`allocate` for each. Blocks that have never been used come in ascending order."""
        blocks: list[int] = []
        while count:
            if not self.empty_pages:
                self._arena.make_room(self)
            taken = self.empty_pages[: -count - 1 : -1]
            del self.empty_pages[-count:]
            for block in taken:
                self.ref_count[block] = 1
            self.num_used += len(taken)
            count -= len(taken)
            blocks += taken
        return blocks

    def claim_pages(self, count: int) -> None:
        """Get the pages for up to `count` more blocks now, and keep them as working pages."""
        blocks = self.allocate_many(min(count, self.num_free))
        self.working_pages = max(self.working_pages, self.num_live_pages)
        self.free(reversed(blocks))

    def share(self, blocks: Iterable[int]) -> None:
        """Add a reference to each of these blocks, which are in use or cached."""
        for block in blocks:
            if not self.ref_count[block]:
                del self._evictable[block]
                self.num_used += 1
            self.ref_count[block] += 1

    def free(self, blocks: Iterable[int]) -> None:
        """Drop a reference to each. Those that stay cached will be evicted in this order."""
        ref_count = self.ref_count
        for block in blocks:
            if ref_count[block] != 1:
                assert ref_count[block], f"block {block} was freed twice"
                ref_count[block] -= 1
                continue
            ref_count[block] = 0
            self.num_used -= 1
            if block in self._hash_by_block:
                self._evictable[block] = next(self._clock)
            else:
                self.empty_pages.append(block)

    # The prefix cache.

    def find(self, block_hash: bytes) -> int | None:
        return self._block_by_hash.get(block_hash)

    def find_all(self, hashes: Iterable[bytes]) -> list[int]:
        """The blocks of these hashes, which must all be cached."""
        return list(map(self._block_by_hash.__getitem__, hashes))

    def cache_block(self, block: int, tokens: SequenceTokens, end: int) -> None:
        """Cache a block that is in use, and ends at position `end`. Nothing may write to it from now on."""
        if block in self._hash_by_block:
            return
        block_hash = tokens.block_hash(end)
        if block_hash in self._block_by_hash:
            # It was computed again because another group missed. The old copy would be evicted too soon.
            if self.ref_count[self._block_by_hash[block_hash]]:
                return
            self.evict(block_hash)
        self._block_by_hash[block_hash] = block
        self._hash_by_block[block] = block_hash
        if self.observer:
            self.observer.on_cached(self.index, tokens, end)

    def mark_unlikely(self, blocks: Iterable[int]) -> None:
        """These blocks were cached only on the off chance, and must not crowd out another group's."""
        if self.others:
            self._unlikely.update((block, None) for block in blocks if block in self._hash_by_block)

    def unmark(self, blocks: Iterable[int]) -> None:
        """Undo `mark_unlikely`."""
        if self._unlikely:
            for block in blocks:
                self._unlikely.pop(block, None)

    def evict(self, block_hash: bytes) -> None:
        """Take a hash out of the prefix cache. Whoever is using its block keeps it."""
        if (block := self._block_by_hash.pop(block_hash, None)) is not None:
            del self._hash_by_block[block]
            self._unlikely.pop(block, None)
            if self._evictable.pop(block, None) is not None:
                self._make_empty([block])
            if self.observer:
                self.observer.on_evicted(self.index, block_hash)

    def evict_all(self) -> None:
        self._evict(list(self._hash_by_block))

    def _evict(self, blocks: list[int]) -> None:
        for block in blocks:
            self.evict(self._hash_by_block[block])

    def _make_empty(self, blocks: list[int]) -> None:
        self.empty_pages += blocks

    # What the arena calls.

    def add_pages(self, pages: list[int]) -> None:
        """Take these empty pages. The last is used first."""
        self.ref_count += [0] * ((max(pages) + 1) * self.blocks_per_page - len(self.ref_count))
        self.empty_pages += pages
        self.num_pages += len(pages)

    def remove_pages(self, count: int) -> list[int]:
        """Give up that many empty pages."""
        pages = self.empty_pages[-count:]
        del self.empty_pages[-count:]
        self.num_pages -= len(pages)
        return pages

    def evict_unlikely(self, count: int) -> bool:
        """Evict up to `count` unlikely blocks, if there are too many. Returns whether there were any."""
        if len(self._unlikely) <= self._arena.size * self.blocks_per_page * _UNLIKELY_SHARE:
            return False
        blocks = [block for block in islice(self._unlikely, count) if not self.ref_count[block]]
        self._evict(blocks)
        return bool(blocks)

    def oldest_use(self, *, whole_page: bool) -> int | None:
        """When what `evict_oldest` would evict first was last used. None if there is nothing to evict."""
        return next(iter(self._idle_pages.values()), None)

    def evict_oldest(self, count: int, *, whole_page: bool) -> None:
        """Empty up to `count` pages. Without `whole_page`, it may empty only some blocks of live pages."""
        self._evict(list(islice(self._idle_pages, count)))
