"""Finds out which forms of message a chat template can read, by rendering a sample of each."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

ChatMessage = dict[str, Any]

_ID = "123456789"  # Mistral's templates require a call id of nine characters.
_QUESTION = {"role": "user", "content": "?"}
_FUNCTION = {"name": "f", "description": "", "parameters": {"type": "object", "properties": {}}}
_TOOLS = [{"type": "function", "function": _FUNCTION}]


@dataclass(frozen=True)
class TemplateCapabilities:
    needs_parts: bool  # Content must be a list of text parts.
    roles_with_parts: frozenset[str]  # the roles whose content may be such a list
    shows_calls: bool
    null_beside_calls: bool  # Tool calls are rendered only if the content is null, not if it is empty.
    string_arguments: bool
    drops_results: bool  # The template silently leaves out tool messages.


def text_parts(texts: list[str]) -> list[dict[str, str]]:
    return [{"type": "text", "text": text} for text in texts]


def _call(arguments: Any, content: str | None = "") -> ChatMessage:
    call = {"id": _ID, "type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", "content": content, "tool_calls": [call]}


def probe_template(render: Callable[[list[ChatMessage], Any], str]) -> TemplateCapabilities:
    """`render` takes messages and tools, and returns "" if the template fails on them."""

    def shown(role: str, content: Any) -> str:
        message = {"role": role, "content": content, "tool_call_id": _ID}
        before = {"assistant": [_QUESTION], "tool": [_QUESTION, _call({})]}.get(role, [])
        return render([*before, message, *([_QUESTION] if role == "system" else [])], None)

    def shows_call(arguments: Any, content: str | None) -> bool:
        text = render([_QUESTION, _call(arguments, content)], _TOOLS)
        # The second is a dict that was printed as Python, not as JSON.
        return "PROBE" in text and "{'key'" not in text

    parts = text_parts(["PROBE", "PART"])
    roles = ("system", "user", "assistant", "tool")
    with_parts = frozenset(role for role in roles if re.search(r"PROBE\s*PART", shown(role, parts)))
    forms = [(given, content) for content in ("", None) for given in ({"key": "PROBE"}, '{"key": "PROBE"}')]
    form = next((form for form in forms if shows_call(*form)), None)
    result = shown("tool", "PROBE")
    return TemplateCapabilities(
        needs_parts="user" in with_parts and "PROBE" not in shown("user", "PROBE"),
        roles_with_parts=with_parts,
        shows_calls=form is not None,
        null_beside_calls=form is not None and form[1] is None,
        string_arguments=form is not None and isinstance(form[0], str),
        drops_results=bool(result) and "PROBE" not in result and "tool" not in with_parts,
    )
