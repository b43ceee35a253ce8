"""The router's workers, their health checks and the HTTP calls to them."""

import asyncio
import contextlib
import errno
import logging
import math
import re
import socket
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, field
from urllib.parse import urlsplit

import aiohttp

from atomlike.errors import ConfigError
from atomlike.server.http.listener import KEEP_ALIVE_SECONDS
from atomlike.server.http.process import first_of, supervised
from atomlike.server.router.failures import RouterOverloaded, WorkerFailed, raise_if_own
from atomlike.server.router.policy import RoutingStats

PROBE_EVERY_S = 1.0
PROBE_WHILE_DOWN_S = 0.25
PROBE_TIMEOUT_S = 5.0
CONNECT_WHILE_DOWN_S = (
    1.0  # A host that is restarting may not answer at all, which must not delay the next probe.
)
_LATE_S = 1.0  # If a probe's timer fires this much too late, the router itself was not running.
# An unhealthy worker may be hung, or may only be draining, so its calls are not dropped at once. A call is
# dropped after STALL_S without data, or after LAST_STALL_S if no other worker could take over its request.
STALL_S = 10.0
LAST_STALL_S = 60.0
_NOTIFY_PAUSES_S = (0, 0.05, 0.25, 1, 2, 4)  # A notification is tried once after each of these.
_LAST_NOTIFY_S = 2.0  # At shutdown, notifications get this long to arrive.
_TCP_PROBE_S = 10
_WARN_EVERY_S = 10.0
_DRAINING = b"is shutting down"
_NO_TOKENIZER = re.compile(rb'"tokenizer":\s*false')
_FORCED_ACCEPTANCE = re.compile(rb'"forced_acceptance_length":\s*(\d{1,9}(?:\.\d+)?)')

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class WorkerCall:
    """One HTTP request in flight to a worker. Expiring its deadline aborts it."""

    deadline: asyncio.Timeout
    last_data_at: float = field(default_factory=time.monotonic)

    def record_data(self) -> None:
        self.last_data_at = time.monotonic()


@dataclass(eq=False)
class RemoteWorker(RoutingStats):
    """A server behind the router."""

    url: str
    role: str  # This is "prefill", "decode" or, without P/D, "worker".
    healthy: bool = False
    last_healthy_at: float | None = None  # The time of its last successful health check.
    is_draining: bool = False
    forced_acceptance_length: float | None = None  # This is as of its last successful health check.
    num_starts: int = 0  # The number of times that it has become healthy.
    requests: int = 0
    calls: set[WorkerCall] = field(default_factory=set)

    def set_health(self, problem: str | None) -> None:
        """Mark the worker as unhealthy because of `problem`, or as healthy if that is None."""
        if problem and self.healthy:
            logger.warning("%s %s is down: %s", self.role, self.url, problem)
        elif not problem and not self.healthy:
            logger.info("%s %s is up", self.role, self.url)
            self.num_starts += 1
            self.prefixes.clear()  # It may have restarted with an empty prefix cache.
        self.healthy = not problem
        if self.healthy:
            self.last_healthy_at = time.monotonic()


class WorkerPool:
    def __init__(self, prefill_urls: Sequence[str], decode_urls: Sequence[str]) -> None:
        """Without P/D, `prefill_urls` is empty and `decode_urls` names the plain servers."""
        self.prefill_workers = _workers(prefill_urls, "prefill")
        self.decode_workers = _workers(decode_urls, "decode" if prefill_urls else "worker")
        self.workers = self.prefill_workers + self.decode_workers
        # Workers without a tokenizer answer with token ids, whether or not the client asks for them.
        self.has_tokenizer = True
        self._notifications: set[asyncio.Task[None]] = set()
        self._warned_at = -math.inf

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Open the HTTP client, check every worker once, and keep checking them until the block ends.

        If the checks fail unexpectedly, the block is cancelled and `EngineError` is raised.
        """
        # The router drops an idle connection before the worker does, so that none is closed under a request.
        self._connector = connector = aiohttp.TCPConnector(
            limit=0, keepalive_timeout=0.8 * KEEP_ALIVE_SECONDS, socket_factory=_keepalive_socket
        )
        timeout = aiohttp.ClientTimeout(total=None, sock_connect=PROBE_TIMEOUT_S)
        jar = aiohttp.DummyCookieJar()
        async with aiohttp.ClientSession(connector=connector, timeout=timeout, cookie_jar=jar) as self._http:
            await asyncio.gather(*map(self._probe, self.workers))
            for worker in self.workers:
                if not worker.healthy:
                    logger.info("waiting for %s %s", worker.role, worker.url)
            try:
                async with supervised("checking the workers' health", self._monitor_all()):
                    yield
            finally:
                await self._finish_notifications()

    @property
    def forced_acceptance_length(self) -> float | None:
        """The largest among the workers. One that is down counts, because it may have answered before."""
        return max(filter(None, (worker.forced_acceptance_length for worker in self.workers)), default=None)

    def problem(self) -> str | None:
        """Return why the router is not ready, or None if it is.

        The router waits for a prefill worker only at start-up. After that, decode can compute the prompts.
        """
        if not any(worker.healthy for worker in self.decode_workers):
            return f"no {self.decode_workers[0].role} server is healthy"
        if self.prefill_workers and all(worker.last_healthy_at is None for worker in self.prefill_workers):
            return "no prefill server has come up yet"
        return None

    @contextlib.asynccontextmanager
    async def call(
        self, worker: RemoteWorker, path: str, headers: Mapping[str, str], body: bytes | None
    ) -> AsyncIterator[tuple[aiohttp.ClientResponse, WorkerCall]]:
        """POST `body` to a worker, or send a GET if it is None.

        Leaving the block early closes the connection, which makes the worker abort the request. If the
        worker is unhealthy and the call stalls, the block raises TimeoutError. If the router itself is at
        fault, it raises `RouterOverloaded`.
        """
        async with asyncio.timeout(None) as deadline:
            worker.calls.add(call := WorkerCall(deadline))
            worker.load += 1
            worker.requests += 1
            try:
                method, url = "GET" if body is None else "POST", worker.url + path
                async with self._http.request(
                    method, url, data=body, headers=headers, allow_redirects=False
                ) as reply:
                    yield reply, call
            except (OSError, MemoryError) as error:
                raise_if_own(error)
                if isinstance(error, aiohttp.ClientConnectorError):
                    worker.set_health(str(error))
                raise
            finally:
                worker.load -= 1
                worker.calls.discard(call)

    async def ask(
        self,
        worker: RemoteWorker,
        path: str,
        headers: Mapping[str, str],
        body: bytes | None = None,
        timeout_s: float = PROBE_TIMEOUT_S,
    ) -> tuple[int, bytes]:
        """Return the status and the reply to a question of the router's own, which is no part of the load."""
        method, url = "GET" if body is None else "POST", worker.url + path
        try:
            async with (
                asyncio.timeout(timeout_s),
                self._http.request(method, url, data=body, headers=headers, allow_redirects=False) as reply,
            ):
                return reply.status, await reply.read()
        except (aiohttp.ClientError, OSError) as error:
            raise WorkerFailed(str(error) or f"{path} does not answer") from None

    def notify(self, worker: RemoteWorker, path: str, headers: Mapping[str, str]) -> None:
        """POST to a worker in the background, and ignore its answer. Doing that twice must be harmless."""
        task = asyncio.create_task(self._notify(worker, path, headers))
        self._notifications.add(task)
        task.add_done_callback(self._notifications.discard)

    async def _notify(self, worker: RemoteWorker, path: str, headers: Mapping[str, str]) -> None:
        for pause in _NOTIFY_PAUSES_S:
            await asyncio.sleep(pause)
            try:
                async with (
                    asyncio.timeout(PROBE_TIMEOUT_S),
                    self._http.post(worker.url + path, headers=headers, allow_redirects=False) as reply,
                ):
                    await reply.read()
                return
            except (aiohttp.ClientError, OSError) as error:
                if isinstance(error, OSError) and error.errno == errno.ECONNREFUSED:
                    return  # The process that this was meant for has ended.

    async def _finish_notifications(self) -> None:
        if self._notifications:
            await asyncio.wait(self._notifications, timeout=_LAST_NOTIFY_S)
        for task in self._notifications:
            task.cancel()

    async def _probe(self, worker: RemoteWorker) -> None:
        """Set the worker's health, unless the router's own state keeps it from finding out."""
        try:
            worker.set_health(await self._ask_health(worker))
        except RouterOverloaded as error:
            if (now := time.monotonic()) - self._warned_at > _WARN_EVERY_S:
                self._warned_at = now
                logger.warning("%s; they keep their last known health", error)

    async def _ask_health(self, worker: RemoteWorker) -> str | None:
        """Return what is wrong with the worker, or None."""
        if not worker.healthy:  # It may come back at another IP address, as a Kubernetes pod does.
            self._connector.clear_dns_cache()
        started = time.monotonic()
        timeout = aiohttp.ClientTimeout(sock_connect=None if worker.healthy else CONNECT_WHILE_DOWN_S)
        try:
            async with (
                asyncio.timeout(PROBE_TIMEOUT_S),
                self._http.get(worker.url + "/health", timeout=timeout) as reply,
            ):
                answer = await reply.read()
        except (aiohttp.ClientError, OSError, MemoryError) as error:
            raise_if_own(error)
            if time.monotonic() - started > PROBE_TIMEOUT_S + _LATE_S:
                raise RouterOverloaded(errno.EBUSY) from None
            return str(error) or "/health does not answer"
        worker.is_draining = _DRAINING in answer
        if reply.status != 200:
            return f"/health answers {reply.status}"
        self.has_tokenizer = not _NO_TOKENIZER.search(answer)
        forced = _FORCED_ACCEPTANCE.search(answer)
        worker.forced_acceptance_length = float(forced[1]) if forced else None
        return None

    async def _monitor_all(self) -> None:
        await first_of(*map(self._monitor, self.workers))

    async def _monitor(self, worker: RemoteWorker) -> None:
        while True:
            await asyncio.sleep(PROBE_EVERY_S if worker.healthy else PROBE_WHILE_DOWN_S)
            await self._probe(worker)
            if not worker.healthy:
                self._abort_stalled_calls(worker)

    def _abort_stalled_calls(self, worker: RemoteWorker) -> None:
        can_fail_over = worker in self.prefill_workers or any(other.healthy for other in self.decode_workers)
        for call in worker.calls:
            silent_s = time.monotonic() - max(call.last_data_at, worker.last_healthy_at or 0)
            if silent_s > (STALL_S if can_fail_over else LAST_STALL_S) and not call.deadline.expired():
                call.deadline.reschedule(0)


def _keepalive_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """A host that has rebooted is soon healthy again, but resets its old connections only when probed."""
    sock = socket.socket(*address[:3])
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
        sock.setsockopt(socket.IPPROTO_TCP, option, _TCP_PROBE_S)
    return sock


def _workers(urls: Sequence[str], role: str) -> list[RemoteWorker]:
    return [RemoteWorker(url, role) for url in dict.fromkeys(_base_url(url, role) for url in urls)]


def _base_url(url: str, role: str) -> str:
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        plain = not (parts.query or parts.fragment or parts.username)
        (parts.hostname or "").encode("idna")  # The resolver would raise this UnicodeError in every probe.
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and plain:
            return url.rstrip("/").removesuffix("/v1")
    raise ConfigError(f"--{role} {url!r} is not a server's URL, such as http://127.0.0.1:8010")
