"""The parts of `AsyncLLM` that the worker needs, and that the fleet's tests cannot see."""

import asyncio

import pytest

from atomlike import AsyncLLM, SamplingParams
from tests.support.checkpoints import CHAT_TEMPLATE, tiny


@pytest.mark.slow
def test_an_engine_describes_itself_and_lets_a_rendered_chat_reason_first():
    async def answer(llm, **options):
        params = SamplingParams(max_tokens=12, seed=1)
        return "".join(
            [out.text async for out in llm.generate("Hi<think>", params, choice=["yes"], **options)]
        )

    async def main():
        settings = {"num_kv_blocks": 20, "block_size": 8, "override_generation_config": {"top_k": 3}}
        async with AsyncLLM(tiny("llama"), threads=1, reasoning_parser="qwen3", **settings) as llm:
            engine = llm.describe()
            assert (engine.context_length, engine.num_kv_blocks, engine.block_tokens) == (160, 20, 8)
            assert (engine.reasoning_parser, engine.chat_template) == ("think", CHAT_TEMPLATE)
            assert engine.sampling_defaults == {"top_k": 3} and engine.kv_event_sources == ()
            assert await answer(llm) == "yes"
            assert await answer(llm, allow_reasoning=True) == ""  # It is still reasoning.

    asyncio.run(main())
