"""Offload among other requests, in pools and tiers that are full. The tiers are simulated."""

from collections import Counter, OrderedDict

import pytest

from atomlike.engine.offload import manager
from atomlike.protocol import metrics
from tests.engine.test_offload import PROMPT, OffloadRig
from tests.engine.test_shared_memory import text


@pytest.mark.parametrize("n", [1, 2])
def test_a_loaded_request_goes_ahead_of_a_long_prompt_that_came_later(n):
    rig = OffloadRig(budget=8)
    rig.run_and_evict(PROMPT)
    warm, cold = rig.add(PROMPT, n=n, max_tokens=1), rig.add(text(1, 160))
    rig.step()
    rig.store.end_all()
    for _ in range(2):
        rig.step()
    assert warm.done and not cold.deltas[0]


@pytest.mark.parametrize("priority", [0, -1])
def test_a_load_keeps_its_place_in_the_batch_from_all_but_a_higher_priority(priority):
    rig = OffloadRig(max_num_seqs=1)
    rig.run_and_evict(PROMPT)
    warm = rig.add(PROMPT)
    rig.step()
    later = rig.add([5, 6, 7], priority=priority)
    rig.run_until_idle()
    assert later.done == (priority < 0)
    rig.settle()
    assert warm.done and later.done


def test_a_load_of_high_priority_does_not_wait_for_all_of_another_requests_choices():
    rig = OffloadRig(max_num_seqs=1)
    rig.run_and_evict(PROMPT)
    many = rig.add([5, 6, 7], n=6)
    rig.step()
    urgent = rig.add(PROMPT, priority=-1)
    while not urgent.done:
        rig.step()
        rig.store.end_all()
    assert urgent.cached == 40 and not many.done


@pytest.mark.parametrize("kinds", ["p", "pw", "pr"])
def test_requests_that_arrive_together_load_their_common_prefix_once(kinds):
    rig = OffloadRig(kinds)
    rig.run_and_evict(PROMPT)
    answers = [rig.add([*PROMPT, 3 + i]) for i in range(4)]
    rig.settle()
    for answer in answers:
        rig.check(answer)
        assert answer.cached == 40
    assert max(Counter(rig.store.loaded).values()) == 1


def test_a_request_loads_for_itself_what_an_aborted_one_was_loading():
    rig = OffloadRig()
    rig.run_and_evict(PROMPT)
    first, second = rig.add(PROMPT), rig.add(PROMPT)
    rig.step()
    rig.abort(first)
    rig.settle()
    rig.check(second)
    assert second.cached == 40


@pytest.mark.parametrize("kinds", ["pw", "pr"])
def test_a_full_tier_drops_the_checkpoints_that_a_conversation_has_left_behind(kinds):
    """The tier has room for both conversations' paged blocks, and for only a few of their checkpoints."""
    rig = OffloadRig(kinds, blocks=200, tiers={"host": 95})
    histories = [text(0, 9), text(1, 9)]
    for turn in range(12):
        for history in histories:
            answer = rig.run_and_evict(history, max_tokens=6)
            assert not turn or answer.cached == (len(history) - 7) // 4 * 4
            history += [*answer.tokens(), 3, 4, 5, 6, 7, 8]


def test_waiting_behind_a_prompt_with_the_same_prefix_adds_no_checkpoints():
    rig = OffloadRig("pw", budget=8)
    for token in (3, 4):
        rig.add([*PROMPT, token], max_tokens=1)
    rig.settle()
    assert len({block_hash for group, block_hash in rig.store.saved if group == 1}) == 2


def test_several_choices_have_a_checkpoint_that_the_same_request_can_use():
    rig = OffloadRig("pr")
    assert [rig.run_and_evict(PROMPT[:41], n=2).cached for _ in range(2)] == [0, 36]


def test_a_prompt_that_left_the_tier_during_a_long_answer_is_saved_again():
    rig = OffloadRig(tiers={"host": 25})
    long = rig.add(PROMPT, max_tokens=40)
    for other in (1, 2, 3):
        rig.add(text(other, 42), max_tokens=1)
    while not long.done:
        rig.step()
        rig.store.end_all()
    rig.settle()
    rig.core.reset_prefix_cache()
    assert rig.run([*PROMPT, *long.tokens(), 9]).cached == 80


def test_a_resumed_request_finds_the_output_that_another_server_has_saved():
    tiers = {"disk": 100, "folder": OrderedDict()}
    first, second = OffloadRig(tiers=tiers), OffloadRig(tiers=tiers)
    sent = first.run(PROMPT, max_tokens=20).tokens()
    second.run(PROMPT, max_tokens=30, resume=[sent])
    assert second.metric(metrics.TIER_TOKENS) == 60


def test_one_preemption_is_enough_when_the_victims_blocks_are_still_being_saved():
    rig = OffloadRig(blocks=12, budget=64)
    answers = [rig.add(text(i, 16), max_tokens=4) for i in range(3)]
    rig.run_until_idle()
    assert rig.metric(metrics.PREEMPTIONS) == 1
    rig.settle()
    for answer in answers:
        rig.check(answer)


def test_the_tiers_are_not_searched_at_each_step_for_a_request_that_has_no_room(monkeypatch):
    rig = OffloadRig(blocks=20)
    rig.run_and_evict(PROMPT)
    rig.add(text(1, 42), max_tokens=30), rig.add(PROMPT)
    rig.step()
    monkeypatch.setattr(manager, "longest_hit", lambda *_: pytest.fail("it was searched for"))
    for _ in range(10):
        rig.step()
    assert rig.metric(metrics.WAITING) == 1


def test_nothing_is_preempted_for_a_checkpoint_that_is_being_saved():
    rig = OffloadRig("pw", blocks=[64, 6], budget=64)
    answers = [rig.add(text(0, 10), max_tokens=20), rig.add([5, 6, 7], max_tokens=20)]
    rig.run_until_idle()
    rig.settle()
    for answer in answers:
        rig.check(answer)
    assert rig.metric(metrics.PREEMPTIONS) == 0
