"""Tiny random checkpoints of every family, saved by `transformers` under their real tensor names.

Sizes are no multiple of a tile, and every norm, bias and gate is random. All work at TP 2 and 4 and PP 2.
"""

import fcntl
import hashlib
import json
import shutil
import tempfile
from pathlib import Path

from tests.support import deepseek_v4

VOCAB_SIZE = 331
EOS = 2
SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_BASE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 72,
    "intermediate_size": 104,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "bos_token_id": 1,
    "eos_token_id": EOS,
    "pad_token_id": 0,
    "dtype": "bfloat16",
}
_HEAD = {"head_dim": 24}
_LOCAL_EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 40}
_GRANITE = {
    "tie_word_embeddings": True,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}
_QWEN_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
_GROUPED_EXPERTS = {
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 24,
    "n_group": 3,
    "topk_group": 2,
    "n_shared_experts": 2,
    "routed_scaling_factor": 1.5,
    "first_k_dense_replace": 1,
}
_MLA = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 40,
    "qk_nope_head_dim": 20,
    "qk_rope_head_dim": 8,
    "v_head_dim": 12,
}
# An index key that no head's query agrees with scores exactly 0. Many heads make such ties rare, because
# `transformers` has no fixed rule for them.
_DSA = {
    **_MLA,
    **_GROUPED_EXPERTS,
    "q_lora_rank": 28,
    "index_n_heads": 16,
    "index_head_dim": 20,
    "index_topk": 10,
}
_DELTA_NET = {
    **_HEAD,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 12,
}
_SHARED_EXPERT = {**_QWEN_EXPERTS, "shared_expert_intermediate_size": 56}
_KDA = {"num_heads": 4, "head_dim": 20, "short_conv_kernel_size": 4}
_KIMI = {
    **_MLA,
    "num_hidden_layers": 3,
    "linear_attn_config": {**_KDA, "full_attn_layers": [2], "kda_layers": [1, 3]},
    "num_experts": 6,
    "num_experts_per_token": 2,
    "moe_intermediate_size": 24,
    "num_shared_experts": 1,
    "first_k_dense_replace": 1,
}
_YARN = {"rope_type": "yarn", "rope_theta": 10000.0, "factor": 32.0, "original_max_position_embeddings": 64}
_VISION_TOWER = {
    "vision_config": {
        "hidden_size": 12,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    },
    "projector_hidden_size": 8,
}

# By `model_type`.
CONFIGS = {
    "llama": {"tie_word_embeddings": True},
    "mistral": {**_HEAD, "sliding_window": 24},
    "ministral3": {
        **_HEAD,
        "rope_parameters": {**_YARN, "original_max_position_embeddings": 12, "llama_4_scaling_beta": 0.3},
    },
    "gemma3_text": {
        **_HEAD,
        "hidden_size": 64,  # a square, so that the embedding's scale is the same in every dtype
        "sliding_window": 24,
        "sliding_window_pattern": 2,
        "query_pre_attn_scalar": 30,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "phi3": {
        "hidden_size": 96,
        "original_max_position_embeddings": 16,
        "rope_parameters": {
            "rope_type": "longrope",
            "partial_rotary_factor": 0.5,
            # The lists are equal here, because `transformers` chooses by the length of each sequence.
            **dict.fromkeys(("short_factor", "long_factor"), (1.0, 1.5, 2.0, 4.0, 8.0, 16.0)),
        },
    },
    "qwen2": {},
    "qwen3": _HEAD,
    "granite": _GRANITE,
    "granitemoe": {**_GRANITE, **_LOCAL_EXPERTS},
    "granitemoehybrid": {
        **_GRANITE,
        "layer_types": ["attention", "attention"],
        "position_embedding_type": "rope",
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "shared_intermediate_size": 88,
        "mamba_n_heads": 4,
    },
    "mixtral": _LOCAL_EXPERTS,
    "qwen3_moe": {**_HEAD, **_QWEN_EXPERTS, "norm_topk_prob": True},
    "glm4_moe": {**_HEAD, **_GROUPED_EXPERTS, "attention_bias": True, "use_qk_norm": True},
    "gpt_oss": {
        **_HEAD,
        **_LOCAL_EXPERTS,
        "sliding_window": 24,
        "swiglu_limit": 1.5,
        "rope_parameters": {**_YARN, "truncate": False},
    },
    "llama4_text": {
        **_HEAD,
        **_LOCAL_EXPERTS,
        "num_experts_per_tok": 1,
        "intermediate_size_mlp": 104,
        "interleave_moe_layer_step": 2,
        "no_rope_layer_interval": 2,
        "attention_chunk_size": 14,
        "floor_scale": 10,
        "attn_scale": 0.3,
    },
    "mimo_v2_flash": {
        **_HEAD,
        "v_head_dim": 16,
        "sliding_window": 24,
        "n_routed_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 40,
    },
    "minimax_m2": {**_HEAD, **_LOCAL_EXPERTS, "rotary_dim": 12},
    # It is saved with a vision tower, because only then does `transformers` write the published names.
    "minimax_m3_vl": {
        **_HEAD,
        **_LOCAL_EXPERTS,
        "dense_intermediate_size": 104,
        "shared_intermediate_size": 56,
        "moe_layer_freq": [0, 1],
        "partial_rotary_factor": 0.5,
        "hidden_act": "swigluoai",
        "swiglu_limit": 1.5,
        "sparse_attention_config": {
            "sparse_attention_freq": [0, 1],
            "sparse_num_index_heads": 2,
            "sparse_index_dim": 20,
            "sparse_block_size": 4,
            "sparse_topk_blocks": 3,
            "sparse_local_block": 1,
        },
    },
    "deepseek_v3": {
        **_MLA,
        **_GROUPED_EXPERTS,
        "q_lora_rank": 28,
        "rope_parameters": {**_YARN, "mscale": 1.0, "mscale_all_dim": 0.7},
    },
    "deepseek_v32": {**_DSA, "rope_parameters": {**_YARN, "mscale": 1.0, "mscale_all_dim": 0.7}},
    # Two pipeline stages part these layers behind the last indexer, so its selection must cross.
    "glm_moe_dsa": {
        **_DSA,
        "num_hidden_layers": 4,
        "indexer_types": ["full", "full", "shared", "shared"],
        "n_group": 1,
        "topk_group": 1,
    },
    "deepseek_v4": {
        "num_hidden_layers": 3,
        "num_key_value_heads": 1,
        "head_dim": 40,
        "qk_rope_head_dim": 8,
        "q_lora_rank": 28,
        "o_groups": 2,
        "o_lora_rank": 20,
        "sliding_window": 12,
        "compress_ratios": [0, 4, 128],
        "compress_rate_hca": 8,  # in place of 128, which short tests would not reach
        "index_n_heads": 16,  # with few heads, ReLU gives tied scores
        "index_head_dim": 16,
        "index_topk": 3,
        "rope_scaling": {"type": "yarn", "factor": 32.0, "original_max_position_embeddings": 64},
        "n_routed_experts": 6,
        "num_experts_per_tok": 2,
        "intermediate_size": 24,  # `transformers` saves it as moe_intermediate_size
        "num_hash_layers": 1,
        "swiglu_limit": 1.5,
    },
    "qwen3_next": {**_DELTA_NET, **_SHARED_EXPERT},
    "qwen3_5": _DELTA_NET,
    "qwen3_5_moe": {**_DELTA_NET, **_SHARED_EXPERT},
    "kimi_linear": _KIMI,
    "kimi_k3": {
        **_KIMI,
        "num_hidden_layers": 4,
        "linear_attn_config": {
            **_KDA,
            "full_attn_layers": [2, 4],
            "kda_layers": [1, 3],
            "gate_lower_bound": -5.0,
            "use_full_rank_gate": True,
        },
        "q_lora_rank": 28,
        "mla_use_nope": True,
        "mla_use_output_gate": True,
        "routed_expert_hidden_size": 40,
        "latent_moe_use_norm": True,
        "moe_renormalize": True,
        "routed_scaling_factor": 1.0,
        "num_shared_experts": 2,
        "hidden_act": "situ",
        "activation_situ_beta": 4.0,
        "activation_situ_linear_beta": 25.0,
        "attn_res_block_size": 2,
    },
}
FAMILIES = tuple(CONFIGS)


def tiny(family, **config_changes):
    """The folder of a checkpoint, which is shared between tests and runs: copy it before changing it.

    `config_changes` are keys of config.json, and `seed`. Weights are bfloat16 unless `dtype` is given.
    """
    settings = {**_BASE, **CONFIGS[family], **config_changes}
    code = b"".join(
        Path(__file__).with_name(name).read_bytes()
        for name in ("checkpoints.py", "deepseek_v4.py", "kimi_k3.py")
    )

    def write(folder):
        _save_model(family, json.loads(json.dumps(settings)), folder)
        _save_tokenizer(folder)

    return written_once(family, code + json.dumps(settings, sort_keys=True).encode(), write)


def written_once(name, key, write):
    """A folder that tests and runs share. `write(folder)` fills it, only if the bytes of `key` are new."""
    folder = Path(tempfile.gettempdir(), "atomlike-tiny", f"{name}-{hashlib.sha256(key).hexdigest()[:12]}")
    folder.parent.mkdir(exist_ok=True)
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            partial = folder.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            write(partial)
            partial.rename(folder)
    return folder


def oracle_model(folder):
    """The checkpoint as `transformers` runs it, in float32."""
    import torch
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    has_vision = "vision_config" in json.loads((Path(folder) / "config.json").read_text())
    return (AutoModelForImageTextToText if has_vision else AutoModelForCausalLM).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )


def oracle_logprobs(folder, token_ids):
    """float32 [tokens, vocabulary], from `transformers` or, for Kimi-K3, from the slow forward."""
    import torch

    config = json.loads((Path(folder) / "config.json").read_text())
    if config["model_type"] == "kimi_k3":
        from tests.support import kimi_k3

        return kimi_k3.logprobs(folder, token_ids)
    with torch.no_grad():
        return oracle_model(folder)(torch.tensor([token_ids]), use_cache=False).logits[0].log_softmax(-1)


def _random(name, shape, generator, centre=1.0):
    import torch

    noise = torch.randn(shape, generator=generator)
    if name.endswith("norm.weight"):
        return centre + 0.2 * noise
    if "conv1d" in name or name.endswith(("A_log", "sinks", "position_bias")):
        return 0.6 * noise
    if name.endswith("dt_bias"):
        return noise - 2  # slow decay, so that the state remembers
    if name.endswith("bias"):
        return 0.2 * noise
    return noise * shape[-1] ** -0.5


def _save_model(family, settings, folder):
    import torch

    generator = torch.Generator().manual_seed(settings.pop("seed", 0))
    dtype = getattr(torch, settings["dtype"])
    if family == "kimi_k3":
        from tests.support import kimi_k3

        return kimi_k3.save(folder, settings, lambda name, shape: _random(name, shape, generator).to(dtype))
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    model_class = AutoModelForCausalLM
    if family == "minimax_m3_vl":
        model_class, settings = AutoModelForImageTextToText, {"text_config": settings, **_VISION_TOWER}
    config = AutoConfig.for_model(f"{family}_text" if family.startswith("qwen3_5") else family, **settings)
    with torch.random.fork_rng():
        model = model_class.from_config(config, dtype=dtype)
    for name, tensor in model.state_dict().items():
        centre = float(tensor.flatten()[0])  # a norm starts at 1, or at 0 if the model adds the 1
        tensor.copy_(_random(name, tensor.shape, generator, centre))
    model.save_pretrained(folder)
    if family == "deepseek_v4":
        deepseek_v4.publish(folder, config.n_routed_experts, generator)
    return None


def _save_tokenizer(folder):
    """Byte-level BPE with a token for every id."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    tokens = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    merges = [(first, second) for first in "Ġetaoinsh" for second in "etaoinsr"][: VOCAB_SIZE - len(tokens)]
    tokens += ["".join(pair) for pair in merges]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS))
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "pad_token": SPECIAL_TOKENS[0],
        "bos_token": SPECIAL_TOKENS[1],
        "eos_token": SPECIAL_TOKENS[EOS],
        "chat_template": CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
