import atexit
import gc
import logging
import os
import tempfile
from pathlib import Path

import pytest

from atomlike.engine.spec_decode import draft_length

_GPU_TEST_FILES = pytest.StashKey[set[str]]()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Finding the tests makes millions of objects that last, which the garbage collector need not visit."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # or Triton's bindings would report their objects as leaked


def pytest_itemcollected(item):
    if item.get_closest_marker("gpu"):
        item.config.stash.setdefault(_GPU_TEST_FILES, set()).add(item.nodeid.partition("::")[0])


@pytest.fixture(autouse=True)
def default_log_levels():
    """A command that a test runs in this process sets log levels, which would decide what later tests see."""
    for name, logger in logging.root.manager.loggerDict.copy().items():
        if name.startswith("atomlike") and getattr(logger, "level", logging.NOTSET):
            logger.setLevel(logging.NOTSET)


@pytest.fixture
def gpu_test_files(pytestconfig):
    """The files in which this run has found tests that need a card, whether it selected those or not."""
    return pytestconfig.stash.get(_GPU_TEST_FILES, None) or pytest.skip("run this with the other tests")


@pytest.fixture
def temporary(monkeypatch):
    """The folder for temporary files. pytest's own is too long for sockets, so it would not be used."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        monkeypatch.setattr(tempfile, "tempdir", folder)
        monkeypatch.setenv("TMPDIR", folder)
        yield Path(folder)


@pytest.fixture
def free_drafts(tmp_path, monkeypatch):
    """Here and in child processes, the numbers of drafts and of steps in a plan do not follow the clock."""
    monkeypatch.setattr(draft_length, "_MAX_COST", draft_length._MIN_COST)
    monkeypatch.setenv("ATOMLIKE_MULTI_STEP_MS", "60000")
    (tmp_path / "sitecustomize.py").write_text(
        "from atomlike.engine.spec_decode import draft_length\n"
        "draft_length._MAX_COST = draft_length._MIN_COST\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.syspath_prepend(tmp_path)  # an engine that this process starts gets this as its PYTHONPATH
