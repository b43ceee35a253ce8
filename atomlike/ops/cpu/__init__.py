"""The C++ kernels in csrc/, on a pool of long-lived threads."""

import importlib
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from atomlike.errors import ConfigError
from atomlike.ops.calls import CALLS, Call
from atomlike.ops.ops import Backend


def _module(isa: str) -> ModuleType:
    try:
        return importlib.import_module(f"{__name__}._{isa}")
    except ImportError as error:
        raise ConfigError(
            f"the CPU kernels are not built ({error}); run `make build`, or reinstall"
        ) from None


def supported_isas() -> list[str]:
    """The builds that this CPU can run, best first."""
    return _module("portable").supported_isas()


class CpuBackend(Backend):
    def __init__(self, threads: int, isa: str = "auto") -> None:
        supported = supported_isas()
        self.isa = supported[0] if isa == "auto" else isa
        if self.isa not in supported:
            raise ConfigError(f"ATOMLIKE_CPU_ISA={isa}, but this CPU runs only {', '.join(supported)}")
        self.native = _module(self.isa)
        self.thread_pool = self.native.ThreadPool(threads)
        super().__init__(
            "cpu", {op: self.thread_pool.run_one for op in CALLS if op.name in self.native.ops()}
        )

    def program(self, calls: Sequence[Call]) -> Any:
        """The calls as native tasks, for `thread_pool.run(program, num_tokens)`."""
        return self.native.Program(tuple(calls))
