"""Multi-step decoding: one plan runs several plain decode steps, and their tokens leave together.

Scheduling, committing and streaming are then paid once for all of them, which matters when a step takes only
a few milliseconds. The plan is bounded in time, and ends early when the engine has anything else to do.
"""

import math

from atomlike.engine.batch import ScheduledBatch
from atomlike.engine.core import EngineCore
from atomlike.engine.inputs import EngineInputs
from atomlike.engine.link import FrontendLink
from atomlike.protocol.executor import PlanInterrupts

_MAX_STEPS = 32  # more would save almost nothing, and would hold more blocks ahead of their use


class MultiStep:
    def __init__(self, core: EngineCore, inputs: EngineInputs, link: FrontendLink, limit_s: float) -> None:
        """A plan gets the number of steps whose time comes nearest to `limit_s`."""
        self._core, self._inputs, self._link, self.limit_s = core, inputs, link, limit_s
        self._step_s = math.inf  # how long the latest decode step took
        self.interrupts = PlanInterrupts(link.descriptors)

    def extend(self, batch: ScheduledBatch, now: float) -> None:
        """Let a batch that has just been built run several steps, if nothing would wait for them."""
        core, inputs = self._core, self._inputs
        num_steps = round(min(self.limit_s / self._step_s, _MAX_STEPS))
        if core.speculator:
            num_steps = min(num_steps, core.speculator.max_steps(batch))
        if (
            num_steps < 2
            or batch.num_tokens > core.info.mono.max_rows
            or core.awaits_connector  # the KV that lands must get into the very next step
            or inputs.controls
            or inputs.replaying
            or self._link.has_input()
        ):
            return
        core.scheduler.add_steps(batch, num_steps)
        self.interrupts.last_start[0] = now + self.limit_s - self._step_s / 2

    def end(self) -> None:
        """Make the running step its plan's last, because another thread has taken some input."""
        self.interrupts.last_start[0] = 0.0

    def record_step(self, batch: ScheduledBatch, seconds: float) -> None:
        """Each of the batch's steps took that long."""
        if seconds and not batch.num_prefill_tokens:
            self._step_s = seconds
