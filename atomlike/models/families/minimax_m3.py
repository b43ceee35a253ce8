"""MiniMax-M3: block-sparse GQA after a few dense layers, and MiniMax-M2's routing with a shared expert.

Published configs have `sparse_attention_config` and `moe_layer_freq`, and `transformers` saves other keys.
"""

from collections.abc import Sequence
from dataclasses import replace

from atomlike.models.config_fields import ConfigFields
from atomlike.models.families.common import FULL, attention, model, moe
from atomlike.models.families.minimax import EXPERT_NAMES
from atomlike.models.spec import (
    ActivationSpec,
    AttentionSpec,
    BlockSelectionSpec,
    MLPSpec,
    ModelSpec,
    MoESpec,
    MonoConfig,
)

MONO = MonoConfig()
_SPARSE = ("indexed_attention", "minimax_m3_sparse")  # Earlier releases of `transformers` save the second.


def minimax_m3(config: ConfigFields) -> ModelSpec:
    config = config.with_defaults(head_dim=128)
    for key in ("use_gemma_norm", "use_qk_norm"):
        config.one_of(key, True)
    config.one_of("qk_norm_type", "per_head")
    config.one_of("attention_output_gate", False)
    # `transformers` and ATOM both go by `partial_rotary_factor`, and ignore `rotary_dim`.
    dense = attention(config, default_theta=5e6, default_rotary_factor=1.0, qk_norm=True)
    return model(
        config.without("moe_layer_freq"),
        _mixers(config, dense),
        _feed_forwards(config),
        MONO,
        activations=("swigluoai", "silu"),  # `transformers` saves the second name, and means the first
        norm_offset=1.0,
    )


def _mixers(config: ConfigFields, dense: AttentionSpec) -> list[AttentionSpec]:
    sparse = config.section("sparse_attention_config")
    flags = sparse.layer_flags("sparse_attention_freq", [False] * len(config.layers))
    default = [_SPARSE[0] if on else FULL for on in flags]
    is_sparse = [kind in _SPARSE for kind in config.per_layer("layer_types", default, FULL, *_SPARSE)]
    if not any(is_sparse):
        return [dense] * len(is_sparse)
    no_values = sparse.layer_flags("sparse_disable_index_value", [True] * len(is_sparse))
    if any(on and not flag for on, flag in zip(is_sparse, no_values, strict=True)):
        sparse.refuse(
            "sparse_disable_index_value", "1 for each sparse layer, whose indexer then only selects"
        )
    selection = _block_selection(config, dense)
    has_indexer = iter(_has_indexer(config, sum(is_sparse)))
    return [
        replace(dense, block_selection=replace(selection, has_indexer=next(has_indexer))) if on else dense
        for on in is_sparse
    ]


def _block_selection(config: ConfigFields, dense: AttentionSpec) -> BlockSelectionSpec:
    sparse = config.section("sparse_attention_config")
    sparse.one_of("use_sparse_attention", True)
    sparse.one_of("sparse_score_type", "max")
    sparse.one_of("sparse_init_block", 0)

    def size(published: str, saved: str, default: int, least: int = 1, most: int = 2**31) -> int:
        fields, key = (sparse, published) if sparse.get(published) is not None else (config, saved)
        if (value := fields.size(key, default, minimum=least)) > most:
            fields.refuse(key, str(most) if least == most else f"at most {most}")
        return value

    size("sparse_num_index_heads", "index_n_heads", 4, dense.num_kv_heads, dense.num_kv_heads)
    rotary_dim = 2 * len(dense.rope.freq_factors) if dense.rope else 1
    top_k = size("sparse_topk_blocks", "index_topk_blocks", 16)
    return BlockSelectionSpec(
        head_dim=size("sparse_index_dim", "index_head_dim", 128, least=rotary_dim),
        span=size("sparse_block_size", "index_block_size", 128),
        top_k=top_k,
        num_local=size("sparse_local_block", "index_local_blocks", 1, least=0, most=top_k),
    )


def _has_indexer(config: ConfigFields, count: int) -> Sequence[bool]:
    """For each of the `count` sparse layers, whether it selects for itself.

    The model was trained so that all do. `use_index_cache` is ATOM's override, which gives up accuracy for
    speed: a layer that is marked "S", or is not one in `index_topk_freq`, then reuses the last selection.
    """
    if not config.flag("use_index_cache"):
        return [True] * count
    if (pattern := config.get("index_topk_pattern")) is None:
        period, offset = (
            config.size("index_topk_freq", 1),
            config.size("index_skip_topk_offset", 0, minimum=0),
        )
        return [max(index - offset, 0) % period == 0 for index in range(count)]
    if not isinstance(pattern, str | list) or any(each not in ("F", "S") for each in pattern):
        config.refuse("index_topk_pattern", "an F or an S for each sparse layer")
    if "S" in pattern[:1]:
        config.refuse("index_topk_pattern", "an F for the first sparse layer")
    return [index >= len(pattern) or pattern[index] == "F" for index in range(count)]


def _feed_forwards(config: ConfigFields) -> list[MLPSpec | MoESpec]:
    config.one_of("scoring_func", "sigmoid")
    config.one_of("swiglu_beta", 1.0)
    config.one_of("n_shared_experts", 1)
    activation: ActivationSpec = (
        "clamped",
        config.number("swiglu_alpha", 1.702),
        config.number("swiglu_limit", 7.0),
    )
    dense = MLPSpec(intermediate_size=config.size("dense_intermediate_size", 12288), activation=activation)
    sparse = moe(
        config,
        "intermediate_size",
        activation=activation,
        scoring_func="sigmoid",
        correction_bias=config.flag("use_routing_bias", True),
        routed_scaling_factor=config.number("routed_scaling_factor", 2.0),
        shared_experts=MLPSpec(
            intermediate_size=config.size("shared_intermediate_size", 3072),
            activation=activation,
            name=f"{EXPERT_NAMES.block}.shared_experts",
        ),
        names=EXPERT_NAMES,
    )
    flags = config.layer_flags("moe_layer_freq", [True] * len(config.layers))
    kinds = config.per_layer(
        "mlp_layer_types", ["sparse" if on else "dense" for on in flags], "dense", "sparse"
    )
    return [sparse if kind == "sparse" else dense for kind in kinds]
