"""Compiles native/ on first use, for this machine's own CPU, and loads it. Installing atomlike does not."""

import ctypes
import fcntl
import hashlib
import logging
import shlex
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from atomlike import envs, machine
from atomlike.emulator import abi
from atomlike.errors import ConfigError

_SOURCES = Path(__file__).with_name("native")
# The device's integers wrap, and it fuses a multiply and an add only where an instruction says so.
_FLAGS = (
    "-std=c++20", "-O3", "-march=native", "-fPIC", "-fwrapv", "-fno-strict-aliasing", "-fopenmp-simd",
    "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math", "-Wno-psabi",
)  # fmt: skip

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Opcode:
    handler: int
    modifiers: int  # the `abi.Modifier`s that it honours


def _run_compiler(*words: str | Path) -> str:
    command = [*shlex.split(envs.foreign("CXX") or "c++"), *_FLAGS, *map(str, words)]
    try:
        return subprocess.run(command, input="", capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        cause = getattr(error, "stderr", None) or error
        advice = "it needs a C++20 compiler, such as g++ 11 or newer; CXX names one"
        raise ConfigError(f"the emulator could not be compiled ({advice}): {cause}") from None


def _fingerprint() -> str:
    """Of the sources, the compiler and the CPU. The predefined macros name the last two."""
    macros = sorted(_run_compiler("-E", "-dM", "-x", "c++", "-").splitlines())
    texts = [*_FLAGS, *macros, *(path.read_text("utf-8") for path in sorted(_SOURCES.iterdir()))]
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:16]


def _compile(target: Path) -> None:
    logger.info("compiling the emulator into %s; this is done once", target.parent)
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        objects = {source: Path(folder, f"{source.stem}.o") for source in _SOURCES.glob("*.cpp")}
        with ThreadPoolExecutor(machine.usable_cores()) as pool:
            list(pool.map(lambda source: _run_compiler("-c", source, "-o", objects[source]), objects))
        _run_compiler("-shared", *objects.values(), "-o", linked := Path(folder, target.name))
        linked.rename(target)


@cache
def load() -> ctypes.CDLL:
    folder = Path(envs.foreign("XDG_CACHE_HOME") or Path.home() / ".cache", "atomlike")
    path = folder / f"emulator-{_fingerprint()}.so"
    try:
        if not path.exists():
            folder.mkdir(parents=True, exist_ok=True)
            with (folder / "emulator.lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)  # several ranks may start at once
                if not path.exists():
                    _compile(path)
        library = ctypes.CDLL(str(path))
    except OSError as error:
        advice = "set XDG_CACHE_HOME to a writable folder"
        raise ConfigError(f"the emulator cannot be kept in {folder} ({error}); {advice}") from None
    library.run_grid.restype = ctypes.c_bool
    sizes = [ctypes.sizeof(each) for each in (abi.Operand, abi.Instruction, abi.GridLaunch)]
    assert list((ctypes.c_uint64 * 3).in_dll(library, "kStructSizes")) == sizes, "abi.py differs from abi.h"
    return library


@cache
def opcodes() -> dict[str, Opcode]:
    """Every instruction that the emulator has, by its name without the encoding's suffix."""
    found = {}

    @ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_uint32)
    def note(name: bytes, handler: int, modifiers: int) -> None:
        found[name.decode()] = Opcode(handler, modifiers)

    load().list_opcodes(note)
    return found
