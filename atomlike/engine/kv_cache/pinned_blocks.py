"""The blocks that KV transfers may still read or write. A transfer's key is its request's id."""

from collections.abc import Collection

from atomlike.engine.kv_cache.block_pool import BlockPool
from atomlike.protocol.kv_connector import BlockSpan


class PinnedBlocks:
    """Each transfer keeps a reference on its blocks until it is released, however its request ends."""

    def __init__(self, pools: list[BlockPool]) -> None:
        self.quarantined: set[int] = set()  # the transfers whose writer has gone silent
        self._pools = pools
        # These are by transfer, and then by cache group.
        self._blocks: dict[int, list[list[int]]] = {}
        self._pages: dict[int, list[set[int]]] = {}  # only in the groups that have several blocks in a page

    def __contains__(self, key: int) -> bool:
        return key in self._blocks

    def pin(self, key: int, spans: list[BlockSpan]) -> None:
        self._blocks[key] = [span.blocks for span in spans]
        self._pages[key] = []
        for pool, span in zip(self._pools, spans, strict=True):
            pool.share(span.blocks)
            size = pool.blocks_per_page
            self._pages[key].append({block // size for block in span.blocks} if size > 1 else set())

    def quarantine(self, key: int) -> None:
        self.quarantined.add(key)

    def release(self, key: int) -> None:
        for pool, blocks in zip(self._pools, self._blocks.pop(key), strict=True):
            pool.free(reversed(blocks))
        del self._pages[key]
        self.quarantined.discard(key)

    def keys_except(self, ignored: Collection[int]) -> list[int]:
        """The transfers that are quarantined, or are not among `ignored`."""
        return [key for key in self._blocks if key not in ignored or key in self.quarantined]

    def counts(self, keys: Collection[int]) -> list[int]:
        """By cache group: the blocks of these transfers. One that two of them share counts twice."""
        return [sum([len(self._blocks[key][pool.index]) for key in keys]) for pool in self._pools]

    def page_counts(self, keys: Collection[int]) -> list[int]:
        """By cache group: the pages that those blocks are scattered over, or 0 if a page is one block."""
        return [len(set().union(*[self._pages[key][pool.index] for key in keys])) for pool in self._pools]
