"""Forced acceptance makes meaningless text, so nothing that reports on such a server may keep quiet."""

import asyncio
import contextlib
import json

import pytest

from atomlike import LLM
from atomlike.bench.accuracy import score_gsm8k
from atomlike.bench.cell import Gsm8k, load_cells
from atomlike.cli import main
from atomlike.errors import ConfigError
from tests.deploy.recipes import PAIR, SINGLE
from tests.support.checkpoints import tiny
from tests.support.processes import Service

NGRAM = {"method": "ngram", "num-speculative-tokens": 4}
WORKLOAD = {"random-input-len": 20, "random-output-len": 8, "num-prompts": 2, "ignore-eos": True}


@pytest.fixture(scope="module")
def servers():
    """A server that forces acceptance, one that does not, and a router that asks the latter for its info."""
    serve = "serve", tiny("llama"), "--threads", 1, "--method", "ngram", "--num-speculative-tokens", 4
    forced, real = Service(*serve, "--spec-decode-acceptance-rate", 0.375), Service(*serve)
    with contextlib.ExitStack() as stack:
        for server in forced, real:
            stack.callback(server.kill)
        for server in forced, real:
            server.__enter__()
        yield (
            forced,
            real,
            stack.enter_context(Service("route", "--worker", forced.url, "--worker", real.url)),
        )


def test_a_server_warns_and_says_so_and_so_does_its_router(servers):
    forced, real, router = servers
    assert "forced to 2.5 tokens a step" in forced.log and "forced" not in real.log
    infos = [server.json("/server_info") for server in servers]
    assert [info["forced_acceptance_length"] for info in infos] == [2.5, None, 2.5]
    assert {(info["speculative_method"], info["num_speculative_tokens"]) for info in infos} == {("ngram", 4)}
    assert infos[2]["config"] == infos[1]["config"]
    assert router.json("/health") == forced.json("/health") != real.json("/health")


def test_the_python_api_warns_before_the_model_loads(tmp_path, caplog):
    with pytest.raises(ConfigError, match="not a folder"):
        LLM(tmp_path / "absent", method="ngram", spec_decode_acceptance_length=2)
    assert "forced to 2 tokens a step" in caplog.text


def test_a_benchmark_says_so(servers, tmp_path, capsys):
    flags = "--num-prompts 2 --random-input-len 8 --random-output-len 8 --disable-tqdm --result-filename"
    for server, length in zip(servers, (2.5, None, 2.5), strict=True):
        assert main(["bench", "--base-url", server.url, *flags.split(), str(tmp_path / "result.json")]) == 0
        assert json.loads((tmp_path / "result.json").read_text()).get("forced_acceptance_length") == length
        assert ("Acceptance was forced to 2.5" in capsys.readouterr().out) == bool(length)


def test_the_accuracy_gate_refuses_such_a_server(servers):
    with pytest.raises(ConfigError, match="forces acceptance"):
        asyncio.run(score_gsm8k(Gsm8k(min=0), servers[2].url, "tiny", None, 1, print))


def cell_file(folder, **settings):
    cell = {"name": "cell", "rehearse": True, "workload": WORKLOAD, "concurrency": 1} | settings
    (folder / "cells.yaml").write_text(json.dumps({"version": 1, "cells": [cell]}))
    return folder / "cells.yaml"


def test_a_cell_cannot_both_score_accuracy_and_force_acceptance_in_any_role(tmp_path):
    forcing = {"roles": {"decode": {"flags": NGRAM | {"spec-decode-acceptance-rate": 0}}}}
    variants = {"real": {}, "fixed": forcing}
    path = cell_file(tmp_path, recipe=str(PAIR), variants=variants, gates={"gsm8k": {"min": 0.5}})
    with pytest.raises(ConfigError, match=r"gates\.gsm8k: the variant 'fixed' forces acceptance"):
        load_cells([path])


def test_a_cells_result_tables_and_report_say_so(tmp_path):
    overrides = {"flags": NGRAM | {"spec-decode-acceptance-length": 3}}
    path, out = cell_file(tmp_path, recipe=str(SINGLE), overrides=overrides), tmp_path / "out"
    assert main(["cells", "run", str(path), "--out", str(out)]) == main(["cells", "report", str(out)]) == 0
    assert json.loads((out / "cell.json").read_text())["forced_acceptance_length"] == {"default": 3}
    for name in "cell.md", "report.html":
        assert "Acceptance was forced to 3 tokens a step" in (out / name).read_text()
    assert "acceptance is forced to 3" in (out / "cell.default.log").read_text()
