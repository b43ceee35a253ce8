"""Finds what the standard path launches for a call, by running its back end on the meta device.

Triton launches, torch's own kernels and AITER's are intercepted there. So a copy that an adapter makes is
charged without being declared anywhere.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from atomlike.costs.kernels import STAND_INS, collectives, work_of
from atomlike.costs.step import Step
from atomlike.costs.work import Flops, Peaks, Work, nbytes, rate_of
from atomlike.ops import aiter, calls, triton
from atomlike.ops.aiter.shared import STAND_IN
from atomlike.ops.backend import Backend
from atomlike.ops.select import gpu_ops
from atomlike.ops.triton.cards import CARDS, PLANNED_CARD
from atomlike.ops.triton.launch import LISTENER, Launch
from atomlike.worker.sizing import cache_dtype

_ATEN = torch.ops.aten
_OVERWRITING = (_ATEN.copy_, _ATEN.zero_, _ATEN.fill_)  # these do not read their first argument


@dataclass(frozen=True)
class Charge:
    """The time of one launch, or of one stage of mono."""

    kernel: str
    seconds: float
    library: bool = False  # whether it is a library's kernel, which counts as ideal


class _Names:
    """Stands in for one of AITER's enumerations, whose values change no cost."""

    def __getattr__(self, name: str) -> str:
        return name


class _TorchKernels(TorchDispatchMode):
    def __init__(self, charge: Callable[[str, Work], None]) -> None:
        super().__init__()
        self._charge = charge

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = op(*args, **(kwargs or {})), op.overloadpacket.__name__
        if not (op.is_view or "empty" in name or name == "_unsafe_view"):
            flops = Flops()
            if op.overloadpacket in (_ATEN.mm, _ATEN.addmm, _ATEN.bmm):
                flops = Flops({rate_of(args[-1].dtype): 2.0 * result.numel() * args[-1].shape[-2]})
            read = nbytes(args[1:] if op.overloadpacket in _OVERWRITING else args)
            self._charge(f"torch {name.strip('_')}", Work(read, nbytes(result), flops))
        return result


class StandardPath:
    """The back ends of the recipes' image, on one architecture."""

    def __init__(self, arch: str, peaks: Peaks, dtype: torch.dtype, *, with_aiter: bool, mono: bool) -> None:
        self._arch, self._peaks = arch, peaks
        planned = Backend("triton", dict.fromkeys(triton.TRITON.kernels, self._plan), triton.TRITON.accepts)
        backends = [aiter.backend(), planned] if with_aiter else [planned]
        self.ops = gpu_ops(torch.device("meta"), dtype, arch, backends, mono=mono)

    def _plan(self, call: calls.Call) -> None:
        for each in triton.launches_for(call, CARDS[self._arch]):
            each()

    def charges(self, call: calls.Call, step: Step) -> list[Charge]:
        if isinstance(call, calls.Collective) and not triton.TRITON.accepts(call):
            exchanges, copies = collectives.through_rccl(call)
            copying = [Charge("torch copy", self._peaks.seconds(copy)) for copy in copies]
            return copying + [Charge("RCCL", self._peaks.seconds(each), library=True) for each in exchanges]
        # The first run derives what a server derives from the weights once, in its warm-up.
        for _ in range(2):
            with self._listening(call, step) as charges:
                self.ops.run(call)
        return charges

    @contextmanager
    def _listening(self, call: calls.Call, step: Step) -> Iterator[list[Charge]]:
        charges, peaks = list[Charge](), self._peaks

        def launched(launch: Launch) -> None:
            work = work_of(launch, step)
            charges.append(
                Charge(launch.kernel.__name__, peaks.seconds(work) / peaks.share(work, launch.grid))
            )

        def torch_ran(name: str, work: Work) -> None:
            charges.append(Charge(name, peaks.seconds(work), library=work.flops.total > 0))

        def aiter_ran(name: str, *args: Any, **options: Any) -> Any:
            work, result = STAND_INS[name](call, step, *args, **options)
            if seconds := peaks.seconds(work):  # a look-up in one of its tables launches nothing
                charges.append(Charge(f"AITER {name.rpartition('.')[2]}", seconds, library=True))
            return result

        def find(name: str) -> Any:
            if name == "dtypes":
                return SimpleNamespace(fp8=getattr(torch, cache_dtype("fp8", "", self._arch)))
            if name.rpartition(".")[2][0].isupper():
                return _Names()
            if name not in STAND_INS:
                raise NotImplementedError(f"AITER's {name} has no stand-in in atomlike/costs/kernels")
            return partial(aiter_ran, name)

        listener, stand_in = LISTENER.set(launched), STAND_IN.set(find)
        card = PLANNED_CARD.set(CARDS[self._arch])
        try:
            with _TorchKernels(torch_ran):
                yield charges
        finally:
            LISTENER.reset(listener)
            STAND_IN.reset(stand_in)
            PLANNED_CARD.reset(card)
