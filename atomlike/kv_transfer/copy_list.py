"""Lists of byte ranges to copy, kept as arrays so that a long prompt's list is cheap to build."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]

BATCH_BYTES = 4 << 20  # the size of a staging buffer
DIRECT_BATCH_BYTES = 128 << 20  # the most that goes from pool to pool at a time
BATCH_PIECES = 1 << 16


@dataclass(frozen=True)
class CopyList:
    """A list of pieces. Piece i copies `lengths[i]` bytes from offset `sources[i]` to `targets[i]`."""

    sources: Ints
    targets: Ints
    lengths: Ints

    @classmethod
    def one(cls, source: int, target: int, length: int) -> "CopyList":
        return cls(*np.array([[source], [target], [length]], np.int64))

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def nbytes(self) -> int:
        return int(self.lengths.sum())

    @property
    def packed(self) -> Ints:
        """Each piece's offset when all are laid end to end."""
        return np.cumsum(self.lengths) - self.lengths

    def merged(self) -> "CopyList":
        """The same copy, with each piece joined to the one before if they touch on both sides."""
        apart = np.ones(len(self), bool)
        apart[1:] = (np.diff(self.sources) != self.lengths[:-1]) | (
            np.diff(self.targets) != self.lengths[:-1]
        )
        firsts = np.flatnonzero(apart)
        return CopyList(self.sources[firsts], self.targets[firsts], np.add.reduceat(self.lengths, firsts))

    def packing(self) -> "CopyList":
        """The first half of a staged copy, which gathers the sources into a contiguous buffer."""
        return CopyList(self.sources, self.packed, self.lengths).merged()

    def unpacking(self) -> "CopyList":
        """The second half of a staged copy, which scatters the buffer to the targets."""
        return CopyList(self.packed, self.targets, self.lengths).merged()

    def select(self, chosen: NDArray[np.bool_]) -> "CopyList":
        return CopyList(self.sources[chosen], self.targets[chosen], self.lengths[chosen])

    def within_parts(self, part_bytes: int) -> Iterator[tuple[int, int, int]]:
        """Yield (source, target, length), cutting pieces wherever either side crosses into another part."""
        columns = (self.sources.tolist(), self.targets.tolist(), self.lengths.tolist())
        for source, target, length in zip(*columns, strict=True):
            while length:
                size = min(length, part_bytes - max(source % part_bytes, target % part_bytes))
                yield source, target, size
                source, target, length = source + size, target + size, length - size

    def batches(self, max_bytes: int = BATCH_BYTES) -> Iterator["CopyList"]:
        """The same copy in batches, which by default fit a staging buffer. A piece may be cut in two."""
        packed, total, begin = self.packed, self.nbytes, 0
        while begin < total:
            first = int(np.searchsorted(packed, begin, "right")) - 1
            after = min(int(np.searchsorted(packed, begin + max_bytes)), first + BATCH_PIECES)
            starts = np.maximum(packed[first:after], begin)
            ends = np.minimum(packed[first:after] + self.lengths[first:after], begin + max_bytes)
            skipped = starts - packed[first:after]
            yield CopyList(
                self.sources[first:after] + skipped, self.targets[first:after] + skipped, ends - starts
            )
            begin = int(ends[-1])
