"""Real `atomlike` processes on loopback, for tests."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from itertools import cycle, islice
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).parents[2]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
GRANITE_4 = "ibm-granite/granite-4.0-350m"


def _own_ports():
    """Below the range that the kernel lends to port 0, and apart from the other pytest workers', so that
    nobody takes one between its choice here and a server's bind."""
    first = 18000 + 1000 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 14)
    ports = range(first, first + 1000, 4)  # some servers also take the ports just after theirs
    return islice(cycle(ports), os.getpid() % len(ports), None)


_PORTS = _own_ports()


def free_port():
    for port in islice(_PORTS, 250):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise AssertionError("all of this worker's ports are taken")


def wait_until(condition, what, timeout=60):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return value


def gone(processes):
    def running(process):
        try:
            return process.status() != "zombie"
        except psutil.NoSuchProcess:
            return False

    return wait_until(lambda: not any(map(running, processes)), "every process to exit")


def command(*words):
    return [sys.executable, "-m", "atomlike", *map(str, words)]


def environment(extra=None):
    path = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))
    return {**os.environ, "PYTHONPATH": path, **(extra or {})}


def patched(folder, code):
    """The environment for a server whose processes all run `code` first."""
    (folder / "sitecustomize.py").write_text(code)
    return {"PYTHONPATH": os.pathsep.join([str(ROOT), str(folder)])}


def run(*words, env=None, timeout=300):
    """Run a command to its end."""
    return subprocess.run(
        command(*words), env=environment(env), capture_output=True, text=True, timeout=timeout
    )


class Service:
    """`atomlike WORDS --port N`, started at once. Entering it waits for /health; leaving stops it."""

    def __init__(self, *words, env=None, port=None, output=None):
        """`output` is a file that takes what the process prints, in place of `log`."""
        self.port = port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._log = tempfile.TemporaryFile("ab+")  # noqa: SIM115
        output = output or self._log
        self.process = subprocess.Popen(
            command(*words, "--port", self.port), env=environment(env), stdout=output, stderr=output
        )

    def __enter__(self):
        try:
            wait_until(self._healthy, f"{self.url}/health", timeout=300)
        except BaseException as error:
            error.add_note(self.log)
            self.kill()
            raise
        return self

    def __exit__(self, *_):
        self.kill()

    def _healthy(self):
        assert self.process.poll() is None, f"exited with {self.process.returncode}"
        try:
            return self.request("/health")[0] == 200
        except OSError:
            return False

    @property
    def log(self):
        # The process shares this file's offset, so after a seek it would write over the log's start.
        descriptor = self._log.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")

    def family(self):
        """The process and all its descendants."""
        if self.process.poll() is not None:
            return []
        parent = psutil.Process(self.process.pid)
        return [parent, *parent.children(recursive=True)]

    def kill(self):
        for process in self.family():
            try:
                process.kill()
            except psutil.NoSuchProcess:
                continue
        self.process.wait()

    def request(self, path, body=None, headers=None):
        """The status and the raw reply. POSTs if there is a body."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        request = urllib.request.Request(
            self.url + path, data, {"Content-Type": "application/json", **(headers or {})}
        )
        try:
            with urllib.request.urlopen(request, timeout=300) as reply:
                return reply.status, reply.read()
        except urllib.error.HTTPError as error:
            return error.code, error.read()

    def json(self, path, body=None):
        status, reply = self.request(path, body)
        assert status == 200, f"{status} {reply!r}\n{self.log}"
        return json.loads(reply)

    def stream(self, path, body):
        """The JSON events of a streamed reply."""
        status, reply = self.request(path, {**body, "stream": True})
        assert status == 200, f"{status} {reply!r}\n{self.log}"
        return [json.loads(line[6:]) for line in reply.splitlines() if line.startswith(b"data: {")]

    def metric(self, name, **labels):
        """The sum of the samples called `atomlike:NAME` that have these labels."""
        families = text_string_to_metric_families(self.request("/metrics")[1].decode())
        samples = [s for family in families for s in family.samples if s.name == f"atomlike:{name}"]
        assert samples, f"no metric atomlike:{name}"
        return sum(s.value for s in samples if labels.items() <= s.labels.items())
