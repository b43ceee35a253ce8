"""Workers that fail on demand, and a router in front of them, in the test's own event loop."""

import asyncio
import contextlib
import json

import aiohttp
from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

from atomlike.server.http import sockets
from atomlike.server.http.auth import Keys
from atomlike.server.router.app import Router
from atomlike.server.router.worker_pool import WorkerPool
from tests.support.processes import Service

PATH = "/v1/completions"


def chunk(name, token, finish=None, padding=0):
    choice = {"index": 0, "text": f"<{token}>", "token_ids": [token], "finish_reason": finish}
    return f"data: {json.dumps({'id': name, 'choices': [choice], 'padding': 'x' * padding})}\n\n".encode()


def reply_headers(request, media_type):
    return {
        "Content-Type": media_type,
        "X-Request-Id": request.headers.get("X-Request-Id", "none"),
        "X-Private": "1",
    }


class FakeWorker:
    """Streams the numbers from its resume point to `max_tokens`. At token `fails_at` it acts out `fault`."""

    def __init__(self, fault=None, fails_at=0, reply=b"{}", status=200, padding=0):
        self.fault, self.fails_at, self.reply, self.status = fault, fails_at, reply, status
        self.health, self.requests, self.cancelled, self.go = 200, [], 0, asyncio.Event()
        self.padding, self.written, self.peers = padding, 0, set()
        self.released, self.transports = [], set()

    async def handle(self, request):
        self.transports.add(request.transport)
        if request.path == "/health":
            return web.Response(status=self.health)
        if request.path == "/release_kv":
            self.released.append(request.headers["X-KV-Hold-Id"])
            return web.Response()
        self.peers.add(request.transport.get_extra_info("peername"))
        self.requests.append((await request.read(), request.headers))
        body = json.loads(self.requests[-1][0] or "{}")
        try:
            if body.get("stream") and self.status == 200:
                return await self._stream(request, body)
            await self._fail(request, None)
            return web.Response(
                body=self.reply, status=self.status, headers=reply_headers(request, "application/json")
            )
        except asyncio.CancelledError:
            self.cancelled += 1
            raise

    async def open_stream(self, request):
        stream = web.StreamResponse(headers=reply_headers(request, "text/event-stream"))
        await stream.prepare(request)
        return stream

    async def _stream(self, request, body):
        stream = await self.open_stream(request)
        sent = body.get("resume_token_ids", [[]])[0]
        for token in range(len(sent), body["max_tokens"]):
            if token == self.fails_at and await self._fail(request, stream):
                return stream
            finish = "length" if token == body["max_tokens"] - 1 else None
            await stream.write(chunk(self.url, token, finish, self.padding))
            self.written += 1
        await stream.write(b"data: [DONE]\n\n")
        return stream

    async def _fail(self, request, stream):
        if self.fault == "wait":
            await self.go.wait()
            return False
        if self.fault == "error":
            await stream.write(b'data: {"error": {"message": "the engine died", "code": 500}}\n\n')
        if self.fault == "cut":
            if stream:
                await stream.write(chunk(self.url, 99)[:30])
            request.transport.close()
        return self.fault

    def close_connections(self):
        for transport in filter(None, self.transports):
            transport.close()

    @property
    def bodies(self):
        return [json.loads(body) for body, _ in self.requests]


@contextlib.asynccontextmanager
async def started(*workers):
    async with contextlib.AsyncExitStack() as stack:
        for worker in workers:
            runner = web.ServerRunner(
                web.Server(worker.handle, handler_cancellation=True), shutdown_timeout=0.01
            )
            await runner.setup()
            stack.push_async_callback(runner.cleanup)
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            worker.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        yield


@contextlib.asynccontextmanager
async def routed(*decode_workers, prefill_workers=(), keys=(), policy="round_robin", **options):
    async with started(*prefill_workers, *decode_workers):
        router = Router(
            WorkerPool([w.url for w in prefill_workers], [w.url for w in decode_workers]),
            policy,
            Keys(keys),
            **options,
        )
        sock = sockets.reserve("127.0.0.1", 0)
        async with router.serving(sock), session(sockets.url_of(sock)) as client:
            yield client


def session(url):
    return aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0))


@contextlib.asynccontextmanager
async def router_process(*words):
    """Yield a real `atomlike route` and a client of it."""
    router = Service("route", *words)
    try:
        await asyncio.to_thread(router.__enter__)
        async with session(router.url) as client:
            yield router, client
    finally:
        router.kill()


async def metric(client, name, **labels):
    families = text_string_to_metric_families(await (await client.get("/metrics")).text())
    samples = [each for family in families for each in family.samples if each.name == f"atomlike:{name}"]
    return sum(each.value for each in samples if labels.items() <= each.labels.items())


async def until_health(client, status):
    while (await client.get("/health")).status != status:
        await asyncio.sleep(0.01)


async def streamed(client, path=PATH, **body):
    return await events_of(await client.post(path, json={"stream": True, "max_tokens": 5, **body}))


async def events_of(reply):
    lines = [line[6:] for line in (await reply.read()).split(b"\n\n") if line]
    return [line.decode() if line == b"[DONE]" else json.loads(line) for line in lines]


def text_of(events):
    return "".join(event["choices"][0]["text"] for event in events[:-1])
