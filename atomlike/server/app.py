"""The server's FastAPI app: the routes in `ROUTES`, and the control routes, which take no body."""

import time
from typing import Any

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import Request
from starlette.responses import Response

from atomlike.frontend.serving_llm import ServingLLM
from atomlike.server.handler import GenerationHandler
from atomlike.server.http.app import HttpApp
from atomlike.server.http.auth import Keys
from atomlike.server.http.limits import MAX_BODY_BYTES
from atomlike.server.http.openapi import Operation
from atomlike.server.http.request import RawRequest
from atomlike.server.http.responses import json_response
from atomlike.server.preprocess_pool import PreprocessPool
from atomlike.server.preprocess_process import PreprocessArgs
from atomlike.server.routes import ROUTES
from atomlike.server.routes.info import (
    HealthResponse,
    KVTransferInfo,
    ModelCard,
    ModelList,
    ServerInfo,
    StartProfileResponse,
    StopProfileResponse,
)
from atomlike.server.settings import ServerConfig

# This bounds the bodies that are still arriving or are waiting for the preprocess pool.
MAX_BUFFERED_BYTES = 16 * MAX_BODY_BYTES


class ServerApp(HttpApp):
    """Serves an engine that has already started. Call `close` to end the preprocess pool's processes."""

    def __init__(self, llm: ServingLLM, settings: ServerConfig, keys: Keys) -> None:
        super().__init__("server", keys, MAX_BUFFERED_BYTES)
        config = llm.config
        self.model = settings.served_model_name or config.model
        self._llm = llm
        self._created = int(time.time())
        # With the local folder as the model, the pool's processes need not ask the hub for it again.
        local_config = msgspec.structs.replace(config, model=str(llm.bundle.folder or config.model))
        args = PreprocessArgs(local_config, settings, llm.info, model_names=(self.model, config.model))
        self._pool = PreprocessPool(llm.bundle, args)

        for path, route in ROUTES.items():
            self.add_raw_route(route.operation(path), self._answer)
        for method, path, summary, response, handler in (
            (
                "GET",
                "/health",
                "200 while the engine makes progress or is idle",
                HealthResponse,
                self._health,
            ),
            ("GET", "/v1/models", "The model that is served", ModelList, self._models),
            ("GET", "/server_info", "The settings in force", ServerInfo, self._server_info),
            ("GET", "/kv_transfer_info", "This server's P/D role", KVTransferInfo, self._kv_transfer_info),
            (
                "POST",
                "/start_profile",
                "Start a trace on every rank",
                StartProfileResponse,
                self._start_profile,
            ),
            (
                "POST",
                "/stop_profile",
                "Write the traces and list them",
                StopProfileResponse,
                self._stop_profile,
            ),
        ):
            self.add_control_route(Operation(method, path, summary, response=response), handler)
        metrics = Operation("GET", "/metrics", "Prometheus metrics", response=str, media_type="text/plain")
        self.add_control_route(metrics, self._metrics)

    def close(self) -> None:
        self._pool.close()

    async def _answer(self, request: RawRequest) -> Response | None:
        try:
            prepared = await self._pool.prepare(request.path, request.chunks, request.caller)
        finally:
            request.chunks.clear()  # A refusal's traceback refers to this list, and may outlive the request.
            request.release_body()
        if isinstance(prepared, bytes):
            return json_response(prepared)
        writer_type = ROUTES[request.path].writer
        assert writer_type is not None
        return await GenerationHandler(self._llm, prepared).run(writer_type, self.model, request.events)

    async def _health(self, _: Request) -> Response:
        self.refuse_if_draining()
        await self._llm.check_health()
        return json_response(HealthResponse("ok", msgspec.UNSET if self._llm.bundle.tokenizer else False))

    async def _metrics(self, _: Request) -> Response:
        return Response(self._llm.metrics(), media_type=CONTENT_TYPE_LATEST)

    async def _models(self, _: Request) -> Response:
        card = ModelCard(self.model, "model", self._created, "atomlike", self._llm.info.max_model_len)
        return json_response(ModelList("list", [card]))

    async def _server_info(self, _: Request) -> Response:
        llm = self._llm
        info = msgspec.structs.asdict(llm.info)
        return json_response(
            ServerInfo(
                version=self.version,
                model_id=llm.config.model,
                served_model_name=self.model,
                tool_call_parser=llm.bundle.tool_format,
                reasoning_parser=llm.bundle.reasoning_format,
                config=msgspec.to_builtins(llm.config),
                **self._parallel_info(),
                **{name: value for name, value in info.items() if name in ServerInfo.__struct_fields__},
            )
        )

    async def _kv_transfer_info(self, _: Request) -> Response:
        return json_response(
            self._parallel_info() | {"handshake_port": None} | (self._llm.transfer_info or {})
        )

    async def _start_profile(self, _: Request) -> Response:
        await self._llm.start_profile()
        return json_response(StartProfileResponse("ok"))

    async def _stop_profile(self, _: Request) -> Response:
        return json_response(StopProfileResponse("ok", await self._llm.stop_profile()))

    def _parallel_info(self) -> dict[str, Any]:
        config = self._llm.config
        return {
            "tp_size": config.tensor_parallel_size,
            "pp_size": config.pipeline_parallel_size,
            "dp_size": config.data_parallel_size,
            "dcp_size": config.decode_context_parallel_size,
            "kv_role": config.kv_transfer_config and config.kv_transfer_config.kv_role,
        }
