"""Reads a role's flags, switches and other variables, and checks them against `atomlike serve`'s own."""

import json
import re
import typing
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import msgspec
import yaml

from atomlike import envs
from atomlike.compat.connectors import CONNECTORS
from atomlike.compat.table import RULES
from atomlike.compat.translate import as_flag, is_foreign, translate
from atomlike.config import (
    JSON_SETTINGS,
    DSparkConfig,
    EngineConfig,
    KVEventsConfig,
    KVOffloadConfig,
    KVTransferConfig,
)
from atomlike.deploy.document import YamlValue
from atomlike.errors import ConfigError
from atomlike.server.settings import ServerConfig

VariableName = Annotated[
    str, msgspec.Meta(pattern=r"^[A-Za-z_][A-Za-z0-9_]*\Z", description="a variable's name")
]
_SECRET_NAME = re.compile(r"(^|_)(SECRET|TOKEN|PASSWORD|API_KEY|ACCESS_KEY)$")
_USE_SECRETS = "a secret is never written out; name its variable under `secrets`"
_FIELDS = {f.name: f for struct in (EngineConfig, ServerConfig) for f in msgspec.structs.fields(struct)}
_ALIASES = {
    alias.lstrip("-").replace("-", "_"): name
    for name, field in _FIELDS.items()
    for annotation in typing.get_args(field.type)
    if isinstance(annotation, msgspec.Meta)
    for alias in (annotation.extra or {}).get("aliases", ())
}
# These are the types of other engines' flags, by their marks in the table. Any other is read as JSON is.
_FOREIGN_TYPES = {"": bool, ":": str, "+": list[str]}
_STRUCT_FLAGS: dict[str, type[msgspec.Struct]] = {
    "dspark_config": DSparkConfig,
    "kv_offload_config": KVOffloadConfig,
    "kv_events_config": KVEventsConfig,
}
_SET_ELSEWHERE = {
    "model": "this is set by `model.name`",
    "revision": "this is set by `model.revision`",
    "device": "this is set by `hardware.device`",
    "host": "addresses are chosen when the recipe is started or rendered",
    "port": "clients use the top-level `port`; the others are chosen when the recipe is started or rendered",
    "api_key": _USE_SECRETS,
}


def _read_ib_device(place: YamlValue) -> Any:
    names, by_gpu = typing.get_args(typing.get_type_hints(KVTransferConfig, include_extras=True)["ib_device"])
    return place.read(by_gpu if isinstance(place.node, yaml.MappingNode) else names)


def _read_connector(place: YamlValue) -> str:
    if place.text() not in CONNECTORS:
        raise place.unknown("name", place.text(), CONNECTORS)
    return place.text()


class _TransferInRecipe(KVTransferConfig, frozen=True, kw_only=True):
    """`ib_device` has two forms, and the YAML's own shape says which one is meant."""

    kv_connector: Annotated[Any, _read_connector] = (
        "shm"  # A misspelt name may be that of a tier's connector.
    )
    ib_device: Annotated[Any, _read_ib_device] = ""


def _read_flags(place: YamlValue) -> dict[str, Any]:
    flags: dict[str, Any] = {}
    for key, entry in place.entries().items():
        name = key.lstrip("-").replace("-", "_")
        name = _ALIASES.get(name, name)
        if name in _SET_ELSEWHERE:
            raise entry.error(_SET_ELSEWHERE[name])
        if (
            name not in _FIELDS
            and name not in RULES
            and name.partition(".")[0] not in (*JSON_SETTINGS, *RULES)
        ):
            known = [*(_FIELDS.keys() - _SET_ELSEWHERE.keys()), *_ALIASES]
            raise entry.unknown("flag", key, known if "_" in key else [k.replace("_", "-") for k in known])
        if name in flags:
            raise entry.error(f"duplicate key; {name} is also given in another spelling")
        flags[name] = _read_flag(name, _unquote_json(entry) if name in JSON_SETTINGS else entry)
    with place.blamed():
        translated = translate(flags, spell=lambda name: as_flag(name).removeprefix("--"))
    for name in translated.keys() & _SET_ELSEWHERE.keys():
        raise place.error(f"{name}: {_SET_ELSEWHERE[name]}")
    # An empty value stays, because with it a cell's variant takes back a flag of its recipe.
    empty = {name for name, value in flags.items() if name in _FIELDS and value in (None, {})}
    return {name: value for name, value in flags.items() if name in empty or name in translated} | translated


def _read_flag(name: str, entry: YamlValue) -> Any:
    """A value is read by its field's type, unless it is written as only another engine would."""
    if name == "kv_transfer_config":
        # This may be incomplete, because the role supplies its kv_role.
        keys = {f"{name}.{key.replace('-', '_')}": inner for key, inner in entry.entries().items()}
        has_foreign = any(key in RULES and is_foreign(key, inner.plain()) for key, inner in keys.items())
        return entry.plain() if has_foreign else entry.fields(_TransferInRecipe)
    if name in _STRUCT_FLAGS:  # Flags are plain values, because they go on a command line.
        return None if entry.empty else entry.fields(_STRUCT_FLAGS[name])
    if name in _FIELDS:
        try:
            return entry.read(_FIELDS[name].type)
        except ConfigError:
            if not is_foreign(name, entry.plain()):
                raise
    return entry.read(_FOREIGN_TYPES.get(RULES[name].marks[name] if name in RULES else "=", Any))


def _unquote_json(entry: YamlValue) -> YamlValue:
    """Accepts JSON in quotes, as it would be pasted from a command line."""
    if not isinstance(entry.node, yaml.ScalarNode) or entry.empty:
        return entry
    try:
        json.loads(entry.text())
        node = yaml.compose("\n" * (entry.line - 1) + entry.text(), yaml.BaseLoader)
    except (ValueError, yaml.YAMLError):
        raise entry.error("expected `key: value` pairs, or JSON") from None
    return YamlValue(entry.file, node or entry.node, entry.keys, entry.line)


def _switch_name(key: str) -> str:
    return envs.PREFIX + key.removeprefix(envs.PREFIX).removeprefix("ATOM_")


def _read_switches(place: YamlValue) -> dict[str, str]:
    switches: dict[str, str] = {}
    for key, entry in place.entries().items():
        name = _switch_name(key)
        if name not in envs.SWITCHES:
            raise entry.unknown("switch", name, envs.SWITCHES)
        if envs.SWITCHES[name].secret:
            raise entry.error(_USE_SECRETS)
        if name in switches:
            raise entry.error(f"duplicate key; {name} is also given in another spelling")
        text = entry.text()
        try:
            value = envs.SWITCHES[name].parse({"true": "1", "false": "0"}.get(text.lower(), text))
        except ValueError as error:
            raise entry.error(f"{text!r} is not valid: expected {error}") from None
        switches[name] = f"{value:.12g}" if isinstance(value, bool | float) else value or ""
    return switches


def _read_variables(place: YamlValue) -> dict[str, str]:
    for name, entry in place.entries().items():
        if _SECRET_NAME.search(name.upper()):
            raise entry.error(_USE_SECRETS)
        if name.startswith(envs.PREFIX) or (name.startswith("ATOM_") and _switch_name(name) in envs.SWITCHES):
            raise entry.error("this belongs under `switches`")
    return place.read(dict[VariableName, str])


def _read_tiers(place: YamlValue) -> dict[str, Any]:
    return place.fields(KVOffloadConfig)


Tiers = Annotated[dict[str, Any], _read_tiers]
Flags = Annotated[dict[str, Any], _read_flags]
Switches = Annotated[dict[str, str], _read_switches]
Variables = Annotated[dict[str, str], _read_variables]


def flag_args(flags: Mapping[str, Any]) -> Iterator[str]:
    """Yields `flags` as the arguments that follow `atomlike serve`."""
    for name, value in flags.items():
        flag = "--" + name.replace("_", "-")
        if value is True:
            yield flag
        elif value is False:
            yield from ["--no-" + flag[2:]] if _FIELDS[name].default else []
        elif value is not None:
            for each in value if isinstance(value, list) else [value]:
                text = json.dumps(each, separators=(",", ":")) if isinstance(each, dict) else str(each)
                yield from [f"{flag}={text}"] if text.startswith("-") else [flag, text]
