"""Writes the replies of /v1/messages. A whole reply is assembled from the same events as a stream."""

import contextlib
from collections.abc import Iterator
from typing import Any

import orjson
from pydantic_core import from_json

from atomlike.errors import RequestError
from atomlike.frontend.outputs import Update
from atomlike.server.http.errors import error_body
from atomlike.server.reply import Json, ReplyWriter, named_events
from atomlike.text.output_scanner import OutputPiece

# For each kind of parsed piece, this gives its block's type, its delta's type and the delta's key.
_BLOCKS = {
    "content": ("text", "text_delta", "text"),
    "reasoning": ("thinking", "thinking_delta", "thinking"),
    "arguments": ("tool_use", "input_json_delta", "partial_json"),
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use", "abort": "pause_turn"}
# Some clients send a thinking block back only if it has a signature. Nothing here checks one.
_SIGNATURE = "YXRvbWxpa2U="


class MessagesWriter(ReplyWriter[None]):
    id_prefix = "msg_"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._open: str | None = None  # This is the type of the block that is being written.
        self._index = -1
        self._calls = 0

    def chunk(self, update: Update) -> bytes:
        events: list[Json] = []
        if not self.begun:
            self.begun.add(0)
            events.append({"type": "message_start", "message": self._message([], 0), **self.prompt_ids()})
        events += self._block_events(update)
        if update.finish_reason:
            usage = self._usage(self.completion_tokens)
            events.append(
                {"type": "message_delta", "delta": _ending(update), "usage": usage, **self.ticket()}
            )
            events.append({"type": "message_stop"})
        if self.prepared.return_token_ids:
            events = events or [{"type": "ping"}]
            events[-1]["token_ids"] = update.token_ids
        return named_events(events)

    def closing(self) -> bytes:
        return b""

    def failure(self, error: RequestError) -> bytes:
        return named_events([error_body(error, "/v1/messages")])

    def whole(self, choices: list[Update]) -> Json:
        [update] = choices
        blocks: list[Json] = []
        texts: list[str] = []
        for data in self._block_events(update):
            if data["type"] == "content_block_start":
                blocks.append(data["content_block"])
                texts = []
            elif "signature" in data.get("delta", ()):
                blocks[-1]["signature"] = data["delta"]["signature"]
            elif data["type"] == "content_block_delta":
                texts += (value for key, value in data["delta"].items() if key != "type")
            elif blocks[-1]["type"] == "tool_use":
                blocks[-1]["input"] = _tool_input("".join(texts))
            else:
                blocks[-1][blocks[-1]["type"]] = "".join(texts)
        ids = {"token_ids": update.token_ids} if self.prepared.return_token_ids else {}
        return (
            self._message(blocks, self.completion_tokens)
            | _ending(update)
            | ids
            | self.prompt_ids()
            | self.ticket()
        )

    def _message(self, blocks: list[Json], output_tokens: int) -> Json:
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": blocks,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(output_tokens),
        }

    def _usage(self, output_tokens: int) -> Json:
        """The three counts of input add up to the prompt. Caching is free, so no token counts as a write."""
        cached = self.processors[0].cached_tokens or 0
        return {
            "input_tokens": self.prompt_tokens - cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached,
            "output_tokens": output_tokens,
        }

    def _block_events(self, update: Update) -> Iterator[Json]:
        plain = [OutputPiece("content", update.text)] if update.text else []
        for kind, text in plain if update.pieces is None else update.pieces:
            if kind == "call":
                assert self.syntax is not None
                call_id = self.syntax.call_id(text, self._calls)
                self._calls += 1
                yield from self._start({"type": "tool_use", "id": call_id, "name": text, "input": {}})
                continue
            block, delta, key = _BLOCKS[kind]
            if self._open != block:
                yield from self._start(
                    {"type": block, key: ""} | ({"signature": ""} if kind == "reasoning" else {})
                )
            yield {"type": "content_block_delta", "index": self._index, "delta": {"type": delta, key: text}}
        if update.finish_reason:
            yield from self._stop()

    def _stop(self) -> Iterator[Json]:
        if self._open == "thinking":
            delta = {"type": "signature_delta", "signature": _SIGNATURE}
            yield {"type": "content_block_delta", "index": self._index, "delta": delta}
        if self._open:
            yield {"type": "content_block_stop", "index": self._index}

    def _start(self, block: Json) -> Iterator[Json]:
        yield from self._stop()
        self._open, self._index = block["type"], self._index + 1
        yield {"type": "content_block_start", "index": self._index, "content_block": block}


def _ending(update: Update) -> Json:
    reason = _STOP_REASONS[update.finish_reason or "stop"]
    if update.stop_string and reason == "end_turn":
        return {"stop_reason": "stop_sequence", "stop_sequence": update.stop_string}
    return {"stop_reason": reason, "stop_sequence": None}


def _tool_input(arguments: str) -> Any:
    """Return the model's own JSON, so that its numbers are not rounded.

    A call that was cut short keeps the arguments that were complete, as it does in a client that streams.
    """
    with contextlib.suppress(ValueError):
        return orjson.Fragment(arguments) if isinstance(orjson.loads(arguments), dict) else {}
    with contextlib.suppress(ValueError, TypeError):  # orjson raises the second for a huge number.
        if isinstance(complete := from_json(arguments, allow_partial=True), dict):
            return orjson.Fragment(orjson.dumps(complete))
    return {}
