"""P/D with every kind of cache, and between unequal parallel layouts."""

import numpy as np
import pytest

from tests.support import pd
from tests.support.checkpoints import tiny
from tests.support.tiers import EXHAUSTIVE

pytestmark = pytest.mark.slow

PATH = "/v1/completions"
ASKED = {"max_tokens": 10, "ignore_eos": True, "logprobs": 1, "return_token_ids": True}
# The second extends the first, so that both sides start from their prefix caches.
PROMPTS = [pd.ids(67), pd.ids(67) + pd.ids(90, 1), pd.ids(1, 2), pd.ids(64, 3)]


@pytest.mark.parametrize(
    ("family", "connector", "prefill_flags", "decode_flags"),
    [
        ("gpt_oss", "mooncake", ["--block-size", 5], []),
        ("qwen3_next", "shm", ["--max-num-batched-tokens", 24], ["--block-size", 8]),
        ("kimi_k3", "mooncake", [], []),
        ("kimi_linear", "shm", ["-pp", 2], ["-pp", 3]),
        pytest.param("deepseek_v4", "shm", ["-pp", 2], ["--block-size", 8], marks=EXHAUSTIVE),
    ],
)
def test_windows_states_and_stages_keep_every_bit(family, connector, prefill_flags, decode_flags):
    model = tiny(family)
    deployment = pd.deployment(model, connector, prefill_flags, decode_flags, pd.ALL_ON)
    with pd.server(model) as single, deployment as (prefill, decode, front):
        for number, prompt in enumerate(PROMPTS * 2):
            body = ASKED | {"prompt": prompt, "n": 2, "seed": number}
            assert pd.answer(front, PATH, body, True) == pd.answer(single, PATH, body, True)
        pd.assert_only_decoded(decode)
        pd.wait_for_idle(prefill, decode)


@pytest.mark.parametrize(
    ("family", "connector", "prefill_flags", "decode_flags"),
    [
        ("kimi_k3", "mooncake", ["-pp", 2], ["-tp", 2, "-dcp", 2]),
        ("qwen3_5", "shm", ["-tp", 2], ["-pp", 2]),
        pytest.param("glm_moe_dsa", "shm", ["-pp", 2], ["-tp", 2, "-dcp", 2], marks=EXHAUSTIVE),
        pytest.param("deepseek_v4", "mooncake", ["-pp", 2], ["-tp", 2], marks=EXHAUSTIVE),
    ],
)
def test_unequal_layouts_send_the_first_token_once(family, connector, prefill_flags, decode_flags):
    model, exact = tiny(family), ["--kv-cache-dtype", "float32"]
    deployment = pd.deployment(model, connector, prefill_flags + exact, decode_flags + exact, pd.ALL_ON)
    with pd.server(model, *exact) as single, deployment as (prefill, decode, front):
        for prompt in PROMPTS:
            body = ASKED | {"prompt": prompt, "temperature": 0}
            got, expected = (pd.answer(each, PATH, body, True)["0"] for each in (front, single))
            assert got["token_ids"] == expected["token_ids"]
            scores = (answer["logprobs"]["token_logprobs"] for answer in (got, expected))
            assert np.abs(np.subtract(*scores)).mean() < 0.001
        assert decode.metric("generation_tokens_total") == 10 * len(PROMPTS)
        splits_context = "-dcp" in decode_flags
        pd.assert_only_decoded(decode, mono=not splits_context)
        assert bool(decode.json("/server_info")["mono"]["reason"]) == splits_context
        pd.wait_for_idle(prefill, decode)
