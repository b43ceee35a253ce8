"""Splits `--kv-transfer-config` into `kv_transfer_config`, for P/D only, and `kv_offload_config`."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec

from atomlike.compat.kv_table import CONNECTOR, LMCACHE, MULTI, OFFLOAD
from atomlike.compat.rules import Effect, read_object
from atomlike.compat.table import RULES
from atomlike.errors import ConfigError, hint
from atomlike.kv_config import KVOffloadConfig, KVTransferConfig

_TRANSFER, _OFFLOAD, _EXTRA = "kv_transfer_config", "kv_offload_config", "kv_connector_extra_config"
CONNECTORS = ("mooncake", "shm", "moriio", "offload", "lmcache_offload", "multi")
_SAVE_AND_LOAD = {
    "offload": (True, True),
    "kv_both": (True, True),
    "kv_producer": (True, False),
    "kv_consumer": (False, True),
}
_Keys = dict[str, Any]
_Setting = tuple[str, Any, str]  # a name for the table, its value, and the name that the user wrote


def split_connectors(given: Mapping[str, Any], spell: Callable[[str], str]) -> Iterator[_Setting]:
    """Yields all of `given`, with each connector's keys under the setting to which they belong."""
    yield from ((name, value, name) for name, value in given.items() if not _is_in(_TRANSFER, name))
    outer = _gather(given, spell)
    connectors = _connectors(outer, _TRANSFER)
    tiers = {where: keys for where, keys in connectors.items() if _kind(keys) in (OFFLOAD, LMCACHE)}
    transfers = [where for where in connectors if where not in tiers]
    if len(transfers) > 1:
        raise ConfigError(f"{' and '.join(map(spell, transfers))} are P/D connectors; a server can have one")
    if tiers and any(_is_in(_OFFLOAD, name) and value not in (None, {}) for name, value in given.items()):
        raise ConfigError(f"{spell(_TRANSFER)} and {spell(_OFFLOAD)} both name KV tiers; give one")
    for where in transfers:
        yield from _transfer_settings(connectors[where], where)
    for where, keys in tiers.items():
        yield from _tier_settings(keys, where)
    if _kind(outer) == MULTI:
        yield from _multi_settings(outer)


def _is_in(setting: str, name: str) -> bool:
    return name.partition(".")[0] == setting


def _kind(keys: _Keys) -> Effect | None:
    return CONNECTOR.listed(keys.get("kv_connector"))


def _flatten(keys: Mapping[str, Any], where: str) -> _Keys:
    """Gives the keys of kv_connector_extra_config the dotted names that flags give them, and drops nulls."""
    flat = {str(key).replace("-", "_"): value for key, value in keys.items()}
    for key, value in read_object(f"{where}.{_EXTRA}", flat.pop(_EXTRA, None)).items():
        flat[f"{_EXTRA}.{str(key).replace('-', '_')}"] = value
    return {key: value for key, value in flat.items() if value is not None}


def _gather(given: Mapping[str, Any], spell: Callable[[str], str]) -> _Keys:
    """The keys of the JSON object, with those that were given as dotted flags."""
    keys = _flatten(read_object(_TRANSFER, given.get(_TRANSFER)), _TRANSFER)
    dotted = {name.partition(".")[2]: given[name] for name in given if name.startswith(_TRANSFER + ".")}
    for key, value in _flatten(dotted, _TRANSFER).items():
        if keys.setdefault(key, value) != value:
            flag = spell(f"{_TRANSFER}.{key}")
            raise ConfigError(f"{spell(_TRANSFER)} and {flag} give {key} different values")
    return keys


def _connectors(keys: _Keys, where: str) -> dict[str, _Keys]:
    """Each connector's keys, by its place in the JSON. vLLM lists them one level deeper than ATOM."""
    if _kind(keys) != MULTI:
        return {where: keys}
    key = "connectors" if "connectors" in keys else f"{_EXTRA}.connectors"
    listed = keys.get(key)
    if not listed or not isinstance(listed, list | tuple):
        raise ConfigError(f'{where}: multi needs "connectors", a list of one or more connectors')
    connectors = {}
    for index, entry in enumerate(listed):
        place = f"{where}.{key}[{index}]"
        if not entry or not isinstance(entry, Mapping):
            raise ConfigError(f"{place} must be a JSON object that names a kv_connector")
        connectors[place] = _flatten(entry, place)
        if _kind(connectors[place]) == MULTI:
            raise ConfigError(f"{place}: multi cannot hold another multi; put all connectors in one list")
    return connectors


def _multi_settings(keys: _Keys) -> Iterator[_Setting]:
    """vLLM needs a kv_role beside the list, but each connector goes by its own."""
    own = ("kv_connector", "connectors", "kv_role")
    for key, value in keys.items():
        if key.removeprefix(_EXTRA + ".") not in own:
            yield _by_rule(key, value, _TRANSFER, own)


def _transfer_settings(keys: _Keys, where: str) -> Iterator[_Setting]:
    name = keys.get("kv_connector", "shm")
    if _kind(keys) is None and "kv_connector_module_path" not in keys and name not in CONNECTORS:
        raise ConfigError(f"{where}.kv_connector cannot be {name!r}; expected one of {', '.join(CONNECTORS)}")
    for key, value in keys.items():
        if key in KVOffloadConfig.__struct_fields__ or key.startswith("lmcache."):
            raise ConfigError(
                f"{where}.{key} is a key of the connector offload, not of {name}; multi combines the two"
            )
        if key.partition(".")[0] in (*KVTransferConfig.__struct_fields__, _EXTRA):
            yield f"{_TRANSFER}.{key}", value, f"{where}.{key}"
        else:
            yield _by_rule(key, value, where, KVTransferConfig.__struct_fields__)


def _tier_settings(keys: _Keys, where: str) -> Iterator[_Setting]:
    fields = KVOffloadConfig.__struct_fields__
    role = keys.get("kv_role", "offload")
    if not isinstance(role, str) or role not in _SAVE_AND_LOAD:
        raise ConfigError(f"{where}.kv_role cannot be {role!r}; expected one of {', '.join(_SAVE_AND_LOAD)}")
    for field, is_on in zip(("save", "load"), _SAVE_AND_LOAD[role], strict=True):
        if field not in keys or not is_on:
            yield f"{_OFFLOAD}.{field}", is_on, f"{where}.kv_role"
    for key, value in keys.items():
        field, source = key.removeprefix(_EXTRA + "."), f"{where}.{key}"
        if field in fields:
            _check_type(field, value, source)
        if field in fields or field.startswith("lmcache."):
            yield f"{_OFFLOAD}.{field}", value, source
        elif key == "kv_connector":
            yield f"{_TRANSFER}.{key}", value, source
        elif key != "kv_role":
            yield _by_rule(key, value, where, fields)


def _check_type(field: str, value: Any, source: str) -> None:
    try:
        msgspec.convert({field: value}, KVOffloadConfig)
    except msgspec.ValidationError as error:
        raise ConfigError(str(error).replace(f"`$.{field}", f"`{source}")) from None


def _by_rule(key: str, value: Any, where: str, known: tuple[str, ...]) -> _Setting:
    """Another engine's key. ATOM reads its own in kv_connector_extra_config too."""
    bare = key.removeprefix(_EXTRA + ".")
    for name in f"{_TRANSFER}.{key}", f"{_TRANSFER}.{bare}":
        if name in RULES and bare not in KVTransferConfig.__struct_fields__:
            return name, value, f"{where}.{key}"
    raise ConfigError(f"unknown setting '{where}.{key}'{hint(bare, known)}")
