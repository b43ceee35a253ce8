"""The calculations of `kv_table.py`. Our tiers are sized for a whole server, and theirs for a part of one."""

import math
import re
from collections.abc import Mapping
from typing import Any

from atomlike.compat import absent
from atomlike.compat.rewrites import Settings, read_count
from atomlike.compat.rules import Effect, Ignored, Rewrite, Sets, read_object
from atomlike.errors import ConfigError

_GIB = 2**30
_NEEDS_HIERARCHY = Ignored("it needs --enable-hierarchical-cache")


def _size(value: Any) -> float:
    try:
        size = float(value)
    except (TypeError, ValueError, OverflowError):
        size = math.nan
    if isinstance(value, bool) or not 0 <= size < math.inf:
        raise ConfigError("expected a size, which is a number of 0 or more")
    return size


def _replicas(settings: Settings) -> int:
    return read_count(settings.get("data_parallel_size") or 1)


def _ranks(settings: Settings) -> int:
    """In one replica."""
    sizes = (read_count(settings.get(f"{kind}_parallel_size") or 1) for kind in ("tensor", "pipeline"))
    return max(math.prod(sizes), 1)


def _host_tier(gib_per_replica: float, settings: Settings) -> Effect:
    return Sets({"kv_offload_config.host_gib": gib_per_replica * _replicas(settings)})


def number(key: str) -> Rewrite:
    def decide(value: Any, _: Settings) -> Effect:
        is_quoted = isinstance(value, str) and re.fullmatch(r"-?[0-9]{1,10}", value)
        return Sets({f"kv_transfer_config.{key}": int(value) if is_quoted else value})

    return Rewrite(f"`--kv-transfer-config.{key}`, even if the number is in quotes", decide)


def role(kv_role: str) -> Rewrite:
    def decide(_: Any, settings: Settings) -> Effect:
        is_mori = str(settings.get("disaggregation_transfer_backend")).lower() == "mori"
        connector = "moriio" if is_mori else "mooncake"
        return Sets({"kv_transfer_config.kv_role": kv_role, "kv_transfer_config.kv_connector": connector})

    return Rewrite(f"a `{kv_role}` over `mooncake`, or over `moriio` if the back end is `mori`", decide)


def host_bytes(value: Any, settings: Settings) -> Effect:
    return _host_tier(_size(value) / _GIB, settings)


def host_bytes_per_rank(value: Any, settings: Settings) -> Effect:
    return _host_tier(_size(value) / _GIB * _ranks(settings), settings)


def offloading_size(value: Any, settings: Settings) -> Effect:
    if not (gib := _size(value)):
        return Sets({})
    if str(settings.get("kv_offloading_backend")).lower() != "lmcache":
        return _host_tier(gib, settings)
    return Sets(
        {
            "kv_offload_config.lmcache.local_cpu": True,
            "kv_offload_config.lmcache.max_local_cpu_size": gib / _ranks(settings),
        }
    )


def secondary_tiers(value: Any, _: Settings) -> Effect:
    match value:
        case []:
            return Sets({})
        case [{"type": "fs", "root_dir": folder}] if value[0].get("access_mode", "readwrite") == "readwrite":
            return Sets({"kv_offload_config.disk_path": folder})
    return absent.KV_STORES


def hicache_size(value: Any, settings: Settings) -> Effect:
    if not settings.get("enable_hierarchical_cache"):
        return _NEEDS_HIERARCHY
    return _host_tier(_size(value) * 1e9 / _GIB * _ranks(settings), settings)


def hierarchical_cache(value: Any, settings: Settings) -> Effect:
    """With no size, or a size of 0, SGLang goes by --hicache-ratio."""
    return absent.RELATIVE_TIERS if value and not settings.get("hicache_size") else Sets({})


def mooncake_storage(_: Any, settings: Settings) -> Effect:
    if not settings.get("enable_hierarchical_cache"):
        return _NEEDS_HIERARCHY
    name = "hicache_storage_backend_extra_config"
    keys: Mapping[str, Any] = read_object(name, settings.get(name))
    if "master_server_address" not in keys:
        raise ConfigError("give master_server_address in --hicache-storage-backend-extra-config")
    tier = {"kv_offload_config.mooncake_master": keys["master_server_address"]}
    if (lent := keys.get("global_segment_size")) is not None:  # bytes, or GiB as in "4gb"
        text = str(lent).strip().lower()
        gib = _size(text.removesuffix("gb")) / (1 if text.endswith("gb") else _GIB)
        tier["kv_offload_config.mooncake_gib"] = gib * _replicas(settings)
    return Sets(tier)
