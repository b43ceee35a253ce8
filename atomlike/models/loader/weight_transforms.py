"""Slices, joins and quantizes weights of any format, before they are packed.

A weight is [n, k]: it has a row for each of its n outputs and a column for each of its k inputs.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from atomlike.layers.linear import LinearLayer
from atomlike.ops.formats import WeightFormat
from atomlike.ops.weights import Weight, quantize

Rows = slice | Tensor
# With this many values at a time, the float32 copies stay in the CPU's cache and add nothing to peak memory.
_QUANTIZED_AT_ONCE = 1 << 18


def format_of(weight: Weight) -> Hashable:
    """Weights can be joined or stacked if they agree in this."""
    dtypes = tuple((name, tensor.dtype) for name, tensor in weight.named_tensors.items())
    return weight.format, weight.group, weight.int8_inputs, dtypes


def take_rows(weight: Weight, index: Rows) -> Weight:
    return weight.map_rows(lambda rows: rows[index])


def take_columns(weight: Weight, columns: slice, dtype: torch.dtype) -> Weight:
    """Slices the inputs without changing any value. A cut that a format cannot hold dequantizes to `dtype`."""
    start, stop, group, format = columns.start, columns.stop, weight.group, weight.format
    if (start, stop) == (0, weight.k):
        return weight
    if not format.is_quantized:
        return Weight.plain(weight.data[:, columns])
    unit = format.group or format.values_per_item
    if start % unit or stop % unit:
        return Weight.plain(weight.dense()[:, columns].to(dtype))
    data = weight.data[:, start // format.values_per_item : stop // format.values_per_item]
    if weight.g_idx is not None:
        return replace(weight, data=data, k=stop - start, g_idx=weight.g_idx[columns])
    # If the slice starts inside a group, smaller groups with repeated scales give the same values.
    finer = stop - start if start // group == (stop - 1) // group else math.gcd(group, start)
    groups = torch.arange(start, stop, finer) // group
    scale, zeros = (None if each is None else each[:, groups] for each in (weight.scale, weight.zeros))
    return replace(weight, data=data, k=stop - start, scale=scale, zeros=zeros, group=finer)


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
        target.weight.copy_from(part.weight)
        if target.bias is not None and part.bias is not None:
            target.bias.copy_(part.bias)


def pad_rows(weight: Weight, n: int) -> Weight:
    """Appends rows of zeros until there are `n` rows."""
    if n == weight.n:
        return weight
    return weight.map_rows(lambda rows: torch.cat((rows, rows.new_zeros(n - weight.n, rows.shape[1]))))


def as_stack(weight: Weight, count: int) -> Weight:
    """Views [count * n, k] as [count, n, k]."""
    stack = weight.map_rows(lambda rows: rows.unflatten(0, (count, -1)))
    return stack if weight.g_idx is None else replace(stack, g_idx=weight.g_idx.expand(count, -1))


def quantize_per_row(values: Tensor, format: WeightFormat) -> Weight:
    """Uses one scale for each row, because finer groups cost time and barely lower the error."""
    n, k = values.shape
    data = values.new_empty(n, k, dtype=format.dtype)
    scale = values.new_empty(n, 1, dtype=torch.float32)
    step = max(_QUANTIZED_AT_ONCE // k, 1)
    for row in range(0, 0 if values.is_meta else n, step):
        part = quantize(values[row : row + step], format, k)
        assert part.scale is not None
        data[row : row + step], scale[row : row + step] = part.data, part.scale
    return Weight(format, data, n, k, scale, k)
