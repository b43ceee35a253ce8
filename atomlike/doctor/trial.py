"""Try this machine's kernels, and mono, at a model's shapes."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch

from atomlike import envs
from atomlike.config import EngineConfig
from atomlike.doctor.findings import Finding
from atomlike.doctor.sketch import Sketch
from atomlike.mono.admission import mono_refusals
from atomlike.mono.compare import distance
from atomlike.mono.program import Program
from atomlike.ops import calls
from atomlike.ops.calls import Call
from atomlike.ops.device import acting_as
from atomlike.ops.guard import guard, weights_of
from atomlike.ops.ops import Ops
from atomlike.ops.probes import CACHES, distinct, probes
from atomlike.ops.record import operands
from atomlike.worker.mono_runner import runtime_for

_MOST_ROWS = {"cpu": 48, "cuda": 16384}
_MONO_TOLERANCE = 16  # roundings of the activations' type, after several layers
_COPY_BYTES = 1 << 30  # well over the last cache


def check_ops(model: Sketch) -> Iterator[Finding]:
    ops, recorded = model.ops, model.calls()
    verdicts = guard(ops, recorded, _MOST_ROWS[acting_as(ops.device)])
    speeds = (
        speeds_of(ops, recorded, _time_on_gpu, copy_bandwidth(ops.device))
        if ops.device.type == "cuda"
        else {}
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


def check_mono(model: Sketch, config: EngineConfig, dtype: str) -> Finding:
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
    except Exception as error:  # whatever a compiler or a driver raises
        return Finding("mono", "problem", f"failed with {type(error).__name__}: {error}", fix)
    if runtime.failed():
        return Finding("mono", "problem", "a wait timed out", "stop other work on this GPU, or " + fix)
    if difference > max(1e-3, _MONO_TOLERANCE * torch.finfo(ops.dtype).eps):
        return Finding("mono", "problem", f"its logits are off by {difference:.2g}", fix)
    return Finding("mono", "ok", f"agrees with the standard path (error {difference:.0e})")


def bytes_moved(call: Call) -> int:
    """The least that a decode call must read and write."""
    caches = [getattr(call, name, None) for name in CACHES]
    total = sum(x.nbytes for x, _ in operands(call) if not any(x is cache for cache in caches))
    weights = sum(weight.nbytes for weight in weights_of(call))
    match call:
        case calls.Embed():
            return total + weights // call.weight.n * len(call.ids)
        case calls.FusedMoE():
            return total + weights // len(call.down.data) * len(call.ids.unique())
        case calls.Attend():
            entry = call.k_cache[0, 0].nbytes
            entry += 0 if call.v_cache.data_ptr() == call.k_cache.data_ptr() else call.v_cache[0, 0].nbytes
            return total + entry * int(call.pages.lengths.clamp(max=call.window or 2**30).sum())
        case calls.CausalConv1d() | calls.GatedDeltaRule():
            return total + call.cache[0].nbytes * int(
                (call.states.reads >= 0).sum() + (call.states.writes >= 0).sum()
            )
    return total + weights


def speeds_of(
    ops: Ops, recorded: Sequence[Call], seconds: Callable[[Callable[[], object]], float], ceiling: float
) -> dict[str, str]:
    """Each op's time in the decode call that moves the most bytes, against `ceiling` bytes a second."""
    decodes = sorted((next(probes(call, 1)) for call in distinct(recorded)), key=bytes_moved)
    speeds = {}
    for name, probe in {probe.name: probe for probe in decodes}.items():
        taken = seconds(partial(ops.run, probe))
        rate = bytes_moved(probe) / taken
        speeds[name] = (
            f"{taken * 1e6:.1f} us, {rate / 1e9:.0f} GB/s, {rate / ceiling:.0%} of {ceiling / 1e9:.0f} GB/s"
        )
    return speeds


def _time_on_gpu(work: Callable[[], object]) -> float:
    from triton.testing import do_bench  # empties the cache before each run

    return do_bench(work, return_mode="median") / 1e3


def copy_bandwidth(device: torch.device) -> float:
    """Bytes a second that a plain copy reads and writes."""
    source, target = torch.zeros(2, _COPY_BYTES // 4, device=device)
    return 2 * _COPY_BYTES / _time_on_gpu(partial(target.copy_, source))
