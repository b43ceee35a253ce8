"""DeepSeek-V3 and R1, Kimi-K2, which has their shape, and GLM-4-MoE, which has their experts."""

from dataclasses import replace
from typing import Any

from atomlike.models.config_fields import Fields
from atomlike.models.families.common import attentions, mlp, model, moe
from atomlike.models.rope import read_rope, rope_settings, yarn_gain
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
LATENT_MONO = MonoConfig(launched_on_gpu=frozenset({"attend"}))


def deepseek_v3(config: Fields) -> ModelSpec:
    config = config.with_defaults(
        q_lora_rank=1536, n_group=8, topk_group=4, routed_scaling_factor=2.5, first_k_dense_replace=3
    )
    mixer, settings = latent_attention(config), rope_settings(config)
    rope, gain = read_rope(config, mixer.rope_width), 1.0
    if settings.get("rope_type|type", "default") != "default" and settings.get("mscale_all_dim"):
        gain = yarn_gain(settings.number("factor"), settings.number("mscale_all_dim"))
    mixer = replace(
        mixer, rope=rope, scale=mixer.scale * gain**2, interleaved=config.flag("rope_interleave", True)
    )
    return model(config, [mixer] * len(config.layers), feed_forwards(config), LATENT_MONO)


def glm4_moe(config: Fields) -> ModelSpec:
    mixers = attentions(config, partial=0.5, qk_norm=config.flag("use_qk_norm"), out_bias=False)
    return model(config, mixers, feed_forwards(config), MONO, eps=1e-5)


def latent_attention(config: Fields) -> LatentAttentionSpec:
    """With no rotation."""
    plain, rope = config.size("qk_nope_head_dim"), config.size("qk_rope_head_dim")
    return LatentAttentionSpec(
        heads=config.size("num_attention_heads"),
        q_rank=config.size("q_lora_rank", 0, least=0),
        kv_rank=config.size("kv_lora_rank"),
        plain_width=plain,
        rope_width=rope,
        value_width=config.size("v_head_dim"),
        scale=(plain + rope) ** -0.5,
        rope=None,
        bias=config.flag("attention_bias"),
    )


def feed_forwards(config: Fields, **changes: Any) -> list[MLPSpec | MoESpec]:
    """A few dense layers, then experts chosen by biased sigmoid scores, beside shared ones."""
    config.one_of("scoring_func|moe_router_activation_func", "sigmoid")
    config.one_of("topk_method", "noaux_tc")
    activation, block = changes.get("activation", SILU), changes.get("names", ExpertNames()).block
    shared = config.size("n_shared_experts|num_shared_experts", 1, least=0) * config.size(
        "moe_intermediate_size"
    )
    sparse = moe(
        config,
        scoring="sigmoid",
        choice_bias=True,
        renormalize=config.flag("norm_topk_prob|moe_renormalize", True),
        scale=config.number("routed_scaling_factor", 1.0),
        groups=config.size("n_group|num_expert_group", 1),
        top_groups=config.size("topk_group", 1),
        shared=MLPSpec(inner=shared, activation=activation, name=f"{block}.shared_experts")
        if shared
        else None,
        **changes,
    )
    first = config.size("first_k_dense_replace", 1, least=0)
    default = ["dense" if layer < first else "sparse" for layer in config.layers]
    kinds = config.per_layer("mlp_layer_types", default, "dense", "sparse")
    return [sparse if kind == "sparse" else mlp(config, activation=activation) for kind in kinds]
