"""Checks and opens the tiers that a server's settings name. An extra is imported only if it is used."""

from typing import NamedTuple

from atomlike import envs
from atomlike.config import EngineConfig, TierName
from atomlike.kv_transfer.offload.tiers import Tier
from atomlike.kv_transfer.offload.tiers.disk import DiskTier
from atomlike.kv_transfer.offload.tiers.host import HostTier, check_memory

_GIB = 1 << 30


class OpenTier(NamedTuple):
    name: TierName
    tier: Tier
    sharers: int = 1  # how many of the server's ranks count the same bytes in `limit_bytes` and `used_bytes`


def check_tiers(config: EngineConfig) -> None:
    """Refuse a tier that cannot work now, so that the user does not wait for the weights to load first."""
    if (offload := config.kv_offload_config) is None:
        return
    share = _fewest_ranks_on_host(config) / (config.ranks * config.data_parallel_size)
    check_memory("host_gib", offload.host_gib * share)
    if offload.disk_path:
        DiskTier.check(offload)
    if offload.lmcache is not None:
        from atomlike.kv_transfer.offload.tiers.lmcache import LMCacheTier

        LMCacheTier.check(offload)
    if offload.mooncake_master:
        from atomlike.kv_transfer.offload.tiers.mooncake_store import MooncakeStoreTier

        check_memory("mooncake_gib, with any host_gib,", (offload.mooncake_gib + offload.host_gib) * share)
        MooncakeStoreTier.check(offload)


def open_tiers(config: EngineConfig, gpu: str | None = None) -> list[OpenTier]:
    """One rank's tiers, fastest first. `gpu` is the PCI address of the rank's GPU."""
    offload = config.kv_offload_config
    assert offload is not None
    ranks = config.ranks * config.data_parallel_size
    tiers = []
    if offload.host_gib:
        tiers.append(OpenTier("host", HostTier(int(offload.host_gib * _GIB / ranks))))
    if offload.disk_path:
        disk = DiskTier(offload.disk_path, int(offload.disk_gib * _GIB), evicts_at_start=offload.save)
        tiers.append(OpenTier("disk", disk, ranks))
    if offload.lmcache is not None:
        from atomlike.kv_transfer.offload.tiers.lmcache import LMCacheTier

        tiers.append(OpenTier("lmcache", LMCacheTier(offload, _fewest_ranks_on_host(config))))
    if offload.mooncake_master:
        from atomlike.kv_transfer.offload.tiers.mooncake_store import MooncakeStoreTier

        share = int(offload.mooncake_gib * _GIB / ranks)
        store = MooncakeStoreTier(offload, share, transfer=config.kv_transfer_config, gpu=gpu)
        tiers.append(OpenTier("mooncake", store))
    return tiers


def _fewest_ranks_on_host(config: EngineConfig) -> int:
    """Under a launcher, a replica's ranks may be on several hosts."""
    return (1 if envs.foreign("MASTER_ADDR") else config.ranks) * config.data_parallel_size
