"""Whatever pydantic or zod emits is accepted, and as much of it is enforced as a grammar can."""

import enum
import itertools
import json
import pathlib
import sys
import uuid
from decimal import Decimal
from fractions import Fraction
from typing import Annotated, Literal

import pydantic
import pytest
from llguidance import LLMatcher, LLTokenizer
from pydantic import BaseModel, Field

from atomlike.errors import RequestError
from atomlike.text.rules import json_rule

BYTES = LLTokenizer("byte")


def allowed(schema, values, lenient=False):
    matcher = LLMatcher(BYTES, "start: " + json_rule(schema, "f", lenient=lenient), log_level=0)
    assert not matcher.is_error(), matcher.get_error()

    def accepts(value):
        copy = matcher.deep_copy()
        return (
            copy.consume_tokens(list(json.dumps(value, ensure_ascii=False).encode())) and copy.is_accepting()
        )

    return [value for value in values if accepts(value)]


class Tide(enum.Enum):
    high = "high"
    low = "low"


class Port(BaseModel):
    name: str = ""
    nearest: "Port" = Field(None, description="A recursive reference with siblings.", deprecated=True)


class Ship(BaseModel):
    tons: int = 0


EITHER = Annotated[Port, pydantic.Tag("port")] | Annotated[Ship, pydantic.Tag("ship")]
UUID4, UUID1 = "12345678-1234-4234-8234-123456789abc", "12345678-1234-1234-8234-123456789abc"


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        (pydantic.UUID4, UUID4, UUID1),
        (pathlib.Path, "a/b", 1),
        (bytes, "a", 1),
        (pydantic.SecretStr, "a", 1),
        (pydantic.IPvAnyAddress, "::1", 1),
        (Fraction, "1/2", None),
        (Annotated[Decimal, Field(max_digits=5, decimal_places=2)], "1.25", None),
        (set[int], [1, 2], ["a"]),
        (pydantic.Json[list[int]], "[1]", [1]),
        (dict[Tide, int], {"low": 1}, {"neap": 1}),
        (dict[Annotated[str, Field(min_length=2)], int], {"ab": 1}, {"a": 1}),
        (dict[uuid.UUID, int], {UUID4: 1}, {UUID4: "a"}),
        (dict[Literal["a"], int], {"a": 1}, {"b": 1}),
        (Annotated[int, Field(ge=-(2**63), le=2**63 - 1)], 2**63 - 1, 0.5),
        (Annotated[float, Field(ge=sys.float_info.min, le=sys.float_info.max)], 0.5, 0),
        (Annotated[float, Field(multiple_of=1e-12)], 0.5, "a"),
        (Annotated[str, Field(min_length=1, max_length=sys.maxsize)], "a", ""),
        (Port, {"name": "a", "nearest": {"name": "b"}}, {"nearest": {"name": 1}}),
        (Annotated[EITHER, pydantic.Discriminator(lambda value: "ship")], {"tons": 1}, 1),
    ],
    ids=range(19),
)
@pytest.mark.parametrize("lenient", [False, True], ids=["format", "tool"])
def test_pydantics_types(kind, good, bad, lenient):
    assert allowed(pydantic.TypeAdapter(kind).json_schema(), [good, bad], lenient) == [good]


def string(pattern, **others):
    return {"type": "string", "pattern": pattern, **others}


def closed(key):
    return {
        "type": "object",
        "properties": {key: {"type": "integer"}},
        "required": [key],
        "additionalProperties": False,
    }


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "object", "propertyNames": {"type": "string"}}, {"a": 1}, []),
        ({"type": "object", "propertyNames": {"pattern": "^a"}}, {"ab": 1}, {"b": 1}),
        ({"anyOf": [{"not": {}}, {"type": "string"}]}, "a", 1),
        ({"type": "object", "properties": {"never": {"not": {}}}}, {}, {"never": 1}),
        ({"allOf": [closed("a"), closed("b")]}, {"a": 1, "b": 2}, {"a": 1}),
        ({"type": "string", "nullable": True}, None, 1),
        ({"prefixItems": [{"type": "integer"}, {"$ref": "#/prefixItems/0"}]}, [1, 2], [1, "a"]),
        ({"$defs": {"x": {"$anchor": "x", "type": "integer"}}, "$ref": "#x"}, 1, "a"),
        ({"type": "integer", "if": {"minimum": 1}, "not": False, "dependentRequired": {}}, 1, "a"),
        (string(r"^(?!\.)(?!.*\.\.)[a-z.]+@[a-z]+\.[a-z]{2,}$", format="email"), "a.b@c.de", "A@c.de"),
        (string(r"^[0-9]{2}:[0-9]{2}$", format="time"), "12:30", "noon"),
        (string("^[0-9a-z]+$", format="cuid2"), "a1", "A"),
        (string(r"^(?=.*[A-Z)])(?<!(a|b))\w{3}\b$"), "Abc", "Ab"),
        (string(r"^(a|b)\1$"), "aa", 1),
        (string(r"^(\d+(,|$))+$"), "1,2", 1),
        (string(r"(^|,)a($|,)"), "b,a", "ba"),
        (string(r"^[[\]&&\s-_]+[^]{a}\<\é$"), "[]&-_x{a}<é", "Ax{a}<é"),
        (string(r"(?i)\A(?P<x>a){,2}\Z"), "aA", "aaa"),
    ],
    ids=range(18),
)
@pytest.mark.parametrize("lenient", [False, True], ids=["format", "tool"])
def test_shapes_that_zod_and_others_emit(schema, good, bad, lenient):
    assert allowed(schema, [good, bad], lenient) == [good]


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"not": {"const": "a"}}, "no grammar can enforce 'not'"),
        ({"if": {"const": "a"}, "then": False}, "no grammar can enforce 'then'"),
        ({"required": True}, "'required' cannot be True"),
        ({"multipleOf": True}, "'multipleOf' cannot be True"),
        ({"pattern": "(a"}, "unbalanced parentheses"),
        ({"pattern": "*.txt"}, "repeats nothing"),
    ],
)
def test_a_format_is_refused_for_what_a_tool_is_forgiven(keywords, cause):
    schema = {"type": "string", **keywords}
    with pytest.raises(RequestError, match=cause):
        json_rule(schema, "f")
    assert allowed(schema, ["b", 1], lenient=True) == ["b"]


def test_a_set_that_is_never_closed_is_scanned_once():
    """Trying again from each of its brackets would take minutes."""
    with pytest.raises(RequestError, match="not closed"):
        json_rule({"pattern": "[" * 2000 + "\\"}, "f")


def test_references_cannot_multiply_the_work():
    large = {"enum": ["a" * 20_000]}
    spellings = ["".join(letters) for letters in itertools.product(("a", "%61"), repeat=5)]
    schema = {"$defs": {"aaaaa": large}, "anyOf": [{"$ref": f"#/$defs/{it}"} for it in spellings]}
    assert len(json_rule(schema, "f")) < 22_000
    for _ in range(30):
        large = {"items": large}
    nested = large | {"anyOf": [{"$ref": "#" + "/items" * depth} for depth in range(1, 30)]}
    with pytest.raises(RequestError, match="definitions take over"):
        json_rule(nested, "f")
