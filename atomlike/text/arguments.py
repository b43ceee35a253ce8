"""Writes a call's arguments as JSON, for the formats in which a model writes them in some other way."""

import json

from atomlike.text.output_scanner import OutputScanner
from atomlike.text.parameters import ParameterType, ToolTypes
from atomlike.text.scanner import LOOKAHEAD, Read


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


class ValueWriter:
    """Writes `head` and one value. A string goes out as it arrives, and any other value whole."""

    def __init__(self, out: OutputScanner, head: str, kind: ParameterType, *, python: bool = False) -> None:
        self._out, self._head, self._type, self._python = out, head, kind, python
        self._held: list[str] | None = []  # the text so far, until it is known to be a string
        self._start = ""

    def write(self, text: str) -> None:
        if self._held is None:
            self._out.arguments(as_json(text)[1:-1])
        elif text:
            self._held.append(text)
            self._start += text[: LOOKAHEAD - len(self._start)]
            if self._type.is_surely_string(self._start):
                self._out.arguments(self._head + as_json("".join(self._held))[:-1])
                self._held = None

    def end(self) -> None:
        if self._held is None:
            self._out.arguments('"')
        else:
            value = self._type.value_of("".join(self._held), python=self._python)
            self._out.arguments(self._head + as_json(value))

    def cut(self) -> None:
        """Write as much of the value as there was before a limit ended the text, and leave it open."""
        if text := "".join(self._held or ()):
            is_string = self._type.is_likely_string(text) and self._type.value_of(text, python=False) == text
            self._out.arguments(self._head + (as_json(text)[:-1] if is_string else text))

    def end_with_output(self) -> bool:
        """The output has ended inside the value. Returns whether the model ended it, and not a limit."""
        rest = self._out.take(len(self._out.text))
        if not self._out.finished:
            self.cut()
            return False
        self.write(rest.removeprefix("\n"))
        self.end()
        return True


class ArgumentsWriter:
    """Begins a call, and writes the object that holds its arguments."""

    def __init__(self, out: OutputScanner, name: str, *, python: bool = False) -> None:
        out.call(name)
        self._out, self._python = out, python
        self.tool = out.tools.get(name) or ToolTypes()
        self.keys: set[str] = set()

    def begin_value(self, key: str, is_string: bool | None, *, is_json: bool = False) -> Read[ValueWriter]:
        """`is_json` says that the value is JSON, whatever its type."""
        head = f"{', ' if self.keys else '{'}{as_json(key)}: "
        self.keys.add(key)
        known = self.tool.parameters.get(key, ParameterType())
        kind = known if self.tool.strict else known.declared(is_string)
        kind = ParameterType(kind.kinds, is_json=True) if is_json else kind
        value = ValueWriter(self._out, head, kind, python=self._python)
        if kind.is_json:  # Any tag inside its strings is text.
            yield from self._out.json_value(value.write)
        return value

    def close(self) -> None:
        self._out.arguments("}" if self.keys else "{}")
