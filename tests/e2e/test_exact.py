"""The real engine on real weights: close to `transformers`, and the same bits however a request is run."""

import time

import openai
import pytest

from atomlike import hub
from tests.support.checkpoints import oracle_logprobs
from tests.support.processes import SMOL, Service

STORY = (
    "The lighthouse keeper climbed the stairs each evening, counting them as he went, and lit the great lamp "
    "before the fishing boats turned for home. One winter night the lamp would not light, so he"
)


def complete(server, prompts, tokens):
    body = {"prompt": prompts, "max_tokens": tokens, "seed": 11, "top_p": 0.9, "logprobs": 2}
    reply = server.json("/v1/completions", body | {"ignore_eos": True, "return_token_ids": True})
    return [(choice["token_ids"], choice["logprobs"]) for choice in reply["choices"]], reply


def check_every_way(model, prompts, tokens, blocks):
    small_pool_flags = [
        "--threads",
        1,
        "--max-num-batched-tokens",
        13,
        "--block-size",
        4,
        "--num-kv-blocks",
        blocks,
    ]
    plain, other = (
        Service("serve", model),
        Service("serve", model, *small_pool_flags, env={"ATOMLIKE_MONO_ENABLE": "0"}),
    )
    with plain, other:
        alone = [complete(plain, prompt, tokens)[0][0] for prompt in prompts]
        batched, reply = complete(plain, prompts, tokens)
        assert batched == alone
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
        assert (
            plain.metric("decode_steps_total", path="standard")
            == 0
            < plain.metric("decode_steps_total", path="mono")
        )

        assert complete(other, prompts, tokens)[0] == alone
        assert other.metric("preemptions_total") > 0
        assert other.metric("decode_steps_total", path="mono") == 0


def test_bits_hold_alone_batched_cached_chunked_and_preempted():
    check_every_way(SMOL, [STORY, STORY[:90], "Once upon a time", "def main():"], 24, 20)


@pytest.fixture(scope="module")
def smol():
    with Service("serve", SMOL) as server:
        yield server


def test_the_openai_client_chats_with_transformers_logprobs(smol):
    client = openai.OpenAI(base_url=f"{smol.url}/v1", api_key="none")
    reply = client.chat.completions.create(
        model=SMOL,
        messages=[{"role": "user", "content": "What is the capital of France? Then describe it."}],
        temperature=0,
        max_tokens=48,
        logprobs=True,
        extra_body={"return_token_ids": True},
    )
    [choice] = reply.choices
    assert "Paris" in choice.message.content
    expected = oracle_logprobs(hub.locate(SMOL), reply.prompt_token_ids + choice.token_ids)
    rows = expected[len(reply.prompt_token_ids) - 1 : -1]
    errors = [
        abs(row[token] - entry.logprob)
        for row, token, entry in zip(rows, choice.token_ids, choice.logprobs.content, strict=True)
    ]
    assert sum(errors) / len(errors) < 0.01


def test_an_idle_server_uses_no_cpu(smol):
    def spent():
        return sum(sum(process.cpu_times()[:2]) for process in smol.family())

    complete(smol, "Hello", 4)
    before = spent()
    time.sleep(1)
    assert spent() - before < 0.05  # a spinning thread would take the whole second


def test_resident_memory_is_the_weights_and_little_more(smol):
    complete(smol, STORY * 12, 4)
    weights, cached = 269e6, 1024 * 23_040
    assert sum(process.memory_info().rss for process in smol.family()) < weights + cached + 600e6
