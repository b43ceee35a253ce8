"""The reader of calls in Python's syntax, [f(city="Brest", days=[1, 2]), g()].

The models that write them may also write JSON, depending on their prompt, so both are read.
"""

import re

from atomlike.text.arguments import ArgumentsWriter, as_json
from atomlike.text.calls import is_tool_name, json_calls
from atomlike.text.output_scanner import OutputScanner
from atomlike.text.parameters import PYTHON_CONSTANTS
from atomlike.text.scanner import LOOKAHEAD, Read, Sink

FENCES = ("```json", "```tool_code")  # Gemma may put its calls in a block of code.
_QUOTES = ('"', "'")
_OPENERS = {"[": "[", "(": "[", "{": "{"}  # Each bracket maps to JSON's.
_CLOSERS = {"]": "]", ")": "]", "}": "}"}
_PUNCTUATION = (*_QUOTES, *_OPENERS, *_CLOSERS, ",", ":")
_ESCAPES = dict(zip("abfnrtv\\'\"", "\a\b\f\n\r\t\v\\'\"", strict=True)) | {"\n": ""}
_CODE_POINT = re.compile(
    r"(?i:u(d[89ab][0-9a-f]{2})\\u(d[c-f][0-9a-f]{2}))|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5}"
)
_LONGEST_ESCAPE = len(r"ud83d\ude42")


def bare_calls(out: OutputScanner) -> Read[None]:
    """With no opener, only the name of a tool tells a call from an answer that looks like one."""
    fenced = yield from out.accept(*FENCES)
    yield from _calls(out, known_only=True)
    if fenced:
        yield from out.accept("```")


def opened_calls(out: OutputScanner, opener: str) -> Read[None]:
    yield from _calls(out, known_only=False)


def _calls(out: OutputScanner, *, known_only: bool) -> Read[None]:
    yield from out.skip_space()
    if (yield from out.peek()) != "[" or (yield from out.is_followed_by("[", ["{"])):
        yield from json_calls(out, known_only=known_only)
        return
    out.take(1)
    while (yield from _call(out, known_only)) and (yield from out.accept(",")):
        known_only = False
    yield from out.accept("]")


def _call(out: OutputScanner, known_only: bool) -> Read[bool]:
    """Returns whether a whole call was read."""
    yield from out.skip_space()
    name, marker = yield from out.look_for("(", "]", " ", "\n")
    if marker != "(" or not is_tool_name(out, name, known_only):
        return False
    out.take(len(name) + 1)
    call = ArgumentsWriter(out, name)
    positions = iter(call.tool.parameters)
    while not (yield from out.accept(")")):
        yield from out.skip_space()
        head, marker = yield from out.look_for("=", *_QUOTES, *_OPENERS, *_CLOSERS, ",")
        if marker is None and not out.finished and len(head) < LOOKAHEAD:
            out.take(len(head))
            return False
        if marker == "=":
            key = out.take(len(head) + 1)[:-1].strip()
        elif not (head or marker in (*_QUOTES, *_OPENERS)) or not (key := next(positions, "")):
            call.close()
            return False
        if not (yield from _argument(out, call, key)):
            return False
        yield from out.accept(",")
    call.close()
    return True


def _argument(out: OutputScanner, call: ArgumentsWriter, key: str) -> Read[bool]:
    """Returns False if a limit cuts the value short."""
    yield from out.skip_space()
    is_string = (yield from out.peek()) in _QUOTES and not call.tool.strict
    value = yield from call.begin_value(key, is_string, is_json=call.tool.strict)
    if not (yield from (_string if is_string else _literal)(out, value.write)):
        return value.end_with_output()
    value.end()
    return True


def _literal(out: OutputScanner, sink: Sink) -> Read[bool]:
    """Pass a value to `sink` in JSON's spelling. Returns whether the text goes on after it."""
    depth, comma = 0, ""  # A comma is held back, since JSON allows none before a closing bracket.
    while True:
        pieces: list[str] = []
        marker = yield from out.up_to(_PUNCTUATION, pieces.append)
        if word := "".join(pieces).strip():
            sink(comma + PYTHON_CONSTANTS.get(word, word))
            comma = ""
        if marker is None or (depth == 0 and marker in (",", *_CLOSERS)):
            return marker is not None
        if marker in _QUOTES:
            sink(comma + '"')
            if not (yield from _string(out, lambda text: sink(as_json(text)[1:-1]))):
                return False
            sink('"')
        elif out.take(1) in _OPENERS:
            depth += 1
            sink(comma + _OPENERS[marker])
        elif marker in _CLOSERS:
            depth -= 1
            sink(_CLOSERS[marker])
        elif marker == ":":
            sink(": ")
        comma = ", " if marker == "," else ""


def _string(out: OutputScanner, sink: Sink) -> Read[bool]:
    """Pass the text of the string that is next to `sink`. Returns whether it was closed."""
    start = yield from out.peek(3)
    quote = out.take(3 if start == start[0] * 3 else 1)
    while marker := (yield from out.up_to([quote, "\\"], sink)):
        out.take(len(marker))
        if marker == quote:
            return True
        letter = yield from out.peek()
        if letter in _ESCAPES:
            sink(_ESCAPES[out.take(1)])
        elif letter in ("x", "u", "U") and (
            code := _CODE_POINT.match((yield from out.peek(_LONGEST_ESCAPE)))
        ):
            out.take(code.end())
            sink(_character(code))
        elif letter:
            sink("\\")  # Python keeps the backslash of an escape that it does not know.
    return False


def _character(code: re.Match[str]) -> str:
    if code[1]:  # A model may write a pair of surrogates, as JSON does.
        return bytes.fromhex(code[1] + code[2]).decode("utf-16-be")
    return chr(int(code[0][1:], 16)).encode(errors="replace").decode()
