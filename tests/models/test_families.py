import logging
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from atomlike.cli import main
from atomlike.errors import ConfigError
from atomlike.models import registry
from atomlike.models.config_fields import ConfigFields
from atomlike.models.registry import read_spec, text_config
from atomlike.ops.record import record
from tests.models.harness import (
    BLOCK,
    TOKENS,
    assert_close,
    config_of,
    edited,
    ints,
    load,
    logprobs,
    make_batch,
    make_caches,
    make_ops,
)
from tests.support import kimi_k3
from tests.support.checkpoints import FAMILIES, oracle_logprobs, tiny
from tests.support.tiers import ZOO

WRAPPERS = {
    "KimiK3ForConditionalGeneration": "kimi_linear",
    "KimiK25ForConditionalGeneration": "deepseek_v3",
    "Mistral3ForConditionalGeneration": "ministral3",
    "Gemma3ForConditionalGeneration": "gemma3_text",
    "Llama4ForConditionalGeneration": "llama4_text",
}


@pytest.mark.parametrize("family", FAMILIES)
def test_prefill_and_decode_match_the_oracle(family):
    expected = oracle_logprobs(tiny(family), TOKENS)
    assert_close(logprobs(tiny(family)), expected)
    assert_close(logprobs(tiny(family), backend="cpu"), expected)


def test_every_family_has_a_tiny_checkpoint():
    tested = {read_spec(config_of(family)).architecture for family in FAMILIES} | WRAPPERS.keys()
    assert all(tested & set(family.architectures) for family in registry.FAMILIES)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        (
            "llama",
            {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False, "dtype": "float16"},
        ),
        ("mistral", {"sliding_window": None, "dtype": "float32"}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
        (
            "qwen3_moe",
            {
                "norm_topk_prob": False,
                "mlp_only_layers": [0],
                "use_sliding_window": True,
                "sliding_window": 9,
            },
        ),
        (
            "granitemoehybrid",
            {"num_local_experts": 6, "num_experts_per_tok": 2, "position_embedding_type": "nope"},
        ),
        ("phi3", {"sliding_window": 9, "rope_parameters": {"rope_type": "default"}}),
        (
            "llama4_text",
            {"use_qk_norm": False, "attention_bias": True, "moe_layers": [0]},
        ),  # no norm in Maverick
        ("glm4_moe", {"use_qk_norm": False, "norm_topk_prob": False, "partial_rotary_factor": 0.25}),
        ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True}),
        ("deepseek_v3", {"n_group": 1, "topk_group": 1, "n_shared_experts": 1}),  # as in Kimi-K2
        ("kimi_linear", {"q_lora_rank": 28, "moe_renormalize": False}),
    ],
)
def test_optional_parts_match_the_oracle(family, changes):
    folder = tiny(family, **changes)
    assert_close(logprobs(folder, tp=2), oracle_logprobs(folder, TOKENS))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("deepseek_v3", {"norm_topk_prob": None, "rope_interleave": None}),  # both default to true
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}),
    ],
)
def test_edited_keys_mean_what_they_do_to_transformers(tmp_path, family, changes):
    folder = edited(tiny(family), tmp_path / "m", **changes)
    assert_close(logprobs(folder), oracle_logprobs(folder, TOKENS))


def test_the_slow_kimi_k3_with_its_additions_off_is_kimi_linear(tmp_path):
    def real_names(tensors):
        for name in [name for name in tensors if "layers.0.block_sparse_moe" in name]:
            tensors[name.replace("block_sparse_moe", "mlp")] = tensors.pop(name)

    keys = {"num_experts": 6, "num_experts_per_token": 2, "moe_renormalize": True}
    folder = edited(tiny("kimi_linear"), tmp_path / "m", real_names, **keys)
    assert_close(kimi_k3.logprobs(folder, TOKENS), oracle_logprobs(tiny("kimi_linear"), TOKENS))


@pytest.mark.parametrize(("architecture", "family"), WRAPPERS.items())
def test_a_multimodal_checkpoint_with_no_additions_is_its_text_model(tmp_path, caplog, architecture, family):
    def nest(tensors):
        for name in list(tensors):
            tensors[f"language_model.{name}"] = tensors.pop(name)

    inner = config_of(family)
    whole = {"architectures": [architecture], "text_config": inner, "vision_config": {}}
    folder = edited(tiny(family), tmp_path / "m", nest, **dict.fromkeys(inner, ...) | whole)
    with caplog.at_level(logging.INFO, "atomlike"):
        assert torch.equal(logprobs(folder), logprobs(tiny(family)))
    assert "skipping the vision tower" in caplog.text


@pytest.mark.parametrize("padding", [0.0, 1.0])
def test_kimi_k3_may_pad_a_log_only_with_zeros(tmp_path, padding):
    def pad(tensors):
        for name in [name for name in tensors if name.endswith("A_log")]:
            tensors[name] = torch.nn.functional.pad(tensors[name], (0, 16), value=padding)

    folder = edited(tiny("kimi_k3"), tmp_path / "m", pad)
    if padding:
        with pytest.raises(ConfigError, match=r"A_log has shape \[20\]"):
            load(folder)
    else:
        assert torch.equal(logprobs(folder), logprobs(tiny("kimi_k3")))


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
@pytest.mark.parametrize("stacked_experts", [False, True])
def test_qwen3_5_with_a_vision_tower_serves_text(tmp_path, family, stacked_experts):
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    text = AutoModelForCausalLM.from_pretrained(tiny(family))
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 72}
    config = AutoConfig.for_model(family, text_config=text.config.to_dict(), vision_config=vision)
    whole = AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    whole.model.language_model, whole.lm_head = text.model, text.lm_head
    whole.save_pretrained(tmp_path, save_original_format=not stacked_experts)
    assert torch.equal(logprobs(tmp_path), logprobs(tiny(family)))


@pytest.mark.parametrize("family", ZOO)
def test_a_recording_replays_on_other_tokens(family):
    """Any torch arithmetic or copy in a layer would be missing from the recorded calls."""
    ops, decoder = make_ops(), load(tiny(family))
    parts = decoder.cache_parts(BLOCK, "float32")
    batch, caches = (
        make_batch(parts, [0] * 9, 0, 9, 0, logits_indices=ints([2, 8])),
        make_caches(parts, TOKENS),
    )
    recording = record(ops, lambda ops: [decoder.logits(ops, *decoder.forward(ops, batch, caches))])
    batch.input_ids.copy_(ints(TOKENS[:9]))
    for call in recording.calls:
        ops.run(call)
    assert_close(recording.outputs[0].log_softmax(-1), logprobs(tiny(family))[[2, 8]])


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        (
            "llama",
            {"architectures": ["GemmaForCausalLM"]},
            "GemmaForCausalLM is not supported.*LlamaForCausalLM",
        ),
        ("llama", {"architectures": None}, "names no `architectures`"),
        ("llama", {"hidden_act": "gelu"}, 'hidden_act is "gelu"; supported: "silu"'),
        ("llama", {"hidden_size": None}, "hidden_size is missing"),
        ("llama", {"num_hidden_layers": 0}, "num_hidden_layers is 0"),
        ("llama", {"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000"),
        ("llama", {"vocab_size": "331"}, 'vocab_size is "331"'),
        ("llama", {"num_key_value_heads": 3}, "num_key_value_heads is 3"),
        ("llama", {"head_dim": 17}, "head_dim is 17"),
        ("llama", {"rms_norm_eps": float("nan")}, "rms_norm_eps is NaN"),
        ("llama", {"tie_word_embeddings": "no"}, "tie_word_embeddings"),
        ("llama", {"final_logit_softcapping": 30.0}, "final_logit_softcapping is 30"),
        (
            "qwen3",
            {"layer_types": ["full_attention", "chunked_attention"]},
            "chunked_attention.*sliding_attention",
        ),
        ("qwen3", {"num_hidden_layers": 3}, "layer_types.*each of 3 layers"),
        (
            "llama",
            {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8},
            "layer_types.*supported: full_attention in every layer",
        ),
        ("granitemoehybrid", {"layer_types": ["mamba", "attention"]}, "Mamba in 1 of its 2 layers"),
        ("granitemoehybrid", {"layer_types": None}, "Mamba in 2 of its 2 layers"),
        ("gemma3_text", {"hidden_activation": "gelu"}, 'hidden_activation is "gelu"'),
        ("llama4_text", {"num_experts_per_tok": 2}, "num_experts_per_tok is 2; supported: 1"),
        ("minimax_m2", {"attn_type_list": [0, 1]}, "attn_type_list"),
        ("mimo_v2_flash", {"moe_layer_freq": [0]}, "moe_layer_freq.*0 or 1 for each of 2 layers"),
        ("mixtral", {"num_experts_per_tok": 7}, "num_experts_per_tok is 7"),
        ("deepseek_v3", {"scoring_func": "softmax"}, 'scoring_func is "softmax"'),
        ("deepseek_v3", {"topk_method": "greedy"}, 'topk_method is "greedy"'),
        ("deepseek_v3", {"n_group": 5}, "n_group is 5"),
        ("qwen3_5", {"attn_output_gate": False}, "attn_output_gate is false"),
        ("kimi_linear", {"mla_use_nope": False}, "mla_use_nope is false"),
        ("kimi_linear", {"moe_router_activation_func": "softmax"}, "moe_router_activation_func"),
    ],
)
def test_a_config_that_cannot_work_is_refused_by_name(family, changes, message):
    with pytest.raises(ConfigError, match=message):
        read_spec(config_of(family, **changes))


@pytest.mark.parametrize("family", FAMILIES)
def test_no_value_of_any_key_gives_anything_but_a_config_error(family):
    config = text_config(config_of(family))
    refused = 0
    for key in [*config, "rope_scaling", "quantization_config", "text_config"]:
        for value in (None, -1, 0, 1.5, "x", [], [{}], {"x": 1}, True):
            try:
                read_spec(config | {key: value})
            except ConfigError:
                refused += 1
    assert refused > 50


def test_an_override_wins_however_the_key_is_spelled_or_nested():
    spec = read_spec(text_config(config_of("kimi_k3"), {"num_hidden_layers": 2, "num_local_experts": 4}))
    assert (len(spec.layers), spec.layers[1].feed_forward.num_experts) == (2, 4)
    spec = read_spec(text_config(config_of("kimi_k3"), {"text_config": {"rms_norm_eps": 0.5}}))
    assert (spec.rms_norm_eps, spec.hidden_size) == (0.5, 72)


def test_the_models_command_lists_every_architecture(capsys):
    assert main(["models"]) == 0
    listed = capsys.readouterr().out
    assert all(name in listed for family in registry.FAMILIES for name in family.architectures)


def test_the_manual_lists_every_family_and_its_example_works():
    manual = (Path(__file__).parents[2] / "docs/models.md").read_text()
    assert all(f"| {family.name} |" in manual for family in registry.FAMILIES)
    example = {}
    exec(re.search("```python\n(.*?)```", manual, re.DOTALL)[1], example)
    assert example["granite"](ConfigFields(config_of("granite"))) == read_spec(config_of("granite"))


def test_reading_a_checkpoint_loads_no_torch():
    code = "import sys, atomlike.models.loader.checkpoint, atomlike.deploy.shrink\n"
    code += "sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
