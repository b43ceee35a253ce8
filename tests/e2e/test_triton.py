"""Whole models on the Triton kernels, against `transformers`: interpreted, and with `-m gpu` on a card."""

import pytest
import torch

from atomlike.ops.select import make_ops
from tests.models import harness
from tests.support.checkpoints import FAMILIES, oracle_logprobs, tiny
from tests.support.interpreter import interpreted
from tests.support.processes import Service
from tests.support.tiers import DISTINCT_FAMILIES, tiered

TOKENS = harness.TOKENS[:39]
CHUNKS = (35, 3, 1)  # a prefill over two chunks of the delta rule, a short one, and a decode step
INTERPRETED = pytest.param("cpu", {"TRITON_INTERPRET": "1"}, id="interpreted")
ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


def logprobs(folder):
    ops = make_ops(torch.device("cpu"), torch.float32, 1, "triton")
    for choices in ops.choices.values():
        del choices[1:]  # nothing may fall to the reference
    return harness.run(ops, [harness.load(folder, ops=ops)], TOKENS, CHUNKS).numpy()


@pytest.mark.slow
@pytest.mark.parametrize("family", tiered(FAMILIES, DISTINCT_FAMILIES))
def test_every_family_matches_on_the_standard_path(family):
    actual = torch.from_numpy(interpreted(logprobs, tiny(family)))
    harness.assert_close(actual, oracle_logprobs(tiny(family), TOKENS))


@pytest.mark.slow
@pytest.mark.parametrize(("device", "env"), [INTERPRETED, pytest.param("cuda", {}, marks=ON_GPU, id="gpu")])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_a_server_answers_with_transformers_logprobs(family, device, env):
    env = {**env, "ATOMLIKE_BACKEND": "triton", "ATOMLIKE_MONO_ENABLE": "0"}
    prompts = [TOKENS[:21], TOKENS[30:]]
    with Service("serve", tiny(family), "--device", device, "--dtype", "float32", env=env) as server:
        assert set(server.json("/server_info")["ops"].values()) == {"triton"}
        body = {"prompt": prompts, "max_tokens": 3, "seed": 1, "top_k": 9, "logprobs": 0}
        reply = server.json("/v1/completions", body | {"ignore_eos": True, "return_token_ids": True})
        assert server.metric("decode_steps_total", path="standard") > 0
    for prompt, choice in zip(prompts, reply["choices"], strict=True):
        tokens = choice["token_ids"]
        oracle = oracle_logprobs(tiny(family), prompt + tokens)[len(prompt) - 1 : -1]
        harness.assert_close(torch.tensor(choice["logprobs"]["token_logprobs"]), oracle[range(3), tokens])
        assert all(token in row.topk(9).indices for token, row in zip(tokens, oracle, strict=True))
