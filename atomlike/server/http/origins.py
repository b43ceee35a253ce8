"""Which web pages may use a service. A browser names the page that sends a request in the Origin header."""

import re
from collections.abc import Collection, Iterable

import msgspec

from atomlike.errors import ConfigError, RequestError

ORIGINS_FLAG_HELP = "web origins that may call the API, or *; default: none, so CORS is off"
_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://(\[[0-9a-f:.]+\]|[\w.-]+)(:\d+)?", re.ASCII)
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


def read_origins(texts: Iterable[str]) -> list[str]:
    """Return the values of --allowed-origins as a browser would write them. One may be vLLM's JSON list."""
    origins = []
    for text in texts:
        try:
            origins += msgspec.json.decode(text, type=list[str])
        except (msgspec.DecodeError, UnicodeError):
            origins.append(text)
    return list(map(_read_origin, origins))


def _read_origin(text: str) -> str:
    origin = text.strip().lower().removesuffix("/")
    if origin != "*" and not _ORIGIN.fullmatch(origin):
        raise ConfigError(
            f"--allowed-origins {text!r} is not an origin; expected *, or one such as https://example.com:3000"
        )
    return origin.removesuffix(_DEFAULT_PORTS.get(origin.partition(":")[0], ""))


def check_origin(origin: str | None, host: str | None, allowed: Collection[str]) -> None:
    """Refuse a page that is neither the service's own nor allowed by name, so `*` does not count here."""
    if origin is not None and origin.partition("://")[2] != host and origin not in allowed:
        raise RequestError(
            "Origin", "a page of another site may not use this route, unless --allowed-origins names it", 403
        )
