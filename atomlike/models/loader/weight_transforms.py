"""Slices, joins and quantizes weights of any format, before they are packed.

A weight is [n, k]: it has a row for each of its n outputs and a column for each of its k inputs.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from atomlike.layers.linear import LinearLayer
from atomlike.ops.weights import Weight, quantize

Rows = slice | Tensor
# With this many values at a time, the float32 copies stay in the CPU's cache and add nothing to peak memory.
_QUANTIZED_AT_ONCE = 1 << 18


def is_mxfp4(weight: Weight) -> bool:
    return weight.data.dtype == torch.uint8


def format_of(weight: Weight) -> tuple[torch.dtype, int]:
    return weight.data.dtype, weight.group


def take_rows(weight: Weight, index: Rows) -> Weight:
    data = weight.data[index]
    return replace(
        weight, data=data, n=len(data), scale=None if weight.scale is None else weight.scale[index]
    )


def take_columns(weight: Weight, columns: slice, dtype: torch.dtype) -> Weight:
    """Slices the inputs without changing any value. A cut inside an MXFP4 group dequantizes to `dtype`."""
    start, stop, group = columns.start, columns.stop, weight.group
    if (start, stop) == (0, weight.k):
        return weight
    if weight.scale is None:
        return Weight.plain(weight.data[:, columns])
    if is_mxfp4(weight):
        if start % group or stop % group:
            return Weight.plain(weight.dense()[:, columns].to(dtype))
        data, scale = weight.data[:, start // 2 : stop // 2], weight.scale[:, start // group : stop // group]
        return Weight(data, weight.n, stop - start, scale, group)
    # If the slice starts inside a group, smaller groups with repeated scales give the same values.
    finer = stop - start if start // group == (stop - 1) // group else math.gcd(group, start)
    scale = weight.scale[:, torch.arange(start, stop, finer) // group]
    return Weight(weight.data[:, columns], weight.n, stop - start, scale, finer)


def take_outputs(linear: LinearLayer, index: Rows) -> LinearLayer:
    """Slices the rows of a projection's weight and bias."""
    return LinearLayer(take_rows(linear.weight, index), None if linear.bias is None else linear.bias[index])


def select_expert(stack: LinearLayer, index: int) -> LinearLayer:
    return LinearLayer(stack.weight.select(index), None if stack.bias is None else stack.bias[index])


def concat_into(whole: LinearLayer, parts: Sequence[LinearLayer]) -> None:
    """Copies the rows of `parts` into `whole`, one part after another. All must have the same format."""
    start = 0
    for part in parts:
        target = take_outputs(whole, slice(start, start + part.weight.n))
        start += part.weight.n
        pairs = (
            (target.weight.data, part.weight.data),
            (target.weight.scale, part.weight.scale),
            (target.bias, part.bias),
        )
        for destination, values in pairs:
            if destination is not None and values is not None:
                destination.copy_(values)


def pad_rows(weight: Weight, n: int) -> Weight:
    """Appends rows of zeros until there are `n` rows."""

    def padded(values: Tensor) -> Tensor:
        return torch.cat((values, values.new_zeros(n - weight.n, values.shape[1])))

    if n == weight.n:
        return weight
    return replace(
        weight, data=padded(weight.data), n=n, scale=None if weight.scale is None else padded(weight.scale)
    )


def as_stack(weight: Weight, count: int) -> Weight:
    """Views [count * n, k] as [count, n, k]."""
    scale = None if weight.scale is None else weight.scale.unflatten(0, (count, -1))
    return replace(weight, data=weight.data.unflatten(0, (count, -1)), n=weight.n // count, scale=scale)


def quantize_per_row(values: Tensor, dtype: torch.dtype) -> Weight:
    """Uses one scale for each row, because finer groups cost time and barely lower the error."""
    n, k = values.shape
    data = values.new_empty(n, k, dtype=dtype)
    scale = values.new_empty(n, 1, dtype=torch.float32)
    step = max(_QUANTIZED_AT_ONCE // k, 1)
    for row in range(0, 0 if values.is_meta else n, step):
        part = quantize(values[row : row + step], dtype, k)
        assert part.scale is not None
        data[row : row + step], scale[row : row + step] = part.data, part.scale
    return Weight(data, n, k, scale, k)
