import base64
import json
import os
import re
import subprocess

import pytest
import yaml

from atomlike.bench import plots
from atomlike.bench.cell import load_cells
from atomlike.bench.results import CellResult, GateResult, Run, write_result
from atomlike.bench.tables import markdown
from atomlike.cli import main
from atomlike.deploy.hardware import cards_here
from atomlike.errors import ConfigError
from tests.deploy.recipes import ALL, edited
from tests.support.processes import ROOT

CI = ROOT / "ci"


def test_the_workflow_gives_every_mi355x_cell_its_nodes():
    cells = load_cells([CI / "mi355x.yaml"])
    workflow = yaml.safe_load((ROOT / ".github/workflows/cells.yml").read_text())
    listed = {
        job["cell"]: job["nodes"] for job in workflow["jobs"]["mi355x"]["strategy"]["matrix"]["include"]
    }
    assert listed == {cell.spec.name: max(r.nodes for r in cell.recipes.values()) for cell in cells}
    assert {cell.spec.recipe.resolve() for cell in cells} == {p for p in ALL if p.parent.name == "mi355x"}
    assert all(cell.spec.gates.gsm8k.min == 0.94 for cell in cells if "kimi" in cell.spec.name)


def test_the_workflow_cancels_its_slurm_job_however_the_run_ends(tmp_path):
    jobs = yaml.safe_load((ROOT / ".github/workflows/cells.yml").read_text())["jobs"]
    [submit] = [step for step in jobs["mi355x"]["steps"] if "sbatch --" in step.get("run", "")]
    [cancel] = [step for step in jobs["mi355x"]["steps"] if step.get("if") == "always()"]
    stand_ins = 'sbatch() { echo "$*" >&2; echo "42;cluster"; }; scancel() { echo "$*"; }; openssl() { :; }\n'
    script = stand_ins + re.sub(r"\$\{\{.*?\}\}", "1", submit["run"] + cancel["run"])
    env = os.environ | {"RUNNER_TEMP": str(tmp_path)}
    ran = subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert ran.stdout == "--quiet 42\n" and "--parsable" in ran.stderr and "--mem 0" in ran.stderr

    first_on_node_24 = {"actions/checkout": 5, "actions/setup-python": 6, "actions/upload-artifact": 6}
    used = [step["uses"].split("@v") for job in jobs.values() for step in job["steps"] if "uses" in step]
    assert all(int(version) >= first_on_node_24[action] for action, version in used)


def test_a_variant_is_the_recipe_then_the_overrides_then_its_own_changes():
    cell, over_mooncake = load_cells([CI / "cpu-ablation.yaml"])
    assert (
        over_mooncake.recipes["all-on"].engine_config("decode").kv_transfer_config.kv_connector == "mooncake"
    )
    for role in cell.recipes["early-t0"].roles.values():
        assert [name for name, value in role.switches.items() if value != "0"] == ["ATOMLIKE_PD_EARLY_T0"]
        assert role.flags["threads"] == 1


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("error-rate", "eror-rate", "cells.0.gates.eror-rate: .*did you mean 'error_rate'"),
        ("figure: kv_load_failures", "figure: kv_failures", "did you mean 'kv_load_failures'"),
        ("variant: early-t0", "variant: early", "ratios.4.variant: .*did you mean 'early-t0'"),
        ("variant: early-t0", "variant: all-off", "unknown variant 'all-off'"),
        ("kv_load_failures, max: 0", "kv_load_failures", "expected `min` or `max`"),
        ("mono: true", "mono: [al-on]", "did you mean 'all-on'"),
        ("all-off: {}", "all-off: {roles: {unified: {}}}", "unknown role 'unified'"),
        ("all-off: {}", "all-off: {flags: {tp: 4}}", "variants.all-off.*9 attention heads"),
        ("concurrency: [1]", "concurrency: []", "one or more"),
        ("name: cpu-ablation", "name: ../up", "cells.0.name"),
        ("1p1d.yaml", "2p1d.yaml", "cells.0.recipe: there is no file"),
    ],
)
def test_a_mistake_in_a_cell_is_reported(tmp_path, old, new, message):
    path = edited(CI / "cpu-ablation.yaml", tmp_path, ("../recipes", str(ROOT / "recipes")), (old, new))
    with pytest.raises(ConfigError, match=message) as raised:
        load_cells([path])
    assert str(raised.value).startswith(f"{path}:")


def test_cells_without_their_hardware_are_not_run(tmp_path):
    if cards_here("mi355x"):
        pytest.skip("this machine has the hardware")
    words = ["cells", "run", str(CI / "mi355x.yaml"), "--out", str(tmp_path)]
    assert main(words) == 0
    results = [json.loads(path.read_text()) for path in tmp_path.glob("*.json")]
    assert len(results) == len(list((ROOT / "recipes/mi355x").iterdir()))
    assert all(r["status"] == "not run" and "MI355X" in r["reason"] and not r["gates"] for r in results)
    assert main([*words, "--only", "gpt-oss-120b", "--require-hardware"]) == 1


def test_the_report_labels_every_point_and_shows_small_figures_and_cache_hits():
    def run(variant, concurrency, cached):
        figures = {"interactivity": 40 / concurrency, "tput_per_gpu": 90.0 * concurrency}
        figures |= {"mean_tpot_ms": 0.0042 if cached else 0.00506, "total_input_tokens": 800}
        return Run(
            variant=variant, concurrency=concurrency, figures=figures | {"total_cached_tokens": cached}
        )

    cached = {"off": 0, "on": 300, "also-on": 300}
    runs = [run(variant, concurrency, cached[variant]) for variant in cached for concurrency in (1, 4)]
    result = CellResult(name="compared", variants=dict.fromkeys(cached, ""), runs=runs)
    assert "| 0.00420 (-17%) | 37.5 |" in markdown(result)

    figure = plots.overview(result)
    figure.draw_without_rendering()
    labels = figure.axes[0].texts
    assert sorted(label.get_text() for label in labels) == sorted(3 * ["c=1"] + [f"{v}, c=4" for v in cached])
    boxes = [label.get_window_extent() for label in labels]  # All three series have the same points.
    assert [box.count_overlaps(boxes) for box in boxes] == [1] * 6


def test_the_report_is_one_page_with_everything_in_it(tmp_path, capsys):
    def run(variant, waited):
        figures = {"interactivity": 40.0, "tput_per_gpu": 90.0, "landed_to_schedulable_ms": waited}
        return Run(variant=variant, concurrency=4, figures=figures, ttfts_ms=[10, 12, 30])

    compared = CellResult(
        name="compared",
        status="failed",
        variants={"off": "", "on": "PD_EARLY_T0=1"},
        runs=[run("off", 40.0), run("on", 10.0), Run(variant="on", concurrency=8, figures={})],
        gates=[GateResult("error rate", "on", "failed", "HTTP 500: <script>")],
    )
    path = write_result(compared, tmp_path)
    write_result(CellResult(name="absent", reason="needs 8 GPUs"), tmp_path)
    (tmp_path / "other.json").write_text('{"format_version": 1, "completed": 3}')
    assert main(["cells", "report", str(tmp_path)]) == 0
    page = (tmp_path / "report.html").read_text()
    for text in "1 failed, 0 passed, 1 not run", "needs 8 GPUs", "PD_EARLY_T0=1", "10.0 (-75%)", "&lt;script":
        assert text in page
    links = re.findall(r'(?:src|href)="([^"]*)"', page)
    assert all(link.startswith(("data:", "#")) for link in links) and "<script" not in page
    charts = b"".join(base64.b64decode(link.partition(",")[2]) for link in links if link[0] != "#")
    assert b"Throughput against interactivity" in charts and b"TTFT distributions" in charts

    path.write_text(path.read_text().replace('"format_version": 1', '"format_version": 2'))
    assert main(["cells", "report", str(tmp_path)]) == 1
    assert "format_version 2" in capsys.readouterr().err
