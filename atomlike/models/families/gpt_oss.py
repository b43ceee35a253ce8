"""GPT-OSS: attention sinks, a sliding window on every other layer, and clamped experts with biases."""

from itertools import repeat

from atomlike.models.config_fields import ConfigFields
from atomlike.models.families.common import attentions, model, moe
from atomlike.models.spec import ExpertNames, ModelSpec, MonoConfig

MONO = MonoConfig()
_NAMES = ExpertNames(router="router", interleaved=True, transposed=True)
_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def gpt_oss(config: ConfigFields) -> ModelSpec:
    config = config.with_defaults(attention_bias=True, head_dim=64, sliding_window=128, rope_parameters=_YARN)
    activation = ("clamped", config.number("swiglu_alpha", 1.702), config.number("swiglu_limit", 7.0))
    experts = moe(config, "intermediate_size", activation=activation, bias=True, names=_NAMES)
    mixers = attentions(
        config, sliding=config.layers[::2], use_layer_types=True, default_theta=150000.0, sinks=True
    )
    return model(config, mixers, repeat(experts), MONO, default_eps=1e-5)
