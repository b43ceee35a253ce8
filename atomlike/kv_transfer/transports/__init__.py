"""Transports write into another process's memory. This module is their interface.

`registry.py` maps each `kv_connector` name to its transport. Every tensor here is flat and of type uint8.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar, Protocol

from msgspec import Struct

from atomlike.config import KVTransferConfig
from atomlike.kv_transfer.copy_list import CopyList
from atomlike.protocol.cache_spec import PoolLayout

if TYPE_CHECKING:
    from torch import Tensor


class MemoryRegion(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Memory that a peer may write. It is sent to peers, so its field names are part of the wire format."""

    name: str  # how the transport finds the memory, such as a file's path or the owner's host and port
    token: str  # changes when the owner restarts, even if every other field stays the same
    address: int
    nbytes: int
    descriptors: tuple[bytes, ...] = ()  # what else the transport's library needs to reach the memory


class TransportError(Exception):
    """A write failed. Some of its bytes may have arrived, or may still arrive."""


class Writer(Protocol):
    def __call__(self, source: "Tensor", pieces: CopyList) -> None:
        """Copy from a registered pool or a buffer into one remote region, or raise TransportError.

        When this returns, `source` may be overwritten. The bytes need not have arrived yet, but they must
        arrive before those of any later write to the same peer.
        """


class Transport(Protocol):
    # Whether receiving launches kernels on the GPU, where they would compete with the resident mono kernel.
    queues_device_work: ClassVar[bool]
    maps_pools: ClassVar[bool]  # Whether senders map a receiver's CPU pools, which then need a `shared_path`.
    crosses_hosts: ClassVar[bool]  # Whether the two servers may be on different hosts.
    small_bytes: ClassVar[int]  # Pieces that average less than this are packed into a buffer before sending.
    settle_s: ClassVar[float]  # How long bytes may go on arriving after their writer has disconnected.
    protocol: str  # the network protocol in use, or empty if the transport uses no network
    nics: Sequence[str]  # the RDMA NICs in use

    def __init__(self, config: KVTransferConfig, host: str, gpu: str | None = None) -> None:
        """Start in one rank. Peers reach it at `host`, and `gpu` is the PCI address of its GPU, if any."""

    @staticmethod
    def check(config: KVTransferConfig, host: str) -> None:
        """Raise ConfigError if the transport cannot work here. This runs before the weights load."""

    def register(self, pool: "Tensor", layout: PoolLayout) -> MemoryRegion | None:
        """Prepare a KV pool for transfers. Returns None if peers cannot write to it directly."""

    def buffer(self, nbytes: int) -> tuple["Tensor", MemoryRegion]:
        """Allocate host memory that peers can write and that can be sent from. It is never freed."""

    def open(self, region: MemoryRegion) -> Writer:
        """Connect to a region that a peer's `register` or `buffer` returned."""
