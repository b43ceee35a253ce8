"""Find marker strings in text that arrives in pieces."""

from bisect import bisect_right
from collections.abc import Sequence


def find_first(text: str, markers: Sequence[str]) -> tuple[int, str | None]:
    """Return the start of the marker that ends first, and the marker, or (len(text), None).

    Choosing by the end makes the result independent of how the text was split into chunks.
    """
    found = [(at + len(marker), at, marker) for marker in markers if (at := text.find(marker)) >= 0]
    return min(found)[1:] if found else (len(text), None)


def partial_match_start(text: str, markers: Sequence[str]) -> int:
    """Return where the longest suffix of `text` starts that is the beginning of a marker."""
    start = len(text)
    for marker in markers:
        at = text.find(marker[0], max(0, len(text) - len(marker) + 1), start)
        while at >= 0 and not marker.startswith(text[at:]):
            at = text.find(marker[0], at + 1, start)
        if at >= 0:
            start = at
    return start


class StopStrings:
    """Passes text on up to the first stop string, holding back only what may be the start of one.

    A client chooses the stop strings, so they may be many, long, and always nearly matched. The work stays
    linear in the text, as each position is tried once as the end of a stop and ruled out once as a start.
    """

    __slots__ = ("_first_characters", "_keep_stop", "_num_searched", "_stops", "held", "matched")

    def __init__(self, stops: Sequence[str], *, keep_stop: bool = False) -> None:
        """With `keep_stop`, the text ends after the stop string, and not before it."""
        self._keep_stop = keep_stop
        self._stops = tuple(sorted(stops))
        self._first_characters = frozenset(stop[0] for stop in stops)
        self._num_searched = 0  # No stop ends within this many characters of `held`.
        self.held = ""
        self.matched: str | None = None

    def push(self, piece: str, *, armed: bool = True) -> str:
        """Return the text that is safe to send. Unless `armed`, a complete stop string is ordinary text."""
        if not self.held and self._first_characters.isdisjoint(piece):
            return piece
        text, stops = self.held + piece, self._stops
        for end in range(self._num_searched + 1, len(text) + 1) if armed else ():
            if text.endswith(stops, 0, end):
                self.matched = max((stop for stop in stops if text.endswith(stop, 0, end)), key=len)
                self.held, self._num_searched = "", 0
                return text[: end if self._keep_stop else end - len(self.matched)]
        at = 0
        while at < len(text) and not self._begins_a_stop(text[at:]):
            at += 1
        self.held = text[at:]
        self._num_searched = len(self.held) if armed else 0
        return text[:at]

    def _begins_a_stop(self, text: str) -> bool:
        # In sorted order, the strings that extend `text` come straight after it.
        after = bisect_right(self._stops, text)
        return after < len(self._stops) and self._stops[after].startswith(text)
