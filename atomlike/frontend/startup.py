"""Starts an engine, and does other start-up work while it loads."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from atomlike.config import EngineConfig
from atomlike.frontend.engine_client import EngineClient

T = TypeVar("T")


async def start_engine(config: EngineConfig, meanwhile: Callable[[], T]) -> tuple[EngineClient, T]:
    """`meanwhile` runs in a thread. If it fails, or this is cancelled, no engine is left behind."""
    starting = asyncio.create_task(EngineClient.start(config))
    try:
        await asyncio.sleep(0)  # Let the engine's process launch first, because it takes the longest.
        result = await asyncio.to_thread(meanwhile)
        return await starting, result
    except BaseException:
        starting.cancel()
        [engine] = await asyncio.gather(starting, return_exceptions=True)
        if isinstance(engine, EngineClient):
            await engine.close()
        raise
