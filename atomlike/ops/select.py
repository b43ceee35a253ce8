"""Choose the back ends for a device."""

import importlib.util

import torch

from atomlike import envs
from atomlike.errors import ConfigError
from atomlike.ops.cpu import CpuBackend
from atomlike.ops.cpu.layout import Packer
from atomlike.ops.device import emulated_arch, wrong_build
from atomlike.ops.ops import Backend, Ops, choose
from atomlike.ops.reference import REFERENCE


def make_ops(device: torch.device, dtype: torch.dtype, threads: int, backend: str) -> Ops:
    """`dtype` is the weights' type, which a GPU also uses for activations. A CPU computes in float32."""
    if arch := emulated_arch(device):
        return Ops(device, dtype, choose(*_emulated_backends(arch, backend), REFERENCE))
    on_cpu = device.type == "cpu"
    if device.type == "cuda" and (problem := wrong_build(device)):
        raise ConfigError(problem)
    activations = torch.float32 if on_cpu else dtype
    if backend == "cpu" or (backend == "auto" and on_cpu):
        if not on_cpu:
            raise ConfigError("ATOMLIKE_BACKEND=cpu needs --device cpu")
        native = CpuBackend(threads, envs.CPU_ISA.get())
        return Ops(device, activations, choose(native, REFERENCE), Packer(native))
    if backend == "reference":
        return Ops(device, activations, choose(REFERENCE))
    if on_cpu and (backend == "aiter" or envs.foreign("TRITON_INTERPRET") != "1"):
        hint = ", or TRITON_INTERPRET=1" if backend == "triton" else ""
        raise ConfigError(f"ATOMLIKE_BACKEND={backend} needs a GPU{hint}")
    return Ops(device, activations, choose(*_gpu_backends(backend), REFERENCE))


def _emulated_backends(arch: str, backend: str) -> list[Backend]:
    if backend == "reference":
        return []
    if backend not in ("auto", "triton"):
        raise ConfigError(f"ATOMLIKE_EMULATE={arch} runs Triton kernels; unset ATOMLIKE_BACKEND={backend}")
    if envs.foreign("TRITON_INTERPRET") == "1":
        raise ConfigError(f"ATOMLIKE_EMULATE={arch} runs compiled kernels; unset TRITON_INTERPRET")
    backends = _gpu_backends("triton")
    from atomlike.emulator import library

    # Here a failure stops start-up. In the guard, it would only hand every op to the reference.
    library.load()
    return backends


def _gpu_backends(backend: str) -> list[Backend]:
    if importlib.util.find_spec("triton") is None:
        raise ConfigError("Triton is not installed; it comes with ROCm torch, or as `atomlike[triton]`")
    from atomlike.ops.triton import TRITON

    if backend == "triton":
        return [TRITON]
    from atomlike.ops import aiter

    if found := aiter.load():
        return [found, TRITON]
    if backend == "aiter":
        raise ConfigError("ATOMLIKE_BACKEND=aiter, but AITER does not import; `atomlike doctor` says why")
    return [TRITON]
