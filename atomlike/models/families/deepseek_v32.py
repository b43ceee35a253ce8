"""DeepSeek-V3.2, and GLM-5 to 5.2: DeepSeek-V3 with an indexer that makes its attention sparse."""

from collections.abc import Sequence
from dataclasses import replace

from atomlike.models.config_fields import ConfigFields
from atomlike.models.families.common import model
from atomlike.models.families.deepseek import MONO, V3_DEFAULTS, feed_forwards, rotated_latent_attention
from atomlike.models.spec import IndexedAttentionSpec, ModelSpec

_PATTERN_LETTERS = {"F": "full", "S": "shared"}


def deepseek_v32(config: ConfigFields) -> ModelSpec:
    return _indexed_model(config.with_defaults(**V3_DEFAULTS, index_n_heads=64))


def glm_moe_dsa(config: ConfigFields) -> ModelSpec:
    defaults = V3_DEFAULTS | {"q_lora_rank": 2048, "n_group": 1, "topk_group": 1, "rms_norm_eps": 1e-5}
    return _indexed_model(config.with_defaults(**defaults, index_n_heads=32, indexer_rope_interleave=True))


def _indexed_model(config: ConfigFields) -> ModelSpec:
    config.one_of("mlp_bias", False)
    config.size("q_lora_rank")  # The indexer's queries come from the low-rank query, so it must exist.
    dense = rotated_latent_attention(config)
    mixer = IndexedAttentionSpec(
        **vars(dense),
        index_n_heads=config.size("index_n_heads"),
        index_head_dim=config.size("index_head_dim", 128, minimum=dense.qk_rope_head_dim),
        index_topk=config.size("index_topk", 2048),
        index_rope_interleave=config.flag("indexer_rope_interleave"),
    )
    mixers = [replace(mixer, has_indexer=kind == "full") for kind in _indexer_types(config)]
    if not mixers[0].has_indexer:
        keys = "indexer_types|index_topk_pattern|index_skip_topk_offset"
        config.refuse(keys, "a first layer that has an indexer of its own")
    spec = model(config, mixers, feed_forwards(config), MONO, mtp_layout="after_layers")
    return replace(spec, mtp_layer=replace(spec.layers[-1], mixer=mixer))  # It has an indexer of its own.


def _indexer_types(config: ConfigFields) -> Sequence[str]:
    """Reads "full" or "shared" for each layer, from the first of three spellings that config.json has."""
    key = "indexer_types" if config.get("indexer_types") is not None else "index_topk_pattern"
    if isinstance(pattern := config.get(key), str):
        config = config.with_values(**{key: [_PATTERN_LETTERS.get(letter, letter) for letter in pattern]})
    period = max(config.size("index_topk_freq", 1, minimum=0), 1)
    offset = config.size("index_skip_topk_offset", 2, minimum=0)
    periodic = ["shared" if max(layer - offset + 1, 0) % period else "full" for layer in config.layers]
    return config.per_layer(key, periodic, "full", "shared")
