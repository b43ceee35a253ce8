"""Reads and checks a conversation in OpenAI's format, in all the spellings that clients use."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from atomlike.errors import RequestError

# Claude Code starts its system prompt with such a line, and changes it with every request. It is meant for
# Anthropic's servers, and in a prompt it would keep each turn from sharing the prefix of the one before.
BILLING_HEADER = "x-anthropic-billing-header"

SYSTEM_ROLES = ("system", "developer")
RESULT_ROLES = ("tool", "function", "ipython")
_ROLES = (*SYSTEM_ROLES, "assistant", "user", *RESULT_ROLES)
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# For each type of content part that holds text, this is the key of the text.
_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}

Call = dict[str, Any]


@dataclass(slots=True)
class Turn:
    """One message. Its calls are copies, which may be changed."""

    role: str
    texts: list[str] = field(default_factory=list)
    as_parts: bool = False  # Whether the texts came as a list of parts.
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    fields: dict[str, Any] = field(default_factory=dict)  # The message's other keys, for the template.
    # This text goes into the rendered prompt just before the calls, where the template would not show it.
    text_before_calls: str = ""

    @property
    def text(self) -> str:
        return "\n".join(self.texts)

    def add_paragraph(self, texts: list[str]) -> None:
        """Add text after an empty line."""
        if not any(self.texts):
            self.texts = list(texts)
        elif any(texts):
            self.texts += ["", *texts]
        self.as_parts = False


def read_turns(messages: Any) -> list[Turn]:
    if isinstance(messages, str | Mapping) or not messages:
        raise RequestError("messages", "must be a list with at least one message")
    turns = (_read_turn(message, f"messages[{i}]") for i, message in enumerate(messages))
    return [turn for turn in turns if turn is not None] or [Turn("user")]


def _read_turn(given: Any, where: str) -> Turn | None:
    """Returns None for a system message that holds only the billing header."""
    if not isinstance(given, Mapping) or given.get("role") not in _ROLES:
        raise RequestError(f"{where}.role", f"must be one of {', '.join(_ROLES)}")
    fields = {key: value for key, value in given.items() if value is not None}
    turn, content = Turn(fields["role"], fields=fields), fields.get("content")
    if turn.role == "assistant":
        content = content or fields.get("refusal", content)
    elif turn.role in RESULT_ROLES:
        if isinstance(content, Mapping | int | float):
            content = json.dumps(content, ensure_ascii=False, default=str)
    elif content is None:
        raise RequestError(f"{where}.content", "is missing")
    _read_content(turn, content, f"{where}.content")
    thoughts = [fields.pop(key) for key in _REASONING_KEYS if fields.get(key)]
    turn.reasoning = next((text for text in thoughts if isinstance(text, str)), turn.reasoning)
    calls = fields.pop("tool_calls", None)
    if not calls and "function_call" in fields:  # This is the form from before OpenAI had parallel calls.
        calls = [{"type": "function", "function": fields.pop("function_call")}]
    if calls:
        listed = calls if isinstance(calls, list | tuple) else [None]
        turn.calls = [_read_call(call, f"{where}.tool_calls") for call in listed]
    if turn.role in SYSTEM_ROLES and any(text.startswith(BILLING_HEADER) for text in turn.texts):
        kept = (text.partition("\n")[2] if text.startswith(BILLING_HEADER) else text for text in turn.texts)
        turn.texts = [text for text in kept if text]
        return turn if turn.texts else None
    return turn


def _read_content(turn: Turn, content: Any, where: str) -> None:
    if content is None or isinstance(content, str):
        turn.texts = [content or ""]
        return
    if not isinstance(content, list):
        raise RequestError(where, "must be a string or a list of text parts")
    thoughts = []
    for part in content:
        kind = part.get("type", "text") if isinstance(part, Mapping) else None
        if isinstance(part, str):
            turn.texts.append(part)
        elif kind == "thinking" and turn.role == "assistant":  # Mistral's clients send reasoning in this way.
            thought = Turn("user")
            _read_content(thought, part.get("thinking"), where)
            thoughts += thought.texts
        elif not isinstance(kind, str) or kind not in _TEXT_KEYS:
            raise RequestError(
                where, f"a part of type {kind!r} is not supported: this server reads text only"
            )
        elif isinstance(text := part.get(_TEXT_KEYS[kind]), str):
            turn.texts.append(text)
        else:
            raise RequestError(where, f"a {kind} part needs a string under {_TEXT_KEYS[kind]!r}")
    turn.as_parts, turn.reasoning = bool(turn.texts), "".join(thoughts)


def _read_call(call: Any, where: str) -> Call:
    if isinstance(call, Mapping) and isinstance(custom := call.get("custom"), Mapping):
        # A custom tool takes one text, where a function takes an object.
        function = {"name": custom.get("name"), "arguments": {"input": custom.get("input", "")}}
        call = {"id": call.get("id"), "type": "function", "function": function}
    given = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(given, Mapping) or not isinstance(given.get("name"), str):
        raise RequestError(where, "must be a list of calls, each with a function that has a name")
    return {**call, "function": {**given, "arguments": given.get("arguments") or {}}}
