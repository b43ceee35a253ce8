"""Which GPU this is, and whether this torch can use it."""

import torch

from atomlike import envs


def emulated_arch(device: torch.device) -> str | None:
    """The target whose kernels run on this device's tensors through the emulator. Those are CPU tensors."""
    return envs.emulated_arch() if device.type == "cpu" else None


def acting_as(device: torch.device) -> str:
    """The device's type, as far as rules for GPUs go: an emulated card counts as "cuda"."""
    return "cuda" if emulated_arch(device) else device.type


def architecture(device: torch.device) -> str:
    """Such as gfx950, sm_90 or cpu."""
    if device.type != "cuda":
        return emulated_arch(device) or device.type
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return properties.gcnArchName.partition(":")[0]
    return f"sm_{properties.major}{properties.minor}"


def wrong_build(device: torch.device) -> str | None:
    """Why torch's own kernels would crash on this card. Ours are compiled for whichever card is present."""
    if device.type != "cuda" or not torch.version.hip:  # CUDA builds carry code that later cards can compile
        return None
    arch, built = architecture(device), [name.partition(":")[0] for name in torch.cuda.get_arch_list()]
    if not built or arch in built or any(name.endswith("generic") for name in built):
        return None
    return (
        f"torch {torch.__version__} was built for {', '.join(built)}, and this GPU is {arch}; "
        f"install a ROCm torch or use an image that was built for {arch}"
    )
