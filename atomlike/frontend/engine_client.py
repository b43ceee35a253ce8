"""The API process's client of the engine. It spreads requests over the replicas and collects their output."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any, Self

from msgspec import structs
from prometheus_client import CollectorRegistry, generate_latest

from atomlike.config import EngineConfig
from atomlike.errors import EngineError, RequestError
from atomlike.frontend.engine_process import EngineProcess
from atomlike.frontend.metrics import StatsCollector
from atomlike.frontend.output_budget import OutputAccount, OutputBudget
from atomlike.frontend.output_collector import RequestOutputCollector
from atomlike.frontend.request_size import request_bytes
from atomlike.frontend.routing import best_target, prefix_hashes, record_choice
from atomlike.frontend.seeds import RequestSeeds
from atomlike.frontend.tasks import all_or_none
from atomlike.frontend.worker_control import WorkerControl
from atomlike.protocol import metrics
from atomlike.protocol.engine_messages import (
    AbortRequest,
    AddRequest,
    ControlCommand,
    ControlWorkers,
    EngineCoreOutputs,
    EngineCoreRequest,
    EngineReply,
    ProfileEngine,
    ResetPrefixCache,
)
from atomlike.protocol.executor import WorkerInfo, context_length
from atomlike.protocol.kv_events import KVEventSource
from atomlike.protocol.metrics import SharedStats
from atomlike.protocol.worker_control import WorkerCommand, WorkerState

MAX_WAITING = 4096  # This many choices may wait on each replica, beyond those that can run.
MAX_PROMPT_BYTES = 1 << 30  # This bounds the prompts and settings of all open requests, per replica.
# The event loop's lag is sampled at these intervals, with and without open requests.
_LAG_TICK_S, _IDLE_LAG_TICK_S = 0.02, 0.5
_BEHIND_TOKENS = 256  # A choice with this many unread tokens is worth a warning.
_WARN_EVERY_S = 30.0
_DRAIN_TICK_S = 0.02
# Conversations that share a system prompt can be told apart once their own part is 1/64 of its length.
# A prompt of a million tokens then has about 500 hashes.
_PREFIX_RESOLUTION = 64

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class _OpenRequest:
    collector: RequestOutputCollector
    replica: EngineProcess
    prompt_bytes: int
    counted: int  # This many of its choices are included in `replica.load`.


class EngineClient:
    """A client must be used only on the event loop that started it."""

    info: WorkerInfo
    transfer_info: dict[str, Any] | None
    kv_event_sources: list[KVEventSource]

    def __init__(self, config: EngineConfig) -> None:
        self._loop = asyncio.get_running_loop()
        self.output_budget = OutputBudget()
        self.workers = WorkerControl(self)
        self._num_held = self._held_bytes = 0  # These count the requests that wait for `workers`.
        self._ids = itertools.count()
        self._seeds = None if config.seed is None else RequestSeeds(config.seed)
        self._open: dict[int, _OpenRequest] = {}
        self._prompt_bytes = 0
        self._replies: dict[int, asyncio.Future[EngineReply]] = {}
        self._refusing: str | None = None
        self._cause_of_death: str | None = None
        self._dead = asyncio.Event()
        self._warned_at = -_WARN_EVERY_S
        self._ticker: asyncio.TimerHandle | None = None
        self._stats = SharedStats()
        count = config.data_parallel_size
        self._has_affinity = count > 1 and config.enable_prefix_caching
        self._replicas: list[EngineProcess] = []
        with contextlib.ExitStack() as undo:
            for index in range(count):
                self._replicas.append(EngineProcess(config, index, self._receive, self._die))
                undo.callback(self._replicas[index].kill)
            undo.pop_all()
        self._dispatched = [0] * count
        self._registry = CollectorRegistry()
        stats = [self._stats, *(replica.stats for replica in self._replicas)]
        self._registry.register(StatsCollector(stats, self._dispatched))

    @classmethod
    async def start(cls, config: EngineConfig) -> Self:
        """Start the replicas and wait until all are ready, or raise `ConfigError` or `EngineError`.

        The processes are launched before the first await, so the caller can overlap other work with them.
        """
        client = cls(config)
        starting = [asyncio.ensure_future(replica.ready()) for replica in client._replicas]
        try:
            readies = await asyncio.gather(*starting)
        except BaseException:
            for task in starting:
                task.cancel()
            await client.close()
            raise
        client.info = min((ready.info for ready in readies), key=context_length)
        client.transfer_info = readies[0].transfer_info
        client.kv_event_sources = [ready.kv_events for ready in readies if ready.kv_events]
        client._tick(time.monotonic())
        return client

    async def submit(
        self,
        request: EngineCoreRequest,
        limited: bool = True,
        account: OutputAccount | None = None,
        rank: int | None = None,
    ) -> RequestOutputCollector:
        """Send a request from `InputProcessor` to the replica with that `rank`, or else to the best one.

        A refusal raises `RequestError` here, before any output. With `limited=False`, the request is
        accepted even if the queue is full. Its output is counted in `account`.
        """
        if self.workers.pending:
            await self._hold(request, limited)
        if refusal := self._refusing or self.workers.refusal:
            raise RequestError(None, refusal, 503)
        if account and account.error:  # An earlier prompt of the same batch has passed the limit.
            raise account.error
        replicas, size = self._replicas_of(rank), request_bytes(request)
        if limited:
            replicas = self._with_room(replicas, request, size)
        if self._seeds:
            request = self._seeds.seeded(request)
        prefixes = []
        if self._has_affinity:
            # The last hash ends wherever the prompt does, so a later turn of its conversation never has it.
            prefixes = list(prefix_hashes(request.prompt, request.cache_salt, _PREFIX_RESOLUTION))[:-1]
        replica, id, params = best_target(replicas, prefixes), next(self._ids), request.params
        record_choice(replica, prefixes)
        collector = RequestOutputCollector(
            params.n, partial(self._abort, replica, id), account, params.logprobs
        )
        self._open[id] = _OpenRequest(collector, replica, size, params.n)
        self._prompt_bytes += size
        self._dispatched[replica.index] += 1
        replica.load += params.n
        try:
            replica.send(AddRequest(id, request, time.monotonic()))
            if request.needs_reply:
                await self._reply(id)
        except BaseException:
            collector.abort()
            raise
        return collector

    @property
    def is_dead(self) -> bool:
        return self._cause_of_death is not None

    def health(self) -> str | None:
        """Return what is wrong, or None. An engine that is busy, idle or asleep is healthy."""
        hung = next(filter(None, (replica.problem() for replica in self._replicas)), None)
        return self._refusing or self.workers.problem or hung

    def metrics(self) -> str:
        return generate_latest(self._registry).decode()

    def gauge(self, slot: int) -> list[int]:
        """Return each replica's value of a gauge in `protocol/metrics.py`."""
        return [int(replica.stats.values[slot]) for replica in self._replicas]

    async def drain(self, seconds: float) -> None:
        """Refuse new work, and give open requests and held KV that long to finish."""
        self._refusing = self._refusing or "the server is shutting down"
        deadline = time.monotonic() + seconds
        while not self._dead.is_set() and time.monotonic() < deadline:
            if not self._open and not any(self.gauge(metrics.HOLDS)):
                return
            await asyncio.sleep(_DRAIN_TICK_S)
        self._fail_all("the server shut down before the request finished")

    async def start_profile(self) -> None:
        await self._control(partial(ProfileEngine, start=True))

    async def stop_profile(self) -> list[str]:
        replies = await self._control(partial(ProfileEngine, start=False))
        return [path for reply in replies for path in reply.paths]

    async def reset_prefix_cache(self) -> None:
        await self._control(ResetPrefixCache)

    def abort_all(self) -> None:
        for entry in list(self._open.values()):
            entry.collector.abort()

    async def wait_until_idle(self) -> None:
        while self._open and not self._dead.is_set():
            await asyncio.sleep(_DRAIN_TICK_S)

    async def control_workers(self, command: WorkerCommand) -> list[WorkerState]:
        """Only `workers` may call this, because no request may be open."""
        try:
            replies = await self._control(partial(ControlWorkers, command=command))
        except RequestError as error:  # The engine refuses no such command, so it has stopped.
            raise EngineError(str(error)) from None
        states = [reply.state for reply in replies if reply.state]
        self.info = structs.replace(self.info, fingerprint=states[0].fingerprint)
        self.transfer_info = self.transfer_info and self.transfer_info | {"model": states[0].fingerprint}
        return states

    async def wait_dead(self) -> str:
        """Wait until an engine process has ended or the client has been closed, and return the cause."""
        await self._dead.wait()
        return self._cause_of_death or ""

    async def close(self) -> None:
        self._die("the engine has been closed")
        self.workers.staging.close()
        await asyncio.gather(*(replica.close() for replica in self._replicas))

    def _replicas_of(self, rank: int | None) -> list[EngineProcess]:
        if rank is None:
            return self._replicas
        if isinstance(rank, bool) or not isinstance(rank, Integral) or not 0 <= rank < len(self._replicas):
            raise RequestError("data_parallel_rank", f"must be from 0 to {len(self._replicas) - 1}")
        return [self._replicas[rank]]

    def _with_room(
        self, replicas: list[EngineProcess], request: EngineCoreRequest, size: int
    ) -> list[EngineProcess]:
        """Return the replicas whose queues have room for the request, or raise a 429 if none has."""
        max_load = self.info.max_num_seqs + MAX_WAITING - request.params.n
        if not (replicas := [replica for replica in replicas if replica.load <= max_load]):
            raise RequestError(None, f"the queue is full: {MAX_WAITING} sequences are waiting", 429)
        if self._open and self._prompt_bytes + size > MAX_PROMPT_BYTES * len(self._replicas):
            raise RequestError(None, "the queue is full: too many prompt tokens are waiting", 429)
        return replicas

    async def _reply(self, id: int) -> EngineReply:
        self._replies[id] = self._loop.create_future()
        try:
            reply = await self._replies[id]
        finally:
            del self._replies[id]
        if reply.refusal:
            raise RequestError(*reply.refusal)
        return reply

    async def _control(self, command_with_id: Callable[[int], ControlCommand]) -> list[EngineReply]:
        """Have every replica run a command."""

        async def ask(replica: EngineProcess) -> EngineReply:
            id = next(self._ids)
            if not self._cause_of_death:
                replica.send(command_with_id(id))
            if self._cause_of_death:  # A command that could not be sent has set it just now.
                raise RequestError(None, self._cause_of_death, 503)
            return await self._reply(id)

        return await all_or_none([ask(replica) for replica in self._replicas])

    async def _hold(self, request: EngineCoreRequest, limited: bool) -> None:
        """Keep a request back until the workers have carried out their commands."""
        count, size, replicas = request.params.n, request_bytes(request), len(self._replicas)
        if limited and (self._num_held >= MAX_WAITING * replicas or self._held_bytes > MAX_PROMPT_BYTES):
            raise RequestError(None, "the queue is full: too many requests wait for new weights", 429)
        self._num_held, self._held_bytes = self._num_held + count, self._held_bytes + size
        try:
            while self.workers.pending:
                await asyncio.wait(self.workers.pending)
        finally:
            self._num_held, self._held_bytes = self._num_held - count, self._held_bytes - size

    def _receive(self, message: EngineCoreOutputs | EngineReply) -> None:
        if isinstance(message, EngineReply):
            if (waiter := self._replies.get(message.id)) and not waiter.done():
                waiter.set_result(message)
            return
        for id, delta in message.by_request():
            if entry := self._open.get(id):
                try:
                    if backlog := entry.collector.put(delta):
                        self._note_back_pressure(backlog)
                except Exception as error:
                    entry.collector.drop(EngineError(f"the request's output could not be kept: {error!r}"))
                    logger.exception("a request has failed")
                if delta.finish_reason:
                    self._recount(id, entry)

    def _note_back_pressure(self, backlog: int) -> None:
        self._stats.add(metrics.MERGED_DELTAS)
        if backlog >= _BEHIND_TOKENS and (now := time.monotonic()) - self._warned_at >= _WARN_EVERY_S:
            self._warned_at = now
            logger.warning(
                "back-pressure: a reader is %d tokens behind; its chunks are being merged", backlog
            )

    def _recount(self, id: int, entry: _OpenRequest) -> None:
        """Take ended choices off the replica's load, and forget a request that has no choices left."""
        entry.replica.load -= entry.counted - len(entry.collector.open)
        entry.counted = len(entry.collector.open)
        if not entry.counted and id in self._open:
            del self._open[id]
            self._prompt_bytes -= entry.prompt_bytes

    def _abort(self, replica: EngineProcess, id: int, index: int | None) -> None:
        replica.send(AbortRequest(id, index))
        if entry := self._open.get(id):
            self._recount(id, entry)
        if id in self._replies:  # The engine does not answer a request that is aborted first.
            self._receive(EngineReply(id))

    def _fail_all(self, cause: str) -> None:
        for id in self._replies:
            self._receive(EngineReply(id, (None, cause, 503)))
        for entry in list(self._open.values()):
            try:
                entry.collector.fail(cause)
            except MemoryError:  # Dropping the unread output frees some for the other requests.
                entry.collector.drop(EngineError(cause))

    def _die(self, cause: str) -> None:
        """Fail the whole engine when any replica dies, so that the server exits and can be restarted."""
        if self._cause_of_death is None:
            self._refusing = self._cause_of_death = cause
            if self._ticker:
                self._ticker.cancel()
            self._dead.set()  # This comes first, so that the server exits even if the next line fails.
            self._fail_all(cause)

    def _tick(self, due: float) -> None:
        """Record how late this timer ran, which is the event loop's lag, and set the next one."""
        now = time.monotonic()
        self._stats.observe(metrics.EVENT_LOOP_LAG, max(now - due, 0))
        pause = _LAG_TICK_S if self._open else _IDLE_LAG_TICK_S
        self._ticker = self._loop.call_later(pause, self._tick, now + pause)
