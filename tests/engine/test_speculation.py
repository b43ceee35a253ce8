import random

import pytest

from atomlike.config import make_config
from atomlike.engine.spec_decode.draft_length import best_length
from atomlike.engine.spec_decode.draft_model import DraftModelProposer, draft_config
from atomlike.engine.spec_decode.ngram import NgramProposer, continuation
from atomlike.protocol import metrics
from tests.engine.rig import Rig
from tests.engine.simulation import SimulatedWorker, groups, pack, worker_info
from tests.support.checkpoints import tiny

PROMPT = [3 + i % 5 for i in range(12)]


def twin(kinds):
    return DraftModelProposer(
        SimulatedWorker(worker_info(groups(kinds), max_num_seqs=4)), enable_prefix_caching=True
    )


class Wrong(NgramProposer):
    def __init__(self, is_cheap):
        self.is_cheap = is_cheap

    def propose(self, sequences, counts):
        return [[31] * count for count in counts]  # it even makes the rows after it NaN


@pytest.mark.parametrize("kinds", ["p", "w", "r", "pwr"])
@pytest.mark.parametrize("params", [{}, {"temperature": 0}, {"presence_penalty": 1, "n": 2}], ids=str)
def test_a_drafter_equal_to_the_target_is_always_right(kinds, params):
    rig = Rig(groups(kinds), proposer=twin(kinds))
    rig.run(PROMPT, max_tokens=60, **params)
    assert rig.metric(metrics.ACCEPTED_TOKENS) == rig.metric(metrics.DRAFT_TOKENS) > 40
    drafter = rig.core.proposer.executor
    shapes = {
        shape for plan in drafter.plans for shape in zip(plan.query_lens, plan.num_samples, strict=True)
    }
    assert (2, 2) in shapes and (2, 1) not in shapes  # which would take the drafter off mono
    assert rig.metric(metrics.MONO_STEPS) < 15 and rig.metric(metrics.STANDARD_STEPS) == 0


@pytest.mark.parametrize("kinds", ["p", "w", "r", "pwr"])
def test_rejected_drafts_roll_back(kinds):
    rig = Rig(groups(kinds), proposer=NgramProposer())
    rig.run(PROMPT, max_tokens=100)
    assert 30 < rig.metric(metrics.ACCEPTED_TOKENS) < rig.metric(metrics.DRAFT_TOKENS)


def test_ids_and_logprobs_are_cut_together_at_a_stop_among_the_drafts():
    rig = Rig(groups("pr"), proposer=twin("pr"))
    answer = rig.run(PROMPT, max_tokens=60, stop_token_ids=[6], min_tokens=9)
    assert answer.reason() == "stop" and 1 < len(answer.deltas[0][-1].token_ids) < 6


@pytest.mark.parametrize("is_cheap", [True, False])
def test_drafts_that_are_never_accepted_soon_stop(row_clock, is_cheap):
    """On the simulated clock, which leaves out what proposing costs. docs/performance.md has real timings."""
    Rig(groups("p", 100)).run(PROMPT, max_tokens=300)
    plain = row_clock[0]
    rig = Rig(groups("p", 100), proposer=Wrong(is_cheap))
    rig.run(PROMPT, max_tokens=300)
    assert rig.metric(metrics.DRAFT_TOKENS) > 0 and row_clock[0] - plain < 1.03 * plain


def test_drafting_resumes_when_the_text_becomes_predictable():
    class Late(NgramProposer):
        def propose(self, sequences, counts):
            proposer = Wrong(True) if len(sequences[0].tokens.output) < 60 else super()
            return proposer.propose(sequences, counts)

    rig = Rig(groups("p", 100), proposer=Late())
    rig.run(PROMPT, max_tokens=160)
    assert rig.metric(metrics.ACCEPTED_TOKENS) > 30


def test_drafts_never_push_a_step_off_mono():
    rig = Rig(groups("p", 400), proposer=NgramProposer(), max_num_seqs=32, budget=512)
    for seed in range(30):
        rig.add(PROMPT, max_tokens=20, seed=seed)
    rig.run_until_idle()
    assert 30 < max(sum(plan.query_lens) for plan in rig.worker.plans[1:]) <= 64


@pytest.mark.parametrize(("asked", "granted"), [(None, None), (64, 64), (10**6, 96)])
def test_a_draft_model_takes_the_servers_cache_type_and_as_much_of_its_context_as_it_can(asked, granted):
    draft = tiny("llama", max_position_embeddings=96)
    config = make_config(
        model="target", method="draft", draft_model=draft, kv_cache_dtype="fp8", max_model_len=asked
    )
    assert (draft_config(config).kv_cache_dtype, draft_config(config).max_model_len) == ("fp8", granted)


def test_the_length_is_the_one_with_the_best_rate():
    luck = random.Random(0)
    for _ in range(200):
        chance, cost = luck.random(), luck.random()
        rates = [sum(chance**i for i in range(length + 1)) / (1 + length * cost) for length in range(8)]
        assert best_length(chance, cost, 7) == rates.index(max(rates))


def test_ngram_lookup_agrees_with_a_plain_search():
    luck = random.Random(0)
    for _ in range(500):
        ids = luck.choices([0, 1, 256, 65536], k=luck.randrange(1, 40))  # whose bytes match across ids
        ends = [
            end
            for length in (2, 3, 5, 8)
            for end in range(length, len(ids))
            if ids[end - length : end] == ids[-length:]
        ]
        assert continuation(pack(ids), 4) == ((ids[ends[-1] :] * 4)[:4] if ends else [])
