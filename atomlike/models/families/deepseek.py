"""DeepSeek-V3 and R1. Kimi-K2 has the same architecture, and GLM-4-MoE has the same MoE layers."""

from dataclasses import replace
from typing import Any

from atomlike.models.config_fields import ConfigFields
from atomlike.models.families.common import attentions, mlp, model, moe
from atomlike.models.rope import read_rope, rope_settings, yarn_mscale
from atomlike.models.spec import (
    SILU,
    ExpertNames,
    LatentAttentionSpec,
    MLPSpec,
    ModelSpec,
    MoESpec,
    MonoConfig,
)

MONO = MonoConfig()
V3_DEFAULTS = {
    "q_lora_rank": 1536,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
    "first_k_dense_replace": 3,
}


def deepseek_v3(config: ConfigFields) -> ModelSpec:
    config = config.with_defaults(**V3_DEFAULTS)
    mixers = [rotated_latent_attention(config)] * len(config.layers)
    return model(config, mixers, feed_forwards(config), MONO, mtp_layout="after_layers")


def glm4_moe(config: ConfigFields) -> ModelSpec:
    mixers = attentions(config, default_rotary_factor=0.5, qk_norm=config.flag("use_qk_norm"), o_bias=False)
    return model(config, mixers, feed_forwards(config), MONO, default_eps=1e-5, mtp_layout="after_layers")


def rotated_latent_attention(config: ConfigFields) -> LatentAttentionSpec:
    mixer, settings = latent_attention(config), rope_settings(config)
    rope, mscale = read_rope(config, mixer.qk_rope_head_dim), 1.0
    if settings.get("rope_type|type", "default") != "default" and settings.get("mscale_all_dim"):
        mscale = yarn_mscale(settings.number("factor"), settings.number("mscale_all_dim"))
    return replace(
        mixer, rope=rope, scale=mixer.scale * mscale**2, rope_interleave=config.flag("rope_interleave", True)
    )


def latent_attention(config: ConfigFields) -> LatentAttentionSpec:
    """Returns MLA without RoPE, which a family adds if it uses it."""
    nope_dim, rope_dim = config.size("qk_nope_head_dim"), config.size("qk_rope_head_dim")
    return LatentAttentionSpec(
        num_heads=config.size("num_attention_heads"),
        q_lora_rank=config.size("q_lora_rank", 0, minimum=0),
        kv_lora_rank=config.size("kv_lora_rank"),
        qk_nope_head_dim=nope_dim,
        qk_rope_head_dim=rope_dim,
        v_head_dim=config.size("v_head_dim"),
        scale=(nope_dim + rope_dim) ** -0.5,
        rope=None,
        bias=config.flag("attention_bias"),
    )


def feed_forwards(config: ConfigFields, **changes: Any) -> list[MLPSpec | MoESpec]:
    """Returns a few dense layers, then MoE layers with sigmoid routing and shared experts."""
    config.one_of("scoring_func|moe_router_activation_func", "sigmoid")
    config.one_of("topk_method", "noaux_tc")
    activation, block = changes.get("activation", SILU), changes.get("names", ExpertNames()).block
    num_shared = config.size("n_shared_experts|num_shared_experts", 1, minimum=0)
    shared_size = num_shared * config.size("moe_intermediate_size")  # The shared experts are one wider MLP.
    shared = MLPSpec(intermediate_size=shared_size, activation=activation, name=f"{block}.shared_experts")
    sparse = moe(
        config,
        scoring_func="sigmoid",
        correction_bias=True,
        renormalize=config.flag("norm_topk_prob|moe_renormalize", True),
        routed_scaling_factor=config.number("routed_scaling_factor", 1.0),
        num_expert_groups=config.size("n_group|num_expert_group", 1),
        topk_group=config.size("topk_group", 1),
        shared_experts=shared if num_shared else None,
        **changes,
    )
    first = config.size("first_k_dense_replace", 1, minimum=0)
    default = ["dense" if layer < first else "sparse" for layer in config.layers]
    kinds = config.per_layer("mlp_layer_types", default, "dense", "sparse")
    return [sparse if kind == "sparse" else mlp(config, activation=activation) for kind in kinds]
