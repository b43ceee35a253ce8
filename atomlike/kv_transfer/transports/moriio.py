"""MoRI-IO over RDMA: the sender writes straight into registered memory, which it addresses by offset.

This follows MoRI's source at `COMMIT`. It has run only against a stand-in, and never against MoRI itself.

A region's descriptors are MoRI's own: first its engine's, and then one for each part of the memory. A write
succeeds once the peer's NIC has acknowledged all of it, and a writer waits for that, so writes stay in order.
"""

import functools
import importlib.util
import ipaddress
import itertools
import logging
import secrets
import socket
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from atomlike import envs
from atomlike.config import KVTransferConfig
from atomlike.errors import ConfigError
from atomlike.kv_transfer.copy_list import CopyList
from atomlike.kv_transfer.rdma.selection import select_mori_nic
from atomlike.kv_transfer.transports import MemoryRegion, TransportError, Writer
from atomlike.protocol.cache_spec import PoolLayout

if TYPE_CHECKING:
    from torch import Tensor

COMMIT = "624002c8"
PART_BYTES = 1 << 30  # Some NICs refuse to register 2 GiB. Both servers must cut their memory alike.
IN_FLIGHT = 4096  # pieces, which is half of what MoRI's send queue holds by default
ROOT = Path("/")  # the folder that holds sys and dev
_INSTALL = "Run `pip install amd-mori`, which needs ROCm, or use the connector mooncake"

logger = logging.getLogger(__name__)


def load_mori() -> Any:
    try:
        import mori.io
    except (ImportError, OSError) as error:
        raise ConfigError(f"the moriio connector cannot load MoRI ({error}). {_INSTALL}") from None
    return mori.io


def _own_address(host: str) -> str:
    """MoRI takes only a numeric IPv4 address, and ends the whole process if it cannot listen there."""
    try:
        address = socket.gethostbyname(host)
        socket.create_server((address, 0)).close()
    except (OSError, UnicodeError) as error:
        raise ConfigError(
            f"the moriio connector needs an IPv4 address of this host, and cannot listen on {host} "
            f"({error}); set {envs.HOST_IP.name}"
        ) from None
    return address


class _MoriEngine:
    """One of MoRI's engines, with the memory and the sessions that belong to it."""

    def __init__(self, config: KVTransferConfig, address: str, nic: str) -> None:
        self.has_failed = False
        self._io, self._nic = load_mori(), nic
        # Peers cache their connections under this key, so it must never be used again.
        self._engine = self._io.IOEngine(secrets.token_hex(8), self._io.IOEngineConfig(host=address, port=0))
        tuning = self._io.RdmaBackendConfig(
            qp_per_transfer=config.qp_per_transfer,
            post_batch_size=config.post_batch_size,
            num_worker_threads=config.num_worker_threads,
            enable_notification=False,  # The seal does this job, and MoRI never frees a notification.
        )
        tuning.max_send_wr, tuning.max_cqe_num = config.max_send_wr, config.max_cqe_num
        tuning.max_msg_sge = config.max_msg_sge
        try:
            self._engine.create_backend(self._io.BackendType.RDMA, tuning)
        except RuntimeError as error:
            raise ConfigError(
                f"MoRI could not start on {nic} ({error}); check it with `ibv_devinfo`"
            ) from None
        self._own = self._engine.get_engine_desc()  # This has the port only once the back end exists.
        self._parts: dict[int, list[Any]] = {}  # by the memory's address
        self._sessions: dict[tuple[int, str, int], Any] = {}  # by our part's id, the peer and its part's id
        self._failures: list[Any] = []  # MoRI keeps a bare pointer to the status of a write that failed.

    def publish(self, memory: "Tensor") -> MemoryRegion:
        # MoRI gives memory to the NIC only when a session first needs it, and aborts the process if that
        # fails. A session with itself makes that happen now, and not in the middle of serving.
        self._engine.register_remote_engine(self._own)
        parts = self._parts_of(memory)
        try:
            for part in parts:
                self._session(part, part)
        except RuntimeError as error:
            raise ConfigError(
                f"MoRI could not register {len(memory)} bytes on {memory.device} with {self._nic} ({error})"
            ) from None
        return MemoryRegion(
            name=f"{self._own.host}:{self._own.port}",
            token=self._own.key,
            address=0,
            nbytes=len(memory),
            descriptors=tuple(each.pack() for each in (self._own, *parts)),
        )

    def open(self, region: MemoryRegion) -> Writer:
        try:
            peer, *parts = region.descriptors
            self._engine.register_remote_engine(self._io.EngineDesc.unpack(peer))
            targets = [self._io.MemoryDesc.unpack(part) for part in parts]
        except (RuntimeError, ValueError) as error:
            raise TransportError(f"MoRI cannot read the descriptors of {region.name}: {error}") from None
        sizes = [min(PART_BYTES, region.nbytes - begin) for begin in range(0, region.nbytes, PART_BYTES)]
        if [target.size for target in targets] != sizes:
            raise TransportError(f"{region.name} did not register its memory in parts of {PART_BYTES} bytes")
        return functools.partial(self._write, region.name, targets)

    def _parts_of(self, memory: "Tensor") -> list[Any]:
        if memory.data_ptr() not in self._parts:
            parts = map(self._engine.register_torch_tensor, memory.split(PART_BYTES))
            self._parts[memory.data_ptr()] = list(parts)
        return self._parts[memory.data_ptr()]

    def _session(self, ours: Any, theirs: Any) -> Any:
        key = ours.id, theirs.engine_key, theirs.id
        if key not in self._sessions:
            if (session := self._engine.create_session(ours, theirs)) is None:
                raise RuntimeError("the peer has no RDMA back end")
            self._sessions[key] = session
        return self._sessions[key]

    def _write(self, name: str, targets: list[Any], source: "Tensor", pieces: CopyList) -> None:
        sources, cut = self._parts_of(source), pieces.within_parts(PART_BYTES)
        while some := list(itertools.islice(cut, IN_FLIGHT)):
            by_parts: defaultdict[tuple[int, int], list[tuple[int, int, int]]] = defaultdict(list)
            for start, target, size in some:
                parts = start // PART_BYTES, target // PART_BYTES
                by_parts[parts].append((start % PART_BYTES, target % PART_BYTES, size))
            try:
                sessions = [self._session(sources[ours], targets[theirs]) for ours, theirs in by_parts]
            except RuntimeError as error:
                raise TransportError(f"MoRI could not connect to {name}: {error}") from None
            statuses = [
                session.batch_write(*map(list, zip(*writes, strict=True)), session.allocate_transfer_uid())
                for session, writes in zip(sessions, by_parts.values(), strict=True)
            ]
            self._wait(name, statuses)

    def _wait(self, name: str, statuses: list[Any]) -> None:
        self._engine.wait_all(statuses)  # The NIC gives up by itself. A limit here would leave writes queued.
        if failed := [status for status in statuses if not status.Succeeded()]:
            self.has_failed = True
            self._failures += failed
            raise TransportError(f"MoRI could not write to {name} from {self._nic}: {failed[0].Message()}")


class MoriTransport:
    queues_device_work: ClassVar[bool] = False
    maps_pools: ClassVar[bool] = False
    crosses_hosts: ClassVar[bool] = True
    small_bytes: ClassVar[int] = 16 << 10  # This is an estimate. One call posts many pieces.
    # A write fails with its first queue pair, and the NIC goes on retrying the others for about 0.5 s.
    settle_s: ClassVar[float] = 2.0
    protocol = "rdma"

    def __init__(self, config: KVTransferConfig, host: str, gpu: str | None = None) -> None:
        # Given several NICs, MoRI spreads host memory's queue pairs over them, but posts with one NIC's keys.
        nic = select_mori_nic(config, gpu, ROOT)
        self.nics: Sequence[str] = [nic]
        envs.impose("MORI_RDMA_DEVICES", nic)
        envs.impose("MORI_DISABLE_AUTO_XGMI", "1")  # XGMI would copy with kernels, which mono could starve.
        self._start = functools.partial(_MoriEngine, config, _own_address(host), nic)
        self._engine = self._start()

    @staticmethod
    def check(config: KVTransferConfig, host: str) -> None:
        if importlib.util.find_spec("mori") is None:  # Importing MoRI would load torch.
            raise ConfigError(f"the moriio connector needs MoRI, which is not installed. {_INSTALL}")
        select_mori_nic(config, None, ROOT)
        if ipaddress.ip_address(address := _own_address(host)).is_loopback and host != address:
            logger.warning(
                "%s is %s here, which other hosts cannot reach; set %s", host, address, envs.HOST_IP.name
            )
        logger.warning(
            "the moriio connector follows MoRI's source at commit %s, but has never run against MoRI",
            COMMIT,
        )

    def register(self, pool: "Tensor", layout: PoolLayout | None = None) -> MemoryRegion:
        return self._engine.publish(pool)

    def buffer(self, nbytes: int) -> tuple["Tensor", MemoryRegion]:
        import torch  # The engine process imports this module, and must not load torch.

        memory = torch.zeros(nbytes, dtype=torch.uint8, device="cpu")
        return memory, self.register(memory)

    def open(self, region: MemoryRegion) -> Writer:
        # A queue pair that has failed stays broken, and MoRI never replaces it, so a new engine takes over.
        # No peer writes to a sender, and the old engine lives on for as long as its writers do.
        if self._engine.has_failed:
            try:
                self._engine = self._start()
            except ConfigError as error:
                raise TransportError(str(error)) from None
        return self._engine.open(region)
