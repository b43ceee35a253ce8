"""Rounds weights for `--quantization w8a8` and `int4`. csrc/quantize.cpp searches for the scales."""

import functools
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from atomlike import envs
from atomlike.errors import ConfigError
from atomlike.ops.cpu import CpuBackend
from atomlike.ops.cpu.layout import INPUT_GROUPS
from atomlike.ops.formats import INT4_COMPACT, INT8, WeightFormat
from atomlike.ops.weights import Weight

# Weights share a scale where activations do, so that a group's products are summed as integers. Four bits
# need the smaller groups: with 64 inputs to a scale, perplexity is worse than with q4_0.
GROUPS = {format: INPUT_GROUPS[format.bits] for format in (INT8, INT4_COMPACT)}


@dataclass(eq=False)
class _Quantize:
    name: ClassVar = "quantize"
    writes: ClassVar = ("codes", "scale")
    values: Tensor
    codes: Tensor
    scale: Tensor
    group: int


_num_threads = 1


def set_num_threads(threads: int) -> None:
    """Weights are rounded on the CPU whichever device will hold them, so this is a setting of the process."""
    global _num_threads
    _num_threads = threads


@functools.lru_cache(maxsize=1)
def _backend(threads: int, isa: str) -> CpuBackend:
    return CpuBackend(threads, isa)


def quantize_searched(values: Tensor, format: WeightFormat) -> Weight:
    """Rounds [n, k] to INT8 or INT4_COMPACT. Every CPU gives the same result."""
    (n, k), device, group = values.shape, values.device, GROUPS[format]
    if k % format.values_per_item:
        raise ConfigError(f"{format} needs an even number of inputs, but a matrix is {[n, k]}")
    codes = torch.empty(n, k // format.values_per_item, dtype=format.dtype, device=device)
    scale = torch.empty(n, -(-k // group), dtype=torch.bfloat16, device=device)
    if not values.is_meta:
        rows = values if values.stride(-1) == 1 else values.contiguous()
        pool = _backend(_num_threads, envs.CPU_ISA.get()).thread_pool
        pool.run_one(_Quantize(rows, codes, scale, group))
    return Weight(format, codes, n, k, scale, group, int8_inputs=True)
