"""Dynamo's real frontend, and real workers. Start them only inside `only_loopback()`."""

import contextlib
import http.client
import importlib.util
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.processes import Service, environment, free_port, wait_until

COMPLETIONS, CHATS = "/v1/completions", "/v1/chat/completions"
_OWN_ADDRESSES = ("DYN_TCP_RPC_HOST", "DYN_TCP_RESPONSE_STREAM_HOST", "DYN_EVENT_PLANE_HOST")


def need_dynamo():
    """`dynamo` is a namespace that two packages share, so finding it does not show that both are there."""
    if not all(map(importlib.util.find_spec, ("dynamo", "dynamo.runtime", "dynamo.frontend"))):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("Dynamo is not installed")


def variables(folder):
    """The processes that share `folder` find each other."""
    return dict.fromkeys(_OWN_ADDRESSES, "127.0.0.1") | {
        "DYN_DISCOVERY_BACKEND": "file",
        "DYN_FILE_KV": str(folder),
        "DYN_EVENT_PLANE": "zmq",
        "DYN_GRACEFUL_SHUTDOWN_GRACE_PERIOD_SECS": "0.2",
        "DYN_LOG": "warn,tower_http=off",
        "DYN_SDK_DISABLE_ANSI_LOGGING": "1",
        "HF_HUB_OFFLINE": "1",
    }


class _DynamoService(Service):
    def total(self, name, **labels):
        """The sum of Dynamo's samples that have this name and these labels."""
        families = text_string_to_metric_families(self.request("/metrics")[1].decode())
        samples = (sample for family in families for sample in family.samples)
        named = (sample for sample in samples if sample.name.removesuffix("_total") == name)
        return sum(sample.value for sample in named if labels.items() <= sample.labels.items())


class Worker(_DynamoService):
    """Each model name gets a namespace, so that one frontend can serve several sets of workers."""

    def __init__(self, folder, model, name, *flags, env=None):
        self.name = name
        self._env = env = variables(folder) | {"DYN_NAMESPACE": name} | (env or {})
        super().__init__("dynamo", model, "--threads", 1, "--served-model-name", name, *flags, env=env)

    @property
    def id(self):
        return int(wait_until(lambda: re.search(r"as worker (\d+)", self.log), "the worker's id")[1])

    @property
    def engine(self):
        return next(each for each in self.family()[1:] if "atomlike.engine.main" in " ".join(each.cmdline()))

    @property
    def num_open(self):
        """The requests that have reached this worker and have not ended."""
        return self.total("dynamo_component_inflight_requests", dynamo_endpoint="generate")

    def ask_directly(self, bodies):
        """The chunks of each request, as the worker yields them."""
        with tempfile.NamedTemporaryFile() as file:
            Path(file.name).write_text(json.dumps(bodies))
            line = [sys.executable, "-m", "tests.dynamo.direct_client", f"{self.name}.backend.generate"]
            subprocess.run([*line, file.name], env=environment(self._env), check=True, timeout=300)
            return json.loads(Path(file.name).read_text())

    def pinned(self, rank=0):
        """The fields that send a request to this worker."""
        return {"model": self.name, "nvext": {"backend_instance_id": self.id, "dp_rank": rank}}


class Frontend(_DynamoService):
    def __init__(self, folder, *flags):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._log = tempfile.TemporaryFile("ab+")  # noqa: SIM115
        line = ["--http-host", "127.0.0.1", "--http-port", self.port, *flags]
        self.process = subprocess.Popen(
            [sys.executable, "-m", "dynamo.frontend", *map(str, line)],
            env=environment(variables(folder) | {"HOME": str(folder)}),  # It keeps tokenizers under HOME.
            stdout=self._log,
            stderr=self._log,
        )

    @property
    def worker_ids(self):
        instances = self.json("/health")["instances"]
        return {each["instance_id"] for each in instances if each["endpoint"] == "generate"}

    def wait_for(self, worker):
        body = {"prompt": [5], "max_tokens": 1} | worker.pinned()
        wait_until(lambda: self.request(COMPLETIONS, body)[0] == 200, f"the frontend to find {worker.name}")


class OpenStream(contextlib.closing):
    """A streamed request that is read only on demand. Closing it drops the connection."""

    def __init__(self, frontend, path, body):
        super().__init__(self)
        self._connection = http.client.HTTPConnection("127.0.0.1", frontend.port, timeout=120)
        data = json.dumps(body | {"stream": True})
        self._connection.request("POST", path, data, {"Content-Type": "application/json"})
        self._reply = None

    def __iter__(self):
        self._reply = self._reply or self._connection.getresponse()
        assert self._reply.status == 200, self._reply.read()
        return (
            json.loads(line[6:]) for line in iter(self._reply.readline, b"") if line.startswith(b"data: {")
        )

    def close(self):
        if self._reply:
            self._reply.close()
        self._connection.close()


def tokens_of(events):
    """By choice of a chat with logprobs, streamed or not: its token ids, and then its finish reason."""
    choices = {}
    for event in events:
        assert "choices" in event, event
        for choice in event["choices"]:
            tokens = choices.setdefault(choice["index"], [])
            tokens += [entry["token_id"] for entry in (choice.get("logprobs") or {}).get("content") or ()]
            tokens += filter(None, [choice.get("finish_reason")])
    return choices


def as_tokens(outputs):
    """The same, from `LLM`'s outputs."""
    return {output.index: [*output.token_ids, output.finish_reason] for output in outputs}


@contextlib.contextmanager
def suspended(process):
    process.suspend()
    try:
        yield
    finally:
        process.resume()
