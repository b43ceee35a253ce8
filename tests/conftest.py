import tempfile
from pathlib import Path

import pytest


@pytest.fixture
def temporary(monkeypatch):
    """The folder for temporary files. pytest's own is too long for sockets, so it would not be used."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        monkeypatch.setattr(tempfile, "tempdir", folder)
        monkeypatch.setenv("TMPDIR", folder)
        yield Path(folder)
