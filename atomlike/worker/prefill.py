"""On a CPU, steps with prompt rows are recorded too: between long ops, Python runs from cold caches."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from atomlike.mono.cpu import CpuRuntime
from atomlike.ops.calls import Take
from atomlike.ops.ops import Ops
from atomlike.ops.record import record

# A recording keeps its activations for good, and in a longer step Python's share is small.
MOST_RECORDED_ROWS = 512


class RecordedPrefill:
    """One program for any number of rows up to `most_rows`. The model must have no launched ops."""

    def __init__(
        self,
        runtime: CpuRuntime,
        ops: Ops,
        most_rows: int,
        forward: Callable[[Ops, Tensor], Sequence[Tensor]],
    ) -> None:
        """`forward(ops, picks)` runs over the padded inputs."""
        self._picks = torch.zeros(most_rows, dtype=torch.int32)
        recording = record(ops, lambda ops: forward(ops, self._picks))
        calls, self._outputs = recording.calls, recording.outputs
        cut = next((index for index, call in enumerate(calls) if isinstance(call, Take)), len(calls))
        self._on_all_rows = runtime.build(calls[:cut])
        self._on_picked_rows = runtime.build(calls[cut:]) if calls[cut:] else None  # only a last stage picks

    def run(self, rows: int, picks: Tensor | None) -> list[Tensor]:
        """What `Decoder.forward` returns, valid until the next run."""
        self._on_all_rows(rows)
        if self._on_picked_rows:
            picks = torch.arange(rows) if picks is None else picks
            rows = len(picks)
            self._picks[:rows] = picks
            self._on_picked_rows(rows)
        return [output[:rows] for output in self._outputs]
