"""Phi-3, and the Phi-3.5 and Phi-4 models that share its architecture: Llama with fused projections."""

from itertools import repeat

from atomlike.models.config_fields import ConfigFields
from atomlike.models.families.common import attentions, mlp, model
from atomlike.models.spec import ModelSpec, MonoConfig

MONO = MonoConfig()


def phi3(config: ConfigFields) -> ModelSpec:
    config = config.with_defaults(max_position_embeddings=4096, original_max_position_embeddings=4096)
    scaling = config.section("rope_scaling")
    if scaling.get("rope_type|type") in ("su", "yarn"):  # the names that early checkpoints give LongRoPE
        config = config.with_values(rope_scaling={**scaling.values, "rope_type": "longrope"})
    # The long-context checkpoints state a window that is longer than any context.
    has_window = config.size("sliding_window", 1) < config.size("max_position_embeddings")
    mixers = attentions(
        config, config.layers if has_window else (), default_rotary_factor=1.0, fused_qkv=True
    )
    feed_forward = mlp(config, projections=("gate_up_proj", "down_proj"))
    return model(config, mixers, repeat(feed_forward), MONO, default_eps=1e-5)
