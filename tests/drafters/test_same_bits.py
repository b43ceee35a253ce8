"""Drafts never change a token or a logprob, whether they are accepted or not."""

import functools
from unittest import mock

import pytest

from atomlike.config import make_config
from atomlike.engine.spec_decode.draft_model import draft_config
from atomlike.engine.spec_decode.ngram import NgramProposer
from atomlike.executor.uniproc import UniProcExecutor
from atomlike.protocol import metrics
from atomlike.protocol.plan import PLACEHOLDER_TOKEN
from atomlike.protocol.token_ids import unpack_ids
from tests.drafters.harness import NUM_DRAFTS, NUM_LEARNED, PROMPTS, RealRig, learned_drafter
from tests.support.checkpoints import tiny
from tests.worker.gpu.script import FakeGpu
from tests.worker.gpu.test_gpu_model_runner import NoReading

GREEDY = {"temperature": 0, "max_tokens": NUM_LEARNED + 8, "logprobs": 2}
PAIRS = [("kimi_k3", "dspark_mla"), ("qwen3_next", "mtp"), ("qwen3", "eagle3")]
COMPRESSED = "deepseek_v4", "mtp"


@functools.cache
def requests_and_answers(family):
    plain = RealRig(tiny(family))
    stop = plain.greedy(PROMPTS[1], 16)[-1]
    requests = [
        (PROMPTS[0], GREEDY),
        (PROMPTS[1], GREEDY | {"temperature": 0.1, "seed": 4, "n": 2}),
        (PROMPTS[1], GREEDY | {"stop_token_ids": [stop], "min_tokens": 15}),
        (PROMPTS[1], GREEDY | {"stop_token_ids": [stop], "min_tokens": 16}),
        (PROMPTS[0], GREEDY | {"frequency_penalty": 0.05}),
        (PROMPTS[0] * 3, GREEDY | {"temperature": 1, "top_k": 5, "prompt_logprobs": 1}),
    ]
    return requests, plain.generate(*requests)


def ran_ahead_of_rejected_drafts(rig):
    return any(
        any(output.num_rejected) and PLACEHOLDER_TOKEN in unpack_ids(following.token_ids)
        for output, following in zip(rig.outputs, rig.plans[1:], strict=False)
    )


@pytest.mark.parametrize("overlapped", [False, True])
@pytest.mark.parametrize(
    ("family", "kind", "replay"), [*((*pair, "0") for pair in PAIRS), *((*pair, "1") for pair in PAIRS[:2])]
)
def test_a_drafter_changes_no_bit(family, kind, replay, overlapped):
    (model, settings), (requests, wanted) = learned_drafter(family, kind), requests_and_answers(family)
    env, fake_gpu = {"ATOMLIKE_ENABLE_REPLAYSSM": replay}, FakeGpu() if overlapped else None
    rig = RealRig(model, env, fake_gpu, max_num_batched_tokens=32, **settings)
    assert rig.generate(*requests) == wanted
    assert [rig.generate(request)[0] for request in requests[:4]] == wanted[:4]  # now with prefix hits
    accepted, drafted = rig.acceptance
    assert 50 < accepted < drafted
    assert ran_ahead_of_rejected_drafts(rig) == overlapped
    assert any(plan.state_replays for plan in rig.plans) == (replay == "1")


def test_preempted_sequences_draft_again_and_change_no_bit():
    (model, settings), (requests, wanted) = learned_drafter(*PAIRS[0]), requests_and_answers(PAIRS[0][0])
    rig = RealRig(model, {"ATOMLIKE_ENABLE_REPLAYSSM": "1"}, FakeGpu(), num_kv_blocks=26, **settings)
    assert rig.generate(*requests) == wanted
    assert rig.metric(metrics.PREEMPTIONS) and rig.acceptance[0] > 30


@pytest.mark.parametrize("overlapped", [False, True])
def test_unfinished_groups_of_a_compressed_cache_survive_rejections_hits_and_preemption(overlapped):
    (model, settings), (requests, wanted) = learned_drafter(*COMPRESSED), requests_and_answers(COMPRESSED[0])
    fake_gpu, limits = FakeGpu() if overlapped else None, {"num_kv_blocks": 48, "max_num_batched_tokens": 13}
    rig = RealRig(model, fake_gpu=fake_gpu, **limits, **settings)
    assert rig.generate(*requests) == wanted
    assert rig.metric(metrics.PREEMPTIONS) and rig.acceptance[0] > 30
    assert ran_ahead_of_rejected_drafts(rig) == overlapped
    assert "reference" not in rig.info.ops.values()  # the guard's probes did not overlap in the arena
    if not overlapped:  # the positions in a plan are then the real ones
        rejected = {
            start + count - back
            for plan, output in zip(rig.plans, rig.outputs, strict=True)
            for start, count, lost in zip(
                plan.start_positions, plan.query_lens, output.num_rejected, strict=False
            )
            for back in range(1, lost + 1)
        }
        assert {position % 8 for position in rejected} == set(range(8))  # at every place in a group
    # The next turn of a conversation resumes from blocks that rejected drafts had written to.
    rig.generate(requests[0])
    turn = PROMPTS[0] + wanted[0][0][0], GREEDY
    assert rig.generate(turn) == RealRig(tiny(COMPRESSED[0])).generate(turn)
    assert rig.answers[max(rig.answers)].cached == 32


def test_the_native_loop_keeps_compressed_caches_as_single_steps_do():
    rigs = [RealRig(tiny(COMPRESSED[0]), multi_step_s=seconds) for seconds in (0, 1e6)]
    requests = [(prompt, GREEDY | {"logprobs": None}) for prompt in (PROMPTS[0], PROMPTS[1][:2])]
    assert rigs[0].generate(*requests) == rigs[1].generate(*requests)
    assert max(output.num_steps for output in rigs[1].outputs) > 8


def test_confidence_scheduling_changes_no_bit():
    (model, settings), (requests, wanted) = learned_drafter(*PAIRS[0]), requests_and_answers(PAIRS[0][0])
    rig = RealRig(model, fake_gpu=FakeGpu(), dspark_config={"confidence_schedule": True}, **settings)
    assert rig.generate(*requests) == wanted and rig.acceptance[0]


def test_replayssm_serves_a_proposer_too():
    requests = [
        (
            [10 + i % 7 for i in range(45)],
            GREEDY | {"temperature": 0.5, "logit_bias": dict.fromkeys([10, 11], 100)},
        )
    ]
    env = {"ATOMLIKE_ENABLE_REPLAYSSM": "1"}
    rig = RealRig(tiny("qwen3_next"), env, FakeGpu(), proposer=NgramProposer(), method="ngram")
    assert rig.generate(*requests) == RealRig(tiny("qwen3_next")).generate(*requests)
    assert 0 < rig.acceptance[0] < rig.acceptance[1] and any(plan.state_replays for plan in rig.plans)


def test_steps_of_one_plan_keep_the_drafters_cache_up_to_date():
    model, settings = learned_drafter("qwen3", "eagle3")
    caches = []
    for multi_step_s in (0, 1e6):
        rig = RealRig(model, multi_step_s=multi_step_s, **settings)
        with mock.patch.object(rig.core.speculator, "_limit", return_value=0):
            rig.generate((PROMPTS[0], GREEDY | {"logprobs": None}))
        assert any(output.num_steps > 1 for output in rig.outputs) == bool(multi_step_s)
        caches.append(rig.runner.pools.caches[2, "k"][:14])
    assert caches[0].equal(caches[1]) and caches[0].flatten(2).any(-1).all()


@pytest.mark.parametrize(("family", "kind"), PAIRS[:2])
def test_drafting_and_verifying_never_wait_for_the_device(family, kind):
    model, settings = learned_drafter(family, kind)
    rig = RealRig(model, fake_gpu=FakeGpu(), **settings)
    submit = rig.runner.submit

    def watched(plan):
        with NoReading():
            submit(plan)

    rig.runner.submit = watched
    rig.generate(*requests_and_answers(family)[0][:2])
    assert ran_ahead_of_rejected_drafts(rig)


@pytest.mark.parametrize("length", [1, 2.25, NUM_DRAFTS + 1])
def test_forced_acceptance_gives_that_many_tokens_in_a_step(length):
    model, settings = learned_drafter("qwen3", "eagle3")
    rig = RealRig(model, spec_decode_acceptance_length=length, **settings)
    assert len(rig.greedy(PROMPTS[0], 200)) == 200
    assert 199 / (len(rig.plans) - 1) == pytest.approx(length, rel=0.05)
    assert rig.acceptance[1] > 0.95 * NUM_DRAFTS * (len(rig.plans) - 2)


@pytest.mark.parametrize("replay", ["0", "1"])
def test_recurrent_memory_has_room_for_all_the_drafts_of_overlapped_steps(replay):
    model, settings = learned_drafter(*PAIRS[0])
    settings = settings | {
        "spec_decode_acceptance_length": NUM_DRAFTS + 1,
        "block_size": 16,
        "num_kv_blocks": 64,
    }
    rig = RealRig(model, {"ATOMLIKE_ENABLE_REPLAYSSM": replay}, FakeGpu(), **settings)
    rig.generate(*[(PROMPTS[0], {"max_tokens": 101, "seed": seed}) for seed in range(8)])
    assert rig.acceptance == (8 * 25 * NUM_DRAFTS,) * 2


def test_a_recurrent_draft_model_keeps_its_states_under_replayssm():
    config = make_config(model="target", method="draft", draft_model=tiny("qwen3_next"), num_kv_blocks=16)
    with mock.patch.dict("os.environ", ATOMLIKE_ENABLE_REPLAYSSM="1"):
        groups = UniProcExecutor(draft_config(config)).info.groups
    assert (groups[-1].num_records, groups[-1].states_per_sequence) == (0, 8)
