"""The fresh poll: choosing the moment at which a plan is built, so that it includes KV that has just landed.

Two things can put that moment off. Under async scheduling the device is still running the previous plan,
so the next can be built nearly a step later at no cost. Beyond that, waiting holds up the running
sequences, so it is done only for a load that is about to land.
"""

import logging
import time
from collections import deque
from collections.abc import Sequence

from atomlike.engine.batch import ScheduledBatch
from atomlike.engine.core import EngineCore
from atomlike.engine.forecasts import StepForecast
from atomlike.engine.inputs import EngineInputs
from atomlike.engine.link import WAIT_RESOLUTION_S, FrontendLink
from atomlike.protocol import metrics

# A plan is built when this share of the running step is over. The rest is for the workers to launch it.
_SAFE_SHARE = 0.8
_BUILDS_KEPT = 8
_LOG_EVERY_S = 30.0

logger = logging.getLogger(__name__)


class FreshPoll:
    def __init__(self, core: EngineCore, inputs: EngineInputs, link: FrontendLink, limit_s: float) -> None:
        """`limit_s` is the longest that one step may be held up."""
        assert core.transfers.connector is not None
        self._core, self._inputs, self._link, self._stats = core, inputs, link, core.stats
        self._descriptor = core.transfers.connector.fileno()
        self._limit_s = limit_s
        self._steps = StepForecast()
        self._build_times: deque[float] = deque(maxlen=_BUILDS_KEPT)
        self._blocked_s = 0.0  # since the last step's result
        self._last_logged = time.monotonic(), [0.0, 0.0, 0.0]  # when, and the totals then

    def poll(self) -> None:
        """Take the engine's inputs now."""
        outstanding = bool(self._core.transfers.loading)
        num_landed = self._inputs.take()
        if outstanding:
            self._stats.add(metrics.FRESH_POLLS)
            self._stats.add(metrics.FRESH_LANDINGS, num_landed)

    def wait_to_schedule(self, in_flight: Sequence[ScheduledBatch], step_started_at: float) -> None:
        """Return when the next plan should be built. The oldest plan in flight began at `step_started_at`."""
        if in_flight and self._core.info.async_scheduling:
            build_s = max(self._build_times, default=0)
            latest = step_started_at + _SAFE_SHARE * self._steps.predict(in_flight[0]) - 2 * build_s
            while self._wait_until(latest):
                self.poll()
        if self._core.transfers.loading:
            self._wait_for_landing(has_plans=bool(in_flight))

    def record_build(self, seconds: float) -> None:
        """It took that long to build a plan and to submit it."""
        self._build_times.append(seconds)

    def record_step(self, batch: ScheduledBatch, seconds: float) -> None:
        """`seconds` have passed since the step began."""
        # With other plans in flight, a wait falls inside this step's time. It must not count as the step's.
        overlapped_s = self._blocked_s if self._core.info.depth > 1 else 0
        self._steps.record(batch, max(seconds - overlapped_s, 0))
        self._blocked_s = 0
        self._log()

    def _wait_for_landing(self, has_plans: bool) -> None:
        scheduler, started_at = self._core.scheduler, time.monotonic()
        give_up_at = started_at + self._limit_s - self._blocked_s
        # A load that needs longer than a step loses nothing if that step runs first.
        horizon_s = min(self._limit_s - self._blocked_s, self._steps.shortest)
        self.poll()
        # An idle engine waits in the step loop. A request that has landed is not held up for another's sake.
        while (scheduler.running or has_plans) and not scheduler.ready:
            now = time.monotonic()
            # A load that is overdue by some time is taken to need as long again.
            expected = [load.expected_at for load in self._core.transfers.loading.values()]
            soon = [at for at in expected if now - horizon_s <= at <= started_at + horizon_s]
            if not soon or not self._wait_until(min(max(soon) + horizon_s, give_up_at)):
                break
            blocked_s = time.monotonic() - now
            self._blocked_s += blocked_s
            self._stats.add(metrics.FRESH_BLOCKED, blocked_s)
            self.poll()

    def _wait_until(self, deadline: float) -> bool:
        """Wait for any input, or for the deadline. Returns False, at once, if that has come already."""
        left_s = deadline - time.monotonic()
        if left_s < WAIT_RESOLUTION_S / 2:
            return False
        self._stats.values[metrics.DEADLINE] += left_s
        self._link.wait(left_s, self._descriptor)
        return True

    def _log(self) -> None:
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
