"""Dynamo's real frontend, and real workers. Start them only inside `only_loopback()`."""

import importlib.util
import os
import subprocess
import sys
import tempfile

import pytest

from tests.support.processes import Service, environment, free_port, wait_until

_OWN_ADDRESSES = ("DYN_TCP_RPC_HOST", "DYN_TCP_RESPONSE_STREAM_HOST", "DYN_EVENT_PLANE_HOST")


def need_dynamo():
    if not importlib.util.find_spec("dynamo"):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("Dynamo is not installed")


def variables(folder):
    """The processes that share `folder` find each other."""
    return dict.fromkeys(_OWN_ADDRESSES, "127.0.0.1") | {
        "DYN_DISCOVERY_BACKEND": "file",
        "DYN_FILE_KV": str(folder),
        "DYN_EVENT_PLANE": "zmq",
        "DYN_GRACEFUL_SHUTDOWN_GRACE_PERIOD_SECS": "0.5",
        "HF_HUB_OFFLINE": "1",
        "DYN_SDK_DISABLE_ANSI_LOGGING": "1",
    }


def worker(folder, model, name, *flags, env=None):
    """Each model name gets a namespace, so that one frontend can serve several sets of workers."""
    flags = "--served-model-name", name, "--threads", 1, *flags
    return Service("dynamo", model, *flags, env=variables(folder) | {"DYN_NAMESPACE": name} | (env or {}))


class Frontend(Service):
    def __init__(self, folder, *flags):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._log = tempfile.TemporaryFile("ab+")  # noqa: SIM115
        line = ["--http-host", "127.0.0.1", "--http-port", self.port, *flags]
        self.process = subprocess.Popen(
            [sys.executable, "-m", "dynamo.frontend", *map(str, line)],
            env=environment(variables(folder) | {"HOME": str(folder)}),
            stdout=self._log,
            stderr=self._log,
        )

    def wait_for(self, name):
        body = {"model": name, "prompt": [5], "max_tokens": 1}
        wait_until(lambda: self.request("/v1/completions", body)[0] == 200, f"the frontend to serve {name}")
