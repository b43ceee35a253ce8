"""Checks the machine: its device, libraries, NICs and limits. Each problem comes with its fix."""

import importlib.metadata
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from atomlike import machine
from atomlike.doctor.finding import Finding
from atomlike.errors import ConfigError
from atomlike.kv_transfer.rdma import topology
from atomlike.kv_transfer.rdma.nics import survey, survey_files
from atomlike.kv_transfer.transports import moriio
from atomlike.kv_transfer.transports.mooncake import load_engine_class
from atomlike.ops import aiter
from atomlike.ops.cpu import supported_isas
from atomlike.ops.device import acting_as, architecture, emulated_arch, wrong_build

_MIN_SHM_BYTES = 1 << 30
# These are looked up and not imported. Each has its distribution, its extra and the feature that uses it.
_SLOW_TO_LOAD = (
    ("LMCache", "lmcache", "lmcache", "the connector lmcache_offload"),
    ("Dynamo", "ai-dynamo-runtime", "dynamo", "`atomlike dynamo`"),
)


def _version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def _gib(size: float) -> str:
    return f"{size / 2**30:.1f} GiB"


def check_device(device: torch.device, root: Path = Path("/")) -> Iterator[Finding]:
    hip, cuda, driver = torch.version.hip, torch.version.cuda, root / "dev/kfd"
    build = f"{torch.__version__}, built for {f'ROCm {hip}' if hip else f'CUDA {cuda}' if cuda else 'CPUs'}"
    if driver.exists() and not hip:
        fix = "install a ROCm build of torch (pytorch.org/get-started), or use the Dockerfile"
        yield Finding("torch", "problem", f"{build}, but this machine has an AMD GPU", fix)
    elif mismatch := wrong_build(device):
        detail, _, fix = mismatch.partition("; ")
        yield Finding("torch", "problem", detail, fix)
    else:
        yield Finding("torch", "ok", build)

    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        about = (
            f"{architecture(device)}, {card.multi_processor_count} compute units, {_gib(card.total_memory)}"
        )
        yield Finding("device", "ok", f"{torch.cuda.device_count()} x {card.name} ({about})")
    elif arch := emulated_arch(device):
        detail = f"{arch}, emulated on the CPU: very slow, and no evidence of a GPU's speed"
        yield Finding("device", "note", detail, "unset ATOMLIKE_EMULATE to use this machine as it is")
    elif hip and not torch.cuda.is_available():
        fix = "give the container --device /dev/kfd --device /dev/dri, and look at HIP_VISIBLE_DEVICES"
        if driver.exists() and not os.access(driver, os.R_OK | os.W_OK):
            fix = "add this user to the groups `render` and `video`"
        yield Finding(
            "device", "problem", "this ROCm torch sees no GPU, so a server would run on the CPU", fix
        )
    else:
        yield Finding("device", "ok", "the CPU")


def check_libraries(device: torch.device, root: Path = Path("/")) -> Iterator[Finding]:
    gpu = device.type == "cuda"
    try:
        yield Finding("CPU kernels", "ok", ", ".join(supported_isas()))
    except ConfigError as error:
        detail, _, fix = str(error).rpartition("; ")
        yield Finding("CPU kernels", "note" if acting_as(device) == "cuda" else "problem", detail, fix)
    try:
        import triton

        cache = Path(triton.knobs.cache.dir)
        if os.access(next(folder for folder in (cache, *cache.parents) if folder.exists()), os.W_OK):
            yield Finding("Triton", "ok", f"{triton.__version__}; kernels are kept in {cache}")
        else:
            fix = "set TRITON_CACHE_DIR to a writable folder that outlives the container"
            yield Finding("Triton", "problem" if gpu else "note", f"its cache {cache} is not writable", fix)
    except ImportError:
        fix = "pip install triton (GPU kernels and `atomlike kernels` need it)"
        yield Finding("Triton", "problem" if gpu else "note", "not installed", fix)

    if not (gpu and torch.version.hip):
        yield Finding("AITER", "ok", "not used: it is for AMD GPUs")
    elif problem := aiter.problem():
        yield Finding("AITER", "note", f"{problem}; Triton kernels run every op", aiter.INSTALL)
    else:
        yield Finding(
            "AITER", "ok", f"{_version('amd-aiter')}; the adapters follow commit {aiter.COMMIT[:8]}"
        )

    yield from _check_extras(device, root)


def _check_extras(device: torch.device, root: Path) -> Iterator[Finding]:
    yield (mooncake := _loading("Mooncake", load_engine_class, "loads"))
    if mooncake.status == "ok":
        yield from _check_rdma(device, root)
    yield (mori := _loading("MoRI", moriio.load_mori, f"loads; the transport follows commit {moriio.COMMIT}"))
    if mori.status == "ok":
        found = survey_files(root=root)
        if found.usable:
            yield Finding("MoRI's NICs", "ok", ", ".join(found.usable))
        yield from (Finding("MoRI's NICs", "note", fault.cause, fault.fix) for fault in found.faults)
    for name, distribution, extra, user in _SLOW_TO_LOAD:
        if version := _version(distribution):
            yield Finding(name, "ok", f"{version} is installed")
        else:
            yield Finding(
                name, "note", f"not installed; only {user} needs it", f"pip install 'atomlike[{extra}]'"
            )


def _loading(name: str, load: Callable[[], object], success: str) -> Finding:
    try:
        load()
    except ConfigError as error:
        detail, _, fix = str(error).partition("). ")
        return Finding(name, "note", f"{detail})", fix)
    return Finding(name, "ok", success)


def _check_rdma(device: torch.device, root: Path) -> Iterator[Finding]:
    found = survey(root=root)
    if found.usable:
        yield Finding("RDMA", "ok", f"usable NICs: {', '.join(found.usable)}")
        if (gpu := topology.gpu_address(device)) and (gpus := topology.host_gpus(gpu, root)):
            nearest = topology.nearest_nics(gpus, found.usable, root)
            pairs = (f"GPU {number} ({address}): {nearest[address]}" for number, address in enumerate(gpus))
            yield Finding("nearest NICs", "ok", ", ".join(pairs))
    outcome = "" if found.usable else "; no NIC is usable, so Mooncake can use only TCP"
    for fault in found.faults:
        yield Finding("RDMA", "note", fault.cause + outcome, fault.fix)


def check_limits(device: torch.device, root: Path = Path("/")) -> Iterator[Finding]:
    yield Finding("cores", "ok", f"{machine.usable_cores(root)} usable, of {os.cpu_count()} visible")
    free, limit = machine.free_memory(root), machine.memory_limit(root)
    yield Finding("memory", "ok", f"{_gib(free)} free, of a limit of {_gib(limit)}")
    shm = root / "dev/shm"
    if (
        device.type == "cuda"
        and (size := shutil.disk_usage(shm).total if shm.exists() else 0) < _MIN_SHM_BYTES
    ):
        detail = f"/dev/shm holds {size >> 20} MiB, and collectives between GPUs need more"
        yield Finding(
            "shared memory", "note", detail, "start the container with --ipc=host or --shm-size=16g"
        )
