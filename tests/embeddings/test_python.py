"""`embed` on `LLM` and `AsyncLLM`."""

import asyncio

import numpy as np
import pytest

from atomlike import LLM, AsyncLLM, RequestError, SamplingParams
from tests.support.checkpoints import tiny
from tests.support.embedders import embedder, oracle_embedding
from tests.support.pd import ids

PROMPTS = [ids(length, seed) for seed, length in enumerate((70, 1, 33))]
SETTINGS = {"threads": 1, "dtype": "float32", "num_kv_blocks": 64, "max_model_len": 128}


def test_llm_embeds_one_prompt_or_many():
    with LLM(tiny("qwen3"), **SETTINGS) as llm:
        results = llm.embed([*PROMPTS, "Some text"])
        for result in results:
            wanted = oracle_embedding("qwen3", result.prompt_token_ids, "last")
            np.testing.assert_allclose(result.outputs.embedding, wanted, atol=2e-5)
        [again], [text] = llm.embed(np.array(PROMPTS[0])), llm.embed("Some text")
        assert (again.embedding, again.cached_tokens) == (results[0].embedding, 64)
        assert text.embedding == results[3].embedding and llm.embed([]) == []
        [cut] = llm.embed(PROMPTS[0], dimensions=np.int64(5), truncate_prompt_tokens=9)
        assert (len(cut.embedding), cut.prompt_token_ids) == (5, PROMPTS[0][:9])
        with pytest.raises(RequestError, match=r"prompt: has 129 tokens.*at index 1 of the batch"):
            llm.embed(["a", ids(129)])
        with pytest.raises(TypeError, match="dimension"):
            llm.embed("a", dimension=5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "headless", "layout"),
    [
        ("qwen2", True, {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}),
        ("qwen3_next", False, {"data_parallel_size": 2, "method": "ngram"}),
    ],
)
def test_every_layout_embeds(family, headless, layout, tmp_path):
    async def generate(llm):
        params = SamplingParams(max_tokens=30, temperature=0, ignore_eos=True)
        return [token async for output in llm.generate(PROMPTS[2], params) for token in output.token_ids]

    async def run():
        model = embedder(tmp_path, family, "mean", headless=headless)
        async with AsyncLLM(model, max_num_batched_tokens=16, **SETTINGS, **layout) as llm:
            if headless:
                return await llm.embed(PROMPTS * 2)
            results, beside = await asyncio.gather(llm.embed(PROMPTS * 2), generate(llm))
            assert beside == await generate(llm)
            return results

    ours = [result.outputs.embedding for result in asyncio.run(run())]
    np.testing.assert_allclose(ours[:3], [oracle_embedding(family, p, "mean") for p in PROMPTS], atol=2e-5)
    assert ours[:3] == ours[3:]
