"""One generating request, from its order to the last byte of its reply."""

import asyncio
import logging
import time
from collections.abc import Coroutine
from typing import Any

import orjson
from msgspec.structs import replace
from starlette.responses import Response
from starlette.types import Receive, Send

from atomlike.errors import EngineError, RequestError
from atomlike.frontend.engine_client import EngineClient
from atomlike.frontend.output_processor import OutputProcessor, all_or_none
from atomlike.frontend.outputs import Update, merge
from atomlike.server.prepared import PreparedRequest, renaming_fields
from atomlike.server.reply import ReplyWriter
from atomlike.text.tokenizer import Tokenizer

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_INLINE_SCORES = 256  # more logprobs than this are written in a thread

logger = logging.getLogger(__name__)


async def until_disconnect(receive: Receive, work: Coroutine[Any, Any, None]) -> None:
    """Run `work`, and cancel it the moment that the client leaves. The body must have been read."""

    task = asyncio.current_task()
    assert task is not None

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        task.cancel()

    watching = asyncio.create_task(watch())
    try:
        await work
    except asyncio.CancelledError:
        if not watching.done() or task.uncancel():
            raise
    finally:
        watching.cancel()


class GenerationHandler:
    def __init__(self, engine: EngineClient, tokenizer: Tokenizer | None, prepared: PreparedRequest) -> None:
        self._engine = engine
        self._tokenizer = tokenizer
        self._prepared = prepared
        self._n = prepared.batch[0].request.params.n
        self._processors: list[OutputProcessor] = []

    async def run(self, kind: type[ReplyWriter], model: str, caller: str, send: Send) -> Response | None:
        """Stream the reply, or return it. However this ends, no choice is left running."""
        started, outcome, reply = time.monotonic(), "client left", None
        try:
            await self._submit(caller)
            reply = kind(self._prepared, self._processors, self._tokenizer, model)
            for first, processor in self._numbered():
                for update in _renumbered(processor.replayed, first):
                    reply.chunk(update)  # unsent: it only brings the reply to where the other server left it
            if self._prepared.stream:
                outcome = await self._stream(reply, send)
                return None
            response = await self._collect(reply)
            outcome = "finished"
            return response
        except (EngineError, RequestError) as error:
            outcome = f"failed: {error}"
            raise self._failure(error) from None
        finally:
            for processor in self._processors:
                processor.close()
            if reply is not None:
                counts = reply.prompt_tokens, reply.completion_tokens, time.monotonic() - started
                logger.info("%s: %d tokens in, %d out, %.2f s, %s", ascii(reply.id)[1:-1], *counts, outcome)

    async def _submit(self, caller: str) -> None:
        # A caller's name has a fixed length, so no choice of salt can reach another caller's blocks.
        salt = caller + self._prepared.cache_salt
        with renaming_fields(self._prepared.names):
            for i, processed in enumerate(self._prepared.batch):
                salted = (
                    replace(processed, request=replace(processed.request, cache_salt=salt))
                    if salt
                    else processed
                )
                if i % 16 == 15:
                    await asyncio.sleep(0)  # a thousand prompts would hold up the other streams
                # A batch is admitted or refused as a whole.
                self._processors.append(
                    await OutputProcessor.start(self._engine, self._tokenizer, salted, limited=i == 0)
                )

    def _numbered(self) -> list[tuple[int, OutputProcessor]]:
        return [(i * self._n, processor) for i, processor in enumerate(self._processors)]

    async def _stream(self, reply: ReplyWriter, send: Send) -> str:
        scored = reply.params.logprobs is not None

        def write(updates: list[Update]) -> bytes:
            return b"".join(map(reply.chunk, updates))

        async def follow(first: int, processor: OutputProcessor) -> None:
            while updates := await processor.get():
                if first:
                    _renumbered(updates, first)
                if scored and _heavy(updates):
                    body = await asyncio.to_thread(write, updates)
                else:
                    body = reply.chunk(updates[0]) if len(updates) == 1 else write(updates)
                await send({"type": "http.response.body", "body": body, "more_body": True})

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            await all_or_none([follow(*pair) for pair in self._numbered()])
            ending, outcome = reply.closing(), "finished"
        except (EngineError, RequestError) as error:
            ending, outcome = reply.failure(self._failure(error)), f"failed: {error}"
        await send({"type": "http.response.body", "body": ending})
        return outcome

    async def _collect(self, reply: ReplyWriter) -> Response:
        choices: list[list[Update]] = [[] for _ in range(len(self._processors) * self._n)]

        async def follow(first: int, processor: OutputProcessor) -> None:
            while updates := await processor.get():
                for update in _renumbered(updates, first):
                    choices[update.index].append(update)

        def write() -> bytes:
            return orjson.dumps(reply.whole(merged))

        await all_or_none([follow(*pair) for pair in self._numbered()])
        merged = [merge(updates) for updates in choices]
        return Response(
            await asyncio.to_thread(write) if _heavy(merged) else write(), media_type="application/json"
        )

    def _failure(self, error: EngineError | RequestError) -> RequestError:
        if isinstance(error, RequestError):
            return error
        return RequestError(None, str(error), 503 if self._engine.health() else 500)


def _renumbered(updates: list[Update], first: int) -> list[Update]:
    for update in updates:
        update.index += first
    return updates


def _heavy(updates: list[Update]) -> bool:
    return sum(len(u.logprobs or ()) + len(u.prompt_logprobs or ()) for u in updates) > _INLINE_SCORES
