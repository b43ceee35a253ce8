"""Shrinks a config.json to a tiny model of the same architecture, to rehearse with --load-dummy."""

from collections.abc import Mapping
from typing import Any

from atomlike.models.families.common import FULL, SLIDING
from atomlike.models.registry import read_spec, text_config
from atomlike.models.spec import AttentionSpec

_LAYERS = 4  # enough for a hybrid model's whole pattern of layers
_DRAFTER_LAYERS = 2
# These keys are capped. Intermediate sizes span at least two MXFP4 groups, so experts stay quantized at TP 2.
_LIMITS = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
    "shared_intermediate_size": 64,
    "intermediate_size_mlp": 128,
    "dense_intermediate_size": 128,
    "routed_expert_hidden_size": 32,
    "q_lora_rank": 32,
    "o_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
    "index_n_heads": 8,
    "index_head_dim": 32,
    "index_topk": 64,
    "swa_head_dim": 32,
    "swa_v_head_dim": 16,
    "rotary_dim": 16,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_head_dim": 16,
    "first_k_dense_replace": 1,
    "attn_res_block_size": 2,
    "max_window_layers": 2,
    "num_experts_per_tok": 2,
    "num_experts_per_token": 2,
    "n_group": 2,
    "num_expert_group": 2,
    "topk_group": 1,
    "markov_rank": 32,
}
# These keys are set instead of capped, because a smaller odd number would not divide between two ranks.
_COUNTS = {
    "num_key_value_heads": 2,
    "o_groups": 2,
    "swa_num_attention_heads": 4,
    "swa_num_key_value_heads": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_num_heads": 4,
    "n_routed_experts": 8,
    "num_experts": 8,
    "num_local_experts": 8,
}


def shrink(config_json: Mapping[str, Any], vocab_size: int = 512) -> dict[str, Any]:
    """Keeps every kind of layer, the quantization and the context length, and allows TP, PP and DCP of 2."""
    original = read_spec(config_json)
    config = _narrowed(text_config(config_json), vocab_size)
    config["num_hidden_layers"] = min(len(original.layers), _LAYERS)
    if "mlp_layer_types" in config:
        config["mlp_layer_types"] = config["mlp_layer_types"][:1] + config["mlp_layer_types"][-1:] * (
            _LAYERS - 1
        )
    if ratios := config.get("compress_ratios"):  # the list goes on through the MTP layers
        config["compress_ratios"] = ratios[: config["num_hidden_layers"]] + ratios[len(original.layers) :]
    if attentions := [layer.mixer for layer in original.layers if isinstance(layer.mixer, AttentionSpec)]:
        config |= _attention_keys(config, attentions)
    if "linear_attn_config" in config:
        config["linear_attn_config"] = {**config["linear_attn_config"], "num_heads": 4, "head_dim": 16}
    return config


def _attention_keys(config: Mapping[str, Any], original: list[AttentionSpec]) -> dict[str, Any]:
    """The keys of a narrowed `config` that must follow its fewer layers and its smaller heads."""
    changes: dict[str, Any] = {}
    windows = [each.sliding_window for each in original]
    if all(windows[:_LAYERS]) and not all(windows):  # The first full layer would be cut off.
        changes["layer_types"] = [SLIDING] * (_LAYERS - 1) + [FULL]
    if any(each.block_selection for each in original):
        changes["sparse_attention_config"] = (config.get("sparse_attention_config") or {}) | {
            "sparse_num_index_heads": config["num_key_value_heads"],
            "sparse_index_dim": config["head_dim"],
        }
    for key in ("rope_scaling", "rope_parameters"):
        if factors := (config.get(key) or {}).get("long_factor"):  # LongRoPE lists one for each rotated pair.
            count = len(factors) * config["head_dim"] // original[0].head_dim
            changes[key] = config[key] | dict.fromkeys(("short_factor", "long_factor"), [1.0] * count)
    return changes


def shrink_drafter(config_json: Mapping[str, Any], target: Mapping[str, Any]) -> dict[str, Any]:
    """Shrinks the config.json of an EAGLE3 or DSpark drafter to fit `target`, which `shrink` has made."""
    config, depth, vocab_size = text_config(config_json), target["num_hidden_layers"], target["vocab_size"]
    # Trainers nest some keys, which would escape the changes below.
    layers, eagle, dflash = (
        config.pop(key, None) or {} for key in ("transformer_layer_config", "eagle_config", "dflash_config")
    )
    config = layers | {key: value for key, value in config.items() if value is not None} | eagle | dflash
    is_reduced = (
        config.get("draft_vocab_size", 0) != config.get("vocab_size") and "draft_vocab_size" in config
    )
    config = _narrowed(config, vocab_size) | {
        "hidden_size": target["hidden_size"],
        "num_hidden_layers": min(config.get("num_hidden_layers", 1), _DRAFTER_LAYERS),
        "max_position_embeddings": target["max_position_embeddings"],
    }
    # The taps are spread over the target's layers, so that they cross the stages of a pipeline.
    num_taps = min(len(config.get("target_layer_ids") or range(3)), depth)
    taps = [index * depth // num_taps for index in range(num_taps)]
    config["target_layer_ids" if "target_layer_ids" in config else "eagle_aux_hidden_state_layer_ids"] = taps
    fitted = {
        "target_hidden_size": target["hidden_size"],
        "target_num_hidden_layers": depth,
        "num_target_layers": num_taps if "kv_lora_rank" in config else depth,
        "draft_vocab_size": vocab_size // 2 if is_reduced else vocab_size,
        "mask_token_id": vocab_size - 1,
        "layer_types": config.get("layer_types", [])[:_DRAFTER_LAYERS],
    }
    return config | {key: value for key, value in fitted.items() if key in config}


def _narrowed(config: dict[str, Any], vocab_size: int) -> dict[str, Any]:
    config |= {key: min(config[key], most) for key, most in _LIMITS.items() if config.get(key) is not None}
    config |= {key: count for key, count in _COUNTS.items() if config.get(key, 0) != 0}
    config |= {"num_attention_heads": 4, "head_dim": 32, "vocab_size": vocab_size}
    return config | {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
