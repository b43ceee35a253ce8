import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from atomlike.config import make_config
from atomlike.errors import ConfigError
from atomlike.models.loader.checkpoint import open_checkpoint
from atomlike.models.registry import text_config
from tests.models.harness import config_of, edited
from tests.models.real_configs import DEEPSEEK_V3
from tests.support.checkpoints import FAMILIES, tiny

YARN = {"rope_type": "yarn", "factor": 4.0}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ORIGINAL = {"original_max_position_embeddings": 32}


def fingerprint(folder, **settings):
    return open_checkpoint(make_config(model=folder, **settings)).fingerprint


@pytest.fixture
def open_config(tmp_path):
    """Opens a checkpoint that has only this config.json. A value of ... removes its key."""

    def open_it(config):
        (tmp_path / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v is not ...}))
        return open_checkpoint(make_config(model=tmp_path, load_dummy=True, dtype="bfloat16"))

    return open_it


def test_the_fingerprint_of_a_fixed_checkpoint_never_changes(tmp_path):
    """If this fails, servers of this release will not pair with servers of the last one."""
    rope = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096, "mscale_all_dim": 1.0}
    extra = {"rope_scaling": rope, "moe_renormalize": True, "routed_scaling_factor": 2.0, "use_cache": True}
    (tmp_path / "config.json").write_text(json.dumps(DEEPSEEK_V3 | extra | {"num_nextn_predict_layers": 1}))
    tensors = {f"model.layers.{i}.weight": torch.arange(i, i + 200.0) for i in range(1100)}
    save_file(tensors, tmp_path / "model.safetensors")
    assert fingerprint(tmp_path) == "ed7f2e24c308afdcb3db80356823fb8f"
    assert fingerprint(tmp_path, dtype="float16", quantization="int8") == "7669a396c39f3e32cf9eafdf17c5fa41"


def test_weights_dtype_quantization_and_overrides_change_the_fingerprint():
    folder = tiny("qwen2")
    fingerprints = [
        fingerprint(folder),
        fingerprint(tiny("qwen2", seed=1)),
        fingerprint(folder, load_dummy=True),
        fingerprint(folder, quantization="int8"),
        fingerprint(folder, dtype="float16"),
        fingerprint(folder, hf_overrides={"rope_theta": 99.0}),
        fingerprint(folder, hf_overrides={"rms_norm_eps": 0.5}),
    ]
    assert len(set(fingerprints)) == len(fingerprints)


def test_key_order_and_whitespace_do_not_matter(tmp_path):
    folder = edited(tiny("kimi_k3"), tmp_path / "m")
    text = (folder / "config.json").read_text()
    backwards = json.loads(text, object_pairs_hook=lambda pairs: dict(reversed(pairs)))
    (folder / "config.json").write_text(json.dumps(backwards, indent=7))
    assert fingerprint(folder) == fingerprint(tiny("kimi_k3"))


def test_an_override_equals_the_same_edit_of_the_file(tmp_path):
    folder = edited(tiny("qwen2"), tmp_path / "m", rms_norm_eps=0.5)
    assert fingerprint(folder) == fingerprint(tiny("qwen2"), hf_overrides={"rms_norm_eps": 0.5})


@pytest.mark.parametrize(
    "changes",
    [
        {"transformers_version": "4.1", "_name_or_path": "/elsewhere", "use_cache": False, "auto_map": {}},
        {"initializer_range": 0.5, "attention_dropout": 0.5, "router_aux_loss_coef": 0.5},
        {"bos_token_id": 7, "eos_token_id": [8, 9], "pad_token_id": ...},
        {"dtype": ..., "torch_dtype": "bfloat16"},
        {"dtype": "float32"},  # the server is told to use bfloat16
        {"max_position_embeddings": 64},
        {"max_position_embeddings": ..., "model_max_length": 64},
        {"num_local_experts": ..., "num_experts": 6},
        {"embedding_multiplier": 3},
        {"rope_parameters": ..., "rope_theta": 10000, "rope_scaling": None},
        {"quantization_config": None, "vision_config": {"depth": 1}},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_keys_and_spellings_that_leave_the_math_alone_do_not_matter(open_config, changes):
    config = config_of("granitemoe")
    assert open_config(config | changes).fingerprint == open_config(config).fingerprint


@pytest.mark.parametrize(
    ("rope", "matters"),
    [
        ({"rope_type": "linear", "factor": 2.0}, False),
        (YARN | ORIGINAL, False),
        (LLAMA3 | ORIGINAL, False),
        (YARN, True),  # the original context defaults to max_position_embeddings
        (LLAMA3, True),
        (YARN | ORIGINAL | {"factor": None}, True),  # the factor is the ratio of the two contexts
    ],
)
def test_the_context_length_matters_only_where_rope_depends_on_it(open_config, rope, matters):
    short, long = (
        open_config(config_of("qwen3", rope_parameters=rope, max_position_embeddings=length)).fingerprint
        for length in (128, 2048)
    )
    assert (short != long) == matters


@pytest.mark.parametrize("family", FAMILIES)
def test_every_edit_that_changes_the_math_changes_the_fingerprint(open_config, family):
    def math_of(checkpoint):
        return replace(checkpoint.spec, dtype=None, max_position_embeddings=0, has_vision=False)

    config = text_config(config_of(family))
    original = open_config(config)
    edits = [{key: value} for key in config for value in (..., None, True, False, 0.5, 2, 8)]
    rope = config.get("rope_parameters") or {}
    edits += [{"rope_parameters": rope | {key: 3.0}} for key in (*rope, "mscale_all_dim")]
    edits += [{"rope_scaling": YARN}, {"quantization_config": {"quant_method": "fp8"}}]
    changed = 0
    for edit in edits:
        try:
            checkpoint = open_config(config | edit)
        except ConfigError:
            continue
        if math_of(checkpoint) != math_of(original):
            changed += 1
            assert checkpoint.fingerprint != original.fingerprint, edit
    assert changed > 10
