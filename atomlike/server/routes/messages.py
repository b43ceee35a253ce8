"""/v1/messages, Anthropic's route. This module reads its requests, and `messages_writer` replies."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any, Literal

import orjson
from msgspec import Struct

from atomlike.errors import RequestError
from atomlike.frontend.chat_input import ChatInput
from atomlike.frontend.input_processor import InputProcessor
from atomlike.protocol.executor import context_length
from atomlike.protocol.token_ids import count_ids
from atomlike.server.fields import BaseRequest, Schema
from atomlike.server.prepared import PreparedRequest, make_batch, make_prepared
from atomlike.server.prompts import find_prompts
from atomlike.server.reply import Json
from atomlike.server.routes.messages_blocks import normalize_request
from atomlike.server.routes.tokens import MAX_COUNTED
from atomlike.text.grammar import Constraint
from atomlike.text.template_probe import thinking_switch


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
    input: dict[str, Any] | list[Any] | str  # A client may send back a call that was cut short as its text.


class ToolResult(Struct, tag="tool_result"):
    tool_use_id: str
    content: str | list[Text | Image] | None = None


class InputMessage(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Text | Thinking | RedactedThinking | Image | ToolUse | ToolResult]


class Tool(Struct):
    name: str
    input_schema: Schema
    description: str | None = None
    strict: bool | None = None


class ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class ThinkingConfig(Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]


class OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: Schema


class OutputConfig(Struct):
    format: OutputFormat | None = None
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None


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

    normalize = staticmethod(normalize_request)


def _parts(content: str | list[Any] | None, field: str) -> str | list[Json]:
    if not isinstance(content, list):
        return content or ""
    if any(isinstance(block, Image) for block in content):
        raise RequestError(field, "an image is not supported: this server reads text only")
    return [{"type": "text", "text": block.text} for block in content if isinstance(block, Text)]


def _steps(turn: InputMessage) -> Iterator[InputMessage]:
    """Split an assistant's message around the results that Anthropic's own tools leave in it."""
    if turn.role != "assistant" or not isinstance(turn.content, list) or not turn.content:
        yield turn
        return
    for are_results, blocks in groupby(turn.content, lambda block: isinstance(block, ToolResult)):
        yield InputMessage("user" if are_results else "assistant", list(blocks))


def _chat_messages(turn: InputMessage, field: str) -> Iterator[Json]:
    """Convert one message to OpenAI's format, in which each tool result is a message of its own."""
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
        for step in _steps(turn):
            messages += _chat_messages(step, f"messages[{i}].content")
    functions = (
        {"name": t.name, "description": t.description or "", "parameters": t.input_schema}
        | ({"strict": True} if t.strict else {})
        for t in request.tools
    )
    choice = request.tool_choice or ToolChoice("auto")
    named = {"type": "function", "function": {"name": choice.name}}
    kind = request.thinking.type if request.thinking else None
    variables = thinking_switch(kind != "disabled", kind) if kind else {}
    if request.output_config and request.output_config.effort:
        variables["reasoning_effort"] = request.output_config.effort
    return ChatInput(
        messages=messages,
        tools=[{"type": "function", "function": function} for function in functions],
        tool_choice=named if choice.type == "tool" else "required" if choice.type == "any" else choice.type,
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        continue_final_message=messages[-1]["role"] == "assistant" and not messages[-1]["tool_calls"],
        chat_template_kwargs=variables | request.chat_template_kwargs,
    )


def _room_after(prompt: bytes, inputs: InputProcessor, field: str) -> int:
    """Anthropic's clients must name a `max_tokens`, and do not know the context, so it is only a ceiling."""
    length, context = count_ids(prompt), context_length(inputs.info)
    if length >= context:  # Claude Code looks for the first part of this text, and then compacts its history.
        raise RequestError(
            field,
            f"prompt is too long: {length} tokens > {context - 1} maximum, "
            f"as the maximum context length is {context}",
        )
    return context - length


def prepare(inputs: InputProcessor, request: MessagesRequest) -> PreparedRequest[None]:
    if request.max_tokens is None:
        raise RequestError("max_tokens", "is required")
    if request.n not in (None, 1):
        raise RequestError("n", "must be 1: a message has no choices")
    conversation = _conversation(request)
    prompts, field = find_prompts(inputs, request, [conversation], "messages", inputs.encode_chat)
    sampling, names = request.sampling(), {"prompt": field}
    if "truncate_prompt_tokens" not in sampling:
        sampling["max_tokens"] = min(request.max_tokens, _room_after(prompts[0], inputs, field))
    if request.stop_sequences is not None:
        sampling["stop"], names["stop"] = request.stop_sequences, "stop_sequences"
    constraint = None
    if request.output_config and request.output_config.format:
        constraint = Constraint("json_schema", request.output_config.format.schema, "output_config.format")
    elif request.output_format:
        constraint = Constraint("json_schema", request.output_format.schema, "output_format")
    batch = make_batch(
        inputs, request, prompts, sampling, names, constraint=constraint, conversation=conversation
    )
    if any(batch[0].request.resume or ()) and not request.stream:
        raise RequestError("resume_token_ids", "needs stream: a whole message cannot begin inside a block")
    return make_prepared(inputs, request, batch, names, None)


def count_tokens(inputs: InputProcessor, request: MessagesRequest) -> bytes:
    prompt = inputs.encode_chat(_conversation(request), limit=MAX_COUNTED)
    return orjson.dumps({"input_tokens": count_ids(prompt)})
