"""Match GPUs to NICs by their positions in the PCI tree, as sysfs shows it.

A GPU is known by its PCI address, which HIP_VISIBLE_DEVICES does not change. Every process computes the
matching for the whole host, so ranks and servers that share a host agree on it without communicating.
"""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from atomlike import machine

if TYPE_CHECKING:
    import torch

_PCI_DEVICES = "sys/bus/pci/devices"


def gpu_address(device: "torch.device") -> str | None:
    """A GPU's address, such as 0000:05:00.0. A CPU has none."""
    import torch  # The engine process imports this module, and must not load torch.

    return None if device.type == "cpu" else machine.pci_address(torch.cuda.get_device_properties(device))


def host_gpus(gpu: str, root: Path) -> list[str]:
    """The addresses of all GPUs of the same model as `gpu`, in order. Empty if sysfs does not show it."""
    devices = root / _PCI_DEVICES
    if not (devices / gpu).exists():
        return []
    model = _model(devices / gpu)
    return sorted(path.name for path in devices.iterdir() if _model(path) == model)


def nearest_nics(gpus: Sequence[str], nics: Sequence[str], root: Path) -> dict[str, str]:
    """Each GPU's nearest NIC. Among equally near ones, it gets the one that the fewest GPUs have so far."""
    paths = {nic: (root / "sys/class/infiniband" / nic).resolve() for nic in nics}
    candidates: dict[str, list[str]] = {}
    for gpu in gpus:
        path = (root / _PCI_DEVICES / gpu).resolve()
        nearness = {nic: _nearness(path, paths[nic]) for nic in sorted(nics, key=paths.__getitem__)}
        candidates[gpu] = [nic for nic, value in nearness.items() if value == max(nearness.values())]
    taken: Counter[str] = Counter()
    chosen: dict[str, str] = {}
    # GPUs with the least choice go first, so that a NIC which one of them needs is not also given to another.
    for gpu in sorted(gpus, key=lambda gpu: len(candidates[gpu])):
        chosen[gpu] = min(candidates[gpu], key=taken.__getitem__)
        taken[chosen[gpu]] += 1
    return chosen


def _nearness(gpu: Path, nic: Path) -> tuple[bool, int]:
    """Whether the two share a NUMA node, and then how many bridges they are both behind.

    A count of hops would mislead: a management NIC on a root port is fewer hops from another root complex
    than the NICs behind a switch are.
    """
    same_node = _attribute(gpu, "numa_node") == _attribute(nic / "device", "numa_node")
    return same_node, len(Path(os.path.commonpath([gpu, nic])).parts)


def _model(device: Path) -> tuple[str, str]:
    return _attribute(device, "vendor"), _attribute(device, "device")


def _attribute(device: Path, name: str) -> str:
    try:
        return (device / name).read_text().strip()
    except OSError:  # A software NIC has no PCI device, and a kernel without NUMA has no numa_node.
        return ""
