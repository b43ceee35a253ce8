"""Takes one client request through as many workers as it needs: prefill, decode and any failovers."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Literal

import aiohttp
from starlette.responses import Response

from atomlike.errors import RequestError
from atomlike.server.holds import HOLD_ID_HEADER, RELEASE_PATH
from atomlike.server.http.limits import SMALL_BODY_BYTES
from atomlike.server.http.request import RawRequest
from atomlike.server.http.responses import EVENT_STREAM, error_response
from atomlike.server.raw_json import Fields, encode, read, split_request
from atomlike.server.responses_body import split_body
from atomlike.server.router import body as bodies
from atomlike.server.router.failures import (
    CALL_FAILURES,
    NOT_CONNECTED,
    WorkerFailed,
    WorkerRefused,
    failure_for,
)
from atomlike.server.router.headers import headers_for_client, headers_for_worker
from atomlike.server.router.kv_index import KVIndex
from atomlike.server.router.policy import Policy, choose, prefix_hashes
from atomlike.server.router.responses_tracker import ResponsesTracker
from atomlike.server.router.retries import PROGRESS_TOKENS, RetryBudget
from atomlike.server.router.stream_tracker import StreamTracker
from atomlike.server.router.worker_pool import RemoteWorker, WorkerCall, WorkerPool
from atomlike.server.routes import ROUTES
from atomlike.server.stored_responses import (
    RESPONSES_PATH,
    ROUTER_STORES_HEADER,
    ResponseTurn,
    StoredResponses,
)


class RequestForwarder:
    """The state of one client request.

    A method that sends the request to a worker raises if the worker fails, and `_attempt` catches that.
    Whatever it returns is therefore an answer: a reply for the client, or None after a complete stream.
    """

    def __init__(
        self,
        pool: WorkerPool,
        policy: Policy,
        request: RawRequest,
        retries: RetryBudget,
        kv_index: KVIndex | None,
    ) -> None:
        self.workers: list[RemoteWorker] = []  # These have been called, in this order.
        self.stream_ending: Literal["complete", "error"] | None = None  # It is set with the last event.
        self._pool = pool
        self._policy = policy
        self._request = request
        self._retries = retries
        self._path = request.path
        self._headers = headers_for_worker(request)
        self._kv_index = kv_index
        self._prefixes: list[int] = []
        self._savings: dict[RemoteWorker, float] = {}
        # The prefill worker that may hold KV for this request, and the headers that name that hold.
        self._hold: tuple[RemoteWorker, dict[str, str]] | None = None
        self._last_refusal: Response | None = None  # This is the latest 408, 429 or 5xx from a worker.
        self._last_problem = f"no {pool.decode_workers[0].role} server is healthy"
        self._tracker: StreamTracker | None = None
        self._unsent = b""  # These events are recorded as sent, but their write has not completed.

    async def forward(self) -> Response:
        """Answer a request that generates nothing, such as /tokenize, from any worker."""
        body = self._take_body() if self._request.method == "POST" else None
        # The last candidate is a decode worker if one is healthy. The policy's rotation is not disturbed.
        for worker in self._candidates(self._pool.workers, lambda workers: workers[-1]):
            async with self._attempt(worker):
                return await self._fetch(worker, body)
        return self._give_up()

    async def generate(self, responses: StoredResponses) -> Response | None:
        """Answer a generating request. Returns None if the answer was streamed."""
        turn = await self._begin_turn(responses) if self._path == RESPONSES_PATH else None
        body = split_request(self._take_body())
        try:
            reply = await self._generate(body, turn)
        finally:
            self._release_hold()
        if not self._request.events.started:
            if turn and reply is not None and reply.status_code == 200:
                turn.save(bytes(reply.body))
            return reply
        if reply is None:
            await self._request.events.end(self._unsent)
        else:
            await self.fail_stream(self._final_error("no other worker could go on"))
        return None

    async def fail_stream(self, error: RequestError) -> None:
        """End a stream with an error event, because its status has already been sent."""
        self.stream_ending = "error"
        assert self._tracker is not None
        await self._request.events.end(self._unsent + self._tracker.error_events(error))

    async def _begin_turn(self, responses: StoredResponses) -> ResponseTurn | None:
        """Resolve the body's ids. A thread lets the event loop run between the passes over a large body."""
        self._headers[ROUTER_STORES_HEADER] = "1"
        data = self._take_body()
        body = (
            split_body(data) if len(data) <= SMALL_BODY_BYTES else await asyncio.to_thread(split_body, data)
        )
        return await responses.begin(self._request, body)

    def _take_body(self) -> bytes:
        """The body is kept for failovers, so it counts against the router's budget until the request ends."""
        body = b"".join(self._request.chunks)
        self._request.chunks.clear()
        return body

    async def _generate(self, body: Fields, turn: ResponseTurn | None) -> Response | None:
        body.pop("kv_transfer_params", None)  # A client must not be able to direct a KV transfer.
        if self._policy in ("prefix_affinity", "kv_aware"):
            self._prefixes = list(prefix_hashes(bodies.prompt_bytes(body)))
        if self._kv_index:
            self._savings = await self._kv_index.savings(self._path, self._headers, encode(body))
        if not ROUTES[self._path].generates:
            return await self._embed(encode(body))
        tracker = self._tracker = self._track(body, turn) if read(body, "stream", bool) else None
        while self._retries.candidates(self._pool.decode_workers):
            ticket = await self._prefill(body)
            if isinstance(ticket, Response):
                return ticket
            # The decode worker is chosen after prefill, so that the choice uses the current loads.
            worker = next(self._candidates(self._pool.decode_workers, self._choose), None)
            if worker is not None:
                async with self._attempt(worker):
                    return await self._decode(worker, body, ticket, tracker)
        self._release_hold()
        if tracker is not None and tracker.has_output:
            # No decode worker is left. A prefill worker can finish the answer, so that it is not cut short.
            for worker in self._candidates(self._pool.prefill_workers, self._choose):
                async with self._attempt(worker):
                    return await self._stream(worker, tracker.next_request(), tracker)
        return self._give_up()

    def _track(self, body: Fields, turn: ResponseTurn | None) -> StreamTracker:
        bodies.ensure_seed(self._path, body)
        always_ids = not self._pool.has_tokenizer
        if self._path == RESPONSES_PATH:
            return ResponsesTracker(body, turn, always_ids)
        return StreamTracker(self._path, body, always_ids)

    async def _embed(self, body: bytes) -> Response:
        """An embedding is all prefill, so one worker makes it: a prefill worker, if there is one."""
        for workers in (self._pool.prefill_workers, self._pool.decode_workers):
            for worker in self._candidates(workers, self._choose):
                async with self._attempt(worker):
                    return await self._fetch(worker, body)
        return self._give_up()

    async def _prefill(self, body: Fields) -> Fields | Response:
        """Return the ticket from a prefill worker, or that worker's reply if it rejects the request.

        The ticket is empty if no prefill worker took the request. Decode then computes the prompt itself.
        """
        if self._pool.prefill_workers and not bodies.has_several_prompts(body):
            request = encode(bodies.prefill_request(body))
            for worker in self._candidates(self._pool.prefill_workers, self._choose):
                async with self._attempt(worker):
                    # The hold is named before the call, so it can be freed even if the reply is never read.
                    headers = self._headers | {HOLD_ID_HEADER: secrets.token_hex(16)}
                    self._hold = worker, headers
                    reply = await self._fetch(worker, request, headers)
                    if reply.status_code == 200:
                        return self._read_ticket(reply)
                    self._hold = None
                    # A prompt that is only scored may fill the whole context. Prefill rejects it because the
                    # first token would not fit, but decode can still score it.
                    is_scored = reply.status_code == 400 and bodies.wants_no_tokens(self._path, body)
                    return {} if is_scored else reply
        return {}

    def _read_ticket(self, reply: Response) -> Fields:
        try:
            ticket = bodies.extract_ticket(bytes(reply.body))
        except RequestError:
            raise WorkerFailed("its reply is not JSON") from None
        self._request.log.transfer_id = read(ticket, "transfer_id", str) or ""
        return ticket

    def _release_hold(self) -> None:
        """Have prefill free the KV now, and not when its lease ends. That is harmless if decode has it.

        This is needed even after a full answer, which a decode gives also when it cannot reach prefill.
        """
        if self._hold is not None:
            (worker, headers), self._hold = self._hold, None
            self._pool.notify(worker, RELEASE_PATH, headers)

    async def _decode(
        self, worker: RemoteWorker, body: Fields, ticket: Fields, tracker: StreamTracker | None
    ) -> Response | None:
        transfer = {"kv_transfer_params": ticket} if ticket else {}
        if tracker is None:
            return await self._fetch(worker, encode(body | transfer))
        return await self._stream(worker, tracker.next_request() | transfer, tracker)

    def _choose(self, workers: list[RemoteWorker]) -> RemoteWorker:
        return choose(self._policy, workers, self._prefixes, self._savings)

    def _candidates(
        self, workers: list[RemoteWorker], select: Callable[[list[RemoteWorker]], RemoteWorker]
    ) -> Iterator[RemoteWorker]:
        while available := self._retries.candidates(workers):
            yield select(available)

    @contextlib.asynccontextmanager
    async def _attempt(self, worker: RemoteWorker) -> AsyncIterator[None]:
        """Record and suppress a failure of `worker`."""
        self.workers.append(worker)
        num_starts = worker.num_starts
        try:
            yield
        except CALL_FAILURES as error:
            was_turned_away = isinstance(error, (*NOT_CONNECTED, WorkerRefused))
            if was_turned_away and worker.role == "prefill":
                self._hold = None
            self._release_hold()
            self._last_problem = f"{worker.role} {worker.url} failed: {str(error) or 'it has stalled'}"
            self._request.log.write(self._last_problem, logging.WARNING)
            is_harmless = was_turned_away or (isinstance(error, TimeoutError) and worker.is_draining)
            await self._retries.record_failure(
                worker,
                may_retry=isinstance(error, aiohttp.ClientError),  # The network may have been at fault.
                died_in=None if is_harmless else num_starts,
            )

    def _final_error(self, otherwise: str = "") -> RequestError:
        reason = self._retries.exhausted or otherwise
        return RequestError(
            None, f"{self._last_problem}, and {reason}" if reason else self._last_problem, 503
        )

    def _give_up(self) -> Response:
        reply = error_response(
            self._request.scope, self._final_error()
        )  # This also gives the log its reason.
        return reply if self._last_refusal is None else self._last_refusal

    async def _fetch(
        self, worker: RemoteWorker, body: bytes | None, headers: dict[str, str] | None = None
    ) -> Response:
        async with self._pool.call(worker, self._path, headers or self._headers, body) as (reply, _):
            return await self._read_whole(worker, reply)

    async def _read_whole(self, worker: RemoteWorker, reply: aiohttp.ClientResponse) -> Response:
        data = await reply.read()
        response = Response(data, reply.status, headers_for_client(reply))
        if reply.status in (408, 429) or reply.status >= 500:
            self._last_refusal = response
            raise failure_for(reply.status, bodies.says_engine_died(data), f"it answered {reply.status}")
        self._request.log.refusal = (
            f"{worker.role} {worker.url} refused it"  # Only an error status logs this.
        )
        return response

    async def _stream(self, worker: RemoteWorker, body: Fields, tracker: StreamTracker) -> Response | None:
        """Pass a worker's stream on to the client. Returns the worker's reply if that is not a stream."""
        try:
            async with self._pool.call(worker, self._path, self._headers, encode(body)) as (
                reply,
                call,
            ):
                if reply.status != 200 or reply.content_type != EVENT_STREAM:
                    return await self._read_whole(worker, reply)
                await self._relay(reply, call, tracker)
        except CALL_FAILURES:
            if not tracker.ended:  # Otherwise only the client is still to take the last event.
                raise
        return None

    async def _relay(self, reply: aiohttp.ClientResponse, call: WorkerCall, tracker: StreamTracker) -> None:
        events, has_progressed = self._request.events, False
        async for data in reply.content.iter_any():
            call.record_data()
            ready, failure = tracker.feed(data)
            if not has_progressed and tracker.num_new_tokens >= PROGRESS_TOKENS:
                has_progressed = True
                self._retries.record_progress()
            if tracker.ended:  # A client may leave as soon as it has this event, and that is no abort.
                self.stream_ending = "error" if tracker.has_error else "complete"
            if ready:
                # The write blocks while the client is slow, which in turn slows the worker's stream. If the
                # call times out meanwhile, nothing was written, so the next write includes it.
                self._unsent += ready
                if not events.started:
                    await events.start(headers_for_client(reply))
                await events.write(self._unsent)
                self._unsent = b""
            if failure is not None:
                raise failure
            if tracker.ended:
                await reply.content.read()  # Reading to the end lets the connection be reused.
                return
        raise WorkerFailed("its stream stopped short")
