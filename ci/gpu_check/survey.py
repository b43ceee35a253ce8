"""As a program, prints one line of JSON about torch, Triton and the card. A sick driver can hang it."""

import contextlib
import json
import platform
import re
from pathlib import Path

import torch

from atomlike import envs
from atomlike.ops.device import architecture


def _driver() -> str:
    if torch.version.hip:
        with contextlib.suppress(OSError):
            return f"amdgpu {Path('/sys/module/amdgpu/version').read_text().strip()}"
        return f"the amdgpu of Linux {platform.release()}"  # the in-tree driver has no version of its own
    with contextlib.suppress(OSError):
        if found := re.search(r"\d+\.\d+[\d.]*", Path("/proc/driver/nvidia/version").read_text()):
            return f"NVIDIA {found[0]}"
    return "unknown"


def _triton() -> str:
    try:
        import triton
    except ImportError as error:
        return f"does not import: {error}"
    return str(triton.__version__)


def main() -> None:
    hip, cuda = torch.version.hip, torch.version.cuda
    build = f"ROCm {hip}" if hip else f"CUDA {cuda}" if cuda else "CPUs"
    facts = {"card": "none", "driver": "none"}
    facts |= {"torch": f"{torch.__version__}, built for {build}", "Triton": _triton()}
    memory = 0
    if arch := envs.emulated_arch():
        facts["card"] = f"none: {arch} is emulated on the CPU"
    elif torch.cuda.is_available():
        device = torch.device("cuda", 0)
        card, (memory, total) = torch.cuda.get_device_properties(device), torch.cuda.mem_get_info(device)
        facts["card"] = (
            f"{torch.cuda.device_count()} x {card.name} ({architecture(device)}, "
            f"{card.multi_processor_count} compute units, "
            f"{memory / 2**30:.1f} of {total / 2**30:.1f} GiB free)"
        )
        facts["driver"] = _driver()
    print(json.dumps({"facts": facts, "free_bytes": memory}))


if __name__ == "__main__":
    main()
