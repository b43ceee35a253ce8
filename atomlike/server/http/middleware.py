"""Checks that run ahead of routing, so that no route can be added without them.

All are pure ASGI middleware, and none wraps `send` in a coroutine, which every streamed token would pay for.
"""

from collections.abc import Awaitable, Callable, Collection, Container

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from atomlike.errors import RequestError
from atomlike.server.http.auth import Keys
from atomlike.server.http.limits import MAX_BODY_BYTES, too_large
from atomlike.server.http.origins import check_origin
from atomlike.server.http.request_log import REQUEST_ID_HEADER, REQUEST_LOG, RequestLog
from atomlike.server.http.responses import BODY_READ, error_response

CALLER = "atomlike.caller"  # This key of the ASGI scope holds the result of `Keys.caller`.


class RequestIdMiddleware:
    """Gives a request its `RequestLog`, returns its id with the reply, and reports an error status."""

    def __init__(self, app: ASGIApp, on_error_status: Callable[[Scope, int], None]) -> None:
        self._app = app
        self._on_error_status = on_error_status

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        log = scope[REQUEST_LOG] = RequestLog(Headers(scope=scope).get(REQUEST_ID_HEADER, ""))

        def send_with_id(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                message["headers"] = [
                    *message.get("headers", ()),
                    (REQUEST_ID_HEADER.encode(), log.id.encode()),
                ]
                if message["status"] >= 400:
                    self._on_error_status(scope, message["status"])
            return send(message)

        await self._app(scope, receive, send_with_id)


class OriginMiddleware:
    """Answers 403 if another site's page asks for a change of state, on any path but `any_origin_paths`.

    CORS alone would only hide the reply, because a browser sends a plain POST without asking first.
    """

    def __init__(self, app: ASGIApp, allowed: Collection[str], any_origin_paths: Container[str]) -> None:
        self._app = app
        self._allowed = allowed
        self._any_origin_paths = any_origin_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope.get("method", "GET") not in ("GET", "HEAD") and scope["path"] not in self._any_origin_paths:
            headers = Headers(scope=scope)
            try:
                check_origin(headers.get("origin"), headers.get("host"), self._allowed)
            except RequestError as error:
                app = error_response(scope, error)
        await app(scope, receive, send)


class ApiKeyMiddleware:
    """Answers 401 to a request that has no valid key, unless its path is open or in `optional_paths`."""

    def __init__(self, app: ASGIApp, keys: Keys, optional_paths: Container[str]) -> None:
        self._app = app
        self._keys = keys
        self._optional_paths = optional_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] != "lifespan":
            try:
                scope[CALLER] = self._keys.caller(scope["path"], Headers(scope=scope))
            except RequestError as error:
                scope[CALLER] = ""
                if scope["path"] not in self._optional_paths:
                    app = error_response(scope, error)
        await app(scope, receive, send)


class BodyLimitMiddleware:
    """Answers 413 to a body over the limit: at once if its length is declared, or else as it is read."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        received = 0

        async def receive_within_limit() -> Message:
            nonlocal received
            message = await receive()
            if not message.get("more_body"):
                scope[BODY_READ] = True
            before, received = received, received + len(message.get("body", b""))
            if before <= MAX_BODY_BYTES < received:  # Raise only once, so that the rest can be discarded.
                raise too_large()
            return message

        declared = Headers(scope=scope).get("content-length", "")
        if declared.isdecimal() and int(declared) > MAX_BODY_BYTES:
            await error_response(scope, too_large())(scope, receive, send)
        else:
            await self._app(scope, receive_within_limit, send)
