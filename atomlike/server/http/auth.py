"""API keys."""

import base64
import hashlib
from collections.abc import Iterable, Mapping

from atomlike.errors import RequestError

OPEN_PATHS = frozenset({"/health", "/metrics"})
DOCS_PATH = "/docs"


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()


class Keys:
    """The API keys that a service accepts. If there are none, it accepts every request."""

    def __init__(self, keys: Iterable[str] = ()) -> None:
        # Only digests are compared, so the time that a comparison takes says nothing about a key.
        self._digests = frozenset(map(_digest, keys))

    def __bool__(self) -> bool:
        return bool(self._digests)

    def caller(self, path: str, headers: Mapping[str, str]) -> str:
        """Check a request's key, and return an opaque name for its holder, or "" if no key is needed.

        `headers` must ignore case. Every name that is not empty has the same length.
        """
        if not self._digests or path in OPEN_PATHS:
            return ""
        scheme, _, credentials = headers.get("authorization", "").partition(" ")
        offered = _offered_keys(headers)
        # Headers are decoded as Latin-1, which is what some clients send. Others send UTF-8.
        offered += [key.encode("latin-1").decode(errors="surrogateescape") for key in offered]
        # A browser cannot send either header when it opens a page, but it can ask its user for a password.
        # It then repeats that password by itself, even for another site's forms, so no other route takes it.
        if path == DOCS_PATH and scheme.lower() == "basic":
            offered.append(_basic_password(credentials))
        for key in offered:
            if (digest := _digest(key.strip())) in self._digests:
                return digest
        raise RequestError(
            None, "a valid API key is needed, as `Authorization: Bearer KEY` or `x-api-key`", 401
        )


def offered_keys_digest(headers: Mapping[str, str]) -> str:
    """Name a caller by keys that only another service can check. The same key gives the same name."""
    return _digest("\n".join(sorted({key.strip() for key in _offered_keys(headers)} - {""})))


def _offered_keys(headers: Mapping[str, str]) -> list[str]:
    scheme, _, credentials = headers.get("authorization", "").partition(" ")
    return [credentials if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]


def _basic_password(credentials: str) -> str:
    try:
        return base64.b64decode(credentials).decode().partition(":")[2]
    except ValueError:
        return ""
