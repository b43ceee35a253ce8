"""MiMo-V2-Flash: mostly windowed layers with sinks, and values that are narrower than the keys.

Xiaomi's config.json and the one that `transformers` saves spell most keys differently, and both are read.
"""

from dataclasses import replace

from atomlike.models.config_fields import ConfigFields
from atomlike.models.families import deepseek
from atomlike.models.families.common import FULL, SLIDING, attention, mlp, model
from atomlike.models.spec import AttentionSpec, LayerSpec, ModelSpec, MonoConfig

MONO = MonoConfig()
_HEAD_KEYS = ("num_attention_heads", "num_key_value_heads", "head_dim", "v_head_dim")


def mimo_v2_flash(config: ConfigFields) -> ModelSpec:
    config = config.with_defaults(head_dim=192, v_head_dim=128, attention_value_scale=0.707)
    config.one_of("attention_bias", False)
    windowed = config.layer_flags("hybrid_layer_pattern", [i > 0 and i % 6 != 5 for i in config.layers])
    kinds = config.per_layer("layer_types", [SLIDING if each else FULL for each in windowed], FULL, SLIDING)
    sparse = config.layer_flags("moe_layer_freq", [layer > 0 for layer in config.layers])
    config = config.without("moe_layer_freq").with_values(
        mlp_layer_types=config.get("mlp_layer_types", ["sparse" if each else "dense" for each in sparse]),
        n_shared_experts=config.one_of("n_shared_experts", 0),
        rms_norm_eps=config.number("layernorm_epsilon|rms_norm_eps", 1e-5),
    )
    value_scale = config.number("attention_value_scale", 1.0)
    mixers = [_attention(config, kind, value_scale) for kind in kinds]
    mtp = LayerSpec(_attention(config, SLIDING, value_scale), mlp(config), mixer_input_scale=value_scale)
    spec = model(config, mixers, deepseek.feed_forwards(config), MONO, mtp_layout="model.mtp", mtp_layer=mtp)
    return replace(spec, layers=tuple(replace(layer, mixer_input_scale=value_scale) for layer in spec.layers))


def _attention(config: ConfigFields, layer_type: str, value_scale: float) -> AttentionSpec:
    """Folding `value_scale` into a matrix would round that again, so it goes into the input norm's weight.

    That scales the queries and keys too, which the softmax's scale undoes.
    """
    if layer_type == SLIDING:
        config, sinks = _as_windowed(config), config.flag("add_swa_attention_sink_bias", True)
    else:
        sinks = config.flag("add_full_attention_sink_bias")
    spec = attention(
        config,
        layer_type,
        default_theta=1e4 if layer_type == SLIDING else 5e6,
        default_rotary_factor=0.334,
        v_head_dim=config.size("v_head_dim"),
        sinks=sinks,
        sinks_name="attention_sink_bias",
    )
    return replace(spec, scale=spec.scale / value_scale**2)


def _as_windowed(config: ConfigFields) -> ConfigFields:
    """Puts the settings of the windowed layers under the usual keys."""
    usual = config.with_values(num_key_value_heads=2 * config.size("num_key_value_heads"))
    sizes = {key: config.size(f"swa_{key}", usual.size(key)) for key in _HEAD_KEYS}
    if config.get("sliding_window_size") is not None:
        # As in SGLang and `transformers`, this key does not count the query's own token.
        sizes["sliding_window"] = config.size("sliding_window_size") + 1
    return config.with_values(**sizes, rope_theta=config.get("swa_rope_theta"))
