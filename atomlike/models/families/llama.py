"""Llama, Mistral and Mixtral."""

from itertools import repeat

from atomlike.models.config_fields import Fields
from atomlike.models.families.common import attentions, mlp, model, moe
from atomlike.models.spec import ExpertNames, ModelSpec, MonoConfig

MONO = MonoConfig()


def llama(config: Fields) -> ModelSpec:
    config = config.with_defaults(max_position_embeddings=2048)
    return model(config, attentions(config), repeat(mlp(config, bias=config.flag("mlp_bias"))), MONO)


def mistral(config: Fields) -> ModelSpec:
    config = config.with_defaults(sliding_window=4096)
    return model(config, attentions(config, sliding=config.layers, typed=True), repeat(mlp(config)), MONO)


def mixtral(config: Fields) -> ModelSpec:
    names = ExpertNames(block="block_sparse_moe", each=("w1", "w3", "w2"))
    mixers = attentions(config, sliding=config.layers, theta=1e6)
    return model(config, mixers, repeat(moe(config, "intermediate_size", names=names)), MONO, eps=1e-5)
