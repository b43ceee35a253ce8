"""The scanner that the parsers of a model's output read from, and the pieces that they find."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from atomlike.text.parameters import NestedType, ToolTypes
from atomlike.text.scanner import LOOKAHEAD, Read, Scanner, Sink
from atomlike.text.schema import Flattener


class OutputPiece(NamedTuple):
    """A fragment of parsed output.

    A "call" piece holds a function's name, and the "arguments" pieces after it hold that call's JSON.
    """

    kind: Literal["content", "reasoning", "call", "arguments"]
    text: str


class OutputScanner(Scanner):
    """A scanner over a model's output, which also collects the pieces that the parser finds in it."""

    def __init__(self, tools: Mapping[str, ToolTypes], *, one_call: bool = False) -> None:
        super().__init__()
        self.tools = tools
        self.pieces: list[OutputPiece] = []
        self.calls = 0
        self.finished = False  # whether the model ended its output itself, and no limit cut it short
        self.held: list[OutputPiece] | None = None  # If set, pieces go here, as they may yet be taken back.
        self._max_calls = 1 if one_call else float("inf")
        self._nested_types: dict[str, NestedType] = {}
        self._flattener = Flattener()

    def nested_type(self, name: str) -> NestedType:
        """The type of a tool's arguments. All the calls of an output share it, and one limit on the work."""
        if name not in self._nested_types:
            schema = {}
            with contextlib.suppress(
                KeyError, RecursionError
            ):  # The model may call a tool that is not there.
                schema = json.loads(self.tools[name].schema)
            self._nested_types[name] = NestedType([schema], schema, self._flattener)
        return self._nested_types[name]

    def is_cut_before(self, *words: str) -> Read[bool]:
        """Whether a limit has ended the text here, or in the middle of one of `words`."""
        if (yield from self.accept(*words, keep=True)):
            return False
        return not self.finished and any(word.startswith(self.text.lstrip()) for word in words)

    def skip_to(self, markers: Sequence[str], sink: Sink) -> Read[str | None]:
        """Like `up_to`, but read nothing unless a marker is near. Returns "" if a limit comes first."""
        skipped, marker = yield from self.look_for(*markers)
        if marker is None and (self.finished or len(skipped) == LOOKAHEAD):
            return None
        sink(self.take(len(skipped)))
        return marker or ""

    def _add(self, piece: OutputPiece) -> None:
        (self.pieces if self.held is None else self.held).append(piece)

    def content(self, text: str) -> None:
        if text:
            self._add(OutputPiece("content", text))

    def reasoning(self, text: str) -> None:
        if text:
            self._add(OutputPiece("reasoning", text))

    def call(self, name: str) -> None:
        if self.held is None:
            self.commit()
        self.calls += 1
        if self.calls <= self._max_calls:
            self._add(OutputPiece("call", name))

    def arguments(self, text: str) -> None:
        if text and self.calls <= self._max_calls:
            self._add(OutputPiece("arguments", text))


def drop(text: str) -> None:
    """A sink that discards its text."""
