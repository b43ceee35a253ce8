"""Follows the references and the unions in a JSON schema."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

_COMBINATORS = ("$ref", "allOf", "anyOf", "oneOf")
_MAX_DEPTH = 32
_MAX_STEPS = 100_000  # for all the tools of a request


def resolve(reference: Any, root: Any) -> Any:
    """Return the part of `root` that a `$ref` points to, or None."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    for step in unquote(reference).split("/")[1:]:
        if isinstance(root, Mapping):
            root = root.get(step.replace("~1", "/").replace("~0", "~"))
        elif isinstance(root, list) and step.isdecimal() and len(step) < 9 and int(step) < len(root):
            root = root[int(step)]
        else:
            return None
    return root


class Flattener:
    """Lists the alternatives of a schema, each free of `$ref`, `allOf`, `anyOf` and `oneOf` at its top level.

    References can make that list exponentially long. So the work is limited, and past the limit a schema is
    taken to allow anything.
    """

    def __init__(self) -> None:
        self._steps_left = _MAX_STEPS

    def options(self, schema: Any, root: Any, depth: int = 0) -> list[Mapping[str, Any]]:
        if not isinstance(schema, Mapping):
            return [] if schema is False else [{}]
        if schema.get("not") in ({}, True):  # This is how zod writes "undefined".
            return []
        if (depth and not self._spend(schema)) or depth > _MAX_DEPTH:
            return [{}]
        if not any(key in schema for key in _COMBINATORS):
            return [schema]
        groups = [[resolve(schema["$ref"], root)]] if "$ref" in schema else []
        groups += [[member] for member in _as_list(schema.get("allOf"))]
        groups += filter(None, (_as_list(schema.get(key)) for key in ("anyOf", "oneOf")))
        found: list[Mapping[str, Any]] = [{k: v for k, v in schema.items() if k not in _COMBINATORS}]
        for group in groups:
            others = [option for member in group for option in self.options(member, root, depth + 1)]
            if not all(self._spend(one) and self._spend(other) for one in found for other in others):
                return [{}]
            found = [merged(one, other) for one in found for other in others]
        return found

    def _spend(self, schema: Mapping[str, Any]) -> bool:
        lists = (schema.get(key) for key in ("enum", "properties", "required", "type", *_COMBINATORS))
        self._steps_left -= 1 + len(schema) + sum(len(it) for it in lists if isinstance(it, list | dict))
        return self._steps_left > 0


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def merged(one: Mapping[str, Any], other: Mapping[str, Any]) -> dict[str, Any]:
    """Join two schemas. Of a keyword that both have, only `properties` and `required` keep both values."""
    result = {**one, **other}
    if isinstance(one.get("properties"), Mapping) and isinstance(other.get("properties"), Mapping):
        first, second = one["properties"], other["properties"]
        both = {name: {"allOf": [first[name], second[name]]} for name in first if name in second}
        result["properties"] = {**first, **second, **both}
    if "required" in result:
        result["required"] = _as_list(one.get("required")) + _as_list(other.get("required"))
    return result
