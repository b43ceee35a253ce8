"""The types of the table's rows. A name with a dot is a key of a JSON setting, as in vLLM's dotted flags."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from atomlike.errors import ConfigError


@dataclass(frozen=True)
class Keep:
    """The setting is ours, and is passed on as it is."""


@dataclass(frozen=True)
class Same:
    """The setting is one of ours under another name."""

    name: str


@dataclass(frozen=True)
class Sets:
    """The setting stands for these of ours, or for nothing if it asks for what happens anyway."""

    settings: Mapping[str, Any]


@dataclass(frozen=True)
class Ignored:
    """The setting is accepted with a notice. It must neither change results nor restrict a server."""

    reason: str


@dataclass(frozen=True)
class Absent:
    """The setting is refused, because atomlike lacks this feature."""

    feature: str
    instead: str = ""


@dataclass(frozen=True)
class Rewrite:
    """`decide` gets the value and the other settings, under both their names, and returns the effect."""

    meaning: str
    decide: Callable[[Any, Mapping[str, Any]], "Effect"]
    refuses: tuple[Absent, ...] = ()  # These are the refusals that it may return, for the docs.


@dataclass(frozen=True)
class JsonObject:
    """The setting is a JSON object. Its keys have rules of their own, or else the effect `others`."""

    others: "Effect"


Effect = Keep | Same | Sets | Ignored | Absent | Rewrite | JsonObject


@dataclass(frozen=True)
class Rule:
    """`spellings` are names between spaces. A mark at a name's end says what follows it on a command line.

    No mark is a switch, `=` is a number, a word or JSON, `:` is text, `?` is an optional word and `+` is one
    or more. `values` gives some values, again between spaces and in lower case, another effect than `effect`.
    """

    spellings: str
    effect: Effect
    values: Mapping[str, Effect] = field(default_factory=dict)

    @cached_property
    def marks(self) -> dict[str, str]:
        """Each name, in snake case, with its mark."""
        return dict(re.findall(r"([\w.]+)([=:?+]?)", self.spellings.replace("-", "_")))

    def listed(self, value: Any) -> Effect | None:
        """The effect that `values` gives to this value, if any."""
        word = str(value).lower().removeprefix("torch.")  # A keyword may be a dtype, such as torch.half.
        return next((effect for words, effect in self.values.items() if word in words.split()), None)


def read_object(name: str, value: Any) -> dict[str, Any]:
    """A setting that is a JSON object, which may still be text. Null is the same as an empty one."""
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{name} is not valid JSON: {error}") from None
    if not isinstance(value, Mapping | None):
        raise ConfigError(f"{name} must be a JSON object")
    return dict(value or {})
