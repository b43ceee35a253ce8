"""Runs this machine's kernels and mono at a model's shapes, and checks their results."""

from collections.abc import Iterator

import torch

from atomlike import envs
from atomlike.config import EngineConfig
from atomlike.doctor.bandwidth import copy_bandwidth, speeds_of, time_on_gpu
from atomlike.doctor.dummy_model import DummyModel
from atomlike.doctor.finding import Finding
from atomlike.mono.admission import mono_refusals
from atomlike.mono.compare import distance
from atomlike.mono.program import Program
from atomlike.ops.device import acting_as
from atomlike.ops.guard import guard
from atomlike.worker.mono_runner import runtime_for

_MAX_TOKENS = {"cpu": 48, "cuda": 16384}
_MONO_TOLERANCE = 16  # in units of the activation dtype's epsilon, which several layers add up


def check_ops(model: DummyModel) -> Iterator[Finding]:
    """Compares each op with the reference back end, as a server does at start-up. A GPU also times it."""
    ops, recorded = model.ops, model.calls()
    verdicts = guard(ops, recorded, _MAX_TOKENS[acting_as(ops.device)])
    speeds = (
        speeds_of(ops, recorded, time_on_gpu, copy_bandwidth(ops.device)) if ops.device.type == "cuda" else {}
    )
    for verdict in verdicts:
        backends = ", ".join(f"{name} (error {error:.0e})" for name, error in verdict.errors.items())
        detail = "; ".join(filter(None, (backends, verdict.reason, speeds.get(verdict.op))))
        if verdict.dropped:
            slow = "reference" in verdict.errors
            fix = "a server makes the same swap; report this table to have the kernel mended"
            yield Finding(verdict.op, "problem" if slow else "note", detail, fix)
        else:
            yield Finding(verdict.op, "ok", detail)


def check_mono(model: DummyModel, config: EngineConfig, dtype: str) -> Finding:
    """Compares the logits of one decode step on mono with those of the standard path."""
    ops, runtime = model.ops, runtime_for(model.ops)
    if envs.MONO_ENABLE.get() == "0":
        return Finding("mono", "note", "off: ATOMLIKE_MONO_ENABLE=0", "unset it")
    if runtime is None:
        return Finding(
            "mono", "note", "off: the reference back end has no resident kernels", "unset ATOMLIKE_BACKEND"
        )
    refusals = mono_refusals(model.decoder.spec.mono, config, acting_as(ops.device), dtype)
    if reason := next((reason for refused, reason in refusals if refused), None) or runtime.refusal():
        return Finding(
            "mono", "note", f"off: {reason}", "remove that cause; the standard path serves meanwhile"
        )
    fix = "set ATOMLIKE_MONO_ENABLE=0, and report this table"
    try:
        program = Program(runtime, ops, model.decode)
        difference = distance(ops, program, model.rows, model.decode, logits=True)
    except Exception as error:  # A compiler or a driver may raise any type.
        return Finding("mono", "problem", f"failed with {type(error).__name__}: {error}", fix)
    if runtime.failed():
        return Finding("mono", "problem", "a wait timed out", "stop other work on this GPU, or " + fix)
    if difference > max(1e-3, _MONO_TOLERANCE * torch.finfo(ops.dtype).eps):
        return Finding("mono", "problem", f"its logits are off by {difference:.2g}", fix)
    return Finding("mono", "ok", f"agrees with the standard path (error {difference:.0e})")
