"""What can be known about a checkpoint without loading its weights or importing torch."""

from collections.abc import Mapping
from dataclasses import astuple, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from atomlike import hub
from atomlike.compat.online_quant import OnlineQuantConfig, read_online_quant
from atomlike.config import EngineConfig
from atomlike.errors import ConfigError
from atomlike.models.config_fields import ConfigFields
from atomlike.models.drafter_spec import DrafterSpec, blaming_drafter, read_drafter
from atomlike.models.loader.fingerprint import compute_fingerprint
from atomlike.models.loader.kv_scales import KVScales, read_kv_scales
from atomlike.models.loader.pooling_config import MODULES, read_pooling
from atomlike.models.loader.safetensors_index import DTYPES, TensorEntry, list_tensors
from atomlike.models.loader.tensor_aliases import without_aliases
from atomlike.models.registry import is_base_model, read_spec, text_config
from atomlike.models.shard import check_layout
from atomlike.models.spec import ModelSpec
from atomlike.models.unsupported import refuse_other_quantization
from atomlike.protocol.pooling import PoolingParams


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    spec: ModelSpec
    config_json: Mapping[str, Any] = field(default_factory=dict)  # what `spec` was read from
    dtype: str  # the dtype in which unquantized weights are held
    quantization: str | None = None  # the value of --quantization, which is applied while loading
    online_quant: OnlineQuantConfig = field(default_factory=OnlineQuantConfig)
    activation_dtype: str = "float32"
    kv_scales: Mapping[str, KVScales] = field(default_factory=dict)  # by attention module, for an FP8 cache
    eos_token_ids: tuple[int, ...] = ()
    tensors: Mapping[str, TensorEntry] | None = None  # None means dummy weights
    has_lm_head: bool = True
    pooling: PoolingParams | str = field(default_factory=PoolingParams)  # how it embeds, or why it cannot

    @cached_property
    def fingerprint(self) -> str:
        """What prefill and decode servers compare, to check that they run the same model."""
        options: dict[str, Any] = {}
        if self.online_quant != OnlineQuantConfig():
            options["online_quant_config"] = astuple(self.online_quant)
        if self.activation_dtype != "float32":
            options["activation_dtype"] = self.activation_dtype
        # The sample of the weights may miss the KV scales, and earlier releases did not apply them.
        if self.kv_scales:
            options["kv_scales"] = {module: astuple(each) for module, each in self.kv_scales.items()}
        tensors = self.tensors or {}
        return compute_fingerprint(
            self.config_json, self.spec, self.dtype, self.quantization, options, tensors
        )


@dataclass(frozen=True)
class DrafterCheckpoint:
    spec: DrafterSpec
    weights: Checkpoint  # its spec is that of the drafter's decoder
    target: Checkpoint


def read_config(config: EngineConfig) -> dict[str, Any]:
    """Returns the text model's part of config.json, with --hf-overrides applied. It fetches no weights."""
    return _overridden(hub.locate(config.model, config.revision), config)


def _overridden(folder: Path, config: EngineConfig) -> dict[str, Any]:
    return text_config(hub.read_model_config(folder), config.hf_overrides)


def open_checkpoint(config: EngineConfig) -> Checkpoint:
    folder = hub.locate(config.model, config.revision)
    config_json = _overridden(folder, config)
    spec = read_spec(config_json, config.max_model_len)
    check_layout(spec, config)  # This comes before the download, which may take hours.
    # A snapshot's folder has its commit's name, so the weights come from the same commit as config.json.
    tensors = None
    if not config.load_dummy:
        tensors = without_aliases(list_tensors(hub.locate(config.model, folder.name, weights=True)), spec)
        refuse_other_quantization(ConfigFields(config_json), tensors)
        if spec.ties_absent_head and not _stores_head(tensors):
            spec = replace(spec, tie_word_embeddings=True)
    generation = folder / "generation_config.json"
    eos = _eos_ids(config_json) + (_eos_ids(hub.read_json(generation)) if generation.exists() else [])
    if not eos and "eos_token_id" not in config_json:
        eos = _tokenizers_eos_ids(folder)
    has_lm_head, dtype = _has_lm_head(spec, tensors, folder), resolve_dtype(spec, config, tensors)
    return Checkpoint(
        # Start-up records and checks a decode step. Without a head, the embedding takes its place there.
        spec=spec if has_lm_head else replace(spec, tie_word_embeddings=True),
        config_json=config_json,
        has_lm_head=has_lm_head,
        pooling=_pooling(folder, required=not has_lm_head),
        dtype=dtype,
        quantization=_quantization(spec, config),
        online_quant=read_online_quant(config.online_quant_config),
        activation_dtype=config.activation_dtype,
        kv_scales=_kv_scales(config, tensors, dtype),
        eos_token_ids=tuple(token for token in dict.fromkeys(eos) if 0 <= token < spec.vocab_size),
        tensors=tensors,
    )


def open_drafter(config: EngineConfig, target: Checkpoint) -> DrafterCheckpoint | None:
    """The drafter that --method names, if it is one that runs in the worker."""
    if not (config.has_drafter and config.draft_model):
        return make_drafter(config, target, None, target.tensors)
    with blaming_drafter(config):
        folder = hub.locate(config.draft_model, config.draft_revision)
        config_json = hub.read_model_config(folder)
    read_drafter(config, target.config_json, config_json)  # This comes before the download.
    with blaming_drafter(config):
        tensors = None
        if not config.load_dummy:
            tensors = list_tensors(hub.locate(config.draft_model, folder.name, weights=True))
    return make_drafter(config, target, config_json, tensors)


def make_drafter(
    config: EngineConfig,
    target: Checkpoint,
    config_json: Mapping[str, Any] | None,
    tensors: Mapping[str, TensorEntry] | None,
) -> DrafterCheckpoint | None:
    """`config_json` is None for the target's own MTP layer, and `tensors` is None for dummy weights."""
    spec = read_drafter(config, target.config_json, config_json)
    if spec is None:
        return None
    if tensors is not None and config_json is not None:
        tensors = without_aliases(tensors, spec.decoder)
    if tensors is not None and spec.method != "mtp":  # Only the files say which of these a checkpoint has.
        is_reduced = spec.decoder.vocab_size < target.spec.vocab_size
        spec = replace(
            spec,
            has_embedding="model.embed_tokens.weight" in tensors,
            has_head=is_reduced or _stores_head(tensors),
        )
        if any(name.startswith("midlayer.") for name in tensors):
            spec = replace(spec, names=replace(spec.names, layer="midlayer"))
    # The patterns of --online-quant-config name the target's modules, and an MTP layer is among those.
    online_quant = target.online_quant if spec.method == "mtp" else OnlineQuantConfig()
    kv_scales = _kv_scales(config, tensors, target.dtype)
    weights = replace(
        target, spec=spec.decoder, tensors=tensors, online_quant=online_quant, kv_scales=kv_scales
    )
    return DrafterCheckpoint(spec, weights, target)


def _kv_scales(
    config: EngineConfig, tensors: Mapping[str, TensorEntry] | None, dtype: str
) -> dict[str, KVScales]:
    return read_kv_scales(tensors, dtype) if tensors and config.kv_cache_dtype == "fp8" else {}


def _quantization(spec: ModelSpec, config: EngineConfig) -> str | None:
    """On an MXFP4 checkpoint, other engines' `--quantization mxfp4` only names the format."""
    stored = spec.quantization
    if config.quantization == "mxfp4" and stored and stored.has_format("mxfp4"):
        return None
    return config.quantization


def _stores_head(tensors: Mapping[str, TensorEntry]) -> bool:
    return any(name.startswith("lm_head.") for name in tensors)


def _has_lm_head(spec: ModelSpec, tensors: Mapping[str, TensorEntry] | None, folder: Path) -> bool:
    """Only a checkpoint that is meant for embeddings may lack one. Any other then fails to load."""
    if tensors is None or spec.tie_word_embeddings or _stores_head(tensors):
        return True
    return not (is_base_model(spec.architecture) or (folder / MODULES).exists())


def _pooling(folder: Path, *, required: bool) -> PoolingParams | str:
    """A model that can generate is served even if its embeddings have to be refused."""
    try:
        return read_pooling(folder)
    except ConfigError as error:
        if required:
            raise
        return str(error)


def dummy_checkpoint(config_json: Mapping[str, Any], config: EngineConfig) -> Checkpoint:
    """Returns a checkpoint with dummy weights, for a config.json that need not be in any file."""
    config_json = text_config(config_json, config.hf_overrides)
    spec = read_spec(config_json, config.max_model_len)
    check_layout(spec, config)
    return Checkpoint(
        spec=spec,
        config_json=config_json,
        dtype=resolve_dtype(spec, config),
        quantization=_quantization(spec, config),
        online_quant=read_online_quant(config.online_quant_config),
        activation_dtype=config.activation_dtype,
    )


def resolve_dtype(
    spec: ModelSpec, config: EngineConfig, tensors: Mapping[str, TensorEntry] | None = None
) -> str:
    """--dtype wins, then config.json, then the stored embedding's dtype. The fallback is bfloat16."""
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


def _tokenizers_eos_ids(folder: Path) -> list[int]:
    """The id of the tokenizer's `eos_token`, if tokenizer.json has it among its added tokens."""
    settings, vocabulary = folder / "tokenizer_config.json", folder / "tokenizer.json"
    if not (settings.exists() and vocabulary.exists()):
        return []
    token = hub.read_json(settings).get("eos_token")
    text = token.get("content") if isinstance(token, dict) else token
    added = hub.read_json(vocabulary).get("added_tokens") or []
    return [each["id"] for each in added if each["content"] == text]
