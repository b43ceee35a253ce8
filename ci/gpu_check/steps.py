"""Run one step of the check as a child process that cannot outlast its deadline."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from ci.gpu_check import ROOT

NOTHING_TO_RUN = 5  # the exit status of a step that had nothing to do here; pytest uses the same number
INTERRUPTED = "It was interrupted."
_GRACE_S = 2.0  # for a step to say how far it got, and again for the kernel to end its processes

Status = Literal["passed", "failed", "cut short", "incomplete", "not run", "skipped"]


@dataclass(frozen=True)
class Step:
    name: str
    command: Sequence[str]
    seconds: float  # its share of the time
    # What the step does, in order, each with the text that appears in its output once that is done.
    stages: Mapping[str, str] = field(default_factory=dict)
    missing: Sequence[str] = ()  # packages or builds without which it cannot run at all
    left_out: str = ""  # the part of it that cannot run, and why
    sums_up: bool = False  # whether its last line of output belongs in the report's table


@dataclass(frozen=True)
class Outcome:
    name: str
    status: Status
    seconds: float = 0.0
    note: str = ""
    output: str = ""


def run(step: Step, deadline: float, environment: Mapping[str, str]) -> Outcome:
    """`deadline` is a `time.monotonic()` value. When this returns, none of the step's processes is left."""
    began = time.monotonic()
    if step.missing:
        return Outcome(step.name, "not run", note=f"It needs {', '.join(step.missing)}.")
    if deadline - began <= _GRACE_S:
        return Outcome(step.name, "not run", note="No time was left.")
    # A pipe would keep this process waiting for as long as any stray descendant held it open.
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            step.command,
            cwd=ROOT,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        code, cause = None, "It ran out of time."
        try:
            code = process.wait(deadline - began - _GRACE_S)
        except subprocess.TimeoutExpired:
            pass
        except KeyboardInterrupt:
            cause = INTERRUPTED
        finally:
            _end(process)
        log.seek(0)
        output = log.read().decode(errors="replace")
    status, notes = _judge(step, code, output, cause)
    summary = output.strip().rpartition("\n")[2] if step.sums_up else ""
    note = " ".join(filter(None, (summary, *notes, step.left_out)))
    return Outcome(step.name, status, time.monotonic() - began, note, output)


def _judge(step: Step, code: int | None, output: str, cause: str) -> tuple[Status, list[str]]:
    if code == 0:
        return "incomplete" if step.left_out else "passed", []
    if code == NOTHING_TO_RUN:
        return "skipped", []
    if code is not None:
        cause = f"It exited with {code}." if code > 0 else f"It ended with signal {-code}."
    done = [stage for stage, text in step.stages.items() if text in output]
    rest = [stage for stage in step.stages if stage not in done]
    lists = {"It got through": done, "It did not get through": rest}
    notes = [cause, *(f"{words}: {', '.join(stages)}." for words, stages in lists.items() if stages)]
    return "cut short" if code is None else "failed", notes


def _end(process: subprocess.Popen[bytes]) -> None:
    """Ask first, then insist. A process that is stuck in a driver may outlive both, and is left behind."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, number)
        for pid in _session(process.pid):
            with contextlib.suppress(ProcessLookupError):
                if os.getpgid(pid) != process.pid:
                    os.kill(pid, number)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE_S)


def _session(leader: int) -> list[int]:
    """The step's processes. A server puts its engine in a process group of its own, but in this session."""
    members = []
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.getsid(int(entry.name)) == leader:
                members.append(int(entry.name))
    return members
