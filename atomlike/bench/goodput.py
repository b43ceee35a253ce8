"""Reads the latency limits that a request must meet in order to count towards goodput."""

import math
from collections.abc import Iterable

from atomlike.deploy.document import YamlValue
from atomlike.errors import ConfigError, hint

_NAMES = ("ttft", "tpot", "e2el")


def parse_limits(words: Iterable[str]) -> dict[str, float]:
    """Milliseconds by latency, from pairs such as `ttft:200`. A word may hold several pairs."""
    limits: dict[str, float] = {}
    for pair in " ".join(words).replace(",", " ").split():
        name, _, value = pair.lower().partition(":")
        if name not in _NAMES:
            raise ConfigError(f"goodput has no latency {name!r}{hint(name, _NAMES)}")
        if name in limits:
            raise ConfigError(f"goodput has two limits for {name}")
        try:
            limits[name] = float(value)
        except ValueError:
            limits[name] = math.nan
        if not 0 <= limits[name] < math.inf:
            raise ConfigError(f"goodput takes a number of milliseconds, as in {name}:200, and not {pair!r}")
    return limits


def read_limits(place: YamlValue) -> dict[str, float]:
    """A cell may give them as on the command line, or as a mapping."""
    if isinstance(place.plain(), dict):
        words = [f"{name}:{value.text()}" for name, value in place.entries().items()]
    else:
        words = place.read(list[str])
    with place.blamed():
        return parse_limits(words)
