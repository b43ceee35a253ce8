"""The fingerprint by which prefill and decode servers check that they run the same model.

It hashes config.json, the dtype, the load-time quantization and a sample of the weights. No name from this
package goes into it, so servers of different releases agree. Any change to what is hashed, including a new
entry in `_IGNORED_KEYS`, would part such servers; tests/models/test_fingerprint.py pins the value.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from atomlike.models.loader.safetensors_index import TensorEntry
from atomlike.models.registry import KEY_ALIASES
from atomlike.models.spec import AttentionSpec, CompressedAttentionSpec, LatentAttentionSpec, ModelSpec

_SAMPLED_TENSORS = 1024
_SAMPLED_BYTES = 256
# Patterns of the keys that are left out. Any other key counts, whether or not this release reads it: wrongly
# refusing a pair gives a clear error, while wrongly accepting one gives wrong tokens.
_IGNORED_KEYS = (
    # Where the checkpoint came from, and how `transformers` loads and runs it.
    "_*", "name_or_path", "*_version", "model_type", "auto_map", "attn_implementation", "use_cache",
    "cache_implementation", "return_dict", "output_attentions", "output_hidden_states", "pretraining_tp",
    "ep_size",
    # Settings for training.
    "initializer_range", "*dropout", "*aux_loss*", "seq_aux", "output_router_logits", "router_jitter_noise",
    # Special tokens, and the vision tower, which is not loaded.
    "*_token_id", "*_token_ids", "*_token_index", "vision_config",
    # The resolved dtype is hashed instead of these.
    "dtype", "torch_dtype",
    # These act only through RoPE, and `_rope_values` is hashed instead.
    "rope_theta", "rope_scaling", "rope_parameters", "partial_rotary_factor", "max_position_embeddings",
    "original_max_position_embeddings", "model_max_length",
)  # fmt: skip


def compute_fingerprint(
    config_json: Mapping[str, Any],
    spec: ModelSpec,
    dtype: str,
    quantization: str | None,
    options: Mapping[str, Any],
    tensors: Mapping[str, TensorEntry],
) -> str:
    """`config_json` is the text model's part with overrides applied, and `spec` was read from it.

    `options` has the other settings that change the math, by their flags' names. One that has its default is
    left out, so that a release that lacks it gives the same fingerprint.
    """
    settings = [_canonical_config(config_json), _rope_values(spec), dtype, quantization]
    settings += [dict(options)] if options else []
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode())
    for sample in _weight_samples(tensors):
        digest.update(sample)
    return digest.hexdigest()[:32]


def _canonical_config(config_json: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that may change the math. A null stays, because it can mean something other than absence."""
    config = {
        key: _canonical_value(value)
        for key, value in config_json.items()
        if not any(fnmatchcase(key, pattern) for pattern in _IGNORED_KEYS)
    }
    if not config.get("quantization_config"):
        config.pop("quantization_config", None)
    for aliases in KEY_ALIASES:
        if values := [config.pop(key) for key in aliases if key in config]:
            config[aliases[0]] = next((value for value in values if value is not None), None)
    return config


def _canonical_value(value: Any) -> Any:
    """JSON has two ways to write a whole number, 2 and 2.0, and they must hash alike."""
    if isinstance(value, Mapping):
        return {str(key): _canonical_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_canonical_value(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _rope_values(spec: ModelSpec) -> list[list[str]]:
    """For each layer with RoPE: its softmax scale, scale of cos and sin, frequencies and any query scaling.

    config.json has many ways to spell one RoPE, and only some kinds of scaling depend on the context length,
    so these numbers are its canonical form. They are rounded because math libraries differ in the last bit.
    """
    layers = []
    for mixer in (layer.mixer for layer in spec.layers):
        if isinstance(mixer, AttentionSpec | LatentAttentionSpec | CompressedAttentionSpec) and (
            rope := mixer.rope
        ):
            pairs = len(rope.freq_factors)
            inv_freq = (rope.theta ** (-i / pairs) * factor for i, factor in enumerate(rope.freq_factors))
            scaling = (isinstance(mixer, AttentionSpec) and mixer.query_scaling) or ()
            layers.append([f"{value:.8e}" for value in (mixer.scale, rope.scale, *inv_freq, *scaling)])
    return layers


def _weight_samples(tensors: Mapping[str, TensorEntry]) -> Iterator[bytes]:
    """Names and middle bytes of tensors. They are taken in name order, so the files' layout does not show."""
    for name, entry in sorted(tensors.items())[:: len(tensors) // _SAMPLED_TENSORS + 1]:
        with entry.path.open("rb", buffering=0) as file:
            middle = file.seek((entry.start + entry.end) // 2)
            yield name.encode() + file.read(min(_SAMPLED_BYTES, entry.end - middle))
