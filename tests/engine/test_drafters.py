"""How the engine schedules a drafter that runs in the worker, and ReplaySSM, on the simulated worker."""

import itertools
import random
from operator import mul

import pytest

from atomlike.engine.spec_decode.draft_length import confident_lengths
from atomlike.engine.spec_decode.ngram import NgramProposer
from atomlike.protocol import metrics
from atomlike.protocol.plan import PLACEHOLDER_TOKEN
from atomlike.protocol.token_ids import unpack_ids
from tests.engine.rig import Rig
from tests.engine.simulation import groups, with_records
from tests.engine.test_speculation import PROMPT, Wrong

MTP = {"method": "mtp"}


def is_ahead(plan):
    return PLACEHOLDER_TOKEN in unpack_ids(plan.token_ids)


@pytest.mark.parametrize("num_records", [0, 24])
def test_drafting_steps_overlap(num_records):
    rig = Rig(with_records(groups("pr"), num_records), depth=2, speculation=MTP)
    rig.run(PROMPT, max_tokens=150)
    verifying = [plan for plan in rig.worker.plans if plan.num_drafts]
    assert 60 < rig.metric(metrics.ACCEPTED_TOKENS) < rig.metric(metrics.DRAFT_TOKENS)
    assert sum(map(is_ahead, verifying)) > 0.8 * len(verifying)


def test_a_proposer_turns_overlap_off_only_while_it_drafts():
    rig = Rig(groups("p", 100), depth=2, proposer=Wrong(is_cheap=True))
    rig.run(PROMPT, max_tokens=100)
    assert rig.metric(metrics.DRAFT_TOKENS) and sum(map(is_ahead, rig.worker.plans)) > 85
    rig = Rig(groups("p", 100), depth=2, proposer=NgramProposer())
    rig.run(PROMPT, max_tokens=100)
    assert rig.metric(metrics.ACCEPTED_TOKENS) > 30


@pytest.mark.parametrize("min_tokens", range(8, 24))
def test_min_tokens_holds_while_drafts_are_in_flight(min_tokens):
    rig = Rig(groups("p"), depth=2, speculation=MTP)
    rig.worker.is_drafter_right = lambda position: position % 3 > 0
    assert rig.run(PROMPT, max_tokens=60, stop_token_ids=[6], min_tokens=min_tokens).reason() == "stop"


def test_with_replayssm_two_state_blocks_serve_any_number_of_drafts():
    rig = Rig(with_records(groups("pr", [64, 2]), 24), caching=False, speculation=MTP)
    rig.run(PROMPT, max_tokens=150)
    assert max(count for plan in rig.worker.plans for count in plan.num_drafts.values()) == 5


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("num_records", [2, 5, 9])
def test_a_short_ring_shortens_the_drafts_and_is_never_overrun(num_records, depth):
    rig = Rig(with_records(groups("pr"), num_records), depth=depth, speculation=MTP)
    rig.run(PROMPT, max_tokens=150)
    assert all(count < num_records for plan in rig.worker.plans for count in plan.num_drafts.values())


def test_with_replayssm_the_next_turn_resumes_within_the_output():
    rig = Rig(with_records(groups("pr"), 24), depth=2, speculation=MTP)
    first = rig.run(PROMPT, max_tokens=60)
    assert rig.run([*PROMPT, *first.tokens(), 9]).cached >= len(PROMPT) + 40


def test_a_drafter_that_is_never_right_costs_little_and_is_tried_again():
    rig = Rig(groups("p", 200), speculation=MTP)
    rig.worker.is_drafter_right = lambda position: position > 400
    rig.run(PROMPT, max_tokens=700)
    wasted = [plan for plan in rig.worker.plans if plan.start_positions[0] < 400]
    assert 0 < sum(sum(plan.num_to_draft.values()) for plan in wasted) < 20
    assert rig.metric(metrics.ACCEPTED_TOKENS) > 50


def test_new_sequences_waste_fewer_drafts_once_a_drafter_has_failed_on_others():
    rig, wasted = Rig(groups("p", 200), speculation=MTP), []
    rig.worker.is_drafter_right = lambda position: False
    for seed in range(4):
        rig.run(PROMPT, max_tokens=40, seed=seed)
        wasted.append(rig.metric(metrics.DRAFT_TOKENS) - sum(wasted))
    assert 0 < wasted[-1] < wasted[0] / 2


def test_requests_that_end_before_any_retry_come_to_draft_again():
    rig = Rig(groups("p", 200), speculation=MTP)
    rig.worker.is_drafter_right = lambda position: False
    for seed in range(12):
        rig.run(PROMPT, max_tokens=40, seed=seed)
    rig.worker.is_drafter_right = lambda position: True
    for seed in range(6):
        rig.run(PROMPT, max_tokens=7, seed=seed)
    assert rig.metric(metrics.ACCEPTED_TOKENS)


def test_decodes_draft_beside_a_long_prefill():
    rig = Rig(groups("p", 400), speculation=MTP)
    short = rig.add(PROMPT, max_tokens=40)
    rig.add(PROMPT * 100)
    rig.run_until_idle()
    rig.check(short)
    assert sum(bool(plan.num_drafts) and 0 in plan.num_samples for plan in rig.worker.plans) > 5


def test_confidence_leaves_out_the_drafts_that_will_fail():
    rates = []
    for schedule in (False, True):
        settings = {
            "method": "dspark",
            "draft_model": "toy",
            "dspark_config": {"confidence_schedule": schedule},
        }
        rig = Rig(groups("p", 100), speculation=settings)
        rig.worker.is_drafter_right = lambda position: position % 4 > 0
        rig.run(PROMPT, max_tokens=300)
        rates.append(rig.metric(metrics.ACCEPTED_TOKENS) / rig.metric(metrics.DRAFT_TOKENS))
    assert rates[1] > rates[0] + 0.1


def test_confident_lengths_give_the_best_rate():
    luck = random.Random(0)
    for _ in range(100):
        confidences, cost = [[luck.random() for _ in range(3)] for _ in range(3)], luck.random() / 2

        def rate(lengths, confidences=confidences, cost=cost):
            chances = (
                itertools.accumulate(each[:n], mul) for each, n in zip(confidences, lengths, strict=True)
            )
            return (3 + sum(map(sum, chances))) / (3 + cost * sum(lengths))

        assert tuple(confident_lengths(confidences, cost)) == max(
            itertools.product(range(4), repeat=3), key=rate
        )
