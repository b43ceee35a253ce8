"""MiniMax-M2: queries and keys that are normalized over all heads together, and sigmoid routing."""

from itertools import repeat

from atomlike.models.config_fields import ConfigFields
from atomlike.models.families.common import attentions, model, moe
from atomlike.models.spec import ExpertNames, ModelSpec, MonoConfig

MONO = MonoConfig()
EXPERT_NAMES = ExpertNames(
    block="block_sparse_moe", per_expert=("w1", "w3", "w2"), correction_bias="e_score_correction_bias"
)


def minimax_m2(config: ConfigFields) -> ModelSpec:
    config = config.with_defaults(head_dim=128)
    config.one_of("qk_norm_type", "per_layer")
    config.one_of("scoring_func", "sigmoid")
    config.one_of("shared_intermediate_size", 0)
    if set(config.items("attn_type_list", int)) - {1}:
        config.refuse("attn_type_list", "1, which is softmax attention, for each layer")
    head_dim = config.size("head_dim")
    mixers = attentions(
        config,
        default_theta=5e6,
        default_rotary_factor=config.size("rotary_dim", head_dim) / head_dim,
        qk_norm=config.flag("use_qk_norm", True),
        qk_norm_form="all_heads",
    )
    experts = moe(
        config,
        "intermediate_size",
        scoring_func="sigmoid",
        correction_bias=config.flag("use_routing_bias", True),
        names=EXPERT_NAMES,
    )
    return model(config, mixers, repeat(experts), MONO)
