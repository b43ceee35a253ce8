import math
from statistics import fmean

import pytest
from tokenizers import Tokenizer

from atomlike import LLM, SamplingParams, hub
from tests.models.harness import load, make_ops, run
from tests.support.checkpoints import oracle_logprobs
from tests.support.processes import GRANITE, GRANITE_4, SMOL, Service
from tests.support.word_problems import PROBLEMS

pytestmark = pytest.mark.slow


def test_granite_moe_chats_on_mono():
    hub.locate(GRANITE, weights=True)  # 2.7 GB, which can take longer than a server is given to start
    with Service("serve", GRANITE, "--max-model-len", 512, env={"ATOMLIKE_MONO_ENABLE": "require"}) as server:
        messages = [{"role": "user", "content": "What is the capital of Australia? Answer in one sentence."}]
        reply = server.json(
            "/v1/chat/completions", {"messages": messages, "temperature": 0, "max_tokens": 40}
        )
        [choice] = reply["choices"]
        assert "Canberra" in choice["message"]["content"]
        assert choice["finish_reason"] == "stop"
        assert server.json("/server_info")["mono"]["segments"] == 1
        assert server.metric("decode_steps_total", path="mono") >= reply["usage"]["completion_tokens"] - 1


def test_granite_4_matches_transformers():
    folder, ops = hub.locate(GRANITE_4, weights=True), make_ops("cpu")
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(PROBLEMS[0]["question"]).ids[:24]
    ours = run(ops, [load(folder, ops=ops)], tokens, chunks=(13, 9, 1, 1))
    assert (ours - oracle_logprobs(folder, tokens)).abs().max() < 1e-3


def test_int8_keeps_perplexity_within_one_percent():
    texts = [f"{problem['question']}\n{problem['answer']}" for problem in PROBLEMS]

    def perplexity(quantization):
        with LLM(SMOL, quantization=quantization) as llm:
            outputs = llm.generate(texts, SamplingParams(max_tokens=0, prompt_logprobs=0))
        return math.exp(-fmean(entry.logprob for output in outputs for entry in output.prompt_logprobs))

    stored = perplexity(None)
    assert stored < 7
    assert 0 < abs(perplexity("int8") / stored - 1) < 0.01
