"""Steps that fail, hang or cannot run, and what the report says of them."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from ci.gpu_check import ROOT, steps
from ci.gpu_check.check import run_all
from ci.gpu_check.report import Report
from ci.gpu_check.steps import Outcome, Step
from tests.support.processes import wait_until

# It ignores SIGTERM, and so do its two children, one of which is in a process group of its own.
HANGS = """
import signal, subprocess, sys, time, os
signal.signal(signal.SIGTERM, signal.SIG_IGN)
children = [subprocess.Popen(["sleep", "600"], process_group=group) for group in (None, 0)]
print("loaded", os.getpid(), *(child.pid for child in children), flush=True)
open(sys.argv[1], "w").close()
time.sleep(600)
"""
STAGES = {"loading": "loaded", "answering": "answered"}


def python(name, code, *arguments, seconds=1, **more):
    return Step(name, [sys.executable, "-c", code, *map(str, arguments)], seconds, **more)


def all_have_ended(output):
    def ended(pid):
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    pids = [int(word) for word in output.partition("loaded")[2].split()[:3]]
    return len(pids) == 3 and wait_until(lambda: all(map(ended, pids)), "the step's processes to end", 10)


def test_the_check_goes_on_after_a_hang_and_a_failure(tmp_path):
    chosen = [
        python("hangs", HANGS, tmp_path / "started", stages=STAGES),
        python("fails", "raise SystemExit('a wrong | answer')"),
        python("crashes", "import os; os.kill(os.getpid(), 9)"),
        python("lacks", "print('it ran')", missing=["msgspec", "pyzmq"]),
        python("works", "print('all is well')"),
    ]
    report, out = Report(None), tmp_path / "report.md"
    run_all(chosen, time.monotonic() + 20, report, out)
    hangs, fails, crashes, lacks, works = report.outcomes.values()
    assert hangs.status == "cut short" and all_have_ended(hangs.output)
    assert hangs.note == "It ran out of time. It got through: loading. It did not get through: answering."
    assert (fails.status, fails.note) == ("failed", "It exited with 1.")
    assert (crashes.status, crashes.note) == ("failed", "It ended with signal 9.")
    assert lacks == Outcome("lacks", "not run", note="It needs msgspec, pyzmq.")
    assert works.status == "passed" and not report.passed
    text = out.read_text()
    assert all(
        words in text for words in ("NOT passed", "| hangs | cut short |", "wrong | answer", "all is well")
    )


def test_a_step_that_passes_leaves_no_process_behind(tmp_path):
    step = python("leaves", HANGS.replace("time.sleep(600)", ""), tmp_path / "started")
    outcome = steps.run(step, time.monotonic() + 60, os.environ)
    assert outcome.status == "passed" and all_have_ended(outcome.output)


def test_an_interrupted_check_ends_its_step_and_still_reports(tmp_path):
    started, out = tmp_path / "started", tmp_path / "report.md"
    code = f"""
import sys
from ci.gpu_check import check
check._survey = lambda *_: 1
hangs = check.Step("hangs", [sys.executable, "-c", {HANGS!r}, {str(started)!r}], 1)
check._plan = lambda *_: [hangs, check.Step("later", ["true"], 1)]
sys.exit(check.main(["--out", {str(out)!r}]))
"""
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT) as check:
        wait_until(started.exists, "the step")
        check.send_signal(signal.SIGTERM)
    text = out.read_text()
    assert check.returncode == 1 and all_have_ended(text)
    assert "It was interrupted." in text and "| later | not run |" in text


def test_unused_time_passes_on_but_later_steps_keep_their_shares(tmp_path, monkeypatch):
    deadlines = {}

    def run(step, deadline, _):
        deadlines[step.name] = deadline
        return Outcome(step.name, "passed")

    monkeypatch.setattr(steps, "run", run)
    monkeypatch.setattr(time, "monotonic", lambda: 1000)
    chosen = [Step("a", [], 1), Step("lacks", [], 9, missing=["torch"]), Step("b", [], 2), Step("c", [], 1)]
    run_all(chosen, 1400, Report(None), tmp_path / "report.md")
    assert (deadlines["a"], deadlines["b"], deadlines["c"]) == (1100, 1300, 1400)


def test_a_step_that_left_something_out_is_incomplete():
    outcome = steps.run(python("part", "", left_out="a.py needs rich."), time.monotonic() + 60, os.environ)
    assert (outcome.status, outcome.note) == ("incomplete", "a.py needs rich.")


@pytest.mark.parametrize("status", ["failed", "cut short", "incomplete", "not run", "skipped"])
def test_only_a_rehearsal_may_pass_with_a_step_skipped(status):
    outcomes = {"a": Outcome("a", "passed"), "b": Outcome("b", status)}
    assert not Report(None, outcomes=outcomes).passed
    assert Report("gfx950", outcomes=outcomes).passed == (status == "skipped")
