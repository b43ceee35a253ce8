"""Cells against real servers."""

import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from atomlike.cli import main
from tests.bench.conftest import WORKLOAD
from tests.deploy.recipes import PAIR
from tests.support.processes import ROOT, wait_until


def test_gates_fail_for_the_variant_that_deserves_it(run_cell, tmp_path):
    result, failed = run_cell(
        "--record",
        variants={"good": {}, "bad": {"switches": {"MONO_ENABLE": 0}, "flags": {"max-model-len": 32}}},
        workload=WORKLOAD | {"dataset-name": "agentic", "agentic-turns": 2},  # second turns are too long
        gates={"mono": True, "ratios": [{"figure": "total_output_tokens", "min": 1}], "baseline": {}},
    )
    assert failed == {(gate, "bad, concurrency 2") for gate in ("error rate", "mono", "ratio")}
    assert [run["figures"]["error_rate"] for run in result["runs"]] == [0, 0.5]
    assert not (tmp_path / "baselines").exists()
    assert "| bad | max_model_len=32 MONO_ENABLE=0 |" in (tmp_path / "out/cell.md").read_text()
    assert (tmp_path / "out/cell.png").read_bytes().startswith(b"\x89PNG")


def test_a_server_that_does_not_start_fails_its_cell(run_cell, tmp_path):
    result, _ = run_cell(rehearse=False, overrides={"model": {"name": str(tmp_path / "nothing")}})
    assert result["status"] == "failed" and "is not a folder" in result["reason"]


@pytest.mark.slow
def test_a_server_that_dies_fails_its_cell_and_is_not_restarted(run_cell, tmp_path):
    def log():
        return "".join(path.read_text() for path in tmp_path.glob("out/*.log"))

    def kill_prefill():
        wait_until(lambda: "router is healthy" in log(), "the router", 300)
        os.kill(int(re.findall(r"prefill-0 started with pid (\d+)", log())[0]), signal.SIGKILL)

    with ThreadPoolExecutor() as pool:
        killing = pool.submit(kill_prefill)
        result, _ = run_cell(recipe=str(PAIR), workload=WORKLOAD | {"num-prompts": 2000})
        killing.result()
    assert result["status"] == "failed" and "prefill-0 exited with status -9" in result["reason"]


def test_a_missing_trace_is_found_before_any_server_starts(run_cell, tmp_path):
    result, _ = run_cell(workload={"dataset-name": "mooncake", "dataset-path": "absent.jsonl"})
    assert result["status"] == "failed" and str(tmp_path / "absent.jsonl") in result["reason"]
    assert not list(tmp_path.glob("out/*.log"))


@pytest.mark.slow
def test_a_recorded_baseline_is_held_against_the_next_run(run_cell, tmp_path):
    result, _ = run_cell("--record", gates={"baseline": {}}, decode_load=2)
    assert result["status"] == "passed"
    baseline = json.loads((tmp_path / "baselines/cell.json").read_text())
    baseline["runs"][0]["figures"]["output_throughput"] *= 1e6
    (tmp_path / "baselines/cell.json").write_text(json.dumps(baseline))
    result, failed = run_cell(gates={"baseline": {}}, decode_load=2)
    assert failed == {("baseline", "default, concurrency 2")}
    assert any(
        g["status"] == "failed" and g["detail"].startswith("output_throughput") for g in result["gates"]
    )


@pytest.mark.slow
def test_gsm8k_is_scored_by_lm_eval(run_cell, tmp_path):
    if not os.environ.get("CI"):
        pytest.importorskip("lm_eval")
    answers = {712: 712, 385: 385, 946: 946, 208: 208, 551: 17}  # a small model gets all but the last
    problems = [
        {"question": f"Tom has {n} hats. How many?", "answer": f"#### {a}"} for n, a in answers.items()
    ]
    (tmp_path / "hats.jsonl").write_text("\n".join(map(json.dumps, problems)))
    gate = {"min": 0.94, "data": "hats.jsonl", "shots": 3, "max-tokens": 8}
    result, failed = run_cell(rehearse=False, gates={"gsm8k": gate})
    assert (result["reason"], result["gsm8k"], failed) == ("", {"default": 0.8}, {("gsm8k", "default")})


@pytest.mark.slow
def test_the_smoke_cell_passes(tmp_path):
    assert main(["cells", "run", str(ROOT / "ci/cpu-smoke.yaml"), "--out", str(tmp_path)]) == 0
    result = json.loads((tmp_path / "cpu-smoke.json").read_text())
    assert {gate["gate"] for gate in result["gates"]} == {"error rate", "mono", "bound"}
    assert all(run["figures"]["landed_to_first_token_ms"] is not None for run in result["runs"])
    assert main(["cells", "report", str(tmp_path)]) == 0


def test_a_policy_needs_a_router(run_cell, capsys):
    with pytest.raises(FileNotFoundError):  # No result is written.
        run_cell(variants={"a": {"router": {"policy": "round-robin"}}})
    assert "variants.a.router: the recipe has one server" in capsys.readouterr().err


@pytest.mark.slow
def test_a_cell_compares_router_policies_on_a_sharegpt_file(run_cell, tmp_path):
    turns = [{"value": "where is the nearest harbour " * 3}, {"value": "it is to the north of here"}]
    (tmp_path / "chats.json").write_text(json.dumps([{"conversations": turns}]))
    result, failed = run_cell(
        recipe=str(PAIR),
        variants={name: {"router": {"policy": name}} for name in ("round_robin", "prefix_affinity")},
        workload={"dataset-name": "sharegpt", "dataset-path": "chats.json", "goodput": "e2el:1e6"},
        concurrency=1,
        gates={"bounds": [{"figure": "good_share", "min": 1}, {"figure": "completed", "min": 10, "max": 10}]},
    )
    assert (result["status"], failed) == ("passed", set())
    for name in result["variants"]:
        assert f"policy {name}" in (tmp_path / f"out/cell.{name}.log").read_text()
    table = (tmp_path / "out/cell.md").read_text()
    assert "| policy=prefix_affinity |" in table and "goodput, requests/s" in table
