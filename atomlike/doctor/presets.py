"""The sizes of a few published models, as config.json would give them, for use without a checkpoint."""

from typing import Any

_COMMON = {"torch_dtype": "bfloat16", "max_position_embeddings": 32768, "num_attention_heads": 32}
PRESETS: dict[str, dict[str, Any]] = {
    "llama-3-8b": {
        **_COMMON,
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_key_value_heads": 8,
    },
    "qwen3-30b-a3b": {
        **_COMMON,
        "architectures": ["Qwen3MoeForCausalLM"],
        "vocab_size": 151936,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 48,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
    },
}
