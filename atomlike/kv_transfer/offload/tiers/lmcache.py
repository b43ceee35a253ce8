"""A tier in LMCache's engine, which runs in the rank's own process. LMCache's sizes are for each rank.

A block is one of LMCache's chunks, and has a header, because LMCache does not check what it reads.
"""

import importlib.util
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from atomlike import envs
from atomlike.config import KVOffloadConfig
from atomlike.errors import ConfigError, hint
from atomlike.folders import make_folder_in, remove_folder
from atomlike.kv_transfer.offload.tiers import BlockKey, Buffer, TierError
from atomlike.kv_transfer.offload.tiers.header import HEADER_BYTES, is_intact, make_header
from atomlike.kv_transfer.offload.tiers.host import check_memory

_ADVICE = (
    "`pip install 'atomlike[lmcache]'`. Its wheel is for CUDA and CPUs; for AMD GPUs, build it from source"
)
# Settings that must stay unset, and why.
_REFUSED = {
    "mp_host": "LMCache's multi-process mode uses pickle",
    "enable_pd": "P/D is atomlike's own; add it with the multi connector",
    "enable_kv_events": "use --kv-events-config",
    **dict.fromkeys(
        ("use_layerwise", "enable_blending", "enable_p2p", "gds_path"),
        "LMCache is given whole blocks of several sizes, as bytes in host memory",
    ),
    **dict.fromkeys(
        ("enable_async_loading", "enable_controller"), "it needs a service of LMCache that is not started"
    ),
}
_WRITES_S = 3.0  # the longest wait for LMCache's background writes


def _load_settings(given: dict[str, Any]) -> Any:
    """LMCACHE_CONFIG_FILE, then the other LMCACHE_* variables, and then `given`."""
    from lmcache.v1.config import LMCacheEngineConfig
    from lmcache.v1.config_base import load_config_with_overrides
    from lmcache.v1.storage_backend.cache_policy import get_cache_policy

    defaults = LMCacheEngineConfig.from_defaults().to_dict()
    if unknown := sorted(given.keys() - defaults.keys()):
        raise ConfigError(f"LMCache has no setting named {unknown[0]!r:.80}{hint(unknown[0], defaults)}")
    try:
        settings = load_config_with_overrides(LMCacheEngineConfig, overrides=given)
        get_cache_policy(settings.cache_policy)
    except Exception as error:  # It raises errors of many types, and some of its checks are assertions.
        raise ConfigError(f"LMCache refuses its settings: {error!r:.400}") from None
    for name, default in defaults.items():
        # LMCache turns a value that it cannot read into None.
        if getattr(settings, name) is None and default is not None:
            raise ConfigError(f"LMCache cannot read the value of its setting {name}")
    _check_settings(settings)
    return settings


def _check_settings(settings: Any) -> None:
    for name, reason in _REFUSED.items():
        if getattr(settings, name):
            raise ConfigError(f"LMCache's setting {name} is not supported: {reason}")
    if settings.remote_serde != "naive":
        raise ConfigError(
            "LMCache's remote_serde must be naive: the others lose bits, and cachegen uses pickle"
        )
    if settings.max_local_cpu_size <= 0:
        raise ConfigError(
            "LMCache's max_local_cpu_size must be above 0, because all its tiers use that memory"
        )
    if bool(settings.local_disk) != (settings.max_local_disk_size > 0):
        raise ConfigError("LMCache's disk tier needs both local_disk and max_local_disk_size")
    others = (
        settings.local_disk,
        settings.remote_url,
        settings.remote_storage_plugins,
        settings.storage_plugins,
    )
    if not (settings.local_cpu or any(others)):
        raise ConfigError("LMCache has nowhere to keep blocks; set local_cpu, local_disk or remote_url")


def _own_folders(roots: str | None) -> list[Path]:
    """LMCache's disk tier keeps its index in memory. It would never use or remove an earlier run's files."""
    folders = []
    for root in (Path(each.strip()).expanduser() for each in (roots or "").split(",") if each.strip()):
        try:
            root.mkdir(parents=True, exist_ok=True)
            folders.append(make_folder_in(root))
        except OSError as error:
            raise ConfigError(f"LMCache's local_disk, {root}, cannot be used: {error.strerror}") from None
    return folders


def _wait_for(condition: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + _WRITES_S
    while not (holds := condition()) and time.monotonic() < deadline:
        time.sleep(0.002)
    return holds


class LMCacheTier:
    def __init__(self, config: KVOffloadConfig, ranks_on_host: int = 1) -> None:
        self.check(config)
        envs.impose("LMCACHE_TRACK_USAGE", "false")  # Otherwise it reports to its makers.
        envs.offer("LMCACHE_LOG_LEVEL", "WARNING")  # At INFO, it logs every block.
        try:
            from atomlike.kv_transfer.offload.tiers.lmcache_engine import ChunkStore
        except ImportError as error:
            raise ConfigError(f"LMCache cannot be loaded ({error}). Run {_ADVICE}") from None
        settings = _load_settings(config.lmcache or {})
        memory_gib = settings.max_local_cpu_size * ranks_on_host
        check_memory("LMCache's max_local_cpu_size, which is for each rank,", memory_gib)
        self._folders = _own_folders(settings.local_disk)
        settings.local_disk = ",".join(map(str, self._folders)) or None
        gib = settings.max_local_cpu_size * settings.local_cpu + settings.max_local_disk_size
        self.limit_bytes, self.damaged_blocks = int(gib * 2**30), 0
        try:
            self._chunks = ChunkStore(settings)
        except Exception as error:  # such as too little memory, or a back end whose package is missing
            raise ConfigError(f"LMCache could not start: {error!r:.400}") from error

    @staticmethod
    def check(config: KVOffloadConfig) -> None:
        """The settings are checked by the ranks, because importing LMCache loads torch."""
        if importlib.util.find_spec("lmcache") is None:
            raise ConfigError(f"the lmcache_offload connector needs LMCache. Run {_ADVICE}")

    @property
    def used_bytes(self) -> int:
        return self._chunks.used_bytes

    def contains(self, keys: Sequence[BlockKey]) -> list[bool]:
        return [self._chunks.contains(key) for key in reversed(keys)][::-1]

    def get(self, keys: Sequence[BlockKey], nbytes: int) -> list[Buffer | None]:
        return [self._get(key, nbytes) for key in reversed(keys)][::-1]

    def _get(self, key: BlockKey, nbytes: int) -> Buffer | None:
        if not self._chunks.contains(key):
            return None
        if not self._chunks.is_in_memory(key):
            self._make_room(nbytes)  # If it found none, LMCache would wait forever.
        header, block = np.zeros(HEADER_BYTES, np.uint8), np.empty(nbytes, np.uint8)
        if self._chunks.read(key, header, block) and is_intact(key, header.tobytes(), block):
            return block
        self.damaged_blocks += 1
        self._chunks.remove(key)
        return None

    def put(self, keys: Sequence[BlockKey], blocks: Sequence[Buffer]) -> tuple[list[bool], list[BlockKey]]:
        for key, block in zip(reversed(keys), reversed(blocks), strict=True):
            self._make_room(len(block))
            self._chunks.write(key, np.frombuffer(make_header(key, block), np.uint8), block)
        if not _wait_for(lambda: all(map(self._chunks.is_settled, keys))):
            raise TierError(f"LMCache has not written a block within {_WRITES_S:g} s; is its disk full?")
        return self.contains(keys), []

    def _make_room(self, nbytes: int) -> None:
        """Blocks that are still being written to a slower tier cannot be evicted."""
        if not _wait_for(lambda: self._chunks.make_room(HEADER_BYTES + nbytes)):
            raise TierError(f"LMCache has no room for {nbytes} bytes; raise its max_local_cpu_size")

    def remove(self, keys: Sequence[BlockKey]) -> None:
        _wait_for(lambda: not any(map(self._chunks.is_being_written, keys)))
        for key in keys:
            self._chunks.remove(key)

    def close(self) -> None:
        self._chunks.close()
        for folder in self._folders:
            remove_folder(folder)
