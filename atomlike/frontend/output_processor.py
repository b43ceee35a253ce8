"""A request in flight: the engine's deltas, turned into text, cut at stop strings and parsed."""

import asyncio
from collections.abc import Container, Coroutine, Sequence
from typing import Any, TypeVar

from atomlike.errors import EngineError, RequestError
from atomlike.frontend.engine_client import EngineClient
from atomlike.frontend.input_processor import ProcessedRequest
from atomlike.frontend.output_collector import RequestOutputCollector
from atomlike.frontend.outputs import Update
from atomlike.protocol.engine_messages import EngineCoreOutput
from atomlike.protocol.token_ids import unpack_ids
from atomlike.text.detokenizer import CONTEXT_TOKENS, Detokenizer
from atomlike.text.parser import Parser
from atomlike.text.stops import StopStrings
from atomlike.text.tokenizer import Tokenizer

T = TypeVar("T")


async def all_or_none(works: Sequence[Coroutine[Any, Any, T]]) -> list[T]:
    """Run these as tasks. The first failure cancels the others, and is raised as itself."""
    # A cancelled TaskGroup leaves a reference cycle, which would keep the prompts until a full collection.
    tasks = [asyncio.create_task(work) for work in works]
    try:
        return await asyncio.gather(*tasks)
    finally:
        while tasks:
            tasks.pop().cancel()


class ChoiceState:
    """The text side of one choice. What it has released is a function of the tokens that it has read."""

    __slots__ = ("_calls", "_characters", "_detokenizer", "_floor", "_parser", "_stops", "count", "done")

    def __init__(
        self, processed: ProcessedRequest, tokenizer: Tokenizer | None, hidden: Container[int]
    ) -> None:
        params = processed.request.params
        prompt_end = unpack_ids(processed.request.prompt[-4 * CONTEXT_TOKENS :]).tolist()
        self._detokenizer = Detokenizer(tokenizer, hidden, prompt_end) if tokenizer else None
        self._stops = StopStrings(params.stop) if params.stop else None
        self._parser = Parser(processed.layout) if processed.layout else None
        self._floor = params.min_tokens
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
            update.pieces = self._parser.push(update.text, last=self.done)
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
            text += stops.push(piece, armed=self.count + len(offsets) > self._floor)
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


def hidden_ids(
    processed: ProcessedRequest, tokenizer: Tokenizer | None, eos_token_ids: tuple[int, ...]
) -> set[int]:
    """The tokens that add no text."""
    params = processed.request.params
    hidden = set(tokenizer.special_ids) if tokenizer and params.skip_special_tokens else set()
    if tokenizer and processed.layout:
        hidden -= {tokenizer.added.get(marker) for marker in processed.layout.markers()}
    return hidden | processed.request.stop_ids(eos_token_ids)


class OutputProcessor:
    """Whoever starts one must `close` it, which aborts the choices that are unfinished."""

    @classmethod
    async def start(
        cls,
        engine: EngineClient,
        tokenizer: Tokenizer | None,
        processed: ProcessedRequest,
        *,
        limited: bool = True,
    ) -> "OutputProcessor":
        hidden = hidden_ids(processed, tokenizer, engine.info.eos_token_ids)
        choices = [ChoiceState(processed, tokenizer, hidden) for _ in range(processed.request.params.n)]
        processor = cls(await engine.submit(processed.request, limited=limited), choices)
        processor._replay(processed.request.resume or [])
        return processor

    def __init__(self, collector: RequestOutputCollector, choices: list[ChoiceState]) -> None:
        self._collector = collector
        self._choices = choices
        self._ready: list[Update] = []
        self._failure: EngineCoreOutput | None = None
        self.replayed: list[Update] = []  # what another server has already sent
        self.cached_tokens: int | None = None
        self.kv_transfer_params: dict[str, Any] | None = None

    @property
    def completion_tokens(self) -> int:
        return sum(choice.count for choice in self._choices)

    async def get(self) -> list[Update]:
        """Wait for news; [] once every choice has ended.

        After the last good token, raises EngineError, or RequestError if the grammar was at fault."""
        updates, self._ready = self._ready, []
        while not updates:
            if failure := self._failure:
                reason = failure.error or "the request was aborted"
                raise RequestError(failure.blamed, reason) if failure.blamed else EngineError(reason)
            if self._collector.finished:
                break
            for delta in await self._collector.get():
                if self.cached_tokens is None:
                    self.cached_tokens = delta.cached_tokens
                if delta.kv_transfer_params is not None:
                    self.kv_transfer_params = delta.kv_transfer_params
                failed = delta.finish_reason in ("error", "abort")
                update = self._read(delta, None if failed else delta.finish_reason)
                if failed and not update.finish_reason:
                    self._failure = self._failure or delta
                if update.token_ids or not failed:
                    updates.append(update)
        return updates

    def close(self) -> None:
        self._collector.abort()

    def _read(self, delta: EngineCoreOutput, finish_reason: str | None) -> Update:
        update = self._choices[delta.index].read(delta, finish_reason)
        if update.stop_string is not None:
            self._collector.stop(delta.index)
        return update

    def _replay(self, resume: list[list[int]]) -> None:
        for index, token_ids in enumerate(resume):
            if token_ids:
                update = self._read(EngineCoreOutput(index, token_ids), None)
                if update.finish_reason:  # every choice still gets its one ending
                    self._ready.append(
                        Update(index, [], "", update.finish_reason, stop_string=update.stop_string)
                    )
                    update.finish_reason = None
                self.replayed.append(update)
