"""The config keys that most families spell alike. Keyword `changes` replace fields of the spec."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from atomlike.models.config_fields import Fields
from atomlike.models.quantization import read_quantization
from atomlike.models.rope import read_rope
from atomlike.models.spec import AttentionSpec, LayerSpec, MixerSpec, MLPSpec, ModelSpec, MoESpec, MonoConfig

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"

# Keys with which other models change the math, and the values that leave it alone.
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
    config: Fields,
    mixers: Sequence[MixerSpec],
    feed_forwards: Iterable[MLPSpec | MoESpec],
    mono: MonoConfig,
    *,
    eps: float = 1e-6,
    activations: Sequence[str] = ("silu", "swish"),
    **changes: Any,
) -> ModelSpec:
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
        eps=config.number("rms_norm_eps", eps),
        tied=config.flag("tie_word_embeddings"),
        mono=mono,
        has_vision=config.get("vision_config") is not None,
        **changes,
    )


def attention(
    config: Fields, kind: str = FULL, *, theta: float = 10000.0, partial: float | None = None, **changes: Any
) -> AttentionSpec:
    heads = config.size("num_attention_heads")
    kv_heads = config.size("num_key_value_heads", heads)
    if heads % kv_heads:
        config.refuse("num_key_value_heads", f"a divisor of num_attention_heads, {heads}")
    width = config.size("head_dim", config.size("hidden_size") // heads)
    spec = AttentionSpec(
        heads=heads,
        kv_heads=kv_heads,
        width=width,
        scale=width**-0.5,
        rope=read_rope(config, width, kind, theta=theta, partial=partial),
        window=config.size("sliding_window") if kind == SLIDING else 0,
        qkv_bias=config.flag("attention_bias"),
        out_bias=config.flag("attention_bias"),
    )
    return replace(spec, **changes)


def attentions(
    config: Fields, sliding: Iterable[int] = (), *, typed: bool = False, **changes: Any
) -> list[AttentionSpec]:
    """Every layer's attention. `sliding` layers use any window set, or in a `typed` family those that
    `layer_types` names. The others' own code ignores that key, so there it may only agree."""
    windowed = set(sliding) if config.get("sliding_window") is not None else set()
    default = [SLIDING if layer in windowed else FULL for layer in config.layers]
    kinds = config.per_layer("layer_types", default, FULL, SLIDING)
    if not typed and kinds != default:
        config.refuse("layer_types", f"{default[0]} in every layer of this model")
    return [attention(config, kind, **changes) for kind in kinds]


def mlp(config: Fields, **changes: Any) -> MLPSpec:
    return MLPSpec(inner=config.size("intermediate_size"), **changes)


def moe(config: Fields, inner: str = "moe_intermediate_size", **changes: Any) -> MoESpec:
    top_k = "num_experts_per_tok|num_experts_per_token"
    spec = MoESpec(
        experts=config.size("n_routed_experts|num_experts|num_local_experts"),
        top_k=config.size(top_k),
        inner=config.size(inner),
        **changes,
    )
    if spec.experts % spec.groups or spec.top_groups > spec.groups:
        config.refuse("n_group|num_expert_group", f"a divisor of {spec.experts} experts, topk_group or more")
    if spec.top_k > (eligible := spec.experts // spec.groups * spec.top_groups):
        config.refuse(top_k, f"at most the {eligible} experts that a token can choose from")
    return spec
