"""The router's routes and metrics, and its life from start to shutdown."""

import asyncio
import contextlib
import dataclasses
import logging
import socket
from collections.abc import AsyncIterator, Iterable, Iterator

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from starlette.requests import Request
from starlette.responses import Response

from atomlike.errors import RequestError
from atomlike.frontend.output_budget import SMALL_BYTES, OutputAccount, OutputBudget
from atomlike.server import admin
from atomlike.server.http import sockets
from atomlike.server.http.app import HttpApp
from atomlike.server.http.auth import Keys
from atomlike.server.http.limits import MAX_BUFFERED_BYTES
from atomlike.server.http.listener import listening
from atomlike.server.http.metrics import HttpMetrics
from atomlike.server.http.openapi import Operation
from atomlike.server.http.process import first_of, raise_open_files_limit, stop_signals, supervised
from atomlike.server.http.request import RawRequest
from atomlike.server.http.responses import json_response
from atomlike.server.response_store import DEFAULT_STORE_MIB
from atomlike.server.router.broadcast import BroadcastResponse, broadcast
from atomlike.server.router.forwarder import RequestForwarder
from atomlike.server.router.kv_index import KVIndex
from atomlike.server.router.policy import Policy
from atomlike.server.router.retries import RetryBudget
from atomlike.server.router.worker_pool import WorkerPool
from atomlike.server.routes import ROUTES
from atomlike.server.routes.info import GET_MODEL, HealthResponse, ModelInfo, ModelList, ServerInfo
from atomlike.server.stored_responses import StoredResponses
from atomlike.server.whole_reply import whole_response

_SERVER_INFO = (
    Operation("GET", "/server_info", "The settings of one worker", response=ServerInfo),
    Operation("GET", "/get_server_info", "SGLang's name for /server_info", response=ServerInfo),
)
_FORWARDED = (
    Operation("GET", "/v1/models", "The model that is served", response=ModelList),
    Operation("GET", "/get_model_info", "The model, in SGLang's format", response=ModelInfo),
    admin.IS_SLEEPING,
)
_BROADCAST = (
    Operation("POST", "/start_profile", "Start a trace on every worker", response=BroadcastResponse),
    Operation("POST", "/stop_profile", "Write every worker's traces", response=BroadcastResponse),
    *(dataclasses.replace(operation, response=BroadcastResponse) for operation in admin.COMMANDS),
)
_HEALTH = Operation("GET", "/health", "200 while a worker can answer", response=HealthResponse)
_METRICS = Operation("GET", "/metrics", "Prometheus metrics", response=str, media_type="text/plain")
_SHUTTING_DOWN = "the router is shutting down"

logger = logging.getLogger(__name__)


class Router:
    """Serves the server's API by forwarding each request to the workers in a pool."""

    def __init__(
        self,
        pool: WorkerPool,
        policy: Policy,
        keys: Keys,
        max_buffered_bytes: int = MAX_BUFFERED_BYTES,
        allowed_origins: Iterable[str] = (),
        response_store_bytes: int = DEFAULT_STORE_MIB << 20,
        worker_key: str | None = None,
    ) -> None:
        """`worker_key` is the API key with which the policy `kv_aware` reads the workers' settings."""
        self._pool = pool
        self._policy = policy
        self._num_failovers = 0
        self._output_budget = OutputBudget()
        self._deadlines: set[asyncio.Timeout] = set()  # Each request has one, which expires at shutdown.
        self._recoveries: set[asyncio.Future[None]] = set()
        metrics = HttpMetrics("atomlike:router_", ("complete", "abort", "error"))
        metrics.registry.register(self)
        self._kv_index = KVIndex(pool, worker_key) if policy == "kv_aware" else None
        if self._kv_index:
            metrics.registry.register(self._kv_index)
        self.app = HttpApp("router", keys, max_buffered_bytes, metrics, allowed_origins)
        self._responses = StoredResponses(self.app, response_store_bytes, keys_checked_later=True)
        for path, route in ROUTES.items():
            self.app.add_raw_route(
                route.operation(path), self._generate if route.runs_model else self._forward
            )
        for operation in _FORWARDED:
            self.app.add_raw_route(operation, self._forward)
        for operation in _SERVER_INFO:
            self.app.add_raw_route(operation, self._server_info)
        self.app.add_raw_route(GET_MODEL, self._model)
        for operation in _BROADCAST:
            self.app.add_raw_route(operation, self._broadcast)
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
        index = self._kv_index
        following = supervised("following KV events", index.run()) if index else contextlib.nullcontext()
        async with self._pool.running(), following, listening(self.app, sock):
            try:
                yield
            finally:
                self.app.draining = True
                for deadline in self._deadlines:
                    deadline.reschedule(0)

    async def _forward(self, request: RawRequest) -> Response:
        with self._forwarder(request) as forwarder:
            async with self._until_shutdown():
                return self._within_budget(await forwarder.forward())

    async def _model(self, request: RawRequest) -> Response:
        request.path = (
            "/v1/models"  # The entry is picked from the list, so no client chooses a worker's path.
        )
        reply = await self._forward(request)
        if reply.status_code != 200:
            return reply
        return json_response(msgspec.json.decode(reply.body, type=ModelList).find(request.path_params["id"]))

    async def _server_info(self, request: RawRequest) -> Response:
        """One worker answers, but any worker that forces acceptance spoils the replies, so all count."""
        reply = await self._forward(request)
        forced = self._pool.forced_acceptance_length
        if reply.status_code != 200 or forced is None:
            return reply
        info = msgspec.json.decode(reply.body, type=dict[str, object])
        return json_response(info | {"forced_acceptance_length": forced})

    async def _broadcast(self, request: RawRequest) -> Response:
        async with self._until_shutdown():
            return await broadcast(self._pool, request)

    async def _generate(self, request: RawRequest) -> Response | None:
        with self._forwarder(request) as forwarder:
            status = None  # It stays None if the client leaves.
            try:
                async with self._until_shutdown():
                    reply = await forwarder.generate(self._responses)
                status = 200 if reply is None else reply.status_code
                return None if reply is None else self._within_budget(reply)
            except RequestError as error:
                status = error.status
                if not request.events.started:
                    raise
                await forwarder.fail_stream(error)
                return None
            except Exception:
                status = 500
                raise
            finally:
                self._record_ending(request, forwarder, status)

    def _within_budget(self, reply: Response) -> Response:
        """Count a large answer as held until its client has read it, as a server does."""
        if reply.status_code != 200 or len(reply.body) <= SMALL_BYTES:
            return reply
        return whole_response(bytes(reply.body), lambda: OutputAccount(self._output_budget))

    @contextlib.contextmanager
    def _forwarder(self, request: RawRequest) -> Iterator[RequestForwarder]:
        with contextlib.closing(RetryBudget(self._recoveries)) as retries:
            try:
                yield RequestForwarder(self._pool, self._policy, request, retries, self._kv_index)
            finally:
                self._num_failovers += retries.num_failures
                request.release_body()

    @contextlib.asynccontextmanager
    async def _until_shutdown(self) -> AsyncIterator[None]:
        deadline = asyncio.timeout(None)
        try:
            async with deadline:
                self._deadlines.add(deadline)
                yield
        except TimeoutError:
            raise RequestError(None, _SHUTTING_DOWN, 503) from None
        finally:
            self._deadlines.discard(deadline)

    def _record_ending(self, request: RawRequest, forwarder: RequestForwarder, status: int | None) -> None:
        if status is not None and status >= 400 and not request.events.started:
            return  # The app logs and counts this as a refusal.
        reason = forwarder.stream_ending or (
            "abort" if status is None else "error" if status >= 400 else "complete"
        )
        self.app.metrics.finished.labels(reason).inc()
        if reason == "complete":
            self.app.metrics.latency.observe(request.log.seconds)
        workers = ", ".join(f"{worker.role} {worker.url}" for worker in forwarder.workers)
        request.log.finish_reason = reason
        request.log.write(f"{request.path}: {request.log.seconds:.2f} s, by {workers}")

    async def _health(self, _: Request) -> Response:
        self.app.refuse_if_draining()
        if problem := self._pool.problem():
            raise RequestError(None, problem, 503)
        forced = self._pool.forced_acceptance_length or msgspec.UNSET
        return json_response(HealthResponse("ok", forced_acceptance_length=forced))

    async def _metrics(self, _: Request) -> Response:
        return Response(generate_latest(self.app.metrics.registry), media_type=CONTENT_TYPE_LATEST)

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
