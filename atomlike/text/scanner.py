"""Lets a parser read streamed text as though all of it had already arrived.

A parser is a generator that reads from a Scanner with `yield from`. Each read suspends it until enough text
has arrived to be sure of the answer, so its result cannot depend on how the text was split into chunks.
"""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from atomlike.text.stops import find_first, partial_match_start

T = TypeVar("T")
Read = Generator[None, None, T]
Sink = Callable[[str], None]

_IN_STRING = re.compile(r'["\\]')
_IN_CONTAINER = re.compile(r'[][{}"<]')


class Scanner:
    def __init__(self) -> None:
        self.text = ""  # the text that has arrived and has not been read yet
        self.ended = False
        self.trimmed = ""
        self._recording: list[str] | None = None

    def take(self, count: int) -> str:
        taken, self.text = self.text[:count], self.text[count:]
        if self._recording is not None:
            self._recording.append(taken)
        return taken

    def mark(self) -> None:
        """Remember this position, so that `rewind` can put back what is read from here on."""
        self._recording = []

    def commit(self) -> None:
        self._recording = None

    def rewind(self) -> None:
        self.text = "".join(self._recording or ()) + self.text
        self._recording = None

    def peek(self) -> Read[str]:
        """Return the next character without consuming it, or "" at the end of the text."""
        while not self.text and not self.ended:
            yield
        return self.text[:1]

    def skip_space(self) -> Read[str]:
        space = ""
        while (yield from self.peek()).isspace():
            space += self.take(len(self.text) - len(self.text.lstrip()))
        return space

    def accept(self, *words: str, keep: bool = False) -> Read[str | None]:
        """Consume white space and one of `words`, and return that word, or None if none of them is next.

        Nothing is consumed if none is next, or if `keep` is set.
        """
        while True:
            rest = self.text.lstrip()
            if word := next((word for word in words if rest.startswith(word)), None):
                self.take(0 if keep else len(self.text) - len(rest) + len(word))
                return word
            if self.ended or not any(word.startswith(rest) for word in words):
                return None
            yield

    def until(self, markers: Sequence[str], sink: Sink, *, trim: bool = False) -> Read[str | None]:
        """Pass the text before the next marker to `sink`, and return the marker, or None if the text ends.

        With `trim`, white space just before the marker goes to `trimmed` instead.
        """
        while True:
            at, marker = find_first(self.text, markers)
            if marker is not None:
                text = self.take(at + len(marker))[:at]
                kept = text.rstrip() if trim else text
                sink(kept)
                self.trimmed = text[len(kept) :]
                return marker
            if self.ended:
                sink(self.take(at))
                return None
            at = partial_match_start(self.text, markers)
            sink(self.take(len(self.text[:at].rstrip()) if trim else at))
            yield

    def collect(self, *markers: str) -> Read[tuple[str, str | None]]:
        """Return the text before the next marker, and the marker, which is None if the text ends first."""
        pieces: list[str] = []
        marker = yield from self.until(markers, pieces.append)
        return "".join(pieces), marker

    def json_value(self, sink: Sink) -> Read[bool]:
        """Pass a JSON string, object or array to `sink` as written. Returns whether a whole one was read."""
        yield from self.skip_space()
        if (yield from self.peek()) not in ('"', "{", "["):
            return False
        depth, in_string = 0, False
        while (yield from self.peek()):
            found = (_IN_STRING if in_string else _IN_CONTAINER).search(self.text)
            if found is None:
                sink(self.take(len(self.text)))
                continue
            # This is not JSON, so the model has closed the call with brackets still open.
            if found[0] == "<":
                sink(self.take(found.start()))
                return False
            sink(self.take(found.end()))
            if found[0] == "\\":
                yield from self.peek()
                sink(self.take(1))
            elif found[0] == '"':
                in_string = not in_string
            else:
                depth += 1 if found[0] in "{[" else -1
            if depth == 0 and not in_string:
                return True
        return False
