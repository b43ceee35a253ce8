"""What the policy `kv_aware` knows: it follows each worker's KV events, and looks prompts up in them."""

import asyncio
import logging
import random
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import get_args
from urllib.parse import urlsplit

import msgspec
import numpy as np
from numpy.typing import NDArray
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from atomlike.protocol.kv_events import BlockHashing, KVEvent, KVEventSource, Medium
from atomlike.server.block_hashes import BLOCK_HASHES, HASH_DTYPE
from atomlike.server.http.process import first_of
from atomlike.server.kv_subscriber import KVSubscriber
from atomlike.server.router import worker_pool
from atomlike.server.router.failures import WorkerFailed
from atomlike.server.router.kv_mirror import KVMirror
from atomlike.server.router.worker_pool import RemoteWorker, WorkerPool

RETRY_S = 0.5
_RETRY_SETTINGS_S = 10.0  # A worker that lacks a setting is asked again after this long, or if it restarts.
# The workers get this long to hash a prompt. After that, the request is routed without the hashes.
_HASH_TIMEOUT_S = 5.0
_HASH_TIMEOUT_PER_BYTE_S = 2e-6
# Every request costs about as much as computing this many tokens, so a hit in a short prompt counts for less.
_OVERHEAD_TOKENS = 256

logger = logging.getLogger(__name__)


class _EventSettings(msgspec.Struct):
    kv_events: list[KVEventSource] = []


class _NotPublished(Exception):
    """The worker's settings or the router's keep the router from its events."""


class KVIndex:
    def __init__(self, pool: WorkerPool, api_key: str | None = None) -> None:
        """The workers may need `api_key` before they say where their events are."""
        self._pool = pool
        self._headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
        self._replicas: dict[RemoteWorker, list[tuple[KVMirror, KVSubscriber]]] = {}
        self._num_events: Counter[RemoteWorker] = Counter()
        self._num_open: Counter[RemoteWorker] = Counter()  # The calls to /block_hashes that are in flight.
        self._num_lookups = dict.fromkeys(("hit", "miss", "failed"), 0)
        self._num_hit_tokens = 0

    async def run(self) -> None:
        await first_of(*map(self._keep_following, self._pool.workers))

    async def savings(self, path: str, headers: Mapping[str, str], body: bytes) -> dict[RemoteWorker, float]:
        """For each worker that is followed: the share of this request's work that its blocks would save."""
        by_hashing: dict[BlockHashing, dict[RemoteWorker, list[KVMirror]]] = {}
        for worker in self._contenders():
            if mirrors := self._mirrors(worker):
                by_hashing.setdefault(mirrors[0].source.hashing, {})[worker] = mirrors
        if not by_hashing:
            return {}
        savings, longest = {}, 0
        for hashing, workers in by_hashing.items():
            if (hashes := await self._ask_hashes(list(workers), path, headers, body)) is None:
                continue
            for worker, mirrors in workers.items():
                hits = []
                for mirror in mirrors:
                    hits.append(mirror.hit(hashes))
                    await asyncio.sleep(0)  # A long hit takes milliseconds to find.
                savings[worker] = max(hits).worth / (len(hashes) * hashing.block_size + _OVERHEAD_TOKENS)
                longest = max(longest, max(hits).num_tokens)
        self._num_lookups["hit" if longest else "miss" if savings else "failed"] += 1
        self._num_hit_tokens += longest
        return savings

    def _contenders(self) -> Iterator[RemoteWorker]:
        """The healthy workers that have a healthy rival in their role."""
        for workers in (self._pool.prefill_workers, self._pool.decode_workers):
            if len(healthy := [worker for worker in workers if worker.healthy]) > 1:
                yield from healthy

    def _mirrors(self, worker: RemoteWorker) -> list[KVMirror]:
        """One for each replica, or none unless all of them are up to date."""
        replicas = self._replicas.get(worker, [])
        is_current = all(subscriber.is_current for _, subscriber in replicas)
        return [mirror for mirror, _ in replicas] if is_current else []

    async def _ask_hashes(
        self, workers: Sequence[RemoteWorker], path: str, headers: Mapping[str, str], body: bytes
    ) -> NDArray[np.uint64] | None:
        """A request that is refused here is routed all the same, and gets its error from its own worker.

        The worker with the fewest open questions is asked, so one that has frozen holds up few requests. If
        it is full, draining or gone, one more is asked in the time that is left.
        """
        url = f"{BLOCK_HASHES.path}?route={path}"
        deadline = time.monotonic() + _HASH_TIMEOUT_S + len(body) * _HASH_TIMEOUT_PER_BYTE_S
        for worker in sorted(random.sample(workers, len(workers)), key=self._num_open.__getitem__)[:2]:
            if (timeout_s := deadline - time.monotonic()) <= 0:
                break
            self._num_open[worker] += 1
            try:
                status, reply = await self._pool.ask(worker, url, headers, body, timeout_s)
                if status < 429:
                    return np.frombuffer(reply, HASH_DTYPE) if status == 200 else None
            except (WorkerFailed, ValueError):
                continue
            finally:
                self._num_open[worker] -= 1
        return None

    async def _keep_following(self, worker: RemoteWorker) -> None:
        """Each round starts from nothing, so no block outlives the connection to the worker that had it."""
        logged = None
        while True:
            while not worker.healthy:
                await asyncio.sleep(worker_pool.PROBE_WHILE_DOWN_S)
            num_starts = worker.num_starts
            try:
                await first_of(self._follow(worker), _until_restarted(worker, num_starts))
                continue
            except (_NotPublished, ConnectionError, WorkerFailed) as error:
                pause_s = _RETRY_SETTINGS_S if isinstance(error, _NotPublished) else RETRY_S
                if logged != (logged := (num_starts, str(error))):
                    logger.warning(
                        "%s %s is routed to by prefix affinity: %s", worker.role, worker.url, error
                    )
            finally:
                self._replicas.pop(worker, None)
            await first_of(asyncio.sleep(pause_s), _until_restarted(worker, num_starts))

    async def _follow(self, worker: RemoteWorker) -> None:
        sources, host = await self._ask_sources(worker), urlsplit(worker.url).hostname or ""
        if not sources[0].replay_endpoint:
            message = "%s %s has no `replay_endpoint`, so the router learns only of blocks that it stores now"
            logger.warning(message, worker.role, worker.url)
        replicas = self._replicas[worker] = [
            (mirror, KVSubscriber(mirror.source, partial(self._apply, worker, mirror), host))
            for mirror in map(KVMirror, sources)
        ]
        await first_of(*(subscriber.run() for _, subscriber in replicas))

    async def _ask_sources(self, worker: RemoteWorker) -> list[KVEventSource]:
        status, reply = await self._pool.ask(worker, "/server_info", self._headers)
        if status == 401:
            raise _NotPublished(
                "to find its KV events, the router needs one of its keys as its first --api-key"
            )
        try:
            sources = msgspec.json.decode(reply, type=_EventSettings).kv_events if status == 200 else []
        except msgspec.DecodeError as error:
            raise _NotPublished(f"its /server_info cannot be read: {error}") from None
        if not sources:
            raise _NotPublished("it publishes no KV events; start it with --kv-events-config")
        if not sources[0].is_bound:
            raise _NotPublished(f"it sends its KV events to {sources[0].endpoint}; set `bind` to true")
        return sources

    def _apply(self, worker: RemoteWorker, mirror: KVMirror, event: KVEvent) -> None:
        self._num_events[worker] += 1
        mirror.apply(event)

    def collect(self) -> Iterator[Metric]:
        """Yield the metrics. This method makes the index a Prometheus collector."""
        prefix, labels = "atomlike:router_kv_", ("worker", "role")
        followed = GaugeMetricFamily(f"{prefix}followed", "1 if its KV events are followed", labels=labels)
        events = CounterMetricFamily(f"{prefix}events", "KV events from the worker", labels=labels)
        blocks = GaugeMetricFamily(f"{prefix}blocks", "Blocks that it holds", labels=(*labels, "medium"))
        for worker in self._pool.workers:
            names, mirrors = (worker.url, worker.role), self._mirrors(worker)
            followed.add_metric(names, bool(mirrors))
            events.add_metric(names, self._num_events[worker])
            for medium in get_args(Medium):
                blocks.add_metric((*names, medium), sum(mirror.num_blocks[medium] for mirror in mirrors))
        lookups = CounterMetricFamily(f"{prefix}lookups", "Prompts that were looked up", labels=("result",))
        for result, count in self._num_lookups.items():
            lookups.add_metric((result,), count)
        yield from (followed, events, blocks, lookups)
        yield CounterMetricFamily(
            f"{prefix}hit_tokens", "The longest hit of each lookup", self._num_hit_tokens
        )


async def _until_restarted(worker: RemoteWorker, num_starts: int) -> None:
    """A host that loses power closes no connection, so only the health checks show that it has come back."""
    while worker.num_starts == num_starts:
        await asyncio.sleep(worker_pool.PROBE_WHILE_DOWN_S)
