"""Encodes a schedule as the device tables that the kernel reads, and launches the kernel on them."""

from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from atomlike.mono.gpu import dispatch, kernel
from atomlike.mono.gpu.schedule import Schedule
from atomlike.mono.gpu.target import WAVES
from atomlike.ops.triton.execute import execute
from atomlike.ops.triton.launch import Launch

TIMEOUT_NS = 2_000_000_000  # for one wait; the longest legitimate wait is for attention over a full pool
_LINE = 32  # int32s in a cache line: each counter has its own, so that polling one does not slow another


class Segment:
    """A resident segment on the device. Calling it with a number of tokens launches the kernel once."""

    def __init__(self, schedule: Schedule, timeout_flag: Tensor, xcds: int = 1) -> None:
        self._xcds = xcds
        # The tables hold only addresses; the stages keep the tensors behind them alive.
        self.stages, self.workgroups, self.timeout_ns = schedule.stages, schedule.workgroups, TIMEOUT_NS
        self._tensors = tuple(_tensors_in(tuple(stage.arguments.values()) for stage in schedule.stages))
        self.dispatch = dispatch.write(schedule.stages)
        tasks, links, queues = _encode(schedule, self.dispatch)

        def table(values: Any, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.as_tensor(values, dtype=dtype).to(timeout_flag.device)

        self.tables = {
            "queues": table(queues),
            "tasks": table(tasks),
            "links": table([*links, 0]),
            "arguments": table([word for words in self.dispatch.words for word in words], torch.int64),
            "counters": timeout_flag.new_zeros(_LINE * (len(schedule.targets) + 1)),
            "launches": timeout_flag.new_zeros(schedule.workgroups),
            "timeout_flag": timeout_flag,
        }

    def launch(self, num_tokens: int) -> Launch:
        args = {**self.tables, "num_tokens": num_tokens, "timeout_ns": self.timeout_ns}
        args |= {"DISPATCH": self.dispatch.function, "XCDS": self._xcds}
        grid = (self.workgroups, 1, 1)
        return Launch(kernel.mono, grid, args, WAVES, stages=2, persistent=True, reaches=self._tensors)

    def __call__(self, num_tokens: int) -> None:
        execute([self.launch(num_tokens)], self.tables["timeout_flag"].device)


def _tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, tuple):
            yield from _tensors_in(value)
        elif isinstance(value, Tensor):
            yield value


def _encode(schedule: Schedule, code: dispatch.Dispatch) -> tuple[np.ndarray, list[int], np.ndarray]:
    """The kernel's `tasks`, `links` and `queues`."""
    offsets = [0, *accumulate(map(len, code.words))]
    tiles = [stage.tiles.tolist() for stage in schedule.stages]
    first_rows = [np.broadcast_to(stage.first_rows, len(stage.tiles)).tolist() for stage in schedule.stages]
    records, links, none = [], list[int](), kernel.NONE.value
    for task in sorted(schedule.tasks, key=lambda task: task.workgroup):
        waits = [word for counter in task.waits for word in (counter * _LINE, schedule.targets[counter])]
        signals, ends = [counter * _LINE for counter in task.signals], [len(links)]
        for words in (waits[2:], signals[1:]):
            links += words
            ends.append(len(links))
        head = code.variants[task.stage], offsets[task.stage], first_rows[task.stage][task.tile]
        firsts = *(waits[:2] or (none, 0)), *(signals[:1] or (none,))
        records.append((*head, *firsts, *ends, *tiles[task.stage][task.tile]))
    counts = np.bincount([task.workgroup for task in schedule.tasks], minlength=schedule.workgroups)
    return np.array(records, np.int32), links, np.column_stack((counts.cumsum() - counts, counts.cumsum()))
