"""Reads and edits the top-level fields of a JSON body.

Each value stays as the bytes in which it arrived until it is asked for. A long prompt or list of token ids
is therefore never parsed, and reaches the worker unchanged. A client's body costs a few passes over its
bytes, and never a Python object for each of its items.
"""

import codecs
import contextlib
import itertools
import json
import secrets
from typing import Any, TypeVar

import msgspec
from msgspec import Raw

from atomlike.errors import RequestError
from atomlike.server.http.limits import SMALL_BODY_BYTES

T = TypeVar("T")
Fields = dict[str, Any]  # Each value is `Raw`, unless it has been set since.

MAX_FIELDS = 1024  # This bounds the fields of a request, and those of its `sampling_params`.
_FIELDS_DECODER = msgspec.json.Decoder(dict[str, Raw])
# These are what msgspec rejects and a worker accepts, each with a stand-in that msgspec accepts.
_MASKS = (
    # The escape of a surrogate, which may be half of a pair. Its stand-in has a byte that UTF-8 never uses.
    (b"\\ud", b"\\n\xfe"),
    (b"\\uD", b"\\n\xff"),
    # A random number is valid both as a value and inside a string, and no client can know it.
    *((word, b"1E%d" % secrets.randbits(40)) for word in (b"NaN", b"Infinity")),
)

encode = msgspec.json.encode


class _FieldName(str):
    """msgspec does not know this type, so it calls a hook for each name, which can count them."""


def split_fields(data: bytes | Raw) -> Fields:
    """Split a JSON object from a worker into its top-level fields."""
    try:
        return _FIELDS_DECODER.decode(data)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise _not_an_object() from None


def split_request(data: bytes | Raw) -> Fields:
    """Split a JSON object from a client. Like a worker, this accepts more than msgspec does."""
    with contextlib.suppress(msgspec.DecodeError, UnicodeError):
        return _split_within_limit(data)
    data = bytes(data).removeprefix(codecs.BOM_UTF8)
    try:
        if len(data) <= SMALL_BODY_BYTES:  # Python's parser is lenient, but builds every value.
            loose = json.loads(data)
            return {name: Raw(json.dumps(value)) for name, value in loose.items() if name.isprintable()}
        fields = _split_within_limit(mask(data))
    except RequestError:
        raise
    except json.JSONDecodeError as error:
        raise RequestError("body", f"is not valid JSON: {error}") from None
    except (msgspec.DecodeError, ValueError, AttributeError, RecursionError):
        raise _not_an_object() from None
    return {unmask(name.encode()).decode(): Raw(unmask(bytes(value))) for name, value in fields.items()}


def mask(data: bytes) -> bytes:
    """Hide what msgspec rejects in a client's JSON, so that it can be split. `unmask` restores the parts."""
    for word, stand_in in _MASKS:
        data = data.replace(word, stand_in)
    return data


def unmask(data: bytes) -> bytes:
    for word, stand_in in _MASKS:
        data = data.replace(stand_in, word)
    return data


def _split_within_limit(data: bytes | Raw) -> Fields:
    numbers = itertools.count(1)

    def count(_: type, name: str) -> _FieldName:
        if next(numbers) > MAX_FIELDS:
            raise OverflowError  # msgspec would turn a `RequestError`, like any ValueError, into its own.
        return _FieldName(name)

    try:
        fields = msgspec.json.decode(data, type=dict[_FieldName, Raw], dec_hook=count)
    except OverflowError:
        raise RequestError("body", f"has an object with more than {MAX_FIELDS} fields") from None
    except RecursionError:
        raise _not_an_object() from None
    return {str(name): value for name, value in fields.items()}


def _not_an_object() -> RequestError:
    return RequestError("body", "is not a JSON object, or is nested too deeply")


def read(fields: Fields, name: str, kind: type[T] | Any) -> T | None:
    """Parse a small field. Returns None if it is absent, or has the wrong type, which a worker reports."""
    value = fields.get(name)
    try:
        return msgspec.json.decode(value, type=kind) if isinstance(value, Raw) else value
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        return None


def nested(fields: Fields, name: str) -> Fields:
    """Split a field that holds an object. The result is empty if it holds anything else."""
    value = fields.get(name)
    return split_request(value) if isinstance(value, Raw) and memoryview(value)[:1] == b"{" else {}
