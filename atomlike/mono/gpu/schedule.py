"""Assigns the tiles of stages to workgroups, and makes each wait for just the tiles that it conflicts with.

Two tiles conflict if they touch the same memory and either writes it. Each workgroup runs its tasks in
program order, so the oldest unfinished task can always run. Each task has a vector clock, which says how many
tasks of each workgroup are certain to have finished when it starts. A conflict that the clock already orders
needs no wait.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from atomlike.mono.gpu.stage import Access, Ints, Stage, storage


@dataclass(slots=True)
class Task:
    stage: int
    tile: int
    workgroup: int
    waits: list[int] = field(default_factory=list)  # counters that must reach their targets first
    signals: list[int] = field(default_factory=list)  # counters that it adds one to when it finishes


@dataclass(frozen=True)
class Schedule:
    stages: Sequence[Stage]
    workgroups: int
    tasks: list[Task]  # each workgroup runs its own in this order
    targets: list[int]  # by counter


@dataclass(eq=False)
class _PlacedStage:
    tasks: list[Task]
    workgroups: Ints  # [tiles]
    queue_positions: Ints  # [tiles]: how many tasks its workgroup runs before it
    clocks: Ints  # [tiles, workgroups], once the tile has finished
    counters: dict[bytes, tuple[int, Ints]] = field(default_factory=dict)  # by the tiles that signal them


class _ByteRanges:
    """An access in terms of its storage, so that different views of one buffer can be compared."""

    def __init__(self, access: Access) -> None:
        tensor, item = access.tensor, access.tensor.element_size()
        self.access = access
        self.view = (tensor.storage_offset(), tensor.stride(), item)
        strides = np.array(tensor.stride()) * item
        start = int(tensor.storage_offset()) * item
        first, end = start + access.low @ strides, start + (access.high - 1) @ strides + item
        self.first, self.end = int(first.min()), int(end.max())
        # If no box runs past the end of a row, a box is also a rectangle of rows by bytes within a row.
        # Otherwise `pitch` is 0, and only the box's overall range of bytes is compared.
        self.pitch = int(strides[0]) if tensor.dim() > 1 else 0
        rows = access.low[:, 0], access.high[:, 0]
        columns = first - rows[0] * self.pitch, end - (rows[1] - 1) * self.pitch
        if columns[1].max() > self.pitch:
            self.pitch = 0
        self.rectangles = np.column_stack((rows[0], columns[0])), np.column_stack((rows[1], columns[1]))
        self.ranges = first[:, None], end[:, None]

    def overlaps(self, other: "_ByteRanges") -> NDArray[np.bool_]:
        """Which tiles overlap, as [own tiles, the other's tiles]. Either axis may be 1, for all alike."""
        if self.view == other.view:
            mine, theirs = ((side.access.low, side.access.high) for side in (self, other))
        elif self.pitch == other.pitch != 0:
            mine, theirs = self.rectangles, other.rectangles
        else:
            mine, theirs = self.ranges, other.ranges
        overlap = np.ones((1, 1), bool)
        for low, high, other_low, other_high in zip(*(bounds.T for bounds in (*mine, *theirs)), strict=True):
            overlap = overlap & (low[:, None] < other_high) & (other_low < high[:, None])
        return overlap


class _TaskAssigner:
    def __init__(self, workgroups: int) -> None:
        self.workgroups = workgroups
        self.tasks: list[Task] = []
        self.targets: list[int] = []
        self.clocks = np.zeros((workgroups, workgroups), np.int32)  # of each workgroup's latest task
        self.history: dict[int, list[tuple[_PlacedStage, _ByteRanges]]] = defaultdict(list)  # by storage

    def add(self, index: int, stage: Stage) -> None:
        # Tiles go round-robin from where the last stage stopped, so independent stages run side by side.
        queue_positions, workgroups = np.divmod(
            len(self.tasks) + np.arange(len(stage.tiles)), self.workgroups
        )
        tasks = [Task(index, tile, workgroup) for tile, workgroup in enumerate(workgroups.tolist())]
        placed = _PlacedStage(
            tasks, workgroups, queue_positions, np.empty((len(tasks), self.workgroups), np.int32)
        )
        regions = [_ByteRanges(access) for access in stage.accesses]
        conflicts = list(self._conflicts(regions, len(tasks)))
        for first in range(0, len(tasks), self.workgroups):
            batch = slice(first, first + self.workgroups)
            clocks = self.clocks[workgroups[batch]]
            for earlier, overlap in conflicts:
                self._wait(tasks[batch], clocks, earlier, overlap[batch])
            clocks[np.arange(len(clocks)), workgroups[batch]] += 1
            placed.clocks[batch] = self.clocks[workgroups[batch]] = clocks
        self.tasks += tasks
        for region in regions:
            self.history[storage(region.access.tensor)].append((placed, region))

    def _conflicts(
        self, regions: list[_ByteRanges], tiles: int
    ) -> Iterator[tuple[_PlacedStage, NDArray[np.bool_]]]:
        """Yield each conflicting earlier stage, with a [tiles, its tiles] mask of the conflicts.

        The newest stage comes first, because a wait for it may make the other waits unnecessary.
        """
        finished = self.clocks.min(axis=0)  # what every workgroup already knows to have finished
        found: dict[_PlacedStage, NDArray[np.bool_]] = {}
        for mine in regions:
            history = self.history[storage(mine.access.tensor)]
            history[:] = [
                entry
                for entry in history
                if (entry[0].queue_positions >= finished[entry[0].workgroups]).any()
            ]
            for earlier, theirs in history:
                near = mine.first < theirs.end and theirs.first < mine.end
                if near and (mine.access.writes or theirs.access.writes):
                    overlap = found.setdefault(earlier, np.zeros((tiles, len(earlier.tasks)), bool))
                    overlap |= mine.overlaps(theirs)
        yield from sorted(found.items(), key=lambda item: -item[0].tasks[0].stage)

    def _wait(
        self, tasks: list[Task], clocks: Ints, earlier: _PlacedStage, overlap: NDArray[np.bool_]
    ) -> None:
        unordered = overlap & (clocks[:, earlier.workgroups] <= earlier.queue_positions)
        for index in np.flatnonzero(unordered.any(axis=1)).tolist():
            counter, clock = self._counter(earlier, overlap[index])
            tasks[index].waits.append(counter)
            np.maximum(clocks[index], clock, out=clocks[index])

    def _counter(self, stage: _PlacedStage, tiles: NDArray[np.bool_]) -> tuple[int, Ints]:
        """The counter that just these tiles signal, and the clock of a task that has waited for it."""
        key = tiles.tobytes()
        if key not in stage.counters:
            members = np.flatnonzero(tiles).tolist()
            stage.counters[key] = len(self.targets), stage.clocks[members].max(axis=0)
            for tile in members:
                stage.tasks[tile].signals.append(len(self.targets))
            self.targets.append(len(members))
        return stage.counters[key]


def schedule(stages: Sequence[Stage], workgroups: int) -> Schedule:
    assigner = _TaskAssigner(workgroups)
    for index, stage in enumerate(stages):
        assigner.add(index, stage)
    return Schedule(stages, workgroups, assigner.tasks, assigner.targets)
