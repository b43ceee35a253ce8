"""Reads ATOM's --online-quant-config, which says what format each module is given while it loads."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from atomlike.errors import ConfigError, hint

# Each name that the setting takes, and the format that it stands for.
_FORMAT_NAMES = {
    "ptpc_fp8": "fp8",
    "per_block_fp8": "per_block_fp8",
    "per_block128_fp8": "per_block_fp8",
    "mxfp4": "mxfp4",
    "fp8": "fp8",
    "int8": "int8",
    "w8a8": "w8a8",
    "int4": "int4",
}
_KEYS = ("global_quant_config", "layer_quant_config", "exclude_layer")
# ATOM matches patterns against its own modules, each of which may hold several of a checkpoint's.
_FUSED_NAMES = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj"),
    **dict.fromkeys(("gate_proj", "up_proj"), "gate_up_proj"),
    **dict.fromkeys(("q_a_proj", "kv_a_proj_with_mqa"), "fused_qkv_a_proj"),
}


@dataclass(frozen=True)
class OnlineQuantConfig:
    """The formats are values of `_FORMAT_NAMES`. A module is named as in a text-only checkpoint."""

    default: str | None = None
    by_pattern: tuple[tuple[str, str], ...] = ()
    excluded: tuple[str, ...] = ()

    @property
    def patterns(self) -> tuple[str, ...]:
        return (*(pattern for pattern, _ in self.by_pattern), *self.excluded)

    def excludes(self, module: str) -> bool:
        return any(_matches(pattern, module, or_parent=True) for pattern in self.excluded)

    def format_of(self, module: str) -> str | None:
        """The format that `module` is given, unless it is excluded."""
        return next((name for pattern, name in self.by_pattern if _matches(pattern, module)), self.default)

    def unmatched(self, modules: Collection[str]) -> list[str]:
        """The patterns that match none of `modules`."""
        return [
            pattern
            for pattern in self.patterns
            if not any(_matches(pattern, module, or_parent=pattern in self.excluded) for module in modules)
        ]


def _matches(pattern: str, module: str, *, or_parent: bool = False) -> bool:
    parent, _, last = module.rpartition(".")
    names = [module, f"{parent}.{_FUSED_NAMES[last]}"] if last in _FUSED_NAMES else [module]
    if pattern.startswith("re:"):
        return any(re.search(pattern[3:], name) for name in names)
    glob = pattern.replace("language_model.", "", 1)
    globs = (glob, f"{glob}.*") if or_parent else (glob,)
    return any(fnmatchcase(name + end, glob) for name in names for end in ("", ".weight") for glob in globs)


def read_online_quant(settings: Mapping[str, Any]) -> OnlineQuantConfig:
    """Raises a ConfigError that names the key, the format or the pattern that cannot be used."""
    for key in settings:
        if key not in _KEYS:
            raise ConfigError(f"unknown setting 'online_quant_config.{key}'{hint(str(key), _KEYS)}")
    default, layers, excluded = (settings.get(key) for key in _KEYS)
    if not isinstance(layers, Mapping | None):
        raise ConfigError("online_quant_config.layer_quant_config must map patterns to formats")
    if excluded is None or isinstance(excluded, str):
        excluded = [excluded] if excluded else []
    if not isinstance(excluded, list | tuple):
        raise ConfigError("online_quant_config.exclude_layer must be a pattern, or a list of them")
    return OnlineQuantConfig(
        None if default in (None, "") else _format("global_quant_config", default),
        tuple(
            (_pattern("layer_quant_config", pattern), _format("layer_quant_config", name))
            for pattern, name in (layers or {}).items()
        ),
        tuple(sorted({_pattern("exclude_layer", pattern) for pattern in excluded})),
    )


def _format(key: str, name: Any) -> str:
    if format := _FORMAT_NAMES.get(str(name).strip().lower()):
        return format
    raise ConfigError(
        f"online_quant_config.{key}: atomlike lacks the format {name!r:.60}; "
        f"supported: {', '.join(_FORMAT_NAMES)}"
    )


def _pattern(key: str, pattern: Any) -> str:
    if not isinstance(pattern, str):
        raise ConfigError(f"online_quant_config.{key}: the pattern {pattern!r:.60} is not text")
    try:
        re.compile(pattern[3:] if pattern.startswith("re:") else "")
    except re.error as error:
        raise ConfigError(f"online_quant_config.{key}: {pattern!r:.60} is not valid: {error}") from None
    return pattern
