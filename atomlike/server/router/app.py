"""The router's HTTP server."""

import asyncio
import contextlib
import logging
import signal
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from atomlike.errors import RequestError
from atomlike.server.http import sockets
from atomlike.server.http.auth import Keys
from atomlike.server.http.limits import MAX_BODY_BYTES, too_large
from atomlike.server.router.body import split_fields
from atomlike.server.router.forwarder import RequestForwarder, error_response
from atomlike.server.router.policy import Policy
from atomlike.server.router.worker_pool import WorkerPool

GENERATING = ("/v1/completions", "/v1/chat/completions", "/v1/messages", "/generate")

logger = logging.getLogger(__name__)


class Router:
    def __init__(self, pool: WorkerPool, policy: Policy, keys: Keys) -> None:
        self._pool, self._policy, self._keys = pool, policy, keys
        self._draining = False
        self._running = 0
        self._idle = asyncio.Event()
        self._idle.set()
        self._failovers = 0
        self.app = web.Application(middlewares=[self._gate], client_max_size=MAX_BODY_BYTES)
        self.app.add_routes(
            [
                *(web.post(path, self._generate) for path in GENERATING),
                *(
                    web.post(path, self._forward)
                    for path in ("/tokenize", "/detokenize", "/v1/messages/count_tokens")
                ),
                *(web.get(path, self._forward) for path in ("/v1/models", "/server_info")),
                web.get("/health", self._health),
                web.get("/metrics", self._metrics),
            ]
        )

    @contextlib.asynccontextmanager
    async def serving(self, sock: socket.socket) -> AsyncIterator[None]:
        # With handler_cancellation, a client's leaving cancels its handler, and so its calls to workers.
        runner = web.AppRunner(self.app, handler_cancellation=True, access_log=None, shutdown_timeout=0.1)
        async with self._pool.running():
            await runner.setup()
            try:
                sockets.listen(sock)
                await web.SockSite(runner, sock, backlog=sockets.BACKLOG).start()
                yield
            finally:
                await runner.cleanup()

    async def run(self, sock: socket.socket, drain_s: float) -> None:
        """Serve until SIGTERM or SIGINT. Then refuse new requests, and give the others `drain_s` to end."""
        stop = asyncio.Event()

        def on_signal() -> None:
            (self._idle if stop.is_set() else stop).set()  # a second signal ends the wait

        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, on_signal)
        async with self.serving(sock):
            logger.info("routing at %s, policy %s", sockets.url_of(sock), self._policy)
            await stop.wait()
            self._draining = True
            logger.info("draining %d requests, for up to %g s", self._running, drain_s)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._idle.wait(), drain_s)

    @web.middleware
    async def _gate(
        self, request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        try:
            self._keys.caller(request.path, request.headers)
            if (request.content_length or 0) > MAX_BODY_BYTES:
                raise too_large()
            return await handler(request)
        except RequestError as error:
            return error_response(error, request.path)
        except web.HTTPRequestEntityTooLarge:
            return error_response(too_large(), request.path)
        except web.HTTPClientError as error:
            problem = f"{request.method} {request.path!r:.200}: {error.reason}"
            return error_response(RequestError(None, problem, error.status), request.path)

    @contextlib.contextmanager
    def _relay(self, request: web.Request) -> Iterator[RequestForwarder]:
        if self._draining:
            raise RequestError(None, "the router is shutting down", 503)
        self._running += 1
        self._idle.clear()
        relay = RequestForwarder(self._pool, self._policy, request)
        try:
            yield relay
        finally:
            self._failovers += relay.failures
            self._running -= 1
            if not self._running:
                self._idle.set()

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        with self._relay(request) as relay:
            return await relay.generate(split_fields(await request.read()))

    async def _forward(self, request: web.Request) -> web.StreamResponse:
        with self._relay(request) as relay:
            return await relay.forward(await request.read() if request.method == "POST" else None)

    async def _health(self, request: web.Request) -> web.Response:
        if problem := "the router is shutting down" if self._draining else self._pool.problem():
            raise RequestError(None, problem, 503)
        return web.json_response({"status": "ok"})

    async def _metrics(self, request: web.Request) -> web.Response:
        return web.Response(body=generate_latest(self), headers={"Content-Type": CONTENT_TYPE_LATEST})

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily(
            "atomlike:router_requests_running", "Client requests in progress", self._running
        )
        yield CounterMetricFamily("atomlike:router_failovers", "Calls that a worker failed", self._failovers)
        for family, name, meaning in (
            (GaugeMetricFamily, "healthy", "1 if the worker's last health check passed"),
            (GaugeMetricFamily, "load", "Calls in flight to the worker"),
            (CounterMetricFamily, "requests", "Calls made to the worker"),
        ):
            metric = family(f"atomlike:router_worker_{name}", meaning, labels=("worker", "role"))
            for worker in self._pool.workers:
                metric.add_metric((worker.url, worker.role), getattr(worker, name))
            yield metric
