"""One host, and nothing to install: the sender maps the receiver's memory and copies into it.

A CPU pool is mapped whole. A GPU pool is filled by its own rank, from a mapped inbox.
"""

import functools
import mmap
import os
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from atomlike.config import KVTransferConfig
from atomlike.kv_transfer.transports import Region, TransportError, Writer
from atomlike.protocol.cache_spec import PoolLayout

if TYPE_CHECKING:
    from torch import Tensor

# A peer names the file to write, so only these may be opened.
_OURS = ("/memfd:atomlike", "/dev/shm/atomlike")


class ShmTransport:
    queues_device_work: ClassVar[bool] = True
    small_bytes: ClassVar[int] = 0
    settle_s: ClassVar[float] = 0.0
    protocol = ""
    nics: Sequence[str] = ()

    def __init__(self, config: KVTransferConfig, host: str, gpu: str | None = None) -> None:
        """Shared memory has no settings."""

    @staticmethod
    def check(config: KVTransferConfig, host: str) -> None:
        """Shared memory needs no library and no device."""

    def register(self, pool: "Tensor", layout: PoolLayout) -> Region | None:
        return _region(layout.shared_path, len(pool)) if layout.shared_path else None

    def buffer(self, nbytes: int) -> tuple["Tensor", Region]:
        descriptor = os.memfd_create("atomlike-inbox")  # has no name to leave behind after a kill
        weakref.finalize(self, os.close, descriptor)
        os.ftruncate(descriptor, nbytes)
        return _map(descriptor, nbytes), _region(f"/proc/{os.getpid()}/fd/{descriptor}", nbytes)

    def open(self, region: Region) -> Writer:
        from atomlike.kv_transfer import tensor_copy

        try:
            if not os.path.realpath(region.name).startswith(_OURS):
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


def _region(path: str, nbytes: int) -> Region:
    return Region(name=path, token=_token(Path(path).stat()), address=0, nbytes=nbytes)


def _token(file: os.stat_result) -> str:
    return f"{file.st_dev}:{file.st_ino}"


def _map(descriptor: int, nbytes: int) -> "Tensor":
    import torch

    return torch.frombuffer(mmap.mmap(descriptor, nbytes), dtype=torch.uint8)
