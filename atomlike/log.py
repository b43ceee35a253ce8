"""The log format that every process of a server shares. Output that cannot be written stops nothing."""

import io
import logging
import sys
from typing import Any, Literal


def start_logging(level: int = logging.INFO) -> None:
    drop_failed_writes("stderr")
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("atomlike").setLevel(level)


def announce(text: str) -> None:
    """Print a message that a server can do without, as it must if its standard output is on a full disk."""
    drop_failed_writes("stdout")
    print(text, flush=True)


def drop_failed_writes(name: Literal["stdout", "stderr"]) -> None:
    """Make a standard stream lose what it cannot write, whoever writes it, instead of raising an error.

    A stream that the program has replaced with one of its own is left alone.
    """
    stream = getattr(sys, name)
    if stream is not None and stream is getattr(sys, f"__{name}__"):
        file = _LossyFile(stream.fileno(), "w", closefd=False)
        setattr(sys, name, io.TextIOWrapper(file, stream.encoding, "backslashreplace", write_through=True))


class _LossyFile(io.FileIO):
    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)
