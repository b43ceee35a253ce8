"""The settings of P/D transfers, KV tiers and KV events. They are fields of `config.EngineConfig`."""

import logging
import re
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, structs

from atomlike import envs
from atomlike.errors import ConfigError

_Count = Annotated[int, Meta(ge=1, lt=2**31)]
_Limit = Annotated[int, Meta(ge=0, lt=2**31)]
_GiB = Annotated[float, Meta(ge=0, le=2**30)]
TierName = Literal["host", "disk", "lmcache", "mooncake"]
TIER_NAMES: tuple[TierName, ...] = ("host", "disk", "lmcache", "mooncake")  # fastest first

logger = logging.getLogger(__name__)
_GpuKey = Annotated[
    str,
    Meta(
        pattern=r"^(0|[1-9][0-9]*|[0-9a-fA-F]{4,}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2}\.0)\Z",
        description="a GPU's number, or its PCI address such as 0000:05:00.0",
    ),
]
_NicNames = Annotated[str, Meta(pattern=r"[^\s,]", description="one or more NICs, separated by commas")]


class KVTransferConfig(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    kv_role: Literal["kv_producer", "kv_consumer"]
    kv_connector: Literal["shm", "mooncake", "moriio"] = "shm"
    protocol: Literal["auto", "rdma", "tcp"] = "auto"  # auto: RDMA if a NIC is usable, and otherwise TCP
    ib_device: str | dict[_GpuKey, _NicNames] = ""  # the NICs that are allowed, or each GPU's own
    handshake_port: Annotated[int, Meta(ge=0, le=65535)] = 0  # 0: a free port
    checksum: bool = False
    # The rest tune MoRI-IO. They are ATOM's keys and defaults, and -1 or 0 leaves the choice to MoRI.
    qp_per_transfer: _Count = 4
    num_worker_threads: _Count = 4
    post_batch_size: Annotated[int, Meta(ge=-1, lt=2**31)] = -1
    max_send_wr: _Limit = 0
    max_cqe_num: _Limit = 0
    max_msg_sge: _Limit = 0


class KVOffloadConfig(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """The tiers that keep KV blocks. A size is for the whole server, and its ranks get equal shares."""

    host_gib: _GiB = 0
    disk_path: Annotated[str, Meta(min_length=1)] | None = None
    disk_gib: _GiB = 64
    mooncake_master: str | None = None  # host:port
    mooncake_gib: _GiB = 4  # the memory that this server lends to the store
    lmcache: dict[str, Any] | None = None  # LMCache's own settings, over its LMCACHE_* variables
    # The fewest tokens that are worth loading. None: compare the measured times of loading and computing.
    min_load_tokens: Annotated[int, Meta(ge=0)] | None = None
    save: bool = True
    load: bool = True

    @property
    def tiers(self) -> list[TierName]:
        """Those that are in use, fastest first."""
        in_use = self.host_gib, self.disk_path, self.lmcache is not None, self.mooncake_master
        return [name for name, used in zip(TIER_NAMES, in_use, strict=True) if used]


class KVEventsConfig(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """vLLM's keys and defaults, and `bind`."""

    enable_kv_cache_events: bool = False
    publisher: Literal["zmq", "null"] | None = None
    endpoint: str = "tcp://*:5557"
    bind: bool = False  # bind `endpoint` even if it names a host and a port, to which vLLM would connect
    replay_endpoint: str | None = None
    buffer_steps: _Count = 10_000
    hwm: _Count = 100_000
    max_queue_size: _Count = 100_000
    topic: str = ""

    @property
    def is_enabled(self) -> bool:
        return self.enable_kv_cache_events and self.publisher != "null"


def settle_offload(offload: KVOffloadConfig, given: Collection[str]) -> KVOffloadConfig:
    """Refuses tiers that cannot work, and fills in what depends on this process. `given` has the set keys."""
    if "disk_gib" in given and offload.disk_path is None:
        raise ConfigError("disk_gib needs disk_path, the folder that holds the disk tier")
    if "mooncake_gib" in given and offload.mooncake_master is None:
        raise ConfigError("mooncake_gib needs mooncake_master, the address of the store")
    if offload.mooncake_master is not None:
        _check_master(offload.mooncake_master)
    if not offload.tiers:
        raise ConfigError(
            "KV offload needs a tier: give host_gib above 0, disk_path or mooncake_master, "
            "or use the connector lmcache_offload"
        )
    if not (offload.save or offload.load):
        raise ConfigError("KV offload has no effect when both save and load are false")
    if offload.disk_path is not None:
        if not offload.disk_gib:
            raise ConfigError("disk_gib must be above 0; drop disk_path to have no disk tier")
        offload = structs.replace(offload, disk_path=_absolute(offload.disk_path))
    if offload.lmcache is not None and offload.min_load_tokens is None:
        offload = structs.replace(offload, min_load_tokens=_foreign_count("OFFLOAD_MIN_LOAD_TOKENS"))
    return offload


def settle_events(given: dict[str, Any] | None) -> dict[str, Any] | None:
    """The keys of kv_events_config, with vLLM's switch set where SGLang or ATOM would publish."""
    if not given:
        return _events_from_atom()
    if "enable_kv_cache_events" in given:
        return given
    if given.get("publisher") is None:
        logger.warning('--kv-events-config has no effect: it lacks "enable_kv_cache_events": true')
    return given | {"enable_kv_cache_events": given.get("publisher") == "zmq"}


def _events_from_atom() -> dict[str, Any] | None:
    """The keys of kv_events_config that ATOM's variables stand for, if they turn events on."""
    if envs.foreign("ATOM_KV_EVENTS_ENABLE") != "1":
        return None
    logger.warning("ATOM_KV_EVENTS_ENABLE: events and their replay are in vLLM's format, and not in ATOM's")
    publisher = envs.foreign("ATOM_KV_EVENTS_PUBLISHER")
    if publisher not in (None, "zmq", "null"):
        raise ConfigError(f"ATOM_KV_EVENTS_PUBLISHER={publisher!r} is not valid: expected zmq or null")
    keys = {
        "publisher": publisher,
        "endpoint": envs.foreign("ATOM_KV_EVENTS_ENDPOINT") or "tcp://127.0.0.1:5557",
        "replay_endpoint": envs.foreign("ATOM_KV_EVENTS_REPLAY_ENDPOINT"),
        "topic": envs.foreign("ATOM_KV_EVENTS_TOPIC"),
        "hwm": _foreign_count("ATOM_KV_EVENTS_HWM"),
        "max_queue_size": _foreign_count("ATOM_KV_EVENTS_BUFFER_STEPS"),  # ATOM's is no replay buffer.
    }
    return {"enable_kv_cache_events": True, "bind": True} | {key: each for key, each in keys.items() if each}


def _absolute(disk_path: str) -> str:
    try:
        return str(Path(disk_path).expanduser().resolve())
    except (OSError, RuntimeError, ValueError) as error:
        raise ConfigError(f"disk_path {disk_path!r} is not a usable path: {error}") from None


def _check_master(address: str) -> None:
    match = re.fullmatch(r"(?:[\w.-]+|\[[0-9a-fA-F:.]+\]):([0-9]{1,5})", address, re.ASCII)
    if not match or not 0 < int(match[1]) < 2**16:
        raise ConfigError(f"mooncake_master must be host:port, such as 10.0.0.1:50051, not {address!r}")


def _foreign_count(variable: str) -> int | None:
    if (text := envs.foreign(variable)) is None:
        return None
    if not re.fullmatch(r"[0-9]{1,9}", text.strip()):
        raise ConfigError(f"{variable}={text!r} is not valid: expected a whole number, 0 or more")
    return int(text)
