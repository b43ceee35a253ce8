"""The FastAPI app that both the server and the router are built on.

A whole service looks like this:

    async def complete(request: RawRequest) -> Response | None:
        body = msgspec.json.decode(b"".join(request.chunks), type=CompletionRequest)
        if not body.stream:
            return json_response(CompletionResponse(...))
        await request.events.start()
        await request.events.write(b"data: {...}\\n\\n")
        await request.events.end(b"data: [DONE]\\n\\n")
        return None

    app = HttpApp("server", keys)
    operation = Operation("POST", "/v1/completions", "Continue a text", CompletionRequest, CompletionResponse)
    app.add_raw_route(operation, complete)

    signals = stop_signals()
    async with listening(app, sock):
        await signals.get()
        app.draining = True
        await first_of(app.wait_until_idle(), asyncio.sleep(drain_timeout), signals.get())

A request gets its id, passes CORS, any middleware given to `app.add_middleware`, the origin and key checks
and the body limit, and is then routed. Every reply returns the same way, streams and errors too.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any

from fastapi import FastAPI
from fastapi.openapi.docs import get_swagger_ui_html
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from atomlike.errors import EngineError, RequestError
from atomlike.server.http.auth import DOCS_PATH, Keys
from atomlike.server.http.errors import error_event, internal_error
from atomlike.server.http.limits import MAX_BUFFERED_BYTES
from atomlike.server.http.metrics import HttpMetrics
from atomlike.server.http.middleware import (
    CALLER,
    ApiKeyMiddleware,
    BodyLimitMiddleware,
    OriginMiddleware,
    RequestIdMiddleware,
)
from atomlike.server.http.openapi import Operation, add_operations
from atomlike.server.http.origins import read_origins
from atomlike.server.http.process import first_of
from atomlike.server.http.request import BodyBudget, RawRequest
from atomlike.server.http.request_log import REQUEST_ID_HEADER, REQUEST_LOG, RequestLog
from atomlike.server.http.responses import error_response, json_response
from atomlike.version import package_version

# A handler returns its reply, or None if it has answered through `request.events`. To refuse a request it
# raises `RequestError`, or `EngineError` for a 503. After `events.start`, an error must be sent as an event.
Handler = Callable[[RawRequest], Coroutine[Any, Any, Response | None]]

_CLIENT_CLOSED_REQUEST = 499  # This is nginx's status for a client that left. Only middleware ever sees it.


class HttpApp(FastAPI):
    """A FastAPI app with API keys, limits, errors in OpenAI's format, draining, /docs and /openapi.json.

    `name` is "server" or "router", for messages. A large request gets a 429 while the bodies that have not
    been released take up more than `max_buffered_bytes`. CORS is off unless there are `allowed_origins`.
    """

    def __init__(
        self,
        name: str,
        keys: Keys,
        max_buffered_bytes: int = MAX_BUFFERED_BYTES,
        metrics: HttpMetrics | None = None,
        allowed_origins: Iterable[str] = (),
    ) -> None:
        # FastAPI's own /docs would fetch the schema without a key, so both routes are added below instead.
        super().__init__(title=f"atomlike {name}", version=package_version(), openapi_url=None)
        self.draining = False  # Set this to refuse new requests with a 503.
        self.num_in_flight = 0
        self.metrics = metrics or HttpMetrics(f"{name}_")
        self._name = name
        self._keys = keys
        self._budget = BodyBudget(max_buffered_bytes)
        self._operations: list[Operation] = []
        self._key_optional: set[str] = set()
        self._origins = read_origins(allowed_origins)
        self._any_origin: set[str] = set()
        self._idle = asyncio.Event()
        self.add_middleware(BodyLimitMiddleware)
        # The middleware that is added last runs first.
        self.add_middleware(ApiKeyMiddleware, keys=keys, optional_paths=self._key_optional)
        self.add_middleware(OriginMiddleware, allowed=self._origins, any_origin_paths=self._any_origin)
        for kind in (RequestError, EngineError, HTTPException, Exception):
            self.add_exception_handler(kind, _handle_error)
        self.add_control_route(Operation("GET", "/openapi.json", "This description"), self._openapi_json)
        self.add_route(DOCS_PATH, self._docs, include_in_schema=False)

    def build_middleware_stack(self) -> ASGIApp:
        # These go outside Starlette's own middleware, so that they also see the 500 for an unhandled error.
        app = super().build_middleware_stack()
        if self._origins:
            exposed = REQUEST_ID_HEADER, "retry-after"
            app = CORSMiddleware(
                app, self._origins, allow_methods=["*"], allow_headers=["*"], expose_headers=exposed
            )
        return RequestIdMiddleware(app, self._on_error_status)

    def add_raw_route(self, operation: Operation, handler: Handler) -> None:
        """Add a route that does work for clients, and whose handler parses the body itself.

        The request counts as in flight, and is refused while the app is draining. The handler is called once
        the whole body is in `request.chunks`, and is cancelled as soon as the client disconnects.
        """

        async def endpoint(scope: Scope, receive: Receive, send: Send) -> None:
            self.refuse_if_draining()
            request = RawRequest(scope, receive, send, self._budget)
            self.num_in_flight += 1
            try:
                if (response := await _run_until_disconnect(handler, request)) is not None:
                    await response(scope, receive, send)
            finally:
                request.release_body()
                self.num_in_flight -= 1
                if not self.num_in_flight:
                    self._idle.set()

        self._add(operation, _AsgiEndpoint(endpoint))

    def add_control_route(
        self, operation: Operation, handler: Callable[[Request], Awaitable[Response]]
    ) -> None:
        """Add a route such as /metrics, which takes no body and still answers while the app is draining."""
        self._add(operation, handler)

    def _add(self, operation: Operation, endpoint: Callable[..., Any]) -> None:
        self._operations.append(operation)
        if not operation.needs_key:
            self._key_optional.add(operation.path)
        if operation.any_origin:
            self._any_origin.add(operation.path)
        self.router.routes.append(Route(operation.path, endpoint, methods=[operation.method]))
        self.openapi_schema = None

    def is_trusted(self, request: Request) -> bool:
        """Whether a request to a route that needs no key would also have been let in if it did."""
        return bool(request.scope[CALLER]) or not self._keys

    def record_refusal(self, log: RequestLog, what: str, status: int, route: str = "other") -> None:
        self.metrics.refused.labels(route, status).inc()
        reason = f": {log.refusal}" if log.refusal else ""
        log.write(f"refused {what} with {status}{reason}", logging.WARNING if status >= 500 else logging.INFO)

    def _on_error_status(self, scope: Scope, status: int) -> None:
        path, log = scope["path"], scope[REQUEST_LOG]
        what = f"{scope['method']} {path:.200}"
        if status == _CLIENT_CLOSED_REQUEST:
            if not log.has_lines:
                log.write(f"{what}: {log.seconds:.2f} s, client left")
        elif (path, status) != ("/health", 503):  # That one is an answer, and routers ask for it very often.
            # A client chooses the path, so only the app's own paths may become labels.
            routes = (each for each in self.routes if isinstance(each, Route) and each.path_regex.match(path))
            self.record_refusal(log, what, status, next((each.path_format for each in routes), "other"))

    def refuse_if_draining(self) -> None:
        if self.draining:
            raise RequestError(None, f"the {self._name} is shutting down", 503)

    async def wait_until_idle(self) -> None:
        """Wait until no request to a raw route is being read or answered."""
        while self.num_in_flight:
            self._idle.clear()
            await self._idle.wait()

    def openapi(self) -> dict[str, Any]:
        cached = self.openapi_schema
        document = super().openapi()  # This covers any ordinary FastAPI routes that have been added.
        if document is not cached:
            add_operations(document, self._operations, needs_key=bool(self._keys))
        return document

    async def _openapi_json(self, _: Request) -> Response:
        return json_response(self.openapi())

    async def _docs(self, _: Request) -> Response:
        # Swagger UI does not fetch `openapi_url` when the page contains the schema as `spec`.
        return get_swagger_ui_html(
            openapi_url="", title=self.title, swagger_ui_parameters={"spec": self.openapi()}
        )


class _AsgiEndpoint:
    """Makes Starlette pass the ASGI arguments straight to a function.

    It does that only for endpoints that are objects. For a function it adds another wrapper around `send`,
    which every streamed token would pay for.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        return self._app(scope, receive, send)


async def _run_until_disconnect(handler: Handler, request: RawRequest) -> Response | None:
    try:
        await request.read_body()
    except ClientDisconnect:
        return Response(status_code=_CLIENT_CLOSED_REQUEST)
    # The handler runs in a task of its own. Waking it for a token then resumes only its own coroutines,
    # and not those of every middleware above it.
    response: Response | None
    try:
        response, _ = await first_of(handler(request), request.wait_for_disconnect())
    except (RequestError, EngineError):
        raise
    except Exception as error:
        # If this reached uvicorn, it would close the connection, which to a router looks like a crash.
        request.log.write(f"{request.method} {request.path} failed", logging.ERROR, error)
        if not request.events.started:
            raise internal_error() from None
        if not request.events.ended:
            await request.events.end(error_event(internal_error(), request.path))
        return None
    if response is None and not request.events.started:
        return Response(status_code=_CLIENT_CLOSED_REQUEST)
    return response


async def _handle_error(request: Request, error: Exception) -> Response:
    return error_response(request.scope, error)
