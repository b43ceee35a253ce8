"""Runs a list of launches on a GPU, under Triton's interpreter, or on the emulator."""

from collections.abc import Iterable

import numpy as np
import torch

from atomlike.ops.device import emulated_arch
from atomlike.ops.triton.emulation import emulated_gpu
from atomlike.ops.triton.launch import Launch, Launchable


def execute(launches: Iterable[Launchable], device: torch.device) -> None:
    arch = emulated_arch(device)
    # The interpreter computes with numpy, which warns of the infinities in elements that are masked later.
    with np.errstate(all="ignore"):
        for each in launches:
            if arch and isinstance(each, Launch):
                emulated_gpu(arch).run(each)
            else:
                each()
