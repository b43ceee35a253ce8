"""What a client can make the router hold, and what the router does when it runs short itself."""

import asyncio
import errno
import json
import math
import os
import resource
import signal
import socket
import time
import tracemalloc

import aiohappyeyeballs
import aiohttp
import psutil
import pytest
from aiohttp import web

from atomlike.errors import EngineError
from atomlike.frontend import output_budget
from atomlike.server.http import sockets
from atomlike.server.http.auth import Keys
from atomlike.server.http.limits import MAX_BODY_BYTES
from atomlike.server.router import worker_pool
from atomlike.server.router.app import Router
from atomlike.server.router.worker_pool import WorkerPool
from tests.router.fake_workers import (
    PATH,
    FakeWorker,
    metric,
    routed,
    router_process,
    session,
    started,
    streamed,
    text_of,
    until_health,
)
from tests.router.tools import in_a_loop, until
from tests.support.processes import free_port


async def connect(url, head):
    reader, writer = await asyncio.open_connection("127.0.0.1", int(str(url).rpartition(":")[2]))
    writer.write(head)
    return reader, writer


def post(body, length=None):
    return b"POST %b HTTP/1.1\r\nContent-Length: %d\r\n\r\n%b" % (PATH.encode(), length or len(body), body)


@pytest.mark.slow
@in_a_loop
async def test_700_streams_pass_under_a_soft_limit_of_1024_files():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))  # The router inherits this.
        async with (
            started(worker := FakeWorker("wait", 2)),
            router_process("--worker", worker.url) as (router, client),
        ):
            resource.setrlimit(resource.RLIMIT_NOFILE, (4096, limits[1]))
            streams = [asyncio.create_task(streamed(client)) for _ in range(700)]
            await until(lambda: len(worker.requests) == 700 or any(each.done() for each in streams))
            worker.go.set()
            assert {text_of(events) for events in await asyncio.gather(*streams)} == {"<0><1><2><3><4>"}
            assert "is down" not in router.log
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.slow
@in_a_loop
async def test_a_router_with_no_file_descriptor_left_blames_itself():
    class Closing(FakeWorker):
        async def handle(self, request):
            reply = await super().handle(request)
            reply.force_close()  # So every call and every probe needs a new socket.
            return reply

    async with (
        started(worker := Closing()),
        router_process("--worker", worker.url.replace("127.0.0.1", "localhost")) as (router, client),
    ):
        await (await client.post(PATH, json={})).read()
        process = psutil.Process(router.process.pid)
        limits = process.rlimit(psutil.RLIMIT_NOFILE)
        process.rlimit(psutil.RLIMIT_NOFILE, (3, limits[1]))
        reply = await client.post(PATH, json={})
        assert reply.status == 503 and "the router cannot call its workers" in await reply.text()
        await until(lambda: "keep their last known health" in router.log)
        process.rlimit(psutil.RLIMIT_NOFILE, limits)
        assert (await client.post(PATH, json={})).status == 200 and "is down" not in router.log


@pytest.mark.parametrize("code", [errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL, errno.ENOBUFS, None])
@in_a_loop
async def test_the_routers_own_failure_never_marks_a_worker_down(code, monkeypatch):
    attempts = []

    async def fail(*_, **__):
        attempts.append(code)
        raise OSError(code, os.strerror(code)) if code else MemoryError

    async with routed(worker := FakeWorker()) as client:
        await (await client.post(PATH, json={})).read()
        with monkeypatch.context() as patch:
            patch.setattr(aiohappyeyeballs, "start_connection", fail)
            worker.close_connections()
            await until(lambda: len(attempts) >= 3)  # These are health probes.
            reply = await client.post(PATH, json={})
            assert reply.status == 503 and "the router cannot call its workers" in await reply.text()
            assert await metric(client, "router_worker_healthy") == 1
        assert (await client.post(PATH, json={})).status == 200
        assert await metric(client, "router_failovers_total") == 0


@in_a_loop
async def test_a_probe_that_the_router_slept_through_says_nothing_about_the_worker(monkeypatch, caplog):
    class Freezing(FakeWorker):
        async def handle(self, request):
            if self.go.is_set():
                self.go.clear()
                time.sleep(1.1)  # The router shares this event loop.
                await asyncio.sleep(0.1)
            return await super().handle(request)

    monkeypatch.setattr(worker_pool, "PROBE_TIMEOUT_S", 1.0)
    monkeypatch.setattr(worker_pool, "_LATE_S", 0.05)
    async with routed(worker := Freezing()):
        worker.go.set()
        await until(lambda: "last known health" in caplog.text or "is down" in caplog.text)
    assert "is down" not in caplog.text


@in_a_loop
async def test_a_worker_that_restarts_under_the_same_name_is_taken_back_at_the_next_probe(monkeypatch):
    """A Kubernetes pod keeps its name, but gets a new IP address."""
    port, worker, address, resolve = free_port(), FakeWorker(), "127.0.0.1", socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *args, **kwargs: resolve(address, *args, **kwargs))
    pool = WorkerPool([], [f"http://localhost:{port}"])
    probes, probe = [], pool._probe
    monkeypatch.setattr(pool, "_probe", lambda each: probes.append(each) or probe(each))
    async with pool.running():
        for address in ("127.0.0.1", "127.0.0.2"):
            runner = web.ServerRunner(web.Server(worker.handle), shutdown_timeout=0.01)
            await runner.setup()
            await web.TCPSite(runner, address, port).start()
            probes.clear()
            await until(lambda: pool.workers[0].healthy or len(probes) > 2)
            assert pool.workers[0].healthy
            await runner.cleanup()
            await until(lambda: not pool.workers[0].healthy)


@in_a_loop
async def test_a_bug_in_the_health_checks_ends_the_router_and_its_requests(monkeypatch):
    async def serve():
        async with router.serving(sock):
            await asyncio.Event().wait()

    async with started(worker := FakeWorker("wait", 2)):
        router = Router(WorkerPool([], [worker.url]), "round_robin", Keys())
        sock = sockets.reserve("127.0.0.1", 0)
        sockets.listen(sock)
        serving = asyncio.create_task(serve())
        async with session(sockets.url_of(sock)) as client:
            await until_health(client, 200)
            events = asyncio.create_task(streamed(client))
            await until(lambda: worker.requests)
            monkeypatch.setattr(worker_pool, "_NO_TOKENIZER", None)
            with pytest.raises(EngineError, match="health failed: AttributeError"):
                await asyncio.wait_for(serving, 20)
            assert (await events)[-1]["error"]["code"] == 503 and router.app.draining


@pytest.mark.slow
@in_a_loop
async def test_unfinished_uploads_cannot_fill_the_routers_memory():
    async with started(worker := FakeWorker()), router_process("--worker", worker.url) as (router, client):
        process, uploads = psutil.Process(router.process.pid), []
        before = process.memory_info().rss
        for _ in range(30):
            uploads.append(await connect(router.url, post(b"", MAX_BODY_BYTES)))
            for _ in range(31):
                uploads[-1][1].write(bytes(1 << 20))
                await uploads[-1][1].drain()
        assert process.memory_info().rss - before < 640 << 20
        assert await metric(client, "router_requests_refused_total", status="429") > 0
        assert (await client.post(PATH, json={})).status == 200
        for _, writer in uploads:
            writer.close()


@in_a_loop
async def test_a_body_counts_for_as_long_as_the_router_keeps_it():
    body = {"prompt": "a" * 600_000}
    async with routed(worker := FakeWorker("wait"), max_buffered_bytes=1 << 20) as client:
        held = asyncio.ensure_future(client.post(PATH, json=body))
        await until(lambda: worker.requests)
        worker.fault = None
        assert (await client.post(PATH, json=body)).status == 429
        worker.go.set()
        await held
        assert (await client.post(PATH, json=body)).status == 200


@pytest.mark.parametrize("path", [PATH, "/tokenize"])
@in_a_loop
async def test_whole_replies_that_nobody_reads_cannot_fill_the_routers_memory(path, monkeypatch):
    size = 32 << 20  # The sockets' buffers take far less than this.
    monkeypatch.setattr(output_budget, "MAX_TOTAL_BYTES", size + size // 2)
    async with routed(worker := FakeWorker(reply=bytes(size))) as client:
        unread = await client.post(path, json={})
        worker.reply = bytes(size - 1)
        assert await (await client.post(path, json={})).read() == worker.reply
        with pytest.raises(aiohttp.ClientPayloadError):
            await unread.read()


ITEMS = 200_000
MANY_FIELDS = b",".join(b'"%d":0' % number for number in range(ITEMS))
MANY_LISTS = b"[" + b",".join([b"[]"] * ITEMS) + b"]"
COSTLY_BODIES = {
    "fields": (b"{%b}" % MANY_FIELDS, 400),
    "sampling_params": (b'{"stream": true, "sampling_params": {%b}}' % MANY_FIELDS, 400),
    "prompts": (b'{"stream": true, "text": %b}' % MANY_LISTS, 422),
    "stream": (b'{"stream": %b}' % MANY_LISTS, 422),
    "return_token_ids": (b'{"stream": true, "return_token_ids": %b}' % MANY_LISTS, 422),
    "resume_token_ids": (b'{"stream": true, "resume_token_ids": %b}' % MANY_LISTS, 422),
    "half a surrogate pair": (b'{"a": "\\ud83d", "b": %b}' % MANY_LISTS, 422),
    "NaN": (b'{"a": NaN, "b": %b}' % MANY_LISTS, 422),
    "not JSON": (b'{"b": %b,' % MANY_LISTS, 400),
}


@pytest.mark.parametrize("name", COSTLY_BODIES)
@in_a_loop
async def test_the_router_builds_no_object_for_each_item_of_a_body(name):
    class Rejecting(FakeWorker):
        async def handle(self, request):
            async for _ in request.content.iter_any():
                pass
            return web.Response(status=200 if request.path == "/health" else 422)

    body, status = COSTLY_BODIES[name]
    async with routed(Rejecting()) as client:
        await client.post(PATH, json={})
        tracemalloc.start()
        try:
            reply = await client.post("/generate", data=body)
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert reply.status == status and peak < 10 * len(body)


@in_a_loop
async def test_a_large_body_with_half_a_surrogate_pair_reaches_the_worker_unchanged():
    text = json.dumps({"prompt": "\ud83d 🙂 \\ud83d \n" * 9000, "n": 1}).replace("ud83d", "uD83D", 1)
    async with routed(worker := FakeWorker()) as client:
        assert (await client.post(PATH, data=b"\xef\xbb\xbf" + text.encode())).status == 200
    assert worker.bodies == [json.loads(text)]


@in_a_loop
async def test_a_large_body_with_infinity_reaches_the_worker_unchanged():
    """Python's `json` writes these words for a schema's open bounds, and a server accepts them."""
    bounds = {"minimum": -math.inf, "maximum": math.inf, "default": math.nan}
    body = json.dumps({"prompt": "NaN, -Infinity\n" * 9000, "NaN": 1, "tools": bounds}, separators=(",", ":"))
    async with routed(worker := FakeWorker()) as client:
        assert (await client.post(PATH, data=body)).status == 200
    assert worker.requests[0][0] == body.encode()


@pytest.mark.slow
@in_a_loop
async def test_sigterm_is_clean_with_clients_that_never_read():
    async with (
        started(worker := FakeWorker(padding=1 << 16, reply=bytes(20 << 20))),
        router_process("--worker", worker.url, "--drain-timeout", 0.2) as (router, _),
    ):
        requests = post(b'{"stream": true, "max_tokens": 100000}'), post(b"{}"), post(b"{", 9), b"POST /"
        connections = [await connect(router.url, request) for request in requests]
        written = None
        while written != worker.written or not written:
            written = worker.written
            await asyncio.sleep(0.3)
        router.process.send_signal(signal.SIGTERM)
        assert await asyncio.to_thread(router.process.wait) == 0
        assert "Traceback" not in router.log and "ERROR" not in router.log
        for _, writer in connections:
            writer.close()
