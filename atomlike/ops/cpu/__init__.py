"""The C++ kernels in csrc/, on a pool of long-lived threads."""

import importlib
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from atomlike.errors import ConfigError
from atomlike.ops.backend import Backend
from atomlike.ops.calls import CALLS, COLLECTIVES, Call, Collective, ProcessGroup
from atomlike.ops.cpu.collectives import Mailboxes, NativeCollective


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
        self._mailboxes: dict[ProcessGroup, Mailboxes] = {}
        kernels = {op: self.thread_pool.run_one for op in CALLS if op.name in self.native.ops()}
        kernels |= dict.fromkeys(COLLECTIVES, self._run_collective)
        super().__init__("cpu", kernels, self._accepts, connect=self._connect)

    def _connect(self, group: ProcessGroup) -> None:
        if group.peers:
            self._mailboxes[group] = Mailboxes(group.rank, group.peers)

    def _accepts(self, call: Call) -> bool:
        return not isinstance(call, Collective) or call.group in self._mailboxes

    def _as_native(self, call: Call) -> object:
        if isinstance(call, Collective):
            return NativeCollective(call.name, call.x, call.out, self._mailboxes[call.group])
        return call

    def _run_collective(self, call: Call) -> None:
        self.thread_pool.run_one(self._as_native(call))

    def program(self, calls: Sequence[Call]) -> Any:
        """The calls as native tasks, for `thread_pool.run(program, num_tokens)`."""
        return self.native.Program(tuple(map(self._as_native, calls)))
