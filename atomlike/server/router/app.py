"""The router's routes and metrics, and its life from start to shutdown."""

import asyncio
import contextlib
import functools
import logging
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from starlette.requests import Request
from starlette.responses import Response

from atomlike.errors import RequestError
from atomlike.server.http import sockets
from atomlike.server.http.app import HttpApp
from atomlike.server.http.auth import Keys
from atomlike.server.http.listener import listening
from atomlike.server.http.openapi import Operation
from atomlike.server.http.process import first_of, raise_open_files_limit, stop_signals
from atomlike.server.http.request import RawRequest
from atomlike.server.http.responses import json_response
from atomlike.server.router.forwarder import RequestForwarder
from atomlike.server.router.policy import Policy
from atomlike.server.router.worker_pool import WorkerPool
from atomlike.server.routes import ROUTES
from atomlike.server.routes.info import HealthResponse, ModelList, ServerInfo

_MODELS = Operation("GET", "/v1/models", "The model that is served", response=ModelList)
_SERVER_INFO = Operation("GET", "/server_info", "The settings of one worker", response=ServerInfo)
_HEALTH = Operation("GET", "/health", "200 while a worker can answer", response=HealthResponse)
_METRICS = Operation("GET", "/metrics", "Prometheus metrics", response=str, media_type="text/plain")
_SHUTTING_DOWN = "the router is shutting down"

logger = logging.getLogger(__name__)


class Router:
    """Serves the server's API by forwarding each request to the workers in a pool."""

    def __init__(self, pool: WorkerPool, policy: Policy, keys: Keys) -> None:
        self._pool = pool
        self._policy = policy
        self._num_failovers = 0
        self._deadlines: set[asyncio.Timeout] = set()  # Each request has one, which expires at shutdown.
        self.app = HttpApp("router", keys)
        generate = functools.partial(self._handle, RequestForwarder.generate)
        forward = functools.partial(self._handle, RequestForwarder.forward)
        for path, route in ROUTES.items():
            self.app.add_raw_route(route.operation(path), generate if route.generates else forward)
        self.app.add_raw_route(_MODELS, forward)
        self.app.add_raw_route(_SERVER_INFO, forward)
        self.app.add_control_route(_HEALTH, self._health)
        self.app.add_control_route(_METRICS, self._metrics)

    async def run(self, sock: socket.socket, drain_timeout: float) -> None:
        """Serve until SIGTERM or SIGINT, then drain for `drain_timeout` seconds or until a second signal."""
        signals = stop_signals()
        raise_open_files_limit()
        async with self.serving(sock):
            logger.info("routing at %s, policy %s", sockets.url_of(sock), self._policy)
            await signals.get()
            self.app.draining = True
            logger.info("draining %d requests, for up to %g s", self.app.num_in_flight, drain_timeout)
            await first_of(self.app.wait_until_idle(), asyncio.sleep(drain_timeout), signals.get())

    @contextlib.asynccontextmanager
    async def serving(self, sock: socket.socket) -> AsyncIterator[None]:
        """Serve until the block ends. Requests that are still running at that point end with an error."""
        async with self._pool.running(), listening(self.app, sock):
            try:
                yield
            finally:
                self.app.draining = True
                for deadline in self._deadlines:
                    deadline.reschedule(0)

    async def _handle(
        self, answer: Callable[[RequestForwarder], Awaitable[Response | None]], request: RawRequest
    ) -> Response | None:
        forwarder = RequestForwarder(self._pool, self._policy, request)
        deadline = asyncio.timeout(None)
        try:
            async with deadline:
                self._deadlines.add(deadline)
                return await answer(forwarder)
        except TimeoutError:
            if not request.events.started:
                raise RequestError(None, _SHUTTING_DOWN, 503) from None
            await forwarder.fail_stream(_SHUTTING_DOWN)
            return None
        finally:
            self._deadlines.discard(deadline)
            self._num_failovers += forwarder.num_failures

    async def _health(self, _: Request) -> Response:
        self.app.refuse_if_draining()
        if problem := self._pool.problem():
            raise RequestError(None, problem, 503)
        return json_response(HealthResponse("ok"))

    async def _metrics(self, _: Request) -> Response:
        return Response(generate_latest(self), media_type=CONTENT_TYPE_LATEST)

    def collect(self) -> Iterator[Metric]:
        """Yield the metrics. This method makes the router a Prometheus collector."""
        yield GaugeMetricFamily(
            "atomlike:router_requests_running", "Client requests in progress", self.app.num_in_flight
        )
        yield CounterMetricFamily(
            "atomlike:router_failovers", "Calls that a worker failed", self._num_failovers
        )
        for family, name, meaning in (
            (GaugeMetricFamily, "healthy", "1 if the worker's last health check passed"),
            (GaugeMetricFamily, "load", "Calls in flight to the worker"),
            (CounterMetricFamily, "requests", "Calls made to the worker"),
        ):
            metric = family(f"atomlike:router_worker_{name}", meaning, labels=("worker", "role"))
            for worker in self._pool.workers:
                metric.add_metric((worker.url, worker.role), getattr(worker, name))
            yield metric
