"""Applies the table to settings that have come from a command line, from keywords or from a recipe."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from atomlike.compat.connectors import split_connectors
from atomlike.compat.rules import Absent, Effect, Ignored, JsonObject, Keep, Rewrite, Same, Sets, read_object
from atomlike.compat.table import RULES
from atomlike.errors import ConfigError

logger = logging.getLogger(__name__)


def as_flag(name: str) -> str:
    flag, dot, keys = name.partition(".")
    return f"--{flag.replace('_', '-')}{dot}{keys}"


def is_foreign(name: str, value: Any) -> bool:
    """Whether the table, and not the type of one of our own settings, must read this value."""
    rule = RULES.get(name)
    effect = (rule.listed(value) or rule.effect) if rule else Keep()
    return not isinstance(effect, Keep)


def translate(given: Mapping[str, Any], spell: Callable[[str], str] = as_flag) -> dict[str, Any]:
    """Return the settings under our names, with a line in the log for each that has no effect.

    Raises one ConfigError for all that need an absent feature. A name that the table lacks is passed on.
    `spell` writes a name as the user would.
    """
    translation = _Translation(spell)
    for name, value, source in split_connectors(given, spell):
        translation.add(name, value, source)
    return translation.finish(given)


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value in (None, "") else [value]


def _in_renamed_setting(name: str) -> str | None:
    """Our name for a key of a JSON setting that has another name here, or None for any other name."""
    holder = name
    while holder := holder.rpartition(".")[0]:
        if holder in RULES and isinstance(effect := RULES[holder].effect, Same):
            return effect.name + name.removeprefix(holder)
    return None


def _effect_of_unlisted(name: str) -> Effect:
    """A key that has no rule of its own goes by the rule of the setting that holds it."""
    while name := name.rpartition(".")[0]:
        match RULES[name].effect if name in RULES else None:
            case JsonObject(others):
                return others
            case Ignored() | Absent() as effect:
                return effect
    return Keep()


class _Translation:
    """`source` is always the name that the user wrote, before any renaming."""

    def __init__(self, spell: Callable[[str], str]) -> None:
        self._spell = spell
        self._settings: dict[str, Any] = {}  # The keys of JSON settings are still flat here, with dots.
        self._sources: dict[str, str] = {}
        self._rewrites: list[tuple[Rewrite, str, Any, str]] = []
        self._notices: dict[str, str] = {}
        self._refused: dict[Absent, list[str]] = {}

    def add(self, name: str, value: Any, source: str) -> None:
        rule = RULES.get(name)
        if renamed := _in_renamed_setting(name):
            self.add(renamed, value, source)
        elif rule is None:
            self._apply(_effect_of_unlisted(name), name, value, source)
        elif value is not None:  # As a keyword, None asks for the default.
            value = bool(value) if not rule.marks[name] and value in (0, 1) else value
            self._apply(rule.listed(value) or rule.effect, name, value, source)

    def _apply(self, effect: Effect, name: str, value: Any, source: str) -> None:
        match effect:
            case Keep():
                self._set(name, value, source)
            case Same(ours):
                self.add(ours, value, source)
            case Sets(settings) if value is not False:
                for ours, meant in settings.items():
                    self._set(ours, meant, source)
            case JsonObject():
                for key, inner in read_object(name, value).items():
                    path = f"{name}.{str(key).replace('-', '_')}"
                    self.add(path, inner, path)
            case Rewrite():
                self._rewrites.append((effect, name, value, source))
            case Ignored(reason):
                self._notices[self._written(name, value, source)] = reason
            case Absent() if value is not False and value not in (None, "", {}):
                self._refused.setdefault(effect, []).append(self._written(name, value, source))

    def _written(self, name: str, value: Any, source: str) -> str:
        """A value is quoted only where it is one of several choices, because any other may be a secret."""
        if value is False:
            return self._spell(source).replace("--", "--no-", 1)
        is_choice = name in RULES and RULES[name].values and value is not True
        return self._spell(source) + (f" {repr(str(value))[1:-1]:.60}" if is_choice else "")

    def _set(self, name: str, value: Any, source: str) -> None:
        if name in ("online_quant_config", "kv_offload_config"):  # Other flags set their keys too.
            for key, inner in read_object(name, value).items():
                self._set(f"{name}.{key}", inner, source)
            return
        if name == "kv_offload_config.lmcache" and isinstance(value, Mapping):  # Even {} turns the tier on.
            for key, inner in value.items():
                self._set(f"{name}.{key}", inner, source)
            value = {}
        if name == "online_quant_config.exclude_layer" and name in self._settings:
            value = [*_as_list(self._settings.pop(name)), *_as_list(value)]
        if name in self._settings and self._settings[name] != value:
            first, second = self._spell(self._sources[name]), self._spell(source)
            raise ConfigError(f"{first} and {second} give {name} different values")
        self._settings[name], self._sources[name] = value, source

    def finish(self, given: Mapping[str, Any]) -> dict[str, Any]:
        # A rewrite may depend on a setting whose own rewrite comes later.
        rewritten = {name: value for _, name, value, _ in self._rewrites}
        for rewrite, name, value, source in self._rewrites:
            try:
                effect = rewrite.decide(value, {**given, **rewritten, **self._settings})
            except ConfigError as error:
                raise ConfigError(f"{self._spell(source)}: {error}") from None
            self._apply(effect, name, value, source)
        if self._refused:
            causes = (
                f"{', '.join(sources)}: atomlike lacks {absent.feature}. {absent.instead}".strip()
                for absent, sources in self._refused.items()
            )
            raise ConfigError(" ".join([*causes, "See docs/migrating.md."]))
        for source, reason in self._notices.items():
            logger.warning("%s has no effect: %s", source, reason)
        return self._nested()

    def _nested(self) -> dict[str, Any]:
        nested: dict[str, Any] = {}
        for name in sorted(self._settings, key=lambda name: name.count(".")):
            *outer, last = name.split(".")
            place = nested
            for key in outer:
                place[key] = read_object(key, place.get(key) or {})
                place = place[key]
            place[last] = self._settings[name]
        return nested
