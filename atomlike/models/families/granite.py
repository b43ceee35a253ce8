"""Granite-MoE: Llama with experts, and multipliers on embeddings, attention scores, residuals and logits."""

from itertools import repeat

from atomlike.models.config_fields import ConfigFields
from atomlike.models.families.common import attentions, model, moe
from atomlike.models.spec import ExpertNames, ModelSpec, MonoConfig

MONO = MonoConfig()
_NAMES = ExpertNames(
    block="block_sparse_moe", router="router.layer", stacked=("input_linear", "output_linear")
)


def granite_moe(config: ConfigFields) -> ModelSpec:
    return model(
        config,
        attentions(config, scale=config.number("attention_multiplier", 1.0)),
        repeat(moe(config, "intermediate_size", names=_NAMES)),
        MONO,
        embedding_scale=config.number("embedding_multiplier", 1.0),
        residual_scale=config.number("residual_multiplier", 1.0),
        logit_scale=1 / config.number("logits_scaling", 1.0),
    )
