import os
import sys
from pathlib import Path

import pytest

from tests.deploy import slurm


@pytest.fixture
def programs(tmp_path):
    """Returns a folder of stand-ins for Slurm's commands, and a PATH that finds them."""
    folder = tmp_path / "bin"
    folder.mkdir()
    for name in slurm.COMMANDS:
        (folder / name).write_text(f"#!{sys.executable} -S\n{Path(slurm.__file__).read_text()}")
        (folder / name).chmod(0o755)
    return folder, f"{folder}:{os.environ['PATH']}"
