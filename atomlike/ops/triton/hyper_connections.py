"""The step between two sublayers of a model with hyper-connections, as three launches.

The first adds the earlier sublayer's output to the streams, and projects them while they are in registers.
The projection has only a few outputs, so workgroups split its inputs and leave partial sums. The second
launch adds those up in a fixed order, and makes the next sublayer's input. The third makes that sublayer's
mixing, which is a long chain of small steps, but is not needed until the sublayer has ended.
"""

import torch
import triton
import triton.language as tl

from atomlike.ops import calls
from atomlike.ops.triton.cards import CardConfig, Tile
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
_FEW_SPLITS = 32  # how many splits a step of many rows adds up at a time
_MIXINGS = Tile(16, 0, stages=1)  # with four streams, each thread has one element of a matrix


@triton.jit
def _project(values, weights, total):
    """`values` @ `weights` + `total`, where `weights` is float32."""
    if values.dtype.is_bf16():  # two products keep 16 bits of a weight, in an eighth of float32's time
        high = weights.to(tl.bfloat16)
        total = dot(values, weights - high.to(tl.float32), dot(values, high, total))
    else:
        total = dot(values.to(tl.float32), weights, total)
    return total


@triton.jit
def _load_each(pointers, mask, COUNT: tl.constexpr, STEP: tl.constexpr):
    """A tuple of COUNT tensors, which lie STEP elements apart."""
    loaded = ()
    for index in tl.static_range(COUNT):
        loaded += (load_f32(pointers + index * STEP, mask),)  # type: ignore[assignment]
    return loaded


@kernel
def update_streams(
    at, streams, streams_row, x, x_row, mixing, mixing_row, projection, total, sums, splits, num_tokens,
    COUNT: tl.constexpr, GIVEN: tl.constexpr, WIDTH: tl.constexpr, OUTPUTS: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr, P: tl.constexpr,
):  # fmt: skip
    """A tile is M rows of one split of the columns, in all COUNT streams, of which `streams` has GIVEN.

    `sums` is [T, splits, OUTPUTS + 1]: the projection, and then the sum of squares. P is OUTPUTS, padded.
    """
    i, split, _ = tile_coords(at)
    row, output, has_output = tile_indices(i, 0, num_tokens, OUTPUTS, M, P)
    live, span = row < num_tokens, ((WIDTH + N - 1) // N + splits - 1) // splits * N
    if x is not None:
        shares = _load_each(row_at(mixing, row, mixing_row), live, COUNT + COUNT * COUNT, 1)
    projected, squares = tl.full((M, P), 0, tl.float32), tl.full((M, N), 0, tl.float32)
    for start in range(split * span, tl.minimum((split + 1) * span, WIDTH), N):
        feature = tl.multiple_of(start, N) + tl.arange(0, N)
        column, inside = feature[None, :], live & (feature < WIDTH)[None, :]
        old = _load_each(row_at(streams, row, streams_row) + column, inside, GIVEN, WIDTH)
        matrix = projection + output * (COUNT * WIDTH) + feature[:, None]
        weights = _load_each(matrix, (feature < WIDTH)[:, None] & (output < OUTPUTS), COUNT, WIDTH)
        if x is not None:
            added = load_f32(row_at(x, row, x_row) + column, inside)
        for stream in tl.static_range(COUNT):
            if x is None:
                values = old[stream % GIVEN]
            else:
                kept = shares[COUNT + stream] * old[0]
                for source in tl.static_range(1, COUNT):
                    kept += shares[(1 + source) * COUNT + stream] * old[source]
                # After a plain addition, Triton would compute all of this again in the product's layout.
                values = tl.sum(tl.join(kept, shares[stream] * added), 2)
            store(row_at(total, row, COUNT * WIDTH) + stream * WIDTH + column, values, inside)
            stored = values.to(total.dtype.element_ty)
            squares += stored.to(tl.float32) * stored.to(tl.float32)
            projected = _project(stored, weights[stream], projected)
    place = row_at(sums, row * splits + split, OUTPUTS + 1)
    tl.store(place + output, projected, has_output)
    tl.store(place + OUTPUTS, tl.sum(squares, 1, keep_dims=True), live)


@triton.jit
def _pick(values, index, wanted):
    """The column [M, 1] of `values` at which `index` [1, K] is `wanted`."""
    return tl.sum(tl.where(index == wanted, values, 0.0), 1, keep_dims=True)


@kernel
def read_streams(
    at, total, sums, splits, scale, base, mix_eps, weight, eps, out, logits, num_tokens,
    COUNT: tl.constexpr, WIDTH: tl.constexpr, OUTPUTS: tl.constexpr,
    SPLITS: tl.constexpr, M: tl.constexpr, N: tl.constexpr, P: tl.constexpr,
):  # fmt: skip
    """Add up `sums`, SPLITS at a time, and make the sublayer's input. P is OUTPUTS + 1, padded.

    The first COUNT outputs weigh the streams. The others go to `logits`, for the mixing.
    """
    i, _, _ = tile_coords(at)
    row, output, real = tile_indices(i, 0, num_tokens, OUTPUTS + 1, M, P)
    summed = tl.full((SPLITS, M, P), 0, tl.float32)
    for first in range(0, splits, SPLITS):
        split = first + tl.arange(0, SPLITS)[:, None, None]
        place = row_at(sums, row[None] * splits + split, OUTPUTS + 1) + output[None]
        summed += load_f32(place, real[None] & (split < splits))
    projected = tl.sum(summed, 0)
    projected *= tl.rsqrt(_pick(projected, output, OUTPUTS) / (COUNT * WIDTH) + eps)
    projected *= load_f32(scale + tl.minimum(output // COUNT, 2), output < OUTPUTS)
    projected += load_f32(base + output, output < OUTPUTS)
    if logits is not None:
        for_mixing = real & (output >= COUNT) & (output < OUTPUTS)
        tl.store(row_at(logits, row, OUTPUTS - COUNT) + output - COUNT, projected, for_mixing)

    row, column, inside = tile_indices(i, 0, num_tokens, WIDTH, M, N)
    pre, values = tl.sigmoid(projected) + mix_eps, tl.full((M, N), 0, tl.float32)
    for source in tl.static_range(COUNT):
        stream = row_at(total, row, COUNT * WIDTH) + source * WIDTH + column
        values += _pick(pre, output, source) * load_f32(stream, inside)
    values *= inverse_rms(values, eps, WIDTH)
    store(row_at(out, row, WIDTH) + column, values * load_f32(weight + column, column < WIDTH), inside)


@kernel
def sinkhorn(
    at, logits, mix_eps, out, num_tokens,
    COUNT: tl.constexpr, ITERATIONS: tl.constexpr, S: tl.constexpr, M: tl.constexpr,
):  # fmt: skip
    """Turn M rows of `logits` into the mixing: `post`, and a matrix that is nearly doubly stochastic."""
    i, _, _ = tile_coords(at)
    row, stream, inside = tile_indices(i, 0, num_tokens, COUNT, M, S)
    post = row * (COUNT + COUNT * COUNT) + stream
    tl.store(out + post, 2 * tl.sigmoid(load_f32(logits + post, inside)), inside)

    source = tl.arange(0, S)[None, :, None]
    cell, real = post[:, None, :] + (1 + source) * COUNT, inside[:, None, :] & (source < COUNT)
    matrix = tl.load(logits + cell, real, other=-INF)
    matrix = tl.exp(matrix - tl.max(matrix, 2, keep_dims=True))
    matrix = tl.where(real, matrix / tl.sum(matrix, 2, keep_dims=True) + mix_eps, 0.0)
    matrix /= tl.sum(matrix, 1, keep_dims=True) + mix_eps
    for _ in range(ITERATIONS - 1):
        matrix /= tl.sum(matrix, 2, keep_dims=True) + mix_eps
        matrix /= tl.sum(matrix, 1, keep_dims=True) + mix_eps
    tl.store(out + cell, matrix, real)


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
        OUTPUTS=outputs, M=tile.m, N=tile.n, P=padded(outputs, 16),
    )  # fmt: skip


def mix_streams_launches(call: calls.MixStreams, card: CardConfig) -> list[Launchable]:
    (num_tokens, width), update, mixing = call.out.shape, _update(call, card), call.next_mixing
    tile, logits = whole_vectors(card, width), None if mixing is None else torch.empty_like(mixing)
    most_splits = min(card.units, cdiv(width, update.args["N"])) if num_tokens <= FEW_ROWS else _FEW_SPLITS
    read = launch(
        read_streams, (cdiv(num_tokens, tile.m),), tile,
        scale=call.scale, base=call.base, mix_eps=float(call.mix_eps), weight=call.weight,
        eps=float(call.eps), out=call.out, logits=logits, SPLITS=padded(most_splits), M=tile.m, N=tile.n,
        P=padded(len(call.projection) + 1), num_tokens=num_tokens,
        **{name: update.args[name] for name in ("total", "sums", "splits", "COUNT", "WIDTH", "OUTPUTS")},
    )  # fmt: skip
    if mixing is None:
        return [update, read]
    count = update.args["COUNT"]
    balance = launch(
        sinkhorn, (cdiv(num_tokens, _MIXINGS.m),), _MIXINGS,
        logits=logits, mix_eps=float(call.mix_eps), out=mixing, num_tokens=num_tokens,
        COUNT=count, ITERATIONS=call.iterations, S=padded(count), M=_MIXINGS.m,
    )  # fmt: skip
    return [update, read, balance]
