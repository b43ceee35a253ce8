from collections import Counter

import numpy as np
import pytest
import torch

from atomlike.ops.select import make_ops
from atomlike.protocol.plan import FAILED_TOKEN, LogitBias, Plan, SamplingExtras, SamplingMetadata
from atomlike.worker.sampler import Sampler, uniform

ODDS = [0.05, 0.4, 0.1, 0.25, 0.2]


def sample(rows=1, extras=None, logits=None, **settings):
    sampler = Sampler(make_ops(torch.device("cpu"), torch.float32, 1, "cpu"), torch.from_numpy)
    sampler.update_metadata([SamplingMetadata(req_pool_idx=0, **{"prompt_len": 1} | settings)])
    plan = Plan(
        req_pool_indices=[0],
        start_positions=[3],
        query_lens=[rows],
        num_samples=[rows],
        token_ids=b"",
        extras={0: extras} if extras else {},
    )
    return sampler.sample(plan, torch.tensor(logits or np.log(ODDS).tolist()).repeat(rows, 1)).read()


def packed(*ids):
    return np.array(ids, np.int32).tobytes()


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, ODDS),
        ({"temperature": 0.5}, [odd**2 for odd in ODDS]),
        ({"top_k": 2}, [0, 0.4, 0, 0.25, 0]),
        ({"top_k": 2**31}, ODDS),
        ({"top_p": 0.7}, [0, 0.4, 0, 0.25, 0.2]),
        ({"top_k": 3, "top_p": 0.7}, [0, 0.4, 0, 0.25, 0]),
        ({"min_p": 0.2}, [0, 0.4, 0.1, 0.25, 0.2]),
        ({"temperature": 1e-30}, [0, 1, 0, 0, 0]),
        ({"logit_bias": LogitBias.pack({0: np.log(8), 1: -100})}, [0.4, 0, 0.1, 0.25, 0.2]),
    ],
    ids=str,
)
def test_draws_follow_the_distribution(settings, weights):
    counts = Counter(sample(5000, **{"temperature": 1.0, "seed": 7} | settings).sampled_token_ids)
    assert set(counts) == {token for token, weight in enumerate(weights) if weight}
    assert [counts[token] / 5000 for token in range(5)] == pytest.approx(
        np.divide(weights, sum(weights)), abs=0.025
    )


def test_seeds_choices_and_positions_give_separate_streams():
    draws = [
        uniform(seed, choice, position)
        for seed in (0, 1, 2**64 - 1)
        for choice in range(4)
        for position in range(9)
    ]
    assert len(set(draws)) == len(draws)


def test_stop_ids_are_masked_only_before_min_tokens():
    assert sample(4, stop_ids=packed(1, 3), stops_allowed_from=6).sampled_token_ids == [4, 4, 1, 1]


def test_logprobs_are_the_models_own():
    result = sample(
        temperature=0.1,
        logprobs=2,
        stop_ids=packed(1),
        stops_allowed_from=9,
        logit_bias=LogitBias.pack({2: 50}),
    )
    logprobs = result.logprobs[0]
    assert (result.sampled_token_ids, logprobs.top_ids) == ([2], [1, 3])
    assert [logprobs.logprob, *logprobs.top_logprobs] == pytest.approx(np.log([0.1, 0.4, 0.25]))


def test_repetition_counts_the_prompt_and_the_other_penalties_do_not():
    history = SamplingExtras(token_history=packed(1, 0, 0, 0))
    assert sample(extras=history, repetition_penalty=2.0).sampled_token_ids == [3]
    assert sample(extras=history, presence_penalty=2.0).sampled_token_ids == [1]
    assert sample(extras=history, frequency_penalty=-0.8).sampled_token_ids == [0]  # 3 x 0.8 passes ln 8
    assert sample(extras=history, presence_penalty=-0.8).sampled_token_ids == [1]


def test_a_drafted_row_is_penalized_only_for_what_precedes_it():
    assert sample(
        3, SamplingExtras(token_history=packed(0, 0, 0, 0, 1, 3)), presence_penalty=2.0
    ).sampled_token_ids == [
        1,
        3,
        4,
    ]


def test_masks_that_leave_nothing_fail_the_row():
    assert sample(2, SamplingExtras(grammar_bitmasks=[b"\x05", b"\x00"])).sampled_token_ids == [
        2,
        FAILED_TOKEN,
    ]


def test_a_first_token_pair_has_the_token_with_and_without_the_stop_mask():
    result = sample(extras=SamplingExtras(first_token_pair=True), stop_ids=packed(1), logprobs=0)
    masked, allowed = result.first_token_pairs[0]
    assert (result.sampled_token_ids, masked.token, allowed.token, list(result.logprobs)) == ([1], 3, 1, [0])
    assert (masked.logprobs.logprob, allowed.logprobs.logprob) == pytest.approx(np.log([0.25, 0.4]))
