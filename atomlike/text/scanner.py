"""Lets a parser read streamed text as though all of it had already arrived.

A parser is a generator that reads from a Scanner with `yield from`. Each read suspends it until enough text
has arrived to be sure of the answer, so its result cannot depend on how the text was split into chunks.

A client can make a model write any text, so the work must stay linear in its length. Reads therefore see
only a short window of it, and none leaves text in that window that it would have to search again.
"""

import json
import re
from collections import deque
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from atomlike.text.stops import find_first, partial_match_start

T = TypeVar("T")
Read = Generator[None, None, T]
Sink = Callable[[str], None]

_IN_STRING = re.compile(r'["\\]')
_IN_CONTAINER = re.compile(r'[][{}"<]')
_CLOSING_BRACKETS = {"{": "}", "[": "]"}
_CONTROL_ESCAPES = {code: json.dumps(chr(code))[1:-1] for code in range(32)}
_WINDOW = 256  # characters
LOOKAHEAD = 256  # the most characters that a read may look at without consuming them
_MAX_REREADS = 8  # Each character may be put back about this many times, on average.


def _windows(text: str) -> list[str]:
    return [text[start : start + _WINDOW] for start in range(0, len(text), _WINDOW)]


class Scanner:
    def __init__(self) -> None:
        self.text = ""  # the start of the text that has arrived and has not been read yet
        self.ended = False  # whether no text follows `text`
        self.trimmed = ""
        self._backlog: deque[str] = deque()  # the rest of the unread text, in windows
        self._recording: list[str] | None = None
        self._position = self._num_put_back = 0

    def feed(self, text: str, reading: Read[None], *, last: bool) -> None:
        """Add text, and resume `reading` until it has seen all of it."""
        backlog = self._backlog
        backlog += [text] if len(text) <= _WINDOW else _windows(text)
        while backlog:
            self.text += backlog.popleft()
            self.ended = last and not backlog
            next(reading, None)

    def take(self, count: int) -> str:
        taken, self.text = self.text[:count], self.text[count:]
        self._position += len(taken)
        if self._recording is not None:
            self._recording.append(taken)
        return taken

    def mark(self) -> None:
        """Remember this position, so that `rewind` can put back what is read from here on."""
        self._recording = []

    def recorded(self) -> str:
        return "".join(self._recording or ())

    def commit(self) -> None:
        self._recording = None

    def rewind(self) -> str:
        """Put back what has been read since `mark`. If too much has been read again already, return it."""
        read, self._recording = self.recorded(), None
        if self._num_put_back + len(read) > _MAX_REREADS * max(self._position, _WINDOW):
            return read
        self._num_put_back += len(read)
        self._position -= len(read)
        if read:
            self._backlog.extendleft(reversed(_windows(read + self.text)))
            self.text, self.ended = "", False
        return ""

    def peek(self, count: int = 1) -> Read[str]:
        """Return the next `count` characters without consuming them, or fewer at the end of the text."""
        while len(self.text) < count and not self.ended:
            yield
        return self.text[:count]

    def skip_space(self) -> Read[str]:
        space = ""
        while (yield from self.peek()).isspace():
            space += self.take(len(self.text) - len(self.text.lstrip()))
        return space

    def accept(self, *words: str, keep: bool = False) -> Read[str | None]:
        """Consume white space and one of `words`, and return that word, or None if none of them is next.

        Nothing is consumed if none is next, or if `keep` is set.
        """
        spaces = []
        while True:
            rest = self.text.lstrip()
            word = next((word for word in words if rest.startswith(word)), None)
            if word or self.ended or not any(word.startswith(rest) for word in words):
                break
            spaces.append(self.text[: len(self.text) - len(rest)])
            self.text = rest
            yield
        self.text = "".join(spaces) + self.text
        if word and not keep:
            self.take(len(self.text) - len(rest) + len(word))
        return word

    def look_for(self, *markers: str, start: int = 0) -> Read[tuple[str, str | None]]:
        """Like `collect`, but consume nothing, and look only at `LOOKAHEAD` characters from `start` on."""
        while True:
            near = self.text[start : start + LOOKAHEAD]
            at, marker = find_first(near, markers)
            if marker or self.ended or len(near) == LOOKAHEAD:
                return near[:at], marker
            yield

    def is_followed_by(self, marker: str, words: Sequence[str]) -> Read[bool]:
        """Whether, after the `marker` that is next and any white space, one of `words` or the end follows."""
        while True:
            rest = self.text[len(marker) : LOOKAHEAD].lstrip()
            if rest.startswith(tuple(words)):
                return True
            if len(self.text) >= LOOKAHEAD or not any(word.startswith(rest) for word in words):
                return False
            if self.ended:
                return True
            yield

    def up_to(self, markers: Sequence[str], sink: Sink) -> Read[str | None]:
        """Like `until`, but leave the marker unread, and also the part of one with which the text ends."""
        while True:
            at, marker = find_first(self.text, markers)
            sink(self.take(at if marker else partial_match_start(self.text, markers)))
            if marker or self.ended:
                return marker
            yield

    def until(self, markers: Sequence[str], sink: Sink, *, trim: bool = False) -> Read[str | None]:
        """Pass the text before the next marker to `sink`, and return the marker, or None if the text ends.

        With `trim`, white space just before the marker goes to `trimmed` instead.
        """
        spaces: list[str] = []  # This white space is held back, in case the marker comes next.
        while True:
            at, marker = find_first(self.text, markers)
            at_end = marker is None and self.ended
            text = self.take(at if marker or at_end else partial_match_start(self.text, markers))
            kept = text.rstrip() if trim and not at_end else text
            if kept or at_end:
                sink("".join(spaces) + kept)
                spaces.clear()
            spaces.append(text[len(kept) :])
            if marker is not None:
                self.take(len(marker))
                self.trimmed = "".join(spaces)
            if marker or at_end:
                return marker
            yield

    def collect(self, *markers: str) -> Read[tuple[str, str | None]]:
        """Return the text before the next marker, and the marker, which is None if the text ends first."""
        pieces: list[str] = []
        marker = yield from self.until(markers, pieces.append)
        return "".join(pieces), marker

    def json_value(self, sink: Sink) -> Read[bool]:
        """Pass a JSON string, object or array to `sink`. Returns whether a whole one was read.

        It is passed as written, but for two slips that would make it invalid: a control character in a string
        is escaped, and brackets that are still open at a tag are closed.
        """
        yield from self.skip_space()
        if (yield from self.peek()) not in ('"', "{", "["):
            return False
        closers, in_string = list[str](), False
        while (yield from self.peek()):
            found = (_IN_STRING if in_string else _IN_CONTAINER).search(self.text)
            before = self.take(found.start() if found else len(self.text))
            sink(before.translate(_CONTROL_ESCAPES) if in_string else before)
            if found is None:
                continue
            if found[0] == "<":
                sink("".join(reversed(closers)))
                return False
            sink(self.take(1))
            if found[0] == "\\":
                yield from self.peek()
                sink(self.take(1))
            elif found[0] == '"':
                in_string = not in_string
            elif found[0] in _CLOSING_BRACKETS:
                closers.append(_CLOSING_BRACKETS[found[0]])
            else:
                closers.pop()
            if not closers and not in_string:
                return True
        return False
