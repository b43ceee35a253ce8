"""Mooncake Store's real master. Tests that need Mooncake skip without it, except in CI."""

import importlib.util
import os
import socket
import subprocess
from pathlib import Path

import pytest

from atomlike.errors import ConfigError
from atomlike.kv_transfer.transports.mooncake import load_engine_class
from tests.support.processes import free_port, wait_until


def need_mooncake():
    try:
        load_engine_class()
    except ConfigError as error:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(str(error))


def need_no_nic():
    """For tests of what Mooncake does on a host without RDMA."""
    need_mooncake()
    if any(Path("/sys/class/infiniband").glob("*")):
        pytest.skip("this host has an RDMA device")


class Master:
    """`mooncake_master`. Entering it starts it, and leaving kills it. Use it inside `only_loopback`."""

    def __init__(self):
        need_mooncake()
        self._port, self.process = free_port(), None
        self.address = f"127.0.0.1:{self._port}"

    def __enter__(self):
        # The command of the same name is a script, which would keep this program as its child.
        program = Path(importlib.util.find_spec("mooncake").origin).with_name("mooncake_master")
        flags = ["--rpc_address=127.0.0.1", "--metrics_host=127.0.0.1", f"--rpc_port={self._port}"]
        flags += [f"--metrics_port={self._port + 1}", "--rpc_thread_num=2"]
        self.process = subprocess.Popen([program, *flags], stderr=subprocess.DEVNULL)
        wait_until(self._listens, "Mooncake's master")
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def _listens(self):
        assert self.process.poll() is None, f"Mooncake's master exited with {self.process.returncode}"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self._port)) == 0
