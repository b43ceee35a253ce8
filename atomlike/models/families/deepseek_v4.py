"""DeepSeek-V4, whose config.json and tensors are read as DeepSeek or as `transformers` spells them."""

from dataclasses import replace

from atomlike.models.config_fields import ConfigFields
from atomlike.models.families.common import SLIDING, model, moe
from atomlike.models.quantization import Quantization
from atomlike.models.rope import RopeSpec, read_rope
from atomlike.models.spec import (
    ActivationSpec,
    CompressedAttentionSpec,
    ExpertNames,
    HyperConnectionSpec,
    LayerSpec,
    MLPSpec,
    ModelSpec,
    MoESpec,
    MonoConfig,
)

_SPARSE, _HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"
_LAYER_TYPES = {0: SLIDING, 4: _SPARSE, 128: _HEAVY}  # by the values of compress_ratios
_PRO_HIDDEN_SIZE = 7168
_PROJECTIONS = ("w1", "w3", "w2")
_IN_COMPRESSOR = {"kv_proj": "wkv", "gate_proj": "wgate", "position_bias": "ape", "kv_norm": "norm"}
_CONNECTION_PARTS = ("fn", "base", "scale")
_TENSOR_ALIASES = {
    # These few of DeepSeek's names give way to those that all models share.
    "embed": "model.embed_tokens",
    "head": "lm_head",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "gate.bias": "gate.e_score_correction_bias",
    "scale": "weight_scale",
    # The rest are those of `transformers`, in a state dict or in its files, and become DeepSeek's.
    "self_attn": "attn",
    "mlp": "ffn",
    "attn.norm": "attn.kv_norm",
    "sinks": "attn_sink",
    "q_a_proj": "wq_a",
    "q_a_norm": "q_norm",
    "q_b_proj": "wq_b",
    "kv_proj": "wkv",
    "o_a_proj": "wo_a",
    "o_b_proj": "wo_b",
    "shared_experts.gate_proj": "shared_experts.w1",
    "shared_experts.up_proj": "shared_experts.w3",
    "shared_experts.down_proj": "shared_experts.w2",
    "compressor.indexer.q_b_proj": "indexer.wq_b",
    "compressor.indexer.scorer": "indexer",
    **{f"compressor.{old}": f"compressor.{new}" for old, new in _IN_COMPRESSOR.items()},
    **{f"compressor.indexer.{old}": f"indexer.compressor.{new}" for old, new in _IN_COMPRESSOR.items()},
    **{f"{each}_hc.{part}": f"hc_{each}_{part}" for each in ("attn", "ffn") for part in _CONNECTION_PARTS},
    **{f"model.hc_head.hc_{part}": f"hc_head_{part}" for part in _CONNECTION_PARTS},
}


def deepseek_v4(config: ConfigFields) -> ModelSpec:
    for key in ("attention_bias", "mlp_bias", "use_index_cache"):
        config.one_of(key, False)
    streams = HyperConnectionSpec(
        num_streams=config.size("hc_mult", 4),
        sinkhorn_iterations=config.size("hc_sinkhorn_iters", 20),
        eps=config.number("hc_eps", 1e-6),
    )
    scored, feed_forwards = _feed_forwards(config)
    spec = model(
        config,
        [compressed_attention(config, layer_type) for layer_type in _layer_types(config)],
        feed_forwards,
        MonoConfig(),
        hyper_connections=streams,
        tensor_aliases=tuple(_TENSOR_ALIASES.items()),
        mtp_layout="mtp.0",
        mtp_layer=LayerSpec(compressed_attention(config), scored),
    )
    return replace(spec, quantization=_with_expert_dtype(config, spec.quantization))


def _layer_types(config: ConfigFields) -> list[str]:
    ratios = config.items("compress_ratios", int)  # it goes on through the MTP layers
    if not config.get("layer_types") and (
        len(ratios) < len(config.layers) or not set(ratios) <= _LAYER_TYPES.keys()
    ):
        config.refuse("compress_ratios", f"0, 4 or 128 for each of {len(config.layers)} layers")
    default = [_LAYER_TYPES.get(ratio, "") for ratio in ratios]
    return list(config.per_layer("layer_types", default, *_LAYER_TYPES.values()))


def compressed_attention(config: ConfigFields, layer_type: str = SLIDING) -> CompressedAttentionSpec:
    num_heads, head_dim = config.size("num_attention_heads"), config.size("head_dim")
    if num_heads % config.size("o_groups"):
        config.refuse("o_groups", f"a divisor of num_attention_heads, {num_heads}")
    spec = CompressedAttentionSpec(
        num_heads=num_heads,
        head_dim=head_dim,
        q_lora_rank=config.size("q_lora_rank"),
        o_groups=config.size("o_groups"),
        o_lora_rank=config.size("o_lora_rank"),
        scale=head_dim**-0.5,
        rope=_rope(config, head_dim, "main" if layer_type == SLIDING else "compress"),
        sliding_window=config.size("sliding_window"),
    )
    if layer_type == SLIDING:
        return spec
    rates = config.section("compress_rates")
    if layer_type == _HEAVY:
        return replace(spec, compress_ratio=rates.size(_HEAVY, 128, minimum=2))
    return replace(
        spec,
        compress_ratio=rates.size(_SPARSE, 4, minimum=2),
        index_topk=config.size("index_topk"),
        index_n_heads=config.size("index_n_heads"),
        index_head_dim=config.size("index_head_dim", minimum=2 * len(spec.rope.freq_factors)),
    )


def _rope(config: ConfigFields, head_dim: int, use: str) -> RopeSpec:
    """Only the layers that compress take `rope_scaling`, and YaRN does not scale their cos and sin."""
    stated = config.section("rope_scaling|rope_parameters")
    if stated.get("compress") is not None:
        settings = stated.section(use).values
    else:
        settings = (
            {"attention_factor": 1.0, **stated.without("rope_theta").values} if use == "compress" else {}
        )
    theta = config.number("compress_rope_theta", 160000) if use == "compress" else config.get("rope_theta")
    rotary_dim = config.size("qk_rope_head_dim", head_dim // 8)
    rope = read_rope(
        config.without("rope_scaling").with_values(rope_parameters=settings, rope_theta=theta),
        head_dim,
        default_rotary_factor=(rotary_dim + 0.5) / head_dim,  # the product is rounded down
    )
    if rope.scale != 1:
        ConfigFields(settings, stated.path).refuse("attention_factor", "1.0")
    return rope


def _feed_forwards(config: ConfigFields) -> tuple[MoESpec, list[MoESpec]]:
    """Returns the experts that scores choose, which the MTP layer has, and each layer's experts."""
    config.one_of("topk_method", "noaux_tc")
    config.one_of("norm_topk_prob", True)
    config.one_of("n_shared_experts", 1)
    activation: ActivationSpec = ("clamped_silu", 0.0, config.number("swiglu_limit", 10.0))
    # SGLang's FP8 copies leave this key out. These are the values of Pro and of Flash.
    default_scale = 2.5 if config.size("hidden_size") == _PRO_HIDDEN_SIZE else 1.5
    scored = moe(
        config,
        activation=activation,
        scoring_func=config.one_of("scoring_func", "sqrtsoftplus", "sigmoid"),
        routed_scaling_factor=config.number("routed_scaling_factor", default_scale),
        correction_bias=True,
        shared_experts=MLPSpec(
            intermediate_size=config.size("moe_intermediate_size"),
            activation=activation,
            name="ffn.shared_experts",
            projections=_PROJECTIONS,
        ),
        names=ExpertNames(block="ffn", per_expert=_PROJECTIONS),
    )
    hashed = replace(scored, hashed=True, correction_bias=False)
    num_hashed = config.size("num_hash_layers", 3, minimum=0)
    default = ["hash_moe" if layer < num_hashed else "moe" for layer in config.layers]
    kinds = config.per_layer("mlp_layer_types", default, "hash_moe", "moe")
    return scored, [hashed if kind == "hash_moe" else scored for kind in kinds]


def _with_expert_dtype(config: ConfigFields, stated: Quantization | None) -> Quantization | None:
    """Beside `quant_method` fp8, `expert_dtype` may say that the routed experts are MXFP4."""
    fields = config if config.get("expert_dtype") else config.section("quantization_config")
    if stated is None or stated.schemes or fields.one_of("expert_dtype", "fp8", "fp4") == "fp8":
        return stated
    return replace(stated, schemes=(("experts", Quantization("mxfp4", inputs="mxfp8")), ("*", stated)))
