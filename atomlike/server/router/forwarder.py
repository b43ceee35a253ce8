"""Takes one client request through as many workers as it needs: prefill, decode and any failovers."""

import contextlib
import logging
from collections import Counter
from collections.abc import Callable, Iterator

import aiohttp
from starlette.responses import Response

from atomlike.errors import RequestError
from atomlike.kv_transfer.pd import ticket as tickets
from atomlike.kv_transfer.pd.channel import spawn
from atomlike.server.http.errors import error_body
from atomlike.server.http.request import RawRequest
from atomlike.server.http.responses import EVENT_STREAM, JSON, error_response
from atomlike.server.router import body as bodies
from atomlike.server.router.body import Fields
from atomlike.server.router.policy import Policy, choose, prefix_hashes
from atomlike.server.router.stream_tracker import StreamTracker, WorkerFailed
from atomlike.server.router.worker_pool import RemoteWorker, WorkerPool

_REQUEST_HEADERS = ("authorization", "x-api-key", "x-request-id", "anthropic-version", "anthropic-beta")
_REPLY_HEADERS = (b"content-type", b"retry-after", b"www-authenticate", b"x-request-id")
_WORKER_FAILURES = (aiohttp.ClientError, TimeoutError, WorkerFailed)
_ATTEMPTS_PER_WORKER = 2

logger = logging.getLogger(__name__)


class RequestForwarder:
    """The state of one client request.

    A method that sends the request to a worker raises if the worker fails, and `_attempt` catches that.
    Whatever it returns is therefore an answer: a reply for the client, or None after a complete stream.
    """

    def __init__(self, pool: WorkerPool, policy: Policy, request: RawRequest) -> None:
        self.num_failures = 0
        self._pool = pool
        self._policy = policy
        self._request = request
        self._path = request.path
        self._headers = _request_headers(request)
        self._prefixes: list[int] = []
        self._attempts_left = Counter(dict.fromkeys(pool.workers, _ATTEMPTS_PER_WORKER))
        self._last_refusal: Response | None = None  # This is the latest 429 or 5xx from a worker.
        self._last_problem = f"no {pool.decode_workers[0].role} server is healthy"
        self._unsent = b""  # These events are recorded as sent, but their write has not completed.

    async def forward(self) -> Response:
        """Answer a request that generates nothing, such as /tokenize, from any worker."""
        body = self._take_body() if self._request.method == "POST" else None
        # The last candidate is a decode worker if one is healthy. The policy's rotation is not disturbed.
        for worker in self._candidates(self._pool.workers, lambda workers: workers[-1]):
            with self._attempt(worker):
                return await self._fetch(worker, body)
        return self._give_up()

    async def generate(self) -> Response | None:
        """Answer a generating request. Returns None if the answer was streamed."""
        reply = await self._generate(bodies.split_fields(self._take_body()))
        if not self._request.events.started:
            return reply
        if reply is None:
            await self._request.events.end(self._unsent)
        else:
            await self.fail_stream(f"{self._last_problem}, and no other worker could go on")
        return None

    async def fail_stream(self, problem: str) -> None:
        """End a stream with an error event, because its status has already been sent."""
        name = b"event: error\n" if self._path == "/v1/messages" else b""
        data = bodies.encode(error_body(RequestError(None, problem, 503), self._path))
        await self._request.events.end(self._unsent + name + b"data: " + data + b"\n\n")

    def _take_body(self) -> bytes:
        body = b"".join(self._request.chunks)
        self._request.release_body()
        return body

    async def _generate(self, body: Fields) -> Response | None:
        body.pop("kv_transfer_params", None)  # A client must not be able to direct a KV transfer.
        if self._policy == "prefix_affinity":
            self._prefixes = list(prefix_hashes(bodies.prompt_bytes(body)))
        tracker = None
        if bodies.read(body, "stream"):
            bodies.ensure_seed(self._path, body)
            tracker = StreamTracker(self._path, body, always_ids=not self._pool.has_tokenizer)
        while any(map(self._can_try, self._pool.decode_workers)):
            ticket = await self._prefill(body)
            if isinstance(ticket, Response):
                return ticket
            ticket_used = False
            try:
                # The decode worker is chosen after prefill, so that the choice uses the current loads.
                worker = next(self._candidates(self._pool.decode_workers, self._choose), None)
                if worker is not None:
                    with self._attempt(worker):
                        reply = await self._decode(worker, body, ticket, tracker)
                        ticket_used = reply is None or reply.status_code == 200
                        return reply
            finally:
                if ticket and not ticket_used:
                    _release(ticket)
        if tracker is not None and tracker.has_output:
            # No decode worker is left. A prefill worker can finish the answer, so that it is not cut short.
            for worker in self._candidates(self._pool.prefill_workers, self._choose):
                with self._attempt(worker):
                    return await self._stream(worker, tracker.next_request(), tracker)
        return self._give_up()

    async def _prefill(self, body: Fields) -> Fields | Response:
        """Return the ticket from a prefill worker, or that worker's reply if it rejects the request.

        The ticket is empty if no prefill worker took the request. Decode then computes the prompt itself.
        """
        if self._pool.prefill_workers and bodies.count_prompts(body) == 1:
            request = bodies.encode(bodies.prefill_request(body))
            for worker in self._candidates(self._pool.prefill_workers, self._choose):
                with self._attempt(worker):
                    reply = await self._fetch(worker, request)
                    if reply.status_code == 400 and bodies.wants_no_tokens(self._path, body):
                        # A prompt that is only scored may fill the whole context. Prefill rejects it because
                        # the first token would not fit, but decode can still score it.
                        break
                    try:
                        return bodies.extract_ticket(bytes(reply.body)) if reply.status_code == 200 else reply
                    except RequestError:
                        raise WorkerFailed("its reply is not JSON") from None
        return {}

    async def _decode(
        self, worker: RemoteWorker, body: Fields, ticket: Fields, tracker: StreamTracker | None
    ) -> Response | None:
        transfer = {"kv_transfer_params": ticket} if ticket else {}
        if tracker is None:
            return await self._fetch(worker, bodies.encode(body | transfer))
        return await self._stream(worker, tracker.next_request() | transfer, tracker)

    def _can_try(self, worker: RemoteWorker) -> bool:
        return worker.healthy and self._attempts_left[worker] > 0

    def _choose(self, workers: list[RemoteWorker]) -> RemoteWorker:
        return choose(self._policy, workers, self._prefixes)

    def _candidates(
        self, workers: list[RemoteWorker], select: Callable[[list[RemoteWorker]], RemoteWorker]
    ) -> Iterator[RemoteWorker]:
        """Yield workers for as long as any can be tried, those that have failed this request least first."""
        while available := list(filter(self._can_try, workers)):
            most = max(self._attempts_left[worker] for worker in available)
            yield select([worker for worker in available if self._attempts_left[worker] == most])

    @contextlib.contextmanager
    def _attempt(self, worker: RemoteWorker) -> Iterator[None]:
        """Record and suppress a failure of `worker`.

        A broken connection may not be the worker's fault, so it costs one attempt. Other failures cost all.
        """
        try:
            yield
        except _WORKER_FAILURES as error:
            cost = 1 if isinstance(error, aiohttp.ClientError) else _ATTEMPTS_PER_WORKER
            self._attempts_left[worker] -= cost
            self._last_problem = f"{worker.role} {worker.url} failed: {str(error) or 'it has stalled'}"
            logger.warning("%s", self._last_problem)
            self.num_failures += 1

    def _give_up(self) -> Response:
        if self._last_refusal is not None:
            return self._last_refusal
        return error_response(self._request.scope, RequestError(None, self._last_problem, 503))

    async def _fetch(self, worker: RemoteWorker, body: bytes | None) -> Response:
        async with self._pool.call(worker, self._path, self._headers, body) as (reply, _):
            return await self._read_whole(reply)

    async def _read_whole(self, reply: aiohttp.ClientResponse) -> Response:
        response = Response(await reply.read(), reply.status, _reply_headers(reply))
        if reply.status == 429 or reply.status >= 500:
            self._last_refusal = response
            raise WorkerFailed(f"it answered {reply.status}")
        return response

    async def _stream(self, worker: RemoteWorker, body: Fields, tracker: StreamTracker) -> Response | None:
        """Pass a worker's stream on to the client. Returns the worker's reply if that is not a stream."""
        if tracker.ended:  # The previous worker was dropped while its last event waited for the client.
            return None
        events = self._request.events
        async with self._pool.call(worker, self._path, self._headers, bodies.encode(body)) as (reply, call):
            if reply.status != 200 or reply.content_type != EVENT_STREAM:
                return await self._read_whole(reply)
            async for data in reply.content.iter_any():
                call.record_data()
                ready, failure = tracker.feed(data)
                if ready:
                    # The write blocks while the client is slow, which in turn slows the worker's stream.
                    # If the call times out meanwhile, nothing was written, so the next write includes it.
                    self._unsent += ready
                    if not events.started:
                        await events.start(_reply_headers(reply))
                    await events.write(self._unsent)
                    self._unsent = b""
                if failure is not None:
                    raise WorkerFailed(failure)
                if tracker.ended:
                    with contextlib.suppress(aiohttp.ClientError):
                        await reply.content.read()  # Reading to the end lets the connection be reused.
                    return None
        raise WorkerFailed("its stream stopped short")


def _request_headers(request: RawRequest) -> dict[str, str]:
    # Starlette decodes header values as Latin-1, and aiohttp encodes them as UTF-8.
    given = {name: request.headers[name] for name in _REQUEST_HEADERS if name in request.headers}
    headers = {name: value.encode("latin-1").decode(errors="ignore") for name, value in given.items()}
    return headers | {"content-type": JSON}


def _reply_headers(reply: aiohttp.ClientResponse) -> dict[str, str]:
    raw = ((name.lower(), value) for name, value in reply.raw_headers)
    return {name.decode(): value.decode("latin-1") for name, value in raw if name in _REPLY_HEADERS}


def _release(ticket: Fields) -> None:
    """Tell prefill to free the KV now, before its lease expires. It does no harm if decode has claimed it."""
    with contextlib.suppress(RequestError):
        params = {name: bodies.read(ticket, name) for name in ticket if name not in bodies.ID_FIELDS}
        spawn(tickets.release(tickets.read(params)))
