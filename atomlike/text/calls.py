"""Readers of tool calls whose arguments are JSON, and of the sections in which several formats put calls."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

from atomlike.text.output_scanner import OutputScanner, drop
from atomlike.text.scanner import Read

_NAME = re.compile(r"\w[\w.:/-]*")
_ARGUMENTS_KEYS = ("arguments", "parameters", "args", "input")


def is_tool_name(out: OutputScanner, name: str, known_only: bool = False) -> bool:
    """A model may call a tool that it was not given, but a sentence is not a name."""
    return name in out.tools or (not known_only and bool(_NAME.fullmatch(name)))


def _json_string(out: OutputScanner) -> Read[str | None]:
    pieces: list[str] = []
    yield from out.json_value(pieces.append)
    try:
        value = json.loads("".join(pieces))
    except (ValueError, RecursionError):
        return None
    return value.encode(errors="replace").decode() if isinstance(value, str) else None


def _arguments(out: OutputScanner, sink: Callable[[str], None]) -> Read[bool]:
    yield from out.skip_space()
    if (yield from out.peek()) == '"':  # Some models quote the whole object.
        text = yield from _json_string(out)
        sink(text or "")
        return text is not None
    if (yield from out.accept("null")):
        sink("{}")
        return True
    return (yield from out.json_value(sink))


def _other_value(out: OutputScanner, may_be_scalar: bool) -> Read[str | None]:
    """Read the value of a key that is no part of a call's format. A scalar is a number, a boolean or null."""
    pieces: list[str] = []
    if (yield from out.json_value(pieces.append)):
        return "".join(pieces)
    if not may_be_scalar:
        return None
    text, marker = yield from out.look_for(",", "}")
    return out.take(len(text)) if marker and re.fullmatch(r"[\w.+-]+\s*", text) else None


def _json_call(out: OutputScanner, known_only: bool) -> Read[bool]:
    """Read {"name": "f", "arguments": {...}}, with keys in any order. Returns whether it was complete.

    `known_only` is for JSON that no opener marks as a call. A grammar knows that for a call only if it begins
    with the name, so in any other order it cannot be a call of a strict tool.
    """
    if not (yield from out.accept("{")):
        return False
    name, early, has_arguments, is_enforced = None, list[str](), False, True
    others: dict[str, str] = {}
    while True:
        key = yield from _json_string(out)
        if key is None or not (yield from out.accept(":")):
            return False
        if key == "name" and name is None:
            name = yield from _json_string(out)
            if not name or (known_only and name not in out.tools):
                return False
            if known_only and out.tools[name].strict and not (is_enforced or out.calls):
                return False
            out.call(name)
            out.arguments("".join(early))
        elif key == "function" and not (known_only or name) and (yield from out.accept("{")):
            continue  # The call is wrapped as a tool's definition is.
        elif key in _ARGUMENTS_KEYS and not has_arguments:
            has_arguments, is_enforced = True, False
            if not (yield from _arguments(out, out.arguments if name else early.append)):
                return False
        elif key == "type":
            is_enforced &= (yield from _json_string(out)) == "function"
        elif value := (yield from _other_value(out, bool(name) or not known_only)):
            is_enforced, others[key] = False, value
        else:
            return False
        if not (yield from out.accept(",")):
            break
    if name and not has_arguments and (out.text.strip() or not out.ended or out.finished):
        # A model may put the arguments beside the name.
        known = out.tools[name].parameters if name in out.tools else ()
        pairs = (f"{json.dumps(key)}: {value}" for key, value in others.items() if key in known)
        out.arguments("{" + ", ".join(pairs) + "}")
    if not ((yield from out.accept("}")) and name):
        return False
    yield from out.accept("}")  # This is a wrapper's, or one too many.
    return True


def json_calls(out: OutputScanner, *, known_only: bool = False) -> Read[None]:
    """Read one JSON call, or several that are in a list, between semicolons or on lines of their own."""
    listed = yield from out.accept("[")
    while (yield from _json_call(out, known_only)):
        if not ((yield from out.accept(",", ";")) or (yield from out.accept('{"name"', keep=True))):
            break
    if listed:
        yield from out.accept("]")


def hermes_calls(out: OutputScanner, opener: str) -> Read[None]:
    fenced = yield from out.accept("```json")
    yield from json_calls(out)
    if fenced:
        yield from out.accept("```")
    yield from out.accept("</tool_call>")


def listed_calls(out: OutputScanner, opener: str) -> Read[None]:
    yield from json_calls(out)


def bare_json_calls(out: OutputScanner) -> Read[None]:
    yield from json_calls(out, known_only=True)


def phi_calls(out: OutputScanner, opener: str) -> Read[None]:
    """The opener is the model's own token, or else `functools[`, for which vLLM's template asks."""
    yield from json_calls(out)
    yield from out.accept("]" if opener.endswith("[") else "<|/tool_call|>")


def mistral_calls(out: OutputScanner, opener: str) -> Read[None]:
    """Older models write a JSON list. Newer ones write name [ARGS] {...}, perhaps with [CALL_ID] id."""
    head, marker = yield from out.look_for("[ARGS]", "{")
    name = head.partition("[CALL_ID]")[0].strip()
    if marker is None or not is_tool_name(out, name):
        yield from json_calls(out)
        return
    out.take(len(head))
    out.call(name)
    yield from out.accept("[ARGS]")
    yield from _arguments_or_none(out)


def _arguments_or_none(out: OutputScanner) -> Read[None]:
    starts = ("{", "[", '"', "null")
    if (yield from out.accept(*starts, keep=True)):
        yield from _arguments(out, out.arguments)
    elif not (yield from out.is_cut_before(*starts, "```json")):
        out.arguments("{}")


@dataclass(frozen=True)
class SeparatedCall:
    """DeepSeek's and Kimi's form of a call: BEGIN name SEPARATOR {...} END."""

    begin: str
    separator: str
    end: str

    def read(self, out: OutputScanner, known_only: bool) -> Read[bool]:
        head, marker = yield from out.look_for(self.separator)
        name, length = head.strip(), len(head) + len(self.separator)
        if marker and name == "function":  # DeepSeek-V3 and R1 put the name after the separator.
            head, marker = yield from out.look_for("```json", "{", start=length)
            name, length = head.strip() or name, length + len(head)
        if name not in out.tools:
            name = re.sub(r"^functions\.|:\d+$", "", name)
        if marker is None or not is_tool_name(out, name, known_only):
            return False
        out.take(length)
        out.call(name)
        yield from out.accept("```json")
        yield from _arguments_or_none(out)
        yield from out.skip_to([self.end, self.begin], drop)
        yield from out.accept(self.end)
        return True


class CallForm(Protocol):
    @property
    def begin(self) -> str: ...

    def read(self, out: OutputScanner, known_only: bool) -> Read[bool]:
        """Read what follows `begin`. If that is no call, consume nothing and return False."""


@dataclass(frozen=True)
class Section:
    """Calls between an opener and a closer. A model may leave either out, or add text among the calls."""

    closers: Mapping[str, str]  # by their openers
    call: CallForm

    def __call__(self, out: OutputScanner, opener: str) -> Read[None]:
        begin, closers, stray = self.call.begin, self.closers.values(), ""
        if opener != begin:
            if (yield from out.accept("{", keep=True)):  # A model may fall back on the commonest format.
                yield from json_calls(out)
                yield from out.accept(*closers)
                return
            stray, marker = yield from out.look_for(begin, *closers, *self.closers)
            if marker != begin:
                return
            out.take(len(stray) + len(begin))
        # With no opener, only the name of a tool tells a call from text that looks like one.
        if not (yield from self.call.read(out, opener == begin)):
            return
        out.content(stray.strip())
        while not (yield from out.is_cut_before(begin, *closers)):
            stray, marker = yield from out.look_for(begin, *closers, *self.closers)
            if marker is None or marker in self.closers:
                return
            out.content(out.take(len(stray) + len(marker))[: len(stray)].strip())
            if marker != begin:
                return
            if not (yield from self.call.read(out, False)):
                out.content(begin)
                return
        out.take(len(out.text))
