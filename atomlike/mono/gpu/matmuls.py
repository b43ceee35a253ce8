"""Stages for the ops that multiply by weights. Each gives every workgroup an equal share of the bytes."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from atomlike.mono.gpu import matmul_tiles as tiles
from atomlike.mono.gpu.stage import LiveRows, Stage, block, grid, reads, storage, writes
from atomlike.mono.gpu.target import WAVES, Target
from atomlike.ops import calls
from atomlike.ops.formats import MXFP4
from atomlike.ops.triton.compiler import triton_release
from atomlike.ops.triton.launch import by_head, cdiv, padded
from atomlike.ops.triton.weight_tiles import gathers, weight_args
from atomlike.ops.weights import Weight

_DOT = 16  # the least that a matrix instruction takes along each axis
_SUMS = 16384  # most partial sums in a workgroup: 32 registers a thread
_PLAIN = (None, 0.0, 0.0)  # ACTIVATION for none


def _scales_in_hardware(target: Target) -> bool:
    """Triton 3.6 refuses scales with a batch axis, and 3.9 is the first release known to compile them."""
    return target.card.scaled_dot and triton_release() >= (3, 9)


def _decoding(target: Target, x: Tensor, weight: Weight) -> str:
    """How the weights are dequantized: "by part" scales a part's sums, and "each" scales every weight."""
    if not weight.format.is_quantized:
        return "plain"
    if weight.format is MXFP4:
        return "in hardware" if _scales_in_hardware(target) and x.itemsize == 2 else "each"
    whole_parts = weight.group >= weight.k or weight.group % (_DOT * weight.format.values_per_item) == 0
    return "by part" if whole_parts else "each"


def _tile(target: Target, x: Tensor, weight: Weight, rows: int, columns: int) -> tuple[int, int, int, str]:
    """The kernel's TILE, for `rows` rows and a workgroup's share of `columns` output columns."""
    if gathers(weight):  # a larger tile spills registers
        return _DOT, WAVES, _DOT, "each"
    decoding = _decoding(target, x, weight)
    least = _DOT * weight.format.values_per_item
    n = min(padded(columns, _DOT), target.columns)
    mixed = decoding == "plain" and weight.data.dtype != x.dtype
    fit = target.operand_bytes // ((rows + n) * (4 if mixed else x.itemsize))
    depth = min(padded(fit + 1) // 2, padded(weight.k))
    k = max(depth // WAVES, least)
    if decoding == "by part" and weight.group < weight.k:
        k = math.gcd(k, weight.group)
    return n, max(min(depth // k, max(_SUMS // (rows * n), WAVES)), 1), k, decoding


def _operands(weight: Weight, bias: Tensor | None, activation: calls.Activation | None) -> dict[str, Any]:
    return weight_args(weight) | {
        "bias": (bias, 0 if bias is None or bias.dim() == 1 else bias.stride(0)),
        "OUTPUTS": weight.n,
        "ACTIVATION": (activation.kind, float(activation.a), float(activation.b)) if activation else _PLAIN,
    }


def fuses(first: calls.Call, second: calls.Call) -> bool:
    """Whether `second` activates the two halves of the product `first`, and can be done in its stage."""
    if not (isinstance(first, calls.Linear) and isinstance(second, calls.Activate)):
        return False

    def layout(tensor: Tensor) -> tuple[object, ...]:
        return storage(tensor), tensor.storage_offset(), tensor.shape, tensor.stride()

    halves = [layout(half) for half in first.out.chunk(2, dim=1)]
    # The recorder frees the product's input once the product is done, and may have given that memory to the
    # activation's output. A fused stage would then overwrite its own input.
    return halves == [layout(second.gate), layout(second.up)] and storage(second.out) != storage(first.x)


def linear(
    target: Target, call: calls.Linear | calls.HeadLinear, activate: calls.Activate | None = None
) -> list[Stage]:
    x, out, rows = by_head(call.x), by_head(call.out), padded(len(call.x), _DOT)
    num_heads, halves = x.shape[1], 2 if activate else 1
    width, step = call.weight.n // halves, tiles.COLUMN_STEP.value
    share = cdiv(width, max(target.workgroups // num_heads, 1) * step) * step
    head, index, _ = grid(num_heads, cdiv(width, share)).T
    first, end = index * share, np.minimum((index + 1) * share, width)
    bias = call.bias if isinstance(call, calls.Linear) else None
    arguments = {
        "num_tokens": LiveRows(), "x": x, "x_row": x.stride(0), "x_head": x.stride(1) if num_heads > 1 else 0,
        "out": out, "gated": activate.out if activate else None,
        "NUM_HEADS": num_heads, "ROWS": rows, "TILE": _tile(target, x, call.weight, rows, share * halves),
        **_operands(call.weight, bias, activate.activation if activate else None),
    }  # fmt: skip
    accesses = reads(x, None, block(head)) + writes(out, None, block(head), (first, end))
    if activate:
        accesses += writes(out, None, None, (first + width, end + width))
        accesses += writes(activate.out, None, (first, end))
    name = f"{call.name}+{activate.name}" if activate else call.name
    return [Stage(name, tiles.linear, arguments, np.column_stack((head, first, end)), accesses)]


def experts(target: Target, call: calls.FusedMoE) -> list[Stage]:
    (num_tokens, top_k), num_local, width = call.ids.shape, len(call.down.data), call.down.n
    intermediate = target.scratch("intermediate", call.x, num_tokens, top_k, call.down.k)
    results = target.scratch("results", call.x, num_tokens, top_k, width, dtype=torch.float32)
    routing = {
        "ids": call.ids, "ids_row": call.ids.stride(0), "first_expert": call.first, "num_local": num_local,
        "top_k": top_k, "TOP_K_PADDED": padded(top_k),
    }  # fmt: skip
    stages = []
    for name, x, weight, bias, out, activation in (
        ("experts.up", call.x, call.gate_up, call.gate_up_bias, intermediate, call.activation),
        ("experts.down", intermediate, call.down, call.down_bias, results, None),
    ):
        arguments = {
            "num_workgroups": target.workgroups, "num_tokens": LiveRows(), "out": out,
            "x": x, "x_row": x.stride(0), "x_pair": x.stride(1) if x is intermediate else 0,
            "ROWS": padded(num_tokens, _DOT), "EXPERTS": padded(num_local, 64),
            "TILE": _tile(target, x, weight, tiles.EXPERT_ROWS.value, weight.n),
            **routing, **_operands(weight, bias, activation),
        }  # fmt: skip
        accesses = reads(x) + reads(call.ids) + writes(out, scattered=True)
        stages.append(Stage(name, tiles.experts, arguments, grid(target.workgroups), accesses))

    n = min(padded(width), target.card.elements // 2)
    coords = grid(num_tokens, cdiv(width, n))
    row, columns = block(coords[:, 0]), block(coords[:, 1], n)
    arguments = {
        "results": results, "weights": call.weights, "weights_row": call.weights.stride(0),
        "out": call.out, "WIDTH": width, "N": n, **routing,
    }  # fmt: skip
    accesses = reads(results, row, None, columns) + reads(call.ids, row) + reads(call.weights, row)
    accesses += writes(call.out, row, columns)
    return [*stages, Stage("experts.combine", tiles.combine, arguments, coords, accesses, coords[:, 0])]
