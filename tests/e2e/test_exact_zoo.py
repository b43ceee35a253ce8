"""Every family gives the same bits however its tokens come to be computed."""

import json

import pytest

from tests.support.checkpoints import tiny
from tests.support.processes import Service
from tests.support.tiers import SERVED_ZOO

pytestmark = pytest.mark.slow
BODY = {"max_tokens": 40, "seed": 5, "logprobs": 2, "ignore_eos": True, "return_token_ids": True}


def prompts(salt):
    return [
        [(salt + 7 * i + 3 * j * j) % 320 + 5 for j in range(size)] for i, size in enumerate((70, 33, 48, 21))
    ]


def answers(server, prompt, **fields):
    reply = server.json("/v1/completions", BODY | {"prompt": prompt} | fields)
    return [(choice["token_ids"], choice["logprobs"]) for choice in reply["choices"]]


def role(name):
    return "--kv-transfer-config", json.dumps({"kv_role": name})


@pytest.mark.parametrize("family", SERVED_ZOO)
def test_mono_standard_chunked_cached_preempted_and_disaggregated_agree(family):
    small = "--max-num-batched-tokens", 13, "--block-size", 4, "--num-kv-blocks", 40, "--threads", 1
    window = {"sliding_window": 100} if family == "mistral" else {}  # a shorter one never fills the pool
    model = tiny(family, **window)
    small_pool = Service("serve", model, *small, *role("kv_producer"), env={"ATOMLIKE_MONO_ENABLE": "0"})
    large = (
        ("--block-size", 8) if family == "deepseek_v4" else ()
    )  # or else no prompt fills a compressed block
    large_pool = Service(
        "serve", model, *large, *role("kv_consumer"), env={"ATOMLIKE_MONO_ENABLE": "require"}
    )
    with small_pool, large_pool:
        alone = [answer for prompt in prompts(0) for answer in answers(large_pool, prompt)]
        computed = large_pool.metric("prefill_tokens_computed_total")
        assert answers(large_pool, prompts(0)) == alone
        assert large_pool.metric("prefill_tokens_computed_total") < 2 * computed  # so the cache was used

        # Without logprobs a plan runs several steps. A longer prompt then reads the KV that those wrote.
        ids = [answer[0] for answer in answers(large_pool, prompts(2), logprobs=None)]
        assert ids == [answer[0] for answer in answers(small_pool, prompts(2))]
        longer = prompts(2)[0] + ids[0]
        assert answers(large_pool, longer, max_tokens=2) == answers(small_pool, longer, max_tokens=2)

        assert answers(small_pool, prompts(0)) == alone
        assert small_pool.metric("preemptions_total") > 0
        assert small_pool.metric("decode_steps_total", path="mono") == 0

        prompt, computed = prompts(1)[0], large_pool.metric("prefill_tokens_computed_total")
        prefill_request = {
            "prompt": prompt,
            "max_tokens": 1,
            "kv_transfer_params": {"do_remote_decode": True},
        }
        ticket = small_pool.json("/v1/completions", BODY | prefill_request)["kv_transfer_params"]
        assert answers(large_pool, prompt, kv_transfer_params=ticket) == answers(small_pool, prompt)
        assert large_pool.metric("prefill_tokens_computed_total") == computed
        assert large_pool.metric("decode_steps_total", path="standard") == 0
