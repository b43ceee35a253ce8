"""The start-up guard: compare each chosen kernel with the reference, at the model's own shapes.

This happens before any request is served. It is also the first use of every kernel, so it compiles them.
"""

import logging
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace

import torch
from torch import Tensor

from atomlike.errors import last_line
from atomlike.ops import calls as op
from atomlike.ops.backend import Backend
from atomlike.ops.calls import Call
from atomlike.ops.cpu.layout import PanelWeight
from atomlike.ops.ops import Ops
from atomlike.ops.probes import cache_contents, caches_of, distinct, probes
from atomlike.ops.reference import REFERENCE
from atomlike.ops.weights import Weight

_PROGRESS_S = 10

logger = logging.getLogger(__name__)


@dataclass
class GuardResult:
    """What the guard found for one op."""

    op: str
    errors: dict[str, float] = field(default_factory=dict)  # each back end in use, and its worst row's error
    dropped: dict[str, str] = field(default_factory=dict)  # each back end taken out of use, and why
    declined: list[str] = field(default_factory=list)  # preferred back ends that take none of these calls
    partial: bool = False  # some probe did not fit in memory

    @property
    def reason(self) -> str:
        notes = [f"{name} {why}" for name, why in self.dropped.items()]
        notes += [f"{name} does not take these shapes or types" for name in self.declined]
        notes += ["not checked at every size, for want of memory"] * self.partial
        return "; ".join(notes) or "first choice"


def guard(ops: Ops, calls: Sequence[Call], max_num_tokens: int = 16384) -> list[GuardResult]:
    """Remove from `ops.choices` each kernel that fails or disagrees. The caches are left as they were."""
    recorded, results = distinct(calls), dict[type[Call], GuardResult]()
    reported = time.monotonic()
    for index, call in enumerate(recorded):
        results.setdefault(type(call), GuardResult(call.name))
        if time.monotonic() - reported > _PROGRESS_S:
            reported = time.monotonic()
            logger.info(
                "compiling and checking kernels: %d of %d done, now %s", index, len(recorded), call.name
            )
        same_op = [earlier for earlier in recorded[:index] if type(earlier) is type(call)]
        # Once a back end is dropped, its successor must also pass the shapes that went before.
        if not _passes(ops, call, results[type(call)], max_num_tokens):
            while not all(
                _passes(ops, each, results[type(call)], max_num_tokens) for each in (call, *same_op)
            ):
                continue
    for kind, result in results.items():
        names = [backend.name for backend in ops.choices[kind]]
        result.declined = names[: min(map(names.index, result.errors))]
        logger.info("%s runs on %s (%s)", result.op, " and ".join(result.errors), result.reason)
    return list(results.values())


def _passes(ops: Ops, call: Call, result: GuardResult, max_num_tokens: int) -> bool:
    """Run the probes of `call`. If one fails, drop the back end at fault and return False."""
    for probe in probes(call, max_num_tokens):
        for backend in ops.choices[type(call)]:
            try:
                if not backend.accepts(probe):
                    continue
                error = 0.0 if backend is REFERENCE else _error(backend, probe)
            except torch.OutOfMemoryError:
                logger.warning("%s: too little memory is free to check %s", call.name, backend.name)
                error, result.partial = 0.0, True
            except Exception as failure:
                why = f"failed with {type(failure).__name__}: {last_line(failure)}"
                return _drop(ops, backend, call, result, why)
            if error > tolerance(probe, ops.dtype):
                return _drop(ops, backend, call, result, f"is off by {error:.2g} at {probe.num_rows} rows")
            result.errors[backend.name] = max(error, result.errors.get(backend.name, 0.0))
            break
    return True


def _drop(ops: Ops, backend: Backend, call: Call, result: GuardResult, why: str) -> bool:
    ops.choices[type(call)].remove(backend)
    result.errors.pop(backend.name, None)
    result.dropped[backend.name] = why
    logger.warning(
        "%s: %s %s; %s takes its place", call.name, backend.name, why, ops.choices[type(call)][0].name
    )
    return False


def weights_of(call: Call) -> list[Weight]:
    return [value for each in fields(call) if isinstance(value := getattr(call, each.name), Weight)]


def tolerance(call: Call, dtype: torch.dtype) -> float:
    """The largest `row_error` that rounding explains. Some weights have their activations rounded too."""
    if any(weight.rounding(call.num_rows) for weight in weights_of(call)):
        return 0.15  # a library may round to the same format with other scales, and so to other values
    if any(isinstance(weight, PanelWeight) and weight.inputs != "float32" for weight in weights_of(call)):
        return 0.04
    stored = [cache.dtype for name, cache in caches_of(call).items() if name in call.writes]
    return max(1e-3, 4 * torch.finfo(dtype).eps, *(torch.finfo(each).eps / 2 for each in stored))


def row_error(actual: Tensor, expected: Tensor) -> float:
    """The largest L2 error of any row, relative to the expected row's norm, or the mean norm if larger."""
    if not actual.is_floating_point():
        return 0.0 if torch.equal(actual, expected) else math.inf
    actual, expected = (x.float().reshape(len(x), -1) for x in (actual, expected))
    lengths = expected.norm(dim=1)
    errors = (actual - expected).norm(dim=1) / lengths.maximum(lengths.mean()).clamp(min=1e-30)
    return float(errors.nan_to_num(math.inf, math.inf).max())


@contextmanager
def filled(probe: Call) -> Iterator[None]:
    """Fill the probe's caches with random values, and restore their contents on exit."""
    saved = [(cache, cache.clone()) for cache in caches_of(probe).values()]
    try:
        for (cache, _), values in zip(saved, cache_contents(probe).values(), strict=True):
            cache.copy_(values.to(cache.dtype))
        yield
    finally:
        for cache, contents in saved:
            cache.copy_(contents)


def _outputs(call: Call) -> list[Tensor]:
    if isinstance(call, op.SelectExperts):  # the order of a row's choices does not matter
        ids, order = call.ids.sort()
        return [ids, call.weights.gather(1, order)]
    outputs = {name: output for name in call.writes if (output := getattr(call, name)) is not None}
    if "records" in outputs:  # they are copies of inputs, so their bytes must be equal
        outputs["records"] = outputs["records"].view(torch.uint8)
    if "scores" in outputs:  # an indexer's are exact, and may be infinite. Adding zero makes -0.0 positive.
        outputs["scores"] = (outputs["scores"] + 0.0).view(torch.int32)
    return list(outputs.values())


def _error(backend: Backend, probe: Call) -> float:
    with filled(probe):
        written = {name: getattr(probe, name) for name in probe.writes}
        expected = replace(probe, **{name: x.clone() for name, x in written.items() if x is not None})
        REFERENCE.kernels[type(probe)](expected)
        for name, x in written.items():
            if x is not None and name not in caches_of(probe):
                x.fill_(math.nan if x.is_floating_point() else -7)  # so that a skipped row shows
        backend.kernels[type(probe)](probe)
        return max(map(row_error, _outputs(probe), _outputs(expected)))
