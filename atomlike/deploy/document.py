"""Reads a YAML file into typed structs. Every error names the file, the line and the key.

A scalar takes its type from the schema instead of from YAML's guess. So `off` and `04:00:00` stay text where
text is expected, and `1e-5` is a number.
"""

import inspect
import json
import re
import types
import typing
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import yaml

from atomlike.errors import ConfigError, hint

_NULLS = ("", "~", "null", "Null", "NULL")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_TAGS = (
    yaml.BaseLoader.DEFAULT_SCALAR_TAG,
    yaml.BaseLoader.DEFAULT_SEQUENCE_TAG,
    yaml.BaseLoader.DEFAULT_MAPPING_TAG,
)
_ANCHOR_PREFIX = "x-"  # keys with this prefix are skipped, so they can hold YAML anchors


@dataclass(frozen=True)
class YamlValue:
    """A value in a YAML file, with the line and the path of keys that an error about it should name."""

    file: Path
    node: yaml.Node
    keys: tuple[str, ...] = ()
    line: int = 1

    def error(self, problem: str) -> ConfigError:
        key = f" {'.'.join(self.keys)}:" if self.keys else ""
        return ConfigError(f"{self.file}:{self.line}:{key} {problem}")

    def unknown(self, what: str, word: str, known: Iterable[str]) -> ConfigError:
        return self.error(f"unknown {what} {word!r}{hint(word, list(known))}")

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Adds this value's file, line and keys to any ConfigError that is raised inside."""
        try:
            yield
        except ConfigError as error:
            raise self.error(str(error)) from None

    def at(self, *keys: str) -> "YamlValue":
        """Follows `keys` as far as the file has them, and returns the value there."""
        if keys and isinstance(self.node, yaml.MappingNode) and (inner := self.entries().get(keys[0])):
            return inner.at(*keys[1:])
        return self

    @property
    def empty(self) -> bool:
        return isinstance(self.node, yaml.ScalarNode) and not self.node.style and self.node.value in _NULLS

    def text(self) -> str:
        if not isinstance(self.node, yaml.ScalarNode) or self.empty:
            raise self.error("expected a single value")
        if re.search("[\0\ud800-\udfff]", self.node.value):
            raise self.error("a NUL or half a surrogate pair cannot be passed to a program")
        return self.node.value

    def entries(self) -> dict[str, "YamlValue"]:
        """Returns a mapping's values by key, with `<<` merges applied. A duplicate key is an error."""
        if self.empty:
            return {}
        if not isinstance(self.node, yaml.MappingNode):
            raise self.error("expected `key: value` pairs")
        own: dict[str, YamlValue] = {}
        for key, value in self.node.value:
            name = key.value if isinstance(key, yaml.ScalarNode) else self._inner(key, "?", key).text()
            place = self._inner(value, name, key)
            if name in own:
                raise place.error(f"duplicate key; it is also on line {own[name].line}")
            own[name] = place
        merged: dict[str, YamlValue] = {}
        if (merge := own.pop("<<", None)) is not None:
            for source in merge.items() if isinstance(merge.node, yaml.SequenceNode) else [merge]:
                merged = YamlValue(self.file, source.node, self.keys, source.line).entries() | merged
        return merged | own

    def items(self) -> list["YamlValue"]:
        """Returns a list's items. A single value counts as a list of one."""
        if not isinstance(self.node, yaml.SequenceNode):
            return [] if self.empty else [self]
        return [self._inner(item, str(index), item) for index, item in enumerate(self.node.value)]

    def _inner(self, node: yaml.Node, key: str, marked: yaml.Node) -> "YamlValue":
        place = YamlValue(self.file, node, (*self.keys, key), marked.start_mark.line + 1)
        if node.tag not in _TAGS:
            raise place.error(f"YAML tags such as {node.tag} are not supported")
        return place

    def plain(self) -> Any:
        """Returns the value with JSON's types, for parts of the file that have no schema."""
        if isinstance(self.node, yaml.MappingNode):
            return {key: place.plain() for key, place in self.entries().items()}
        if isinstance(self.node, yaml.SequenceNode):
            return [place.plain() for place in self.items()]
        if self.empty:
            return None
        text = self.text()
        try:
            return text if typing.cast(yaml.ScalarNode, self.node).style else json.loads(text.lower())
        except ValueError:
            return text

    def read(self, kind: Any) -> Any:
        """Returns the value as the type `kind`. An `Annotated[T, function]` is read by `function(self)`."""
        bare, annotations = _split_annotated(kind)
        if reader := next(filter(inspect.isfunction, annotations), None):
            return reader(self)
        origin, arguments = typing.get_origin(bare), typing.get_args(bare)
        if origin in (typing.Union, types.UnionType):
            return None if self.empty else self.read(arguments[0])
        if inspect.isclass(bare) and issubclass(bare, msgspec.Struct):
            return self._read_struct(bare)
        if origin is dict:
            entries = self.entries().items()
            return {place._check(key, arguments[0]): place.read(arguments[1]) for key, place in entries}
        if origin is list:
            return [place.read(arguments[0]) for place in self.items()]
        if bare is Any:
            return self.plain()
        return self._check(self.text(), kind)

    def fields(self, struct: type[msgspec.Struct]) -> dict[str, Any]:
        """Reads those fields of `struct` that this mapping has, in kebab-case or snake_case.

        A field that the struct renames, as for Kubernetes, may have that name too.
        """
        renamed = dict(zip(struct.__struct_encode_fields__, struct.__struct_fields__, strict=True))
        kinds = {field.name: field.type for field in msgspec.structs.fields(struct)}
        free_text = {field.name for field in msgspec.structs.fields(struct) if field.default == ""}
        given: dict[str, Any] = {}
        for key, place in self.entries().items():
            if key.startswith(_ANCHOR_PREFIX):
                continue
            name = renamed.get(key, key.replace("-", "_"))
            if name not in kinds:
                raise place.unknown("key", key, kinds)
            if name in given:
                raise place.error("duplicate key; it is also given in its other spelling")
            given[name] = "" if place.empty and name in free_text else place.read(kinds[name])
        return given

    def _read_struct(self, struct: type[msgspec.Struct]) -> Any:
        given = self.fields(struct)
        for field in msgspec.structs.fields(struct):
            if field.required and field.name not in given:
                raise self.error(f"the key {field.name!r} is missing")
        with self.blamed():
            return struct(**given)

    def _check(self, text: str, kind: Any) -> Any:
        bare, annotations = _split_annotated(kind)
        if typing.get_origin(bare) is Literal:
            name = text.replace("-", "_")
            if name not in typing.get_args(bare):
                raise self.unknown("name", text, typing.get_args(bare))
            return name
        try:
            value = _BOOLEANS.get(text.lower(), text) if bare is bool else text
            return msgspec.convert(value, kind, strict=False)
        except msgspec.ValidationError as error:
            # The value is not repeated: it may be a secret written in the wrong place.
            wanted = str(error).removeprefix("Expected ").removesuffix(", got `str`")
            wanted = (
                next((annotation.description for annotation in annotations if annotation.pattern), None)
                or wanted
            )
            raise self.error(f"expected {wanted}") from None


def _split_annotated(kind: Any) -> tuple[Any, tuple[Any, ...]]:
    bare, *annotations = typing.get_args(kind) if typing.get_origin(kind) is Annotated else (kind,)
    return bare, tuple(annotations)


def open_document(file: Path, version: int) -> YamlValue:
    """Returns the top-level value of `file`. If that has a `version` key, it must equal `version`."""
    try:
        root = yaml.compose(file.read_bytes(), yaml.BaseLoader)
        if root is None:
            raise ConfigError(f"{file} is empty")
        top = YamlValue(file, root)
        top.plain()  # This finds duplicate keys, even in parts that nothing reads.
    except OSError as error:
        raise ConfigError(f"cannot read {file}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        context = f"{error.context} from line {error.context_mark.line + 1}, " if error.context_mark else ""
        raise ConfigError(f"{file}:{line}: not valid YAML: {context}{error.problem}") from None
    except yaml.YAMLError as error:
        raise ConfigError(f"{file} is not UTF-8 text: {str(error).splitlines()[0]}") from None
    except RecursionError:
        raise ConfigError(f"{file}: an alias refers to itself, or values are nested too deeply") from None
    if (stated := top.entries().get("version")) and stated.read(int) != version:
        raise stated.error(f"this atomlike reads version {version} only")
    return top
