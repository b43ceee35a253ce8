"""The translations that need a calculation, or that depend on another setting."""

import json
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import msgspec

from atomlike.compat import absent
from atomlike.compat.rules import Effect, Ignored, Keep, Rewrite, Sets
from atomlike.errors import ConfigError

Settings = Mapping[str, Any]
_VLLM_FORMATS = {
    "fp8_per_channel": "fp8",
    "fp8_per_channel_static": "fp8",
    "fp8_per_block": "per_block_fp8",
    "fp8_per_block_static": "per_block_fp8",
    "int8_per_channel_static": "int8",
    "int8_per_channel_weight_only": "int8",
}


class _LayerScheme(msgspec.Struct, forbid_unknown_fields=True):
    weight: str | msgspec.UnsetType | None = msgspec.UNSET
    activation: str | None = None  # This is not applied, as a checkpoint's settings for activations are not.


class _ByLayer(msgspec.Struct, forbid_unknown_fields=True):
    linear: str | _LayerScheme | None = None
    moe: str | _LayerScheme | None = None
    targets: dict[str, str | _LayerScheme] | None = None
    ignore: tuple[str, ...] = ()


def read_count(value: Any) -> int:
    """A whole number, which may end as vLLM's do: in `k` for 1,000 or `K` for 1,024, and so on."""
    match = re.fullmatch(r"(\d{1,12}(?:\.\d{1,12})?)([kKmMgG])|(\d{1,18})", str(value))
    if not match:
        raise ConfigError("expected a whole number, such as 32768 or 32K")
    number, suffix, whole = match.groups()
    if whole:
        return int(whole)
    return int(Decimal(number) * (1024 if suffix.isupper() else 1000) ** ("kmg".index(suffix.lower()) + 1))


def token_count(name: str) -> Rewrite:
    def decide(value: Any, _: Settings) -> Effect:
        return Sets({name: read_count(value)}) if isinstance(value, str) else Keep()

    return Rewrite("itself, also written as `32k` for 32,000 or `32K` for 32,768", decide)


def model_names(value: Any, _: Settings) -> Effect:
    if not isinstance(value, list | tuple) or not value:
        return Keep()
    return Sets({"served_model_name": value[0], "served_model_alias": list(value[1:])})


def cache_tokens(value: Any, settings: Settings) -> Effect:
    block_size = read_count(settings.get("block_size") or 16)
    return Sets({"block_size": block_size, "num_kv_blocks": read_count(value) // max(block_size, 1)})


def index_cache_dtype(value: Any, settings: Settings) -> Effect:
    is_fp8 = settings.get("kv_cache_dtype") == "fp8"
    return Sets({}) if value == ("fp8" if is_fp8 else "bf16") else absent.INDEX_CACHE_TYPE


def expert_ranks(value: Any, _: Settings) -> Effect:
    is_on = value if isinstance(value, bool) else read_count(value) > 1  # vLLM's -ep is a switch.
    return Sets({"enable_expert_parallel": True} if is_on else {})


def dp_attention(value: Any, settings: Settings) -> Effect:
    """With `-tp 8 -dp 8`, SGLang takes 8 GPUs and ATOM takes 64. With one replica, they agree."""
    if value and settings.get("data_parallel_size", 1) != 1:
        return absent.DP_ATTENTION
    return Ignored("attention is tensor-parallel on the same GPUs, and -dcp splits an MLA cache among them")


def formats_by_layer(value: Any, _: Settings) -> Effect:
    """vLLM's form of --online-quant-config. It never quantizes the LM head."""
    try:
        given = msgspec.convert(json.loads(value) if isinstance(value, str) else value, _ByLayer | None)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise ConfigError(str(error).replace("`$.", "`")) from None
    if given is None or given == _ByLayer():
        return Sets({})
    schemes = {_from_start(pattern): scheme for pattern, scheme in (given.targets or {}).items()}
    kinds = {r"re:^model\.layers\.(?!.*\.experts$)": given.linear, "*.experts": given.moe}
    schemes |= {pattern: scheme for pattern, scheme in kinds.items() if scheme is not None}
    formats, excluded = {}, ["lm_head", *map(_from_start, given.ignore)]
    for pattern, scheme in schemes.items():
        name = scheme if isinstance(scheme, str) else scheme.weight
        if name is None:
            excluded.append(pattern)
        elif isinstance(name, str):
            formats[pattern] = _VLLM_FORMATS.get(name, name)
    chosen = {"online_quant_config.layer_quant_config": formats} if formats else {}
    return Sets({**chosen, "online_quant_config.exclude_layer": excluded})


def _from_start(pattern: str) -> str:
    """vLLM's regular expressions match at the start of a name, and ATOM's match anywhere."""
    return f"re:^(?:{pattern[3:]})" if pattern.startswith("re:") else pattern


def priority_order(value: Any, settings: Settings) -> Effect:
    return Sets({}) if settings.get("schedule_low_priority_values_first") else absent.HIGH_FIRST
