import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from atomlike.cli import main
from tests.deploy.recipes import SINGLE

WORKLOAD = {"random-input-len": 20, "random-output-len": 4, "num-prompts": 4, "ignore-eos": True}


class Scripted(ThreadingHTTPServer):
    """A server that misbehaves on request. `script(number, body)` gives a status, or yields events."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.lock = threading.Lock()
        self.bodies, self.keys = [], set()
        self.script = self.answer

    @staticmethod
    def answer(number, body):
        for _ in range(body["max_tokens"]):
            yield {"choices": [{"text": " a", "finish_reason": None}]}
        yield {"choices": [{"text": "", "finish_reason": "length"}]}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b'{"data": [{"id": "listed model"}]}')

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with self.server.lock:
            number = len(self.server.bodies)
            self.server.bodies.append(body)
            self.server.keys.add(self.headers["Authorization"])
        reply = self.server.script(number, body)
        self.send_response(reply if isinstance(reply, int) else 200)
        self.end_headers()
        for event in () if isinstance(reply, int) else reply:
            self.wfile.write(event if isinstance(event, bytes) else f"data: {json.dumps(event)}\n\n".encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def scripted():
    with Scripted() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def run_cell(tmp_path):
    def run(*flags, **settings):
        cell = {
            "name": "cell",
            "recipe": str(SINGLE),
            "rehearse": True,
            "workload": WORKLOAD,
            "concurrency": 2,
        }
        (tmp_path / "cells.yaml").write_text(json.dumps({"version": 1, "cells": [cell | settings]}))
        status = main(["cells", "run", str(tmp_path / "cells.yaml"), "--out", str(tmp_path / "out"), *flags])
        result = json.loads((tmp_path / "out/cell.json").read_text())
        assert status == (result["status"] == "failed")
        return result, {
            (gate["gate"], gate["subject"]) for gate in result["gates"] if gate["status"] == "failed"
        }

    return run
