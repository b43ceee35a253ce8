"""Rounds weights for `--quantization w8a8` and `int4`. csrc/quantize.cpp searches for the scales."""

import functools
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from atomlike import machine
from atomlike.errors import ConfigError
from atomlike.ops.cpu import CpuBackend
from atomlike.ops.formats import INT4, WeightFormat
from atomlike.ops.weights import Weight

GROUP = 64


@dataclass(eq=False)
class _Quantize:
    name: ClassVar = "quantize"
    writes: ClassVar = ("codes", "scale", "zeros")
    values: Tensor
    codes: Tensor
    scale: Tensor
    zeros: Tensor | None


@functools.cache
def _backend() -> CpuBackend:
    return CpuBackend(machine.usable_cores())


def quantize_searched(values: Tensor, format: WeightFormat) -> Weight:
    """Rounds [n, k] to INT8, or to INT4 with zero points. Every CPU gives the same result."""
    (n, k), device = values.shape, values.device
    if k % format.values_per_item:
        raise ConfigError(f"{format} needs an even number of inputs, but a matrix is {[n, k]}")
    codes = torch.empty(n, k // format.values_per_item, dtype=format.dtype, device=device)
    scale = torch.empty(n, -(-k // GROUP), dtype=torch.bfloat16, device=device)
    zeros = torch.empty_like(scale, dtype=torch.uint8) if format is INT4 else None
    if not values.is_meta:
        rows = values if values.stride(-1) == 1 else values.contiguous()
        _backend().thread_pool.run_one(_Quantize(rows, codes, scale, zeros))
    return Weight(format, codes, n, k, scale, GROUP, zeros, int8_inputs=True)
