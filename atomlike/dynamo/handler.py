"""Answers the requests that Dynamo's runtime hands to the worker."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncGenerator, Mapping
from typing import Any

from dynamo.llm.exceptions import EngineShutdown, HttpError, InvalidArgument
from dynamo.runtime import Context

from atomlike.config import EngineConfig
from atomlike.dynamo.chunks import Chunk, ChunkWriter
from atomlike.dynamo.held_blocks import RecentSalts
from atomlike.dynamo.requests import generate_options, lookup, read_request, sampling_params
from atomlike.errors import EngineError, RequestError
from atomlike.frontend.async_llm import AsyncLLM

_PROBE_KEY = "_HEALTH_CHECK"
# With DYN_HEALTH_CHECK_ENABLED, the runtime sends this request to a worker that has been idle.
PROBE = {"token_ids": [0], "stop_conditions": {"max_tokens": 1}, _PROBE_KEY: True}


class DynamoHandler:
    def __init__(self, llm: AsyncLLM, config: EngineConfig, salts: RecentSalts) -> None:
        self._llm = llm
        self._salts = salts
        self._defaults = llm.describe().sampling_defaults
        self._has_tokenizer = not config.skip_tokenizer_init
        transfer = config.kv_transfer_config
        self._is_prefill = transfer is not None and transfer.kv_role == "kv_producer"
        # Dynamo's own id comes again when a request is migrated, perhaps while its first stream is open.
        self._request_ids = map(str, itertools.count())

    async def generate(self, body: Mapping[str, Any], context: Context) -> AsyncGenerator[Chunk, None]:
        request_id, ticket = next(self._request_ids), lookup(body, "prefill_result.disaggregated_params")
        # A queued request yields nothing, and Dynamo may stop reading this generator without closing it.
        # So cancellation has a task of its own.
        watcher = asyncio.create_task(self._abort_when_stopped(request_id, context))
        try:
            async with contextlib.aclosing(self._answer(body, request_id, ticket, context)) as chunks:
                async for chunk in chunks:
                    yield chunk
        except (RequestError, EngineError) as error:
            if ticket:
                await self._release(ticket)
            raise await self._for_dynamo(error) from None
        finally:
            watcher.cancel()

    async def _answer(
        self, body: Mapping[str, Any], request_id: str, ticket: Any, context: Context
    ) -> AsyncGenerator[Chunk, None]:
        request = read_request(body)
        is_prefill = self._is_prefill and not body.get(_PROBE_KEY)
        params = sampling_params(
            request, self._defaults, has_tokenizer=self._has_tokenizer, is_prefill=is_prefill
        )
        prompt, options = request.prompt, generate_options(request)
        if salt := options.get("cache_salt"):
            self._salts.add(salt)
        writer = ChunkWriter(prompt, frontend_stops=bool(request.stop_conditions.stop and not params.stop))
        outputs = self._llm.generate(
            prompt,
            params,
            request_id=request_id,
            kv_transfer_params={"do_remote_decode": True} if is_prefill else ticket,
            **options,
        )
        async with contextlib.aclosing(outputs):
            async for output in outputs:
                if not is_prefill:
                    for chunk in writer.chunks(output):
                        yield chunk
                elif output.kv_transfer_params and context.is_stopped():
                    await self._release(output.kv_transfer_params)
                elif output.kv_transfer_params:
                    yield writer.handoff(output)

    async def _abort_when_stopped(self, request_id: str, context: Context) -> None:
        await context.async_killed_or_stopped()
        await self._llm.abort(request_id)

    async def _release(self, ticket: Any) -> None:
        if isinstance(ticket, Mapping):
            with contextlib.suppress(RequestError):  # A ticket that cannot be read is left to its lease.
                await self._llm.release_ticket(ticket)

    async def _for_dynamo(self, error: RequestError | EngineError) -> Exception:
        """Choose the exception for which the frontend does the right thing."""
        if isinstance(error, RequestError) and error.status == 400:
            return InvalidArgument(str(error))
        try:
            await self._llm.check_health()
        except EngineError:
            return EngineShutdown(str(error))  # The frontend goes on with the request on another worker.
        return HttpError(error.status, str(error)) if isinstance(error, RequestError) else error
