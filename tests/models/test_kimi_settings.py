"""Settings that Kimi-K3's release does not use mean what they do in Moonshot's code."""

import pytest

from atomlike.models.registry import read_spec, text_config
from tests.models.harness import TOKENS, assert_close, config_of, edited, logprobs
from tests.support import kimi_k3
from tests.support.checkpoints import tiny

K3_DEFAULTS = {
    "routed_scaling_factor": 1.0,
    "rms_norm_eps": 1e-6,
    "num_shared_experts": 0,
    "first_k_dense_replace": 0,
    "activation_situ_beta": 1.0,
}


def test_an_absent_key_has_moonshots_default():
    stated = text_config(config_of("kimi_k3")) | K3_DEFAULTS
    assert read_spec({key: stated[key] for key in stated.keys() - K3_DEFAULTS.keys()}) == read_spec(stated)


@pytest.mark.parametrize(("family", "renormalizes"), [("kimi_k3", False), ("kimi_linear", True)])
def test_only_kimi_k3_leaves_a_lone_experts_score_as_it_is(family, renormalizes):
    spec = read_spec(text_config(config_of(family), {"num_experts_per_token": 1}))
    assert spec.layers[-1].feed_forward.renormalize == renormalizes


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_a_null_linear_beta_leaves_the_up_projection_unbounded(tmp_path, backend):
    def with_beta(beta):
        inner = config_of("kimi_k3")["text_config"] | {"activation_situ_linear_beta": beta}
        return edited(tiny("kimi_k3"), tmp_path / str(beta), text_config=inner)

    assert_close(logprobs(with_beta(None), backend=backend), kimi_k3.logprobs(with_beta(1e9), TOKENS))
