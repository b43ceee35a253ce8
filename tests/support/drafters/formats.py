"""Random drafter checkpoints, under the config keys and tensor names of the published ones.

Sizes and constants differ from the tiny targets', so that taking one from the wrong config shows.
"""

import torch

from tests.support.checkpoints import tiny
from tests.support.drafters import store
from tests.support.drafters.settings import Settings

KINDS = (
    "eagle3",
    "eagle3_speculators",
    "eagle3_mla",
    "eagle3_deepspec",
    "dspark_mla",
    "dspark_gqa",
    "dspark_sglang",
)
MTP_FAMILIES = (
    "deepseek_v3",
    "deepseek_v32",
    "deepseek_v4",
    "glm4_moe",
    "glm_moe_dsa",
    "mimo_v2_flash",
    "qwen3_next",
    "qwen3_5",
    "qwen3_5_moe",
)
DRAFT_VOCAB_SIZE = 203

_LAYER = {
    "intermediate_size": 88,
    "num_attention_heads": 4,
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-2,  # large, so that a norm with another epsilon changes the logits
    "tie_word_embeddings": False,
}
_GQA = {"num_key_value_heads": 2, "head_dim": 16, "attention_bias": False}
# The cached row has the width of the tiny targets' own, as it has in the published pairs.
_MLA = {
    "num_key_value_heads": 4,
    "q_lora_rank": 36,
    "kv_lora_rank": 40,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 20,
}
_THETA = 5000.0
_ROPE = {"rope_type": "default", "rope_theta": _THETA}
_YARN = {"factor": 16.0, "original_max_position_embeddings": 128, "beta_fast": 32.0, "beta_slow": 1.0}
_MSCALE = {"mscale": 1.0, "mscale_all_dim": 1.0}
_HEADS = {
    "markov_rank": 12,
    "markov_head_type": "vanilla",
    "enable_confidence_head": True,
    "confidence_head_with_markov": True,
}


def tiny_drafter(kind, target, **config_changes):
    """The folder of a drafter for the tiny checkpoint `target`. It is shared: copy it before changing it.

    `config_changes` are keys of config.json, `seed`, and `taps`: layer ids, counted as this kind counts them
    and put where it keeps them. `taps=None` leaves EAGLE3's default, which needs 3 layers or more.
    """
    inputs = [target, config_changes]
    return store.cached(kind, inputs, lambda: _drafter(kind, target, **config_changes))


def tiny_mtp(family, **config_changes):
    """A copy of `tiny(family, **config_changes)` that also has an MTP layer."""
    target = tiny(family, **config_changes)
    return store.cached(f"{family}-mtp", [target], lambda: _with_mtp(target), copy_of=target)


def vocabulary_maps(token_ids, vocab_size):
    """The tensors that say which of the target's tokens a reduced draft vocabulary holds."""
    kept = torch.as_tensor(token_ids).sort().values
    return {"d2t": kept - torch.arange(len(kept)), "t2d": torch.isin(torch.arange(vocab_size), kept)}


def _drafter(kind, target, seed=0, **changes):
    config = _config(kind, store.read_text_config(target), changes)
    c, generator = Settings(config), torch.Generator().manual_seed(seed + 1)
    shapes = _eagle3_shapes(kind, c) if kind.startswith("eagle3") else _dspark_shapes(kind, c)
    tensors = {name: _random(name, shape, generator) for name, shape in shapes.items()}
    if kind == "dspark_mla":
        tensors["embed_tokens.weight"] = store.embedding_and_head(store.read_tensors(target))[0]
    if c.draft_vocab_size < c["vocab_size"]:
        kept = torch.randperm(c["vocab_size"], generator=generator)[: c.draft_vocab_size]
        tensors |= vocabulary_maps(kept, c["vocab_size"])
    return config, tensors


def _config(kind, target, changes):
    depth = target["num_hidden_layers"]
    if kind in ("eagle3", "eagle3_speculators", "eagle3_mla"):
        taps = [max(depth - 3, 0) + index for index in range(3)]
    else:
        taps = sorted({-1 if kind == "dspark_gqa" else (depth - 1) // 2, 0, depth - 1})
    taps = changes.pop("taps", taps)
    layer = {**_LAYER, "hidden_size": target["hidden_size"], "vocab_size": target["vocab_size"]}
    layer["num_hidden_layers"] = changes.get("num_hidden_layers", 1 if kind.startswith("eagle3") else 2)
    config = (_eagle3_config if kind.startswith("eagle3") else _dspark_config)(kind, layer, depth, taps)
    nested = config.get("transformer_layer_config", {})
    for key, value in changes.items():
        (nested if key in nested else config)[key] = value
    return config | {"dtype": "bfloat16"}


def _qwen3(layer, depth):
    layer_types = ["full_attention"] * layer["num_hidden_layers"]
    return {"model_type": "qwen3", **layer, **_GQA, "layer_types": layer_types, "num_target_layers": depth}


def _eagle3_config(kind, layer, depth, taps):
    layer_ids = {"eagle_aux_hidden_state_layer_ids": taps}
    eagle_config = {"eagle_config": {**layer_ids, "use_aux_hidden_state": True}} if taps else {}
    if kind == "eagle3":
        return {
            "architectures": ["LlamaForCausalLMEagle3"],
            "model_type": "llama",
            **layer,
            **_GQA,
            **eagle_config,
            "draft_vocab_size": DRAFT_VOCAB_SIZE,
            "rope_theta": _THETA,
            "rope_scaling": None,
        }
    if kind == "eagle3_speculators":
        return {
            "architectures": ["Eagle3Speculator"],
            "speculators_model_type": "eagle3",
            "speculators_config": {
                "algorithm": "eagle3",
                "default_proposal_method": "greedy",
                "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 3}],
                "verifier": {"architectures": [], "name_or_path": None},
            },
            "transformer_layer_config": {"model_type": "llama", **layer, **_GQA, "rope_parameters": _ROPE},
            **layer_ids,
            "draft_vocab_size": DRAFT_VOCAB_SIZE,
            "norm_before_residual": True,
            "target_hidden_size": None,
        }
    if kind == "eagle3_mla":
        return {
            "architectures": ["Eagle3DeepseekV2ForCausalLM"],
            "model_type": "kimi_k2",
            **layer,
            **_MLA,
            **eagle_config,
            "draft_vocab_size": layer["vocab_size"],
            "fc_norm": True,
            "norm_output": True,
            "rope_theta": _THETA,
            "rope_scaling": {"type": "yarn", **_YARN, **_MSCALE},
        }
    assert kind == "eagle3_deepspec", kind
    return {
        "architectures": ["Qwen3Eagle3Model"],
        **_qwen3(layer, depth),
        "target_layer_ids": taps,
        "ttt_length": 7,
        "step_loss_decay": 0.8,
        "rope_parameters": _ROPE,
    }


def _dspark_config(kind, layer, depth, taps):
    inputs = {"target_layer_ids": taps, "mask_token_id": layer["vocab_size"] - 3}
    if kind == "dspark_mla":
        return {
            "architectures": ["K3DSparkModel"],
            "model_type": "k3_dspark",
            **layer,
            **_MLA,
            **inputs,
            **_HEADS,
            "mla_use_nope": False,
            "mla_use_output_gate": False,
            "draft_vocab_size": layer["vocab_size"],
            "target_hidden_size": layer["hidden_size"],
            "target_num_hidden_layers": depth,
            "num_target_layers": len(taps),
            "rope_parameters": {**_ROPE, "rope_type": "yarn", **_YARN, **_MSCALE},
        }
    shared = {**_qwen3(layer, depth), **_HEADS, "block_size": 7}
    if kind == "dspark_gqa":
        return {
            "architectures": ["Qwen3DSparkModel"],
            **shared,
            **inputs,
            "num_anchors": 512,
            "rope_parameters": _ROPE,
        }
    assert kind == "dspark_sglang", kind
    return {
        "architectures": ["DSparkDraftModel"],
        **shared,
        "dflash_config": inputs,
        "rope_theta": _THETA,
        "rope_scaling": {"rope_type": "yarn", **_YARN},
    }


def _weights(prefix="", /, **shapes):
    return {f"{prefix}{name}.weight": shape for name, shape in shapes.items()}


def _tap_shapes(c, projection):
    hidden, taps = c["hidden_size"], len(c.taps(depth=0))
    shapes = {f"{projection}.weight": (hidden, taps * hidden)}
    if c.get("fc_norm"):
        shapes |= {f"fc_norm.{tap}.weight": (hidden,) for tap in range(taps)}
    if c.get("norm_before_fc"):
        shapes |= _weights(input_norm=(taps * hidden,))
    return shapes


def _eagle3_shapes(kind, c):
    hidden, layer = c["hidden_size"], "midlayer." if kind == "eagle3" else "layers.0."
    shapes = _tap_shapes(c, "fc") | _weights(norm=(hidden,), lm_head=(c.draft_vocab_size, hidden))
    shapes |= _layer_shapes(c, layer, 2 * hidden) | _weights(layer, hidden_norm=(hidden,))
    return shapes if kind == "eagle3" else shapes | _weights(embed_tokens=(c["vocab_size"], hidden))


def _dspark_shapes(kind, c):
    hidden, vocab, rank = c["hidden_size"], c["vocab_size"], c["markov_rank"]
    projection, *norms = c.dspark_names
    shapes = _tap_shapes(c, projection) | {f"{norm}.weight": (hidden,) for norm in norms}
    for layer in range(c["num_hidden_layers"]):
        shapes |= _layer_shapes(c, f"layers.{layer}.", hidden)
    if rank:
        shapes |= _weights("markov_head.", markov_w1=(vocab, rank), markov_w2=(vocab, rank))
    if c["enable_confidence_head"]:
        width = hidden + rank * c["confidence_head_with_markov"]
        shapes |= {"confidence_head.proj.weight": (1, width), "confidence_head.proj.bias": (1,)}
    if kind == "dspark_gqa":
        shapes |= _weights(embed_tokens=(vocab, hidden), lm_head=(vocab, hidden))
    return shapes


def _layer_shapes(c, prefix, width):
    """`width` is that of the attention's input."""
    hidden, inner = c["hidden_size"], c["intermediate_size"]
    attention = _mla_shapes(c, width) if "kv_lora_rank" in c else _gqa_shapes(c, width)
    return (
        _weights(prefix, input_layernorm=(hidden,), post_attention_layernorm=(hidden,))
        | _weights(
            f"{prefix}mlp.", gate_proj=(inner, hidden), up_proj=(inner, hidden), down_proj=(hidden, inner)
        )
        | {f"{prefix}self_attn.{name}": shape for name, shape in attention.items()}
    )


def _gqa_shapes(c, width):
    queries, keys = c["num_attention_heads"] * c["head_dim"], c["num_key_value_heads"] * c["head_dim"]
    shapes = _weights(
        q_proj=(queries, width),
        k_proj=(keys, width),
        v_proj=(keys, width),
        o_proj=(c["hidden_size"], queries),
    )
    if c["attention_bias"]:
        shapes |= {name.replace("weight", "bias"): shape[:1] for name, shape in shapes.items()}
    if c["model_type"] == "qwen3":
        shapes |= _weights(q_norm=(c["head_dim"],), k_norm=(c["head_dim"],))
    return shapes


def _mla_shapes(c, width):
    heads, rank, latent = c["num_attention_heads"], c["q_lora_rank"], c["kv_lora_rank"]
    queries = heads * (c["qk_nope_head_dim"] + c["qk_rope_head_dim"])
    shapes = _weights(
        kv_a_proj_with_mqa=(latent + c["qk_rope_head_dim"], width),
        kv_a_layernorm=(latent,),
        kv_b_proj=(heads * (c["qk_nope_head_dim"] + c["v_head_dim"]), latent),
        o_proj=(c["hidden_size"], heads * c["v_head_dim"]),
    )
    if rank:
        return shapes | _weights(q_a_proj=(rank, width), q_a_layernorm=(rank,), q_b_proj=(queries, rank))
    return shapes | _weights(q_proj=(queries, width))


def _with_mtp(target):
    config, tensors = store.read_config(target), store.read_tensors(target)
    hidden, depth, family = config["hidden_size"], config["num_hidden_layers"], config["model_type"]
    vector, projection = (hidden,), (hidden, 2 * hidden)
    qwen, source = family.startswith("qwen"), f"model.layers.{depth - 1}."
    if qwen:
        prefix, source = "mtp.layers.0.", f"model.layers.{config['layer_types'].index('full_attention')}."
        shapes = _weights(
            "mtp.", pre_fc_norm_embedding=vector, pre_fc_norm_hidden=vector, fc=projection, norm=vector
        )
        if family != "qwen3_next":  # whose config does not mention its MTP layer
            config |= {"mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False}
    elif family == "deepseek_v4":
        prefix, source, square = "mtp.0.", f"layers.{depth - 1}.", (hidden, hidden)
        shapes = _weights(prefix, enorm=vector, hnorm=vector, e_proj=square, h_proj=square, norm=vector)
        shapes |= {prefix + name: each.shape for name, each in tensors.items() if name.startswith("hc_head")}
    elif family == "mimo_v2_flash":
        prefix, source = "model.mtp.layers.0.", f"{source}self_attn."
        norms = ("enorm", "hnorm", "input_layernorm", "pre_mlp_layernorm", "final_layernorm")
        shapes = _weights(prefix, eh_proj=projection, **dict.fromkeys(norms, vector))
        dense = {name: each.shape for name, each in tensors.items() if name.startswith("model.layers.0.mlp.")}
        shapes |= {name.replace("model.layers.0.", prefix): shape for name, shape in dense.items()}
        prefix += "self_attn."
    else:
        prefix = f"model.layers.{depth}."
        shapes = _weights(prefix, enorm=vector, hnorm=vector, eh_proj=projection)
        shapes |= _weights(f"{prefix}shared_head.", norm=vector)
        embedding, head = store.embedding_and_head(tensors)
        tensors |= {f"{prefix}embed_tokens.weight": embedding, f"{prefix}shared_head.head.weight": head}
        config["num_nextn_predict_layers"] = 1
    if family == "glm_moe_dsa":  # as in GLM-5.2, whose last layer has no indexer
        source, config["index_share_for_mtp_iteration"] = "model.layers.1.", True
    for name in sorted(tensors):
        if name.startswith(source) and "compressor" not in name:
            shapes[prefix + name.removeprefix(source)] = tensors[name].shape
    centre, generator = (
        0.0 if qwen else 1.0,
        torch.Generator().manual_seed(1),
    )  # Qwen's norms add the 1 themselves
    return config, tensors | {name: _random(name, shape, generator, centre) for name, shape in shapes.items()}


def _random(name, shape, generator, centre=1.0):
    noise = torch.randn(shape, generator=generator)
    if "norm" in name:
        return centre + 0.2 * noise
    return 0.2 * noise if name.endswith("bias") else noise * shape[-1] ** -0.5
