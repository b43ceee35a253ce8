"""Matrix products with a weight in any format. Quantized weights are widened in registers, tile by tile."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from atomlike.ops import calls
from atomlike.ops.formats import MXFP4
from atomlike.ops.triton.cards import CardConfig, Tile, tile_for_rows
from atomlike.ops.triton.launch import Launch, Launchable, by_head, cdiv, cut_vectors, kernel, launch, padded
from atomlike.ops.triton.tiles import dot, load_f32, mask_if, row_at, store, tile_coords, tile_indices
from atomlike.ops.weights import Weight

# Up to this many rows, a product with a plain or a quantized weight is bound by reading the weight. Beyond
# that, torch's GEMM takes over.
SKINNY_ROWS = 64
QUANTIZED_ROWS = 512
_LEAST_SPLIT = 512  # the fewest inputs in one split of K


@triton.jit
def _columns(row_ptrs, start, WIDTH: tl.constexpr, COUNT: tl.constexpr):
    """COUNT values from `start` on, of the rows that begin at `row_ptrs` [N, 1]; zeros past WIDTH."""
    column = start + tl.arange(0, COUNT)[None, :]
    return (
        tl.load(row_ptrs + column)
        if WIDTH % COUNT == 0
        else tl.load(row_ptrs + column, column < WIDTH, other=0.0)
    )


@triton.jit
def weight_tile(w, scales, start, INPUTS: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr):
    """Inputs `start` to `start + K` of the weight rows that begin at `w` and `scales` [N, 1]."""
    N: tl.constexpr = w.shape[0]
    if w.dtype.element_ty == tl.uint8:
        pairs = _columns(w, start // 2, INPUTS // 2, K // 2).to(tl.uint16)
        codes = tl.interleave(pairs & 15, pairs >> 4)
        # An E2M1 code, moved into a float16's fields, is its value over 2^14.
        halves = ((codes & 7) << 9 | (codes & 8) << 12).to(tl.uint16).to(tl.float16, bitcast=True)
        values = halves.to(tl.float32) * 16384.0
    else:
        values = _columns(w, start, INPUTS, K)
    if scales is not None:
        GROUPS: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
        if GROUPS == 1 or GROUP % K == 0:
            scale = tl.load(scales + start // GROUP)
        elif K % GROUP == 0:
            scale = _columns(scales, start // GROUP, GROUPS, K // GROUP)
            scale = tl.broadcast_to(scale[:, :, None], (N, K // GROUP, GROUP)).reshape(N, K)
        else:
            scale = tl.load(scales + tl.minimum(start + tl.arange(0, K)[None, :], INPUTS - 1) // GROUP)
        if scale.dtype == tl.uint8:
            scale = (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True)
        values = values.to(tl.float32) * scale
    return values


@triton.jit
def product(x, live, w, w_row, scales, scales_row, features, first, last, INPUTS, GROUP, SCALED_DOT, K):
    """float32 [M, N]: the rows that begin at `x` [M, 1] by the weight's rows `features` [N], over inputs
    `first` to `last`. Rows that are not `live` give zeros."""
    w += features[:, None] * w_row
    if scales is not None:
        scales += features[:, None] * scales_row
    total = tl.full((x.shape[0], features.shape[0]), 0, tl.float32)
    for start in range(first, last, K):
        column = tl.multiple_of(start, K) + tl.arange(0, K)[None, :]
        inputs = tl.load(x + column, live if INPUTS % K == 0 else live & (column < INPUTS), other=0.0)
        if SCALED_DOT:
            pairs = _columns(w, start // 2, INPUTS // 2, K // 2)
            scale = _columns(scales, start // GROUP, INPUTS // GROUP, K // GROUP)
            kind: tl.constexpr = "bf16" if inputs.dtype.is_bf16() else "fp16"
            total = tl.dot_scaled(inputs, None, kind, pairs.T, scale, "e2m1", total)
        else:
            if scales is None and w.dtype.element_ty != inputs.dtype:
                inputs = inputs.to(tl.float32)
            total = dot(inputs, weight_tile(w, scales, start, INPUTS, GROUP, K).T, total)
    return total


def weight_args(weight: Weight) -> dict[str, Any]:
    """A weight's kernel arguments. `w_head` and `scales_head` are the strides between a stack's matrices."""
    args: dict[str, Any] = {"INPUTS": weight.k, "GROUP": weight.group}
    for name, tensor in (("w", weight.data), ("scales", weight.scale)):
        strides = (0, 0, 0) if tensor is None else (0, *tensor.stride())
        args |= {name: tensor, f"{name}_head": strides[-3], f"{name}_row": strides[-2]}
    return args


def product_args(x: Tensor, weight: Weight, card: CardConfig, tile: Tile) -> dict[str, Any]:
    """The weight's and the tile's arguments. K is reduced to what the weight has and the LDS holds."""
    mixed = weight.scale is None and weight.data.dtype != x.dtype
    depth_bytes = (tile.m + tile.n) * (4 if mixed else x.itemsize) * tile.stages
    k = min(tile.k, padded(weight.k, least=64))
    while k > 32 and k * depth_bytes > card.lds:
        k //= 2
    scaled_dot = card.scaled_dot and weight.format is MXFP4 and x.itemsize == 2
    return weight_args(weight) | {"SCALED_DOT": scaled_dot, "M": tile.m, "N": tile.n, "K": k}


@kernel
def linear(
    at, x, x_row, x_head, w, w_head, w_row, scales, scales_head, scales_row, bias, out, out_row, num_tokens,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, GROUP: tl.constexpr, SCALED_DOT: tl.constexpr,
    SPLITS: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
):  # fmt: skip
    """`out` is [T, parts, OUTPUTS]. A part is a head or, if SPLITS > 1, one split of the inputs (split-K)."""
    i, j, part = tile_coords(at)
    row, column, inside = tile_indices(i, j, num_tokens, OUTPUTS, M, N)
    SPAN: tl.constexpr = (INPUTS + SPLITS * K - 1) // (SPLITS * K) * K
    head, split = part // SPLITS, part % SPLITS
    w = row_at(row_at(w, head, w_head), j * N, w_row)
    if scales is not None:
        scales = row_at(row_at(scales, head, scales_head), j * N, scales_row)
    features = tl.minimum(tl.arange(0, N), OUTPUTS - 1 - j * N)
    total = product(
        row_at(x, row, x_row) + head * x_head, row < num_tokens, w, w_row, scales, scales_row, features,
        split * SPAN, tl.minimum(split * SPAN + SPAN, INPUTS), INPUTS, GROUP, SCALED_DOT, K,
    )  # fmt: skip
    if bias is not None:
        total += load_f32(bias + column, mask_if(split == 0, column < OUTPUTS))
    store(row_at(out, row, out_row) + part * OUTPUTS + column, total, inside)


@kernel
def sum_parts(
    at, parts, ids, ids_row, first, out, num_tokens,
    LOCAL_EXPERTS: tl.constexpr, PARTS: tl.constexpr, WIDTH: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    """Sum [T, PARTS, WIDTH] over its parts, in order. With `ids`, skip those of other ranks' experts."""
    i, j, _ = tile_coords(at)
    row, column, inside = tile_indices(i, j, num_tokens, WIDTH, M, N)
    total = tl.full((M, N), 0, tl.float32)
    for part in tl.static_range(PARTS):
        written = inside
        if ids is not None:
            expert = tl.load(ids + row * ids_row + part, row < num_tokens) - first
            written &= (expert >= 0) & (expert < LOCAL_EXPERTS)
        total += load_f32(row_at(parts, row * PARTS + part, WIDTH) + column, written)
    store(row_at(out, row, WIDTH) + column, total, inside)


def summed(
    parts: Tensor, out: Tensor, card: CardConfig, ids: Tensor | None = None, local: range = range(0)
) -> Launch:
    num_tokens, count, width = parts.shape
    tile = cut_vectors(card, width)
    return launch(
        sum_parts, (cdiv(num_tokens, tile.m), cdiv(width, tile.n)), tile,
        parts=parts, ids=ids, first=local.start, out=out, num_tokens=num_tokens,
        LOCAL_EXPERTS=len(local), PARTS=count, WIDTH=width, M=tile.m, N=tile.n,
    )  # fmt: skip


def _tiled(x: Tensor, weight: Weight, bias: Tensor | None, out: Tensor, card: CardConfig) -> list[Launchable]:
    num_tokens, num_heads, _ = x.shape
    tile, splits = tile_for_rows(card.linear, num_tokens), 1
    if tile.m <= SKINNY_ROWS:
        # Every compute unit should read part of the weight, so narrow the tiles first and then split K.
        while tile.n > 16 and num_heads * cdiv(weight.n, tile.n) < card.units:
            tile = replace(tile, n=tile.n // 2, k=tile.k * 2)
        if out.dim() == 2:
            splits = max(
                1, min(card.units // cdiv(weight.n, tile.n), card.k_splits, weight.k // _LEAST_SPLIT)
            )
    parts = out if splits == 1 else out.new_empty(num_tokens, splits, weight.n, dtype=torch.float32)
    main = launch(
        linear, (cdiv(num_tokens, tile.m), cdiv(weight.n, tile.n), num_heads * splits), tile,
        x=x, bias=bias, out=parts, num_tokens=num_tokens, OUTPUTS=weight.n, SPLITS=splits,
        **product_args(x, weight, card, tile),
    )  # fmt: skip
    return [main] if splits == 1 else [main, summed(parts, out, card)]


def _gemm(x: Tensor, matrix: Tensor, bias: Tensor | None, out: Tensor) -> None:
    if bias is None:
        torch.mm(x, matrix.T, out=out)
    else:
        torch.addmm(bias.to(x.dtype), x, matrix.T, out=out)


def linear_launches(call: calls.Linear, card: CardConfig) -> list[Launchable]:
    x, weight, out = call.x, call.weight, call.out
    if out.dtype == x.dtype == weight.data.dtype and len(x) > SKINNY_ROWS:
        return [partial(_gemm, x, weight.data, call.bias, out)]
    if out.dtype == x.dtype and weight.scale is not None and len(x) > QUANTIZED_ROWS:
        matrix = out.new_empty(weight.n, weight.k)
        return [_widened(weight, None, 0, 1.0, matrix, card), partial(_gemm, x, matrix, call.bias, out)]
    return _tiled(by_head(x), weight, call.bias, out, card)


def head_linear_launches(call: calls.HeadLinear, card: CardConfig) -> list[Launchable]:
    return _tiled(call.x, call.weight, None, call.out, card)


@kernel
def embed(
    at, ids, first, w, w_row, scales, scales_row, scale, out, num_tokens,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, GROUP: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    """Dequantize rows `ids - first` of a weight, or all of its rows if `ids` is None."""
    i, j, _ = tile_coords(at)
    row, column, inside = tile_indices(i, j, num_tokens, INPUTS, M, N)
    source = row if ids is None else tl.load(ids + row, row < num_tokens, other=0) - first
    local = (source >= 0) & (source < OUTPUTS)
    source = tl.where(local, source, 0)
    if scales is not None:
        scales = row_at(scales, source, scales_row)
    values = weight_tile(row_at(w, source, w_row), scales, j * N, INPUTS, GROUP, N).to(tl.float32)
    store(row_at(out, row, INPUTS) + column, tl.where(local, values * scale, 0.0), inside)


def _widened(
    weight: Weight, ids: Tensor | None, first: int, scale: float, out: Tensor, card: CardConfig
) -> Launch:
    tile = cut_vectors(card, weight.k)
    return launch(
        embed, (cdiv(len(out), tile.m), cdiv(weight.k, tile.n)), tile,
        ids=ids, first=first, scale=scale, out=out, num_tokens=len(out), OUTPUTS=weight.n, M=tile.m, N=tile.n,
        **weight_args(weight),
    )  # fmt: skip


def embed_launches(call: calls.Embed, card: CardConfig) -> list[Launchable]:
    return [_widened(call.weight, call.ids, call.first, float(call.scale), call.out, card)]
