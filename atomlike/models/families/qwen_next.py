"""Qwen3-Next and Qwen3.5: Gated DeltaNet, with gated attention every few layers."""

from collections.abc import Iterable
from itertools import repeat

from atomlike.models.config_fields import Fields
from atomlike.models.families.common import FULL, LINEAR, attention, mlp, model, moe
from atomlike.models.families.qwen import sparse_layers
from atomlike.models.spec import DeltaNetSpec, MixerSpec, MLPSpec, ModelSpec, MoESpec, MonoConfig

MONO = MonoConfig()


def qwen3_next(config: Fields) -> ModelSpec:
    return _hybrid(config, sparse_layers(config, _experts(config)), grouped=True)


def qwen3_5(config: Fields) -> ModelSpec:
    """Multimodal RoPE gives text the same position on all three axes, which is ordinary RoPE."""
    return _hybrid(config, repeat(mlp(config)), grouped=False)


def qwen3_5_moe(config: Fields) -> ModelSpec:
    config.one_of("norm_topk_prob", True)
    return _hybrid(config, repeat(_experts(config)), grouped=False)


def _experts(config: Fields) -> MoESpec:
    inner = config.size("shared_expert_intermediate_size")
    shared = MLPSpec(inner=inner, name="mlp.shared_expert", scaled_by="mlp.shared_expert_gate")
    return moe(config, renormalize=config.flag("norm_topk_prob", True), shared=shared)


def _hybrid(config: Fields, feed_forwards: Iterable[MLPSpec | MoESpec], *, grouped: bool) -> ModelSpec:
    config = config.with_defaults(head_dim=256)
    config.one_of("attn_output_gate", True)
    config.one_of("output_gate_type", "silu", "swish")
    linear = DeltaNetSpec(
        heads=config.size("linear_num_value_heads"),
        kv_heads=config.size("linear_num_key_heads"),
        key_width=config.size("linear_key_head_dim"),
        value_width=config.size("linear_value_head_dim"),
        taps=config.size("linear_conv_kernel_dim", 4, least=2),
        grouped=grouped,
    )
    if linear.heads % linear.kv_heads:
        config.refuse("linear_num_key_heads", f"a divisor of linear_num_value_heads, {linear.heads}")
    full = attention(config, partial=0.25, qk_norm=True, gated=True)
    interval = config.size("full_attention_interval", 4)
    default = [LINEAR if (layer + 1) % interval else FULL for layer in config.layers]
    kinds = config.per_layer("layer_types", default, FULL, LINEAR)
    mixers: list[MixerSpec] = [full if kind == FULL else linear for kind in kinds]
    return model(config, mixers, feed_forwards, MONO, norm_offset=1.0)
