"""Everything about a checkpoint that can be known without loading it, or torch."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from atomlike import hub
from atomlike.config import EngineConfig
from atomlike.errors import ConfigError
from atomlike.models.loader.safetensors_index import DTYPES, Entry, list_tensors
from atomlike.models.registry import read_spec, text_config
from atomlike.models.shard import check_layout
from atomlike.models.spec import ModelSpec

_SAMPLED_TENSORS = 1024
_SAMPLED_BYTES = 256


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    spec: ModelSpec
    dtype: str  # of the weights that are not quantized, once loaded
    quantization: str | None = None  # to apply while loading
    eos_token_ids: tuple[int, ...] = ()
    tensors: Mapping[str, Entry] | None = None  # None: the weights are made up

    @cached_property
    def fingerprint(self) -> str:
        """Of the math and of a sample of the weights. It does not depend on paths or on how files are cut."""
        math = replace(self.spec, mono=None, dtype=None, max_position_embeddings=0)  # type: ignore[arg-type]
        digest = hashlib.sha256(repr((math, self.dtype, self.quantization)).encode())
        tensors = sorted((self.tensors or {}).items())
        for name, entry in tensors[:: len(tensors) // _SAMPLED_TENSORS + 1]:
            with entry.path.open("rb", buffering=0) as file:
                middle = file.seek((entry.start + entry.end) // 2)
                digest.update(name.encode() + file.read(min(_SAMPLED_BYTES, entry.end - middle)))
        return digest.hexdigest()[:32]


def read_config(config: EngineConfig) -> dict[str, Any]:
    """The language model's part of config.json, with --hf-overrides applied. No weights are fetched."""
    return _overridden(hub.locate(config.model), config)


def _overridden(folder: Path, config: EngineConfig) -> dict[str, Any]:
    return text_config(hub.read_json(folder / "config.json"), config.hf_overrides)


def open_checkpoint(config: EngineConfig) -> Checkpoint:
    folder = hub.locate(config.model)
    config_json = _overridden(folder, config)
    spec = read_spec(config_json)
    check_layout(spec, config)  # before a download that may take hours
    tensors = None if config.load_dummy else list_tensors(hub.locate(config.model, weights=True))
    generation = folder / "generation_config.json"
    eos = _eos_ids(config_json) + (_eos_ids(hub.read_json(generation)) if generation.exists() else [])
    return Checkpoint(
        spec=spec,
        dtype=resolve_dtype(spec, config, tensors),
        quantization=config.quantization,
        eos_token_ids=tuple(token for token in dict.fromkeys(eos) if 0 <= token < spec.vocab_size),
        tensors=tensors,
    )


def resolve_dtype(spec: ModelSpec, config: EngineConfig, tensors: Mapping[str, Entry] | None = None) -> str:
    if config.dtype != "auto":
        return config.dtype
    if spec.dtype is not None:
        return spec.dtype
    embedding = (tensors or {}).get("model.embed_tokens.weight")
    return DTYPES[embedding.dtype][0] if embedding and embedding.dtype in ("F32", "F16") else "bfloat16"


def _eos_ids(settings: Mapping[str, Any]) -> list[int]:
    value = settings.get("eos_token_id")
    ids = value if isinstance(value, list) else [] if value is None else [value]
    if not all(type(token) is int for token in ids):
        raise ConfigError(f"eos_token_id is {value!r}; supported: a token id, or a list of them")
    return ids
