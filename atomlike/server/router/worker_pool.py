"""The router's workers, their health checks and the HTTP calls to them."""

import asyncio
import contextlib
import logging
import re
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, field
from urllib.parse import urlsplit

import aiohttp

from atomlike.errors import ConfigError
from atomlike.server.http.listener import KEEP_ALIVE_SECONDS
from atomlike.server.router.policy import RoutingStats

PROBE_EVERY_S = 1.0
PROBE_WHILE_DOWN_S = 0.25
PROBE_TIMEOUT_S = 5.0
# An unhealthy worker may be hung, or may only be draining, so its calls are not dropped at once. A call is
# dropped after STALL_S without data, or after LAST_STALL_S if no other worker could take over its request.
STALL_S = 10.0
LAST_STALL_S = 60.0
_NO_TOKENIZER = re.compile(rb'"tokenizer":\s*false')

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
    requests: int = 0
    calls: set[WorkerCall] = field(default_factory=set)

    def set_health(self, problem: str | None) -> None:
        """Mark the worker as unhealthy because of `problem`, or as healthy if that is None."""
        if problem and self.healthy:
            logger.warning("%s %s is down: %s", self.role, self.url, problem)
        elif not problem and not self.healthy:
            logger.info("%s %s is up", self.role, self.url)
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

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Open the HTTP client, check every worker once, and keep checking them until the block ends."""
        # The router drops an idle connection before the worker does, so that none is closed under a request.
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=0.8 * KEEP_ALIVE_SECONDS)
        timeout = aiohttp.ClientTimeout(total=None, sock_connect=PROBE_TIMEOUT_S)
        jar = aiohttp.DummyCookieJar()
        async with aiohttp.ClientSession(connector=connector, timeout=timeout, cookie_jar=jar) as self._http:
            await asyncio.gather(*map(self._probe, self.workers))
            for worker in self.workers:
                if not worker.healthy:
                    logger.info("waiting for %s %s", worker.role, worker.url)
            monitors = [asyncio.create_task(self._monitor(worker)) for worker in self.workers]
            try:
                yield
            finally:
                for monitor in monitors:
                    monitor.cancel()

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
        worker is unhealthy and the call stalls, the block raises TimeoutError.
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
            except aiohttp.ClientConnectorError as error:
                worker.set_health(str(error))
                raise
            finally:
                worker.load -= 1
                worker.calls.discard(call)

    async def _probe(self, worker: RemoteWorker) -> None:
        try:
            async with asyncio.timeout(PROBE_TIMEOUT_S), self._http.get(worker.url + "/health") as reply:
                answer = await reply.read()
            if reply.status == 200:
                self.has_tokenizer = not _NO_TOKENIZER.search(answer)
            worker.set_health(None if reply.status == 200 else f"/health answers {reply.status}")
        except (aiohttp.ClientError, OSError) as error:
            worker.set_health(str(error) or "/health does not answer")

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


def _workers(urls: Sequence[str], role: str) -> list[RemoteWorker]:
    return [RemoteWorker(url, role) for url in dict.fromkeys(_base_url(url, role) for url in urls)]


def _base_url(url: str, role: str) -> str:
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        plain = not (parts.query or parts.fragment or parts.username)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and plain:
            return url.rstrip("/").removesuffix("/v1")
    raise ConfigError(f"--{role} {url!r} is not a server's URL, such as http://127.0.0.1:8010")
