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
from atomlike.ops.triton.weight_tiles import (
    DATA,
    ROW_SCALE,
    SCALE,
    columns,
    gathers,
    row_pointers,
    weight_args,
    weight_tile,
)
from atomlike.ops.weights import Weight

# Up to this many rows, a product with a plain or a quantized weight is bound by reading the weight. Beyond
# that, torch's GEMM takes over.
SKINNY_ROWS = 64
QUANTIZED_ROWS = 512
_LEAST_SPLIT = 512  # the fewest inputs in one split of K
_GATHERED = 4096  # the most weights in a tile where each has to fetch a scale of its own


@triton.jit
def product(x, live, weight, rows, first, last, FORMAT: tl.constexpr, SCALED_DOT, K):
    """float32 [M, N]: the rows that begin at `x` [M, 1] by the weight's `rows`, over inputs `first` to
    `last`. Rows that are not `live` give zeros."""
    INPUTS: tl.constexpr = FORMAT[0]
    GROUP: tl.constexpr = FORMAT[1]
    total = tl.full((x.shape[0], rows[2].shape[0]), 0, tl.float32)
    for start in range(first, last, K):
        column = tl.multiple_of(start, K) + tl.arange(0, K)[None, :]
        inputs = tl.load(x + column, live if INPUTS % K == 0 else live & (column < INPUTS), other=0.0)
        if SCALED_DOT:
            pairs = columns(row_pointers(weight[DATA], rows), start // 2, INPUTS // 2, K // 2)
            scale = columns(row_pointers(weight[SCALE], rows), start // GROUP, INPUTS // GROUP, K // GROUP)
            kind: tl.constexpr = "bf16" if inputs.dtype.is_bf16() else "fp16"
            total = tl.dot_scaled(inputs, None, kind, pairs.T, scale, "e2m1", total)
        else:
            values = weight_tile(weight, rows, start, FORMAT, K)
            if weight[SCALE][0] is None and values.dtype != inputs.dtype:
                inputs = inputs.to(tl.float32)
            total = dot(inputs, values.T, total)
    if weight[ROW_SCALE][0] is not None:
        total *= tl.load(row_pointers(weight[ROW_SCALE], rows)).T
    return total


def product_args(x: Tensor, weight: Weight, card: CardConfig, tile: Tile) -> dict[str, Any]:
    """The weight's and the tile's arguments. K is reduced to what the weight has and the LDS holds."""
    mixed = not weight.format.is_quantized and weight.data.dtype != x.dtype
    depth_bytes = (tile.m + tile.n) * (4 if mixed else x.itemsize) * tile.stages
    k = min(tile.k, padded(weight.k, least=64))
    while k > 32 and (k * depth_bytes > card.lds or (gathers(weight) and k * tile.n > _GATHERED)):
        k //= 2
    scaled_dot = card.scaled_dot and weight.format is MXFP4 and x.itemsize == 2
    return weight_args(weight) | {"SCALED_DOT": scaled_dot, "M": tile.m, "N": tile.n, "K": k}


@kernel
def linear(
    at, x, x_row, x_head, weight, bias, out, out_row, num_tokens,
    OUTPUTS: tl.constexpr, FORMAT: tl.constexpr, SCALED_DOT: tl.constexpr,
    SPLITS: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
):  # fmt: skip
    """`out` is [T, parts, OUTPUTS]. A part is a head or, if SPLITS > 1, one split of the inputs (split-K)."""
    i, j, part = tile_coords(at)
    row, column, inside = tile_indices(i, j, num_tokens, OUTPUTS, M, N)
    INPUTS: tl.constexpr = FORMAT[0]
    SPAN: tl.constexpr = (INPUTS + SPLITS * K - 1) // (SPLITS * K) * K
    head, split = part // SPLITS, part % SPLITS
    features = tl.minimum(tl.arange(0, N), OUTPUTS - 1 - j * N)
    total = product(
        row_at(x, row, x_row) + head * x_head, row < num_tokens, weight, (head, j * N, features[:, None]),
        split * SPAN, tl.minimum(split * SPAN + SPAN, INPUTS), FORMAT, SCALED_DOT, K,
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
    if out.dtype == x.dtype and weight.format.is_quantized and len(x) > QUANTIZED_ROWS:
        matrix = out.new_empty(weight.n, weight.k)
        return [_widened(weight, None, 0, 1.0, matrix, card), partial(_gemm, x, matrix, call.bias, out)]
    return _tiled(by_head(x), weight, call.bias, out, card)


def head_linear_launches(call: calls.HeadLinear, card: CardConfig) -> list[Launchable]:
    return _tiled(call.x, call.weight, None, call.out, card)


@kernel
def embed(
    at, ids, first, weight, scale, out, num_tokens,
    OUTPUTS: tl.constexpr, FORMAT: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    """Dequantize rows `ids - first` of a weight, or all of its rows if `ids` is None."""
    INPUTS: tl.constexpr = FORMAT[0]
    i, j, _ = tile_coords(at)
    row, column, inside = tile_indices(i, j, num_tokens, INPUTS, M, N)
    source = row if ids is None else tl.load(ids + row, row < num_tokens, other=0) - first
    local = (source >= 0) & (source < OUTPUTS)
    rows = (0, tl.where(local, source, 0), 0)
    values = weight_tile(weight, rows, j * N, FORMAT, N).to(tl.float32)
    if weight[ROW_SCALE][0] is not None:
        values *= tl.load(row_pointers(weight[ROW_SCALE], rows))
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
