"""Starts a worker, serves until a signal or the engine's death, and then drains and stops it."""

import asyncio
import contextlib
import gc
import logging
import signal
from pathlib import Path

import msgspec
from dynamo.runtime import DistributedRuntime

from atomlike import envs
from atomlike.config import EngineConfig
from atomlike.dynamo.handler import PROBE, DynamoHandler
from atomlike.dynamo.held_blocks import RecentSalts
from atomlike.dynamo.registration import connect_runtime, endpoint_path, register
from atomlike.dynamo.reporting import RouterReporter, with_kv_events
from atomlike.errors import ConfigError, EngineError
from atomlike.folders import make_folder, remove_folder
from atomlike.frontend.async_llm import AsyncLLM
from atomlike.log import announce
from atomlike.server.http.process import first_of, raise_open_files_limit, stop_signals, supervised
from atomlike.server.settings import ServerConfig

_GRACE_VARIABLE = "DYN_GRACEFUL_SHUTDOWN_GRACE_PERIOD_SECS"
_LEAVE_SECONDS = 5
_FINAL_CHUNK_SECONDS = 2  # Streams get this long to tell the frontend that the engine has stopped.

logger = logging.getLogger(__name__)


async def run_worker(config: EngineConfig, settings: ServerConfig) -> None:
    """Serve until SIGTERM or SIGINT. If the engine or Dynamo's runtime stops, raise `EngineError`."""
    raise_open_files_limit()
    async with contextlib.AsyncExitStack() as stack:
        scratch = make_folder()
        stack.callback(remove_folder, scratch)
        runtime = connect_runtime()
        stack.callback(runtime.shutdown)
        worker = _DynamoWorker(runtime, with_kv_events(config, scratch), settings)
        _, early_signal = await first_of(stack.enter_async_context(worker.llm), worker.signals.get())
        if early_signal is None:
            await worker.serve(scratch)


class _DynamoWorker:
    def __init__(self, runtime: DistributedRuntime, config: EngineConfig, settings: ServerConfig) -> None:
        """This refuses bad variables, so it comes before the model is loaded."""
        self._runtime, self._config, self._settings = runtime, config, settings
        self._path = endpoint_path(config)
        self._endpoint = runtime.endpoint(self._path)
        self._grace_seconds = _grace_seconds()
        self.signals = stop_signals()
        self.llm = AsyncLLM(
            tool_call_parser=settings.tool_call_parser,
            reasoning_parser=settings.reasoning_parser,
            **msgspec.to_builtins(config),
        )

    async def serve(self, scratch: Path) -> None:
        llm, endpoint, config, salts = self.llm, self._endpoint, self._config, RecentSalts()
        names = self._settings.model_names(config.model)
        reporter = RouterReporter(llm, endpoint, salts)
        endpoint.metrics.register_prometheus_expfmt_callback(llm.metrics)
        await register(endpoint, config, llm.describe(), names, scratch, has_kv_events=reporter.has_kv_events)
        handler = DynamoHandler(llm, config, salts)
        serving = asyncio.ensure_future(endpoint.serve_endpoint(handler.generate, health_check_payload=PROBE))
        gc.freeze()  # A full collection then need not visit everything that was imported.
        announce(f"Serving {names[0]} at dyn://{self._path} as worker {endpoint.connection_id()}.")
        try:
            async with supervised("reporting to Dynamo's router", reporter.run()):
                await self._run_until_stopped(serving)
        finally:
            await llm.drain(0)
            await self._close_streams(serving, _FINAL_CHUNK_SECONDS)

    async def _run_until_stopped(self, serving: asyncio.Future[None]) -> None:
        cause, ended, number = await first_of(
            self.llm.wait_dead(), asyncio.wait([serving]), self.signals.get()
        )
        if ended:
            raise EngineError(f"Dynamo's runtime has stopped: {serving.exception() or 'see its log'}")
        await self._leave()
        if number is None:
            raise EngineError(f"the engine has stopped: {cause}")
        if number == signal.SIGTERM:
            # A second signal ends the drain.
            _, cause, _ = await first_of(self._drain(serving), self.llm.wait_dead(), self.signals.get())
            if cause is not None:
                raise EngineError(f"the engine has stopped: {cause}")

    async def _leave(self) -> None:
        """Tell the frontends to send no more requests. If discovery is down, the drain must still happen."""
        try:
            await asyncio.wait_for(self._endpoint.unregister_endpoint_instance(), _LEAVE_SECONDS)
        except Exception as error:  # The runtime raises no narrower type.
            logger.warning("could not leave Dynamo's discovery: %r", error)

    async def _drain(self, serving: asyncio.Future[None]) -> None:
        """Wait for the frontends to notice that we left, then for the engine, and then for slow readers."""
        grace, seconds, loop = self._grace_seconds, self._settings.drain_timeout, asyncio.get_running_loop()
        logger.info("shutting down; after %g s, running work has %g s to finish", grace, seconds)
        await asyncio.sleep(grace)
        deadline = loop.time() + seconds
        await self.llm.drain(seconds)
        await self._close_streams(serving, max(0.0, deadline - loop.time()))

    async def _close_streams(self, serving: asyncio.Future[None], seconds: float) -> None:
        self._runtime.shutdown()  # `serving` ends once every open stream has.
        await asyncio.wait([serving], timeout=seconds)


def _grace_seconds() -> float:
    text = envs.foreign(_GRACE_VARIABLE) or "5"
    try:
        return max(0.0, float(text))
    except ValueError:
        raise ConfigError(f"{_GRACE_VARIABLE}={text!r} is not valid: expected a number") from None
