"""Reduces Anthropic's many kinds of content block to the few that a chat template has a place for.

A client keeps each block in its history, so refusing a kind would end the conversation for good. Any block
that holds only text is therefore kept as text, even if its kind is newer than this module.
"""

import json
from typing import Any

from atomlike.errors import RequestError
from atomlike.server.reply import Json

_PLAIN_KINDS = ("text", "thinking", "redacted_thinking", "image", "tool_use")
# These keys mean something only to Anthropic's servers.
_OPAQUE_KEYS = ("cache_control", "citations", "signature", "encrypted_content", "encrypted_index")


def normalize_request(request: Json) -> None:
    """Edit a request's decoded JSON. What is malformed is left for the check of its types to name."""
    tools = request.get("tools") or []
    for i, tool in enumerate(tools if isinstance(tools, list) else ()):
        _check_tool(tool, f"tools[{i}].type")
    added: list[Json] = []
    messages = request.get("messages")
    for i, message in enumerate(messages if isinstance(messages, list) else ()):
        if isinstance(message, dict) and "content" in message:
            message["content"] = _blocks(message["content"], f"messages[{i}].content", added)
    if "system" in request:
        request["system"] = _blocks(request["system"], "system", added)
    if added and isinstance(tools, list):
        latest = {repr(tool.get("name")): tool for tool in added}
        request["tools"] = [
            *(latest.pop(repr(tool.get("name")), tool) if isinstance(tool, dict) else tool for tool in tools),
            *latest.values(),
        ]


def _check_tool(tool: Any, field: str) -> None:
    if isinstance(tool, dict) and tool.get("type") not in (None, "custom") and "input_schema" not in tool:
        raise RequestError(
            field,
            f"{str(tool['type'])[:100]!r} is not supported: it is one of Anthropic's built-in or server-side "
            "tools, and this server offers only the tools that a client defines and runs",
        )


def _blocks(content: Any, field: str, added: list[Json]) -> Any:
    """`added` collects the tools that blocks define."""
    if not isinstance(content, list):
        return "" if content is None else content
    return [kept for block in content if (kept := _block(block, field, added)) is not None]


def _block(block: Any, field: str, added: list[Json]) -> Any:
    kind = block.get("type") if isinstance(block, dict) else None
    if not isinstance(kind, str) or kind in _PLAIN_KINDS:
        return block
    if kind.endswith("_tool_use"):
        return block | {"type": "tool_use"}
    if kind.endswith("tool_result"):
        content = block.get("content")
        content = _blocks([content] if isinstance(content, dict) else content, field, added)
        return block | {"type": "tool_result", "content": content}
    text = _text(kind, block, field, added)
    return {"type": "text", "text": text} if text else None


def _text(kind: str, block: Json, field: str, added: list[Json]) -> str:
    if kind == "fallback":  # This only marks where Anthropic changed to another model.
        return ""
    if kind == "compaction":
        return str(block.get("content") or "")
    if kind == "tool_reference":
        return f"The tool {block.get('tool_name')} is available."
    if kind in ("tool_addition", "tool_removal") and isinstance(tool := block.get("tool"), dict):
        if isinstance(definition := tool.get("definition"), dict):
            _check_tool(tool := definition, field)
            added.append(definition)
        name = tool.get("name") or tool.get("server_name")
        return f"The tool {name} is {'now' if kind == 'tool_addition' else 'no longer'} available."
    if kind in ("document", "search_result"):
        return _document_text(block, field)
    if kind == "container_upload":
        raise RequestError(field, "an uploaded file is not supported: this server reads text only")
    return json.dumps(_readable(block), ensure_ascii=False)


def _document_text(block: Json, field: str) -> str:
    source = block.get("source")
    if isinstance(source, dict):
        if source.get("type") not in ("text", "content"):
            raise RequestError(field, "a PDF or a file is not supported: this server reads text only")
        body, source = source.get("data", source.get("content")), None
    else:
        body = block.get("content")
    texts = [block.get("title"), source, block.get("context")]
    for part in body if isinstance(body, list) else [body]:
        if isinstance(part, dict) and part.get("type") == "image":
            raise RequestError(field, "an image is not supported: this server reads text only")
        texts.append(part.get("text") if isinstance(part, dict) else part)
    return "\n".join(str(text) for text in texts if text)


def _readable(value: Any) -> Any:
    """Leave out what is encrypted or binary, which would fill the context and tell the model nothing."""
    if isinstance(value, list):
        return list(map(_readable, value))
    if not isinstance(value, dict):
        return value
    hidden = (*_OPAQUE_KEYS, "data") if value.get("type") == "base64" else _OPAQUE_KEYS
    return {key: _readable(item) for key, item in value.items() if key not in hidden and item is not None}
