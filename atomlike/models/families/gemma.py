"""Gemma-3: a norm on each sublayer's output too, GELU, and five windowed layers to each full one."""

from itertools import repeat

from atomlike.models.config_fields import ConfigFields
from atomlike.models.families.common import FULL, SLIDING, attention, mlp, model
from atomlike.models.spec import AttentionSpec, ModelSpec, MonoConfig

MONO = MonoConfig()
_GELU = "gelu_pytorch_tanh"
# The multimodal checkpoints leave out every key that has its default in `transformers`.
_DEFAULTS = {
    "vocab_size": 262208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}


def gemma3(config: ConfigFields) -> ModelSpec:
    config = config.with_defaults(**_DEFAULTS)
    config.one_of("hidden_activation", _GELU)
    interval = config.size("sliding_window_pattern", 6)
    default = [SLIDING if (layer + 1) % interval else FULL for layer in config.layers]
    return model(
        config,
        [_attention(config, kind) for kind in config.per_layer("layer_types", default, FULL, SLIDING)],
        repeat(mlp(config, activation=("gelu", 0.0, 0.0))),
        MONO,
        activations=(_GELU,),
        norm_offset=1.0,
        output_norms=True,
        embedding_scale=config.size("hidden_size") ** 0.5,
        rounds_embedding_scale=True,
    )


def _attention(config: ConfigFields, layer_type: str) -> AttentionSpec:
    if layer_type == SLIDING:  # `rope_theta` and `rope_scaling` are those of the full layers.
        config = config.with_values(rope_theta=config.get("rope_local_base_freq"), rope_scaling=None)
    return attention(
        config,
        layer_type,
        default_theta=1e4 if layer_type == SLIDING else 1e6,
        scale=config.number("query_pre_attn_scalar", 256) ** -0.5,
        qk_norm=True,
    )
