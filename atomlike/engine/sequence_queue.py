"""A queue of sequences, in the order of their priority and then of their arrival."""

from bisect import insort
from collections import OrderedDict
from collections.abc import Iterator

from atomlike.engine.sequence import Sequence


class SequenceQueue:
    """A lower `priority` comes first. While every request has the same one, this is a single ordered dict."""

    def __init__(self) -> None:
        self._levels: dict[int, OrderedDict[Sequence, None]] = {}  # by priority; none is empty
        self._priorities: list[int] = []  # sorted
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Sequence]:
        for priority in self._priorities:
            yield from self._levels[priority]

    @property
    def first(self) -> Sequence:
        return next(iter(self._levels[self._priorities[0]]))

    @property
    def last(self) -> Sequence:
        return next(reversed(self._levels[self._priorities[-1]]))

    def add(self, sequence: Sequence, at_front: bool = False) -> None:
        """`at_front` puts it ahead of the others that have the same priority."""
        priority = sequence.seq_group.params.priority
        if (level := self._levels.get(priority)) is None:
            level = self._levels[priority] = OrderedDict()
            insort(self._priorities, priority)
        level[sequence] = None
        level.move_to_end(sequence, last=not at_front)
        self._length += 1

    def discard(self, sequence: Sequence) -> None:
        priority = sequence.seq_group.params.priority
        if (level := self._levels.get(priority)) is None or sequence not in level:
            return
        del level[sequence]
        self._length -= 1
        if not level:
            del self._levels[priority]
            self._priorities.remove(priority)
