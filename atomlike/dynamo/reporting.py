"""Keeps Dynamo's router informed of each replica's load, and of the blocks that it holds."""

import asyncio
import logging
from pathlib import Path

from dynamo.llm import KvEventPublisher, WorkerMetricsPublisher
from dynamo.runtime import Endpoint
from msgspec.structs import replace

from atomlike.config import EngineConfig, KVEventsConfig
from atomlike.dynamo.held_blocks import HeldBlocks, RecentSalts
from atomlike.frontend.async_llm import AsyncLLM
from atomlike.protocol.kv_events import KVEventSource
from atomlike.server.kv_subscriber import KVSubscriber

_LOAD_INTERVAL_S = 0.05
_RECONNECT_S = 1.0

logger = logging.getLogger(__name__)


def with_kv_events(config: EngineConfig, folder: Path) -> EngineConfig:
    """Unless the user has configured KV events, have the engine publish them at a socket in `folder`."""
    events = config.kv_events_config or KVEventsConfig(
        enable_kv_cache_events=True, endpoint=f"ipc://{folder}/events"
    )
    replay = events.replay_endpoint or f"ipc://{folder}/replay"
    return replace(config, kv_events_config=replace(events, replay_endpoint=replay))


class RouterReporter:
    def __init__(self, llm: AsyncLLM, endpoint: Endpoint, salts: RecentSalts) -> None:
        """Make this before registering, so that the router finds the sources of events with the worker."""
        self._llm = llm
        self._endpoint = endpoint
        self._sources: list[tuple[KVEventSource, HeldBlocks]] = []
        engine = llm.describe()
        for rank, source in enumerate(engine.kv_event_sources):
            if not source.is_bound:
                logger.warning("KV events go only to %s, so Dynamo's router gets none", source.endpoint)
                continue
            publisher = KvEventPublisher(
                endpoint, kv_block_size=engine.block_tokens, dp_rank=rank, enable_local_indexer=True
            )
            self._sources.append((source, HeldBlocks(publisher, engine.cache_group, salts)))

    @property
    def has_kv_events(self) -> bool:
        return bool(self._sources)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._report_load())
            for source, blocks in self._sources:
                tasks.create_task(_relay(source, blocks))

    async def _report_load(self) -> None:
        publisher = WorkerMetricsPublisher()
        await publisher.create_endpoint(self._endpoint)
        reported: dict[int, int] = {}
        while True:
            for rank, blocks in enumerate(self._llm.kv_blocks_used()):
                if reported.get(rank) != blocks:
                    publisher.publish(rank, kv_used_blocks=blocks)
                    reported[rank] = blocks
            await asyncio.sleep(_LOAD_INTERVAL_S)


async def _relay(source: KVEventSource, blocks: HeldBlocks) -> None:
    """A new subscriber starts with `AllBlocksCleared`, and goes on with a replay."""
    while True:
        try:
            await KVSubscriber(source, blocks.apply).run()
        except ConnectionError as error:
            await asyncio.sleep(_RECONNECT_S)
            logger.warning("subscribing to the engine again, because %s", error)
