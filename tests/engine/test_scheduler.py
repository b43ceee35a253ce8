import gc
import itertools
import weakref

import pytest

from atomlike.engine.kv_cache import tokens
from atomlike.engine.kv_cache.tokens import SequenceTokens
from atomlike.engine.sequence import SequenceStatus
from atomlike.errors import RequestError
from atomlike.protocol import metrics
from atomlike.protocol.plan import PLACEHOLDER_TOKEN
from tests.engine.rig import Rig
from tests.engine.simulation import EOS, POISON, groups, pack

PROMPT = [i * 7 % 29 for i in range(30)]
KINDS = ["p", "w", "r", "pw", "pr"]


def test_a_decode_is_not_held_up_by_a_long_prompt():
    rig = Rig(groups("p"), budget=8)
    first = rig.add([3, 4], max_tokens=20)
    rig.step()
    rig.add(PROMPT)
    for _ in range(4):
        rig.step()
    assert [plan.query_lens for plan in rig.worker.plans[1:]] == [[1, 7]] * 4
    assert len(first.tokens()) == 5


def test_depth_two_plans_before_the_token_is_known_and_not_past_max_tokens():
    rig = Rig(groups("p"), depth=2)
    rig.run([3, 4], max_tokens=4)
    assert [plan.token_ids for plan in rig.worker.plans] == [pack([3, 4])] + [pack([PLACEHOLDER_TOKEN])] * 3
    assert rig.worker.most_in_flight == 2


def test_chunks_of_one_prompt_fill_a_pipeline():
    rig = Rig(groups("pr"), depth=4, async_scheduling=False, budget=5)
    rig.run(PROMPT)
    assert rig.worker.most_in_flight == 4


def test_decodes_are_spread_over_a_pipeline():
    rig = Rig(groups("p"), depth=4, async_scheduling=False)
    for token in range(8):
        rig.add([token], max_tokens=12)
    rig.run_until_idle()
    assert [len(plan.req_pool_indices) for plan in rig.worker.plans[1:20]] == [2] * 19


@pytest.mark.parametrize("kinds", KINDS)
def test_a_repeated_prompt_is_a_prefix_hit_but_not_across_salts(kinds):
    rig = Rig(groups(kinds))
    hits = [rig.run(PROMPT, salt=salt).cached for salt in ("a", "a", "b", "", "b")]
    assert hits == [0, 28, 0, 0, 28]
    assert rig.metric(metrics.PREFILL_TOKENS) == 5 * 30 - 2 * 28
    assert (rig.metric(metrics.PROMPT_TOKENS), rig.metric(metrics.CACHED_TOKENS)) == (150, 56)


@pytest.mark.parametrize("kinds", KINDS)
def test_the_next_turn_of_a_conversation_reuses_the_answer(kinds):
    rig = Rig(groups(kinds))
    answer = rig.run(PROMPT, max_tokens=12)
    assert rig.run([*PROMPT, *answer.tokens(), 9, 9]).cached == 40


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("states", [3, 4, 6])
def test_a_snapshot_outlives_a_long_answer_when_state_blocks_are_scarce(states, depth):
    rig = Rig(groups("pr", [64, states]), depth=depth, budget=64)
    assert [rig.run(PROMPT, max_tokens=40).cached for _ in range(3)] == [0, 28, 28]


def test_a_hybrid_keeps_a_snapshot_where_prompts_part():
    rig = Rig(groups("pr", [200, 7]))
    hits = [rig.run(PROMPT[:12] + [token] * 40, max_tokens=1).cached for token in (3, 4, 5)]
    assert hits == [0, 0, 12]


def test_a_hybrid_with_blocks_to_spare_hits_when_only_the_end_differs():
    rig = Rig(groups("pr"))
    assert [rig.run(PROMPT + [token] * 9).cached for token in (3, 4)] == [0, 28]


@pytest.mark.parametrize("kinds", KINDS)
def test_a_reset_forgets_every_prefix_and_harms_no_running_request(kinds):
    rig = Rig(groups(kinds))
    rig.run(PROMPT)
    running = rig.add(PROMPT, max_tokens=2)
    rig.step()
    rig.core.scheduler.kv_cache.reset_prefix_cache()
    after = rig.run(PROMPT)
    rig.check(running)
    assert (running.cached, after.cached, rig.run(PROMPT).cached) == (28, 0, 28)


def test_a_window_frees_its_blocks():
    rig = Rig(groups("w", blocks=3))
    answer = rig.run(PROMPT, max_tokens=100)
    assert len(answer.tokens()) == 100 and rig.metric(metrics.PREEMPTIONS) == 0


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("windowed_blocks", [4, 5, 6, 7, 8])
def test_a_block_taken_while_another_pool_was_empty_still_reaches_the_workers(windowed_blocks, depth):
    """The youngest sequence gets its paged block, finds no windowed one, and waits for a later step."""
    for window, lengths in itertools.product((3, 5, 6), ([8, 8], [8, 2, 1, 8], [1, 8, 4, 1])):
        rig = Rig(groups("pw", [64, windowed_blocks], window=window), caching=False, depth=depth)
        answers = [rig.add([3 + i] * length, max_tokens=14) for i, length in enumerate(lengths)]
        rig.run_until_idle()
        for answer in answers:
            rig.check(answer)


@pytest.mark.parametrize("kinds", KINDS)
def test_choices_share_the_prompt_with_the_prefix_cache_off(kinds):
    rig = Rig(groups(kinds), caching=False)
    answer = rig.run(PROMPT, n=4, max_tokens=30)
    assert rig.metric(metrics.PREFILL_TOKENS) == 29 + 4
    assert len({tuple(answer.tokens(index)) for index in range(4)}) == 4
    assert rig.observations(metrics.TIME_TO_FIRST_TOKEN) == 1


def test_choices_fit_where_their_prompts_would_not():
    rig = Rig(groups("p", blocks=12))
    rig.run(PROMPT, n=4, max_tokens=2)
    assert rig.metric(metrics.PREEMPTIONS) == 0


@pytest.mark.parametrize("flight", [(1, True), (2, True), (3, False)])
def test_preemption_changes_no_answer(flight):
    rig = Rig(groups("p", blocks=12), depth=flight[0], async_scheduling=flight[1])
    answers = [rig.add([token, 4], max_tokens=40, prompt_logprobs=1) for token in range(4)]
    rig.run_until_idle()
    for answer in answers:
        rig.check(answer)
    assert rig.metric(metrics.PREEMPTIONS) > 0
    assert rig.metric(metrics.GENERATION_TOKENS) == 160


@pytest.mark.parametrize(("floor", "most", "length"), [(0, 9, 1), (5, 9, 6), (5, None, 6), (9, 9, 9)])
def test_stops_are_masked_below_min_tokens_and_honoured_after(floor, most, length):
    rig = Rig(groups("p"), depth=2)
    answer = rig.add([3], logit_bias={EOS: 9}, ignore_eos=False, min_tokens=floor, max_tokens=most)
    rig.run_until_idle()
    assert len(answer.tokens()) == length and EOS not in answer.tokens()[:floor]
    assert answer.reason() == ("length" if floor == most else "stop")


def test_no_max_tokens_means_until_the_pool_is_full():
    rig = Rig(groups("p", blocks=5))
    answer = rig.add([3, 4], max_tokens=None)
    rig.run_until_idle()
    assert (len(answer.tokens()), answer.reason()) == (18, "length")


def test_prompt_logprobs_are_whole_on_a_cached_prompt():
    rig = Rig(groups("p"), budget=7)
    rig.run(PROMPT)
    [delta] = rig.run(PROMPT, max_tokens=0, prompt_logprobs=2).deltas[0]
    assert (len(delta.prompt_logprobs), delta.token_ids, delta.finish_reason) == (29, [], "length")


@pytest.mark.parametrize("kinds", KINDS)
def test_a_nan_fails_one_request_and_leaves_nothing_in_the_prefix_cache(kinds):
    rig = Rig(groups(kinds), budget=8)
    bad, good = rig.add([5, POISON, *PROMPT]), rig.add([9, 9, 9], max_tokens=1)
    rig.run_until_idle()
    rig.check(good)
    assert bad.reason() == "error" and "not finite" in bad.deltas[0][-1].error
    assert not any(pool._block_by_hash for pool in rig.core.scheduler.kv_cache.pools)


@pytest.mark.parametrize("turns", range(7))
def test_an_abort_frees_everything_within_the_plans_in_flight(turns):
    rig = Rig(groups("pwr"), depth=2, budget=8)
    answer = rig.add(PROMPT, n=3, max_tokens=50)
    for _ in range(turns):
        rig.step()
    rig.abort(answer)
    rig.step()
    rig.assert_empty()


def test_a_finished_request_is_freed_without_the_collector():
    rig = Rig(groups("pr"), depth=2)
    rig.add(PROMPT, n=2)
    rig.step()
    seq_group = weakref.ref(rig.core.seq_groups[0])
    gc.disable()
    try:
        rig.run_until_idle()
        assert seq_group() is None
    finally:
        gc.enable()


def test_a_finished_sequence_cannot_run_again():
    rig = Rig(groups("p"))
    rig.add(PROMPT)
    rig.step()
    [sequence] = rig.core.scheduler.running
    rig.run_until_idle()
    with pytest.raises(AssertionError, match="FINISHED cannot become RUNNING"):
        sequence.set_status(SequenceStatus.RUNNING)


def test_each_id_is_hashed_once(monkeypatch):
    hashed, real = [], tokens.sha256
    monkeypatch.setattr(tokens, "sha256", lambda data: hashed.append(len(data)) or real(data))
    ids = SequenceTokens(bytes(4 * 100_000), "", 16)
    keys = {ids.block_hash(length) for length in [*range(0, 50_000, 16), 100_000, 16]}
    assert len(keys) == 3126 and sum(hashed[1:]) == 6250 * (32 + 64)


@pytest.mark.parametrize(
    ("field", "prompt", "params"),
    [
        ("prompt", [], {}),
        ("prompt", [3, -1], {}),
        ("prompt", [32], {}),
        ("prompt", [3] * 20, {}),
        ("max_tokens", [3] * 13, {}),
        ("min_tokens", [3] * 13, {"max_tokens": None, "min_tokens": 8}),
        ("min_tokens", [3], {"min_tokens": 1, "stop_token_ids": range(32)}),
        ("stop_token_ids", [3], {"stop_token_ids": [32]}),
        ("logit_bias", [3], {"logit_bias": {32: 1}}),
        ("resume_token_ids", [3], {"resume": [[3], [3]]}),
        ("resume_token_ids", [3], {"resume": [[2**40]]}),
        ("resume_token_ids", [3], {"resume": [[3] * 9]}),
        ("resume_token_ids", [3], {"resume": [[6, 3]], "stop_token_ids": [6]}),
    ],
)
def test_a_request_that_cannot_run_is_refused_by_field(field, prompt, params):
    with pytest.raises(RequestError) as refusal:
        Rig(groups("p", blocks=5)).add(prompt, **params)
    assert (refusal.value.field, refusal.value.status) == (field, 400)


def test_choices_share_one_packed_copy_of_their_bias_and_stop_ids():
    rig = Rig(groups("p"))
    rig.run([3], n=3, logit_bias={5: 1}, stop_token_ids=[7, 9])
    first, *others = [each for plan in rig.worker.plans for each in plan.sampling_metadata]
    assert len(others) == 2
    assert all(each.logit_bias is first.logit_bias and each.stop_ids is first.stop_ids for each in others)
