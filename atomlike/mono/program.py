"""Cut a recorded decode step into resident segments, joined by ordinary launches."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Protocol

from torch import Tensor

from atomlike.ops.calls import Call
from atomlike.ops.ops import Ops
from atomlike.ops.record import Keep, record

Segment = Callable[[int], None]  # runs the first so many rows


class Runtime(Protocol):
    # While this is a list, it gets each task's (op, start, end) in `time.monotonic_ns()`.
    timings: list[tuple[str, int, int]] | None

    @property
    def timeout_flag(self) -> Tensor | None:
        """A device tensor that is nonzero once a wait has timed out, or None if waits cannot time out.

        It is for callers that must not block on the device, as `failed` does.
        """

    def refusal(self) -> str | None:
        """Why this device cannot keep workers resident."""

    def takes(self, call: Call) -> bool: ...

    def build(self, calls: Sequence[Call]) -> Segment: ...

    def failed(self) -> bool:
        """Whether a wait has timed out, so that the last step's results are void."""


class Program:
    def __init__(
        self, runtime: Runtime, ops: Ops, forward: Callable[[Ops], Sequence[Tensor]], keep: Keep | None = None
    ) -> None:
        recording = record(ops, forward, keep)
        self.calls, self.outputs = recording.calls, recording.outputs
        self.segments = 0
        self.launched = {call.name for call in self.calls if not runtime.takes(call)}
        self._runtime, self._ops, self._forward = runtime, ops, forward
        self._stages: list[Segment | Call] = []
        for resident, run in groupby(self.calls, runtime.takes):
            calls = list(run)
            self._stages += [runtime.build(calls)] if resident else calls
            self.segments += resident

    def keeping(self, keep: Keep) -> "Program":
        """The same step over buffers of its own, of which those that `keep` picks are not reused."""
        return Program(self._runtime, self._ops, self._forward, keep)

    def run(self, rows: int) -> list[Tensor]:
        """The outputs' first `rows` rows, valid until the next run. Launches compute the padding rows too."""
        for stage in self._stages:
            if isinstance(stage, Call):
                self._ops.run(stage)
            else:
                stage(rows)
        return [output if rows == output.shape[0] else output[:rows] for output in self.outputs]


def bucket(rows: int) -> int:
    """The row count of the program that serves `rows`: the next power of two."""
    return 1 << (rows - 1).bit_length()
