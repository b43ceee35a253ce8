"""/v1/messages, Anthropic's route."""

from collections.abc import Iterator
from typing import Any, Literal

import orjson
from msgspec import Struct

from atomlike.errors import RequestError
from atomlike.frontend.input_processor import ChatInput, InputProcessor
from atomlike.frontend.outputs import Update
from atomlike.server.fields import BaseRequest, Schema
from atomlike.server.http.errors import error_body
from atomlike.server.prepared import PreparedRequest, find_prompts, make_prepared
from atomlike.server.reply import Json, ReplyWriter
from atomlike.server.routes.chat import thinking_switch
from atomlike.server.routes.tokens import MAX_COUNTED
from atomlike.text.formats import Piece
from atomlike.text.grammar import Constraint


class Text(Struct, tag="text"):
    text: str


class Thinking(Struct, tag="thinking"):
    thinking: str


class RedactedThinking(Struct, tag="redacted_thinking"):
    pass


class Image(Struct, tag="image"):
    pass


class ToolUse(Struct, tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any]


class ToolResult(Struct, tag="tool_result"):
    tool_use_id: str
    content: str | list[Text | Image] | None = None


class InputMessage(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Text | Thinking | RedactedThinking | Image | ToolUse | ToolResult]


class Tool(Struct):
    name: str
    input_schema: Schema  # Anthropic's own server-side tools have none, and are refused
    description: str | None = None


class ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class ThinkingConfig(Struct):
    type: Literal["enabled", "adaptive", "disabled"]


class OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: Schema


class OutputConfig(Struct):
    format: OutputFormat | None = None


class MessagesRequest(BaseRequest, kw_only=True):
    messages: list[InputMessage]
    system: str | list[Text] = ""
    stop_sequences: list[str] | None = None
    tools: list[Tool] = []
    tool_choice: ToolChoice | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None
    chat_template_kwargs: dict[str, Any] = {}


def _parts(content: str | list[Any] | None, field: str) -> str | list[Json]:
    if not isinstance(content, list):
        return content or ""
    if any(isinstance(block, Image) for block in content):
        raise RequestError(field, "an image is not supported: this server reads text only")
    return [{"type": "text", "text": block.text} for block in content if isinstance(block, Text)]


def _chat_messages(turn: InputMessage, field: str) -> Iterator[Json]:
    """Tool results are blocks of a user turn here, and messages of their own to a template."""
    blocks = turn.content if isinstance(turn.content, list) else []
    results = [block for block in blocks if isinstance(block, ToolResult)]
    for result in results:
        yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": _parts(result.content, field)}
    calls = [
        {"id": block.id, "type": "function", "function": {"name": block.name, "arguments": block.input}}
        for block in blocks
        if isinstance(block, ToolUse)
    ]
    reasoning = "".join(block.thinking for block in blocks if isinstance(block, Thinking))
    if turn.role != "assistant" and (calls or reasoning):
        raise RequestError(field, "tool_use and thinking blocks belong in assistant messages")
    content = _parts(turn.content, field)
    if content or calls or not results:
        content_or_null = content or (None if calls else "")
        yield {
            "role": turn.role,
            "content": content_or_null,
            "tool_calls": calls,
            "reasoning_content": reasoning or None,
        }


def _conversation(request: MessagesRequest) -> ChatInput:
    if not request.messages:
        raise RequestError("messages", "must have at least one message")
    messages = [{"role": "system", "content": _parts(request.system, "system")}] if request.system else []
    for i, turn in enumerate(request.messages):
        messages += _chat_messages(turn, f"messages[{i}].content")
    functions = (
        {"name": t.name, "description": t.description or "", "parameters": t.input_schema}
        for t in request.tools
    )
    choice = request.tool_choice or ToolChoice("auto")
    named = {"type": "function", "function": {"name": choice.name}}
    thinking = thinking_switch(request.thinking.type != "disabled") if request.thinking else {}
    return ChatInput(
        messages=messages,
        tools=[{"type": "function", "function": function} for function in functions],
        tool_choice=named if choice.type == "tool" else "required" if choice.type == "any" else choice.type,
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        continue_final_message=request.messages[-1].role == "assistant",
        chat_template_kwargs=thinking | request.chat_template_kwargs,
    )


def prepare(inputs: InputProcessor, request: MessagesRequest) -> PreparedRequest:
    if request.max_tokens is None:
        raise RequestError("max_tokens", "is required")
    if request.n not in (None, 1):
        raise RequestError("n", "must be 1: a message has no choices")
    conversation = _conversation(request)
    prompts, field = find_prompts(inputs, request, [conversation], "messages", inputs.encode_chat)
    sampling, names = request.sampling(), {"prompt": field}
    if request.stop_sequences is not None:
        sampling["stop"], names["stop"] = request.stop_sequences, "stop_sequences"
    constraint = None
    if request.output_config and request.output_config.format:
        constraint = Constraint("json_schema", request.output_config.format.schema, "output_config.format")
    elif request.output_format:
        constraint = Constraint("json_schema", request.output_format.schema, "output_format")
    prepared = make_prepared(inputs, request, prompts, sampling, names, constraint, conversation)
    if any(prepared.batch[0].request.resume or ()) and not prepared.stream:
        raise RequestError("resume_token_ids", "needs stream: a whole message cannot begin inside a block")
    return prepared


def count_tokens(inputs: InputProcessor, request: MessagesRequest) -> bytes:
    return orjson.dumps(
        {"input_tokens": len(inputs.encode_chat(_conversation(request), limit=MAX_COUNTED)) // 4}
    )


# By kind of piece: the type of its block, the type of its delta, and the delta's key.
_BLOCKS = {
    "content": ("text", "text_delta", "text"),
    "reasoning": ("thinking", "thinking_delta", "thinking"),
    "arguments": ("tool_use", "input_json_delta", "partial_json"),
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


def _events(events: list[Json]) -> bytes:
    return b"".join(
        b"event: %b\ndata: %b\n\n" % (data["type"].encode(), orjson.dumps(data)) for data in events
    )


class MessagesWriter(ReplyWriter):
    id_prefix = "msg_"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._open: str | None = None  # the type of the block that is being written
        self._index = -1
        self._calls = 0

    def chunk(self, update: Update) -> bytes:
        events: list[Json] = []
        if not self.begun:
            self.begun.add(0)
            events.append({"type": "message_start", "message": self._message([], 0), **self.prompt_ids()})
        events += self._block_events(update)
        if update.finish_reason:
            usage = {"input_tokens": self.prompt_tokens, "output_tokens": self.completion_tokens}
            events.append(
                {"type": "message_delta", "delta": _ending(update), "usage": usage, **self.ticket()}
            )
            events.append({"type": "message_stop"})
        if self.prepared.token_ids:
            events = events or [{"type": "ping"}]
            events[-1]["token_ids"] = update.token_ids
        return _events(events)

    def closing(self) -> bytes:
        return b""

    def failure(self, error: RequestError) -> bytes:
        return _events([error_body(error, "/v1/messages")])

    def whole(self, choices: list[Update]) -> Json:
        [update] = choices
        blocks: list[Json] = []
        texts: list[str] = []
        for data in self._block_events(update):
            if data["type"] == "content_block_start":
                blocks.append(data["content_block"])
                texts = []
            elif data["type"] == "content_block_delta":
                texts += (value for key, value in data["delta"].items() if key != "type")
            elif blocks[-1]["type"] == "tool_use":
                blocks[-1]["input"] = _tool_input("".join(texts))
            else:
                blocks[-1][blocks[-1]["type"]] = "".join(texts)
        ids = {"token_ids": update.token_ids} if self.prepared.token_ids else {}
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
            "usage": {"input_tokens": self.prompt_tokens, "output_tokens": output_tokens},
        }

    def _block_events(self, update: Update) -> Iterator[Json]:
        plain = [Piece("content", update.text)] if update.text else []
        for kind, text in plain if update.pieces is None else update.pieces:
            if kind == "call":
                assert self.layout is not None
                call_id = self.layout.call_id(text, self._calls)
                self._calls += 1
                yield from self._start({"type": "tool_use", "id": call_id, "name": text, "input": {}})
                continue
            block, delta, key = _BLOCKS[kind]
            if self._open != block:
                yield from self._start(
                    {"type": block, key: ""} | ({"signature": ""} if kind == "reasoning" else {})
                )
            yield {"type": "content_block_delta", "index": self._index, "delta": {"type": delta, key: text}}
        if update.finish_reason and self._open:
            yield {"type": "content_block_stop", "index": self._index}

    def _start(self, block: Json) -> Iterator[Json]:
        if self._open:
            yield {"type": "content_block_stop", "index": self._index}
        self._open, self._index = block["type"], self._index + 1
        yield {"type": "content_block_start", "index": self._index, "content_block": block}


def _ending(update: Update) -> Json:
    reason = _STOP_REASONS[update.finish_reason or "stop"]
    if update.stop_string and reason == "end_turn":
        return {"stop_reason": "stop_sequence", "stop_sequence": update.stop_string}
    return {"stop_reason": reason, "stop_sequence": None}


def _tool_input(arguments: str) -> Any:
    """The model's own JSON, with numbers as it wrote them. A call that was cut short has no input."""
    try:
        return orjson.Fragment(arguments) if isinstance(orjson.loads(arguments), dict) else {}
    except ValueError:
        return {}
