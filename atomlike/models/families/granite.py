"""The Granite models: Llama with multipliers on embeddings, attention scores, residuals and logits."""

from itertools import repeat
from typing import Any

from atomlike.errors import ConfigError
from atomlike.models.config_fields import ConfigFields
from atomlike.models.families.common import FULL, LINEAR, attentions, mlp, model, moe
from atomlike.models.spec import ExpertNames, MLPSpec, ModelSpec, MoESpec, MonoConfig

MONO = MonoConfig()
_FUSED = ("input_linear", "output_linear")
_NAMES = ExpertNames(block="block_sparse_moe", router="router.layer", stacked=_FUSED)


def granite(config: ConfigFields) -> ModelSpec:
    return _with_multipliers(config, mlp(config, bias=config.flag("mlp_bias")))


def granite_moe(config: ConfigFields) -> ModelSpec:
    return _with_multipliers(config, moe(config, "intermediate_size", names=_NAMES))


def granite_4(config: ConfigFields) -> ModelSpec:
    """Every layer has a shared MLP, and may have experts beside it. RoPE is optional."""
    # Checkpoints and `transformers` each have a name for both kinds of layer.
    kinds = config.per_layer("layer_types", [LINEAR] * len(config.layers), "attention", FULL, "mamba", LINEAR)
    if num_mamba := sum(kind in ("mamba", LINEAR) for kind in kinds):
        raise ConfigError(
            f"config.json: by layer_types, this model has Mamba in {num_mamba} of its {len(kinds)} layers; "
            "supported: the Granite 4 checkpoints that have only attention, whose names have no -h-"
        )
    config = config.without("layer_types").with_defaults(num_local_experts=8)
    config.one_of("normalization_function", "rmsnorm")
    size = config.size("shared_intermediate_size", 1024)
    shared = MLPSpec(intermediate_size=size, name="shared_mlp", projections=_FUSED)
    feed_forward: MLPSpec | MoESpec = shared
    if config.size("num_local_experts", 0, minimum=0):
        feed_forward = moe(config, "intermediate_size", names=_NAMES, shared_experts=shared)
    if config.one_of("position_embedding_type", "nope", "rope") == "nope":
        return _with_multipliers(config, feed_forward, rope=None)
    return _with_multipliers(config, feed_forward)


def _with_multipliers(config: ConfigFields, feed_forward: MLPSpec | MoESpec, **changes: Any) -> ModelSpec:
    """`changes` set fields of each layer's attention."""
    return model(
        config,
        attentions(config, scale=config.number("attention_multiplier", 1.0), **changes),
        repeat(feed_forward),
        MONO,
        embedding_scale=config.number("embedding_multiplier", 1.0),
        residual_scale=config.number("residual_multiplier", 1.0),
        logit_scale=1 / config.number("logits_scaling", 1.0),
    )
