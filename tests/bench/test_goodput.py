import json

import pytest

from atomlike.bench.cell import Baseline, load_cells
from atomlike.bench.client import RequestResult
from atomlike.bench.gates import against_baseline
from atomlike.bench.goodput import parse_limits
from atomlike.bench.load import Measurement
from atomlike.bench.results import CellResult, Run
from atomlike.bench.summary import Devices, summarize
from atomlike.cli import main
from atomlike.errors import ConfigError
from tests.deploy.recipes import SINGLE

OUTCOMES = [
    RequestResult(9, 5, arrivals=[0.125, 0.625], latency=0.625),  # Its TPOT is 125 ms.
    RequestResult(9, 1, arrivals=[0.25], latency=0.25),
    RequestResult(9, 101, arrivals=[0.5, 1.5], latency=1.5),  # Its TPOT is 10 ms.
    RequestResult(9, arrivals=[0.001], latency=0.001, error="cut"),
]


@pytest.mark.parametrize(
    ("limits", "num_good"),
    [
        ("ttft:250", 2),
        ("ttft:249", 1),
        ("tpot:50", 2),
        ("e2el:9999", 3),
        ("ttft:250 tpot:50", 1),
        ("e2el:0", 0),
    ],
)
def test_a_good_request_completes_and_meets_every_limit(limits, num_good):
    figures = summarize(Measurement(OUTCOMES, 2.0), Devices(), goodput=parse_limits([limits]))
    assert (figures["request_goodput"], figures["good_share"]) == (num_good / 2, num_good / 4)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("ttf:5", "did you mean 'ttft'"),
        ("ttft", "as in ttft:200"),
        ("tpot:50ms", "milliseconds"),
        ("e2el:-1", "milliseconds"),
        ("e2el:inf", "milliseconds"),
        ("ttft:1 ttft:2", "two limits"),
    ],
)
def test_a_bad_limit_is_refused(words, message):
    with pytest.raises(ConfigError, match=message):
        parse_limits(words.split())


def test_the_command_reports_goodput_only_if_asked(scripted, tmp_path, capsys):
    def run(*flags):
        fixed = f"bench --base-url {scripted.url} --num-prompts 4 --random-input-len 5 --random-output-len 3"
        assert main([*fixed.split(), "--result-filename", str(tmp_path / "out"), *flags]) == 0
        return json.loads((tmp_path / "out").read_text()), capsys.readouterr().out

    result, printed = run()
    assert result["request_goodput"] is None and "goodput limits" not in printed
    scripted.script = lambda number, body: 500 if number == 4 else scripted.answer(number, body)
    result, printed = run("--goodput", "ttft:1e6", "e2el:1e6")
    assert (result["good_share"], result["goodput"]) == (0.75, {"ttft": 1e6, "e2el": 1e6})
    assert result["request_goodput"] == result["request_throughput"] and "goodput limits" in printed


@pytest.mark.parametrize("spelling", ["ttft:200 tpot:50", "[ttft:200, tpot:50]", "{ttft: 200, tpot: 50}"])
def test_a_cell_may_spell_the_limits_in_several_ways(tmp_path, spelling):
    lines = ["version: 1", "cells:", "- name: a", f"  recipe: {SINGLE}", "  concurrency: 1", "  workload:"]
    (file := tmp_path / "cells.yaml").write_text("\n".join([*lines, f"    goodput: {spelling}"]))
    assert load_cells([file])[0].workload(1).goodput == {"ttft": 200, "tpot": 50}
    file.write_text(file.read_text().replace("tpot", "itl"))
    with pytest.raises(ConfigError, match=r"cells.yaml:7: cells.0.workload.goodput: .*no latency 'itl'"):
        load_cells([file])


def test_new_limits_need_no_new_baseline():
    runs = [Run(variant="default", concurrency=1, figures={"output_throughput": 5})]
    then, now = (CellResult(name="a", runs=runs, workload=each) for each in ({}, {"goodput": {"ttft": 9}}))
    assert [gate.status for gate in against_baseline(Baseline(), now, then)] == ["passed"]
