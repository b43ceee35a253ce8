"""The one step loop: take commands, schedule plans, and commit their results.

It keeps up to `depth` plans in flight. A depth of 1 is synchronous, 2 overlaps scheduling with the forward
pass (async scheduling), and N fills a pipeline. P/D and speculation are inputs to this same loop.
"""

import logging
import operator
import select
import time
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any

from atomlike import envs
from atomlike.engine.batch import ScheduledBatch
from atomlike.engine.core import EngineCore
from atomlike.engine.link import FrontendLink
from atomlike.engine.sequence import SequenceGroup
from atomlike.engine.structured_output.grammar import GrammarCompiler
from atomlike.errors import ConfigError, RequestError
from atomlike.protocol import metrics
from atomlike.protocol.engine_messages import (
    AbortRequest,
    AddRequest,
    EngineCommand,
    EngineReply,
    ProfileEngine,
)
from atomlike.protocol.executor import Executor
from atomlike.protocol.kv_connector import KVConnector, Landed

# How long the loop may take to come round again before /health calls it stuck.
_DEADLINE_S = 30.0
_DEADLINE_PER_TOKEN_S = 0.5
_LONGEST_DEADLINE_S = 300.0
# Attention adds to that, for each pair of a new token and a cached one. This is about four times the
# estimate for Kimi-K3 through PP8, which is 400 s for 16,384 new tokens behind a million cached ones.
_DEADLINE_PER_PAIR_S = 1e-7
_EMULATED_SLOWDOWN = 100  # an emulated step is slow, and may first have to compile its kernels
_IDLE_CHECK_S = 1.0  # how often an idle loop checks that the workers are alive
_LOG_EVERY_S = 30.0

logger = logging.getLogger(__name__)


class EngineLoop:
    """All of the engine's waiting happens here. `EngineCore` holds the state, and never waits."""

    def __init__(
        self,
        core: EngineCore,
        executor: Executor,
        link: FrontendLink,
        grammars: GrammarCompiler,
        fresh_wait_s: float = 0,
    ) -> None:
        """`fresh_wait_s` is ATOMLIKE_KV_POLL_FRESH_WAIT_MS in seconds; 0 turns the fresh poll off."""
        self._stopping = False
        self._core = core
        self._stats = core.stats
        self._executor = executor
        self._link = link
        self._grammars = grammars
        self._connector = core.transfers.connector
        self._fresh_wait_s = fresh_wait_s
        self._in_flight: deque[ScheduledBatch] = deque()  # oldest first
        self._compiling: deque[tuple[SequenceGroup, Future[Any]]] = deque()  # grammars finish in this order
        self._polled_after_forward = False  # the previous iteration has only just polled the connector
        self._step_started_at = 0.0
        self._slowdown = _EMULATED_SLOWDOWN if envs.emulated_arch() else 1
        self._slowest_step_s = 0.0
        self._last_logged = time.monotonic(), [0.0, 0.0, 0.0]  # when, and the fresh poll's totals then

    def run(self) -> None:
        while not self._stopping:
            if not self.step():
                self._link.wait(_IDLE_CHECK_S, self._connector.fileno() if self._connector else None)
                self._executor.check()

    def stop(self) -> None:
        """Make `run` return after its current step. Any thread may call this."""
        self._stopping = True
        self._link.wake()

    def step(self) -> bool:
        """Take commands, submit as many plans as may be in flight, and commit the oldest.

        Returns False if there was nothing to do.
        """
        core = self._core
        self._set_deadline(self._slowdown * _DEADLINE_S)
        for command in self._link.receive():
            self._handle_command(command)
        while self._compiling and self._compiling[0][1].done():
            self._start_request(*self._compiling.popleft())
        transfers_changed = self._connector is not None and self._advance_transfers(self._connector)
        if not self._in_flight:
            self._step_started_at = time.monotonic()
        if not core.outputs.is_empty:
            core.flush_outputs()
        while len(self._in_flight) < core.info.depth:
            batch = core.schedule()
            core.publish_gauges()
            if batch is None:
                break
            self._in_flight.append(batch)
            self._set_deadline_for(self._in_flight)
            self._executor.submit(batch.plan())
        if not self._in_flight:
            return transfers_changed or core.fail_if_starved()
        self._commit_oldest()
        return True

    def _commit_oldest(self) -> None:
        self._set_deadline_for([self._in_flight[0]])
        output = self._executor.collect()
        if self._connector:
            self._poll_connector(self._connector)
            self._polled_after_forward = True
        self._core.commit(self._in_flight.popleft(), output)
        now = time.monotonic()
        seconds, self._step_started_at = now - self._step_started_at, now
        self._slowest_step_s = max(seconds, self._slowest_step_s * 0.999)
        self._stats.observe(metrics.STEP_TIME, seconds)
        self._core.flush_outputs()

    # The deadline that /health reads.

    def _set_deadline_for(self, batches: Iterable[ScheduledBatch]) -> None:
        """Allow time for these batches, going by their tokens and the cached tokens that those attend to."""
        num_tokens = num_pairs = 0
        for batch in batches:
            num_tokens += batch.num_tokens
            num_pairs += sum(map(operator.mul, batch.query_lens, batch.start_positions))
        for_tokens = min(_DEADLINE_S + num_tokens * _DEADLINE_PER_TOKEN_S, _LONGEST_DEADLINE_S)
        self._set_deadline(self._slowdown * (for_tokens + num_pairs * _DEADLINE_PER_PAIR_S))

    def _set_deadline(self, allowed_s: float) -> None:
        """A machine that has recently shown itself to be slower than that gets longer."""
        self._stats.values[metrics.DEADLINE] = time.monotonic() + max(allowed_s, 3 * self._slowest_step_s)

    # Commands from the API process.

    def _handle_command(self, command: EngineCommand) -> None:
        if isinstance(command, AddRequest):
            self._add_request(command)
        elif isinstance(command, AbortRequest):
            self._core.abort(command.id, command.index)
            for seq_group, compiled in self._compiling:
                if not seq_group.num_unfinished:
                    compiled.cancel()
        else:
            self._profile(command)

    def _add_request(self, command: AddRequest) -> None:
        try:
            seq_group = self._core.add_request(command)
        except RequestError as error:
            self._refuse(command.id, error)
            return
        if command.request.grammar is None:
            self._start_request(seq_group, None)
            return
        compiled = self._grammars.compile(command.request.grammar)
        self._compiling.append((seq_group, compiled))
        compiled.add_done_callback(lambda _: self._link.wake())

    def _start_request(self, seq_group: SequenceGroup, compiled: Future[Any] | None) -> None:
        if not seq_group.num_unfinished:
            return  # it was aborted while its grammar compiled
        try:
            self._core.start_request(seq_group, compiled and compiled.result())
        except RequestError as error:
            self._core.abort(seq_group.id)
            self._refuse(seq_group.id, error)
            return
        if seq_group.request.needs_reply:
            self._link.send(EngineReply(seq_group.id))

    def _refuse(self, id: int, error: RequestError) -> None:
        self._link.send(EngineReply(id, (error.field, error.reason, error.status)))

    def _profile(self, command: ProfileEngine) -> None:
        while self._in_flight:
            self._commit_oldest()
        self._set_deadline(_LONGEST_DEADLINE_S)
        try:
            if command.start:
                self._executor.start_profile()
            self._link.send(
                EngineReply(command.id, paths=[] if command.start else self._executor.stop_profile())
            )
        except ConfigError as error:
            self._refuse(command.id, RequestError(None, str(error)))

    # KV transfers.

    def _poll_connector(self, connector: KVConnector) -> tuple[int, int]:
        """Act on the connector's events. Returns how many there were, and how many were landings."""
        events = connector.poll()
        for event in events:
            self._core.on_transfer_event(event)
        return len(events), sum([isinstance(event, Landed) for event in events])

    def _advance_transfers(self, connector: KVConnector) -> bool:
        """Start KV loads, and take the connector's events. Returns whether anything happened.

        The connector is always polled right after a forward pass. A load that lands just after that would
        wait for a whole further step, so the fresh poll looks once more here, just before scheduling.
        """
        transfers = self._core.transfers
        fresh = bool(self._fresh_wait_s)
        num_events = 0
        if not self._polled_after_forward and not (fresh and transfers.loading):
            num_events = self._poll_connector(connector)[0]
        self._polled_after_forward = False
        started = transfers.start_loads()
        if fresh and transfers.loading:
            # Waiting holds up the running sequences, so the loop waits only when a load has just started.
            # A quick load then joins this step, and a slow one does not delay every step that it outlasts.
            wait_s = self._fresh_wait_s if started and not self._in_flight else 0
            num_events += self._fresh_poll(connector, wait_s)
        if fresh:
            self._log_fresh_polls()
        return bool(num_events or started)

    def _fresh_poll(self, connector: KVConnector, wait_s: float) -> int:
        """Poll until a load lands, for `wait_s` at most. Returns the number of events."""
        num_events, landings = self._poll_connector(connector)
        deadline = time.monotonic() + wait_s
        while not landings and self._core.transfers.loading and (left := deadline - time.monotonic()) > 0:
            self._core.flush_outputs()
            self._stats.values[metrics.DEADLINE] += left
            select.select([connector.fileno()], [], [], left)
            self._stats.add(metrics.FRESH_BLOCKED, time.monotonic() - (deadline - left))
            more, landings = self._poll_connector(connector)
            num_events += more
        self._stats.add(metrics.FRESH_POLLS)
        self._stats.add(metrics.FRESH_LANDINGS, landings)
        return num_events

    def _log_fresh_polls(self) -> None:
        then, before = self._last_logged
        if (now := time.monotonic()) - then < _LOG_EVERY_S:
            return
        counters = (metrics.FRESH_POLLS, metrics.FRESH_LANDINGS, metrics.FRESH_BLOCKED)
        totals = [self._stats.values[counter] for counter in counters]
        polls, landings, blocked = (total - old for total, old in zip(totals, before, strict=True))
        self._last_logged = now, totals
        if polls:
            message = "fresh KV poll: %d looks, %d landings, %.1f ms blocked in the last %.0f s"
            logger.info(message, polls, landings, blocked * 1000, now - then)
