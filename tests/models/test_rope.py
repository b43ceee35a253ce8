import pytest

from atomlike.errors import ConfigError
from atomlike.models.registry import read_spec, text_config
from tests.models.harness import TOKENS, assert_close, config_of, edited, logprobs
from tests.support.checkpoints import oracle_logprobs, tiny

ORIGINAL = {"original_max_position_embeddings": 32}
KINDS = [
    {"rope_type": "default"},
    {"rope_type": "linear", "factor": 3.0},
    {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL},
    {"rope_type": "llama3", "factor": 16.0, "low_freq_factor": 1.0, "high_freq_factor": 1.0, **ORIGINAL},
    {"rope_type": "yarn", "factor": 4.0},
    {"rope_type": "yarn", "factor": 4.0, "beta_fast": 4, "attention_factor": 1.3, **ORIGINAL},
    {"rope_type": "yarn", "factor": 4.0, "mscale": 0.5, "mscale_all_dim": 1.0, "truncate": False, **ORIGINAL},
    {"rope_type": "yarn", "factor": None, "truncate": None, **ORIGINAL},
]


def ropes(config):
    return [layer.mixer.rope for layer in read_spec(config).layers]


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_matches_transformers(tmp_path, kind):
    folder = edited(tiny("qwen3"), tmp_path / "m", rope_parameters={**kind, "rope_theta": 500.0})
    assert_close(logprobs(folder), oracle_logprobs(folder, TOKENS))


@pytest.mark.parametrize("kind", KINDS)
def test_all_spellings_agree(kind):
    new = {**kind, "rope_theta": 500.0}
    old = {key.removeprefix("rope_"): value for key, value in kind.items()}
    expected = ropes(config_of("qwen3", rope_parameters=new))
    for spelling in (
        {"rope_theta": 500, "rope_scaling": kind},
        {"rope_theta": 500, "rope_scaling": old},
        {"rope_theta": 500, "rope_parameters": kind},
        {"rope_scaling": new},
        {"rope_parameters": {"full_attention": new, "sliding_attention": {"rope_theta": 7.0}}},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}, "rope_scaling": old},
    ):
        assert ropes(config_of("qwen3", rope_parameters=None) | spelling) == expected


def test_each_layer_type_gets_its_own_settings(tmp_path):
    settings = {"full_attention": {"rope_theta": 500.0}, "sliding_attention": {"rope_theta": 7.0}}
    assert [rope.theta for rope in ropes(config_of("gpt_oss", rope_parameters=settings))] == [7.0, 500.0]
    both = logprobs(edited(tiny("gpt_oss"), tmp_path / "m", rope_parameters=settings))
    for one in settings.values():
        assert not both.allclose(logprobs(tiny("gpt_oss"), hf_overrides={"rope_parameters": one}), atol=0.01)


def test_an_override_beats_the_other_spelling():
    new, old = config_of("qwen3"), config_of("qwen3", rope_parameters=None, rope_scaling=KINDS[1])
    assert ropes(text_config(new, {"rope_theta": 77.0}))[0].theta == 77.0
    assert set(ropes(text_config(old, {"rope_parameters": {"rope_type": "default"}}))[0].freq_factors) == {
        1.0
    }


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, 'rope_scaling.type is "dynamic".*"yarn"'),
        (
            {"rope_parameters": {"rope_type": "longrope", **ORIGINAL}},
            "rope_parameters.long_factor is missing",
        ),
        ({"rope_parameters": {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta is 0.1"),
        ({"rope_parameters": {"full_attention": {"rope_type": "ntk"}}}, 'full_attention.rope_type is "ntk"'),
        ({"rope_parameters": {"sliding_attention": {}}}, "full_attention is missing"),
        ({"rope_scaling": {"rope_type": "linear"}}, "factor is missing"),
        ({"rope_scaling": {"factor": 2.0}}, "rope_type is missing"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
    ],
)
def test_what_is_not_understood_is_never_a_default(settings, message):
    with pytest.raises(ConfigError, match=message):
        read_spec(config_of("qwen3", **settings))
