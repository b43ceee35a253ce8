"""A Hugging Face hub on loopback, with as much of its API as downloads use."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class MockHub(ThreadingHTTPServer):
    """Every repository has the same commits. Those whose name starts with "gated/" refuse downloads."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits, self.refs, self.requests = {}, {}, []
        self.card = None  # This is the metadata at the top of every model card.
        self.refuses_downloads = False  # With this, every repository is gated.
        self.refs_after_a_download = {}  # These move as soon as any file has been fetched.

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def commit(self, ref, files):
        sha = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        self.commits[sha], self.refs[ref] = files, sha
        return sha

    def env(self, home):
        """The variables with which a process uses this hub, and a cache under `home`."""
        return {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_TOKEN": "",
        }


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append(self.path)
        route = r"(?:/api/models)?/([^/]+/[^/]+)/(revision|tree|resolve)/([^/?]+)/?([^?]*)"
        if not (found := re.match(route, self.path)):
            return self.answer(404)
        repo, action, revision, name = found.groups()
        sha = hub.refs.get(revision, revision)
        if (files := hub.commits.get(sha)) is None:
            return self.answer(404, headers={"X-Error-Code": "RevisionNotFound"})
        if action == "revision":
            siblings = [{"rfilename": name} for name in files]
            return self.answer(200, {"id": repo, "sha": sha, "siblings": siblings, "cardData": hub.card})
        oids = {path: hashlib.sha1(data).hexdigest() for path, data in files.items()}
        if action == "tree":
            tree = [{"type": "file", "path": n, "size": len(files[n]), "oid": oids[n]} for n in files]
            return self.answer(200, tree)
        if repo.startswith("gated/") or hub.refuses_downloads:
            return self.answer(401, headers={"X-Error-Code": "GatedRepo"})
        hub.refs |= hub.refs_after_a_download
        return self.answer(200, files[name], {"X-Repo-Commit": sha, "ETag": f'"{oids[name]}"'})

    do_HEAD = do_GET

    def answer(self, status, content=b"", headers=None):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass
