"""Llama-4: attention within chunks, a full layer without RoPE every few layers, and one expert a token."""

from dataclasses import replace

from atomlike.models.config_fields import ConfigFields
from atomlike.models.families.common import FULL, attention, model, moe
from atomlike.models.spec import (
    AttentionSpec,
    ExpertNames,
    MLPSpec,
    ModelSpec,
    MoESpec,
    MonoConfig,
    QueryScaling,
)

MONO = MonoConfig()
_CHUNKED = "chunked_attention"
_NAMES = ExpertNames(block="feed_forward", router="router", transposed=True)


def llama4(config: ConfigFields) -> ModelSpec:
    config = config.with_defaults(head_dim=128, attention_chunk_size=8192)
    interval = config.size("no_rope_layer_interval", 4)
    # Despite the key's name, 1 means that the layer has RoPE.
    rotated = config.layer_flags("no_rope_layers", [(layer + 1) % interval > 0 for layer in config.layers])
    has_chunks = config.get("attention_chunk_size") is not None
    default = [_CHUNKED if each and has_chunks else FULL for each in rotated]
    kinds = config.per_layer("layer_types", default, FULL, _CHUNKED)
    mixers = [_attention(config, *each) for each in zip(kinds, rotated, strict=True)]
    return model(config, mixers, _feed_forwards(config), MONO, default_eps=1e-5)


def _attention(config: ConfigFields, layer_type: str, rotated: bool) -> AttentionSpec:
    spec = attention(config, default_theta=500000.0)
    if layer_type == _CHUNKED:
        spec = replace(spec, sliding_window=config.size("attention_chunk_size"), chunked=True)
    if not rotated:
        scaling = QueryScaling(config.number("attn_scale", 0.1), config.size("floor_scale", 8192), offset=1)
        # The first checkpoints have a number here, and not a flag.
        is_scaled = config.one_of("attn_temperature_tuning", True, False, 4)
        return replace(spec, rope=None, query_scaling=scaling if is_scaled else None)
    if config.flag("use_qk_norm", True):
        # The model normalizes after RoPE, and the op before it. A rotation keeps a head's length, so the two
        # differ only by any scale of cos and sin, which the model's norm would remove.
        assert spec.rope is not None
        spec = replace(spec, qk_norm=True, qk_norm_form="weightless", rope=replace(spec.rope, scale=1.0))
    return replace(spec, rope_interleave=True)


def _feed_forwards(config: ConfigFields) -> list[MLPSpec | MoESpec]:
    config.one_of("num_experts_per_tok", 1)
    dense = MLPSpec(intermediate_size=config.size("intermediate_size_mlp"), name="feed_forward")
    shared = MLPSpec(intermediate_size=config.size("intermediate_size"), name="feed_forward.shared_expert")
    sparse = moe(config, "intermediate_size", scales_input=True, shared_experts=shared, names=_NAMES)
    step = config.size("interleave_moe_layer_step", 1)
    listed = config.get("moe_layers") is not None
    moe_layers = config.items("moe_layers", int) if listed else config.layers[step - 1 :: step]
    return [sparse if layer in moe_layers else dense for layer in config.layers]
