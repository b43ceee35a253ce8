"""Prove that a schedule cannot race or deadlock, however fast each workgroup runs.

The checker shares no reasoning with the scheduler. It finds the order that a schedule guarantees by building
the happens-before graph of its queues and counters. It finds the order that is needed from shadow memory,
which records for every byte the tiles that last wrote it.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator

import numpy as np

from atomlike.mono.gpu.schedule import Schedule
from atomlike.mono.gpu.stage import Access, Ints, storage


class ScheduleError(Exception):
    pass


class Checker:
    """The orderings that a schedule's stages need. `check` takes any schedule of the same tiles."""

    def __init__(self, schedule: Schedule) -> None:
        self._stages = schedule.stages
        self._tiles = [(s, t) for s, stage in enumerate(self._stages) for t in range(len(stage.tiles))]
        self._first = np.cumsum([0, *(len(stage.tiles) for stage in self._stages)]).tolist()
        order = range(len(self._stages))
        # Tiles are numbered in program order, and a set of them is an integer's bits.
        self._earlier_writers = self._nearest_writers(order)
        self._later_writers = self._nearest_writers(reversed(order))

    def check(self, schedule: Schedule) -> None:
        if sorted((task.stage, task.tile) for task in schedule.tasks) != self._tiles:
            raise ScheduleError("the tasks are not every tile once")
        before, after = self._happens_before(schedule)
        for tile in range(len(self._tiles)):
            if loose := self._earlier_writers[tile] & ~before[tile]:
                raise ScheduleError(f"{self._name(tile)} may not see what {self._last(loose)} writes")
            if loose := self._later_writers[tile] & ~after[tile]:
                raise ScheduleError(f"{self._last(loose)} may reuse a buffer that {self._name(tile)} needs")

    def _name(self, tile: int) -> str:
        stage, index = self._tiles[tile]
        return f"tile {index} of stage {stage} ({self._stages[stage].name})"

    def _last(self, tiles: int) -> str:
        return self._name(tiles.bit_length() - 1)

    def _happens_before(self, schedule: Schedule) -> tuple[list[int], list[int]]:
        """For each tile, those that finish before it starts and those that start after it finishes."""
        # Counters are nodes too, after the tiles: one is reached when all that signal it have finished.
        tiles = len(self._tiles)
        sources: list[list[int]] = [[] for _ in range(tiles + len(schedule.targets))]
        latest: dict[int, int] = {}
        for task in schedule.tasks:
            node = self._first[task.stage] + task.tile
            if not 0 <= task.workgroup < schedule.workgroups:
                raise ScheduleError(f"{self._name(node)} is on a workgroup that is not launched")
            if task.workgroup in latest:
                sources[node].append(latest[task.workgroup])
            latest[task.workgroup] = node
            sources[node] += [tiles + counter for counter in task.waits]
            for counter in task.signals:
                sources[tiles + counter].append(node)
        for counter, target in enumerate(schedule.targets):
            if (signals := len(sources[tiles + counter])) != target:
                raise ScheduleError(f"counter {counter} gets {signals} signals, and its target is {target}")

        followers: list[list[int]] = [[] for _ in sources]
        for node, earlier in enumerate(sources):
            for source in earlier:
                followers[source].append(node)
        order = _topological(sources, followers)
        if stuck := set(range(tiles)).difference(order):
            raise ScheduleError(f"deadlock: {self._name(min(stuck))} never starts")
        return _reach(order, sources), _reach(order[::-1], followers)

    def _nearest_writers(self, order: Iterable[int]) -> list[int]:
        """For each tile, the tiles that most recently, going by `order`, wrote anything that it touches."""
        shadow = _ShadowMemory(access for stage in self._stages for access in stage.accesses)
        writer_sets = [0]  # by label: the set of tiles that wrote the cells with that label
        found = [0] * len(self._tiles)
        for stage in order:
            first_label = len(writer_sets)
            # Writes go first, so that a tile which needs another of its own stage is caught.
            for access in sorted(self._stages[stage].accesses, key=lambda access: not access.writes):
                for cells, tiles in self._regions(shadow, stage, access):
                    under = np.unique(cells).tolist()
                    shared = access.writes and len(tiles) > 1 and not access.scattered
                    if shared or max(under) >= first_label:
                        raise ScheduleError(f"{self._name(tiles[0])} races within its stage")
                    writers = _union(writer_sets[label] for label in under)
                    for tile in tiles:
                        found[tile] |= writers
                    if access.writes:
                        cells[...] = len(writer_sets)
                        writer_sets.append(_union(1 << tile for tile in tiles))
        return found

    def _regions(
        self, shadow: "_ShadowMemory", stage: int, access: Access
    ) -> Iterator[tuple[Ints, list[int]]]:
        """Each distinct box of an access, as a view of shadow memory, and the tiles that have it."""
        tiles = range(self._first[stage], self._first[stage + 1])
        bounds = np.broadcast_to(
            np.stack((access.low, access.high), -1), (len(tiles), access.tensor.dim(), 2)
        )
        boxes = defaultdict(list)
        for tile, box in zip(tiles, bounds.tolist(), strict=True):
            boxes[tuple(map(tuple, box))].append(tile)
        view = shadow.view(access)
        for box, owners in boxes.items():
            if all(low < high for low, high in box):
                yield view[tuple(slice(*ends) for ends in box)], owners


class _ShadowMemory:
    """A writer label for each cell of each storage. A cell is as large as the storage's smallest element."""

    def __init__(self, accesses: Iterable[Access]) -> None:
        self._cell: dict[int, int] = {}
        ends: dict[int, int] = defaultdict(int)
        for access in accesses:
            tensor, key, item = access.tensor, storage(access.tensor), access.tensor.element_size()
            last = int(tensor.storage_offset()) + int(np.dot(np.array(tensor.shape) - 1, tensor.stride()))
            self._cell[key] = min(self._cell.get(key, item), item)
            ends[key] = max(ends[key], (last + 1) * item)
        self._labels = {key: np.zeros(end // self._cell[key], np.int32) for key, end in ends.items()}

    def view(self, access: Access) -> Ints:
        """Shaped like the tensor, with one more axis for the cells of an element."""
        tensor, key = access.tensor, storage(access.tensor)
        cells, writer_sets = tensor.element_size() // self._cell[key], self._labels[key]
        strides = np.array([*(stride * cells for stride in tensor.stride()), 1]) * writer_sets.itemsize
        start = int(tensor.storage_offset()) * cells
        return np.lib.stride_tricks.as_strided(writer_sets[start:], (*tensor.shape, cells), strides.tolist())


def _union(sets: Iterable[int]) -> int:
    union = 0
    for members in sets:
        union |= members
    return union


def _topological(sources: list[list[int]], followers: list[list[int]]) -> list[int]:
    """The nodes that can ever be reached, each after its sources."""
    missing = [len(earlier) for earlier in sources]
    ready = deque(node for node, count in enumerate(missing) if not count)
    order = []
    while ready:
        order.append(ready.popleft())
        for follower in followers[order[-1]]:
            missing[follower] -= 1
            if not missing[follower]:
                ready.append(follower)
    return order


def _reach(order: list[int], neighbours: list[list[int]]) -> list[int]:
    reached = [0] * len(neighbours)
    for node in order:
        reached[node] = _union(reached[other] | 1 << other for other in neighbours[node])
    return reached


def check(schedule: Schedule) -> None:
    """Raise ScheduleError unless reads follow their writes, no buffer is reused early, and all tasks run."""
    Checker(schedule).check(schedule)
