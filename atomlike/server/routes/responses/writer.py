"""Writes the replies of /v1/responses. A whole reply is the one that the last event of a stream has."""

import time
from itertools import zip_longest
from typing import Any

import orjson

from atomlike.errors import RequestError
from atomlike.frontend.outputs import Update
from atomlike.protocol.plan import Logprobs
from atomlike.server.http.errors import error_body
from atomlike.server.json_list import JsonList
from atomlike.server.reply import Json, ReplyWriter, named_events
from atomlike.server.response_store import RESPONSE_PREFIX
from atomlike.server.routes.responses.items import (
    CALL_WRITERS,
    ItemWriter,
    MessageItemWriter,
    ReasoningItemWriter,
)
from atomlike.server.routes.responses.preparation import ResponsesOptions
from atomlike.server.routes.responses.spans import TokenSpans
from atomlike.server.routes.responses.tools import CallTarget
from atomlike.text.output_scanner import OutputPiece


def failure_events(error: RequestError, response: Json) -> list[Json]:
    """Return the events that end a stream with an error, given the response so far.

    The `openai` client raises on the first, because it has the key `error`. Codex reads the second.
    """
    code = "rate_limit_exceeded" if error.status == 429 else "server_error"
    if error.status == 400:
        code = "invalid_prompt"
    cause = {"code": code, "message": str(error)}
    return [
        {"type": "error", **cause, "param": error.field, **error_body(error)},
        {"type": "response.failed", "response": response | {"status": "failed", "error": cause}},
    ]


class ResponsesWriter(ReplyWriter[ResponsesOptions]):
    """Everything but the deltas follows from the request and the tokens, so another worker can go on."""

    id_prefix = RESPONSE_PREFIX

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._key = self.id.removeprefix(self.id_prefix)
        self._echo = {name: orjson.Fragment(value) for name, value in self.options.echo.items()}
        self._output: list[Json] = []  # These items are finished.
        self._open: ItemWriter | None = None
        self._num_events = self._num_calls = self._num_reasoning_tokens = 0
        self._unsent_ids: list[int] = []  # These tokens have caused no event yet.
        self._scores: list[tuple[int, Logprobs | None]] = []
        needs_spans = self.params.logprobs is not None or self.syntax is not None
        self._spans = TokenSpans(self.tokenizer) if self.tokenizer and needs_spans else None

    def chunk(self, update: Update) -> bytes:
        events = self._opening() + self._item_events(update)
        if self.prepared.return_token_ids:
            self._unsent_ids += update.token_ids
        if update.finish_reason:
            status = _status(update)
            events.append({"type": f"response.{status}", "response": self._finish(update), **self.ticket()})
        if self.prepared.return_token_ids and events:
            events[-1]["token_ids"], self._unsent_ids = self._unsent_ids, []
        return self._numbered(events)

    def closing(self) -> bytes:
        return b""

    def failure(self, error: RequestError) -> bytes:
        response = self._response()
        response["output"] += [self._open.snapshot("incomplete")] if self._open else []
        return self._numbered(self._opening() + failure_events(error, response))

    def whole(self, choices: list[Update]) -> Json:
        [update] = choices
        self._item_events(update)
        response = self._finish(update)
        ids = {"token_ids": update.token_ids} if self.prepared.return_token_ids else {}
        return response | ids | self.prompt_ids() | self.ticket()

    def _numbered(self, events: list[Json]) -> bytes:
        for event in events:
            event["sequence_number"] = self._num_events
            self._num_events += 1
        return named_events(events)

    def _opening(self) -> list[Json]:
        if self.begun:
            return []
        self.begun.add(0)
        return [
            {"type": "response.created", "response": self._response(), **self.prompt_ids()},
            {"type": "response.in_progress", "response": self._response()},
        ]

    def _response(self) -> Json:
        return {
            "id": self.id,
            "object": "response",
            "model": self.model,
            "status": "in_progress",
            "completed_at": None,
            "error": None,
            "incomplete_details": None,
            "output": list(self._output),
            "usage": None,
            **self._echo,
        }

    def _finish(self, update: Update) -> Json:
        status = _status(update)
        cached_tokens = min(self.processors[0].cached_tokens or 0, self.prompt_tokens)
        usage = {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {"cached_tokens": cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self._num_reasoning_tokens},
            "total_tokens": self.prompt_tokens + self.completion_tokens,
        }
        ending: Json = {"completed_at": int(time.time())}
        if status == "incomplete":
            # OpenAI has no reason for an answer that the server has aborted.
            is_long = update.finish_reason == "length"
            ending = {"incomplete_details": {"reason": "max_output_tokens"} if is_long else None}
        response = self._response() | {"status": status, "usage": usage} | ending
        if self.options.is_stored:
            self.stored_reply = orjson.dumps(response)
        return response

    def _item_events(self, update: Update) -> list[Json]:
        if self._spans:
            self._spans.extend(update.token_ids)
        if self.params.logprobs is not None:
            # Tokens that are being replayed have no logprobs, because another server sent those.
            self._scores += zip_longest(update.token_ids, update.logprobs or ())
        plain = [OutputPiece("content", update.text)] if update.text else []
        events = []
        for kind, text in plain if update.pieces is None else update.pieces:
            if kind == "call":
                events += self._begin(self._call_writer(text))
            elif kind == "content":
                events += self._add_content(text)
            elif kind == "reasoning":
                events += self._add_reasoning(text)
            elif self._open:
                events += self._open.add(text)
        if update.finish_reason:
            status = _status(update)
            has_answer = self._output or self._open
            if status == "completed" and not has_answer:  # Agents take a reply without items for an error.
                events += self._begin(MessageItemWriter(self._key, 0))
            events += self._end(status)
        return events

    def _add_content(self, text: str) -> list[Json]:
        events, item = [], self._open
        if not isinstance(item, MessageItemWriter):
            events = self._begin(item := MessageItemWriter(self._key, self._next_index))
        positions = self._spans.take(text) if self._spans else range(0)
        scores = self._scores[positions.start : positions.stop]
        logprobs = JsonList(self.token_logprobs(token, score) for token, score in scores if score)
        return events + item.add_scored(text, logprobs)

    def _add_reasoning(self, text: str) -> list[Json]:
        events, item = [], self._open
        if not isinstance(item, ReasoningItemWriter):
            item = ReasoningItemWriter(self._key, self._next_index, is_packed=self.options.packs_reasoning)
            events = self._begin(item)
        self._num_reasoning_tokens += len(self._spans.take(text)) if self._spans else 0
        return events + item.add(text)

    def _call_writer(self, name: str) -> ItemWriter:
        assert self.syntax is not None
        target = self.options.targets.get(name) or CallTarget("function_call", name)
        call_id = self.syntax.call_id(name, self._num_calls, seed=self.id)
        self._num_calls += 1
        return CALL_WRITERS[target.type](self._key, self._next_index, target, call_id)

    @property
    def _next_index(self) -> int:
        return len(self._output) + (self._open is not None)

    def _begin(self, item: ItemWriter) -> list[Json]:
        events = self._end("completed") + item.begin()
        self._open = item
        return events

    def _end(self, status: str) -> list[Json]:
        if self._open is None:
            return []
        events, self._open = self._open.end(status), None
        self._output.append(events[-1]["item"])
        return events


def _status(update: Update) -> str:
    return "completed" if update.finish_reason in ("stop", "tool_calls") else "incomplete"
