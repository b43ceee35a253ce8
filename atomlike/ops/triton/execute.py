"""Starts a planned step: on a card, under Triton's interpreter, or on the emulator."""

import numpy as np
import torch

from atomlike.ops.device import emulated_arch
from atomlike.ops.triton.emulation import emulated_gpu
from atomlike.ops.triton.launch import Launch, Step


def execute(step: Step, device: torch.device) -> None:
    if isinstance(step, Launch) and (arch := emulated_arch(device)):
        emulated_gpu(arch).run(step)
        return
    # The interpreter computes with numpy, which warns of the infinities in lanes that are masked later.
    with np.errstate(all="ignore"):
        step()
