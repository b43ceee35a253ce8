"""The runner of the GPU tests, on made-up tests that need no card."""

import os
import re
import signal
import subprocess
import sys
from unittest import mock

import pytest

from atomlike.mono.gpu import residency
from atomlike.mono.gpu.segment import Segment
from ci.gpu_check import plugin
from tests.support.processes import environment, wait_until

# The marker is spelt so that the check does not take this file for one with GPU tests.
HEADER = "import os, pathlib, time, pytest, torch\npytestmark = getattr(pytest.mark, 'gpu')\n"
TROUBLE = """
def test_crashes():
    os.abort()

def test_faults_the_card():
    def fault():
        raise RuntimeError("an illegal memory access")
    torch.cuda.is_initialized, torch.cuda.synchronize = lambda: True, fault

def test_fails():
    assert 1 + 1 == 3

def test_skips():
    pytest.skip("needs two cards")

@pytest.mark.parametrize("case", range(5))
def test_passes(case):
    with pathlib.Path(__file__).with_name("ran").open("a") as file:
        file.write(str(case))
"""
HANGING = """
def test_passes():
    pass

def test_hangs():
    pathlib.Path(__file__).with_name("hanging").touch()
    time.sleep(600)

def test_later():
    pass
"""


def start(folder, processes, **files):
    (folder / "pytest.ini").write_text("[pytest]\nmarkers = gpu")
    for name, text in files.items():
        (folder / f"{name}.py").write_text(HEADER + text)
    command = [sys.executable, "-m", "ci.gpu_check.gpu_tests", "--processes", str(processes)]
    return subprocess.Popen(
        [*command, *(f"{name}.py" for name in files)],
        cwd=folder,
        env=environment(),
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


@pytest.mark.slow
def test_a_crash_or_a_fault_costs_one_test_and_each_runs_once(tmp_path):
    runner = start(tmp_path, 2, test_trouble=TROUBLE, test_broken="import no_such_package")
    output, _ = runner.communicate()
    assert runner.returncode == 1 and output.endswith("Tests: 4 failed, 5 passed, 1 skipped.\n"), output
    assert sorted((tmp_path / "ran").read_text()) == list("01234")
    failures = dict(re.findall(r"^FAILED \S*?(\w+)(?:\.py)?\n(.*?)(?=^FAILED|^Tests)", output, re.M | re.S))
    assert "in test_crashes" in failures["test_crashes"] and "process died" in failures["test_crashes"]
    assert "reported a fault" in failures["test_faults_the_card"]
    assert "== 3" in failures["test_fails"] and "no_such_package" in failures["test_broken"]
    assert "needs two cards" in output


@pytest.mark.slow
def test_a_run_that_is_cut_short_says_how_far_it_got(tmp_path):
    runner = start(tmp_path, 1, test_hanging=HANGING)
    try:
        wait_until((tmp_path / "hanging").exists, "the hanging test")
    finally:
        os.killpg(runner.pid, signal.SIGTERM)
    output, _ = runner.communicate()
    assert runner.returncode == 1 and output.endswith("Tests: 1 not reached, 1 passed, 1 unfinished.\n")
    assert "test_later: 1 not reached" in output and "in test_hangs" in output


def test_one_case_of_every_test_runs_first_and_servers_last():
    wanted = [
        "k.py::test_on_a_gpu[add-float32]",
        "m.py::test_family[cuda-mistral]",
        "m.py::test_alone",
        "k.py::test_on_a_gpu[add-bfloat16]",
        "m.py::test_family[cuda-qwen3_moe]",
        "k.py::test_on_a_gpu[add-float16]",
        "a.py::test_a_server_answers[llama]",
    ]
    collected = [wanted[index] for index in (6, 0, 5, 3, 1, 4, 2)]
    ordered = [name for _, name in sorted(zip(plugin.ranks(collected), collected, strict=True))]
    assert set(ordered[:3]) == set(wanted[:3]) and set(ordered[3:5]) == set(wanted[3:5])
    assert ordered[5:] == wanted[5:]


def test_the_card_is_locked_for_resident_launches_but_not_for_compiles(tmp_path, monkeypatch):
    def locked(*_):
        return subprocess.run(["flock", "--nonblock", tmp_path / "card.lock", "true"]).returncode != 0

    seen = mock.Mock()
    monkeypatch.setattr(Segment, "__call__", lambda *_: seen("launch", locked()))
    monkeypatch.setattr(residency, "occupancy", lambda *_: seen("compile", locked()))
    lock = plugin.CardLock(tmp_path)
    lock.guard_mono(monkeypatch)
    for _ in range(2):
        residency.occupancy()
        Segment.__call__(None, 1)
    assert [call.args for call in seen.mock_calls] == [("compile", False), ("launch", True)] * 2
    assert locked()  # the grid may still be running
    lock.release()
    assert not locked()
