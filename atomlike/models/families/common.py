"""Spec builders for the config keys that most families spell alike.

Each takes further keywords, `changes`, which set fields of the spec that it returns.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from atomlike.models.config_fields import ConfigFields
from atomlike.models.quantization import read_quantization
from atomlike.models.rope import read_rope
from atomlike.models.spec import AttentionSpec, LayerSpec, MixerSpec, MLPSpec, ModelSpec, MoESpec, MonoConfig

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"

# Keys that ask for math which is not implemented, each with the values that turn it off.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "attn_logit_softcapping": (None, 0),
    "final_logit_softcapping": (None, 0),
    "clip_qkv": (None,),
    "dual_chunk_attention_config": (None,),
    "dsa_config": (None,),
    "is_causal": (True,),
    "moe_layer_freq": (1,),
    "rope_interleaved": (False,),
}


def model(
    config: ConfigFields,
    mixers: Sequence[MixerSpec],
    feed_forwards: Iterable[MLPSpec | MoESpec],
    mono: MonoConfig,
    *,
    default_eps: float = 1e-6,
    activations: Sequence[str] = ("silu", "swish"),
    **changes: Any,
) -> ModelSpec:
    """`mixers` has an entry for each layer. `feed_forwards` may be endless, as `itertools.repeat` is."""
    for key, values in _NEUTRAL.items():
        config.one_of(key, *values)
    config.one_of("hidden_act", *activations)
    return ModelSpec(
        architecture=config.get("architectures")[0],
        vocab_size=config.size("vocab_size"),
        hidden_size=config.size("hidden_size"),
        layers=tuple(map(LayerSpec, mixers, feed_forwards)),
        max_position_embeddings=config.size("max_position_embeddings|model_max_length"),
        dtype=config.one_of("dtype|torch_dtype", None, "bfloat16", "float16", "float32"),
        quantization=read_quantization(config),
        rms_norm_eps=config.number("rms_norm_eps", default_eps),
        tie_word_embeddings=config.flag("tie_word_embeddings"),
        mono=mono,
        has_vision=config.get("vision_config") is not None,
        **changes,
    )


def attention(
    config: ConfigFields,
    layer_type: str = FULL,
    *,
    default_theta: float = 10000.0,
    default_rotary_factor: float | None = None,
    **changes: Any,
) -> AttentionSpec:
    """Returns one layer's attention. The two defaults are passed to `read_rope`."""
    num_heads = config.size("num_attention_heads")
    num_kv_heads = config.size("num_key_value_heads", num_heads)
    if num_heads % num_kv_heads:
        config.refuse("num_key_value_heads", f"a divisor of num_attention_heads, {num_heads}")
    head_dim = config.size("head_dim", config.size("hidden_size") // num_heads)
    spec = AttentionSpec(
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        v_head_dim=head_dim,
        scale=head_dim**-0.5,
        rope=read_rope(
            config,
            head_dim,
            layer_type,
            default_theta=default_theta,
            default_rotary_factor=default_rotary_factor,
            scales_queries="query_scaling" in changes,
        ),
        sliding_window=config.size("sliding_window") if layer_type == SLIDING else 0,
        qkv_bias=config.flag("attention_bias"),
        o_bias=config.flag("attention_bias"),
    )
    return replace(spec, **changes)


def attentions(
    config: ConfigFields, sliding: Iterable[int] = (), *, use_layer_types: bool = False, **changes: Any
) -> list[AttentionSpec]:
    """Returns every layer's attention. The layers in `sliding` use `sliding_window`, if that is set.

    With `use_layer_types`, the key `layer_types` overrides `sliding`. The `transformers` code of the other
    families ignores that key, so for them it is refused unless it agrees with `sliding`.
    """
    windowed = set(sliding) if config.get("sliding_window") is not None else set()
    default = [SLIDING if layer in windowed else FULL for layer in config.layers]
    layer_types = config.per_layer("layer_types", default, FULL, SLIDING)
    if not use_layer_types and layer_types != default:
        config.refuse("layer_types", f"{default[0]} in every layer of this model")
    return [attention(config, layer_type, **changes) for layer_type in layer_types]


def mlp(config: ConfigFields, **changes: Any) -> MLPSpec:
    return MLPSpec(intermediate_size=config.size("intermediate_size"), **changes)


def moe(config: ConfigFields, size_key: str = "moe_intermediate_size", **changes: Any) -> MoESpec:
    """`size_key` is the key that holds one expert's intermediate size."""
    top_k_key = "num_experts_per_tok|num_experts_per_token"
    spec = MoESpec(
        num_experts=config.size("n_routed_experts|num_experts|num_local_experts"),
        top_k=config.size(top_k_key),
        intermediate_size=config.size(size_key),
        **changes,
    )
    num_experts, num_groups = spec.num_experts, spec.num_expert_groups
    if num_experts % num_groups or spec.topk_group > num_groups:
        config.refuse("n_group|num_expert_group", f"a divisor of {num_experts} experts, topk_group or more")
    if spec.top_k > (eligible := num_experts // num_groups * spec.topk_group):
        config.refuse(top_k_key, f"at most the {eligible} experts that a token can choose from")
    return spec
