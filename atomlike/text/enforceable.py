"""Rewrites a JSON schema into the part of JSON Schema that llguidance compiles.

Whatever pydantic or zod emits is accepted. Annotations are dropped, some keywords are said in other words,
and a few that those libraries emit and no grammar can enforce, such as `uniqueItems`, are let go.
docs/tool-calls.md lists those.
"""

import functools
import json
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from atomlike.text.parameters import listed_values
from atomlike.text.patterns import translate_pattern
from atomlike.text.schema import Flattener, merged, resolve

_NUMBER = (int, float)
_COUNTS = ("minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties")
_BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
# The keywords that llguidance knows, with the types of their values. First are those that hold schemas.
_SUBSCHEMAS: dict[str, Any] = (
    dict.fromkeys(("allOf", "anyOf", "oneOf", "prefixItems"), list)
    | dict.fromkeys(("additionalItems", "additionalProperties"), (Mapping, bool))
    | {"items": (Mapping, bool, list), "properties": Mapping, "patternProperties": Mapping}
)
_KEYWORDS: dict[str, Any] = (
    _SUBSCHEMAS
    | dict.fromkeys((*_COUNTS, *_BOUNDS, "multipleOf"), _NUMBER)
    | dict.fromkeys(("$ref", "pattern", "format"), str)
    | {"const": object, "enum": list, "required": list, "type": (str, list)}
)
# These constrain a value in ways that no grammar can enforce, unless they have one of the listed values.
_UNENFORCEABLE: dict[str, tuple[Any, ...]] = {
    "not": (False,),
    **dict.fromkeys(("then", "else", "unevaluatedItems", "unevaluatedProperties"), ({}, True)),
    **dict.fromkeys(("dependencies", "dependentRequired", "dependentSchemas"), ({},)),
    **dict.fromkeys(("contains", "$dynamicRef", "$recursiveRef"), ()),
}
_TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-%d[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
_UUID_VERSIONS = {f"uuid{version}": _UUID % version for version in range(1, 9)}
# llguidance's limits. A bound that lies beyond them says only how a number or a length is stored.
_MAX_BOUND, _MIN_BOUND, _MAX_COUNT, _MAX_MULTIPLE_DIGITS = 9e18, 1e-30, 2**31 - 1, 9


class _UnknownReference(Exception):
    pass


def enforceable(schema: Any, root: Any, *, lenient: bool, max_bytes: int) -> dict[str, Any]:
    """Rewrite `schema`, which is `root` or a part of it, so that it stands alone with what it refers to.

    A keyword that is malformed or cannot be enforced raises ValueError, or is dropped if `lenient` is set.
    """
    rewriter, definitions, size = _Rewriter(root, lenient), {}, 0
    try:
        result = rewriter.rewrite(schema)
        for i, target in enumerate(rewriter.targets):
            definitions[str(i)] = rewritten = rewriter.rewrite(target)
            # One target may lie inside another, so together they can be far larger than the schema.
            if (size := size + len(json.dumps(rewritten, separators=(",", ":")))) > max_bytes:
                raise ValueError(f"its definitions take over {max_bytes} bytes")
    except _UnknownReference:
        return dict(schema)  # llguidance also knows `$id` and `$anchor`, and otherwise names the reference.
    result = result if isinstance(result, dict) else {"allOf": [result]}
    return result | {"$defs": definitions} if definitions else result


class _Rewriter:
    def __init__(self, root: Any, lenient: bool) -> None:
        self._root, self._lenient = root, lenient
        self._flattener = Flattener()
        self._indices: dict[int, int] = {}  # by each target's `id`, since a reference has many spellings
        self.targets: list[Any] = []  # what the references point to; it grows as they are rewritten

    @functools.cached_property
    def _named(self) -> dict[str, Any]:
        groups = (self._root.get(key) for key in ("$defs", "definitions"))
        schemas = [it for group in groups if isinstance(group, Mapping) for it in group.values()]
        return {
            f"{prefix}{schema[key]}": schema
            for schema in (self._root, *schemas)
            for key, prefix in (("$id", ""), ("$anchor", "#"))
            if isinstance(schema, Mapping) and key in schema
        }

    def rewrite(self, schema: Any) -> Any:
        if not isinstance(schema, Mapping):
            return schema if isinstance(schema, bool) or not self._lenient else True
        if schema.get("not") in ({}, True):
            return False
        self._refuse_unenforceable(schema)
        kept = {}
        for key, value in self._in_other_words(schema).items():
            value = list(value) if isinstance(value, tuple) else value
            if key in _KEYWORDS and _is_well_formed(key, value):
                kept[key] = self._rewrite_parts(key, value) if key in _SUBSCHEMAS else value
            elif key in _KEYWORDS and not self._lenient:
                raise ValueError(f"{key!r} cannot be {value!r:.80}")
        self._rewrite_reference(kept)
        self._rewrite_string(kept)
        _rewrite_numbers(kept)
        types = kept.get("type", [])
        if self._lenient and not all(it in _TYPES for it in ([types] if isinstance(types, str) else types)):
            del kept["type"]
        # llguidance follows a recursive reference only if nothing is combined with it.
        result = kept["allOf"][0] if list(kept) == ["allOf"] and len(kept["allOf"]) == 1 else kept
        return {"anyOf": [result, {"type": "null"}]} if schema.get("nullable") is True else result

    def _refuse_unenforceable(self, schema: Mapping[str, Any]) -> None:
        for key, harmless in _UNENFORCEABLE.items() if not self._lenient else ():
            is_idle = key in ("then", "else") and "if" not in schema
            if key in schema and schema[key] not in harmless and not is_idle:
                raise ValueError(f"no grammar can enforce {key!r}")

    def _rewrite_parts(self, key: str, value: Any) -> Any:
        if key in ("properties", "patternProperties"):
            respell = str if key == "properties" else lambda pattern: self._pattern(pattern) or ""
            return {respell(name): self.rewrite(part) for name, part in value.items()}
        return list(map(self.rewrite, value)) if isinstance(value, list) else self.rewrite(value)

    def _in_other_words(self, schema: Mapping[str, Any]) -> Mapping[str, Any]:
        members = schema.get("allOf")
        if isinstance(members, list) and len(members) > 1 and all(map(_is_closed_object, members)):
            # This is zod's intersection. Read to the letter, each side would forbid the other's keys.
            return {**schema, "allOf": [functools.reduce(merged, members)]}
        values = schema.get("additionalProperties", True)
        if "propertyNames" not in schema or "properties" in schema or "patternProperties" in schema:
            return schema
        options = self._flattener.options(schema["propertyNames"], self._root)
        closed = {**schema, "additionalProperties": False}
        names = [listed_values(option) for option in options]
        if None not in names:
            closed = {key: value for key, value in closed.items() if key not in _COUNTS}
            return closed | {"properties": {str(name): values for listed in names for name in listed or ()}}
        if len(options) == 1 and (pattern := _pattern_of_keys(options[0])):
            return closed | {"patternProperties": {pattern: values}}
        return schema

    def _rewrite_reference(self, kept: dict[str, Any]) -> None:
        if (reference := kept.get("$ref")) is None:
            return
        if (target := resolve(reference, self._root)) is None:
            if not self._lenient:
                raise _UnknownReference
            target = self._named.get(reference, True)
        index = self._indices.setdefault(id(target), len(self.targets))
        if index == len(self.targets):
            self.targets.append(target)
        kept["$ref"] = f"#/$defs/{index}"

    def _rewrite_string(self, kept: dict[str, Any]) -> None:
        name = kept.pop("format", None)
        pattern = self._pattern(kept.pop("pattern")) if "pattern" in kept else _UUID_VERSIONS.get(name)
        if pattern:
            kept["pattern"] = pattern
        # zod's pattern for a local time forbids the offset that these two formats require.
        if name in _FORMATS and not (pattern and name in ("time", "date-time")):
            kept["format"] = name

    def _pattern(self, pattern: str) -> str | None:
        try:
            return translate_pattern(pattern)
        except ValueError:
            if self._lenient:
                return None
            raise


def _is_well_formed(key: str, value: Any) -> bool:
    """To Python a boolean is a number. Of the numeric keywords, only draft 4's `exclusive*` take one."""
    if isinstance(value, bool) and _KEYWORDS[key] is _NUMBER:
        return key.startswith("exclusive")
    return isinstance(value, _KEYWORDS[key])


def _is_closed_object(schema: Any) -> bool:
    return (
        isinstance(schema, Mapping) and "properties" in schema and schema.get("additionalProperties") is False
    )


def _pattern_of_keys(names: Mapping[str, Any]) -> str | None:
    if isinstance(names.get("pattern"), str):
        return str(names["pattern"])
    least, most = names.get("minLength", 0), names.get("maxLength", "")
    return f"^(?s:.){{{least},{most}}}$" if (least or most) and type(least) is int else None


def _rewrite_numbers(kept: dict[str, Any]) -> None:
    for key in [key for key in _COUNTS if key in kept]:
        count = kept.pop(key)
        if count < _MAX_COUNT and (count or key.startswith("max")):
            kept[key] = int(count)
    for key in [key for key in _BOUNDS if key in kept]:
        side = "Minimum" if key.endswith("inimum") else "Maximum"
        if abs(kept[key]) > _MAX_BOUND:
            del kept[key]
        elif 0 < abs(kept[key]) < _MIN_BOUND:
            excludes_zero = (kept.pop(key) > 0) == (side == "Minimum")
            kept[f"exclusive{side}" if excludes_zero else side.lower()] = 0
    if (
        "multipleOf" in kept
        and len(f"{Decimal(str(kept['multipleOf'])):f}".lstrip("0")) > _MAX_MULTIPLE_DIGITS
    ):
        del kept["multipleOf"]
