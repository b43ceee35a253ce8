"""Adapters for AITER, AMD's kernel library. Each takes only the calls that AITER has a fitting kernel for."""

import importlib
import logging
from collections.abc import Callable
from functools import cache
from typing import Any

from atomlike.ops import calls
from atomlike.ops.aiter import build_lock, prebuilt
from atomlike.ops.backend import Backend

COMMIT = "e4048607a535ace3a2b51ded31b1c8c2d45c0879"  # whose source the adapters follow
INSTALL = "build it from github.com/ROCm/aiter, as the Dockerfile does"

logger = logging.getLogger(__name__)


@cache
def problem() -> str | None:
    """Why AITER cannot be used here."""
    try:
        build_lock.install()
        prebuilt.link_modules()
        aiter = importlib.import_module("aiter")
    except Exception as error:  # it looks for a GPU, and may compile, while it is imported
        missing = isinstance(error, ModuleNotFoundError) and error.name == "aiter"
        return "not installed" if missing else f"importing it failed: {type(error).__name__}: {error}"
    if not hasattr(aiter, "dtypes"):
        return (
            "the `aiter` that imports has no HIP kernels: it is PyPI's namesake, or AITER_TRITON_ONLY is set"
        )
    return None


def load() -> Backend | None:
    if reason := problem():
        logger.info("AITER is off: %s", reason)
        return None
    return backend()


def backend() -> Backend:
    """The adapters, whether or not AITER is there."""
    from atomlike.ops.aiter import attention, flash, hyper_connections, matmul, rowwise, shared, top_k

    adapters: dict[type[calls.Call], tuple[Callable[[Any], bool], Callable[[Any], None]]] = {
        calls.RMSNorm: (rowwise.takes_norm, rowwise.norm),
        calls.Activate: (rowwise.takes_activate, rowwise.activate),
        calls.AttentionResidual: (rowwise.takes_mix, rowwise.mix),
        calls.MixStreams: (hyper_connections.takes_mix_streams, hyper_connections.mix_streams),
        calls.SelectExperts: (rowwise.takes_route, rowwise.route),
        calls.RopeWrite: (attention.takes_rope_write, attention.rope_write),
        calls.Attend: (attention.takes_attend, attention.attend),
        calls.AttendExpanded: (flash.takes_expanded, flash.attend_expanded),
        calls.SelectEntries: (top_k.takes_select, top_k.select),
        calls.Linear: (matmul.takes_linear, matmul.linear),
        calls.FusedMoE: (matmul.takes_experts, matmul.experts),
    }
    kernels = {op: kernel for op, (_, kernel) in adapters.items()}
    return Backend("aiter", kernels, lambda call: adapters[type(call)][0](call), shared.derive_again)
