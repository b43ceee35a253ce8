"""Parses a JSON request body into a typed request, with errors that name the field at fault."""

import json
import re
from collections.abc import Container
from typing import Any, TypeVar

import msgspec

from atomlike.errors import RequestError
from atomlike.frontend.input_processor import replace_surrogates
from atomlike.server.http.limits import MAX_NESTING
from atomlike.server.unsupported_fields import UNSUPPORTED

T = TypeVar("T")

# The keys of these objects are fields too, so the same rules apply inside them.
_NESTED_FIELDS = ("sampling_params", "structured_outputs", "stream_options", "tool_choice")
# These hold schemas and the arguments of calls. They only become text, so their numbers may be of any size.
_ANY_NUMBER_FIELDS = (
    *("messages", "tools", "response_format", "text", "output_config", "output_format"),
    *("json_schema", "guided_json", "structured_outputs"),
)


def parse(body: bytes | bytearray, kind: type[T]) -> T:
    """Unknown fields are ignored, and a field that is null takes its default.

    If `kind` has a static method `normalize`, that may first edit the decoded JSON in place.
    """
    try:
        fields = _decode(body)
    except RecursionError:
        raise RequestError("body", f"is nested more than {MAX_NESTING} deep") from None
    if not isinstance(fields, dict):
        raise RequestError("body", "must be a JSON object")
    for name, value in fields.items():
        _check_shape(name, [value], 1)
    if callable(normalize := getattr(kind, "normalize", None)):  # A field may have that name too.
        normalize(fields)
    try:
        return msgspec.convert(_supported(fields, "", getattr(kind, "__struct_fields__", ())), kind)
    except msgspec.ValidationError as error:
        # msgspec gives the field's path only in the message, as in "Expected `int` - at `$.n`".
        reason, _, path = str(error).partition(" - at `$")
        path = path.rstrip("`").lstrip(".").removesuffix("[...]")
        if missing := re.fullmatch(r"Object missing required field `(.*)`", reason):
            raise RequestError(f"{path}.{missing[1]}".lstrip("."), "is required") from None
        raise RequestError(path or "body", reason[:200]) from None


def _decode(body: bytes | bytearray) -> Any:
    try:
        return msgspec.json.decode(body)
    except (msgspec.MsgspecError, UnicodeDecodeError):
        pass
    # Python's parser is slower but more lenient. It accepts unpaired surrogates, which are replaced here, and
    # NaN, which a later check refuses with the name of its field.
    try:
        return json.loads(
            replace_surrogates(
                json.dumps(json.loads(body.decode("utf-8-sig", "replace")), ensure_ascii=False)
            )
        )
    except ValueError as error:
        raise RequestError("body", f"is not valid JSON: {error}") from None


def _check_shape(field: str, items: Any, depth: int) -> None:
    if depth > MAX_NESTING:
        raise RequestError(field, f"is nested more than {MAX_NESTING} deep")
    for item in items:
        if type(item) is int:
            if not -(2**63) <= item < 2**64 and field not in _ANY_NUMBER_FIELDS:
                raise RequestError(field, "has a whole number that does not fit in 64 bits")
        elif type(item) is list:
            _check_shape(field, item, depth + 1)
        elif type(item) is dict:
            _check_shape(field, item.values(), depth + 1)


def _supported(fields: dict[str, Any], prefix: str, declared: Container[str] = ()) -> dict[str, Any]:
    kept = {}
    for name, value in fields.items():
        if value is None:
            continue
        if name in UNSUPPORTED and name not in declared and value not in UNSUPPORTED[name]:
            raise RequestError(prefix + name, "is not supported by this server")
        kept[name] = (
            _supported(value, f"{name}.") if name in _NESTED_FIELDS and isinstance(value, dict) else value
        )
    return kept
