"""Speculation on real weights and kernels: the same bits as plain decoding, with verification on mono."""

import asyncio
import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

from atomlike import AsyncLLM, SamplingParams
from atomlike.errors import ConfigError
from tests.support import pd
from tests.support.checkpoints import tiny

pytestmark = pytest.mark.usefixtures("free_drafts")

PATH = "/v1/completions"
PROMPT = [10 + i % 7 for i in range(45)]
FEW = dict.fromkeys([10, 11, 12], 100)  # so that a random model repeats itself
COMMON = {"max_tokens": 50, "seed": 5, "logprobs": 2, "ignore_eos": True}
CASES = [
    ({"temperature": 0, "logit_bias": FEW}, {}),
    ({"n": 3, "logit_bias": FEW}, {}),
    ({"top_p": 0.9, "top_k": 40}, {}),
    ({"logit_bias": FEW, "frequency_penalty": 0.3, "repetition_penalty": 1.01}, {}),
    ({"logit_bias": FEW, "stop_token_ids": [12], "min_tokens": 20}, {}),
    ({"allowed_token_ids": [58, 59, 60], "bad_words": ["XX", "YXY", "ZZ"], "n": 2}, {}),
    ({}, {"regex": "([ab]{3},){8}"}),
]


async def answer(llm, params, structure):
    choices = {}
    async for delta in llm.generate(PROMPT, SamplingParams(**COMMON, **params), **structure):
        ids, logprobs, ends = choices.setdefault(delta.index, ([], [], []))
        ids += delta.token_ids
        logprobs += delta.logprobs or []
        ends += [delta.finish_reason] if delta.finish_reason else []
    return choices


async def run(model, **settings):
    async with AsyncLLM(model, threads=1, block_size=8, **settings) as llm:
        answers = [await answer(llm, *case) for case in CASES]
        assert await asyncio.gather(*(answer(llm, *case) for case in CASES)) == answers
        text = llm.metrics()
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    return answers, {re.sub("^atomlike:", "", s.name) + s.labels.get("path", ""): s.value for s in samples}


@pytest.mark.parametrize(
    ("family", "drafter"),
    [
        ("qwen3_next", None),
        pytest.param("llama", "llama", marks=pytest.mark.slow),
        pytest.param("gpt_oss", "qwen3_next", marks=pytest.mark.slow),
    ],
)
def test_speculation_gives_the_same_bits(family, drafter):
    method = {"method": "draft", "draft_model": tiny(drafter)} if drafter else {"method": "ngram"}

    async def both():
        return await asyncio.gather(run(tiny(family)), run(tiny(family), **method))

    (plain, _), (drafted, values) = asyncio.run(both())
    assert drafted == plain
    assert values["spec_accepted_tokens_total"] > 0
    assert (values["spec_accepted_tokens_total"] == values["spec_draft_tokens_total"]) == (family == drafter)
    assert values["decode_steps_totalmono"] > 0 == values["decode_steps_totalstandard"]
    assert values["kv_cache_blocks_used"] == 0


@pytest.mark.slow
def test_a_drafter_with_another_vocabulary_is_refused():
    with pytest.raises(ConfigError, match="must share the model's vocabulary"):
        asyncio.run(run(tiny("llama"), method="draft", draft_model=tiny("llama", vocab_size=340)))


@pytest.mark.slow
def test_replicas_speculate_behind_pd():
    model, drafting = tiny("qwen3_next"), ["-dp", 2, "--method", "ngram"]
    asked = COMMON | {"prompt": PROMPT, "n": 2, "logit_bias": FEW, "return_token_ids": True}
    bodies = [asked | {"seed": seed, "data_parallel_rank": seed % 2} for seed in range(6)]
    deployment = pd.deployment(model, "shm", ["-dp", 2], drafting, pd.ALL_ON)
    with pd.running(pd.server(model)) as [single], deployment as (prefill, decode, front):
        for body in bodies:
            unpinned = body | {"data_parallel_rank": None}
            assert pd.answer(front, PATH, body, True) == pd.answer(single, PATH, unpinned, True)
        pd.assert_only_decoded(decode)
        pd.wait_for_idle(prefill, decode)
        assert decode.metric("spec_accepted_tokens_total") > 0
        assert [each.metric("requests_total", replica="1") for each in (prefill, decode)] == [3, 3]
