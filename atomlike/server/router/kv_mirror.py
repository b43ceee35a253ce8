"""The blocks that one replica of a worker holds, and how much of a prompt they would save it."""

import math
from collections import Counter
from itertools import repeat, takewhile
from typing import NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from atomlike.protocol.kv_events import (
    AllBlocksCleared,
    BlockStored,
    KVEvent,
    KVEventSource,
    Medium,
    wire_hashes,
)

# What a token is worth in each medium, against one in the pool. These are estimates. A shared store counts
# for little, because the other workers can load from it too.
WEIGHTS: dict[Medium, float] = {"GPU": 1, "CPU": 0.8, "DISK": 0.6, "EXTERNAL": 0.5, "SHARED": 0.2}
_BITS = {medium: 1 << i for i, medium in enumerate(get_args(Medium))}
# By the bits of the media that hold a block: the weight of the best of them.
_BEST_WEIGHT = np.array(
    [max([0, *(WEIGHTS[each] for each in _BITS if _BITS[each] & bits)]) for bits in range(1 << len(_BITS))]
)


class Hit(NamedTuple):
    worth: float = 0  # The tokens, each weighted by its medium.
    num_tokens: int = 0


class KVMirror:
    def __init__(self, source: KVEventSource) -> None:
        self.source = source
        self.num_blocks: Counter[Medium] = Counter()
        self._media: dict[int, int] = {}  # By a block's hash: the bits of the media that hold it.

    def apply(self, event: KVEvent) -> None:
        if isinstance(event, AllBlocksCleared):
            self._media.clear()
            self.num_blocks.clear()
            return
        media, bit, is_stored = self._media, _BITS[event.medium], isinstance(event, BlockStored)
        num_changed = 0
        for block_hash in event.block_hashes:
            if bool((bits := media.get(block_hash, 0)) & bit) != is_stored:
                num_changed += 1
                if bits == bit:
                    del media[block_hash]
                else:
                    media[block_hash] = bits ^ bit
        self.num_blocks[event.medium] += num_changed if is_stored else -num_changed

    def hit(self, hashes: NDArray[np.uint64]) -> Hit:
        """The longest prefix from which every cache group can resume, as the engine would find it.

        `hashes` has one for each hash block of the prompt.
        """
        groups = self.source.groups
        length = len(hashes) * self.source.hashing.block_size
        # For each paged group: the media of its blocks, up to the first that is missing.
        runs: dict[int, bytes] = {}
        for index, group in enumerate(groups):
            if group.kind.name == "paged":
                names = self._names(hashes, index, length)
                runs[index] = bytes(takewhile(bool, map(self._media.get, names, repeat(0))))
                length = len(runs[index]) * group.block_size
        alignment = math.lcm(*(group.block_size for group in groups))
        ends = np.arange(alignment, length + 1, alignment)
        for index in range(len(groups)):
            if index not in runs and len(ends):
                ends = ends[self._can_resume(hashes, index, ends)]
        if not len(ends):
            return Hit()
        length, index = int(ends[-1]), min(runs, default=0)
        # Without a paged group, all that has to be loaded is at the hit's end.
        bits = runs.get(index) or bytes([self._media[self._names(hashes, index, length)[-1]]])
        weights = _BEST_WEIGHT[np.frombuffer(bits, np.uint8)[: length // groups[index].block_size]]
        return Hit(float(weights.mean()) * length, length)

    def _names(self, hashes: NDArray[np.uint64], index: int, length: int) -> list[int]:
        """What events call a group's blocks, up to `length` tokens."""
        hash_block_size = self.source.hashing.block_size
        step = self.source.groups[index].block_size // hash_block_size
        return wire_hashes(hashes[step - 1 : length // hash_block_size : step], index)

    def _can_resume(
        self, hashes: NDArray[np.uint64], index: int, ends: NDArray[np.int_]
    ) -> NDArray[np.bool_]:
        """For each length: whether the recurrent state there is held, or the whole window before it."""
        group, names = self.source.groups[index], self._names(hashes, index, int(ends[-1]))
        num_held = np.frombuffer(b"\0" + bytes(map(self._media.__contains__, names)), np.uint8).cumsum()
        stops = ends // group.block_size
        window = group.kind.window
        firsts = np.maximum(ends - window + 1, 0) // group.block_size if window else stops - 1
        is_whole: NDArray[np.bool_] = num_held[stops] - num_held[firsts] == stops - firsts
        return is_whole
