"""The disk tier's folder, which any number of processes share, and the accounts that keep it to its size.

    3f/<block hash>-<namespace>.kv    a block, in one of 256 shards by the first byte of its hash
    3f/<random>.tmp                   a block that is being written, locked by its writer
    usage                             the bytes in each shard. Whoever changes a shard holds this file's lock.

A block's modification time is the time of its last use. A process keeps no index of the files. To evict, it
lists shards until it has a large sample, and takes the oldest files of that. So a small folder is an exact
LRU, and a huge one costs no more for each block. Listing a shard also corrects its count, which may be wrong
after a kill, and deletes the temporary files of dead writers. No file of any other name is touched.
"""

# A `Path` for each block would hold the GIL for longer than its system calls take.
# ruff: noqa: PTH104, PTH108, PTH110

import contextlib
import fcntl
import os
import random
import re
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from atomlike.kv_transfer.offload.tiers import BlockKey, TierError
from atomlike.kv_transfer.offload.tiers.header import HEADER_BYTES, is_intact, make_header

SAMPLE_FILES = 16_384
LOCK_S = 5.0
# After one wait in vain, the next are short. Reads wait behind a write, and the holder may stay frozen.
_LOCK_AGAIN_S = 0.1
_SHARDS = 256
_OLDEST_SHARE = 16  # Of a sample that is not the whole folder, only the oldest file in this many is evicted.
_BLOCK_NAME = re.compile(r"([0-9a-f]{64})-([0-9a-f]{64})\.kv")
_TEMPORARY_NAME = re.compile(r"[0-9a-f]{32}\.tmp")
_USAGE_KEY = BlockKey(b"usage", b"")
USAGE_BYTES = HEADER_BYTES + _SHARDS * 8


class DiskFolder:
    def __init__(self, path: Path) -> None:
        self._path = os.fspath(path)
        self._counts = np.zeros(_SHARDS, "<i8")
        self._oldest: list[tuple[int, BlockKey]] = []  # with their times of last use; the oldest is last
        self._next_shard = random.randrange(_SHARDS)
        self._is_locked_out = False
        self.used_bytes = 0  # as of the last time that this process held the lock

    def path_of(self, key: BlockKey) -> str:
        return f"{self._shard(key.block_hash[0])}/{key.block_hash.hex()}-{key.namespace.hex()}.kv"

    @contextlib.contextmanager
    def temporary_file(self, key: BlockKey) -> Iterator[tuple[int, str]]:
        """The descriptor and path of a new file, which is deleted at the end unless it has been added."""
        shard = self._shard(key.block_hash[0])
        path = f"{shard}/{os.urandom(16).hex()}.tmp"
        descriptor = _create(path, os.O_WRONLY | os.O_EXCL)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield descriptor, path
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
            os.close(descriptor)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The methods below are for the holder of this lock."""
        with open(_create(f"{self._path}/usage", os.O_RDWR), "r+b", buffering=0) as file:
            seconds = _LOCK_AGAIN_S if self._is_locked_out else LOCK_S
            self._is_locked_out = not _take_lock(file.fileno(), seconds)
            if self._is_locked_out:
                raise TierError(f"another process has kept {self._path}/usage locked for {LOCK_S:g} s")
            saved = file.read(USAGE_BYTES + 1)
            counts = np.frombuffer(saved[HEADER_BYTES:], np.uint8)
            if is_intact(_USAGE_KEY, saved[:HEADER_BYTES], counts):
                self._counts = counts.view("<i8").copy()
            else:
                for shard in range(_SHARDS):
                    self._list(shard)
            try:
                yield
            finally:
                self.used_bytes = self._total()
                counts = self._counts.view(np.uint8)
                os.pwrite(file.fileno(), make_header(_USAGE_KEY, counts) + counts.tobytes(), 0)
                if len(saved) > USAGE_BYTES:
                    file.truncate(USAGE_BYTES)

    def add(self, key: BlockKey, temporary: str, size: int) -> bool:
        if os.path.exists(path := self.path_of(key)):
            return True
        try:
            os.rename(temporary, path)
        except FileNotFoundError:  # It was taken for a dead writer's, in the moment before it was locked.
            return False
        self._counts[key.block_hash[0]] += size
        return True

    def delete(self, key: BlockKey, last_used: int | None = None) -> bool:
        """With `last_used`, a block that has been used since then is kept."""
        path, shard = self.path_of(key), key.block_hash[0]
        try:
            status = os.lstat(path)
            if last_used not in (None, status.st_mtime_ns):
                return False
            os.unlink(path)
        except FileNotFoundError:
            return False
        self._counts[shard] = max(self._counts[shard] - status.st_size, 0)
        return True

    def shrink_to(self, size: int) -> Iterator[BlockKey]:
        """Evict the least recently used blocks, and yield their keys."""
        while self._total() > max(size, USAGE_BYTES):
            if not self._oldest:
                self.take_sample()
                continue
            last_used, key = self._oldest.pop()
            if self.delete(key, last_used):
                yield key

    def take_sample(self) -> None:
        files: list[tuple[int, BlockKey]] = []
        for _ in range(_SHARDS):
            if len(files) >= SAMPLE_FILES:
                self._oldest = sorted(files, reverse=True)[-len(files) // _OLDEST_SHARE :]
                return
            files += self._list(self._next_shard)
            self._next_shard = (self._next_shard + 1) % _SHARDS
        self._oldest = sorted(files, reverse=True)

    def _total(self) -> int:
        return int(self._counts.sum()) + USAGE_BYTES

    def _shard(self, number: int) -> str:
        return f"{self._path}/{number:02x}"

    def _list(self, shard: int) -> list[tuple[int, BlockKey]]:
        files, size = [], 0
        with (
            contextlib.suppress(FileNotFoundError, NotADirectoryError),
            os.scandir(self._shard(shard)) as entries,
        ):
            for entry in entries:
                if not entry.is_file(follow_symlinks=False):
                    continue
                with contextlib.suppress(FileNotFoundError):
                    if _TEMPORARY_NAME.fullmatch(entry.name):
                        _delete_if_abandoned(entry.path)
                    elif (name := _BLOCK_NAME.fullmatch(entry.name)) and int(entry.name[:2], 16) == shard:
                        status, key = entry.stat(), BlockKey(bytes.fromhex(name[2]), bytes.fromhex(name[1]))
                        files.append((status.st_mtime_ns, key))
                        size += status.st_size
        self._counts[shard] = size
        return files


def _create(path: str, flags: int) -> int:
    """Open a private file, and make its folder if that is missing. Prompts can be told from their KV."""
    try:
        return os.open(path, flags | os.O_CREAT, 0o600)
    except FileNotFoundError:
        Path(path).parent.mkdir(0o700, parents=True, exist_ok=True)
        return os.open(path, flags | os.O_CREAT, 0o600)


def _take_lock(descriptor: int, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while True:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        if time.monotonic() > deadline:
            return False
        time.sleep(0.002)


def _delete_if_abandoned(path: str) -> None:
    with contextlib.suppress(BlockingIOError, PermissionError), Path(path).open("r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        Path(path).unlink()
