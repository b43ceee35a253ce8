"""Command-line flags made from the fields of a msgspec Struct and their descriptions."""

import argparse
from collections.abc import Container
from typing import Any

from msgspec import NODEFAULT, Struct, inspect


def add_flags(
    parser: argparse._ActionsContainer, settings: type[Struct], *, skip: Container[str] = ()
) -> None:
    """A flag that is not given sets nothing, so the Struct's own default applies."""
    described = inspect.type_info(settings)
    assert isinstance(described, inspect.StructType)
    for field in described.fields:
        if field.name in skip:
            continue
        kind, text, aliases = field.type, "", ()
        if isinstance(kind, inspect.Metadata):
            text = (kind.extra_json_schema or {}).get("description", "")
            aliases = (kind.extra or {}).get("aliases", ())
        if field.default not in (NODEFAULT, None) and field.default is not False and "default" not in text:
            text += f" (default: {field.default})"
        parser.add_argument(
            "--" + field.name.replace("_", "-"),
            *aliases,
            default=argparse.SUPPRESS,
            required=field.required,
            help=text.replace("%", "%%"),
            **_reading(kind, field.default),
        )


def given(args: argparse.Namespace, settings: type[Struct]) -> dict[str, Any]:
    """The fields of `settings` that the command line sets."""
    return {name: value for name, value in vars(args).items() if name in settings.__struct_fields__}


def _reading(kind: inspect.Type, default: object) -> dict[str, Any]:
    match kind:
        case inspect.Metadata():
            return _reading(kind.type, default)
        case inspect.UnionType():
            return _reading(next(t for t in kind.types if not isinstance(t, inspect.NoneType)), default)
        case inspect.BoolType():
            return {"action": argparse.BooleanOptionalAction if default is True else "store_true"}
        case inspect.LiteralType():
            return {"choices": kind.values, "type": str.lower}
        case inspect.IntType():
            return {"type": int, "metavar": "N"}
        case inspect.FloatType():
            return {"type": float, "metavar": "X"}
        case inspect.StrType():
            return {"metavar": "TEXT"}
        case inspect.ListType(item_type=inspect.StrType()):
            return {"action": "append", "metavar": "TEXT"}
        case _:
            return {"metavar": "JSON"}
