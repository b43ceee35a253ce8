"""Qwen3-Next and Qwen3.5: Gated DeltaNet, with gated attention every few layers."""

from collections.abc import Iterable
from itertools import repeat

from atomlike.models.config_fields import ConfigFields
from atomlike.models.families.common import FULL, LINEAR, attention, mlp, model, moe
from atomlike.models.families.qwen import sparse_layers
from atomlike.models.spec import DeltaNetSpec, MixerSpec, MLPSpec, ModelSpec, MoESpec, MonoConfig

MONO = MonoConfig()


def qwen3_next(config: ConfigFields) -> ModelSpec:
    return _hybrid(config, sparse_layers(config, _experts(config)), fused_qkvz=True)


def qwen3_5(config: ConfigFields) -> ModelSpec:
    """Multimodal RoPE gives text the same position on all three axes, which is ordinary RoPE."""
    return _hybrid(config, repeat(mlp(config)), fused_qkvz=False)


def qwen3_5_moe(config: ConfigFields) -> ModelSpec:
    config.one_of("norm_topk_prob", True)
    return _hybrid(config, repeat(_experts(config)), fused_qkvz=False)


def _experts(config: ConfigFields) -> MoESpec:
    size = config.size("shared_expert_intermediate_size")
    shared = MLPSpec(
        intermediate_size=size, name="mlp.shared_expert", output_gate_name="mlp.shared_expert_gate"
    )
    return moe(config, renormalize=config.flag("norm_topk_prob", True), shared_experts=shared)


def _hybrid(
    config: ConfigFields, feed_forwards: Iterable[MLPSpec | MoESpec], *, fused_qkvz: bool
) -> ModelSpec:
    config = config.with_defaults(head_dim=256)
    config.one_of("attn_output_gate", True)
    config.one_of("output_gate_type", "silu", "swish")
    linear = DeltaNetSpec(
        num_heads=config.size("linear_num_value_heads"),
        num_k_heads=config.size("linear_num_key_heads"),
        k_head_dim=config.size("linear_key_head_dim"),
        v_head_dim=config.size("linear_value_head_dim"),
        conv_kernel_size=config.size("linear_conv_kernel_dim", 4, minimum=2),
        fused_qkvz=fused_qkvz,
    )
    if linear.num_heads % linear.num_k_heads:
        config.refuse("linear_num_key_heads", f"a divisor of linear_num_value_heads, {linear.num_heads}")
    full = attention(config, default_rotary_factor=0.25, qk_norm=True, output_gate=True)
    interval = config.size("full_attention_interval", 4)
    default = [LINEAR if (layer + 1) % interval else FULL for layer in config.layers]
    kinds = config.per_layer("layer_types", default, FULL, LINEAR)
    mixers: list[MixerSpec] = [full if kind == FULL else linear for kind in kinds]
    return model(config, mixers, feed_forwards, MONO, norm_offset=1.0, mtp_layout="mtp")
