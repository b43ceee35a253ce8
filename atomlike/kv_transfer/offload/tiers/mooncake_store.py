"""Mooncake Store, the tier that servers share. Its master keeps the index, and its clients lend the memory.

An object is a header and a block. It is lost when the rank that lent its memory ends.
"""

import contextlib
import importlib.util
import mmap
import os
import threading
from collections.abc import Iterator, Sequence
from urllib.parse import urlsplit

import numpy as np

from atomlike import ipc
from atomlike.config import KVOffloadConfig, KVTransferConfig
from atomlike.errors import ConfigError
from atomlike.kv_transfer.offload.tiers import BlockKey, Buffer, TierError
from atomlike.kv_transfer.offload.tiers import mooncake_store_client as client
from atomlike.kv_transfer.offload.tiers.header import FORMAT_VERSION, HEADER_BYTES, is_intact, make_header
from atomlike.kv_transfer.offload.tiers.mooncake_store_client import ClientArgs, Reply, Request
from atomlike.kv_transfer.rdma.selection import select_nics

_LEAST_LENT_BYTES = 16 << 20  # Mooncake refuses a smaller segment.
_OBJECTS_AT_ONCE = 256  # Over TCP, Mooncake fails what does not fit a peer's queue of 1,024.
_STAGING_BYTES = 16 << 20  # It grows if a call needs more.
_FIRST_ATTEMPT_S = 8.0
_STUCK_S = 150.0  # Mooncake's own timeouts are shorter.
_CLOSE_S = 2.0
_MISSING = (-703, -704)  # still being written, and not found
_DEFAULT_TRANSFER = KVTransferConfig(kv_role="kv_producer", kv_connector="mooncake")


def _master_address(config: KVOffloadConfig) -> tuple[str, int]:
    given = (config.mooncake_master or "").strip()
    with contextlib.suppress(ValueError):
        parts = urlsplit(f"//{given}")
        if parts.hostname and parts.port and parts.netloc == given and "@" not in given:
            parts.hostname.encode("idna")  # This refuses a name that cannot be looked up.
            return parts.hostname, parts.port
    raise ConfigError(f"mooncake_master must be host:port, such as 10.0.0.1:50051, and not {given!r:.200}")


def _name(key: BlockKey) -> str:
    """Releases whose formats differ may share a store, and must not remove each other's objects."""
    return f"atomlike/{FORMAT_VERSION}/{key.namespace.hex()}/{key.block_hash.hex()}"


def _batches(count: int) -> Iterator[slice]:
    return (slice(first, first + _OBJECTS_AT_ONCE) for first in range(0, count, _OBJECTS_AT_ONCE))


class MooncakeStoreTier:
    used_bytes = 0  # Only the master knows.

    def __init__(
        self,
        config: KVOffloadConfig,
        limit_bytes: int,
        transfer: KVTransferConfig | None = None,
        gpu: str | None = None,
    ) -> None:
        """`limit_bytes` is what this rank lends. `transfer` and `gpu` choose the NICs, as they do for P/D."""
        self.check(config)
        if 0 < limit_bytes < _LEAST_LENT_BYTES:
            raise ConfigError("mooncake_gib must give each rank at least 16 MiB to lend, or else be 0")
        self.limit_bytes, self.damaged_blocks = limit_bytes, 0
        self._label = f"Mooncake Store at {config.mooncake_master}"
        nics = select_nics(transfer or _DEFAULT_TRANSFER, gpu)
        self._descriptor = os.memfd_create("mooncake-store-staging")
        self._staging: Buffer = np.empty(0, np.uint8)
        path = f"/proc/{os.getpid()}/fd/{self._descriptor}"
        self._args = ClientArgs(_master_address(config), limit_bytes, nics, path)
        self._in_use = threading.Lock()  # `close` may come while a call waits for the child.
        self._is_closed = False
        with ipc.starting("Mooncake's client"):
            self._start_child()

    @staticmethod
    def check(config: KVOffloadConfig) -> None:
        _master_address(config)
        if not (importlib.util.find_spec("mooncake") and importlib.util.find_spec("mooncake.store")):
            raise ConfigError(
                "mooncake_master needs Mooncake. Install libibverbs1 and libcurl4, then `pip install "
                "'atomlike[mooncake-rocm]'` for AMD GPUs or `pip install 'atomlike[mooncake]'` for CPUs"
            )

    def contains(self, keys: Sequence[BlockKey]) -> list[bool]:
        return [code == 1 for code in self._call(Request("exist", [*map(_name, keys)]))]

    def get(self, keys: Sequence[BlockKey], nbytes: int) -> list[Buffer | None]:
        return [block for some in _batches(len(keys)) for block in self._get(keys[some], nbytes)]

    def _get(self, keys: Sequence[BlockKey], nbytes: int) -> list[Buffer | None]:
        size = HEADER_BYTES + nbytes
        objects = self._stage(len(keys) * size).reshape(len(keys), size)
        codes = self._call(Request("get", [*map(_name, keys)], [size] * len(keys)))
        blocks: list[Buffer | None] = []
        unreadable = []
        for key, code, staged in zip(keys, codes, objects, strict=True):
            # The copy is what gets checked, because a transfer that has timed out may yet write here.
            block = staged[HEADER_BYTES:].copy() if code == size else None
            if block is not None and not is_intact(key, staged[:HEADER_BYTES].tobytes(), block):
                block = None
            if block is None and code not in _MISSING:  # It is damaged, or its lender is gone.
                unreadable.append(key)
            blocks.append(block)
        if unreadable:  # A put would keep the old object.
            self.damaged_blocks += len(unreadable)
            self.remove(unreadable)
        return blocks

    def put(self, keys: Sequence[BlockKey], blocks: Sequence[Buffer]) -> tuple[list[bool], list[BlockKey]]:
        return [held for some in _batches(len(keys)) for held in self._put(keys[some], blocks[some])], []

    def _put(self, keys: Sequence[BlockKey], blocks: Sequence[Buffer]) -> list[bool]:
        sizes = [HEADER_BYTES + len(block) for block in blocks]
        free = self._stage(sum(sizes))
        for key, block, size in zip(keys, blocks, sizes, strict=True):
            free[:HEADER_BYTES] = np.frombuffer(make_header(key, block), np.uint8)
            free[HEADER_BYTES:size] = block
            free = free[size:]
        return [code == 0 for code in self._call(Request("put", [*map(_name, keys)], sizes))]

    def remove(self, keys: Sequence[BlockKey]) -> None:
        self._call(Request("remove", [*map(_name, keys)]))

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        # A lender that just vanished would stay in the master's index for some seconds, and fail its peers.
        if self.limit_bytes and self._in_use.acquire(blocking=False):
            with contextlib.suppress(ipc.ChildExitError):
                if self._status == Reply():
                    self._child.send(Request("close"))
                    self._child.receive(_CLOSE_S)
            self._in_use.release()
        self._child.process.kill()
        with self._in_use:
            self._child.close()
            os.close(self._descriptor)

    def _stage(self, nbytes: int) -> Buffer:
        """The start of the buffer that the child shares."""
        with self._in_use:
            if nbytes > len(self._staging) and not self._is_closed:
                size = max(_STAGING_BYTES, 1 << nbytes.bit_length())
                os.ftruncate(self._descriptor, size)
                self._staging = np.frombuffer(mmap.mmap(self._descriptor, size), np.uint8)
        self._refuse_if_closed()
        return self._staging[:nbytes]

    def _refuse_if_closed(self) -> None:
        if self._is_closed:
            raise TierError(f"{self._label}: its client has been closed")

    def _start_child(self) -> None:
        self._child = ipc.Child[Reply](client.__name__, self._args, Reply)
        self._status: Reply | None = None  # how the child's latest attempt to connect has ended

    def _call(self, request: Request) -> list[int]:
        with self._in_use:
            self._refuse_if_closed()
            try:
                reply = self._exchange(request)
            except ipc.ChildExitError as error:
                reply = Reply(error=f"its client {error}")
                self._refuse_if_closed()
                self._child.close()
                self._start_child()
        if reply.error:
            raise TierError(f"{self._label}: {reply.error}")
        return reply.codes

    def _exchange(self, request: Request) -> Reply:
        child = self._child
        if self._status is None:
            self._status = child.receive(_FIRST_ATTEMPT_S) or Reply(error="its master does not answer")
        while self._status.error:
            if (newer := child.receive(0)) is None:
                return self._status
            self._status = newer
        child.send(request)
        if (reply := child.receive(_STUCK_S)) is None:
            child.stopped_because = f"was stopped, because it had not answered for {_STUCK_S:g} s"
            raise ipc.ChildExitError(child, 0)
        return reply
