"""What the zoo-wide tests cannot show: the published spellings of configs, and each family's own choices."""

import json

import pytest
import torch

from atomlike.config import make_config
from atomlike.deploy.shrink import shrink
from atomlike.models.loader.checkpoint import open_checkpoint
from atomlike.models.registry import read_spec
from tests.models.harness import TOKENS, assert_close, config_of, edited, load, logprobs, make_ops, run
from tests.support.checkpoints import oracle_logprobs, tiny


def respelled(family, *dropped, **added):
    return {key: value for key, value in config_of(family).items() if key not in dropped} | added


@pytest.mark.parametrize(
    ("family", "names"),
    [
        ("granitemoehybrid", ["shared_mlp.input_linear.weight"]),
        ("phi3", ["self_attn.qkv_proj.weight", "mlp.gate_up_proj.weight"]),
        ("gemma3_text", ["pre_feedforward_layernorm.weight", "post_feedforward_layernorm.weight"]),
        ("llama4_text", ["feed_forward.experts.gate_up_proj", "feed_forward.router.weight"]),
        ("mimo_v2_flash", ["self_attn.attention_sink_bias", "mlp.experts.0.gate_proj.weight"]),
        ("minimax_m2", ["block_sparse_moe.e_score_correction_bias", "block_sparse_moe.experts.0.w1.weight"]),
    ],
)
def test_the_zoo_has_the_published_tensor_names(family, names):
    stored = open_checkpoint(make_config(model=tiny(family))).tensors
    assert {f"model.layers.1.{name}" for name in names} <= stored.keys()


@pytest.mark.parametrize("has_head", [False, True])
def test_a_mistral3_that_does_not_say_ties_its_head_only_if_it_stores_none(tmp_path, caplog, has_head):
    def store_head(tensors):
        embedding = tensors["model.embed_tokens.weight"]
        tensors.pop("lm_head.weight", None)
        tensors.update({"lm_head.weight": embedding.flip(0)} if has_head else {})

    stated = edited(tiny("ministral3"), tmp_path / "stated", store_head, tie_word_embeddings=not has_head)
    wrapper = {"architectures": ["Mistral3ForConditionalGeneration"], "tie_word_embeddings": ...}
    assert torch.equal(logprobs(edited(stated, tmp_path / "silent", **wrapper)), logprobs(stated))
    assert "lm_head differs" not in caplog.text


def test_xiaomis_config_means_what_the_one_of_transformers_does():
    published = respelled(
        "mimo_v2_flash", "layer_types", "mlp_layer_types", "rope_parameters", "rms_norm_eps",
        hybrid_layer_pattern=[0, 1], moe_layer_freq=[0, 1], layernorm_epsilon=1e-5, sliding_window=23,
        sliding_window_size=23, rope_theta=5e6, swa_rope_theta=1e4, partial_rotary_factor=0.334,
        swa_num_key_value_heads=4, swa_head_dim=24, swa_v_head_dim=16, n_shared_experts=None,
    )  # fmt: skip
    assert read_spec(published) == read_spec(config_of("mimo_v2_flash"))
    changes = {"hybrid_layer_pattern": [1, 0], "moe_layer_freq": [1, 0], "swa_rope_theta": 77}
    first, second = read_spec(published | changes | {"swa_num_key_value_heads": 1}).layers
    assert (first.mixer.sliding_window, first.mixer.rope.theta, first.mixer.num_kv_heads) == (24, 77, 1)
    assert (first.feed_forward.num_experts, second.mixer.sinks, second.mixer.rope.theta) == (6, False, 5e6)


def test_minimaxs_name_for_fp8_is_read():
    scheme = {"quant_method": "fp8", "fmt": "float8_e4m3fn", "weight_block_size": [128, 128]}
    assert read_spec(config_of("minimax_m2", quantization_config=scheme)).quantization.block == (128, 128)


def test_gemmas_first_spelling_scales_only_the_full_layers(tmp_path):
    old = {
        "rope_theta": 500.0,
        "rope_local_base_freq": 50.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    }
    dropped = dict.fromkeys(("rope_parameters", "layer_types", "_sliding_window_pattern"), ...)
    folder = edited(tiny("gemma3_text"), tmp_path / "m", **dropped, **old, sliding_window_pattern=2)
    assert_close(logprobs(folder), oracle_logprobs(folder, TOKENS))


@pytest.mark.parametrize(("dtype", "scale"), [("bfloat16", 8.5), ("float32", 72**0.5)])
def test_gemmas_embedding_scale_has_the_weights_dtype(tmp_path, dtype, scale):
    (tmp_path / "config.json").write_text(json.dumps(config_of("gemma3_text", hidden_size=72)))
    assert load(tmp_path, load_dummy=True, dtype=dtype).spec.embedding_scale == pytest.approx(scale)


def test_a_shrunk_gemma_keeps_a_full_layer():
    config = respelled("gemma3_text", "layer_types", "sliding_window_pattern", num_hidden_layers=12)
    assert [layer.mixer.sliding_window for layer in read_spec(shrink(config)).layers] == [24, 24, 24, 0]


def test_a_short_context_takes_longropes_short_list_and_another_fingerprint(tmp_path):
    settings = config_of("phi3")["rope_parameters"] | {"short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5]}
    folder, ops, tokens = (
        edited(tiny("phi3"), tmp_path / "m", rope_parameters=settings),
        make_ops(),
        TOKENS[:16],
    )
    short, long = (run(ops, [load(folder, max_model_len=size)], tokens, (15, 1)) for size in (16, 17))
    assert_close(short, oracle_logprobs(folder, tokens))
    assert_close(long, oracle_logprobs(folder, TOKENS)[:16])
    assert not torch.allclose(short, long, atol=0.01)
    opened = [open_checkpoint(make_config(model=folder, max_model_len=size)) for size in (16, 17, None)]
    assert opened[0].fingerprint != opened[1].fingerprint == opened[2].fingerprint
