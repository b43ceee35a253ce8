"""Stand-ins for Slurm's commands, which run every node's task on this machine.

They follow Slurm 22.05: srun answers SIGTERM by killing its tasks, and only scancel passes a signal on.
The name under which this file is run chooses the command.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

STEPS = Path(sys.argv[0]).parent  # Each running step has a file here.


def signal_tasks(pids, number):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, number)


def srun(*words):
    words, options = list(words), {}
    while words[0].startswith("--"):
        flag, _, value = words.pop(0).partition("=")
        options[flag] = words.pop(0) if flag.startswith(("--node", "--ntasks")) else value
    nodes, pids = options["--nodelist"].split(","), []
    signal.signal(signal.SIGTERM, lambda *_: signal_tasks(pids, signal.SIGKILL))
    step = STEPS / f"{os.environ['SLURM_JOB_ID']}.{os.getpid()}"
    tasks = []
    for index, node in enumerate(nodes):
        env = {"SLURM_STEP_NUM_TASKS": str(len(nodes)), "SLURM_PROCID": str(index), "SLURMD_NODENAME": node}
        tasks.append(subprocess.Popen(words, env=os.environ | env, start_new_session=True))
        pids.append(tasks[-1].pid)
    (STEPS / f"new{step.name}").write_text(json.dumps([options.get("--job-name", words[0]), pids]))
    (STEPS / f"new{step.name}").rename(step)
    while None in (statuses := [task.poll() for task in tasks]):
        if any(statuses) and "--kill-on-bad-exit" in options:
            signal_tasks(pids, signal.SIGKILL)
        time.sleep(0.02)
    step.unlink()
    return max(status if status >= 0 else 128 - status for status in statuses)


def squeue(*words):
    assert words == ("--noheader", "--steps", f"--jobs={os.environ['SLURM_JOB_ID']}", "--format=%i %j")
    print(f"{os.environ['SLURM_JOB_ID']}.batch batch")
    for step in STEPS.glob(f"{os.environ['SLURM_JOB_ID']}.*"):
        with contextlib.suppress(FileNotFoundError):
            print(step.name, json.loads(step.read_text())[0])


def scancel(flag, *steps):
    for step in steps:
        _, pids = json.loads((STEPS / step).read_text())
        signal_tasks(pids, signal.Signals["SIG" + flag.removeprefix("--signal=")])


def scontrol(_show, _hostnames, nodelist):
    print(*nodelist.split(","), sep="\n")


COMMANDS = {command.__name__: command for command in (srun, squeue, scancel, scontrol)}

if __name__ == "__main__":
    sys.exit(COMMANDS[Path(sys.argv[0]).name](*sys.argv[1:]))
