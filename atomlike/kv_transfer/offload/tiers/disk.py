"""The disk tier: a file for each block, which holds a header and then the block.

A file appears under its name only once it is whole. It is not synced, because the checksum finds what a power
cut has left. `limit_bytes` is for the whole folder, whoever has written its files.
"""

# A `Path` for each block would hold the GIL for longer than its system calls take.
# ruff: noqa: PTH113

import contextlib
import errno
import logging
import os
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from atomlike.config import KVOffloadConfig
from atomlike.errors import ConfigError
from atomlike.kv_transfer.offload.tiers import BlockKey, Buffer, TierError
from atomlike.kv_transfer.offload.tiers.disk_folder import USAGE_BYTES, DiskFolder
from atomlike.kv_transfer.offload.tiers.header import HEADER_BYTES, is_intact, make_header

_NO_SPACE = (errno.ENOSPC, errno.EDQUOT)
_BAD_FILE = (errno.EIO, errno.EBADMSG, errno.EACCES, errno.EISDIR)  # which say nothing of the other files

logger = logging.getLogger(__name__)


def _own_folder(disk_path: str) -> Path:
    """The tier has a private folder of its own, so that `disk_path` may hold anything else."""
    return Path(disk_path) / "atomlike-kv"


class DiskTier:
    @staticmethod
    def check(config: KVOffloadConfig) -> None:
        assert config.disk_path is not None
        try:
            folder = _own_folder(config.disk_path)
            folder.mkdir(0o700, parents=True, exist_ok=True)
            if config.save:
                tempfile.TemporaryFile(dir=folder).close()
        except (OSError, ValueError) as error:
            if getattr(error, "errno", None) not in _NO_SPACE:  # A full disk must not keep a server down.
                raise ConfigError(f"disk_path {config.disk_path!r} cannot hold KV blocks: {error}") from None

    def __init__(self, disk_path: str, limit_bytes: int, evicts_at_start: bool = True) -> None:
        self.limit_bytes, self.damaged_blocks = limit_bytes, 0
        self._folder = DiskFolder(_own_folder(disk_path))
        self._evicted: list[BlockKey] = []  # and not yet reported
        self._clock, self._has_been_full = 0, False
        # If this fails, so will the first write, which reports it.
        with contextlib.suppress(OSError, TierError), self._folder.locked():
            self._folder.take_sample()
            if evicts_at_start:
                list(self._folder.shrink_to(limit_bytes))

    @property
    def used_bytes(self) -> int:
        used = self._folder.used_bytes
        return used if used > USAGE_BYTES else 0

    def contains(self, keys: Sequence[BlockKey]) -> list[bool]:
        found = []
        for key, now in zip(keys, self._times(len(keys)), strict=True):
            path = self._folder.path_of(key)
            try:
                os.utime(path, ns=(now, now))
                found.append(True)
            except FileNotFoundError:
                found.append(False)
            except OSError:  # The folder may be read-only.
                found.append(os.path.isfile(path))
        return found

    def get(self, keys: Sequence[BlockKey], nbytes: int) -> list[Buffer | None]:
        blocks: list[Buffer | None] = []
        damaged = []
        for key in keys:
            try:
                blocks.append(block := self._read(key, nbytes))
                if block is None:
                    damaged.append(key)
            except FileNotFoundError:
                blocks.append(None)
        if damaged:
            self.damaged_blocks += len(damaged)
            # The other blocks are good, even if these cannot be deleted.
            with contextlib.suppress(OSError, TierError):
                self.remove(damaged)
        return blocks

    def put(self, keys: Sequence[BlockKey], blocks: Sequence[Buffer]) -> tuple[list[bool], list[BlockKey]]:
        sizes = np.cumsum([HEADER_BYTES + len(block) for block in blocks])
        count = int((sizes <= self.limit_bytes - USAGE_BYTES).sum())
        stored: list[bool] = []
        if count:
            nbytes = int(sizes[count - 1])
            try:
                stored = self._write(keys[:count], blocks[:count], nbytes)
            except OSError as error:
                if error.errno not in _NO_SPACE:
                    raise
                self._make_space(nbytes)
                stored = self._write(keys[:count], blocks[:count], nbytes)
        evicted, self._evicted = self._evicted, []
        return stored + [False] * (len(keys) - count), evicted

    def remove(self, keys: Sequence[BlockKey]) -> None:
        with self._folder.locked():
            for key in keys:
                self._folder.delete(key)

    def close(self) -> None:
        """No file is open between calls."""

    def _times(self, count: int) -> range:
        """Times of use in nanoseconds, in falling order, and all later than those of the last call."""
        self._clock = max(time.time_ns(), self._clock + count)
        return range(self._clock, self._clock - count, -1)

    def _read(self, key: BlockKey, nbytes: int) -> Buffer | None:
        """Returns None for a damaged file."""
        header, block = bytearray(HEADER_BYTES), np.empty(nbytes, np.uint8)
        try:
            descriptor = os.open(self._folder.path_of(key), os.O_RDONLY)
            try:
                size = os.readv(descriptor, [header, block.data, bytearray(1)])  # A longer file fills that.
            finally:
                os.close(descriptor)
        except OSError as error:
            if error.errno not in _BAD_FILE:
                raise
            return None
        return block if size == HEADER_BYTES + nbytes and is_intact(key, header, block) else None

    def _write(self, keys: Sequence[BlockKey], blocks: Sequence[Buffer], nbytes: int) -> list[bool]:
        folder = self._folder
        with folder.locked():
            self._evicted += folder.shrink_to(self.limit_bytes - nbytes)
        with contextlib.ExitStack() as files:
            written = []
            for key, block, now in zip(keys, blocks, self._times(len(keys)), strict=True):
                descriptor, path = files.enter_context(folder.temporary_file(key))
                _write_all(descriptor, make_header(key, block), block)
                os.utime(descriptor, ns=(now, now))
                written.append((key, path, HEADER_BYTES + len(block)))
            with folder.locked():  # Others have gone on writing meanwhile, and may have taken the room.
                self._evicted += folder.shrink_to(self.limit_bytes - nbytes)
                return [folder.add(*file) for file in written]

    def _make_space(self, nbytes: int) -> None:
        """A disk that fills before the limit is reached would otherwise keep its old blocks forever."""
        if not self._has_been_full:
            self._has_been_full = True
            logger.warning(
                "the disk is full before disk_gib is reached, so older KV blocks are evicted early"
            )
        with self._folder.locked():
            # Small files take more of the disk than their size.
            self._evicted += self._folder.shrink_to(self._folder.used_bytes - 2 * nbytes)


def _write_all(descriptor: int, header: bytes, block: Buffer) -> None:
    done = os.writev(descriptor, [header, block.data])
    while done < len(header) + len(block):  # The next write raises the error that cut this one short.
        done += os.write(descriptor, header[done:] or block.data[done - len(header) :])
