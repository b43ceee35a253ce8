"""The HTTP application: the key check, the route table and the routes that take no body."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from atomlike.config import EngineConfig
from atomlike.errors import EngineError, RequestError
from atomlike.frontend.engine_client import EngineClient
from atomlike.frontend.input_processor import InputProcessor
from atomlike.server import openapi
from atomlike.server.handler import GenerationHandler, until_disconnect
from atomlike.server.http.auth import Keys
from atomlike.server.http.errors import error_body
from atomlike.server.preprocess_pool import PreprocessPool
from atomlike.server.preprocess_process import PreprocessArgs
from atomlike.server.routes import ROUTES
from atomlike.server.settings import ServerConfig

_LINGER_SECONDS, _SILENCE_SECONDS = 10, 0.5
_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "1"}}


def _json(content: Any) -> Response:
    return Response(msgspec.json.encode(content), media_type="application/json")


class _ErrorReply(Response):
    """Closing a socket that has unread data resets it, and a client that is still sending would never see
    why. So the reply is ended only once the rest of the body has come, or has stopped coming."""

    media_type = "application/json"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        await send({"type": "http.response.body", "body": self.body, "more_body": True})
        deadline, more = time.monotonic() + _LINGER_SECONDS, not scope.get("body_read")
        with contextlib.suppress(TimeoutError):
            while more and time.monotonic() < deadline:
                more = (await asyncio.wait_for(receive(), _SILENCE_SECONDS)).get("more_body", False)
        await send({"type": "http.response.body", "body": b""})


def _refusal(request: Request, error: Exception) -> Response:
    path, headers = request.scope["path"], None
    if isinstance(error, HTTPException):
        headers = error.headers
        error = RequestError(None, f"{request.method} {path}: {error.detail}", error.status_code)
    elif isinstance(error, EngineError):
        error = RequestError(None, str(error), 503)
    elif not isinstance(error, RequestError):
        error = RequestError(None, "internal error; the server's log has the cause", 500)
    body = msgspec.json.encode(error_body(error, path))
    return _ErrorReply(body, error.status, headers or _ERROR_HEADERS.get(error.status))


async def _on_error(request: Request, error: Exception) -> Response:
    return _refusal(request, error)


class _Raw:
    """Starlette hands a function a Request, and any other callable the ASGI arguments."""

    def __init__(self, app: Callable[[Scope, Receive, Send], Awaitable[None]]) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)


class App:
    def __init__(
        self,
        engine: EngineClient,
        inputs: InputProcessor,
        config: EngineConfig,
        settings: ServerConfig,
        keys: Keys,
    ) -> None:
        self.model = settings.served_model_name or config.model
        self.draining = False
        self._engine = engine
        self._inputs = inputs
        self._config = config
        self._keys = keys
        self._created = int(time.time())
        self._in_flight = 0
        self._quiet = asyncio.Event()
        inputs.vocab_size, inputs.max_model_len = engine.info.vocab_size, engine.info.max_model_len
        located = msgspec.structs.replace(config, model=str(inputs.folder or config.model))
        self._pool = PreprocessPool(
            inputs, PreprocessArgs(located, settings, inputs.vocab_size, inputs.max_model_len)
        )
        self._plain: dict[str, tuple[str, Callable[[Request], Awaitable[Response]]]] = {
            "/health": ("GET", self._health),
            "/metrics": ("GET", self._metrics),
            "/v1/models": ("GET", self._models),
            "/server_info": ("GET", self._server_info),
            "/kv_transfer_info": ("GET", self._kv_transfer_info),
            "/openapi.json": ("GET", self._openapi),
            "/start_profile": ("POST", self._start_profile),
            "/stop_profile": ("POST", self._stop_profile),
        }
        routes = [Route(path, _Raw(self._with_body), methods=["POST"]) for path in ROUTES]
        routes += [Route(path, handler, methods=[method]) for path, (method, handler) in self._plain.items()]
        kinds = (RequestError, EngineError, HTTPException, Exception)
        self._router = Starlette(routes=routes, exception_handlers=dict.fromkeys(kinds, _on_error))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """The key is checked ahead of routing, so no route can be added without it."""
        try:
            scope["caller"] = self._keys.caller(scope["path"], Headers(scope=scope))
        except RequestError as error:
            await _refusal(Request(scope), error)(scope, receive, send)
        else:
            # Starlette wraps `send` three times, which every token would pay for.
            await self._router({**scope, "bare_send": send}, receive, send)

    async def quiet(self) -> None:
        """Wait until no request is being read, prepared or answered."""
        while self._in_flight:
            self._quiet.clear()
            await self._quiet.wait()

    def close(self) -> None:
        self._pool.close()

    async def _with_body(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self.draining:
            raise RequestError(None, "the server is shutting down", 503)
        request = Request(scope, receive)
        self._in_flight += 1
        body: list[bytes] = []
        try:
            body = await self._pool.read(request.stream(), request.headers.get("content-length", ""))
            scope["body_read"] = True
            await until_disconnect(receive, self._answer(body, scope, receive, send))
        except ClientDisconnect:
            pass
        finally:
            self._pool.release(body)
            self._in_flight -= 1
            self._quiet.set()

    async def _answer(self, body: list[bytes], scope: Scope, receive: Receive, send: Send) -> None:
        prepared = await self._pool.prepare(scope["path"], body)
        self._pool.release(body)
        kind = ROUTES[scope["path"]].reply
        if isinstance(prepared, bytes):
            response: Response | None = Response(prepared, media_type="application/json")
        elif prepared.model in ("", self.model, self._config.model) and kind is not None:
            response = await GenerationHandler(self._engine, self._inputs.tokenizer, prepared).run(
                kind, self.model, scope["caller"], scope["bare_send"]
            )
        else:
            raise RequestError(
                "model", f"{prepared.model[:200]!r} is not served here; {self.model!r} is", 404
            )
        if response is not None:
            await response(scope, receive, send)

    async def _health(self, _: Request) -> Response:
        """200 while the engine makes progress or has nothing to do"""
        if problem := "the server is shutting down" if self.draining else self._engine.health():
            raise RequestError(None, problem, 503)
        # A router has to know that token ids are this server's only output.
        return _json({"status": "ok"} if self._inputs.tokenizer else {"status": "ok", "tokenizer": False})

    async def _metrics(self, _: Request) -> Response:
        """Prometheus metrics"""
        return Response(await self._engine.metrics(), media_type=CONTENT_TYPE_LATEST)

    async def _models(self, _: Request) -> Response:
        """The model that is served"""
        model = {"id": self.model, "object": "model", "created": self._created, "owned_by": "atomlike"}
        return _json({"object": "list", "data": [model | {"max_model_len": self._engine.info.max_model_len}]})

    async def _server_info(self, _: Request) -> Response:
        """The settings in force, each op's back end, and whether mono decode is on"""
        config, info = self._config, msgspec.structs.asdict(self._engine.info)
        hidden = ("groups", "max_num_seqs", "async_scheduling")
        return _json(
            {
                "version": openapi.package_version(),
                "model_id": config.model,
                "served_model_name": self.model,
                **self._layout(),
                **{name: value for name, value in info.items() if name not in hidden},
                "tool_call_parser": self._inputs.tool_format,
                "reasoning_parser": self._inputs.reasoning_format,
                "config": config,
            }
        )

    async def _kv_transfer_info(self, _: Request) -> Response:
        """This server's P/D role; `kv_role` is null if it has none"""
        return _json({**self._layout(), "handshake_port": None, **(self._engine.transfer_info or {})})

    def _layout(self) -> dict[str, Any]:
        config = self._config
        return {
            "tp_size": config.tensor_parallel_size,
            "pp_size": config.pipeline_parallel_size,
            "dp_size": config.data_parallel_size,
            "dcp_size": config.decode_context_parallel_size,
            "kv_role": config.kv_transfer_config and config.kv_transfer_config.kv_role,
        }

    async def _openapi(self, _: Request) -> Response:
        """This description"""
        return _json(
            openapi.describe({path: (m, handler.__doc__ or "") for path, (m, handler) in self._plain.items()})
        )

    async def _start_profile(self, _: Request) -> Response:
        """Start a trace on every rank; needs --torch-profiler-dir"""
        await self._engine.start_profile()
        return _json({"status": "ok"})

    async def _stop_profile(self, _: Request) -> Response:
        """Write the traces, and list their paths"""
        return _json({"status": "ok", "traces": await self._engine.stop_profile()})
