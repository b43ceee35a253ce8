"""Turns the engine's deltas for one request into text, which is cut at stop strings and then parsed."""

import asyncio
from collections.abc import Callable, Container
from functools import cached_property, partial
from typing import Any

import numpy as np

from atomlike.errors import EngineError, RequestError
from atomlike.frontend.input_processor import ProcessedRequest
from atomlike.frontend.output_collector import TOKENS_PER_READ, RequestOutputCollector
from atomlike.frontend.outputs import EmbeddingOutput, EmbeddingVector, Output, Update, fold, merge
from atomlike.protocol.engine_messages import EngineCoreOutput
from atomlike.protocol.token_ids import unpack_ids
from atomlike.text.detokenizer import CONTEXT_TOKENS, Detokenizer
from atomlike.text.parser import Parser
from atomlike.text.stops import StopStrings
from atomlike.text.tokenizer import Tokenizer


class _ChoiceState:
    """One choice's detokenizer, stop strings and parser.

    The text that it has released depends only on the tokens that it has read, and not on how they were
    grouped into deltas. That is what lets another server resume the choice from its token ids alone.
    """

    __slots__ = ("_calls", "_characters", "_detokenizer", "_min_tokens", "_parser", "_stops", "count", "done")

    def __init__(
        self, processed: ProcessedRequest, tokenizer: Tokenizer | None, hidden: Container[int]
    ) -> None:
        params = processed.request.params
        prompt_end = unpack_ids(processed.request.prompt)[-CONTEXT_TOKENS:].tolist()
        self._detokenizer = None
        if tokenizer and params.detokenize:
            self._detokenizer = Detokenizer(tokenizer, hidden, prompt_end, starts_text=processed.starts_text)
        self._stops = (
            StopStrings(params.stop, keep_stop=params.include_stop_str_in_output) if params.stop else None
        )
        self._parser = Parser(processed.syntax) if processed.syntax else None
        self._min_tokens = params.min_tokens
        self._characters = self._calls = self.count = 0
        self.done = False

    def read(self, delta: EngineCoreOutput, finish_reason: str | None) -> Update:
        update = Update(
            delta.index, delta.token_ids, "", finish_reason, delta.logprobs, None, delta.prompt_logprobs
        )
        if self._detokenizer is not None:
            self._write_text(self._detokenizer, update)
        self.count += len(update.token_ids)
        self.done = update.finish_reason is not None
        if self._parser is not None:
            finished = update.finish_reason == "stop"
            update.pieces = self._parser.push(update.text, last=self.done, finished=finished)
            update.calls_before = self._calls
            self._calls += sum(piece.kind == "call" for piece in update.pieces)
            if self._calls and update.finish_reason == "stop":
                update.finish_reason = "tool_calls"
        return update

    def _write_text(self, detokenizer: Detokenizer, update: Update) -> None:
        stops, text, offsets = self._stops, "", []
        for token in update.token_ids:
            piece = detokenizer.push(token)
            offsets.append(self._characters)
            self._characters += len(piece)
            if stops is None:
                text += piece
                continue
            text += stops.push(piece, armed=self.count + len(offsets) > self._min_tokens)
            if stops.matched is not None:
                kept = len(offsets)
                update.token_ids, update.logprobs = (
                    update.token_ids[:kept],
                    update.logprobs and update.logprobs[:kept],
                )
                update.finish_reason, update.stop_string = "stop", stops.matched
                break
        update.text = text + stops.held if stops and update.finish_reason else text
        if update.logprobs is not None:
            update.offsets = offsets


def _hidden_ids(
    processed: ProcessedRequest, tokenizer: Tokenizer | None, eos_token_ids: tuple[int, ...]
) -> set[int]:
    """Return the ids that add no text. A special token that the parser must see is not among them."""
    params = processed.request.params
    hidden = set(tokenizer.special_ids) if tokenizer and params.skip_special_tokens else set()
    markers = set()
    if tokenizer and processed.syntax:
        markers = {tokenizer.added.get(marker) for marker in processed.syntax.markers()}
    stops = processed.request.stop_ids(eos_token_ids)
    # A stop token that is kept is text like any other, unless it belongs to the syntax that is parsed.
    return hidden - markers | (stops & markers if params.include_stop_str_in_output else stops)


class OutputProcessor:
    """The output of a request in flight. Its owner must call `close`, which aborts unfinished choices."""

    def __init__(
        self,
        processed: ProcessedRequest,
        collector: RequestOutputCollector,
        tokenizer: Tokenizer | None,
        eos_token_ids: tuple[int, ...],
    ) -> None:
        hidden = _hidden_ids(processed, tokenizer, eos_token_ids)
        self._processed = processed
        self._collector = collector
        self._token_name = tokenizer.token_name if tokenizer else None
        self._choices = [
            _ChoiceState(processed, tokenizer, hidden) for _ in range(processed.request.params.n)
        ]
        self._ready: list[Update] = []
        self._has_backlog = False
        self._failure: EngineCoreOutput | None = None
        self.replayed: list[Update] = []  # For a resumed request, this is what another server has sent.
        self.cached_tokens: int | None = None
        self.embedding: bytes | None = None  # An embedding request ends with this, as little-endian float32.
        self.kv_transfer_params: dict[str, Any] | None = None

    @property
    def completion_tokens(self) -> int:
        return sum(choice.count for choice in self._choices)

    async def replay(self) -> None:
        """Bring each choice to the state that it had after the tokens which another server sent."""
        for index, token_ids in enumerate(self._processed.request.resume or ()):
            parts: list[Update] = []
            for start in range(0, len(token_ids), TOKENS_PER_READ):
                part = EngineCoreOutput(index, token_ids[start : start + TOKENS_PER_READ])
                parts.append(update := self._read(part, None))
                if update.finish_reason:
                    # The tokens already held a stop string, but the client has not seen the choice end.
                    self._ready.append(
                        Update(index, [], "", update.finish_reason, stop_string=update.stop_string)
                    )
                    update.finish_reason = None
                    break
                await asyncio.sleep(0)
            if parts:
                self.replayed.append(merge(parts))

    async def get(self) -> list[Update]:
        """Wait for new output, and return at most one update per choice. Once all have ended, return [].

        If the request fails, its good tokens are returned first. The next call raises `EngineError`, or
        `RequestError` if the request's grammar was at fault, or if there is no room for it or its output.
        """
        collector = self._collector
        updates, self._ready = self._ready, []
        while not updates:
            if failure := self._failure:
                reason = failure.error or "the request failed"
                if failure.retryable:
                    raise RequestError(None, reason, 503)
                raise (
                    RequestError(failure.error_field, reason) if failure.error_field else EngineError(reason)
                )
            if self._has_backlog:  # Let the other streams have a turn between the parts of a long backlog.
                await asyncio.sleep(0)
            if not collector.unread:
                if collector.error:
                    raise collector.error
                if not collector.open:
                    break
                await collector.wait()
            for delta in collector.take():
                if self.cached_tokens is None:
                    self.cached_tokens, self.embedding = delta.cached_tokens, delta.embedding
                if delta.kv_transfer_params is not None:
                    self.kv_transfer_params = delta.kv_transfer_params
                failed = delta.finish_reason == "error"
                update = self._read(delta, None if failed else delta.finish_reason)
                if failed and not update.finish_reason:
                    self._failure = self._failure or delta
                if update.token_ids or not failed:
                    updates.append(update)
            self._has_backlog = bool(collector.unread)
        return updates

    def close(self) -> None:
        self._collector.abort()

    def kv_releaser(self) -> Callable[[], None]:
        """Return a function that frees the KV which prefill holds for this request after it has ended."""
        return self._collector.aborter()

    def make_output(self, update: Update, *, first: bool) -> Output:
        """Convert an update to the Python API's type. A choice's `first` output includes the prompt."""
        text, reasoning, tool_calls = fold(update, self._processed.syntax)
        output = Output(
            index=update.index,
            text=text,
            token_ids=update.token_ids,
            finish_reason=update.finish_reason,
            logprobs=update.logprobs,
            prompt_logprobs=None if update.prompt_logprobs is None else list(update.prompt_logprobs),
            prompt_token_ids=list(self._prompt_ids) if first else None,
            cached_tokens=self.cached_tokens or 0,
            reasoning=reasoning,
            tool_calls=tool_calls,
        )
        # Most callers never read `outputs`, so it is built only when they do.
        stop_token_ids = self._processed.request.params.stop_token_ids
        output.__dict__["_completion"] = partial(update.as_completion, stop_token_ids, self._token_name)
        return output

    async def get_embedding(self) -> EmbeddingOutput:
        """Wait for an embedding request to end. This raises as `get` does."""
        while await self.get():
            pass
        if self.embedding is None:
            raise EngineError("the request was aborted")
        return EmbeddingOutput(
            outputs=EmbeddingVector(np.frombuffer(self.embedding, "<f4").tolist()),
            prompt_token_ids=self._prompt_ids,
            cached_tokens=self.cached_tokens or 0,
        )

    @cached_property
    def _prompt_ids(self) -> list[int]:
        """Each choice gets a list of its own, but they share the integers, which take most of the memory."""
        ids: list[int] = unpack_ids(self._processed.request.prompt).tolist()
        return ids

    def _read(self, delta: EngineCoreOutput, finish_reason: str | None) -> Update:
        update = self._choices[delta.index].read(delta, finish_reason)
        if update.stop_string is not None:
            self._collector.stop(delta.index)
        return update
