"""Compile launches for a GPU that need not be present, and read what the compiler made of them."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cache
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from atomlike.errors import ConfigError
from atomlike.ops.triton.launch import Launch


@dataclass(frozen=True)
class Binary:
    name: str
    hsaco: bytes
    registers: int  # vector and accumulator registers of a lane
    spills: int  # vector registers kept in memory
    lds: int  # bytes
    occupancy: int  # waves that the registers let a SIMD hold
    matrix: dict[str, int]  # MFMA or WMMA instructions, and how often each occurs
    assembly: str = ""


def target_of(arch: str) -> GPUTarget:
    if not re.fullmatch(r"gfx\d{2,3}[0-9a-f]", arch):
        raise ConfigError(f"{arch!r} is not an AMD GPU target such as gfx950, gfx942 or gfx1201")
    if triton.knobs.runtime.interpret:
        raise ConfigError("kernels cannot be compiled while TRITON_INTERPRET is set")
    return GPUTarget("hip", arch, 64 if arch.startswith("gfx9") else 32)


@cache
def _binder(kernel: Any, target: GPUTarget) -> tuple[Any, Any]:
    backend = make_backend(target)
    return backend, create_function_from_signature(kernel.signature, kernel.params, backend)


class Source:
    """A launch's kernel, specialized on its arguments exactly as running it on `arch` would."""

    def __init__(self, launch: Launch, arch: str) -> None:
        kernel, self._target = launch.kernel, target_of(arch)
        backend, bind = _binder(kernel, self._target)
        settings = {"num_warps": launch.warps, "num_stages": launch.stages}
        self._options, *parts = kernel._pack_args(backend, settings, *bind(None, **launch.args, **settings))
        self._source = ASTSource(kernel, *parts)
        self.name: str = kernel.__name__
        self.signature: dict[str, Any] = self._source.signature  # each parameter's type, or "constexpr"
        self.key: tuple[str, int, int] = self._source.hash(), launch.warps, launch.stages

    def compile(self) -> Binary:
        compiled = triton.compile(self._source, target=self._target, options=vars(self._options))
        return read_binary(self.name, compiled)


def read_binary(name: str, compiled: triton.compiler.CompiledKernel) -> Binary:
    assembly = compiled.asm["amdgcn"]

    def figure(label: str) -> int:
        [value] = re.findall(rf"{re.escape(label)}:\s+(\d+)", assembly)
        return int(value)

    return Binary(
        name,
        compiled.asm["hsaco"],
        figure(".vgpr_count"),
        figure(".vgpr_spill_count"),
        compiled.metadata.shared,
        figure("; Occupancy"),
        dict(Counter(re.findall(r"\bv_(?:mfma|wmma)_\w+", assembly))),
        assembly,
    )
