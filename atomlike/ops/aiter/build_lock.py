"""A replacement for the lock under which one process builds an AITER module while the others wait.

AITER's own lock file names its builder by process id and host name. That cannot tell whether the builder is
alive once containers are involved: a restarted one has another host name, or reuses the id. Here the builder
also holds an `flock` on the file, which the kernel releases when the builder dies.
"""

import fcntl
import importlib.util
import logging
import os
import socket
import sys
import time
from importlib.machinery import PathFinder
from pathlib import Path

from atomlike.ops.aiter.prebuilt import jit_folder

BUILD_LIMIT_S = 1800  # how old a lock may get if nothing tells whether its builder is alive
_UNSIGNED_LIMIT_S = 10  # a live builder names itself in the file well within this time
_POLL_S = 0.2
_FLOCKED = "flock"  # a third line in the file, which says that its builder holds an flock

logger = logging.getLogger(__name__)


class BuildLock:
    """Has the methods and the file format of AITER's `FileBaton`, so the two can share a folder."""

    def __init__(self, lock_file_path: str) -> None:
        self._path = Path(lock_file_path)
        self._fd: int | None = None

    def try_acquire(self) -> bool:
        if self._fd is None:
            try:
                fd = os.open(self._path, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o666)
            except FileExistsError:
                return False
            self._own(fd)
        return True

    def wait(self) -> bool:
        """True once the builder has finished. False if it died: this process then has the lock, and must
        build. The file stays in place meanwhile, so that no other waiter takes the build for finished."""
        logger.info("waiting for another process to finish an AITER build (%s)", self._path)
        while True:
            try:
                fd = os.open(self._path, os.O_RDWR)
            except FileNotFoundError:
                return True
            try:
                if self._abandoned(fd):
                    logger.warning("taking over an AITER build whose builder has died (%s)", self._path)
                    self._own(os.dup(fd))
                    return False
            finally:
                os.close(fd)
            time.sleep(_POLL_S)

    def release(self) -> None:
        if self._fd is not None:
            # The file goes first: a waiter that found it without an flock would take the builder for dead.
            self._path.unlink(missing_ok=True)
            os.close(self._fd)
            self._fd = None

    def _own(self, fd: int) -> None:
        lines = [str(os.getpid()), socket.gethostname()]
        try:
            fcntl.flock(fd, fcntl.LOCK_EX)
            lines.append(_FLOCKED)
        except OSError as error:
            logger.warning("%s is on a file system without flock (%s)", self._path, error)
        self._fd = fd
        os.ftruncate(fd, os.pwrite(fd, "".join(f"{line}\n" for line in lines).encode(), 0))

    def _abandoned(self, fd: int) -> bool:
        """Leaves an flock on `fd` if it can get one, so that only one waiter at a time decides."""
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            flocked = True
        except BlockingIOError:
            return False
        except OSError:  # the file system has no flock
            flocked = False
        try:
            status = self._path.stat()
        except FileNotFoundError:
            return False
        if not os.path.samestat(status, os.fstat(fd)):  # released, and taken again, since it was opened
            return False
        lines = os.pread(fd, 1024, 0).decode(errors="replace").splitlines()
        if flocked and lines[2:] == [_FLOCKED]:
            return True
        return self._abandoned_without_flock(lines, time.time() - status.st_mtime)

    def _abandoned_without_flock(self, lines: list[str], age: float) -> bool:
        """Judge a lock that has no flock, such as another program's, by the process that it names."""
        if len(lines) < 2 or not lines[0].isdecimal():
            return age > _UNSIGNED_LIMIT_S
        if lines[1] == socket.gethostname() and not Path("/proc", lines[0]).exists():
            return True
        if age > BUILD_LIMIT_S:
            raise TimeoutError(
                f"AITER's lock {self._path} is {age / 60:.0f} minutes old; delete it if nothing is building"
            )
        return False


def install() -> None:
    """Make AITER use `BuildLock`. Call this before importing AITER, which may build while it is imported."""
    # AITER imports its lock from a top-level module, `file_baton`, whose folder it adds to `sys.path`.
    if "file_baton" not in sys.modules and (folder := jit_folder()):
        spec = PathFinder.find_spec("file_baton", [str(folder / "utils")])
        if spec and spec.loader:
            module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            sys.modules["file_baton"] = module
    # The last two have their own references if the program has already imported AITER. Each takes a lock.
    for name in ("file_baton", "aiter.jit.core", "cpp_extension"):
        if "FileBaton" in (names := getattr(sys.modules.get(name), "__dict__", {})):
            names["FileBaton"] = BuildLock
