"""A drafter that has been switched off comes back, even if every request is too short for a retry."""

import pytest

from atomlike.engine.spec_decode import speculator
from atomlike.protocol import metrics
from tests.engine.rig import Rig
from tests.engine.simulation import groups
from tests.engine.test_speculation import PROMPT


@pytest.mark.parametrize("was_right", [True, False])
def test_short_requests_draft_again_after_a_slow_spell(monkeypatch, was_right):
    rig, now = Rig(groups("p", 200), speculation={"method": "mtp"}), [0.0]
    submit = rig.worker.submit
    monkeypatch.setattr(speculator, "perf_counter", lambda: now[0])

    def accepted_in_a_request(draft_cost, max_tokens=28):
        def timed(plan):
            now[0] += 1 + draft_cost * sum([*plan.num_to_draft.values(), *plan.num_drafts.values()])
            submit(plan)

        rig.worker.submit, before = timed, rig.metric(metrics.ACCEPTED_TOKENS)
        rig.run(PROMPT, max_tokens=max_tokens)
        return rig.metric(metrics.ACCEPTED_TOKENS) - before

    rig.worker.is_drafter_right = lambda position: was_right
    for _ in range(2):
        accepted_in_a_request(draft_cost=50, max_tokens=200)
    rig.worker.is_drafter_right = lambda position: True
    accepted = [accepted_in_a_request(draft_cost=0.05) for _ in range(12)]
    assert accepted[0] == 0 and accepted[-1] > 14
