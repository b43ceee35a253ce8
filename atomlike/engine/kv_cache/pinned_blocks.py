"""The blocks that KV transfers may still read or write. A transfer's key is its request's id."""

from collections.abc import Collection, Iterable

from atomlike.engine.kv_cache.block_pool import BlockPool
from atomlike.protocol.kv_connector import BlockSpan


class PinnedBlocks:
    """Each transfer keeps a reference on its blocks until it is released, however its request ends."""

    def __init__(self, pools: list[BlockPool]) -> None:
        self.quarantined: set[int] = set()  # the transfers whose writer has gone silent
        self.num_quarantined_blocks = 0
        self._pools = pools
        self._blocks: dict[int, list[list[int]]] = {}  # by transfer, and then by cache group

    def __contains__(self, key: int) -> bool:
        return key in self._blocks

    def pin(self, key: int, spans: list[BlockSpan]) -> None:
        self._blocks[key] = [span.blocks for span in spans]
        for pool, span in zip(self._pools, spans, strict=True):
            pool.share(span.blocks)

    def quarantine(self, key: int) -> None:
        self.quarantined.add(key)
        self.num_quarantined_blocks = sum(self.counts(self.quarantined))

    def release(self, key: int) -> None:
        for pool, blocks in zip(self._pools, self._blocks.pop(key), strict=True):
            pool.free(reversed(blocks))
        if key in self.quarantined:
            self.quarantined.remove(key)
            self.num_quarantined_blocks = sum(self.counts(self.quarantined))

    def keys_except(self, ignored: Collection[int]) -> list[int]:
        """The transfers that are quarantined, or are not among `ignored`."""
        return [key for key in self._blocks if key not in ignored or key in self.quarantined]

    def counts(self, keys: Iterable[int]) -> list[int]:
        """By cache group: the blocks of these transfers. One that two of them share counts twice."""
        counts = [0] * len(self._pools)
        for key in keys:
            for index, blocks in enumerate(self._blocks[key]):
                counts[index] += len(blocks)
        return counts
