"""Times a resident segment by playing its schedule, with one workgroup on each compute unit.

A task takes its part of its stage's work at one unit's part of the card's rates. It starts once its
workgroup is free and its waits are over. So independent stages overlap, and a narrow stage that the others
wait for leaves the card idle. The copies of a recomputed tile touch the same bytes, which cross HBM once, so
they share its time as the workgroups of one launch would.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import groupby, repeat
from operator import attrgetter

import numpy as np

from atomlike.costs.kernels import work_of
from atomlike.costs.standard_path import Charge
from atomlike.costs.step import Step
from atomlike.costs.work import Peaks
from atomlike.mono.gpu.lower import stages_by_call
from atomlike.mono.gpu.schedule import Task, schedule
from atomlike.mono.gpu.stage import LiveRows, PeerExchange, Stage
from atomlike.mono.gpu.target import WAVES, Target
from atomlike.ops.calls import Call
from atomlike.ops.triton.launch import Launch


def as_launch(stage: Stage, num_tokens: int) -> Launch:
    """The stage in the form that cost functions take. `at` holds the coordinates of all its tiles."""
    args = {
        name: value.times * num_tokens if isinstance(value, LiveRows) else value
        for name, value in stage.arguments.items()
    }
    i, j, k = (stage.tiles.max(axis=0) + 1).tolist()
    return Launch(stage.function, (i, j, k), args | {"at": stage.tiles}, WAVES, stages=2)


class ResidentSegment:
    def __init__(self, calls: Sequence[Call], target: Target) -> None:
        by_call = list(stages_by_call(calls, target))
        self._owners = [index for index, stages in enumerate(by_call) for _ in stages]
        self._num_calls = len(calls)
        self._schedule = schedule([stage for stages in by_call for stage in stages], target.workgroups)
        # Each stage's tasks, with the stages in the order in which the workgroups run them.
        self._queued = [
            (index, list(tasks)) for index, tasks in groupby(self._schedule.tasks, attrgetter("stage"))
        ]

    def charges(self, steps: Sequence[Step], peaks: Peaks) -> list[list[Charge]]:
        """For each call, its stages' charges. `steps` has the step as each call sees it."""
        charges: list[list[Charge]] = [[] for _ in range(self._num_calls)]
        durations = (
            self._durations(index, tasks, steps[self._owners[index]], peaks) for index, tasks in self._queued
        )
        for index, seconds in self._played(durations, wait=0):
            charges[self._owners[index]].append(Charge(f"mono {self._schedule.stages[index].name}", seconds))
        return charges

    @cached_property
    def handoffs(self) -> list[int]:
        """For each call, how many waits its stages add to the longest chain of them."""
        added = [0] * self._num_calls
        for index, count in self._played((repeat(0) for _ in self._queued), wait=1):
            added[self._owners[index]] += round(count)
        return added

    def _durations(self, index: int, tasks: list[Task], step: Step, peaks: Peaks) -> list[float]:
        stage, tiles = self._schedule.stages[index], [task.tile for task in tasks]
        launch = as_launch(stage, step.num_tokens)
        work = work_of(launch, step)
        loads = np.asarray(work.loads, float)
        if loads.ndim != 1:
            loads = np.broadcast_to(loads, launch.grid)[tuple(stage.tiles.T)]
        by_tile = loads * (peaks.seconds(work) * peaks.units / loads.sum()) / np.bincount(tiles)
        return by_tile[tiles].tolist()

    def _played(self, durations: Iterable[Iterable[float]], wait: float) -> Iterator[tuple[int, float]]:
        """Yield each stage with how much later it ends than all before it, if a wait takes `wait`."""
        plan, latest = self._schedule, 0.0
        free, reached = [0.0] * plan.workgroups, [0.0] * len(plan.targets)
        sent: dict[PeerExchange | None, float] = {}  # all ranks are taken to keep in step
        for (index, tasks), lengths in zip(self._queued, durations, strict=True):
            stage, end = plan.stages[index], 0.0
            for task, length in zip(tasks, lengths, strict=False):
                time = free[task.workgroup]
                if task.waits_for_peers:
                    time = max(time, sent[stage.receives] + wait)
                for counter in task.waits:
                    time = max(time, reached[counter] + wait)
                free[task.workgroup] = time = time + length
                for counter in task.signals:
                    reached[counter] = max(reached[counter], time)
                if time > end:
                    end = time
            sent[stage.sends] = end
            yield index, max(end - latest, 0.0)
            latest = max(latest, end)
