"""The ways to write into another process's memory. Tensors here are flat and uint8."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar, Protocol

from atomlike.kv_transfer.pd.messages import Region
from atomlike.kv_transfer.pd.planner import Pieces
from atomlike.protocol.cache_spec import PoolLayout

if TYPE_CHECKING:
    from torch import Tensor


class TransportError(Exception):
    """A write failed. Some of its bytes may have landed, or may yet."""


class Writer(Protocol):
    def __call__(self, source: "Tensor", pieces: Pieces) -> None:
        """Copy from a registered pool or a buffer into one region, and return when it is done."""


class Transport(Protocol):
    queues_device_work: ClassVar[bool]  # on a receiving GPU, where it could starve a resident grid
    small_bytes: ClassVar[int]  # pieces shorter than this are worth packing first
    settle_s: ClassVar[float]  # how long bytes may go on landing after their writer has gone
    protocol: str  # the network protocol in use, or empty if the transport uses no network
    nics: Sequence[str]  # the RDMA NICs in use

    def register(self, pool: "Tensor", layout: PoolLayout) -> Region | None:
        """Prepare a pool for transfers. None if peers cannot write it directly."""

    def buffer(self, nbytes: int) -> tuple["Tensor", Region]:
        """Host memory that can be written and sent from, for the life of the process."""

    def open(self, region: Region) -> Writer: ...
