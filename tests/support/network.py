"""Dynamo and Mooncake Store bind every interface, so their tests run where there is only loopback."""

import contextlib
import ctypes
import os
import subprocess
from pathlib import Path

import pytest

_CLONE_NEWNET = 0x40000000


@contextlib.contextmanager
def only_loopback():
    """Move this thread into a new network namespace. The threads and processes that it starts follow."""
    libc = ctypes.CDLL(None, use_errno=True)
    with Path("/proc/thread-self/ns/net").open() as outside:
        if libc.unshare(_CLONE_NEWNET):
            reason = f"making a network namespace needs root: {os.strerror(ctypes.get_errno())}"
            (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            yield
        finally:
            assert not libc.setns(outside.fileno(), _CLONE_NEWNET)
