"""How long the loop lets a step run before /health calls it stuck."""

import time

import pytest

from atomlike.engine.batch import ScheduledBatch
from atomlike.protocol import metrics
from atomlike.protocol.plan import ModelRunnerOutput
from tests.engine.rig import Rig
from tests.engine.simulation import groups


def allowed_seconds(starts, counts):
    """For one such step: while it is submitted, while it is collected, and on the idle turn after it."""
    rig, step, allowed = Rig(groups("p"), depth=8), ScheduledBatch(), []
    step.start_positions, step.query_lens, step.num_tokens = starts, counts, sum(counts)
    steps = [step]

    def note(*_):
        allowed.append(rig.metric(metrics.DEADLINE) - time.monotonic())
        return ModelRunnerOutput(sampled_token_ids=[])

    rig.core.schedule = lambda: steps.pop() if steps else None
    rig.core.commit = lambda *_: None
    rig.worker.submit = rig.worker.collect = note
    rig.loop.step()
    rig.loop.step()
    note()
    return allowed


def test_a_chunk_behind_a_long_cached_prefix_gets_time_for_its_attention():
    submitting, collecting, idle = allowed_seconds([1_000_000], [16384])
    assert all(3 * 400 < each < 3600 for each in (submitting, collecting))  # the estimate is 400 s
    assert idle == pytest.approx(30, abs=5)


@pytest.mark.parametrize(
    ("starts", "counts", "most"),
    [([0], [16384], 300), ([1_000_000], [1], 31), ([1_000_000] * 96, [1] * 96, 90)],
)
def test_a_step_with_little_attention_is_soon_found_hung(starts, counts, most):
    assert max(allowed_seconds(starts, counts)) <= most
