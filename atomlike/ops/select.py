"""Choose the back ends for a device."""

import importlib.util
import logging
from functools import partial

import torch

from atomlike import envs, machine
from atomlike.errors import ConfigError
from atomlike.ops import aiter
from atomlike.ops.aiter import expert_layout
from atomlike.ops.backend import Backend, choose
from atomlike.ops.cpu import CpuBackend, quantize
from atomlike.ops.cpu.layout import Packer
from atomlike.ops.cpu.numa import NumaPlacement, nodes_of_threads
from atomlike.ops.device import acting_as, architecture, emulated_arch, wrong_build
from atomlike.ops.ops import Ops
from atomlike.ops.reference import REFERENCE

logger = logging.getLogger(__name__)


def make_ops(
    device: torch.device,
    dtype: torch.dtype,
    threads: int,
    backend: str,
    *,
    activation_dtype: str = "float32",
    on_host: tuple[int, int] = (0, 1),
    mono: bool = True,
) -> Ops:
    """`dtype` is the weights' type, which a GPU also uses for activations. A CPU computes in float32.

    The CPU kernels round a product's inputs to `activation_dtype`. `on_host` is this rank's index among the
    host's ranks, and their number. `mono` says that mono may run on the weights.
    """
    on_cpu = device.type == "cpu"
    if activation_dtype != "float32" and (acting_as(device) != "cpu" or backend not in ("auto", "cpu")):
        raise ConfigError(
            f"--activation-dtype {activation_dtype} is only for the CPU kernels; a GPU follows --dtype"
        )
    quantize.set_num_threads(threads)
    if arch := emulated_arch(device):
        return gpu_ops(device, dtype, arch, [*_emulated_backends(arch, backend), REFERENCE], mono=mono)
    if device.type == "cuda" and (problem := wrong_build(device)):
        raise ConfigError(problem)
    activations = torch.float32 if on_cpu else dtype
    if backend == "cpu" or (backend == "auto" and on_cpu):
        if not on_cpu:
            raise ConfigError("ATOMLIKE_BACKEND=cpu needs --device cpu")
        native = CpuBackend(threads, envs.CPU_ISA.get())
        if activation_dtype == "bfloat16" and dtype != torch.bfloat16:
            logger.warning("--activation-dtype bfloat16 has no effect, because the weights are %s", dtype)
        nodes = machine.numa_nodes()
        thread_nodes = nodes_of_threads(nodes, threads, *on_host)
        placement = NumaPlacement(native, nodes, thread_nodes) if thread_nodes else None
        packer = Packer(native, envs.CPU_12_BIT.get(), activation_dtype, placement)
        return Ops(device, activations, choose(native, REFERENCE), packer)
    if backend == "reference":
        return gpu_ops(device, activations, architecture(device), [REFERENCE], mono=mono)
    if on_cpu and (backend == "aiter" or envs.foreign("TRITON_INTERPRET") != "1"):
        hint = ", or TRITON_INTERPRET=1" if backend == "triton" else ""
        raise ConfigError(f"ATOMLIKE_BACKEND={backend} needs a GPU{hint}")
    return gpu_ops(device, activations, architecture(device), [*_gpu_backends(backend), REFERENCE], mono=mono)


def gpu_ops(
    device: torch.device, dtype: torch.dtype, arch: str, backends: list[Backend], *, mono: bool
) -> Ops:
    """These back ends, with the weights' layout and rounding that go with them. `device` may be meta.

    Mono reads the base layout, and there is no room for a second copy of the experts. So they are laid out
    for AITER only where mono cannot run.
    """
    ops, rounding = Ops(device, dtype, choose(*backends)), envs.ROUND_ACTIVATIONS.get()
    natively = arch == "gfx950" and dtype.itemsize == 2
    if rounding != "0" and (natively or (rounding != "auto" and backends == [REFERENCE])):
        ops.input_formats = {
            "fp8": "fp8",
            "mxfp8": "mxfp4" if rounding == "mxfp4" else "mxfp8",
            "mxfp4": "mxfp4",
        }
    if backends[0].name == "aiter" and not mono:
        ops.pack = partial(expert_layout.pack, arch=arch, dtype=dtype)
    return ops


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

    if found := aiter.load():
        return [found, TRITON]
    if backend == "aiter":
        raise ConfigError("ATOMLIKE_BACKEND=aiter, but AITER does not import; `atomlike doctor` says why")
    return [TRITON]
