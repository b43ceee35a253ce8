"""Find marker strings in text that arrives in pieces."""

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
    """Passes text on up to the first stop string, holding back only what may be the start of one."""

    __slots__ = ("_stops", "held", "matched")

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self.held = ""
        self.matched: str | None = None

    def push(self, piece: str, *, armed: bool = True) -> str:
        """Return the text that is safe to send. Unless `armed`, a complete stop string is ordinary text."""
        text = self.held + piece
        if armed:
            at, self.matched = find_first(text, self._stops)
            if self.matched is not None:
                self.held = ""
                return text[:at]
        at = partial_match_start(text, self._stops)
        self.held = text[at:]
        return text[:at]
