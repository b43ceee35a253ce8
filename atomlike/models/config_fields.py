"""Typed access to config.json, with errors that name the key."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from atomlike.errors import ConfigError

_MAX_LAYERS = 4096  # so that a typo in --hf-overrides gives an error instead of a hang


class ConfigFields:
    """One object in config.json. A key that is absent or null takes the default, or else is an error.

    A key that has several spellings is passed as "one|other", and the first that is set wins.
    """

    def __init__(self, values: Mapping[str, Any], path: str = "", file: str = "config.json") -> None:
        self.values, self.path, self.file = values, path, file

    def get(self, key: str, default: Any = None) -> Any:
        found = (self.values.get(name) for name in key.split("|"))
        return next((value for value in found if value is not None), default)

    def refuse(self, key: str, expected: str) -> NoReturn:
        """Raises a ConfigError that shows the key's value and what is supported instead."""
        names = key.split("|")
        name = next((name for name in names if self.get(name) is not None), names[0])
        found = "is missing" if self.get(name) is None else f"is {json.dumps(self.get(name), default=str)}"
        raise ConfigError(f"{self.file}: {self.path}{name} {found}; supported: {expected}")

    def size(self, key: str, default: int | None = None, minimum: int = 1) -> int:
        value = self.get(key, default)
        if type(value) is not int or not minimum <= value < 2**31:
            self.refuse(key, f"a whole number, {minimum} or more")
        return value

    def number(self, key: str, default: float | None = None, above: float = 0.0) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not above < value < math.inf:
            self.refuse(key, "a number" if above == -math.inf else f"a number above {above:g}")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        """A null counts as false whatever the default is, as it does in `transformers`."""
        stated = any(name in self.values for name in key.split("|"))
        return bool(self.one_of(key, False, True)) if stated else default

    def one_of(self, key: str, *choices: Any) -> Any:
        """Returns the key's value, and refuses any but `choices`. The first choice is the default."""
        value = self.get(key, choices[0])
        if value not in choices:
            self.refuse(key, ", ".join(json.dumps(choice) for choice in choices))
        return value

    def items(self, key: str, kind: type) -> list[Any]:
        value = self.get(key, [])
        if not isinstance(value, list | tuple) or not all(isinstance(item, kind) for item in value):
            self.refuse(key, f"a list of {kind.__name__}")
        return list(value)

    def section(self, key: str) -> "ConfigFields":
        value = self.get(key, {})
        if not isinstance(value, Mapping):
            self.refuse(key, "an object")
        name = next((name for name in key.split("|") if self.get(name) is not None), key)
        return ConfigFields(value, f"{self.path}{name}.", self.file)

    def with_defaults(self, **defaults: Any) -> "ConfigFields":
        """Returns a copy with defaults for the keys that are absent. A key that is null stays null."""
        return ConfigFields({**defaults, **self.values}, self.path, self.file)

    def with_values(self, **values: Any) -> "ConfigFields":
        return ConfigFields({**self.values, **values}, self.path, self.file)

    def without(self, *keys: str) -> "ConfigFields":
        """Returns a copy without keys that a family has read, and to which the helpers give another sense."""
        kept = {key: value for key, value in self.values.items() if key not in keys}
        return ConfigFields(kept, self.path, self.file)

    @property
    def layers(self) -> range:
        if self.size("num_hidden_layers") > _MAX_LAYERS:
            self.refuse("num_hidden_layers", f"at most {_MAX_LAYERS}")
        return range(self.size("num_hidden_layers"))

    def per_layer(self, key: str, default: Sequence[str], *choices: str) -> Sequence[str]:
        """Reads a list that has one of `choices` for each layer."""
        kinds = (self.items(key, str) or default)[: len(self.layers)]
        if len(kinds) < len(self.layers) or not set(kinds) <= set(choices):
            self.refuse(key, f"one of {', '.join(choices)} for each of {len(self.layers)} layers")
        return kinds

    def layer_flags(self, key: str, default: Sequence[bool]) -> list[bool]:
        """Reads a list that has 0 or 1 for each layer, as `default` has."""
        flags = (self.items(key, int) or default)[: len(default)]
        if len(flags) < len(default) or not set(flags) <= {0, 1}:
            self.refuse(key, f"0 or 1 for each of {len(default)} layers")
        return list(map(bool, flags))
