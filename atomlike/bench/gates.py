"""Checks a cell's result against its gates. A gate fails if a figure that it needs was not measured."""

from collections.abc import Iterator

from atomlike.bench.cell import Baseline, Bound, Gates
from atomlike.bench.paired import paired_ratio
from atomlike.bench.results import CellResult, GateResult, Run, Status

_THROUGHPUTS = ("output_throughput", "total_token_throughput")
_LATENCIES = ("mean_ttft_ms", "mean_tpot_ms")


def judge(gates: Gates, result: CellResult) -> Iterator[GateResult]:
    """Check every gate except the baseline, which `against_baseline` checks."""
    for run in result.runs:
        yield _error_rate(run, gates.error_rate)
        if gates.mono is True or run.variant in (gates.mono or ()):
            yield _mono(run)
        for bound in gates.bounds:
            if bound.variant in (None, run.variant):
                yield _within("bound", run.label, bound.figure, run.figures.get(bound.figure), bound)
        for bound in gates.ratios:
            if bound.variant in (None, run.variant) and run.variant != result.control:
                yield _against_control(result, run, bound)
    if gates.gsm8k is not None:
        for variant in result.variants:
            floor = Bound(figure="accuracy", min=gates.gsm8k.min)
            yield _within("gsm8k", variant, floor.figure, result.gsm8k.get(variant), floor)


def against_baseline(limits: Baseline, result: CellResult, baseline: CellResult) -> Iterator[GateResult]:
    for key, now in _conditions(result).items():
        if (then := _conditions(baseline)[key]) != now:
            yield GateResult(
                "baseline", key, "failed", f"was {then}, and is now {now}; record a new baseline"
            )
            return
    bounds = [Bound(figure=name, min=1 - limits.throughput_drop) for name in _THROUGHPUTS]
    bounds += [Bound(figure=name, max=1 + limits.latency_rise) for name in _LATENCIES]
    for run in result.runs:
        earlier = baseline.run(run.variant, run.concurrency)
        if earlier is None:
            yield GateResult(
                "baseline", run.label, "failed", "the baseline has no such run; record a new one"
            )
            continue
        then, now = _acceptance(baseline, run.variant), _acceptance(result, run.variant)
        if then != now:
            detail = f"acceptance was {then}, and is now {now}; record a new baseline"
            yield GateResult("baseline", run.label, "failed", detail)
            continue
        for bound in bounds:
            if run.figures.get(bound.figure) is None and earlier.figures.get(bound.figure) is None:
                continue  # Replies of one token have no TPOT.
            ratio = _ratio(run, earlier, bound.figure)
            yield _within("baseline", run.label, f"{bound.figure} over the baseline's", ratio, bound)


def _conditions(result: CellResult) -> dict[str, object]:
    """What must be the same for two results to be compared. The goodput limits do not change the load."""
    workload = {key: value for key, value in result.workload.items() if key != "goodput"}
    return {"model": result.model, "device": result.device, "workload": workload}


def _acceptance(result: CellResult, variant: str) -> str:
    length = result.forced_acceptance_length.get(variant)
    return "real" if length is None else f"forced to {length:g}"


def _error_rate(run: Run, most: float) -> GateResult:
    bound = Bound(figure="error_rate", max=most)
    gate_result = _within("error rate", run.label, bound.figure, run.figures.get(bound.figure), bound)
    gate_result.detail += "".join(
        f"; {count} of {reason}" for reason, count in list(run.failures.items())[:3]
    )
    return gate_result


def _mono(run: Run) -> GateResult:
    mono, standard = run.figures.get("mono_steps"), run.figures.get("standard_steps")
    detail = f"{mono} decode steps on mono, and {standard} on the standard path"
    return GateResult("mono", run.label, "passed" if mono and standard == 0 else "failed", detail)


def _against_control(result: CellResult, run: Run, bound: Bound) -> GateResult:
    control = result.run(result.control, run.concurrency)
    what = f"{bound.figure} over {result.control}'s"
    if not run.rounds:
        return _within("ratio", run.label, what, _ratio(run, control, bound.figure), bound)
    paired = paired_ratio(run, control, bound.figure)
    if paired is None:
        return GateResult("ratio", run.label, "failed", f"{what} was not above zero in every round")
    # A ratio that only may be within its limits does not pass, so noise cannot hide a cost.
    passed = _allows(bound, paired.low) and _allows(bound, paired.high)
    detail = f"{what} is {paired}; all of that interval must be {_limits(bound)}"
    return GateResult("ratio", run.label, "passed" if passed else "failed", detail)


def _ratio(run: Run, other: Run | None, figure: str) -> float | None:
    ours, theirs = run.figures.get(figure), other.figures.get(figure) if other else None
    return ours / theirs if ours is not None and theirs else None


def _within(gate: str, subject: str, what: str, value: float | None, bound: Bound) -> GateResult:
    if value is None:
        return GateResult(gate, subject, "failed", f"{what} was not measured")
    status: Status = "passed" if _allows(bound, value) else "failed"
    return GateResult(gate, subject, status, f"{what} is {value:.4g}; must be {_limits(bound)}")


def _allows(bound: Bound, value: float) -> bool:
    return (bound.min is None or value >= bound.min) and (bound.max is None or value <= bound.max)


def _limits(bound: Bound) -> str:
    limits = {"at least": bound.min, "at most": bound.max}
    return " and ".join(f"{words} {limit:g}" for words, limit in limits.items() if limit is not None)
