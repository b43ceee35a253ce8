"""Mono on a CPU: a segment is one native call on the thread pool, with the GIL released."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor

from atomlike.mono.program import RunSegment
from atomlike.ops.calls import Call
from atomlike.ops.cpu import CpuBackend


class CpuRuntime:
    def __init__(self, backend: CpuBackend) -> None:
        self._backend = backend
        self.timings: list[tuple[str, int, int]] | None = None
        self.timeout_flag: Tensor | None = None

    def refusal(self) -> None:
        return None

    def takes(self, call: Call) -> bool:
        return type(call) in self._backend.kernels

    def build(self, calls: Sequence[Call]) -> RunSegment:
        pool, program = self._backend.thread_pool, self._backend.program(calls)

        def run(num_tokens: int) -> None:
            if self.timings is None:
                pool.run(program, num_tokens)
            else:
                spans = pairwise(pool.run_timed(program, num_tokens))
                self.timings += [(call.name, *span) for call, span in zip(calls, spans, strict=True)]

        return run

    def failed(self) -> bool:
        return False  # waiting threads sleep and cannot starve each other, so no wait has a time-out
