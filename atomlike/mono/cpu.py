"""Mono on a CPU: a segment is one native call on the thread pool, with the GIL released."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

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
                self.timings += _spans(calls, pool.run_timed(program, num_tokens))

        return run

    def build_loop(self, calls: Sequence[Call], inputs: object) -> Callable[..., list[int]]:
        """A function that repeats the calls of a decode step, as csrc/decode_loop.h describes."""
        pool, program = self._backend.thread_pool, self._backend.program(calls)
        loop = self._backend.native.DecodeLoop(inputs)

        def run(*arguments: Any) -> list[int]:
            token_ids, timestamps = loop.run(pool, program, self.timings is not None, *arguments)
            if self.timings is not None:
                for first in range(0, len(timestamps), len(calls) + 1):
                    self.timings += _spans(calls, timestamps[first : first + len(calls) + 1])
            return token_ids

        return run

    def failed(self) -> bool:
        return False  # waiting threads sleep and cannot starve each other, so no wait has a time-out


def _spans(calls: Sequence[Call], timestamps: list[int]) -> list[tuple[str, int, int]]:
    return [(call.name, *span) for call, span in zip(calls, pairwise(timestamps), strict=True)]
