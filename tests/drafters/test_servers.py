"""Drafters in real servers: across ranks, behind prefill/decode pairs, under a grammar and through sleep."""

import asyncio
import operator

import pytest

from atomlike import AsyncLLM, SamplingParams
from tests.drafters.harness import NUM_LEARNED, PROMPTS, RealRig, learned_drafter, random_drafter
from tests.support import pd
from tests.support.checkpoints import tiny
from tests.support.tiers import EXHAUSTIVE

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("free_drafts")]
ASKED = {"max_tokens": NUM_LEARNED, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
REPLAY = {"ATOMLIKE_ENABLE_REPLAYSSM": "1"}


def flags(settings):
    return [word for name, value in settings.items() for word in (f"--{name}", value)]


def answers(service):
    replies = [service.json("/v1/completions", ASKED | {"prompt": prompt}) for prompt in PROMPTS]
    return [reply["choices"][0]["token_ids"] for reply in replies]


def plain_answers(family):
    rig = RealRig(tiny(family))
    return [rig.greedy(prompt, NUM_LEARNED) for prompt in PROMPTS]


def acceptance_rate(service):
    return service.metric("spec_accepted_tokens_total") / service.metric("spec_draft_tokens_total")


def test_kimi_k3_with_dspark_from_pp2_to_tp2_dcp2_over_mooncake():
    """The drafter knows these answers only by the prompts' hidden states, so its cache has arrived."""
    model, settings = learned_drafter("kimi_k3", "dspark_mla")
    prefill_flags = ["-pp", 2, "--max-num-batched-tokens", 8, *flags(settings)]
    decode_flags = ["-tp", 2, "-dcp", 2, "--block-size", 4, *flags(settings)]
    with pd.deployment(model, "mooncake", prefill_flags, decode_flags, pd.ALL_ON | REPLAY) as servers:
        prefill, decode, front = servers
        assert answers(front) == plain_answers("kimi_k3")
        pd.assert_only_decoded(decode, mono=False)
        assert acceptance_rate(decode) > 0.4
        assert answers(prefill) == plain_answers("kimi_k3") and acceptance_rate(prefill) > 0.4
        pd.wait_for_idle(prefill, decode)


def test_deepseek_v4_with_mtp_from_pp2_to_tp2_with_other_blocks():
    """The prompts end inside a group of each compressor, so decode finishes entries from prefill's tails."""
    model, settings = learned_drafter("deepseek_v4", "mtp")
    prefill_flags = ["-pp", 2, "--max-num-batched-tokens", 7, *flags(settings)]
    decode_flags = ["-tp", 2, "--block-size", 2, *flags(settings)]
    with pd.deployment(model, "shm", prefill_flags, decode_flags, pd.ALL_ON) as (prefill, decode, front):
        for _ in range(2):  # the second time, decode has some of the entries in its prefix cache
            assert answers(front) == plain_answers("deepseek_v4")
        pd.assert_only_decoded(decode)
        assert acceptance_rate(decode) > 0.4
        pd.wait_for_idle(prefill, decode)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "layout",
    [{"tensor_parallel_size": 2, "decode_context_parallel_size": 2}, {"pipeline_parallel_size": 2}],
    ids=str,
)
def test_a_drafter_that_reuses_its_selection_drafts_alike_on_several_ranks(layout):
    """Drafts that are kept by force become the text, so it shows any that differs."""
    model, settings = random_drafter("glm_moe_dsa", "mtp")
    settings |= {"num_speculative_tokens": 3, "spec_decode_acceptance_length": 4, "block_size": 4}
    params = SamplingParams(max_tokens=17, temperature=0, ignore_eos=True)

    async def tokens(**more):
        async with AsyncLLM(model, threads=1, dtype="float32", **settings, **more) as llm:
            return [token async for delta in llm.generate(PROMPTS[0], params) for token in delta.token_ids]

    assert asyncio.run(tokens(**layout)) == asyncio.run(tokens())


@pytest.mark.parametrize("drafting", ["decode", pytest.param("prefill", marks=EXHAUSTIVE)])
def test_a_pair_that_disagrees_on_its_drafter_still_answers(drafting):
    model, settings = learned_drafter("qwen3_next", "mtp")
    sides = [flags(settings) if side == drafting else [] for side in ("prefill", "decode")]
    with pd.deployment(model, "shm", *sides, pd.ALL_ON) as (_, decode, front):
        assert answers(front) == plain_answers("qwen3_next")
        pd.assert_only_decoded(decode)
        assert bool(decode.metric("spec_draft_tokens_total")) == (drafting == "decode")


def test_a_drafter_follows_a_grammar_and_survives_sleep():
    model, settings = learned_drafter("qwen3", "eagle3")
    params = SamplingParams(max_tokens=NUM_LEARNED, temperature=0, ignore_eos=True, logprobs=1)

    def counts(llm):
        values = dict(line.split() for line in llm.metrics().splitlines() if line.startswith("atomlike:spec"))
        return [float(values[f"atomlike:spec_{kind}_tokens_total"]) for kind in ("draft", "accepted")]

    async def generate(llm, **structure):
        """The tokens with their logprobs, and how many drafts were verified and accepted."""
        before = counts(llm)
        deltas = [delta async for delta in llm.generate(PROMPTS[0], params, **structure)]
        answer = [pair for delta in deltas for pair in zip(delta.token_ids, delta.logprobs, strict=True)]
        return answer, *map(operator.sub, counts(llm), before)

    async def run(**settings):
        async with AsyncLLM(model, threads=1, **settings) as llm:
            results = [await generate(llm)]
            await llm.sleep(2)
            await llm.wake_up()
            await llm.update_weights(str(model))
            # The grammars come last. The drafter fails under them, so the next request would draft little.
            results += [await generate(llm, regex=regex) for regex in (None, r"(.|\n)*", "([ab]{3},){8}")]
            return zip(*results, strict=True)

    async def both():
        return await asyncio.gather(run(), run(**settings))

    (plain, _, _), (drafted, verified, (before_sleep, after_sleep, *_)) = asyncio.run(both())
    assert drafted == plain
    assert min(before_sleep, after_sleep) > NUM_LEARNED / 4
    assert sum(verified[2:]) > 0
