"""Gives this process, or a server, a stand-in for MoRI and the files of a host with RDMA NICs."""

import sys

import pytest

from atomlike.kv_transfer.transports import moriio
from tests.support.sysfs import eight_rails

_AT_START = """
from pathlib import Path
from atomlike.kv_transfer.transports import moriio
moriio.ROOT = Path(__file__).parent
"""


@pytest.fixture(scope="session")
def mori_folder(tmp_path_factory):
    """A server that has this folder on its PYTHONPATH finds the stand-in and the NICs."""
    folder = tmp_path_factory.mktemp("mori")
    eight_rails(folder)
    (folder / "mori").mkdir()
    (folder / "mori/__init__.py").touch()
    (folder / "mori/io.py").write_text("from tests.support.mori_io import *")
    (folder / "sitecustomize.py").write_text(_AT_START)
    return folder


@pytest.fixture
def with_mori(mori_folder, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(mori_folder), *sys.path])
    monkeypatch.setattr(moriio, "ROOT", mori_folder)
    for name in "MORI_RDMA_DEVICES", "MORI_DISABLE_AUTO_XGMI":  # The transport sets these.
        monkeypatch.setenv(name, "")
    yield
    for name in "mori", "mori.io":
        sys.modules.pop(name, None)
