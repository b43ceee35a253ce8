"""A plan that the device may still be running."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from atomlike.protocol.plan import PLACEHOLDER_TOKEN, ModelRunnerOutput, Plan
from atomlike.worker.gpu.device import Device
from atomlike.worker.sampler import Draw, Scores


@dataclass(frozen=True)
class Drawn:
    """A plan's tokens, on the device, for the plan that follows it."""

    plan: Plan
    tokens: Tensor

    def pending(self, later: Plan) -> NDArray | None:
        """[2, n]: the rows of `later` that are PENDING, and where in `tokens` each one's id is."""
        rows = np.flatnonzero(np.frombuffer(later.token_ids, np.int32) == PLACEHOLDER_TOKEN)
        if not rows.size:
            return None
        newest = dict(
            zip(self.plan.req_pool_indices, (np.cumsum(self.plan.num_samples) - 1).tolist(), strict=True)
        )
        lanes = np.repeat(later.req_pool_indices, later.query_lens)[rows].tolist()
        return np.array([rows, [newest[lane] for lane in lanes]])


class Flight:
    """Queues the copy of a step's answers right behind the step, so that no later one delays them."""

    def __init__(
        self, device: Device, plan: Plan, before: Drawn | None, draw: Draw, alarm: Tensor | None
    ) -> None:
        """`before` holds the plan's PENDING tokens, and `alarm` is nonzero if the step is void."""
        self.plan, self.before = plan, before

        def fetched(scores: Scores) -> Scores:
            return Scores(*map(device.fetch, (scores.chosen, scores.top_ids, scores.top)))

        self._draw = replace(
            draw,
            tokens=None if draw.tokens is None else device.fetch(draw.tokens),
            scores=[(rows, fetched(scores)) for rows, scores in draw.scores],
            prompt_scores=[(sequence, fetched(scores)) for sequence, scores in draw.prompt_scores],
        )
        self._alarm = None if alarm is None else device.fetch(alarm)
        self._wait = device.mark()

    def land(self) -> ModelRunnerOutput | None:
        """Wait for the step. None if a wait of its resident grid timed out."""
        self._wait()
        return None if self._alarm is not None and self._alarm.item() else self._draw.read()
