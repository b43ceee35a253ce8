"""The headers that the router passes on, in each direction."""

import aiohttp

from atomlike.server.http.request import RawRequest
from atomlike.server.http.request_log import REQUEST_ID_HEADER
from atomlike.server.http.responses import JSON

_REQUEST_HEADERS = ("authorization", "x-api-key", "anthropic-version", "anthropic-beta")
_REPLY_HEADERS = (b"content-type", b"retry-after", b"www-authenticate")


def headers_for_worker(request: RawRequest) -> dict[str, str]:
    # Starlette decodes header values as Latin-1, and aiohttp encodes them as UTF-8.
    given = {name: request.headers[name] for name in _REQUEST_HEADERS if name in request.headers}
    headers = {name: value.encode("latin-1").decode(errors="ignore") for name, value in given.items()}
    return headers | {"content-type": JSON, REQUEST_ID_HEADER: request.log.id}


def headers_for_client(reply: aiohttp.ClientResponse) -> dict[str, str]:
    raw = ((name.lower(), value) for name, value in reply.raw_headers)
    return {name.decode(): value.decode("latin-1") for name, value in raw if name in _REPLY_HEADERS}
