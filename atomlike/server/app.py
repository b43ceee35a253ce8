"""The server's FastAPI app: the routes in `ROUTES`, and the control routes, which take no body."""

import asyncio
import time
from typing import Any

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import Request
from starlette.responses import Response

from atomlike.errors import RequestError
from atomlike.frontend.serving_llm import ServingLLM
from atomlike.protocol.metrics import PREFIX
from atomlike.server.admin import AdminRoutes
from atomlike.server.block_hashes import BLOCK_HASHES, hash_prompt, named_route
from atomlike.server.context_gauges import ContextGauges
from atomlike.server.handler import FINISH_REASONS, GenerationHandler
from atomlike.server.health_generate import GenerationCheck
from atomlike.server.holds import HOLD_ID_HEADER, RELEASE_PATH, NamedHolds, decline_ticket
from atomlike.server.http.app import HttpApp
from atomlike.server.http.auth import Keys
from atomlike.server.http.metrics import HttpMetrics
from atomlike.server.http.middleware import CALLER
from atomlike.server.http.openapi import Operation
from atomlike.server.http.request import RawRequest
from atomlike.server.http.request_log import clean_id
from atomlike.server.http.responses import json_response
from atomlike.server.prepared import PreparedRequest
from atomlike.server.preprocess_pool import PreprocessPool
from atomlike.server.preprocess_process import PreprocessArgs
from atomlike.server.routes import ROUTES
from atomlike.server.routes.info import (
    GET_MODEL,
    HealthResponse,
    KVTransferInfo,
    LoadInfo,
    ModelCard,
    ModelInfo,
    ModelList,
    ServerInfo,
    StatusResponse,
    StopProfileResponse,
)
from atomlike.server.settings import ServerConfig
from atomlike.server.stored_responses import (
    RESPONSES_PATH,
    ROUTER_STORES_HEADER,
    ResponseTurn,
    StoredResponses,
)


class ServerApp(HttpApp):
    """Serves an engine that has already started. Call `close` to end the preprocess pool's processes."""

    def __init__(self, llm: ServingLLM, settings: ServerConfig, keys: Keys) -> None:
        metrics = HttpMetrics(PREFIX, FINISH_REASONS)
        super().__init__("server", keys, metrics=metrics, allowed_origins=settings.allowed_origins)
        config = llm.config
        names = settings.model_names(config.model)
        self.model = names[0]
        self._llm = llm
        cards = [
            ModelCard(name, "model", int(time.time()), "atomlike", llm.info.max_model_len) for name in names
        ]
        self._model_list = ModelList("list", cards)
        # With the local folder as the model, the pool's processes need not ask the hub for it again.
        local_config = msgspec.structs.replace(config, model=str(llm.bundle.folder or config.model))
        args = PreprocessArgs(local_config, settings, llm.info, model_names=(*names, config.model))
        self._pool = PreprocessPool(llm.bundle, args)
        self._handlers: set[GenerationHandler] = set()
        self._holds = NamedHolds()
        self._responses = StoredResponses(self, settings.response_store_mib << 20)
        self._generation_check = GenerationCheck(llm)
        self._context_gauges = ContextGauges() if settings.enable_request_context_metrics else None
        if self._context_gauges is not None:
            self.metrics.registry.register(self._context_gauges)

        for path, route in ROUTES.items():
            self.add_raw_route(route.operation(path), self._answer)
        if llm.kv_event_sources:
            self.add_raw_route(BLOCK_HASHES, self._block_hashes)
        self._add_control_routes()
        if settings.enable_admin_routes:
            for operation, handler in AdminRoutes(llm):
                self.add_raw_route(operation, handler)

    def _add_control_routes(self) -> None:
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
            ("GET", "/get_model_info", "The model, in SGLang's format", ModelInfo, self._model_info),
            ("GET", "/get_load", "The open requests and their tokens", list[LoadInfo], self._load),
            ("POST", RELEASE_PATH, "Free the KV that X-KV-Hold-Id names", StatusResponse, self._release_kv),
            ("POST", "/start_profile", "Start a trace on every rank", StatusResponse, self._start_profile),
            (
                "POST",
                "/stop_profile",
                "Write the traces and list them",
                StopProfileResponse,
                self._stop_profile,
            ),
        ):
            self.add_control_route(Operation(method, path, summary, response=response), handler)
        self.add_control_route(GET_MODEL, self._model)
        # ATOM's router sends no key to these. Without one, they tell at most the server's role and sizes.
        for path, summary, info, handler in (
            ("/health_generate", "200 if a token can be generated", StatusResponse, self._health_generate),
            ("/kv_transfer_info", "This server's P/D role", KVTransferInfo, self._kv_transfer_info),
            ("/get_server_info", "/server_info; with no key, only its sizes", ServerInfo, self._server_info),
        ):
            self.add_control_route(Operation("GET", path, summary, response=info, needs_key=False), handler)
        metrics = Operation("GET", "/metrics", "Prometheus metrics", response=str, media_type="text/plain")
        self.add_control_route(metrics, self._metrics)

    def close(self) -> None:
        self._pool.close()

    async def _answer(self, request: RawRequest) -> Response | None:
        turn = await self._begin_turn(request, request.path)
        prepared = await self._prepare(request)
        if turn is None:  # A turn keeps the body's items until it is stored, so they still count.
            request.release_body()
        if isinstance(prepared, bytes):
            return json_response(prepared)
        writer_type = ROUTES[request.path].writer
        assert writer_type is not None
        handler = GenerationHandler(self._llm, prepared, request.log, self.metrics)

        def on_submitted() -> None:
            self._handlers.add(handler)
            if self._context_gauges is not None:
                self._context_gauges.record(request.log.id, prepared.batch)

        try:
            response = await handler.run(writer_type, self.model, request.events, on_submitted)
        finally:
            self._handlers.discard(handler)
        if turn and handler.stored_reply:
            turn.save(handler.stored_reply)
        if (free := handler.kv_releaser()) and (name := request.headers.get(HOLD_ID_HEADER)):
            self._holds.add(request.caller + clean_id(name), free)
        return response

    async def _begin_turn(self, request: RawRequest, path: str) -> ResponseTurn | None:
        """Put what a body of /v1/responses refers to into the body, unless a router has done that."""
        if path != RESPONSES_PATH or ROUTER_STORES_HEADER in request.headers:
            return None
        return await self._responses.begin(request, await self._pool.split(request.chunks))

    async def _prepare(self, request: RawRequest) -> PreparedRequest[Any] | bytes:
        try:
            return await self._pool.prepare(request.path, request.chunks, request.caller)
        except (RequestError, asyncio.CancelledError) as error:
            # After a 429 or a 5xx, a router may take the same ticket to another decode.
            is_final = not isinstance(error, RequestError) or error.status < 429
            if is_final and self._parallel_info()["kv_role"] == "kv_consumer":
                decline_ticket(request.chunks)
            raise
        finally:
            request.chunks.clear()

    async def _block_hashes(self, request: RawRequest) -> Response:
        """Of several prompts, the first is hashed."""
        await self._begin_turn(request, path := named_route(request))
        prepared = await self._pool.prepare(path, request.chunks, request.caller)
        assert not isinstance(prepared, bytes)
        hashes = await hash_prompt(prepared.batch[0].request, self._llm.kv_event_sources[0].hashing)
        return Response(hashes, media_type=BLOCK_HASHES.media_type)

    async def _release_kv(self, request: Request) -> Response:
        if not (name := request.headers.get(HOLD_ID_HEADER)):
            raise RequestError("X-KV-Hold-Id", "is required, with the value that the prefill request had")
        self._holds.release(request.scope[CALLER] + clean_id(name))
        return json_response(StatusResponse("ok"))

    async def _health_generate(self, _: Request) -> Response:
        self.refuse_if_draining()
        await self._generation_check.run()
        return json_response(StatusResponse("ok"))

    async def _health(self, _: Request) -> Response:
        self.refuse_if_draining()
        await self._llm.check_health()
        tokenizer = msgspec.UNSET if self._llm.bundle.tokenizer else False
        forced = self._llm.config.forced_acceptance_length or msgspec.UNSET
        return json_response(HealthResponse("ok", tokenizer, forced))

    async def _metrics(self, _: Request) -> Response:
        return Response(
            self._llm.metrics().encode() + generate_latest(self.metrics.registry),
            media_type=CONTENT_TYPE_LATEST,
        )

    async def _models(self, _: Request) -> Response:
        return json_response(self._model_list)

    async def _model(self, request: Request) -> Response:
        return json_response(self._model_list.find(request.path_params["id"]))

    async def _model_info(self, _: Request) -> Response:
        model, info = self._llm.config.model, self._llm.info
        tokenizer_path = model if self._llm.bundle.tokenizer else None
        return json_response(ModelInfo(model, tokenizer_path, info.has_lm_head, [info.architecture]))

    async def _load(self, _: Request) -> Response:
        num_tokens = sum(handler.num_tokens for handler in self._handlers)
        return json_response([LoadInfo(len(self._handlers), num_tokens)])

    async def _server_info(self, request: Request) -> Response:
        if not self.is_trusted(request):
            return json_response(self._parallel_info())
        llm = self._llm
        info = msgspec.structs.asdict(llm.info)
        return json_response(
            ServerInfo(
                version=self.version,
                model_id=llm.config.model,
                served_model_name=self.model,
                tool_call_parser=llm.bundle.tool_format,
                reasoning_parser=llm.bundle.reasoning_format,
                speculative_method=llm.config.method,
                num_speculative_tokens=llm.config.num_speculative_tokens if llm.config.method else 0,
                forced_acceptance_length=llm.config.forced_acceptance_length,
                kv_tiers=llm.config.kv_offload_config.tiers if llm.config.kv_offload_config else [],
                kv_events=llm.kv_event_sources,
                config=msgspec.to_builtins(llm.config),
                **self._parallel_info(),
                **{name: value for name, value in info.items() if name in ServerInfo.__struct_fields__},
            )
        )

    async def _kv_transfer_info(self, request: Request) -> Response:
        if not self.is_trusted(request):
            return json_response(self._parallel_info())
        return json_response(
            self._parallel_info() | {"handshake_port": None} | (self._llm.transfer_info or {})
        )

    async def _start_profile(self, _: Request) -> Response:
        await self._llm.start_profile()
        return json_response(StatusResponse("ok"))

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
