"""The one step loop. Depth 1 is synchronous, 2 overlaps scheduling with compute, and N is a pipeline."""

import logging
import operator
import select
import time
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any, Protocol

from atomlike import envs
from atomlike.engine.batch import ScheduledBatch
from atomlike.engine.core import EngineCore
from atomlike.engine.sequence import SequenceGroup
from atomlike.engine.structured_output.grammar import Grammars
from atomlike.errors import ConfigError, RequestError
from atomlike.protocol import metrics
from atomlike.protocol.engine_messages import (
    AbortRequest,
    AddRequest,
    EngineCommand,
    EngineMessage,
    EngineReply,
    ProfileEngine,
)
from atomlike.protocol.executor import Executor
from atomlike.protocol.kv_connector import KVConnector, Landed

# How long the loop may go without turning before /health calls it stuck.
_PATIENCE_S = 30.0
_PATIENCE_PER_ROW_S = 0.5
_MOST_PATIENCE_S = 300.0
# Attention over cached tokens adds to that, for each pair of a row and a cached token. This is about four
# times the estimate for Kimi-K3 through PP8: 400 s for 16,384 rows behind a million tokens.
_PATIENCE_PER_PAIR_S = 1e-7
_EMULATED_PATIENCE = 100  # times as much: an emulated step is slow, and may first compile its kernels
_IDLE_CHECK_S = 1.0  # for a worker's death
_LOG_EVERY_S = 30.0

logger = logging.getLogger(__name__)


class Channel(Protocol):
    """The loop's end of the link to the API process."""

    def receive(self) -> list[EngineCommand]:
        """All that has arrived. Never waits."""

    def send(self, news: EngineMessage) -> None: ...

    def wait(self, seconds: float, also: int | None) -> None:
        """Until there is something to receive, `wake` is called, or the descriptor `also` is readable."""

    def wake(self) -> None:
        """From any thread."""


class EngineLoop:
    def __init__(
        self,
        core: EngineCore,
        executor: Executor,
        channel: Channel,
        grammars: Grammars,
        fresh_wait_s: float = 0,
    ) -> None:
        self.stopping = False
        self._core = core
        self._board = core.board
        self._executor = executor
        self._channel = channel
        self._grammars = grammars
        self._connector = core.transfers.connector
        self._fresh_wait_s = fresh_wait_s
        self._flights: deque[ScheduledBatch] = deque()
        self._compiling: deque[tuple[SequenceGroup, Future[Any]]] = deque()  # they finish in order
        self._gathered = False  # the last turn ran a forward, and read the connector after it
        self._step_began = 0.0
        self._slowness = _EMULATED_PATIENCE if envs.emulated_arch() else 1
        self._slowest_step = 0.0
        self._logged = time.monotonic(), [0.0, 0.0, 0.0]

    def run(self) -> None:
        while not self.stopping:
            if not self.turn():
                self._channel.wait(_IDLE_CHECK_S, self._connector.fileno() if self._connector else None)
                self._executor.check()

    def turn(self) -> bool:
        """Take news, fill the pipe, and commit the oldest step. False if there was nothing to do."""
        core = self._core
        self._promise_steps(())
        for command in self._channel.receive():
            self._obey(command)
        while self._compiling and self._compiling[0][1].done():
            self._start(*self._compiling.popleft())
        changed = self._connector is not None and self._move_kv(self._connector)
        if not self._flights:
            self._step_began = time.monotonic()
        core.flush()
        while len(self._flights) < core.info.depth and (step := core.schedule()):
            self._flights.append(step)
            self._promise_steps(self._flights)
            core.publish_gauges()
            self._executor.submit(step.plan())
        if not self._flights:
            return changed or core.shed()
        self._commit()
        return True

    def _commit(self) -> None:
        self._promise_steps([self._flights[0]])
        result = self._executor.collect()
        if self._connector:
            self._gather(self._connector)
            self._gathered = True
        self._core.commit(self._flights.popleft(), result)
        now = time.monotonic()
        seconds, self._step_began = now - self._step_began, now
        self._slowest_step = max(seconds, self._slowest_step * 0.999)
        self._board.observe(metrics.STEP_TIME, seconds)
        self._core.flush()

    def _promise_steps(self, steps: Iterable[ScheduledBatch]) -> None:
        """Allow time for these steps, going by their rows and by the cached tokens that they attend to."""
        rows = pairs = 0
        for step in steps:
            rows += step.rows
            pairs += sum(map(operator.mul, step.query_lens, step.start_positions))
        for_rows = min(_PATIENCE_S + rows * _PATIENCE_PER_ROW_S, _MOST_PATIENCE_S)
        self._promise(self._slowness * (for_rows + pairs * _PATIENCE_PER_PAIR_S))

    def _promise(self, allowed: float) -> None:
        """Say when the loop will turn again, however slow the machine has shown itself to be."""
        self._board.values[metrics.DEADLINE] = time.monotonic() + max(allowed, 3 * self._slowest_step)

    def _obey(self, command: EngineCommand) -> None:
        if isinstance(command, AddRequest):
            self._add(command)
        elif isinstance(command, AbortRequest):
            self._core.abort(command.id, command.index)
            for job, compiled in self._compiling:
                if not job.open:
                    compiled.cancel()
        else:
            self._profile(command)

    def _add(self, add: AddRequest) -> None:
        try:
            job = self._core.open(add)
        except RequestError as error:
            self._refuse(add.id, error)
            return
        if add.request.grammar is None:
            self._start(job, None)
            return
        compiled = self._grammars.compile(add.request.grammar)
        self._compiling.append((job, compiled))
        compiled.add_done_callback(lambda _: self._channel.wake())

    def _start(self, job: SequenceGroup, compiled: Future[Any] | None) -> None:
        if not job.open:
            return
        try:
            self._core.start(job, compiled and compiled.result())
        except RequestError as error:
            self._core.abort(job.id)
            self._refuse(job.id, error)
            return
        if job.request.needs_reply:
            self._channel.send(EngineReply(job.id))

    def _refuse(self, id: int, error: RequestError) -> None:
        self._channel.send(EngineReply(id, (error.field, error.reason, error.status)))

    def _profile(self, command: ProfileEngine) -> None:
        while self._flights:
            self._commit()
        self._promise(_MOST_PATIENCE_S)
        try:
            if command.start:
                self._executor.start_profile()
            self._channel.send(
                EngineReply(command.id, paths=[] if command.start else self._executor.stop_profile())
            )
        except ConfigError as error:
            self._refuse(command.id, RequestError(None, str(error)))

    def _gather(self, connector: KVConnector) -> tuple[int, int]:
        """Act on the connector's events. Returns how many there were, and how many were landings."""
        events = connector.poll()
        for event in events:
            self._core.on_transfer(event)
        return len(events), sum([isinstance(event, Landed) for event in events])

    def _move_kv(self, connector: KVConnector) -> bool:
        """Start loads, and look for completions that the last forward's look came too early for."""
        core = self._core
        fresh = bool(self._fresh_wait_s)
        events = 0
        if not self._gathered and not (fresh and core.transfers.loading):
            events = self._gather(connector)[0]
        self._gathered = False
        started = core.transfers.start_loads()
        if fresh and core.transfers.loading:
            # Waiting holds up the running sequences, so each load is waited for once: a quick one makes this
            # step, and a slow one does not tax every step that it lasts. An idle loop wakes by itself.
            events += self._fresh_poll(connector, self._fresh_wait_s if started and not self._flights else 0)
        if fresh:
            self._log_fresh_polls()
        return bool(events or started)

    def _fresh_poll(self, connector: KVConnector, most_s: float) -> int:
        events, landings = self._gather(connector)
        deadline = time.monotonic() + most_s
        while not landings and self._core.transfers.loading and (left := deadline - time.monotonic()) > 0:
            self._core.flush()
            self._board.values[metrics.DEADLINE] += left
            select.select([connector.fileno()], [], [], left)
            self._board.add(metrics.FRESH_BLOCKED, time.monotonic() - (deadline - left))
            more, landings = self._gather(connector)
            events += more
        self._board.add(metrics.FRESH_POLLS)
        self._board.add(metrics.FRESH_LANDINGS, landings)
        return events

    def _log_fresh_polls(self) -> None:
        then, before = self._logged
        if (now := time.monotonic()) - then < _LOG_EVERY_S:
            return
        slots = (metrics.FRESH_POLLS, metrics.FRESH_LANDINGS, metrics.FRESH_BLOCKED)
        totals = [self._board.values[slot] for slot in slots]
        polls, landings, blocked = (total - old for total, old in zip(totals, before, strict=True))
        self._logged = now, totals
        if polls:
            message = "fresh KV poll: %d looks, %d landings, %.1f ms blocked in the last %.0f s"
            logger.info(message, polls, landings, blocked * 1000, now - then)
