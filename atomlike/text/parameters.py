"""The names and types of a tool's parameters.

In a format that writes values with no quotes, `3.10` may be a string or a number, and `null` may be a string
or nothing. Only the schema can tell. In a JSON call, the names tell a misplaced argument from a stray key.
"""

import ast
import contextlib
import json
import warnings
from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from atomlike.text.schema import Flattener

_KINDS = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    type(None): "null",
    list: "array",
    dict: "object",
}
_EVERY_KIND = frozenset(_KINDS.values())
_OPENING_BRACKETS = {"array": "[", "object": "{"}
PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_MAX_SCALAR = 64  # characters
_MAX_PYTHON_LITERAL = 16 << 10


class ParameterType(Struct, frozen=True):
    kinds: frozenset[str] = _EVERY_KIND  # JSON Schema's names for the types that the value may have
    words: frozenset[str] = frozenset()  # strings that an enum lists, which are never read as anything else
    is_json: bool = False  # whether a grammar has the value written as JSON, with quotes if it is a string

    def declared(self, is_string: bool | None) -> "ParameterType":
        """Narrow the type by what the model says of the value, as far as the schema agrees."""
        if is_string is None:
            return self
        kinds = self.kinds & {"string"} if is_string else self.kinds - {"string"}
        return ParameterType(kinds) if kinds else self

    def is_surely_string(self, start: str) -> bool:
        """Whether every value that begins with `start` is a string."""
        return (len(self.kinds) == 1 or len(start) > _MAX_SCALAR) and self.is_likely_string(start)

    def is_likely_string(self, start: str) -> bool:
        if self.is_json or "string" not in self.kinds:
            return False
        brackets = tuple(bracket for kind, bracket in _OPENING_BRACKETS.items() if kind in self.kinds)
        return not start[:_MAX_SCALAR].lstrip().startswith(brackets)

    def value_of(self, text: str, *, python: bool) -> Any:
        """`python` says that the model's template writes `None` and `True`, and not `null` and `true`."""
        if text in self.words or self.is_surely_string(text):
            return text
        takes_string = "string" in self.kinds and not self.is_json
        spelt = text.strip()
        if python or not takes_string or self.kinds == _EVERY_KIND:
            spelt = PYTHON_CONSTANTS.get(spelt, spelt)
        try:
            if takes_string:
                value = _checked(json.loads(spelt))
                return value if self._prefers(value, spelt) else text
            value = _parse_leniently(spelt)
            # A model may put quotes around a number or a list.
            return _parse_leniently(value) if isinstance(value, str) and "string" not in self.kinds else value
        except (ValueError, RecursionError):
            return text

    def _prefers(self, value: Any, spelt: str) -> bool:
        """Whether text that may be a string is better read as `value`."""
        kind = _KINDS[type(value)]
        if kind == "string" or not (kind in self.kinds or (kind == "integer" and "number" in self.kinds)):
            return False
        # As a number, 3.10 would lose its last digit.
        return kind != "number" or self.kinds == _EVERY_KIND or json.dumps(value) == spelt


class ToolTypes(Struct, frozen=True):
    """What the parser needs to know about a tool."""

    parameters: dict[str, ParameterType] = {}
    strict: bool = False  # whether a grammar holds the tool's calls to its schema, in the model's own format
    schema: str = "{}"  # the whole schema as JSON, if the format needs the types inside lists and objects


class NestedType:
    """The type of a value at any depth of a tool's arguments.

    A schema may refer to itself, so the types inside a value are worked out when the output reaches them.
    """

    def __init__(self, schemas: list[Any], root: Any, flattener: Flattener) -> None:
        self._root, self._flattener = root, flattener
        self._options = [option for schema in schemas for option in flattener.options(schema, root, depth=1)]
        self._properties: dict[str, list[Any]] = {}
        for option in self._options:
            properties = option.get("properties")
            for key, schema in properties.items() if isinstance(properties, Mapping) else ():
                self._properties.setdefault(key, []).append(schema)
        self._inner: dict[tuple[str, str], NestedType] = {}
        self.type = _parameter_type(self._options, strict=False)

    def item(self) -> "NestedType":
        return self._inside("items")

    def member(self, key: str) -> "NestedType":
        return (
            self._inside("properties", key)
            if key in self._properties
            else self._inside("additionalProperties")
        )

    def _inside(self, keyword: str, key: str = "") -> "NestedType":
        if (keyword, key) not in self._inner:
            if keyword == "properties":
                schemas = self._properties[key]
            else:
                schemas = [option[keyword] for option in self._options if keyword in option]
            self._inner[keyword, key] = NestedType(schemas, self._root, self._flattener)
        return self._inner[keyword, key]


def _checked(value: Any) -> Any:
    """Raise ValueError for what JSON in UTF-8 cannot hold."""
    json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    return value


def _parse_leniently(text: str) -> Any:
    try:
        return _checked(json.loads(text, strict=False))
    except ValueError:
        if len(text) > _MAX_PYTHON_LITERAL or not text.startswith(("[", "{")):
            raise
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns of an unknown escape in a string.
            return _checked(ast.literal_eval(text))
    except (SyntaxError, TypeError, MemoryError, OverflowError) as error:
        raise ValueError(text) from error


def listed_values(option: Mapping[str, Any]) -> list[Any] | None:
    """The values that `const` or `enum` allows, if there is either."""
    values = [option["const"]] if "const" in option else option.get("enum")
    return values if isinstance(values, list) else None


def kinds_of(option: Mapping[str, Any]) -> frozenset[str]:
    declared = option.get("type")
    names = declared if isinstance(declared, list) else [declared]
    kinds = _EVERY_KIND.intersection(name for name in names if isinstance(name, str))
    if (values := listed_values(option)) is not None:
        kinds = frozenset(_KINDS.get(type(value), "object") for value in values)
    elif not kinds and ("properties" in option or "items" in option):
        kinds = frozenset(["object" if "properties" in option else "array"])
    return (kinds or _EVERY_KIND) | ({"null"} if option.get("nullable") is True else set())


def tool_types(
    parameters: Mapping[str, Any], flattener: Flattener, *, strict: bool = False, nested: bool = False
) -> ToolTypes:
    options: dict[str, list[Mapping[str, Any]]] = {}
    for shape in flattener.options(parameters, parameters):
        properties = shape.get("properties")
        for name, schema in properties.items() if isinstance(properties, Mapping) else ():
            options.setdefault(name, []).extend(flattener.options(schema, parameters))
    types = {name: _parameter_type(found, strict) for name, found in options.items()}
    with contextlib.suppress(ValueError, TypeError, RecursionError):  # Inner values then have any type.
        if nested:
            return ToolTypes(types, strict, json.dumps(parameters))
    return ToolTypes(types, strict)


def _parameter_type(options: list[Mapping[str, Any]], strict: bool) -> ParameterType:
    kinds = frozenset[str]().union(*map(kinds_of, options)) or _EVERY_KIND
    words = (value for option in options for value in listed_values(option) or () if isinstance(value, str))
    if strict and (kinds - {"null"} != {"string"} or any(map(_needs_quotes, options))):
        return ParameterType(kinds, is_json=True)
    return ParameterType(kinds, frozenset(words))


def _needs_quotes(option: Mapping[str, Any]) -> bool:
    """Whether a grammar can check a string only in JSON.

    llguidance runs out of room if it has to count characters while it also watches for a closing tag.
    """
    return option.get("minLength", 0) not in (0, 1) or bool(
        option.keys() & {"pattern", "format", "maxLength"}
    )
