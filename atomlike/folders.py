"""Private temporary folders, for sockets and for any file that a parent shares with its children.

A child makes its folders inside its own, so whichever process outlives the others removes them all. If every
process is killed at once, the next server that starts on the host removes what they left.
"""

import contextlib
import fcntl
import os
import shutil
import socket
import tempfile
from pathlib import Path

_PREFIX = "atomlike-"
_LONGEST_TEMP_DIR = 48  # A socket's whole path, three folders down, must fit in about 104 bytes.
# A folder's maker holds a lock on this file. A shared file system may not show one host's locks to another.
_LOCK_NAME = f"lock-{socket.gethostname()}"

_own_folder: Path | None = None
_locks: dict[Path, int] = {}


def nest_in(folder: Path) -> None:
    """In a child: make all later folders inside this one."""
    global _own_folder
    _own_folder = folder


def make_folder(*, for_sockets: bool = True) -> Path:
    if _own_folder is not None:
        return Path(tempfile.mkdtemp(prefix="", dir=_own_folder))
    root = tempfile.gettempdir()
    if for_sockets and len(os.fsencode(root)) > _LONGEST_TEMP_DIR:
        root = "/tmp"
    return make_folder_in(Path(root))


def make_folder_in(root: Path) -> Path:
    """If this process is killed, the next one that makes a folder in `root` removes this one."""
    _remove_abandoned(root)
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=root))
    try:
        # The file gets its name only once it is locked, so that nobody takes a new folder for abandoned.
        _locks[folder] = lock = os.open(folder / "new", os.O_CREAT | os.O_WRONLY, 0o600)
        with contextlib.suppress(OSError):  # Without locks, the folder is simply never found abandoned.
            fcntl.flock(lock, fcntl.LOCK_EX)
            (folder / "new").rename(folder / _LOCK_NAME)
    except OSError:
        remove_folder(folder)
        raise
    return folder


def remove_folder(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    if (lock := _locks.pop(folder, None)) is not None:
        os.close(lock)


def _remove_abandoned(root: Path) -> None:
    for folder in root.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):  # It is in use, or is not one of these folders.
            if folder.lstat().st_uid == os.getuid():
                with (folder / _LOCK_NAME).open("r+b") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)
