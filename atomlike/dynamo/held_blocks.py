"""Turns one replica's KV events into what Dynamo's router needs: the blocks that it holds anywhere.

Dynamo can relay vLLM's events itself, but it drops those without tokens, and a tier's events have none. So
a block is announced when it enters the pool, and withdrawn only when it has left the pool and every tier.
"""

from collections import OrderedDict
from collections.abc import Iterable
from typing import TYPE_CHECKING

from atomlike.engine.kv_events.recorder import salt_digest
from atomlike.protocol.kv_events import BlockRemoved, BlockStored, KVEvent, Medium

if TYPE_CHECKING:
    from dynamo.llm import KvEventPublisher

REMEMBERED_SALTS = 1 << 16
# Every worker can load a block from the shared store, so that is no reason to prefer this one.
_OWN_MEDIA: tuple[Medium, ...] = ("GPU", "CPU", "DISK", "EXTERNAL")


class RecentSalts:
    """The engine's events carry only a salt's digest, and Dynamo's router needs the salt itself."""

    def __init__(self) -> None:
        self.by_digest: OrderedDict[bytes, str] = OrderedDict()

    def add(self, salt: str) -> None:
        self.by_digest[digest := salt_digest(salt)] = salt
        self.by_digest.move_to_end(digest)
        if len(self.by_digest) > REMEMBERED_SALTS:
            self.by_digest.popitem(last=False)


class HeldBlocks:
    """Dynamo counts how often a block is stored, so none is announced twice without being withdrawn."""

    def __init__(self, publisher: "KvEventPublisher", cache_group: int, salts: RecentSalts) -> None:
        self._publisher = publisher
        self._cache_group = cache_group
        self._salts = salts
        self._by_medium: dict[Medium, set[int]] = {medium: set() for medium in _OWN_MEDIA}
        self._announced: dict[int, str] = {}  # Each block's hash maps to its prompt's salt.

    def apply(self, event: KVEvent) -> None:
        if not isinstance(event, BlockStored | BlockRemoved):
            for hashes in self._by_medium.values():
                hashes.clear()
            self._withdraw(list(self._announced))
        elif (event.group_idx or 0) != self._cache_group or event.medium not in self._by_medium:
            pass
        elif isinstance(event, BlockStored):
            self._by_medium[event.medium].update(event.block_hashes)
            if event.token_ids:
                self._announce(event)
        else:
            self._by_medium[event.medium].difference_update(event.block_hashes)
            self._withdraw(block for block in event.block_hashes if not self._is_held(block))

    def _is_held(self, block: int) -> bool:
        return any(block in hashes for hashes in self._by_medium.values())

    def _announce(self, event: BlockStored) -> None:
        hashes, size = event.block_hashes, event.block_size
        first = next((i for i, block in enumerate(hashes) if block not in self._announced), None)
        if first is None or (salt := self._salt_of(event)) is None:
            return
        # The router has lost its way to any later block that outlived this one, so those are sent again.
        self._withdraw(hashes[first:])
        parent, new = hashes[first - 1] if first else event.parent_block_hash, hashes[first:]
        self._announced.update(dict.fromkeys(new, salt))
        self._publisher.publish_stored(
            event.token_ids[first * size :],
            [size] * len(new),
            list(map(_signed, new)),
            None if parent is None else _signed(parent),
            cache_salt=salt or None,
        )

    def _salt_of(self, event: BlockStored) -> str | None:
        """Return None if the router could not place these blocks, as it lacks their parent or their salt."""
        if event.parent_block_hash is not None:
            return self._announced.get(event.parent_block_hash)
        keys = event.extra_keys[0] if event.extra_keys else None
        return self._salts.by_digest.get(keys[0]) if keys else ""

    def _withdraw(self, blocks: Iterable[int]) -> None:
        if gone := [_signed(block) for block in blocks if self._announced.pop(block, None) is not None]:
            self._publisher.publish_removed(gone)


def _signed(block_hash: int) -> int:
    return block_hash - (block_hash >> 63 << 64)
