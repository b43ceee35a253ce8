"""The step between two sublayers of a model with hyper-connections, as two launches.

The first adds the earlier sublayer's output to the streams, and projects them while they are in registers.
The projection has only a few outputs, so workgroups split its inputs and leave partial sums. The second
launch adds those up in a fixed order, and makes the next sublayer's input and its mixing from them.
"""

import torch
import triton
import triton.language as tl

from atomlike.ops import calls
from atomlike.ops.triton.cards import CardConfig
from atomlike.ops.triton.launch import Launch, Launchable, cdiv, kernel, launch, padded, whole_vectors
from atomlike.ops.triton.tiles import (
    INF,
    dot,
    inverse_rms,
    load_f32,
    row_at,
    store,
    tile_coords,
    tile_indices,
)
from atomlike.ops.weights import FEW_ROWS

_TILES_PER_UNIT = 4  # in a step of many rows, so that the last tiles leave little of the card idle
_FEW_SPLITS = 16  # how many splits a step of many rows adds up at a time
_MIXED_ROWS = 8  # in a tile that computes the mixing, in a step of many rows


@triton.jit
def _project(values, weights, total):
    """`values` @ `weights` + `total`, where `weights` is float32."""
    if values.dtype.is_bf16():  # two products keep 16 bits of a weight, in an eighth of float32's time
        high = weights.to(tl.bfloat16)
        total = dot(values, weights - high.to(tl.float32), dot(values, high, total))
    else:
        total = dot(values.to(tl.float32), weights, total)
    return total


@kernel
def update_streams(
    at, streams, streams_row, x, x_row, mixing, mixing_row, projection, total, sums, splits, num_tokens,
    COUNT: tl.constexpr, GIVEN: tl.constexpr, WIDTH: tl.constexpr, OUTPUTS: tl.constexpr,
    S: tl.constexpr, M: tl.constexpr, N: tl.constexpr, P: tl.constexpr,
):  # fmt: skip
    """A tile is M rows of one split of the columns, in all COUNT streams, of which `streams` has GIVEN.

    `sums` is [T, splits, OUTPUTS + 1]: the projection, and then the sum of squares. S and P are COUNT and
    OUTPUTS, padded.
    """
    i, split, _ = tile_coords(at)
    stream, row = tl.arange(0, S)[:, None, None], i * M + tl.arange(0, M)[None, :, None]
    output, live = tl.arange(0, P)[None, None, :], row < num_tokens
    span = ((WIDTH + N - 1) // N + splits - 1) // splits * N
    projected, squares = tl.full((S, M, P), 0, tl.float32), tl.full((S, M, N), 0, tl.float32)
    for start in range(split * span, tl.minimum((split + 1) * span, WIDTH), N):
        column = tl.multiple_of(start, N) + tl.arange(0, N)[None, None, :]
        inside, old = live & (column < WIDTH), row_at(streams, row, streams_row) + column
        if x is None:
            values = load_f32(old + stream % GIVEN * WIDTH, inside & (stream < COUNT))
        else:
            shares, real = row_at(mixing, row, mixing_row) + stream, live & (stream < COUNT)
            values = load_f32(shares, real) * load_f32(row_at(x, row, x_row) + column, inside)
            for source in tl.static_range(COUNT):
                values += load_f32(shares + (1 + source) * COUNT, real) * load_f32(
                    old + source * WIDTH, inside
                )
        store(row_at(total, row, COUNT * WIDTH) + stream * WIDTH + column, values, inside & (stream < COUNT))
        values = values.to(total.dtype.element_ty)
        squares += values.to(tl.float32) * values.to(tl.float32)
        feature = tl.multiple_of(start, N) + tl.arange(0, N)[None, :, None]
        present = (stream < COUNT) & (feature < WIDTH) & (output < OUTPUTS)
        weights = load_f32(projection + (output * COUNT + stream) * WIDTH + feature, present)
        projected = _project(values, weights, projected)
    place = row_at(sums, row * splits + split, OUTPUTS + 1)
    tl.store(place + output, tl.sum(projected, 0, keep_dims=True), live & (output < OUTPUTS))
    tl.store(place + OUTPUTS, tl.sum(tl.sum(squares, 2, keep_dims=True), 0, keep_dims=True), live)


@triton.jit
def _summed(sums, splits, row, index, mask, OUTPUTS, SPLITS):
    """Elements `index` [1, K] of the rows [M, 1] of `sums`, added up over the splits, SPLITS at a time."""
    total = tl.full((SPLITS, row.shape[0], index.shape[1]), 0, tl.float32)
    for first in range(0, splits, SPLITS):
        split = first + tl.arange(0, SPLITS)[:, None, None]
        place = row_at(sums, row[None] * splits + split, OUTPUTS + 1) + index[None]
        total += load_f32(place, mask[None] & (split < splits))
    return tl.sum(total, 0)


@triton.jit
def _pick(values, index, wanted):
    """The column [M, 1] of `values` at which `index` [1, K] is `wanted`."""
    return tl.sum(tl.where(index == wanted, values, 0.0), 1, keep_dims=True)


@triton.jit
def _logits(sums, splits, scale, base, eps, row, index, mask, COUNT, WIDTH, OUTPUTS, SPLITS):
    """Outputs `index` [1, K] of the normalized projection, scaled and shifted."""
    last = tl.full((1, 1), OUTPUTS, tl.int32)
    squares = _summed(
        sums, splits, row, last, tl.max(mask.to(tl.int32), 1, keep_dims=True) > 0, OUTPUTS, SPLITS
    )
    projected = _summed(sums, splits, row, index, mask, OUTPUTS, SPLITS)
    projected *= tl.rsqrt(squares / (COUNT * WIDTH) + eps)
    gain = load_f32(scale + tl.minimum(index // COUNT, 2), index < OUTPUTS)
    return projected * gain + load_f32(base + index, index < OUTPUTS)


@triton.jit
def _sinkhorn(logits, real, mix_eps, ITERATIONS: tl.constexpr):
    """Make the `real` part of each matrix [M, S, S] nearly doubly stochastic."""
    logits = tl.where(real, logits, -INF)
    matrix = tl.exp(logits - tl.max(logits, 2, keep_dims=True))
    matrix = tl.where(real, matrix / tl.sum(matrix, 2, keep_dims=True) + mix_eps, 0.0)
    matrix /= tl.sum(matrix, 1, keep_dims=True) + mix_eps
    for _ in range(ITERATIONS - 1):
        matrix /= tl.sum(matrix, 2, keep_dims=True) + mix_eps
        matrix /= tl.sum(matrix, 1, keep_dims=True) + mix_eps
    return matrix


@kernel
def read_streams(
    at, total, sums, splits, scale, base, mix_eps, weight, eps, out, next_mixing, num_tokens,
    COUNT: tl.constexpr, WIDTH: tl.constexpr, OUTPUTS: tl.constexpr, ITERATIONS: tl.constexpr,
    S: tl.constexpr, SPLITS: tl.constexpr, M: tl.constexpr, N: tl.constexpr, R: tl.constexpr,
):  # fmt: skip
    """Tiles (i, 0) make M rows of the next sublayer's input. Tiles (i, 1) make R rows of its mixing, which
    is not needed until that sublayer has ended."""
    i, mixes, _ = tile_coords(at)
    stream = tl.arange(0, S)[None, :]
    if mixes == 0:
        row, column, inside = tile_indices(i, 0, num_tokens, WIDTH, M, N)
        real = (row < num_tokens) & (stream < COUNT)
        logits = _logits(sums, splits, scale, base, eps, row, stream, real, COUNT, WIDTH, OUTPUTS, SPLITS)
        pre, values = tl.sigmoid(logits) + mix_eps, tl.full((M, N), 0, tl.float32)
        for source in tl.static_range(COUNT):
            place = row_at(total, row, COUNT * WIDTH) + source * WIDTH + column
            values += _pick(pre, stream, source) * load_f32(place, inside)
        values *= inverse_rms(values, eps, WIDTH)
        store(row_at(out, row, WIDTH) + column, values * load_f32(weight + column, column < WIDTH), inside)
    elif next_mixing is not None:  # noqa: SIM102 (this test is made at compile time)
        if i * R < num_tokens:
            _write_mixing(
                i * R + tl.arange(0, R)[:, None], sums, splits, scale, base, mix_eps, eps, next_mixing,
                num_tokens, COUNT, WIDTH, OUTPUTS, ITERATIONS, S, SPLITS,
            )  # fmt: skip


@triton.jit
def _write_mixing(
    row, sums, splits, scale, base, mix_eps, eps, out, num_tokens,
    COUNT: tl.constexpr, WIDTH: tl.constexpr, OUTPUTS: tl.constexpr, ITERATIONS: tl.constexpr,
    S: tl.constexpr, SPLITS: tl.constexpr,
):  # fmt: skip
    R: tl.constexpr = row.shape[0]
    out = row_at(out, row, OUTPUTS - COUNT)
    stream = tl.arange(0, S)[None, :]
    real = (row < num_tokens) & (stream < COUNT)
    post = _logits(sums, splits, scale, base, eps, row, COUNT + stream, real, COUNT, WIDTH, OUTPUTS, SPLITS)
    tl.store(out + stream, 2 * tl.sigmoid(post), real)

    padded_cell = tl.arange(0, S * S)[None, :]
    cell = COUNT + padded_cell // S * COUNT + padded_cell % S
    cells = (row < num_tokens) & (padded_cell // S < COUNT) & (padded_cell % S < COUNT)
    logits = _logits(sums, splits, scale, base, eps, row, COUNT + cell, cells, COUNT, WIDTH, OUTPUTS, SPLITS)
    matrix = _sinkhorn(logits.reshape(R, S, S), cells.reshape(R, S, S), mix_eps, ITERATIONS)
    tl.store(out + cell, matrix.reshape(R, S * S), cells)


def _update(call: calls.MixStreams, card: CardConfig) -> Launch:
    (num_tokens, width), outputs = call.out.shape, len(call.projection)
    few, count = num_tokens <= FEW_ROWS, call.total.shape[1] // width
    tile = card.streams[0 if few else -1]
    row_tiles, steps = cdiv(num_tokens, tile.m), cdiv(width, tile.n)
    wanted = max(card.units * (1 if few else _TILES_PER_UNIT) // row_tiles, 1)
    splits = cdiv(steps, cdiv(steps, wanted))
    return launch(
        update_streams, (row_tiles, splits), tile,
        streams=call.streams, x=call.x, mixing=call.mixing, projection=call.projection, total=call.total,
        sums=call.out.new_empty(num_tokens, splits, outputs + 1, dtype=torch.float32), splits=splits,
        num_tokens=num_tokens, COUNT=count, GIVEN=call.streams.shape[1] // width, WIDTH=width,
        OUTPUTS=outputs, S=padded(count), M=tile.m, N=tile.n, P=padded(outputs, 16),
    )  # fmt: skip


def mix_streams_launches(call: calls.MixStreams, card: CardConfig) -> list[Launchable]:
    (num_tokens, width), update = call.out.shape, _update(call, card)
    tile, few = whole_vectors(card, width), num_tokens <= FEW_ROWS
    shared = ("total", "sums", "splits", "num_tokens", "COUNT", "WIDTH", "OUTPUTS", "S")
    read = launch(
        read_streams, (cdiv(num_tokens, tile.m), 1 if call.next_mixing is None else 2), tile,
        scale=call.scale, base=call.base, mix_eps=float(call.mix_eps), weight=call.weight,
        eps=float(call.eps), out=call.out, next_mixing=call.next_mixing, ITERATIONS=call.iterations,
        SPLITS=min(padded(card.units), padded(cdiv(width, update.args["N"]))) if few else _FEW_SPLITS,
        M=tile.m, N=tile.n, R=tile.m if few else max(tile.m, _MIXED_ROWS),
        **{name: update.args[name] for name in shared},
    )  # fmt: skip
    return [update, read]
