"""DeepSeek-V4's unfinished groups survive rejected drafts and prefix hits, at the published ratios."""

import pytest

from atomlike.engine.spec_decode.ngram import NgramProposer
from atomlike.protocol import metrics
from tests.drafters.harness import RealRig
from tests.support.checkpoints import tiny
from tests.support.pd import ids

# With two likely tokens, an n-gram draft is accepted about half of the time.
TWO_TOKENS = {"temperature": 1, "seed": 3, "logit_bias": dict.fromkeys([10, 11], 100), "logprobs": 2}


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "fp8"])
def test_entries_that_drafts_have_touched_serve_a_later_prompt_with_the_same_bits(kv_cache_dtype):
    model = tiny("deepseek_v4", compress_rate_hca=128)
    settings = {"max_model_len": 512, "num_kv_blocks": 512, "kv_cache_dtype": kv_cache_dtype}
    plain = RealRig(model, enable_prefix_caching=False, **settings)
    rig = RealRig(model, proposer=NgramProposer(), method="ngram", max_num_batched_tokens=50, **settings)
    first = ids(110), TWO_TOKENS | {"max_tokens": 150}
    [[(tokens, _, _)]] = wanted = plain.generate(first)
    assert rig.generate(first) == wanted
    assert 10 < rig.acceptance[0] < rig.acceptance[1] - 10
    second = first[0] + tokens + ids(120, seed=1), TWO_TOKENS | {"max_tokens": 10}
    assert rig.generate(second) == plain.generate(second)
    assert rig.metric(metrics.CACHED_TOKENS) == 256
