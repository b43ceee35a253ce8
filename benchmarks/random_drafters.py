"""One-layer drafters of SmolLM2-360M's size with random weights. They cost what trained ones would.

Their proportions follow published drafters: EAGLE3 has 3 taps and drafts from 32,000 tokens, and DSpark has 5
taps and a Markov head of rank 256. SmolLM2 has no MTP layer, so MTP gets a dense GLM-4 model of its shape.
"""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from atomlike import hub

_DRAFT_VOCAB_SIZE, _MARKOV_RANK = 32000, 256


def settings_for(method: str, model: str, folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Writes a drafter into `folder`. Returns the settings for both engines, and for the one that drafts."""
    target = hub.read_model_config(hub.locate(model))
    size, vocab_size, depth = target["hidden_size"], target["vocab_size"], target["num_hidden_layers"]
    if method == "mtp":
        dense = {"first_k_dense_replace": depth, "n_routed_experts": 2, "num_experts_per_tok": 1}
        overrides = {"architectures": ["Glm4MoeForCausalLM"], "moe_intermediate_size": 64, **dense}
        return {"load_dummy": True, "hf_overrides": overrides}, {}
    if method == "eagle3":
        config = {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": _DRAFT_VOCAB_SIZE}
        shapes = _layer(target, 2 * size) | {"fc": (size, 3 * size), "lm_head": (_DRAFT_VOCAB_SIZE, size)}
        shapes["layers.0.hidden_norm"] = (size,)
    else:
        taps = list(range(1, depth, depth // 5 + 1))
        config = {"architectures": ["Qwen3DSparkModel"], "target_layer_ids": taps, "mask_token_id": 0}
        config["markov_rank"] = _MARKOV_RANK
        shapes = _layer(target, size) | {"fc": (size, len(taps) * size), "hidden_norm": (size,)}
        shapes |= {f"markov_head.markov_w{index}": (vocab_size, _MARKOV_RANK) for index in (1, 2)}
        shapes |= {
            f"layers.0.self_attn.{name}_norm": (size // target["num_attention_heads"],) for name in "qk"
        }
    generator = torch.Generator().manual_seed(0)
    tensors = {
        f"{name}.weight": (torch.randn(shape, generator=generator) * shape[-1] ** -0.5).bfloat16()
        for name, shape in shapes.items()
    }
    if method == "eagle3":
        tensors["d2t"] = torch.zeros(_DRAFT_VOCAB_SIZE, dtype=torch.int64)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(target | config | {"num_hidden_layers": 1}))
    return {}, {"draft_model": str(folder)}


def _layer(target: dict[str, Any], in_features: int) -> dict[str, tuple[int, ...]]:
    """The shapes of a decoder layer's weights, and of the final norm's."""
    size, wide = target["hidden_size"], target["intermediate_size"]
    kv_size = size // target["num_attention_heads"] * target["num_key_value_heads"]
    shapes = {
        "input_layernorm": (size,),
        "post_attention_layernorm": (size,),
        "self_attn.q_proj": (size, in_features),
        "self_attn.k_proj": (kv_size, in_features),
        "self_attn.v_proj": (kv_size, in_features),
        "self_attn.o_proj": (size, size),
        "mlp.gate_proj": (wide, size),
        "mlp.up_proj": (wide, size),
        "mlp.down_proj": (size, wide),
    }
    return {f"layers.0.{name}": shape for name, shape in shapes.items()} | {"norm": (size,)}
