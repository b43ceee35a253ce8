"""Llama, and Mistral's models."""

import math
from dataclasses import replace
from itertools import repeat

from atomlike.models.config_fields import ConfigFields
from atomlike.models.families.common import attentions, mlp, model, moe
from atomlike.models.rope import rope_settings
from atomlike.models.spec import ExpertNames, ModelSpec, MonoConfig, QueryScaling

MONO = MonoConfig()


def llama(config: ConfigFields) -> ModelSpec:
    config = config.with_defaults(max_position_embeddings=2048)
    return model(config, attentions(config), repeat(mlp(config, bias=config.flag("mlp_bias"))), MONO)


def mistral(config: ConfigFields) -> ModelSpec:
    config = config.with_defaults(sliding_window=4096)
    return model(
        config, attentions(config, sliding=config.layers, use_layer_types=True), repeat(mlp(config)), MONO
    )


def ministral3(config: ConfigFields) -> ModelSpec:
    """Mistral whose queries grow with their position, once that is past the original context."""
    config = config.with_defaults(head_dim=128)
    settings = rope_settings(config)
    beta = settings.number("llama_4_scaling_beta", above=-math.inf)
    scaling = QueryScaling(beta, settings.size("original_max_position_embeddings")) if beta else None
    mixers = attentions(config, sliding=config.layers, query_scaling=scaling)
    return model(config, mixers, repeat(mlp(config)), MONO, default_eps=1e-5)


def mistral3(config: ConfigFields) -> ModelSpec:
    """A vision tower beside either of two text models. One that names no type of its own is Mistral."""
    is_ministral = config.one_of("model_type", "mistral", "ministral3", "mistral3") == "ministral3"
    spec = ministral3(config) if is_ministral else mistral(config)
    # `transformers` ties these models by default, but one whose config says nothing may store its own head.
    return replace(spec, ties_absent_head=config.get("tie_word_embeddings") is None)


def mixtral(config: ConfigFields) -> ModelSpec:
    names = ExpertNames(block="block_sparse_moe", per_expert=("w1", "w3", "w2"))
    mixers = attentions(config, sliding=config.layers, default_theta=1e6)
    return model(
        config, mixers, repeat(moe(config, "intermediate_size", names=names)), MONO, default_eps=1e-5
    )
