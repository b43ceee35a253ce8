"""A JSON list that is encoded while it is built.

As Python objects, a reply's logprobs take several times the memory of their JSON. Encoding them all in one
call would also hold the GIL, and so stall every other stream.
"""

from collections.abc import Iterable
from itertools import islice
from typing import Any

import orjson

_ITEMS_PER_CALL = 256


class JsonList:
    __slots__ = ("encoded",)

    def __init__(self, items: Iterable[Any] = (), after: "JsonList | None" = None) -> None:
        """The list starts with a copy of `after`, if that is given."""
        self.encoded: bytearray = bytearray(after.encoded if after else b"")  # It has no brackets.
        self.extend(items)

    def extend(self, items: Iterable[Any]) -> None:
        remaining = iter(items)
        while some := list(islice(remaining, _ITEMS_PER_CALL)):
            self.encoded += b"," if self.encoded else b""
            self.encoded += orjson.dumps(some)[1:-1]

    def append_all(self, other: "JsonList") -> None:
        self.encoded += b"," if self.encoded and other.encoded else b""
        self.encoded += other.encoded

    def fragment(self) -> orjson.Fragment:
        """Return the list as it is now, in a form that `orjson.dumps` only has to copy."""
        return orjson.Fragment(b"".join((b"[", self.encoded, b"]")))
