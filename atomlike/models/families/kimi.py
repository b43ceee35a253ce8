"""Kimi-Linear (KDA and unrotated MLA) and Kimi-K3, whose additions are each switched on by a config key."""

import math
from dataclasses import replace

from atomlike.models.config_fields import Fields
from atomlike.models.families.common import FULL, LINEAR, model
from atomlike.models.families.deepseek import LATENT_MONO, feed_forwards, latent_attention
from atomlike.models.spec import SILU, ActivationSpec, ExpertNames, KDASpec, MixerSpec, ModelSpec

MONO = LATENT_MONO
_NAMES = ExpertNames(block="block_sparse_moe", each=("w1", "w3", "w2"))


def kimi_linear(config: Fields) -> ModelSpec:
    config = config.with_defaults(routed_scaling_factor=2.446)
    config.one_of("mla_use_nope", True)
    activation: ActivationSpec = SILU
    if config.get("hidden_act") == "situ":
        activation = (
            "situ",
            config.number("activation_situ_beta"),
            config.number("activation_situ_linear_beta"),
        )
    layers = feed_forwards(
        config,
        activation=activation,
        latent=config.size("routed_expert_hidden_size", 0, least=0),
        latent_norm=config.flag("latent_moe_use_norm"),
        names=_NAMES,
    )
    block = config.size("attn_res_block_size", 0, least=0)
    return model(
        config, _mixers(config), layers, MONO, eps=1e-5, activations=("silu", "situ"), residual_block=block
    )


def _mixers(config: Fields) -> list[MixerSpec]:
    """Moonshot's keys are in `linear_attn_config`; `transformers` writes its own at the top level."""
    linear = config.section("linear_attn_config")
    bounded = linear.get("gate_lower_bound") is not None
    kda = KDASpec(
        heads=linear.size("num_heads", config.get("linear_num_heads")),
        width=linear.size("head_dim", config.get("linear_head_dim")),
        taps=linear.size("short_conv_kernel_size", config.get("linear_conv_kernel_dim", 4), least=2),
        bound=linear.number("gate_lower_bound", above=-math.inf) if bounded else None,
        full_rank_gate=linear.flag("use_full_rank_gate"),
    )
    if kda.bound is not None and kda.bound >= 0:
        linear.refuse("gate_lower_bound", "a number below 0")
    mla = replace(latent_attention(config), gated=config.flag("mla_use_output_gate"))
    if config.get("layer_types") is None and linear.get("full_attn_layers") is None:
        linear.refuse("full_attn_layers", "a list of layers, counted from 1")
    full = linear.items("full_attn_layers", int)
    default = [FULL if layer + 1 in full else LINEAR for layer in config.layers]
    return [mla if kind == FULL else kda for kind in config.per_layer("layer_types", default, FULL, LINEAR)]
