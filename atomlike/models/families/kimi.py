"""Kimi-Linear, which mixes KDA with MLA without RoPE, and Kimi-K3. A config key turns on each K3 addition."""

import math
from dataclasses import replace

from atomlike.models.config_fields import ConfigFields
from atomlike.models.families.common import FULL, LINEAR, model
from atomlike.models.families.deepseek import feed_forwards, latent_attention
from atomlike.models.spec import SILU, ActivationSpec, ExpertNames, KDASpec, MixerSpec, ModelSpec, MonoConfig

MONO = MonoConfig()
_NAMES = ExpertNames(block="block_sparse_moe", per_expert=("w1", "w3", "w2"))
# With this bound, b * tanh(x / b) is x to the last bit, as the back ends take tanh's series near zero.
_UNBOUNDED = 2.0**40


def kimi_linear(config: ConfigFields) -> ModelSpec:
    is_k3 = config.get("hidden_act") == "situ"
    config = _as_moonshot_reads_it(config) if is_k3 else config.with_defaults(routed_scaling_factor=2.446)
    config.one_of("mla_use_nope", True)
    activation: ActivationSpec = SILU
    if is_k3:
        activation = (
            "situ",
            config.number("activation_situ_beta", 1.0),
            config.number("activation_situ_linear_beta", _UNBOUNDED),
        )
    layers = feed_forwards(
        config,
        activation=activation,
        latent_size=config.size("routed_expert_hidden_size", 0, minimum=0),
        latent_norm=config.flag("latent_moe_use_norm"),
        names=_NAMES,
    )
    block = config.size("attn_res_block_size", 0, minimum=0)
    spec = model(
        config,
        _mixers(config),
        layers,
        MONO,
        default_eps=1e-6 if is_k3 else 1e-5,
        activations=("silu", "situ"),
        attn_res_block_size=block,
    )
    # Kimi-K3 was trained with MXFP8 inputs to its MXFP4 experts, which its config.json does not say.
    return (
        replace(spec, quantization=spec.quantization.with_mxfp8_inputs())
        if is_k3 and spec.quantization
        else spec
    )


def _as_moonshot_reads_it(config: ConfigFields) -> ConfigFields:
    """Only Moonshot's code runs Kimi-K3. Its defaults are not those of Kimi-Linear in `transformers`."""
    config = config.with_values(
        num_shared_experts=config.get("num_shared_experts", 0),
        first_k_dense_replace=config.get("first_k_dense_replace", 0),
    )
    if config.get("num_experts_per_tok|num_experts_per_token") == 1:  # A lone expert keeps its score.
        return config.with_values(norm_topk_prob=False)
    return config


def _mixers(config: ConfigFields) -> list[MixerSpec]:
    """Moonshot's keys are in `linear_attn_config`; `transformers` writes its own at the top level."""
    linear = config.section("linear_attn_config")
    bounded = linear.get("gate_lower_bound") is not None
    kda = KDASpec(
        num_heads=linear.size("num_heads", config.get("linear_num_heads")),
        head_dim=linear.size("head_dim", config.get("linear_head_dim")),
        conv_kernel_size=linear.size(
            "short_conv_kernel_size", config.get("linear_conv_kernel_dim", 4), minimum=2
        ),
        gate_lower_bound=linear.number("gate_lower_bound", above=-math.inf) if bounded else None,
        full_rank_gate=linear.flag("use_full_rank_gate"),
    )
    if kda.gate_lower_bound is not None and kda.gate_lower_bound >= 0:
        linear.refuse("gate_lower_bound", "a number below 0")
    mla = replace(latent_attention(config), output_gate=config.flag("mla_use_output_gate"))
    if config.get("layer_types") is None and linear.get("full_attn_layers") is None:
        linear.refuse("full_attn_layers", "a list of layers, counted from 1")
    full = linear.items("full_attn_layers", int)
    default = [FULL if layer + 1 in full else LINEAR for layer in config.layers]
    return [mla if kind == FULL else kda for kind in config.per_layer("layer_types", default, FULL, LINEAR)]
