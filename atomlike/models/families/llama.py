"""Llama, Mistral and Mixtral."""

from itertools import repeat

from atomlike.models.config_fields import ConfigFields
from atomlike.models.families.common import attentions, mlp, model, moe
from atomlike.models.spec import ExpertNames, ModelSpec, MonoConfig

MONO = MonoConfig()


def llama(config: ConfigFields) -> ModelSpec:
    config = config.with_defaults(max_position_embeddings=2048)
    return model(config, attentions(config), repeat(mlp(config, bias=config.flag("mlp_bias"))), MONO)


def mistral(config: ConfigFields) -> ModelSpec:
    config = config.with_defaults(sliding_window=4096)
    return model(
        config, attentions(config, sliding=config.layers, use_layer_types=True), repeat(mlp(config)), MONO
    )


def mixtral(config: ConfigFields) -> ModelSpec:
    names = ExpertNames(block="block_sparse_moe", per_expert=("w1", "w3", "w2"))
    mixers = attentions(config, sliding=config.layers, default_theta=1e6)
    return model(
        config, mixers, repeat(moe(config, "intermediate_size", names=names)), MONO, default_eps=1e-5
    )
