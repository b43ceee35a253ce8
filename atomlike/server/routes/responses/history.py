"""Turns the items of a request into the messages of a chat."""

import contextlib
import json

import pybase64

from atomlike.errors import RequestError
from atomlike.server.reply import Json
from atomlike.server.routes.responses.request import InputItem, InputPart, ResponsesRequest
from atomlike.server.routes.responses.tools import CUSTOM_PARAMETER, TOOL_SEARCH, Toolbox, function_name

_PACKED = "atomlike:"
_ROLES = ("user", "assistant", "system", "developer")
_TEXT_PARTS = ("input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text")
_CALLS = ("function_call", "custom_tool_call", "tool_search_call")
_RESULTS = ("function_call_output", "custom_tool_call_output", "tool_search_output")


def pack_reasoning(text: str) -> str:
    """Make an `encrypted_content`. Some clients send back only that. It hides nothing that the item shows."""
    return _PACKED + pybase64.b64encode_as_string(text.encode())


def chat_messages(request: ResponsesRequest, toolbox: Toolbox) -> list[Json]:
    """Return the conversation without its instructions, and add the tools that it loads to `toolbox`."""
    given = request.input
    items = [InputItem(role="user", content=given)] if isinstance(given, str) else given
    messages: list[Json] = []
    for name, some in (("previous_items", request.previous_items), ("input", items)):
        for i, item in enumerate(some):
            _add_item(messages, item, f"{name}[{i}]", toolbox)
    if request.reasoning and request.reasoning.context == "current_turn":
        turn_start = max((i for i, each in enumerate(messages) if each["role"] == "user"), default=0)
        for message in messages[:turn_start]:
            message.pop("reasoning_content", None)
    return [_joined(message) if message["role"] == "assistant" else message for message in messages]


def _add_item(messages: list[Json], item: InputItem, field: str, toolbox: Toolbox) -> None:
    kind = item.type or "message"
    if kind == "message":
        if item.role not in _ROLES:
            raise RequestError(f"{field}.role", f"must be one of {', '.join(_ROLES)}")
        texts = _texts(item.content, f"{field}.content")
        if item.role == "assistant":
            _assistant_turn(messages)["content"].append("".join(texts))
        else:
            messages.append({"role": item.role, "content": _content(texts)})
    elif kind == "reasoning":
        if text := _reasoning(item, field):
            _assistant_turn(messages)["reasoning_content"].append(text)
    elif kind in _CALLS:
        _assistant_turn(messages)["tool_calls"].append(_call(item, field))
    elif kind in _RESULTS:
        content = _result(item, field, toolbox)
        messages.append({"role": "tool", "tool_call_id": item.call_id or item.id, "content": content})
    elif kind == "additional_tools":
        toolbox.add(item.tools or [], f"{field}.tools", may_repeat=True)
    else:
        reason = "this server reads messages, reasoning, and the calls and outputs of the client's own tools"
        raise RequestError(f"{field}.type", f"{kind[:200]!r} is not supported: {reason}")


def _assistant_turn(messages: list[Json]) -> Json:
    """The model writes its reasoning, text and calls in one turn, though they are separate items here."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": [], "reasoning_content": [], "tool_calls": []})
    return messages[-1]


def _joined(turn: Json) -> Json:
    content, reasoning = (
        "\n\n".join(filter(None, turn.get(key, ()))) for key in ("content", "reasoning_content")
    )
    return turn | {
        "content": content or (None if turn["tool_calls"] else ""),
        "reasoning_content": reasoning or None,
    }


def _texts(content: object, field: str) -> list[str]:
    if isinstance(content, str):
        return [content]
    if not isinstance(content, list):
        raise RequestError(field, "must be a string or a list of parts")
    texts = []
    for i, part in enumerate(content):
        if part.type not in _TEXT_PARTS:
            reason = f"a part of type {part.type[:200]!r} is not supported: this server reads text only"
            raise RequestError(f"{field}[{i}]", reason)
        if (text := part.refusal if part.type == "refusal" else part.text) is None:
            raise RequestError(f"{field}[{i}]", "has no text")
        texts.append(text)
    return texts


def _content(texts: list[str]) -> str | list[Json]:
    return [{"type": "text", "text": text} for text in texts] if len(texts) > 1 else "".join(texts)


def _reasoning(item: InputItem, field: str) -> str:
    """Return the fullest form that the client has kept. Another provider's encrypted one cannot be read."""
    if text := "\n\n".join(_texts(item.content or [], f"{field}.content")):
        return text
    if (packed := item.encrypted_content or "").startswith(_PACKED):
        with contextlib.suppress(ValueError):
            return pybase64.b64decode(packed.removeprefix(_PACKED), validate=True).decode()
        raise RequestError(f"{field}.encrypted_content", "has been changed since this server wrote it")
    return "\n\n".join(_texts(item.summary or [], f"{field}.summary"))


def _call(item: InputItem, field: str) -> Json:
    name = TOOL_SEARCH if item.type == "tool_search_call" else item.name
    if not name:
        raise RequestError(f"{field}.name", "is required")
    arguments = {CUSTOM_PARAMETER: item.input or ""} if item.type == "custom_tool_call" else item.arguments
    text = json.dumps(arguments, ensure_ascii=False) if isinstance(arguments, dict) else arguments
    function = {"name": function_name(name, item.namespace), "arguments": text}
    return {"id": item.call_id or item.id, "type": "function", "function": function}


def _result(item: InputItem, field: str, toolbox: Toolbox) -> str | list[Json]:
    if item.type == "tool_search_output":
        names = toolbox.add(item.tools or [], f"{field}.tools", may_repeat=True)
        return f"These tools can now be called: {', '.join(names)}" if names else "No tool was found."
    output = item.output
    if isinstance(output, dict):
        return json.dumps(output, ensure_ascii=False)
    if isinstance(output, list):
        # An agent cannot take back what its tool returned, so a refusal would end the conversation for good.
        output = [part if part.type in _TEXT_PARTS else _placeholder(part) for part in output]
    return _content(_texts(output, f"{field}.output"))


def _placeholder(part: InputPart) -> InputPart:
    return InputPart("text", f"[The tool's {part.type} was left out, because you can read only text.]")
