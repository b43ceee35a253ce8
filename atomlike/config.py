"""The engine's frozen settings. The `serve` flags and `LLM`'s keywords are these fields."""

import functools
import logging
import os
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, inspect

from atomlike import hub
from atomlike.compat.online_quant import read_online_quant
from atomlike.compat.rules import read_object
from atomlike.compat.translate import translate
from atomlike.errors import ConfigError, hint
from atomlike.kv_config import TIER_NAMES as TIER_NAMES
from atomlike.kv_config import KVEventsConfig as KVEventsConfig
from atomlike.kv_config import KVOffloadConfig as KVOffloadConfig
from atomlike.kv_config import KVTransferConfig as KVTransferConfig
from atomlike.kv_config import TierName as TierName
from atomlike.kv_config import settle_events, settle_offload

_Count = Annotated[int, Meta(ge=1, lt=2**31)]
JSON_SETTINGS = (
    "hf_overrides",
    "online_quant_config",
    "kv_transfer_config",
    "kv_offload_config",
    "kv_events_config",
    "default_chat_template_kwargs",
    "override_generation_config",
    "dspark_config",
)
DRAFTER_METHODS = ("mtp", "eagle3", "dspark")  # The methods that read the target's hidden states.
# Other engines take these as keywords of their Python API too.
_SERVER_SETTINGS = ("served_model_name", "served_model_alias", "log_level", "drain_timeout")

logger = logging.getLogger(__name__)


def _help(text: str, *aliases: str) -> Meta:
    return Meta(description=text, extra={"aliases": aliases})


class DSparkConfig(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """ATOM's keys and defaults. Only `confidence_schedule` has an effect here.

    Batches are always ragged, and the cost of a step is always measured while serving.
    """

    confidence_schedule: bool = False  # verify only the drafts that the confidence head expects to pay
    ragged: bool = False
    ragged_graph_sizes: str = ""
    q_buckets: str = ""
    disable_sps_calib: bool = False


class EngineConfig(Struct, frozen=True, kw_only=True):
    model: Annotated[str, _help("a Hugging Face id or a folder")]
    revision: Annotated[str | None, _help("the model's branch, tag or commit on the hub; default: main")] = (
        None
    )
    host: Annotated[str, _help("the address to listen on")] = "127.0.0.1"
    device: Annotated[Literal["auto", "cpu", "cuda"], _help("cuda also means ROCm, as in torch")] = "auto"
    dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "float32"], _help("weight type; auto: the checkpoint's")
    ] = "auto"
    kv_cache_dtype: Annotated[
        Literal["auto", "bf16", "fp8", "float32"], _help("KV cache type; auto: the weight type")
    ] = "auto"
    quantization: Annotated[
        Literal["int8", "fp8", "w8a8", "int4", "mxfp4"] | None, _help("quantize weights while loading")
    ] = None
    online_quant_config: Annotated[dict[str, Any], _help("JSON: the format to quantize each layer to")] = {}
    activation_dtype: Annotated[
        Literal["float32", "bfloat16"], _help("what a CPU rounds the inputs of 16-bit weights to")
    ] = "float32"
    threads: Annotated[_Count | None, _help("CPU threads per rank; default: from the container")] = None
    max_model_len: Annotated[_Count | None, _help("longest context; default: the model's")] = None
    max_num_seqs: Annotated[_Count, _help("most sequences that run at once")] = 512
    max_num_batched_tokens: Annotated[
        _Count | None, _help("most tokens in a step; default: 512 on a CPU, 16384 on a GPU")
    ] = None
    block_size: Annotated[_Count, _help("tokens in a KV block")] = 16
    num_kv_blocks: Annotated[_Count | None, _help("KV blocks; default: from free memory")] = None
    gpu_memory_utilization: Annotated[float, Meta(gt=0, le=1), _help("share of a GPU's memory to use")] = 0.9
    enable_prefix_caching: Annotated[bool, _help("reuse the KV of prompt prefixes seen before")] = True
    skip_tokenizer_init: Annotated[bool, _help("take and return token ids only")] = False
    tokenizer: Annotated[str | None, _help("a Hugging Face id or a folder; default: the model")] = None
    tokenizer_revision: Annotated[str | None, _help("--revision, for the tokenizer")] = None
    chat_template: Annotated[str | None, _help("a Jinja template, or a file that holds one")] = None
    default_chat_template_kwargs: Annotated[
        dict[str, Any], _help("JSON: template variables, for requests that do not set them")
    ] = {}
    generation_config: Annotated[
        str, Meta(min_length=1), _help("sampling defaults: none, auto for the checkpoint's, or a folder")
    ] = "none"
    override_generation_config: Annotated[dict[str, Any], _help("JSON merged over those defaults")] = {}
    seed: Annotated[
        Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None,
        _help("make the requests that have no seed reproducible"),
    ] = None
    trust_remote_code: Annotated[bool, _help("let a checkpoint's own tokenizer code run")] = False
    hf_overrides: Annotated[dict[str, Any], _help("JSON merged over config.json")] = {}
    load_dummy: Annotated[bool, _help("use seeded random weights, and read none")] = False
    enforce_eager: Annotated[bool, _help("capture no GPU graphs")] = False
    tensor_parallel_size: Annotated[_Count, _help("ranks that share each layer", "-tp")] = 1
    pipeline_parallel_size: Annotated[_Count, _help("stages that the layers are split into", "-pp")] = 1
    data_parallel_size: Annotated[_Count, _help("replicas behind this port", "-dp")] = 1
    decode_context_parallel_size: Annotated[_Count, _help("TP ranks that split an MLA cache", "-dcp")] = 1
    enable_expert_parallel: Annotated[bool, _help("give each TP rank whole experts")] = False
    kv_transfer_config: Annotated[KVTransferConfig | None, _help("JSON: P/D role, KV tiers or both")] = None
    kv_offload_config: Annotated[KVOffloadConfig | None, _help("JSON: tiers that keep evicted KV")] = None
    kv_events_config: Annotated[KVEventsConfig | None, _help("JSON: where to publish KV events")] = None
    method: Annotated[
        Literal["ngram", "draft", "mtp", "eagle3", "dspark"] | None, _help("speculative decoding method")
    ] = None
    num_speculative_tokens: Annotated[int, Meta(ge=1, le=63), _help("most draft tokens in a step")] = 5
    draft_model: Annotated[str | None, _help("the checkpoint that drafts; for mtp, default: the model")] = (
        None
    )
    draft_revision: Annotated[str | None, _help("--revision, for the draft model")] = None
    dspark_config: Annotated[DSparkConfig | None, _help("JSON: options of --method dspark")] = None
    spec_decode_acceptance_length: Annotated[
        float | None, _help("for benchmarks: force this many tokens a step; the text is meaningless")
    ] = None
    spec_decode_acceptance_rate: Annotated[
        float | None, _help("for benchmarks: force this share of drafts accepted; the text is meaningless")
    ] = None
    torch_profiler_dir: Annotated[str | None, _help("where /stop_profile writes traces")] = None

    @property
    def ranks(self) -> int:
        """Worker processes in one replica."""
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def has_drafter(self) -> bool:
        """Whether the drafts come from layers that read the target's hidden states."""
        return self.method in DRAFTER_METHODS

    @property
    def confidence_schedule(self) -> bool:
        return self.dspark_config is not None and self.dspark_config.confidence_schedule

    @property
    def forced_acceptance_length(self) -> float | None:
        """The mean tokens that a step yields, the target's own included, when acceptance is forced."""
        if self.spec_decode_acceptance_rate is not None:
            return 1 + self.num_speculative_tokens * self.spec_decode_acceptance_rate
        return self.spec_decode_acceptance_length

    @property
    def tokenizer_source(self) -> tuple[str, str | None]:
        """The hub id or folder that has the tokenizer and the chat template, and its revision."""
        name = self.tokenizer or self.model
        return name, self.tokenizer_revision or (self.revision if name == self.model else None)


def make_config(**given: Any) -> EngineConfig:
    """Build settings from keywords, refusing any that are unknown, mistyped or cannot work together.

    The keywords may be another engine's. None asks for a setting's default.
    """
    settings = translate({name: _plain(value) for name, value in given.items()}, spell=str)
    for name, value in list(settings.items()):
        if value is None and name in EngineConfig.__struct_fields__:
            del settings[name]
        elif name in JSON_SETTINGS:
            settings[name] = read_object(name, value)
        elif name in _SERVER_SETTINGS:
            logger.warning("%s has no effect: only a server has it", name)
            del settings[name]
    settings["kv_events_config"] = settle_events(settings.get("kv_events_config"))
    _check_names(settings, _described())
    try:
        config = msgspec.convert(settings, EngineConfig)
    except msgspec.ValidationError as error:
        raise ConfigError(str(error).replace("`$.", "`")) from None
    read_online_quant(config.online_quant_config)  # This refuses a bad one before anything starts.
    if config.kv_offload_config:
        offload = settle_offload(config.kv_offload_config, settings["kv_offload_config"])
        if not config.enable_prefix_caching:  # ATOM's recipes for offload turn it off.
            logger.warning("--no-enable-prefix-caching has no effect: KV tiers load into the prefix cache")
        config = msgspec.structs.replace(config, kv_offload_config=offload, enable_prefix_caching=True)
    for refused, reason in _refusals(config):
        if refused:
            raise ConfigError(reason)
    return config


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, dict):
        return {key: _plain(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_plain(inner) for inner in value]
    return msgspec.to_builtins(value) if isinstance(value, Struct) else value


@functools.cache
def _described() -> inspect.Type:
    return inspect.type_info(EngineConfig)


def _check_names(value: Any, kind: inspect.Type, path: str = "") -> None:
    """Refuses an unknown key or choice with a hint, which msgspec's own errors lack."""
    match kind:
        case inspect.Metadata():
            _check_names(value, kind.type, path)
        case inspect.UnionType():
            for member in kind.types:
                _check_names(value, member, path)
        case inspect.LiteralType() if isinstance(value, str) and value not in kind.values:
            raise ConfigError(
                f"{path} cannot be {value!r}; expected one of {', '.join(map(str, kind.values))}"
            )
        case inspect.StructType() if isinstance(value, dict):
            fields = {field.name: field.type for field in kind.fields}
            for name, inner in value.items():
                inner_path = f"{path}.{name}" if path else name
                if name not in fields:
                    raise ConfigError(f"unknown setting {inner_path!r}{hint(str(name), fields)}")
                _check_names(inner, fields[name], inner_path)


def pin_revisions(config: EngineConfig) -> EngineConfig:
    """Replaces each revision with the commit that it names now, so that all processes load the same files."""
    needs: hub.Needs = "config" if config.load_dummy else "weights"
    commit = draft_commit = hub.resolve(config.model, config.revision, needs)
    if not config.draft_model:
        draft_commit = None
    elif config.draft_model != config.model or config.draft_revision not in (None, config.revision):
        draft_commit = hub.resolve(config.draft_model, config.draft_revision, needs)
    pinned = msgspec.structs.replace(config, revision=commit, draft_revision=draft_commit)
    if config.tokenizer_source == (config.model, config.revision) or config.skip_tokenizer_init:
        return msgspec.structs.replace(pinned, tokenizer=None, tokenizer_revision=None)
    name, revision = config.tokenizer_source
    try:
        revision = hub.resolve(name, revision, "tokenizer")
        return msgspec.structs.replace(pinned, tokenizer=name, tokenizer_revision=revision)
    except ConfigError as error:
        raise ConfigError(f"--tokenizer: {error}") from None


def _refusals(config: EngineConfig) -> Iterator[tuple[bool, str]]:
    tp, dcp = config.tensor_parallel_size, config.decode_context_parallel_size
    divisors = [size for size in range(1, min(tp, 64) + 1) if tp % size == 0]
    yield tp % dcp != 0, f"-dcp {dcp} must divide -tp {tp}; sizes that would work: {divisors}"
    yield from _speculation_refusals(config)
    yield (
        "" in (config.revision, config.draft_revision, config.tokenizer_revision),
        "a revision cannot be empty",
    )
    yield (
        config.skip_tokenizer_init and config.chat_template is not None,
        "--chat-template needs a tokenizer; drop it or --skip-tokenizer-init",
    )


def _speculation_refusals(config: EngineConfig) -> Iterator[tuple[bool, str]]:
    method, drafts = config.method, config.num_speculative_tokens
    yield (
        method in ("draft", "eagle3", "dspark") and not config.draft_model,
        f"--method {method} needs --draft-model",
    )
    yield (
        method in (None, "ngram") and bool(config.draft_model),
        "--draft-model needs --method draft, mtp, eagle3 or dspark",
    )
    yield bool(config.draft_revision and not config.draft_model), "--draft-revision needs --draft-model"
    yield config.dspark_config is not None and method != "dspark", "--dspark-config needs --method dspark"
    length, rate = config.spec_decode_acceptance_length, config.spec_decode_acceptance_rate
    if length is None and rate is None:
        return
    flag = "--spec-decode-acceptance-" + ("rate" if length is None else "length")
    yield (
        length is not None and rate is not None,
        "--spec-decode-acceptance-length and --spec-decode-acceptance-rate set the same thing; give one",
    )
    yield method is None, f"{flag} needs drafts to accept; add --method"
    yield (
        config.confidence_schedule,
        f"{flag} needs every draft verified; drop it or confidence_schedule from --dspark-config",
    )
    yield rate is not None and not 0 <= rate <= 1, f"{flag} must be from 0 to 1, not {rate}"
    yield (
        length is not None and not 1 <= length <= drafts + 1,
        f"{flag} counts the target's own token, so with --num-speculative-tokens {drafts} it must be "
        f"from 1 to {drafts + 1}, not {length}",
    )
