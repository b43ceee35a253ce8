"""The routes that change a server's state. They exist only with --enable-admin-routes."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct
from starlette.responses import Response

from atomlike.errors import EngineError, RequestError
from atomlike.frontend.async_llm import AsyncLLM
from atomlike.server.body import parse
from atomlike.server.http.app import Handler
from atomlike.server.http.errors import ErrorInfo, error_body
from atomlike.server.http.openapi import Operation
from atomlike.server.http.request import RawRequest
from atomlike.server.http.responses import json_response
from atomlike.server.routes.info import StatusResponse

_MAX_BODY_BYTES = 64 << 10


class SleepRequest(Struct):
    """As in vLLM, each field may be in the query string instead."""

    level: int | str = 1
    mode: Literal["wait", "abort"] = "wait"


class WakeUpRequest(Struct):
    tags: list[str] = []


class UpdateWeightsRequest(Struct):
    model_path: str
    load_format: Literal["auto", "safetensors"] = "auto"
    abort_all_requests: bool = False


class UpdateWeightsResponse(Struct, omit_defaults=True):
    """This has SGLang's fields, and after a failure also the `error` that every other route has."""

    success: bool
    message: str
    error: ErrorInfo | None = None


class SleepStatus(Struct):
    is_sleeping: bool


RESET_PREFIX_CACHE = Operation(
    "POST", "/reset_prefix_cache", "Forget every cached prefix", None, StatusResponse
)
FLUSH_CACHE = Operation("POST", "/flush_cache", "SGLang's name for /reset_prefix_cache", None, StatusResponse)
SLEEP = Operation("POST", "/sleep", "Free the engine's memory", SleepRequest, StatusResponse)
WAKE_UP = Operation("POST", "/wake_up", "Take the engine's memory back", WakeUpRequest, StatusResponse)
UPDATE_WEIGHTS = Operation(
    "POST", "/update_weights_from_disk", "Replace the weights", UpdateWeightsRequest, UpdateWeightsResponse
)
IS_SLEEPING = Operation("GET", "/is_sleeping", "Whether the engine is asleep", None, SleepStatus)
COMMANDS = (RESET_PREFIX_CACHE, FLUSH_CACHE, SLEEP, WAKE_UP, UPDATE_WEIGHTS)


class AdminRoutes:
    def __init__(self, llm: AsyncLLM) -> None:
        self._llm = llm

    def __iter__(self) -> Iterator[tuple[Operation, Handler]]:
        yield RESET_PREFIX_CACHE, self._reset_prefix_cache
        yield FLUSH_CACHE, self._reset_prefix_cache
        yield SLEEP, self._sleep
        yield WAKE_UP, self._wake_up
        yield UPDATE_WEIGHTS, self._update_weights
        yield IS_SLEEPING, self._is_sleeping

    async def _reset_prefix_cache(self, _: RawRequest) -> Response:
        await self._llm.reset_prefix_cache()
        return json_response(StatusResponse("ok"))

    async def _sleep(self, request: RawRequest) -> Response:
        body, query = parse(small_body(request) or b"{}", SleepRequest), request.query_params
        level = {"1": 1, "2": 2}.get(str(query.get("level", body.level)), 0)
        await self._llm.sleep(level, mode=query.get("mode", body.mode))  # type: ignore[arg-type]
        return json_response(StatusResponse("ok"))

    async def _wake_up(self, request: RawRequest) -> Response:
        body = parse(small_body(request) or b"{}", WakeUpRequest)
        await self._llm.wake_up(request.query_params.getlist("tags") + body.tags)
        return json_response(StatusResponse("ok"))

    async def _is_sleeping(self, _: RawRequest) -> Response:
        return json_response(SleepStatus(await self._llm.is_sleeping()))

    async def _update_weights(self, request: RawRequest) -> Response:
        body = parse(small_body(request), UpdateWeightsRequest)
        try:
            await self._llm.update_weights(
                body.model_path, mode="abort" if body.abort_all_requests else "wait"
            )
        except (RequestError, EngineError) as error:
            failure = error if isinstance(error, RequestError) else RequestError(None, str(error), 503)
            request.log.refusal, info = str(failure), ErrorInfo(**error_body(failure)["error"])
            return json_response(UpdateWeightsResponse(False, str(failure), info), failure.status)
        return json_response(UpdateWeightsResponse(True, "the weights have been updated"))


def small_body(request: RawRequest) -> bytes:
    """These bodies are parsed on the event loop, so a large one is refused."""
    if request.body_size > _MAX_BODY_BYTES:
        raise RequestError("body", f"is larger than {_MAX_BODY_BYTES >> 10} KiB", 413)
    return b"".join(request.chunks)
