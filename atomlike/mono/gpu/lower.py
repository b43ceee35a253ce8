"""Lowers a segment's calls to stages (see stage.py)."""

from collections.abc import Sequence

from atomlike.mono.gpu import matmuls, standard_kernels
from atomlike.mono.gpu.stage import Stage, storage
from atomlike.mono.gpu.target import MAX_ROWS, Target
from atomlike.ops import calls

_LAUNCHED = (*calls.COLLECTIVES, calls.Sample, calls.LogSumExp)


def takes(call: calls.Call) -> bool:
    """Whether a call can be resident."""
    if isinstance(call, calls.Attend):
        # A latent cache's tiles need more registers than a workgroup of the shared grid has.
        k, v = call.k_cache, call.v_cache
        if (storage(k), k.storage_offset()) == (storage(v), v.storage_offset()):
            return False
    return not isinstance(call, _LAUNCHED) and len(getattr(call, call.writes[0])) <= MAX_ROWS


def lower(segment: Sequence[calls.Call], target: Target) -> list[Stage]:
    stages: list[Stage] = []
    pending = list(reversed(segment))
    while pending:
        call = pending.pop()
        if isinstance(call, calls.Linear | calls.HeadLinear):
            activate = pending.pop() if pending and matmuls.fuses(call, pending[-1]) else None
            assert activate is None or isinstance(activate, calls.Activate)
            stages += matmuls.linear(target, call, activate)
        elif isinstance(call, calls.FusedMoE):
            stages += matmuls.experts(target, call)
        else:
            stages += standard_kernels.stages(target, call)
    return stages
