"""Starts a worker, serves until a signal or the engine's death, and then drains and stops it."""

import asyncio
import contextlib
import gc
import logging
import signal
from pathlib import Path

import msgspec
from dynamo.llm import WorkerMetricsPublisher
from dynamo.runtime import DistributedRuntime, Endpoint

from atomlike import envs
from atomlike.config import EngineConfig
from atomlike.dynamo.handler import PROBE, DynamoHandler
from atomlike.dynamo.registration import connect_runtime, endpoint_path, register
from atomlike.errors import ConfigError, EngineError
from atomlike.folders import make_folder, remove_folder
from atomlike.frontend.async_llm import AsyncLLM
from atomlike.log import announce
from atomlike.server.http.process import first_of, raise_open_files_limit, stop_signals, supervised
from atomlike.server.settings import ServerConfig

_GRACE_VARIABLE = "DYN_GRACEFUL_SHUTDOWN_GRACE_PERIOD_SECS"
_LOAD_INTERVAL_S = 0.05
_FINAL_CHUNK_SECONDS = 2  # Streams get this long to tell the frontend that the engine has stopped.

logger = logging.getLogger(__name__)


class DynamoWorker:
    def __init__(self, config: EngineConfig, settings: ServerConfig) -> None:
        self._config = config
        self._settings = settings
        self._path = endpoint_path(config)
        self._grace_seconds = _grace_seconds()

    async def run(self) -> None:
        """Serve until SIGTERM or SIGINT. If the engine or Dynamo's runtime stops, raise `EngineError`."""
        raise_open_files_limit()
        async with contextlib.AsyncExitStack() as stack:
            runtime = connect_runtime()
            stack.callback(runtime.shutdown)
            signals = stop_signals()
            scratch = make_folder()
            stack.callback(remove_folder, scratch)
            llm = AsyncLLM(
                tool_call_parser=self._settings.tool_call_parser,
                reasoning_parser=self._settings.reasoning_parser,
                **msgspec.to_builtins(self._config),
            )
            _, early_signal = await first_of(stack.enter_async_context(llm), signals.get())
            if early_signal is None:
                endpoint = runtime.endpoint(self._path)
                endpoint.metrics.register_prometheus_expfmt_callback(llm.metrics)
                await stack.enter_async_context(supervised("reporting the load", _report_load(llm, endpoint)))
                await self._serve(llm, runtime, endpoint, scratch, signals)

    async def _serve(
        self,
        llm: AsyncLLM,
        runtime: DistributedRuntime,
        endpoint: Endpoint,
        scratch: Path,
        signals: asyncio.Queue[int],
    ) -> None:
        names = self._settings.model_names(self._config.model)
        await register(endpoint, self._config, llm.describe(), names, scratch)
        handler = DynamoHandler(llm, self._config)
        serving = asyncio.ensure_future(endpoint.serve_endpoint(handler.generate, health_check_payload=PROBE))
        gc.freeze()  # A full collection then need not visit everything that was imported.
        announce(f"Serving {names[0]} at dyn://{self._path} as worker {endpoint.connection_id()}.")
        try:
            cause, ended, number = await first_of(llm.wait_dead(), asyncio.wait([serving]), signals.get())
            if ended:
                raise EngineError(f"Dynamo's runtime has stopped: {serving.exception() or 'see its log'}")
            await first_of(_leave(endpoint), signals.get())
            if number is None:
                raise EngineError(f"the engine has stopped: {cause}")
            if number == signal.SIGTERM:
                await first_of(self._drain(llm, runtime, serving), signals.get())  # A second signal ends it.
        finally:
            await llm.drain(0)
            runtime.shutdown()
            await asyncio.wait([serving], timeout=_FINAL_CHUNK_SECONDS)

    async def _drain(self, llm: AsyncLLM, runtime: DistributedRuntime, serving: asyncio.Future[None]) -> None:
        """Wait for the frontends to notice that we left, then for the engine, and then for slow readers."""
        seconds, loop = self._settings.drain_timeout, asyncio.get_running_loop()
        logger.info(
            "shutting down; after %g s, running work has %g s to finish", self._grace_seconds, seconds
        )
        await asyncio.sleep(self._grace_seconds)
        deadline = loop.time() + seconds
        await llm.drain(seconds)
        runtime.shutdown()  # This lets the streams that are open finish.
        await asyncio.wait([serving], timeout=max(0.0, deadline - loop.time()))


async def _leave(endpoint: Endpoint) -> None:
    """Tell the frontends to send no more requests. If discovery is down, the drain must still happen."""
    try:
        await asyncio.wait_for(endpoint.unregister_endpoint_instance(), _FINAL_CHUNK_SECONDS)
    except Exception as error:
        logger.warning("could not leave Dynamo's discovery: %r", error)


async def _report_load(llm: AsyncLLM, endpoint: Endpoint) -> None:
    publisher = WorkerMetricsPublisher()
    await publisher.create_endpoint(endpoint)
    reported: dict[int, int] = {}
    while True:
        for rank, blocks in enumerate(llm.kv_blocks_used()):
            if reported.get(rank) != blocks:
                publisher.publish(rank, kv_used_blocks=blocks)
                reported[rank] = blocks
        await asyncio.sleep(_LOAD_INTERVAL_S)


def _grace_seconds() -> float:
    text = envs.foreign(_GRACE_VARIABLE) or "5"
    try:
        return max(0.0, float(text))
    except ValueError:
        raise ConfigError(f"{_GRACE_VARIABLE}={text!r} is not valid: expected a number") from None
