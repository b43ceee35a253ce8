"""Runs one generating request, from its submission to the last byte of its reply."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable
from typing import Any

import orjson
from starlette.responses import Response

from atomlike.errors import EngineError, RequestError
from atomlike.frontend.batches import naming_prompt
from atomlike.frontend.output_budget import SMALL_BYTES
from atomlike.frontend.output_processor import OutputProcessor
from atomlike.frontend.outputs import Update, WholeChoice
from atomlike.frontend.serving_llm import ServingLLM
from atomlike.frontend.tasks import all_or_none
from atomlike.protocol.token_ids import count_ids
from atomlike.server.http.errors import DiedWithRequest, internal_error, loggable
from atomlike.server.http.metrics import HttpMetrics
from atomlike.server.http.request_log import RequestLog
from atomlike.server.http.responses import EventStream
from atomlike.server.prepared import PreparedRequest, renaming_fields
from atomlike.server.reply import ReplyWriter
from atomlike.server.whole_reply import whole_response

_INLINE_LOGPROBS = 256  # A reply or chunk with more tokens' logprobs than this is written in a thread.
_INLINE_TOKENS = 1 << 16  # So is a reply with more tokens than this.
_SUBMITS_PER_YIELD = 16  # Submitting a thousand prompts without a pause would hold up the other streams.

FINISH_REASONS = ("stop", "length", "tool_calls", "abort", "error")
_FINISHED, _CLIENT_LEFT = "finished", "client left"


class GenerationHandler:
    """Each prompt is one engine request. In the reply, choice `i` of prompt `p` has index `p * n + i`."""

    def __init__(
        self, llm: ServingLLM, prepared: PreparedRequest[Any], log: RequestLog, metrics: HttpMetrics
    ) -> None:
        self.stored_reply: bytes | None = None  # After `run`, this is the reply if it is one to store.
        self._llm = llm
        self._log = log
        self._metrics = metrics
        self._found_engine_alive = not llm.is_dead
        self._finish_reasons: Counter[str] = Counter()
        self._prepared = prepared
        self._n = prepared.batch[0].request.params.n
        self._processors: list[OutputProcessor] = []
        self._account = llm.open_account(keeps_output=prepared.keeps_output)

    @property
    def num_tokens(self) -> int:
        """The tokens of the prompts, and of the output so far."""
        prompts = sum(count_ids(processed.request.prompt) for processed in self._prepared.batch)
        return prompts + sum(processor.completion_tokens for processor in self._processors)

    def kv_releaser(self) -> Callable[[], None] | None:
        """If this prefill request has got a ticket, return a function that frees the KV behind it."""
        has_ticket = self._processors and self._processors[0].kv_transfer_params
        return self._processors[0].kv_releaser() if has_ticket else None

    async def run(
        self,
        writer_type: type[ReplyWriter[Any]],
        model: str,
        events: EventStream,
        on_submitted: Callable[[], object],
    ) -> Response | None:
        """Stream the reply to `events`, or return it whole. However this ends, no choice is left running."""
        outcome, writer = _CLIENT_LEFT, None
        self._note_transfer(self._prepared.batch[0].request.kv_transfer_params)
        try:
            await self._submit()
            on_submitted()
            writer = writer_type(self._prepared, self._processors, self._llm.bundle.tokenizer, model)
            for offset, processor in self._with_offsets():
                # These chunks are not sent. They bring the writer to the state that the other server's had.
                for update in _renumber(processor.replayed, offset):
                    writer.chunk(update)
                    await asyncio.sleep(0)
            if self._prepared.stream:
                outcome = await self._stream(writer, events)
                return None
            response = await self._collect(writer)
            outcome = _FINISHED
            return response
        except (EngineError, RequestError) as error:
            failure = await self._with_status(error)
            outcome = f"failed: {loggable(failure)}"
            raise failure from None
        except Exception as error:
            outcome = f"failed: {type(error).__name__}"
            raise
        finally:
            self._account.close()
            for processor in self._processors:
                processor.close()
            if outcome != _FINISHED and (free := self.kv_releaser()):  # Nobody will get the ticket.
                free()
            if writer is not None:
                self.stored_reply = writer.stored_reply
                self._record_ending(writer, outcome)

    def _note_transfer(self, ticket: dict[str, Any] | None) -> None:
        if ticket and isinstance(transfer_id := ticket.get("transfer_id"), str):
            self._log.transfer_id = transfer_id

    def _record_ending(self, writer: ReplyWriter[Any], outcome: str) -> None:
        reasons, seconds = self._finish_reasons, self._log.seconds
        if num_unfinished := len(self._processors) * self._n - reasons.total():
            reasons["abort" if outcome == _CLIENT_LEFT else "error"] += num_unfinished
        for reason, count in reasons.items():
            self._metrics.finished.labels(reason).inc(count)
        if outcome == _FINISHED:
            self._metrics.latency.observe(seconds)
        self._note_transfer(self._processors[0].kv_transfer_params)
        self._log.finish_reason = ",".join(sorted(reasons))
        self._log.write(
            f"{writer.id}: {writer.prompt_tokens} tokens in, {writer.completion_tokens} out, "
            f"{seconds:.2f} s, {outcome}"
        )

    async def _submit(self) -> None:
        self._account.reserve(self._prepared.echo_bytes)
        with renaming_fields(self._prepared.field_names):
            for i, processed in enumerate(self._prepared.batch):
                if (i + 1) % _SUBMITS_PER_YIELD == 0:
                    await asyncio.sleep(0)
                # Only the first prompt can find the queue full, so a batch is admitted or refused as a whole.
                # Its resumed tokens are all that the engine can refuse in one prompt and not in the others.
                with naming_prompt(i, len(self._prepared.batch) if processed.request.resume else 1):
                    self._processors.append(await self._llm.submit(processed, self._account, limited=i == 0))

    def _with_offsets(self) -> list[tuple[int, OutputProcessor]]:
        """Pair each prompt's processor with the index that its first choice has in the reply."""
        return [(i * self._n, processor) for i, processor in enumerate(self._processors)]

    async def _stream(self, writer: ReplyWriter[Any], events: EventStream) -> str:
        """Send the reply as events, and return the outcome for the log."""
        has_logprobs = writer.params.logprobs is not None or writer.params.prompt_logprobs is not None

        def write(updates: list[Update]) -> bytes:
            return b"".join(map(writer.chunk, updates))

        async def forward(offset: int, processor: OutputProcessor) -> None:
            while updates := await processor.get():
                for update in updates:
                    update.index += offset
                    if update.finish_reason:
                        self._finish_reasons[update.finish_reason] += 1
                if has_logprobs and _is_slow_to_write(updates):
                    body = await asyncio.to_thread(write, updates)
                else:
                    body = writer.chunk(updates[0]) if len(updates) == 1 else write(updates)
                await events.write(body)

        await events.start()
        try:
            await all_or_none([forward(*pair) for pair in self._with_offsets()])
            ending, outcome = writer.closing(), _FINISHED
        except (EngineError, RequestError) as error:
            failure = await self._with_status(error)
            ending, outcome = writer.failure(failure), f"failed: {loggable(failure)}"
        except Exception as error:
            self._log.write("a stream could not be written", logging.ERROR, error)
            ending, outcome = writer.failure(internal_error()), f"failed: {type(error).__name__}"
        await events.end(ending)
        return outcome

    async def _collect(self, writer: ReplyWriter[Any]) -> Response:
        choices = [WholeChoice() for _ in range(len(self._processors) * self._n)]

        async def gather(offset: int, processor: OutputProcessor) -> None:
            while updates := await processor.get():
                for update in _renumber(updates, offset):
                    choices[update.index].add(update)
                    if update.finish_reason:
                        self._finish_reasons[update.finish_reason] += 1

        def write() -> bytes:
            return orjson.dumps(writer.whole(merged))

        await all_or_none([gather(*pair) for pair in self._with_offsets()])
        merged = [choice.whole() for choice in choices]
        is_slow = self._prepared.echo_bytes > SMALL_BYTES or _is_slow_to_write(merged)
        body = await asyncio.to_thread(write) if is_slow else write()
        return whole_response(body, self._llm.open_account)

    async def _with_status(self, error: EngineError | RequestError) -> RequestError:
        """An `EngineError` is a 503 if the whole engine is down, and a 500 if only this request failed."""
        if self._found_engine_alive and self._llm.is_dead:
            return DiedWithRequest(str(error))
        if isinstance(error, RequestError):
            return error
        try:
            await self._llm.check_health()
        except EngineError:
            return RequestError(None, str(error), 503)
        return RequestError(None, str(error), 500)


def _renumber(updates: list[Update], offset: int) -> list[Update]:
    for update in updates:
        update.index += offset
    return updates


def _is_slow_to_write(updates: list[Update]) -> bool:
    scored = sum(len(u.logprobs or ()) + len(u.prompt_logprobs or ()) for u in updates)
    return scored > _INLINE_LOGPROBS or sum(len(u.token_ids) for u in updates) > _INLINE_TOKENS
