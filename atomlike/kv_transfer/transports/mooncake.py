"""Mooncake's transfer engine, over RDMA or TCP: the sender writes straight into registered memory."""

import functools
import secrets
import socket
import time
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from atomlike import envs
from atomlike.config import KVTransferConfig
from atomlike.errors import ConfigError
from atomlike.kv_transfer.copy_list import CopyList
from atomlike.kv_transfer.mooncake_ports import retry_if_port_taken
from atomlike.kv_transfer.rdma.selection import select_nics
from atomlike.kv_transfer.transports import MemoryRegion, TransportError, Writer
from atomlike.protocol.cache_spec import PoolLayout

if TYPE_CHECKING:
    from torch import Tensor

# Pools are registered in parts of this size, because some NICs refuse 2 GiB. No write may span two parts.
REGISTRATION_BYTES = 1 << 30
IN_FLIGHT = 32
ATTEMPTS = 3  # A pooled TCP connection may have died while it was idle.
_DONE, _FAILED = 1, -1


def load_engine_class() -> Any:
    envs.offer("MC_LOG_LEVEL", "WARNING")
    try:
        from mooncake.engine import TransferEngine
    except ImportError as error:
        raise ConfigError(
            f"the mooncake connector cannot load Mooncake ({error}). Install libibverbs1 and libcurl4, then "
            "`pip install mooncake-transfer-engine-rocm` for AMD GPUs or `pip install "
            'mooncake-transfer-engine-non-cuda` for CPUs. On one host, "kv_connector": "shm" needs nothing'
        ) from None
    return TransferEngine


def _needs_ipv6(host: str) -> bool:
    """Whether `host` is an IPv6 address, or a name that has no IPv4 address."""
    if ":" in host:
        return True
    try:
        return all(family == socket.AF_INET6 for family, *_ in socket.getaddrinfo(host, None))
    except (OSError, UnicodeError):  # Only the peers need to resolve this name.
        return False


def choose_address_family(host: str) -> None:
    """Call this before `load_engine_class`: Mooncake fixes its address family when it is first imported."""
    if _needs_ipv6(host):
        envs.offer("MC_USE_IPV6", "1")


def _choose_protocol(protocol: str) -> None:
    """Mooncake takes these settings only from the environment, so they hold for the whole process."""
    # Mooncake ignores its protocol argument: left to itself, it takes RDMA if it finds a NIC and TCP if not.
    if protocol == "tcp":
        envs.offer("MC_FORCE_TCP", "1")
    else:
        envs.offer("MC_FORCE_HCA", "1")
        # Between GPUs of one host, Mooncake prefers HIP IPC. An IPC handle opens at the start of its
        # allocation, so writes to every registration of a pool but the first would land in the first.
        envs.offer("MC_DISABLE_HIP", "1")


def _start_engine(host: str, protocol: str, nics: str) -> Any:
    engine = load_engine_class()()
    if engine.initialize(host, "P2PHANDSHAKE", protocol, nics):
        advice = f' with {nics}; see its messages above, or set "protocol": "tcp"' if nics else ""
        raise ConfigError(f"Mooncake could not start over {protocol} on {host}{advice}")
    return engine


class MooncakeTransport:
    queues_device_work: ClassVar[bool] = False
    maps_pools: ClassVar[bool] = False
    crosses_hosts: ClassVar[bool] = True
    small_bytes: ClassVar[int] = 128 << 10
    settle_s: ClassVar[float] = 1.0  # This covers what a dead writer left in socket buffers and NIC queues.

    def __init__(self, config: KVTransferConfig, host: str, gpu: str | None = None) -> None:
        self.nics: Sequence[str] = select_nics(config, gpu)
        self.protocol = "rdma" if self.nics else "tcp"
        envs.offer("MC_TCP_ENABLE_CONNECTION_POOL", "1")
        _choose_protocol(self.protocol)
        choose_address_family(host)
        host = f"[{host}]" if ":" in host else host
        self._engine = retry_if_port_taken(lambda: _start_engine(host, self.protocol, ",".join(self.nics)))
        self._name = f"{host}:{self._engine.get_rpc_port()}"
        self._token = secrets.token_hex(8)
        # by peer name, with one token for each time that the peer started
        self._tokens_by_peer: dict[str, list[str]] = {}

    @staticmethod
    def check(config: KVTransferConfig, host: str) -> None:
        choose_address_family(host)  # A lone rank will run in this process, and inherit this first import.
        load_engine_class()
        if config.protocol == "rdma":
            select_nics(config)

    def register(self, pool: "Tensor", layout: PoolLayout | None = None) -> MemoryRegion:
        address, nbytes = pool.data_ptr(), len(pool)
        for begin in range(0, nbytes, REGISTRATION_BYTES):
            if status := self._engine.register_memory(
                address + begin, min(REGISTRATION_BYTES, nbytes - begin)
            ):
                raise ConfigError(
                    f"Mooncake could not register {nbytes} bytes on {pool.device} with "
                    f"{','.join(self.nics) or 'TCP'} (error {status}); "
                    "check `ulimit -l`, and that its wheel is the one for this device"
                )
        return MemoryRegion(name=self._name, token=self._token, address=address, nbytes=nbytes)

    def buffer(self, nbytes: int) -> tuple["Tensor", MemoryRegion]:
        import torch  # The engine process imports this module, and must not load torch.

        memory = torch.zeros(nbytes, dtype=torch.uint8, device="cpu")
        return memory, self.register(memory)

    def open(self, region: MemoryRegion) -> Writer:
        # Mooncake caches a TCP peer's data port under the peer's name and never forgets it. A peer that has
        # restarted on the same address therefore gets a new name, with one more zero before the port.
        tokens = self._tokens_by_peer.setdefault(region.name, [])
        if region.token not in tokens:
            tokens.append(region.token)
        host, _, port = region.name.rpartition(":")
        zeros = "0" * tokens.index(region.token) if self.protocol == "tcp" else ""
        return functools.partial(self._write, f"{host}:{zeros}{port}", region)

    def _write(self, peer: str, region: MemoryRegion, source: "Tensor", pieces: CopyList) -> None:
        base, cut = source.data_ptr(), pieces.within_parts(REGISTRATION_BYTES)
        writes = [(base + start, region.address + target, size) for start, target, size in cut]
        if not any(self._attempt(peer, writes) for _ in range(ATTEMPTS)):
            raise TransportError(f"Mooncake could not write to {region.name}{self._advice(region)}")

    def _advice(self, region: MemoryRegion) -> str:
        ours, theirs = (_needs_ipv6(name.rpartition(":")[0]) for name in (self._name, region.name))
        if ours != theirs:
            return "; one server has an IPv4 address and the other IPv6, and Mooncake needs them to match"
        if self.nics:
            return f" from {','.join(self.nics)}; check that the RDMA network routes to that rank's NIC"
        return ""

    def _attempt(self, peer: str, writes: list[tuple[int, int, int]]) -> bool:
        """Submit the writes, wait until none is in flight, and return whether all succeeded.

        Mooncake's batch calls are not used, because they time out with writes still queued. They also spin,
        on a core that the model could use.
        """
        in_flight: deque[int] = deque()
        good = True
        for write in writes:
            if len(in_flight) == IN_FLIGHT and not (good := self._wait(in_flight.popleft())):
                break
            if not (batch := self._engine.transfer_submit_write(peer, *write)):
                good = False
                break
            in_flight.append(batch)
        outcomes = [self._wait(batch) for batch in in_flight]
        return good and all(outcomes)

    def _wait(self, batch: int) -> bool:
        pause = 50e-6
        while (status := self._engine.transfer_check_status(batch)) not in (_DONE, _FAILED):
            time.sleep(pause)
            pause = min(pause * 1.2, 0.02)
        return bool(status == _DONE)
