"""One client request's way through the workers, however many of them it takes."""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import Callable, Iterator

import aiohttp
from aiohttp import web

from atomlike.errors import RequestError
from atomlike.kv_transfer.pd import ticket as tickets
from atomlike.kv_transfer.pd.channel import spawn
from atomlike.server.http.errors import error_body
from atomlike.server.router import body as bodies
from atomlike.server.router.body import Fields
from atomlike.server.router.policy import Policy, choose, prefix_hashes
from atomlike.server.router.stream_tracker import StreamTracker, WorkerFailed
from atomlike.server.router.worker_pool import RemoteWorker, WorkerPool

_REQUEST_HEADERS = ("Authorization", "X-Api-Key", "X-Request-Id", "Anthropic-Version", "Anthropic-Beta")
_REPLY_HEADERS = ("Content-Type", "Retry-After", "WWW-Authenticate", "X-Request-Id")
_FAULTS = (aiohttp.ClientError, TimeoutError, WorkerFailed)

logger = logging.getLogger(__name__)


class RequestForwarder:
    def __init__(self, pool: WorkerPool, policy: Policy, request: web.Request) -> None:
        self.failures = 0
        self._pool, self._policy, self._request = pool, policy, request
        self._headers = {name: request.headers[name] for name in _REQUEST_HEADERS if name in request.headers}
        self._headers["Content-Type"] = "application/json"
        self._prefixes: list[int] = []
        self._attempts_left: Counter[RemoteWorker] = Counter(dict.fromkeys(pool.workers, 2))
        self._refusal: web.Response | None = None  # the last worker's own word on why it could not answer
        self._problem = f"no {pool.decode_workers[0].role} server is healthy"
        self._stream: web.StreamResponse | None = None

    async def forward(self, body: bytes | None) -> web.StreamResponse:
        """A request that generates nothing, and that any worker can answer."""
        for worker in self._candidates(self._pool.workers, lambda workers: workers[-1]):
            with self._attempt(worker):
                return await self._ask(worker, body)
        return self._give_up()

    async def generate(self, body: Fields) -> web.StreamResponse:
        body.pop("kv_transfer_params", None)  # a client must not steer a transfer
        if self._policy == "prefix_affinity":
            self._prefixes = list(prefix_hashes(bodies.prompt_bytes(body)))
        tracker = None
        if bodies.read(body, "stream"):
            bodies.ensure_seed(self._request.path, body)
            tracker = StreamTracker(self._request.path, body, always_ids=not self._pool.has_tokenizer)
        while any(map(self._may_try, self._pool.decode_workers)):
            ticket = await self._prefill(body)
            if isinstance(ticket, web.Response):
                return await self._refuse(ticket)
            if (reply := await self._decode(body, ticket, tracker)) is not None:
                return reply
        if tracker and tracker.has_output:  # rather than cut an answer short, let a prefill server finish it
            for worker in self._candidates(self._pool.prefill_workers, self._choose):
                with self._attempt(worker):
                    return await self._follow(worker, tracker.next_request(), tracker)
        return await self._refuse(self._give_up())

    async def _prefill(self, body: Fields) -> Fields | web.Response:
        """The ticket, or prefill's objection to the request. With no ticket, decode computes the prompt."""
        if self._pool.prefill_workers and bodies.count_prompts(body) == 1:
            leg = bodies.encode(bodies.prefill_request(body))
            for worker in self._candidates(self._pool.prefill_workers, self._choose):
                with self._attempt(worker):
                    reply = await self._ask(worker, leg)
                    if reply.status == 400 and bodies.wants_no_tokens(self._request.path, body):
                        break  # a prompt that is only scored may fill the context, and leave no room for T0
                    assert isinstance(reply.body, bytes)
                    try:
                        return bodies.extract_ticket(reply.body) if reply.status == 200 else reply
                    except RequestError:
                        raise WorkerFailed("its reply is not JSON") from None
        return {}

    async def _decode(
        self, body: Fields, ticket: Fields, tracker: StreamTracker | None
    ) -> web.StreamResponse | None:
        """Try one worker. None if it failed."""
        reply = None
        try:
            # Chosen only now, so that the load it is chosen by is not a prefill out of date.
            if worker := next(self._candidates(self._pool.decode_workers, self._choose), None):
                leg = (tracker.next_request() if tracker else body) | (
                    {"kv_transfer_params": ticket} if ticket else {}
                )
                with self._attempt(worker):
                    asking = (
                        self._follow(worker, leg, tracker)
                        if tracker
                        else self._ask(worker, bodies.encode(leg))
                    )
                    reply = await asking
        finally:
            if ticket and (reply is None or reply.status != 200):
                _release(ticket)
        return reply

    def _may_try(self, worker: RemoteWorker) -> bool:
        return worker.healthy and self._attempts_left[worker] > 0

    def _choose(self, workers: list[RemoteWorker]) -> RemoteWorker:
        return choose(self._policy, workers, self._prefixes)

    def _candidates(
        self, workers: list[RemoteWorker], pick: Callable[[list[RemoteWorker]], RemoteWorker]
    ) -> Iterator[RemoteWorker]:
        while left := list(filter(self._may_try, workers)):
            most = max(self._attempts_left[worker] for worker in left)
            yield pick([worker for worker in left if self._attempts_left[worker] == most])

    @contextlib.contextmanager
    def _attempt(self, worker: RemoteWorker) -> Iterator[None]:
        """Swallow a worker's failure. A broken connection may be no fault of its own, so it gets two."""
        try:
            yield
        except _FAULTS as error:
            self._attempts_left[worker] -= 1 if isinstance(error, aiohttp.ClientError) else 2
            self._problem = f"{worker.role} {worker.url} failed: {str(error) or 'it has stalled'}"
            logger.warning("%s", self._problem)
            self.failures += 1

    def _give_up(self) -> web.Response:
        if self._refusal is not None:
            return self._refusal
        return error_response(RequestError(None, self._problem, 503), self._request.path)

    async def _ask(self, worker: RemoteWorker, body: bytes | None) -> web.Response:
        async with self._pool.call(worker, self._request.path, self._headers, body) as (reply, _):
            return await self._whole(reply)

    async def _whole(self, reply: aiohttp.ClientResponse) -> web.Response:
        whole = web.Response(body=await reply.read(), status=reply.status, headers=_headers_of(reply))
        if reply.status == 429 or reply.status >= 500:
            self._refusal = whole
            raise WorkerFailed(f"it answered {reply.status}")
        return whole

    async def _follow(self, worker: RemoteWorker, leg: Fields, tracker: StreamTracker) -> web.StreamResponse:
        async with self._pool.call(worker, self._request.path, self._headers, bodies.encode(leg)) as (
            reply,
            call,
        ):
            if reply.status != 200 or reply.content_type != "text/event-stream":
                return await self._refuse(await self._whole(reply))
            async for data in reply.content.iter_any():
                call.record_data()
                ready, failure = tracker.feed(data)
                if ready:
                    await self._write(ready, reply)
                if failure:
                    raise WorkerFailed(failure)
                if tracker.ended:
                    with contextlib.suppress(aiohttp.ClientError):
                        await reply.content.read()  # so that the connection can be used again
                    assert self._stream is not None
                    return self._stream
        raise WorkerFailed("its stream stopped short")

    async def _refuse(self, refusal: web.Response) -> web.StreamResponse:
        """Once a stream is open, an error can only be its last event."""
        if self._stream is None:
            return refusal
        problem = RequestError(None, f"{self._problem}, and no other worker could go on", 503)
        name = b"event: error\n" if self._request.path == "/v1/messages" else b""
        await self._write(name + b"data: " + bodies.encode(error_body(problem, self._request.path)) + b"\n\n")
        return self._stream

    async def _write(self, data: bytes, reply: aiohttp.ClientResponse | None = None) -> None:
        try:
            if self._stream is None:
                assert reply is not None
                self._stream = web.StreamResponse(headers={**_headers_of(reply), "Cache-Control": "no-cache"})
                await self._stream.prepare(self._request)
            await self._stream.write(data)
        except ConnectionError:  # the client's connection: no fault of the worker's
            raise asyncio.CancelledError from None


def error_response(error: RequestError, path: str) -> web.Response:
    return web.Response(
        body=bodies.encode(error_body(error, path)), status=error.status, content_type="application/json"
    )


def _headers_of(reply: aiohttp.ClientResponse) -> dict[str, str]:
    return {name: reply.headers[name] for name in _REPLY_HEADERS if name in reply.headers}


def _release(ticket: Fields) -> None:
    """Spare prefill the wait for its lease. Harmless if a decode has the ticket after all."""
    with contextlib.suppress(RequestError):
        params = {name: bodies.read(ticket, name) for name in ticket if name not in bodies.ID_FIELDS}
        spawn(tickets.release(tickets.read(params)))
