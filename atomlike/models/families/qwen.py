"""Qwen2, Qwen3 and Qwen3-MoE."""

from itertools import repeat

from atomlike.models.config_fields import ConfigFields
from atomlike.models.families.common import attentions, mlp, model, moe
from atomlike.models.spec import MLPSpec, ModelSpec, MoESpec, MonoConfig

MONO = MonoConfig()


def qwen2(config: ConfigFields) -> ModelSpec:
    config = config.with_defaults(sliding_window=4096)
    mixers = attentions(config, _sliding(config), use_layer_types=True, qkv_bias=True, o_bias=False)
    return model(config, mixers, repeat(mlp(config)), MONO)


def qwen3(config: ConfigFields) -> ModelSpec:
    config = config.with_defaults(head_dim=128, sliding_window=4096)
    mixers = attentions(config, _sliding(config), use_layer_types=True, qk_norm=True)
    return model(config, mixers, repeat(mlp(config)), MONO)


def qwen3_moe(config: ConfigFields) -> ModelSpec:
    config = config.with_defaults(sliding_window=4096)
    mixers = attentions(config, config.layers if config.flag("use_sliding_window") else (), qk_norm=True)
    return model(
        config, mixers, sparse_layers(config, moe(config, renormalize=config.flag("norm_topk_prob"))), MONO
    )


def sparse_layers(config: ConfigFields, sparse: MoESpec) -> list[MLPSpec | MoESpec]:
    dense, step = config.items("mlp_only_layers", int), config.size("decoder_sparse_step", 1)
    return [mlp(config) if layer in dense or (layer + 1) % step else sparse for layer in config.layers]


def _sliding(config: ConfigFields) -> range:
    if not config.flag("use_sliding_window"):
        return range(0)
    return config.layers[config.size("max_window_layers", 28, minimum=0) :]
