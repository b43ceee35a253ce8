"""Warm passes, rounds, and the cells of the KV tiers. Nothing here depends on a timing."""

import itertools
import json
import math
import os
import subprocess

import numpy as np
import pytest
from msgspec.structs import replace

from atomlike.bench.cell import Bound, Gates, load_cells
from atomlike.bench.gates import judge
from atomlike.bench.paired import turn_orders
from atomlike.bench.results import CellResult, Run
from atomlike.bench.tiers import drop_from_page_cache
from atomlike.bench.variant import RunningVariant
from atomlike.bench.vocabulary import Vocabulary
from atomlike.bench.workloads import make_conversations, make_warmups
from atomlike.deploy.fit import RoleFit
from atomlike.deploy.recipe import load_recipe
from atomlike.errors import ConfigError
from tests.bench.conftest import WORKLOAD
from tests.deploy.recipes import DYNAMO, R1, SINGLE, edited
from tests.dynamo.fleet import need_dynamo
from tests.support.checkpoints import tiny
from tests.support.network import only_loopback
from tests.support.processes import ROOT

CELLS = ROOT / "ci/cpu-tiers.yaml"


def paired_gate(cost, rounds):
    """A machine whose speed drifts by tens of percent, with 4% of noise in each turn."""
    rng = np.random.default_rng(1)
    drift = 100 * rng.lognormal(0, 0.3, rounds)
    runs = [
        Run(
            variant=variant,
            concurrency=1,
            figures={"error_rate": 0},
            rounds={"mean_e2el_ms": (drift * factor * rng.lognormal(0, 0.04, rounds)).tolist()},
        )
        for variant, factor in (("off", 1), ("on", 1 + cost))
    ]
    result = CellResult(name="cell", variants={"off": "", "on": ""}, runs=runs)
    return list(judge(Gates(ratios=[Bound(figure="mean_e2el_ms", max=1.03)]), result))[-1]


def test_rounds_resolve_three_percent_under_drift_and_too_few_do_not_pass():
    assert [paired_gate(cost, 84).status for cost in (0, 0.01, 0.03, 0.05)] == ["passed"] * 2 + ["failed"] * 2
    unsure = paired_gate(0.01, 8)
    assert unsure.status == "failed" and float(unsure.detail.split()[4]) < 1.03
    assert "not above zero" in paired_gate(-1, 8).detail


def test_no_round_repeats_a_prompt_of_another_or_of_the_warm_up():
    _, saving, _ = load_cells([CELLS])
    words = Vocabulary(range(1000))
    drawn = [make_conversations(saving.workload(1, number), words)[0] for number in range(saving.spec.rounds)]
    drawn += make_warmups(saving.workload(1), words, like=drawn[0].turns[0])
    assert len({tuple(each.turns[0].passages[0].content[:16]) for each in drawn}) == len(drawn) == 110


def test_the_saving_cells_request_waits_for_no_lookup():
    """Otherwise its latency would span more steps than the control's."""
    _, saving, _ = load_cells([CELLS])
    tiers = saving.recipes["saving"].tiers("unified")
    assert (tiers.tiers, tiers.save, tiers.load) == (["host", "disk"], True, False)


def test_the_trace_cells_pool_is_a_tenth_of_the_working_set_and_its_tiers_are_bounded(tmp_path):
    *others, trace = load_cells([CELLS], tmp_path / "trace.jsonl")
    assert [cell.spec.workload.dataset_path for cell in others] == [None, None]
    assert trace.spec.workload.dataset_path == str(tmp_path / "trace.jsonl")
    working_set = 38_000  # blocks
    for variant in "host", "host-and-disk":
        fit, tiers = RoleFit(trace.recipes[variant], "unified"), trace.recipes[variant].tiers("unified")
        largest = max(tiers.host_gib, tiers.disk_gib if tiers.disk_path else 0) * 2**30
        assert fit.sizes.groups[0].blocks == working_set / 10
        assert largest / fit.transfer_bytes(16) == pytest.approx(0.6 * working_set, rel=0.01)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("rounds: 108", "rounds: 3", "cells.1.rounds: expected 1, or at least 8"),
        (
            "host: {tiers: {host-gib: 1}}",
            "host: {router: {kind: dynamo}}",
            "warm-pass: .*Dynamo's workers lack",
        ),
        ("host: {tiers: {host-gib: 1}}", "host: {tiers: {disk-gib: 1}}", "variants.host: disk_gib needs"),
    ],
)
def test_a_mistake_is_reported(tmp_path, old, new, message):
    recipes = [("../recipes", str(ROOT / "recipes"))] * 3
    with pytest.raises(ConfigError, match=message):
        load_cells([edited(CELLS, tmp_path, *recipes, (old, new))])


@pytest.mark.parametrize("count", [2, 3, 4, 5])
def test_each_variant_takes_each_place_in_turn(count):
    orders = list(itertools.islice(turn_orders(range(count)), math.factorial(count)))
    assert len(set(map(tuple, orders))) == len(orders)
    for start in range(0, len(orders), count):
        for place in zip(*orders[start : start + count], strict=True):
            assert sorted(place) == list(range(count))


def test_a_variant_can_take_back_or_replace_its_recipes_tiers(tmp_path):
    variants = {
        "kept": {},
        "none": {"flags": {"kv-offload-config": None}},
        "atoms": {"flags": {"kv-transfer-config": {"kv_connector": "offload", "host_gib": 3}}},
    }
    cell = {"name": "c", "recipe": str(DYNAMO), "variants": variants, "concurrency": [1], "workload": {}}
    (tmp_path / "cells.yaml").write_text(json.dumps({"version": 1, "cells": [cell]}))
    [loaded] = load_cells([tmp_path / "cells.yaml"])
    assert [recipe.tiers("unified").host_gib for recipe in loaded.recipes.values()] == [1, 0, 3]


def test_variants_cannot_take_turns_on_the_same_gpus(run_cell, capsys):
    with pytest.raises(FileNotFoundError):  # No result is written.
        run_cell(recipe=str(R1), rehearse=False, rounds=8, variants={"a": {}, "b": {}})
    assert "cannot share GPUs" in capsys.readouterr().err


def test_a_disk_tiers_files_leave_the_page_cache(tmp_path):
    if subprocess.check_output(["stat", "-fc%T", tmp_path]).strip() in (b"tmpfs", b"ramfs"):
        pytest.skip("this folder is in memory")

    def cached_pages():
        return int(subprocess.check_output(["fincore", "--noheadings", "--output=PAGES", block]))

    block = tmp_path / "a/b/block.kv"
    block.parent.mkdir(parents=True)
    block.write_bytes(os.urandom(1 << 20))
    recipe = load_recipe(SINGLE)
    role = replace(recipe.roles["unified"], tiers={"disk_path": str(tmp_path)})
    assert cached_pages()
    drop_from_page_cache(replace(recipe, roles={"unified": role}))
    assert not cached_pages()


@pytest.mark.slow
def test_after_a_warm_pass_only_a_tier_has_the_prompts_and_variants_take_turns(
    run_cell, tmp_path, monkeypatch
):
    turns, measure = [], RunningVariant.measure
    monkeypatch.setattr(RunningVariant, "measure", lambda *a: turns.append(a[0].name) or measure(*a))
    monkeypatch.setattr("atomlike.bench.cell._MIN_ROUNDS", 2)
    (tmp_path / "kv").mkdir()
    (tmp_path / "kv/mine").touch()
    tiers = {"host-gib": 0.1, "disk-path": str(tmp_path / "kv"), "min-load-tokens": 0}
    result, failed = run_cell(
        rehearse=False,
        overrides={"model": {"name": str(tiny("llama"))}, "flags": {"threads": 1}},
        variants={"none": {}, "tiers": {"tiers": tiers}},
        warm_pass=True,
        rounds=2,
        workload=WORKLOAD | {"random-input-len": 40, "token-ids": True},
        gates={
            "bounds": [{"figure": "kv_tier_loaded_tokens", "min": 1}],
            "ratios": [{"figure": "total_output_tokens", "min": 1, "max": 1}],
        },
    )
    assert turns == ["none", "tiers", "tiers", "none"]
    assert failed == {("bound", "none, concurrency 2")}
    none, tiered = (run["figures"] for run in result["runs"])
    assert (none["total_cached_tokens"], none["completed"]) == (0, 8)
    assert tiered["total_cached_tokens"] == tiered["kv_tier_loaded_tokens"] == 8 * 32
    assert tiered["kv_tier_loaded_bytes"] == tiered["kv_host_loaded_bytes"] > 0
    assert result["runs"][1]["rounds"] == {"total_output_tokens": [16, 16]}
    assert [path.name for path in (tmp_path / "kv").iterdir()] == ["mine"]
    tables = (tmp_path / "out/cell.md").read_text()
    assert "KV tiers:" in tables and "1 (90% interval 1 to 1, 2 rounds)" in tables


@pytest.mark.slow
def test_a_cell_runs_behind_dynamos_frontend(run_cell, tmp_path, monkeypatch):
    need_dynamo()
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("DYN_GRACEFUL_SHUTDOWN_GRACE_PERIOD_SECS", "0")
    with only_loopback():
        result, failed = run_cell(recipe=str(DYNAMO), gates={"mono": True})
    assert (result["status"], failed) == ("passed", set()), json.dumps(result["gates"])
    [run] = result["runs"]
    assert run["figures"]["total_output_tokens"] == 16 and run["figures"]["kv_host_saved_bytes"] is not None
