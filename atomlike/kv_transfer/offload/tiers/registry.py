"""Checks and opens the tiers that a server's settings name. An extra is imported only if it is used."""

from typing import NamedTuple

from atomlike import envs, machine
from atomlike.config import EngineConfig, TierName
from atomlike.errors import ConfigError
from atomlike.kv_transfer.offload.tiers import Tier
from atomlike.kv_transfer.offload.tiers.disk import DiskTier
from atomlike.kv_transfer.offload.tiers.host import HostTier

_GIB = 1 << 30


class OpenTier(NamedTuple):
    name: TierName
    tier: Tier
    sharers: int = 1  # how many of the server's ranks count the same bytes in `limit_bytes` and `used_bytes`


def check_tiers(config: EngineConfig) -> None:
    """Refuse a tier that cannot work now, so that the user does not wait for the weights to load first."""
    if (offload := config.kv_offload_config) is None:
        return
    # Under a launcher, the ranks may be on several hosts, each of which holds only its ranks' shares.
    _check_memory(offload.host_gib / (config.ranks if envs.foreign("MASTER_ADDR") else 1))
    if offload.disk_path:
        DiskTier.check(offload)
    if offload.lmcache is not None:
        from atomlike.kv_transfer.offload.tiers.lmcache import LMCacheTier

        LMCacheTier.check(offload)
    if offload.mooncake_master:
        from atomlike.kv_transfer.offload.tiers.mooncake_store import MooncakeStoreTier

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

        tiers.append(OpenTier("lmcache", LMCacheTier(offload)))
    if offload.mooncake_master:
        from atomlike.kv_transfer.offload.tiers.mooncake_store import MooncakeStoreTier

        share = int(offload.mooncake_gib * _GIB / ranks)
        store = MooncakeStoreTier(offload, share, transfer=config.kv_transfer_config, gpu=gpu)
        tiers.append(OpenTier("mooncake", store))
    return tiers


def _check_memory(host_gib: float) -> None:
    if host_gib * _GIB > (limit := machine.memory_limit()):
        raise ConfigError(
            f"host_gib asks for {host_gib:g} GiB on this host, which has {limit / _GIB:.1f} GiB of memory"
        )
