"""Reads a custom tool's text out of the JSON arguments that the model writes for it, while they stream."""

import contextlib
import json
import re

from atomlike.frontend.input_processor import replace_surrogates
from atomlike.server.routes.responses.tools import CUSTOM_PARAMETER

_OPENING = re.compile(rf'\s*\{{\s*"{CUSTOM_PARAMETER}"\s*:\s*"')
_MAX_OPENING = 256  # characters
# The end of a piece of text may be part of an escape, or the first half of a surrogate pair.
_UNFINISHED = re.compile(r"(?:\\u[dD][89abAB][0-9a-fA-F]{2})?(?:\\(?:u[0-9a-fA-F]{0,3})?)?")
_STRING_UNIT = re.compile(
    r'\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\["\\/bfnrt]|\\|"|[^"\\]+'
)


class CustomInputReader:
    """What it has returned depends only on the text that it has been given, and not on how that was cut."""

    def __init__(self) -> None:
        self._unread = ""
        self._has_opened = self._has_closed = False

    def push(self, arguments: str) -> str:
        """Return the part of the input that these characters complete."""
        if self._has_closed:
            return ""
        self._unread += arguments
        if not self._has_opened:
            if not (opening := _OPENING.match(self._unread, endpos=_MAX_OPENING)):
                return ""
            self._has_opened, self._unread = True, self._unread[opening.end() :]
        text, self._unread, parts = self._unread, "", []
        for unit in _STRING_UNIT.finditer(text):
            if unit[0] == '"':
                self._has_closed = True
                break
            if _UNFINISHED.fullmatch(text, unit.start()):
                self._unread = text[unit.start() :]
                break
            # A backslash that begins no escape is kept, as it is in a path or a regular expression.
            is_escape = unit[0][0] == "\\" and len(unit[0]) > 1
            parts.append(replace_surrogates(json.loads(f'"{unit[0]}"')) if is_escape else unit[0])
        return "".join(parts)

    def finish(self) -> str:
        """Return the rest, which is all of it if the model misnamed the parameter or wrote no JSON."""
        if not self._has_opened:
            with contextlib.suppress(ValueError, RecursionError, AttributeError):
                values = list(json.loads(self._unread, strict=False).values()) or [""]
                if len(values) == 1 and isinstance(values[0], str):
                    return replace_surrogates(values[0])
        return self._unread
