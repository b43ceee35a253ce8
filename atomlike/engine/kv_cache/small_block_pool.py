"""The pool of a cache group whose blocks are smaller than the pages of the arena that it shares."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator
from itertools import islice

from atomlike.engine.kv_cache.arena import Arena
from atomlike.engine.kv_cache.block_pool import BlockPool
from atomlike.protocol.cache_spec import CacheGroup


class SmallBlockPool(BlockPool):
    """Page p has the blocks from `p * blocks_per_page` on.

    One block in use keeps its whole page from the other pools. So this fills one page at a time, and evicts
    an idle page as a whole, which keeps blocks of about the same age together.
    """

    def __init__(self, index: int, group: CacheGroup, arena: Arena, hit_alignment: int) -> None:
        super().__init__(index, group, arena, hit_alignment)
        self._idle_pages = OrderedDict()
        self._num_used_by_page: dict[int, int] = {}  # for the live pages
        self._gaps: OrderedDict[int, list[int]] = OrderedDict()  # the empty blocks of live and idle pages

    @property
    def num_live_pages(self) -> int:
        return len(self._num_used_by_page)

    @property
    def has_empty_block(self) -> bool:
        return bool(self._gaps or self.empty_pages)

    def try_allocate(self) -> int | None:
        return self.allocate() if (self._gaps and self.num_used < self.size) or self.num_free else None

    def allocate_many(self, count: int) -> list[int]:
        blocks: list[int] = []
        while count:
            if not self._gaps:
                self._open_page()
            page, gaps = next(iter(self._gaps.items()))
            taken = gaps[: -count - 1 : -1]
            del gaps[-count:]
            if not gaps:
                del self._gaps[page]
            for block in taken:
                self.ref_count[block] = 1
            self._start_using(page, len(taken))
            count -= len(taken)
            blocks += taken
        return blocks

    def share(self, blocks: Iterable[int]) -> None:
        ref_count, pages = self.ref_count, []
        for block in blocks:
            if not ref_count[block]:
                del self._evictable[block]
                pages.append(block // self.blocks_per_page)
            ref_count[block] += 1
        for page, count in Counter(pages).items():
            self._start_using(page, count)

    def free(self, blocks: Iterable[int]) -> None:
        ref_count, used_by_page, now, empty = self.ref_count, self._num_used_by_page, next(self._clock), []
        for block in blocks:
            left = ref_count[block] = ref_count[block] - 1
            assert left >= 0, f"block {block} was freed twice"
            if left:
                continue
            self.num_used -= 1
            if block in self._hash_by_block:
                self._evictable[block] = now
            else:
                empty.append(block)
            page = block // self.blocks_per_page
            used_by_page[page] -= 1
            if not used_by_page[page]:
                del used_by_page[page]
                self._idle_pages[page] = now
        if empty:
            self._make_empty(empty)

    def oldest_use(self, *, whole_page: bool) -> int | None:
        if not whole_page and (block := next(self._oldest_blocks(), None)) is not None:
            return self._evictable[block]
        return super().oldest_use(whole_page=True)

    def evict_oldest(self, count: int, *, whole_page: bool) -> None:
        blocks = [] if whole_page else list(islice(self._oldest_blocks(), count))
        if not blocks:
            pages = islice(self._idle_pages, count)
            blocks = [block for page in pages for block in self._blocks_of(page) if block in self._evictable]
        self._evict(blocks)

    def _oldest_blocks(self) -> Iterator[int]:
        """The evictable blocks, oldest first, up to the first that is in an idle page."""
        for block in self._evictable:
            if block // self.blocks_per_page in self._idle_pages:
                return
            yield block

    def _blocks_of(self, page: int) -> range:
        return range(page * self.blocks_per_page, (page + 1) * self.blocks_per_page)

    def _open_page(self) -> None:
        """Find some gaps: an empty page's blocks, unless the arena prefers to evict from a live page."""
        if not self.empty_pages:
            self._arena.make_room(self)
        if not self._gaps:
            page = self.empty_pages.pop()
            self._gaps[page] = list(reversed(self._blocks_of(page)))

    def _start_using(self, page: int, count: int) -> None:
        self.num_used += count
        if page in self._num_used_by_page:
            self._num_used_by_page[page] += count
        else:
            self._num_used_by_page[page] = count
            self._idle_pages.pop(page, None)

    def _make_empty(self, blocks: list[int]) -> None:
        for block in blocks:
            page = block // self.blocks_per_page
            gaps = self._gaps.setdefault(page, [])
            gaps.append(block)
            if len(gaps) == self.blocks_per_page:
                del self._gaps[page], self._idle_pages[page]
                self.empty_pages.append(page)
