"""The devices that a recipe may name, and which of them this machine has."""

from typing import Literal, NamedTuple

Device = Literal["cpu", "mi300x", "mi325x", "mi355x"]


class GpuSpec(NamedTuple):
    architecture: str
    memory_gb: float
    bandwidth_gb_s: float


GPU_SPECS = {
    "mi300x": GpuSpec("gfx942", 192, 5300),
    "mi325x": GpuSpec("gfx942", 256, 6000),
    "mi355x": GpuSpec("gfx950", 288, 8000),
}


def cards_here(device: Device) -> int:
    """Returns how many visible GPUs have `device`'s architecture and memory."""
    import torch  # The import takes seconds, and only a launch on GPUs needs it.

    spec = GPU_SPECS[device]
    visible = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return sum(
        getattr(gpu, "gcnArchName", "").startswith(spec.architecture)
        and gpu.total_memory >= spec.memory_gb * 0.95e9
        for gpu in visible
    )
