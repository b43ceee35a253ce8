"""A drafter that does not fit its target stops start-up, and the message names what is wrong."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from atomlike.config import make_config
from atomlike.errors import ConfigError
from atomlike.models.loader.checkpoint import open_checkpoint, open_drafter
from tests.drafters.harness import RealRig, random_drafter
from tests.support.checkpoints import tiny
from tests.support.drafters import tiny_drafter


def altered(tmp_path, family, kind, config=None, tensors=None):
    """The model, and settings for a copy of its drafter. A tensor that is given as None is left out."""
    model, settings = random_drafter(family, kind)
    folder = shutil.copytree(settings["draft_model"], tmp_path / "drafter")
    config_file, [weights] = folder / "config.json", folder.glob("*.safetensors")
    config_file.write_text(json.dumps(json.loads(config_file.read_text()) | (config or {})))
    stored = {name: x.clone() for name, x in load_file(weights).items()} | (tensors or {})
    save_file({name: x for name, x in stored.items() if x is not None}, weights)
    return model, settings | {"draft_model": folder}


@pytest.mark.parametrize(
    ("family", "kind", "key", "value"),
    [
        ("kimi_k3", "dspark_mla", "hidden_size", 64),
        ("kimi_k3", "dspark_mla", "target_hidden_size", 64),
        ("kimi_k3", "dspark_mla", "vocab_size", 300),
        ("kimi_k3", "dspark_mla", "target_num_hidden_layers", 93),
        ("kimi_k3", "dspark_mla", "target_layer_ids", [0, 4]),
        ("kimi_k3", "dspark_mla", "target_layer_ids", []),
        ("kimi_k3", "dspark_mla", "mask_token_id", 331),
        ("kimi_k3", "dspark_mla", "markov_head_type", "rnn"),
        ("kimi_k3", "dspark_mla", "architectures", ["DSparkDraftModel"]),
        ("qwen3", "dspark_gqa", "num_target_layers", 36),
        ("qwen3", "dspark_gqa", "architectures", ["Qwen3ForCausalLM"]),
        ("llama", "eagle3", "draft_vocab_size", 32000),
        ("llama", "eagle3", "num_hidden_layers", 2),
        ("llama", "eagle3", "architectures", []),
        ("llama", "eagle3", "norm_before_fc", True),
        ("qwen3", "eagle3_speculators", "eagle_aux_hidden_state_layer_ids", [2, 16, 29]),
    ],
    ids=str,
)
def test_a_field_that_does_not_fit_is_named(tmp_path, family, kind, key, value):
    model, settings = altered(tmp_path, family, kind, {key: value})
    with pytest.raises(ConfigError, match=rf"^--draft-model: config.json: {key} is "):
        RealRig(model, **settings)


@pytest.mark.parametrize(
    ("family", "kind", "tensors", "message"),
    [
        ("kimi_k3", "dspark_mla", {"markov_head.markov_w2.weight": None}, "markov_w2.weight is missing"),
        (
            "kimi_k3",
            "dspark_mla",
            {"context_proj.weight": torch.ones(72, 72)},
            "context_proj.weight has shape",
        ),
        ("llama", "eagle3", {"d2t": None}, "d2t is missing"),
        ("llama", "eagle3", {"lm_head.weight": None}, "lm_head.weight is missing"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(tmp_path, family, kind, tensors, message):
    model, settings = altered(tmp_path, family, kind, tensors=tensors)
    with pytest.raises(ConfigError, match=f"^--draft-model: tensor .*{message}"):
        RealRig(model, **settings)


def test_a_reduced_vocabulary_must_lie_within_the_targets(tmp_path):
    [weights] = tiny_drafter("eagle3", tiny("llama")).glob("*.safetensors")
    model, settings = altered(tmp_path, "llama", "eagle3", tensors={"d2t": load_file(weights)["d2t"] + 331})
    with pytest.raises(ConfigError, match="d2t gives token ids outside"):
        RealRig(model, **settings)


@pytest.mark.parametrize(
    ("family", "overrides", "message"),
    [
        ("llama", {}, "architectures is"),
        ("deepseek_v3", {"num_nextn_predict_layers": 0}, "num_nextn_predict_layers is 0"),
        ("qwen3_next", {}, r"tensor mtp\..* is missing"),
    ],
)
def test_mtp_needs_a_checkpoint_that_has_the_layer(family, overrides, message):
    with pytest.raises(ConfigError, match=f"^--method mtp: .*{message}"):
        RealRig(tiny(family), method="mtp", hf_overrides=overrides)


def test_only_its_mtp_layer_can_draft_for_a_model_with_several_residual_streams():
    drafter = tiny_drafter("eagle3", tiny("llama"))
    with pytest.raises(
        ConfigError, match=r"^--draft-model: DeepseekV4ForCausalLM has several residual streams"
    ):
        RealRig(tiny("deepseek_v4"), method="eagle3", draft_model=drafter)


def test_mtp_is_refused_where_deepseek_v4_has_a_dspark_drafter_in_its_place():
    with pytest.raises(ConfigError, match=r"^--method mtp: this checkpoint has dspark_block_size"):
        RealRig(tiny("deepseek_v4"), method="mtp", hf_overrides={"dspark_block_size": 5})


def test_confidence_scheduling_needs_the_head(tmp_path):
    model, settings = altered(tmp_path, "qwen3", "dspark_gqa", {"enable_confidence_head": False})
    with pytest.raises(ConfigError, match="enable_confidence_head is false"):
        RealRig(model, dspark_config={"confidence_schedule": True}, **settings)


def test_only_an_mla_drafter_can_share_a_cache_that_dcp_splits():
    model, settings = random_drafter("deepseek_v3", "eagle3")
    config = make_config(model=model, tensor_parallel_size=2, decode_context_parallel_size=2, **settings)
    with pytest.raises(ConfigError, match=r"^--draft-model: .*-dcp.* needs an MLA cache"):
        open_drafter(config, open_checkpoint(config))
