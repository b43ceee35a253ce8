"""How each family of models writes tool calls and reasoning."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from atomlike.errors import ConfigError
from atomlike.text.scanner import Read, Scanner


class OutputPiece(NamedTuple):
    """A fragment of parsed output.

    A "call" piece holds a function's name, and the "arguments" pieces after it hold that call's JSON.
    """

    kind: Literal["content", "reasoning", "call", "arguments"]
    text: str


class OutputScanner(Scanner):
    """A scanner over a model's output, which also collects the pieces that the parser finds in it."""

    def __init__(self, tools: Mapping[str, list[str]], *, one_call: bool = False) -> None:
        super().__init__()
        self.tools = tools  # for each tool, the names of its string parameters
        self.pieces: list[OutputPiece] = []
        self.calls = 0
        self._max_calls = 1 if one_call else float("inf")

    def content(self, text: str) -> None:
        if text:
            self.pieces.append(OutputPiece("content", text))

    def reasoning(self, text: str) -> None:
        if text:
            self.pieces.append(OutputPiece("reasoning", text))

    def call(self, name: str) -> None:
        self.commit()
        self.calls += 1
        if self.calls <= self._max_calls:
            self.pieces.append(OutputPiece("call", name))

    def arguments(self, text: str) -> None:
        if text and self.calls <= self._max_calls:
            self.pieces.append(OutputPiece("arguments", text))


def drop(text: str) -> None:
    """A sink that discards its text."""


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


def _json_call(out: OutputScanner, known_only: bool) -> Read[bool]:
    """Read {"name": "f", "arguments": {...}}, with keys in any order. Returns whether it was complete."""
    if not (yield from out.accept("{")):
        return False
    name, early, has_arguments = None, list[str](), False
    while True:
        key = yield from _json_string(out)
        if key is None or not (yield from out.accept(":")):
            return False
        if key == "name" and name is None:
            name = yield from _json_string(out)
            if not name or (known_only and name not in out.tools):
                return False
            out.call(name)
            out.arguments("".join(early))
        elif key in ("arguments", "parameters") and not has_arguments:
            has_arguments = True
            if not (yield from _arguments(out, out.arguments if name else early.append)):
                return False
        elif not (yield from out.json_value(drop)):
            return False
        if not (yield from out.accept(",")):
            break
    if name and not has_arguments and (out.text.strip() or not out.ended):
        out.arguments("{}")
    return bool((yield from out.accept("}")) and name)


def json_calls(out: OutputScanner, *, known_only: bool = False) -> Read[None]:
    """Read one JSON call, or several that are in a list or are separated by semicolons."""
    listed = yield from out.accept("[")
    while (yield from _json_call(out, known_only)) and (yield from out.accept(",", ";")):
        pass
    if listed:
        yield from out.accept("]")


def _hermes(out: OutputScanner) -> Read[None]:
    yield from json_calls(out)
    yield from out.accept("</tool_call>")


def _sections(begin: str, separator: str, end: str, close: str) -> Callable[[OutputScanner], Read[None]]:
    """Make a reader for DeepSeek's and Kimi's form: BEGIN name SEPARATOR {...} END per call, then CLOSE."""

    def read(out: OutputScanner) -> Read[None]:
        while (yield from out.accept(begin)):
            name, marker = yield from out.collect(separator)
            if name == "function" and not (yield from out.accept("{", keep=True)):
                name, marker = yield from out.collect("```json")  # DeepSeek-V3 and R1 put the name here.
            name = re.sub(r"^functions\.|:\d+$", "", name.strip())
            if marker is None or not name:
                return
            out.call(name)
            yield from _arguments(out, out.arguments)
            yield from out.until([end], drop)
        yield from out.accept(close)

    return read


def _tagged_arguments(
    out: OutputScanner, name: str, key_tags: tuple[str, str], value_tags: tuple[str, str]
) -> Read[None]:
    """Read arguments written as tags. Values have no quotes, so the tool's schema says which are strings."""
    out.call(name)
    delimiter = "{"
    while (yield from out.accept(key_tags[0])):
        key, _ = yield from out.collect(key_tags[1])
        if value_tags[0]:
            yield from out.accept(value_tags[0])
        value, closed = yield from out.collect(value_tags[1])
        if closed is None:
            return
        if not value_tags[0]:  # Qwen puts a value on lines of its own.
            value = value.removeprefix("\n").removesuffix("\n")
        typed = value if key.strip() in out.tools.get(name, ()) else guess_type(value)
        out.arguments(delimiter + json.dumps({key.strip(): typed}, ensure_ascii=False)[1:-1])
        delimiter = ", "
    if (yield from out.accept("</function>", "</tool_call>")):
        out.arguments("{}" if delimiter == "{" else "}")
        yield from out.accept("</tool_call>")


def guess_type(value: str) -> Any:
    """Parse an unquoted value as JSON or as a Python constant, or else keep it as a string."""
    try:
        parsed = json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
        json.dumps(parsed, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        return value
    return parsed


def _qwen_xml(out: OutputScanner) -> Read[None]:
    if (yield from out.accept("<function=")):
        name, marker = yield from out.collect(">")
        if marker and name.strip():
            yield from _tagged_arguments(out, name.strip(), ("<parameter=", ">"), ("", "</parameter>"))


def _glm(out: OutputScanner) -> Read[None]:
    name = ""
    while (yield from out.peek()) not in ("<", ""):
        name += out.take(1)
    if out.text and re.fullmatch(r"[\w.:-]+", name.strip()):
        tags = ("<arg_key>", "</arg_key>"), ("<arg_value>", "</arg_value>")
        yield from _tagged_arguments(out, name.strip(), *tags)


@dataclass(frozen=True)
class ToolFormat:
    signature: str  # A template or a vocabulary that contains this text uses the format.
    openers: tuple[str, ...]  # text that starts a run of calls; none for the formats in frames.py
    read: Callable[[OutputScanner], Read[None]] = json_calls  # parses what follows an opener
    markers: tuple[str, ...] = ()  # other markers, which the parser must see even if they are special tokens
    bare: bool = False  # whether an answer may be a JSON call with no opener


def _sectioned(opener: str, *markers: str) -> ToolFormat:
    return ToolFormat(opener, (opener,), _sections(*markers), markers)


_HARMONY = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>")
_ARG_TAGS = ("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")

# Detection tries these in order, because the later signatures also occur in the earlier formats.
TOOL_FORMATS = {
    "gpt_oss": ToolFormat("<|channel|>", (), markers=_HARMONY),
    "kimi_k3": ToolFormat("<|end_of_msg|>", (), markers=("<|open|>", "<|close|>", "<|sep|>")),
    "kimi_k2": _sectioned(
        "<|tool_calls_section_begin|>",
        "<|tool_call_begin|>",
        "<|tool_call_argument_begin|>",
        "<|tool_call_end|>",
        "<|tool_calls_section_end|>",
    ),
    "deepseek_v3": _sectioned(
        "<｜tool▁calls▁begin｜>",
        "<｜tool▁call▁begin｜>",
        "<｜tool▁sep｜>",
        "<｜tool▁call▁end｜>",
        "<｜tool▁calls▁end｜>",
    ),
    "qwen3_coder": ToolFormat("<parameter=", ("<tool_call>",), _qwen_xml, ("</tool_call>",)),
    "glm45": ToolFormat("<arg_key>", ("<tool_call>",), _glm, ("</tool_call>", *_ARG_TAGS)),
    "granite": ToolFormat("<|tool_call|>", ("<|tool_call|>", "<tool_call>"), _hermes, bare=True),
    "hermes": ToolFormat("<tool_call>", ("<tool_call>",), _hermes, ("</tool_call>",)),
    "mistral": ToolFormat("[TOOL_CALLS]", ("[TOOL_CALLS]",)),
    "llama3_json": ToolFormat("<|start_header_id|>", ("<|python_tag|>",), bare=True),
}
THINK, END_THINK = "<think>", "</think>"
REASONING_SIGNATURES = {name: TOOL_FORMATS[name].signature for name in ("gpt_oss", "kimi_k3")} | {
    "think": END_THINK
}

# These are other engines' names for the same formats, so that their command lines work here.
_TOOL_ALIASES = {
    "qwen": "hermes",
    "qwen25": "hermes",
    "qwen3_xml": "qwen3_coder",
    "llama": "llama3_json",
    "llama3": "llama3_json",
    "deepseek": "deepseek_v3",
    "deepseek_v31": "deepseek_v3",
    "deepseekv3": "deepseek_v3",
    "kimi": "kimi_k2",
    "openai": "gpt_oss",
    "harmony": "gpt_oss",
}
_REASONING_ALIASES = dict.fromkeys(("deepseek_r1", "deepseek_v3", "qwen3", "glm45", "kimi_k2"), "think")
_REASONING_ALIASES |= dict.fromkeys(("openai_gptoss", "harmony"), "gpt_oss")


def _choose(
    flag: str, given: str, signatures: Mapping[str, str], aliases: Mapping[str, str], evidence: Iterable[str]
) -> str | None:
    name = given.lower().replace("-", "_")
    name = aliases.get(name, name)
    if name == "auto":
        return next(
            (name for text in evidence for name, signature in signatures.items() if signature in text), None
        )
    if name != "none" and name not in signatures:
        raise ConfigError(f"{flag} {given!r} is not one of auto, none, {', '.join(signatures)}")
    return None if name == "none" else name


def choose_tool_format(given: str, template: str = "", added_tokens: str = "") -> str | None:
    """Resolve --tool-call-parser. "auto" tries the template, then the vocabulary, then takes Hermes."""
    signatures = {name: tool_format.signature for name, tool_format in TOOL_FORMATS.items()}
    return _choose(
        "--tool-call-parser", given, signatures, _TOOL_ALIASES, (template, added_tokens, signatures["hermes"])
    )


def choose_reasoning_format(given: str, template: str = "", added_tokens: str = "") -> str | None:
    return _choose(
        "--reasoning-parser", given, REASONING_SIGNATURES, _REASONING_ALIASES, (template, added_tokens)
    )
