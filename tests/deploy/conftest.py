import os

import pytest

_SRUN = """#!/bin/bash
# Runs the command once for each listed node, all on this machine.
while [[ $1 == --* ]]; do
  case $1 in --nodelist) nodes=$2; shift ;; --nodes | --ntasks | --ntasks-per-node) shift ;; esac
  shift
done
IFS=, read -ra names <<< "$nodes"
export SLURM_STEP_NUM_TASKS=${#names[@]}
for ((task = 1; task < ${#names[@]}; task++)); do
  SLURM_PROCID=$task SLURMD_NODENAME=${names[task]} "$@" &
done
SLURM_PROCID=0 SLURMD_NODENAME=${names[0]} exec "$@"
"""


@pytest.fixture
def programs(tmp_path):
    """Returns a folder of stand-ins for Slurm's commands, and a PATH that finds them."""
    folder = tmp_path / "bin"
    folder.mkdir()
    for name, text in {"srun": _SRUN, "scontrol": '#!/bin/sh\necho "$3" | tr , "\\n"\n'}.items():
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    return folder, f"{folder}:{os.environ['PATH']}"
