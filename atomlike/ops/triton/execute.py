"""Starts planned steps: on a card, under Triton's interpreter, or on the emulator."""

from collections.abc import Iterable

import numpy as np
import torch

from atomlike.ops.device import emulated_arch
from atomlike.ops.triton.emulation import emulated_gpu
from atomlike.ops.triton.launch import Launch, Step


def execute(steps: Iterable[Step], device: torch.device) -> None:
    arch = emulated_arch(device)
    # The interpreter computes with numpy, which warns of the infinities in lanes that are masked later.
    with np.errstate(all="ignore"):
        for step in steps:
            if arch and isinstance(step, Launch):
                emulated_gpu(arch).run(step)
            else:
                step()
