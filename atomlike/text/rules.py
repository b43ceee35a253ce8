"""The parts from which grammars are built, in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping
from typing import Any

from atomlike.errors import RequestError
from atomlike.text.enforceable import enforceable
from atomlike.text.tokenizer import Tokenizer

MAX_GRAMMAR_BYTES = 256 << 10

_JSON_OPTIONS: dict[str, Any] = {
    # Without this limit, a model that is unsure pads its JSON with white space until it runs out of tokens.
    "whitespace_pattern": r"( |\n[ \t]{0,16})",
    "coerce_one_of": True,  # `oneOf` is read as `anyOf`.
    # Otherwise a model that begins to write \u00e9 would be led to a control character.
    "json_allow_general_unicode_escapes": True,
}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def marker(tokenizer: Tokenizer, text: str) -> str:
    return f"<[{tokenizer.added[text]}]>" if text in tokenizer.added else literal(text)


def marker_ids(tokenizer: Tokenizer) -> set[int]:
    """Markers such as </think> are not text to a grammar, so they appear only where it names them."""
    tags = {token for text, token in tokenizer.added.items() if text[:1] == "<" and text[-1:] == ">"}
    return tags.union(tokenizer.special_ids)


def json_rule(schema: Any, field: str, *, root: Any = None, lenient: bool = False) -> str:
    """A rule for a JSON schema, which may be a part of `root`.

    `lenient` ignores keywords that are malformed or that no grammar can enforce. Tool schemas are read so,
    because they often come from third parties.
    """
    try:
        schema = json.loads(schema) if isinstance(schema, str) else {} if schema is True else schema
        if not isinstance(schema, Mapping):
            raise ValueError("it must be a JSON object")
        rewritten = enforceable(schema, root or schema, lenient=lenient, max_bytes=MAX_GRAMMAR_BYTES)
        options = {"x-guidance": _JSON_OPTIONS | {"lenient": lenient}}
        return "%json " + json.dumps(rewritten | options, allow_nan=False, separators=(",", ":"))
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise RequestError(field, f"the schema cannot be used: {error}") from None


def arguments_rule(parameters: Mapping[str, Any]) -> str:
    """Arguments are an object, and have only the keys that the tool lists unless it says otherwise."""
    schema = {"type": "object", **(parameters or {"properties": {}})}
    closed = {"additionalProperties": False, **schema} if "properties" in schema else schema
    return json_rule(closed, "tools", lenient=True)
