"""JSON replies, error replies and server-sent event streams."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Mapping
from typing import Any

import msgspec
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from atomlike.errors import EngineError, RequestError
from atomlike.server.http.auth import DOCS_PATH
from atomlike.server.http.errors import error_body, internal_error, loggable
from atomlike.server.http.request_log import REQUEST_LOG

JSON = "application/json"
EVENT_STREAM = "text/event-stream"
BODY_READ = "atomlike.body_read"  # This key of the ASGI scope is set once the whole request body has arrived.

_LINGER_SECONDS = 10
_SILENCE_SECONDS = 0.5
_ERROR_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    408: {"connection": "close"},
    429: {"retry-after": "1"},
    503: {"retry-after": "1"},
}
_ASK_FOR_PASSWORD = {"www-authenticate": 'Basic realm="Give the API key as the password", charset="UTF-8"'}
_STREAM_HEADERS = {
    "content-type": f"{EVENT_STREAM}; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # This tells nginx not to buffer the stream.
}


def json_response(content: Any, status: int = 200) -> Response:
    """Encode `content` with msgspec, unless it is bytes, which must be JSON already."""
    body = content if isinstance(content, bytes) else msgspec.json.encode(content)
    return Response(body, status, media_type=JSON)


def error_response(scope: Scope, error: Exception) -> Response:
    """Return the reply to a request that failed with `error`. An unexpected error's text is not shown."""
    path, headers = scope["path"], None
    if isinstance(error, HTTPException):  # Routing raises these for an unknown path or method.
        headers = error.headers
        error = RequestError(None, f"{scope['method']} {path[:200]}: {error.detail}", error.status_code)
    elif isinstance(error, EngineError):
        error = RequestError(None, str(error), 503)
    elif not isinstance(error, RequestError):
        error = internal_error()
    elif error.status == 401 and path == DOCS_PATH:
        headers = _ASK_FOR_PASSWORD
    scope[REQUEST_LOG].refusal = loggable(error)
    body = msgspec.json.encode(error_body(error, path))
    return _LingeringResponse(body, error.status, headers or _ERROR_HEADERS.get(error.status), JSON)


class _LingeringResponse(Response):
    """A reply that is sent at once, but ends only when the rest of the request has arrived or has stalled.

    Closing a socket that has unread data resets the connection. A client that was still sending its body
    would then see the reset instead of this reply.
    """

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        await send({"type": "http.response.body", "body": self.body, "more_body": True})
        deadline, more = time.monotonic() + _LINGER_SECONDS, not scope.get(BODY_READ)
        with contextlib.suppress(TimeoutError):
            while more and time.monotonic() < deadline:
                with contextlib.suppress(RequestError):  # The discarded body may pass the size limit.
                    more = (await asyncio.wait_for(receive(), _SILENCE_SECONDS)).get("more_body", False)
        await send({"type": "http.response.body", "body": b""})


class EventStream:
    """A reply of server-sent events. Call `start`, then `write` any number of times, and then `end`.

    The handler pushes events, where Starlette's `StreamingResponse` would pull them from a generator. So
    several tasks can write to one stream, and the handler can still answer with an error before `start`.
    """

    def __init__(self, send: Send) -> None:
        self.started = self.ended = False
        self._send = send

    async def start(self, headers: Mapping[str, str] | None = None) -> None:
        """Send the status 200 and the headers. The names in `headers` must be in lower case."""
        raw_headers = Headers({**_STREAM_HEADERS, **(headers or {})}).raw
        await self._send({"type": "http.response.start", "status": 200, "headers": raw_headers})
        self.started = True

    def write(self, events: bytes) -> Awaitable[None]:
        """Send events that are already framed. Awaiting the result blocks while the client is not reading."""
        # This runs for every token, so it returns the awaitable instead of wrapping it in another coroutine.
        return self._send({"type": "http.response.body", "body": events, "more_body": True})

    async def end(self, events: bytes = b"") -> None:
        """Send the last events. The handler is cancelled at its next `await`, so it should return now."""
        await self._send({"type": "http.response.body", "body": events})
        self.ended = True
