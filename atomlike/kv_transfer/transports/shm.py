"""The shared-memory transport, for one host. The sender maps the receiver's memory and copies into it.

A CPU pool is mapped whole. A GPU pool cannot be mapped, so its own rank fills it from a mapped staging
buffer.
"""

import functools
import mmap
import os
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from atomlike.config import KVTransferConfig
from atomlike.kv_transfer.transports import MemoryRegion, TransportError, Writer
from atomlike.protocol.cache_spec import PoolLayout

if TYPE_CHECKING:
    from torch import Tensor

# The peer names the file to write, so only files that atomlike created may be opened.
_ALLOWED_PREFIXES = ("/memfd:atomlike", "/dev/shm/atomlike")


class ShmTransport:
    queues_device_work: ClassVar[bool] = True
    maps_pools: ClassVar[bool] = True
    crosses_hosts: ClassVar[bool] = False
    small_bytes: ClassVar[int] = 0
    settle_s: ClassVar[float] = 0.0
    protocol = ""
    nics: Sequence[str] = ()

    def __init__(self, config: KVTransferConfig, host: str, gpu: str | None = None) -> None:
        """Shared memory has no settings."""

    @staticmethod
    def check(config: KVTransferConfig, host: str) -> None:
        """Shared memory needs no library and no device."""

    def register(self, pool: "Tensor", layout: PoolLayout) -> MemoryRegion | None:
        return _region(layout.shared_path, len(pool)) if layout.shared_path else None

    def buffer(self, nbytes: int) -> tuple["Tensor", MemoryRegion]:
        descriptor = os.memfd_create("atomlike-staging")  # It leaves no file behind after a kill.
        weakref.finalize(self, os.close, descriptor)
        os.ftruncate(descriptor, nbytes)
        return _map(descriptor, nbytes), _region(f"/proc/{os.getpid()}/fd/{descriptor}", nbytes)

    def open(self, region: MemoryRegion) -> Writer:
        from atomlike.kv_transfer import tensor_copy

        try:
            if not os.path.realpath(region.name).startswith(_ALLOWED_PREFIXES):
                raise OSError("it is not a KV pool")
            with Path(region.name).open("r+b") as file:
                if _token(os.fstat(file.fileno())) != region.token:
                    raise OSError("it is another file here")
                return functools.partial(tensor_copy.copy, _map(file.fileno(), region.nbytes))
        except (OSError, ValueError) as error:
            raise TransportError(
                f"cannot map {region.name}: {error}. The shm connector needs both servers to run as one "
                "user on one host, seeing each other's processes; otherwise use mooncake"
            ) from None


def _region(path: str, nbytes: int) -> MemoryRegion:
    return MemoryRegion(name=path, token=_token(Path(path).stat()), address=0, nbytes=nbytes)


def _token(file: os.stat_result) -> str:
    return f"{file.st_dev}:{file.st_ino}"


def _map(descriptor: int, nbytes: int) -> "Tensor":
    import torch

    return torch.frombuffer(mmap.mmap(descriptor, nbytes), dtype=torch.uint8)
