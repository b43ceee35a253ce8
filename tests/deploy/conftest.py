import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.deploy import slurm

# Records how it was called, and ends once `EXPECTED` calls are on record.
RECORDER = f"""#!{sys.executable}
import json, os, pathlib, sys, time
calls = pathlib.Path(os.environ["CALLS"])
(calls / f"{{os.getpid()}}.tmp").write_text(json.dumps([sys.argv[1:], dict(os.environ)]))
(calls / f"{{os.getpid()}}.tmp").rename(calls / f"{{os.getpid()}}.json")
while len(list(calls.glob("*.json"))) < int(os.environ["EXPECTED"]):
    time.sleep(0.01)
"""


@pytest.fixture
def programs(tmp_path):
    """Returns a folder of stand-ins for Slurm's commands, and a PATH that finds them."""
    folder = tmp_path / "bin"
    folder.mkdir()
    for name in slurm.COMMANDS:
        (folder / name).write_text(f"#!{sys.executable} -S\n{Path(slurm.__file__).read_text()}")
        (folder / name).chmod(0o755)
    return folder, f"{folder}:{os.environ['PATH']}"


@pytest.fixture
def execute(programs, tmp_path):
    folder, path = programs
    for program in "atomlike", "python3":
        (folder / program).write_text(RECORDER)
        (folder / program).chmod(0o755)
    (folder / "timeout").symlink_to(shutil.which("false"))  # The recipes' ports are not this test's to probe.

    def run(script, expected, *words, **env):
        calls = tmp_path / "calls"
        shutil.rmtree(calls, ignore_errors=True)
        calls.mkdir()
        env |= {"PATH": path, "CALLS": str(calls), "EXPECTED": str(expected), "SLURM_JOB_ID": "7"}
        subprocess.run(["bash", "-c", script, "script", *words], env=env, check=True, timeout=60)
        return [json.loads(file.read_text()) for file in calls.glob("*.json")]

    return run
