"""The one step loop: take commands, schedule plans, and commit their results.

It keeps up to `depth` plans in flight. A depth of 1 is synchronous, 2 overlaps scheduling with the forward
pass (async scheduling), and N fills a pipeline. P/D and speculation are inputs to this same loop.
"""

import operator
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from atomlike import envs
from atomlike.engine.batch import ScheduledBatch
from atomlike.engine.control import run_control
from atomlike.engine.core import EngineCore
from atomlike.engine.fresh_poll import FreshPoll
from atomlike.engine.input_thread import InputThread
from atomlike.engine.inputs import EngineInputs
from atomlike.engine.link import FrontendLink
from atomlike.engine.multi_step import MultiStep
from atomlike.engine.structured_output.compiler import GrammarCompiler
from atomlike.protocol import metrics
from atomlike.protocol.engine_messages import ControlCommand, ControlWorkers
from atomlike.protocol.executor import Executor

# How long the loop may take to come round again before /health calls it stuck.
_DEADLINE_S = 30.0
_DEADLINE_PER_TOKEN_S = 0.5
_LONGEST_DEADLINE_S = 300.0
_WEIGHTS_DEADLINE_S = 3600.0  # for a command that may read all the weights
# Attention adds to that, for each pair of a new token and a cached one. This is about four times the
# estimate for Kimi-K3 through PP8, which is 400 s for 16,384 new tokens behind a million cached ones.
_DEADLINE_PER_PAIR_S = 1e-7
_EMULATED_SLOWDOWN = 100  # an emulated step is slow, and may first have to compile its kernels
_IDLE_CHECK_S = 1.0  # how often an idle loop checks that the workers are alive


class EngineLoop:
    """`EngineCore` holds the engine's state, and never waits. This loop and its fresh poll do the waiting."""

    def __init__(
        self,
        core: EngineCore,
        executor: Executor,
        link: FrontendLink,
        grammars: GrammarCompiler,
        fresh_wait_s: float = 0,
        multi_step_s: float = 0,
    ) -> None:
        """The times are ATOMLIKE_KV_POLL_FRESH_WAIT_MS and ATOMLIKE_MULTI_STEP_MS in seconds; 0 is off."""
        self._stopping = False
        self._core = core
        self._stats = core.stats
        self._executor = executor
        self._link = link
        self._inputs = EngineInputs(core, link, grammars)
        self._fresh_poll = None
        if fresh_wait_s and core.transfers.is_consumer:
            self._fresh_poll = FreshPoll(core, self._inputs, link, fresh_wait_s)
        self._multi_step = None
        # Recurrent states need the scheduler between any two steps.
        if multi_step_s and core.info.multi_step and not core.scheduler.kv_cache.state_pool:
            self._multi_step = MultiStep(core, self._inputs, link, multi_step_s)
            executor.set_interrupts(self._multi_step.interrupts)
        self._call_executor: Callable[..., Any] = operator.call
        self._in_flight: deque[ScheduledBatch] = deque()  # oldest first
        self._step_started_at = 0.0
        self._slowdown = _EMULATED_SLOWDOWN if envs.emulated_arch() else 1
        self._slowest_step_s = 0.0

    def run(self) -> None:
        transfers = self._core.transfers
        if transfers.is_consumer:
            # A load starts when its request arrives, and not when the running step ends.
            landings = [transfers.fileno()] if self._takes_landings_mid_step else []
            self._call_executor = InputThread(
                [*self._link.descriptors, *landings], self.take_input_mid_step
            ).call
        while not self._stopping:
            if not self.step():
                self._wait_for_input()

    def stop(self) -> None:
        """Make `run` return after its current step. Any thread may call this."""
        self._stopping = True
        self._link.wake()

    def step(self) -> bool:
        """Take what has arrived, submit as many plans as may be in flight, and commit the oldest.

        Returns False if there was nothing to do.
        """
        core, inputs, fresh_poll = self._core, self._inputs, self._fresh_poll
        self._set_deadline(self._slowdown * _DEADLINE_S)
        inputs.continue_replays()
        inputs.take()
        while inputs.controls:
            self._run_control(inputs.controls.popleft())
        while len(self._in_flight) < core.info.depth:
            if fresh_poll:
                fresh_poll.wait_to_schedule(self._in_flight, self._step_started_at)
            if not self._submit_next():
                break
        any_starved = core.fail_starved(idle=not self._in_flight)
        if not self._in_flight:
            return any_starved or bool(inputs.controls or inputs.replaying)
        self._commit_oldest()
        return True

    def take_input_mid_step(self) -> None:
        """What a decode server does when something arrives while the executor is busy."""
        self._link.wait(0)  # this takes any wake-up, so that the link's descriptors go quiet
        if self._multi_step:
            self._multi_step.end()
        if self._fresh_poll:
            self._fresh_poll.poll()
        else:
            self._inputs.take(transfer_events=self._takes_landings_mid_step)
        self._core.publish_gauges()

    def _wait_for_input(self) -> None:
        self._link.wait(_IDLE_CHECK_S, *(connector.fileno() for connector in self._core.connectors))
        self._executor.check()

    @property
    def _takes_landings_mid_step(self) -> bool:
        return self._fresh_poll is not None or self._core.early_t0

    def _submit_next(self) -> bool:
        """Returns False if nothing could be scheduled."""
        started_at = time.monotonic()
        batch = self._core.schedule()
        if batch and self._multi_step:
            self._multi_step.extend(batch, started_at)
        self._core.publish_gauges()
        if batch is None:
            return False
        if not self._in_flight:
            self._step_started_at = started_at
        self._in_flight.append(batch)
        self._set_deadline_for(self._in_flight)
        self._call_executor(self._executor.submit, batch.plan())
        if self._fresh_poll:
            self._fresh_poll.record_build(time.monotonic() - started_at)
        return True

    def _commit_oldest(self) -> None:
        self._set_deadline_for([self._in_flight[0]])
        output = self._call_executor(self._executor.collect)
        batch = self._in_flight.popleft()
        self._core.commit(batch, output)
        now = time.monotonic()
        seconds, self._step_started_at = (now - self._step_started_at) / output.num_steps, now
        self._slowest_step_s = max(seconds, self._slowest_step_s * 0.999)
        self._stats.observe(metrics.STEP_TIME, seconds, output.num_steps)
        self._core.flush_outputs()
        for connector in self._core.connectors:
            connector.on_step(batch, seconds)
        if self._multi_step:
            self._multi_step.record_step(batch, seconds)
        if self._fresh_poll:
            self._fresh_poll.record_step(batch, seconds)

    def _run_control(self, command: ControlCommand) -> None:
        while self._in_flight:
            self._commit_oldest()
        self._set_deadline(
            _WEIGHTS_DEADLINE_S if isinstance(command, ControlWorkers) else _LONGEST_DEADLINE_S
        )
        while isinstance(command, ControlWorkers) and any(c.is_busy for c in self._core.connectors):
            self._wait_for_input()
            self._inputs.take()
        self._link.send(run_control(command, self._core, self._executor))

    # The deadline that /health reads.

    def _set_deadline_for(self, batches: Iterable[ScheduledBatch]) -> None:
        """Allow time for these batches, going by their tokens and the cached tokens that those attend to."""
        num_tokens = num_pairs = 0
        for batch in batches:
            num_tokens += batch.num_tokens
            num_pairs += sum(map(operator.mul, batch.query_lens, batch.start_positions))
        for_tokens = min(_DEADLINE_S + num_tokens * _DEADLINE_PER_TOKEN_S, _LONGEST_DEADLINE_S)
        for_more_steps = self._multi_step.limit_s if self._multi_step else 0
        self._set_deadline(self._slowdown * (for_tokens + num_pairs * _DEADLINE_PER_PAIR_S) + for_more_steps)

    def _set_deadline(self, allowed_s: float) -> None:
        """A machine that has recently shown itself to be slower than that gets longer."""
        self._stats.values[metrics.DEADLINE] = time.monotonic() + max(allowed_s, 3 * self._slowest_step_s)
