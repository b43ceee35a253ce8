"""Each gate passes on a good result, and fails when one figure is spoiled."""

import pytest

from atomlike.bench.cell import Baseline, Bound, Gates, Gsm8k
from atomlike.bench.gates import against_baseline, judge
from atomlike.bench.results import CellResult, Run
from atomlike.bench.scrape import server_figures

GOOD = {
    "error_rate": 0.0,
    "mono_steps": 90,
    "standard_steps": 0,
    "kv_load_failures": 0,
    "output_throughput": 100.0,
    "total_token_throughput": 500.0,
    "mean_ttft_ms": 50.0,
    "mean_tpot_ms": 10.0,
}
GATES = Gates(
    error_rate=0.01,
    mono=["new"],
    bounds=[Bound(figure="kv_load_failures", max=0)],
    ratios=[Bound(figure="output_throughput", min=1.1), Bound(figure="mean_ttft_ms", variant="new", max=1)],
    gsm8k=Gsm8k(min=0.94),
)


def result(score=0.94, **spoiled):
    control = GOOD | {"output_throughput": 90.0, "mono_steps": 0, "standard_steps": 90}
    return CellResult(
        name="cell",
        variants={"control": "", "new": "MONO_ENABLE=1"},
        runs=[
            Run(variant="control", concurrency=1, figures=control | {"output_throughput": 1.0}),
            Run(variant="control", concurrency=4, figures=control),
            Run(variant="new", concurrency=4, figures=GOOD | spoiled),
        ],
        gsm8k={"control": 0.95} | ({"new": score} if score else {}),
    )


def failed(verdicts):
    return [verdict.gate for verdict in verdicts if verdict.status != "passed"]


@pytest.mark.parametrize(
    ("spoiled", "gates"),
    [
        ({}, []),
        ({"error_rate": 0.01}, []),
        ({"error_rate": 0.011}, ["error rate"]),
        ({"standard_steps": 1}, ["mono"]),
        ({"mono_steps": 0}, ["mono"]),
        ({"mono_steps": None, "standard_steps": None}, ["mono"]),
        ({"kv_load_failures": 1}, ["bound"]),
        ({"kv_load_failures": None}, ["bound"]),
        ({"output_throughput": 98.0}, ["ratio"]),
        ({"mean_ttft_ms": 50.1}, ["ratio"]),
        ({"mean_ttft_ms": None}, ["ratio"]),
        ({"score": 0.939}, ["gsm8k"]),
        ({"score": None}, ["gsm8k"]),
    ],
)
def test_a_gate_fails_when_its_figure_is_wrong_or_missing(spoiled, gates):
    assert failed(judge(GATES, result(**spoiled))) == gates


@pytest.mark.parametrize(
    ("spoiled", "failures"),
    [
        ({"output_throughput": 95.1, "mean_ttft_ms": 54.9}, 0),
        ({"output_throughput": 300.0, "mean_tpot_ms": 1.0}, 0),
        ({"output_throughput": 94.9}, 1),
        ({"total_token_throughput": 474.0}, 1),
        ({"mean_ttft_ms": 55.1}, 1),
        ({"mean_tpot_ms": 11.1}, 1),
        ({"mean_tpot_ms": None}, 1),
    ],
)
def test_a_baseline_allows_five_per_cent_less_throughput_and_ten_more_latency(spoiled, failures):
    assert failed(against_baseline(Baseline(), result(**spoiled), result())) == ["baseline"] * failures


def test_a_baseline_of_something_else_is_no_baseline():
    other_workload, fewer_runs = result(), result()
    other_workload.workload = {"random_input_len": 8}
    fewer_runs.runs.pop()
    for baseline in other_workload, fewer_runs:
        assert failed(against_baseline(Baseline(), result(), baseline)) == ["baseline"]


@pytest.mark.parametrize(
    ("then", "now", "details"),
    [
        ({}, {"new": 3.0}, ["acceptance was real, and is now forced to 3"]),
        ({"new": 3.0}, {}, ["acceptance was forced to 3, and is now real"]),
        ({"new": 3.0}, {"new": 3.5}, ["acceptance was forced to 3, and is now forced to 3.5"]),
        ({"new": 3.0}, {"new": 3.0}, []),
    ],
)
def test_a_baseline_must_have_forced_the_same_acceptance(then, now, details):
    baseline, current = result(), result()
    baseline.forced_acceptance_length, current.forced_acceptance_length = then, now
    verdicts = against_baseline(Baseline(), current, baseline)
    assert [each.detail.partition(";")[0] for each in verdicts if each.status == "failed"] == details


def test_server_figures_leave_out_what_came_before():
    before = {"step_seconds_count": 10, "step_seconds_sum": 9, "decode_steps_total:standard": 3}
    after = before | {"step_seconds_count": 20, "step_seconds_sum": 9.4}
    after |= {"kv_landed_to_schedulable_seconds_count": 2, "kv_landed_to_schedulable_seconds_sum": 0.04}
    before |= {"spec_draft_tokens_total": 10, "spec_accepted_tokens_total": 10}
    after |= {"spec_draft_tokens_total": 50, "spec_accepted_tokens_total": 20}
    figures = server_figures(before, after)
    assert figures["acceptance_rate"] == 0.25
    assert (figures["step_ms"], figures["landed_to_schedulable_steps"]) == pytest.approx((40, 0.5))
    assert (figures["standard_steps"], figures["server_ttft_ms"]) == (0, None)
