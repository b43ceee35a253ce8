"""Ops that treat each row, or each head of a row, alone."""

import triton.language as tl

from atomlike.ops import calls
from atomlike.ops.triton.cards import CardConfig
from atomlike.ops.triton.launch import Launchable, by_head, cdiv, cut_vectors, kernel, launch, whole_vectors
from atomlike.ops.triton.tiles import (
    INF,
    activated,
    inverse_rms,
    load_f32,
    row_at,
    store,
    tile_coords,
    tile_indices,
    vector_at,
)


@kernel
def take(at, x, x_row, ids, out, num_tokens, WIDTH: tl.constexpr, M: tl.constexpr, N: tl.constexpr):
    i, j, _ = tile_coords(at)
    row, column, inside = tile_indices(i, j, num_tokens, WIDTH, M, N)
    source = tl.load(ids + row, row < num_tokens, other=0)
    tl.store(row_at(out, row, WIDTH) + column, tl.load(row_at(x, source, x_row) + column, inside), inside)


def take_launches(call: calls.Take, card: CardConfig) -> list[Launchable]:
    num_tokens, width = call.out.shape
    tile = cut_vectors(card, width)
    grid = cdiv(num_tokens, tile.m), cdiv(width, tile.n)
    return [
        launch(
            take,
            grid,
            tile,
            x=call.x,
            ids=call.rows,
            out=call.out,
            num_tokens=num_tokens,
            WIDTH=width,
            M=tile.m,
            N=tile.n,
        )
    ]


@kernel
def add(
    at, x, x_row, residual, residual_row, scale, out, num_tokens,
    WIDTH: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    i, j, _ = tile_coords(at)
    row, column, inside = tile_indices(i, j, num_tokens, WIDTH, M, N)
    total = load_f32(row_at(residual, row, residual_row) + column, inside)
    total += scale * load_f32(row_at(x, row, x_row) + column, inside)
    store(row_at(out, row, WIDTH) + column, total, inside)


def add_launches(call: calls.Add, card: CardConfig) -> list[Launchable]:
    num_tokens, width = call.out.shape
    tile = cut_vectors(card, width)
    main = launch(
        add, (cdiv(num_tokens, tile.m), cdiv(width, tile.n)), tile,
        x=call.x, residual=call.residual, scale=float(call.scale), out=call.out, num_tokens=num_tokens,
        WIDTH=width, M=tile.m, N=tile.n,
    )  # fmt: skip
    return [main]


@kernel
def concat(
    at, left, left_row, left_head, right, right_row, right_head, out, num_vectors,
    NUM_HEADS: tl.constexpr, LEFT: tl.constexpr, WIDTH: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    i, j, _ = tile_coords(at)
    vector, column, inside = tile_indices(i, j, num_vectors, WIDTH, M, N)
    first = tl.load(
        vector_at(left, vector, left_row, left_head, NUM_HEADS) + column, inside & (column < LEFT)
    )
    rest = vector_at(right, vector, right_row, right_head, NUM_HEADS) + column - LEFT
    joined = tl.where(column < LEFT, first, tl.load(rest, inside & (column >= LEFT)))
    tl.store(row_at(out, vector, WIDTH) + column, joined, inside)


def concat_launches(call: calls.Concat, card: CardConfig) -> list[Launchable]:
    num_tokens, num_heads, width = call.out.shape
    tile = cut_vectors(card, width)
    main = launch(
        concat, (cdiv(num_tokens * num_heads, tile.m), cdiv(width, tile.n)), tile,
        left=call.left, right=call.right, out=call.out, num_vectors=num_tokens * num_heads,
        NUM_HEADS=num_heads, LEFT=call.left.shape[2], WIDTH=width, M=tile.m, N=tile.n,
    )  # fmt: skip
    return [main]


@kernel
def norm(
    at, x, x_row, x_head, weight, eps, out, num_vectors,
    NUM_HEADS: tl.constexpr, WIDTH: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    i, _, _ = tile_coords(at)
    vector, column, inside = tile_indices(i, 0, num_vectors, WIDTH, M, N)
    values = load_f32(vector_at(x, vector, x_row, x_head, NUM_HEADS) + column, inside)
    values *= inverse_rms(values, eps, WIDTH)
    store(row_at(out, vector, WIDTH) + column, values * load_f32(weight + column, column < WIDTH), inside)


def norm_launches(call: calls.RMSNorm, card: CardConfig) -> list[Launchable]:
    num_tokens, num_heads, width = by_head(call.x).shape
    tile = whole_vectors(card, width)
    main = launch(
        norm, (cdiv(num_tokens * num_heads, tile.m),), tile,
        x=by_head(call.x), weight=call.weight, eps=float(call.eps), out=call.out,
        num_vectors=num_tokens * num_heads,
        NUM_HEADS=num_heads, WIDTH=width, M=tile.m, N=tile.n,
    )  # fmt: skip
    return [main]


@kernel
def layer_norm(
    at, x, x_row, weight, bias, eps, out, num_tokens, WIDTH: tl.constexpr, M: tl.constexpr, N: tl.constexpr
):
    i, _, _ = tile_coords(at)
    row, column, inside = tile_indices(i, 0, num_tokens, WIDTH, M, N)
    values = load_f32(row_at(x, row, x_row) + column, inside)
    values = tl.where(inside, values - tl.sum(values, 1, keep_dims=True) / WIDTH, 0.0)
    values *= inverse_rms(values, eps, WIDTH) * load_f32(weight + column, column < WIDTH)
    store(row_at(out, row, WIDTH) + column, values + load_f32(bias + column, column < WIDTH), inside)


def layer_norm_launches(call: calls.LayerNorm, card: CardConfig) -> list[Launchable]:
    num_tokens, width = call.out.shape
    tile = whole_vectors(card, width)
    main = launch(
        layer_norm, (cdiv(num_tokens, tile.m),), tile,
        x=call.x, weight=call.weight, bias=call.bias, eps=float(call.eps), out=call.out,
        num_tokens=num_tokens, WIDTH=width, M=tile.m, N=tile.n,
    )  # fmt: skip
    return [main]


@kernel
def add_norm(
    at, x, x_row, residual, residual_row, scale, weight, eps, out, total, num_tokens,
    WIDTH: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    i, _, _ = tile_coords(at)
    row, column, inside = tile_indices(i, 0, num_tokens, WIDTH, M, N)
    values = load_f32(row_at(residual, row, residual_row) + column, inside)
    values += scale * load_f32(row_at(x, row, x_row) + column, inside)
    store(row_at(total, row, WIDTH) + column, values, inside)
    values *= inverse_rms(values, eps, WIDTH)
    store(row_at(out, row, WIDTH) + column, values * load_f32(weight + column, column < WIDTH), inside)


def add_norm_launches(call: calls.AddRMSNorm, card: CardConfig) -> list[Launchable]:
    num_tokens, width = call.out.shape
    tile = whole_vectors(card, width)
    main = launch(
        add_norm, (cdiv(num_tokens, tile.m),), tile,
        x=call.x, residual=call.residual, scale=float(call.scale), weight=call.weight, eps=float(call.eps),
        out=call.out, total=call.total, num_tokens=num_tokens, WIDTH=width, M=tile.m, N=tile.n,
    )  # fmt: skip
    return [main]


@kernel
def activate(
    at, gate, gate_row, gate_head, up, up_row, up_head, out, num_vectors,
    KIND: tl.constexpr, A: tl.constexpr, B: tl.constexpr, ONE_GATE: tl.constexpr,
    NUM_HEADS: tl.constexpr, WIDTH: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    i, j, _ = tile_coords(at)
    vector, column, inside = tile_indices(i, j, num_vectors, WIDTH, M, N)
    gate_ptrs = vector_at(gate, vector, gate_row, gate_head, NUM_HEADS)
    gates = load_f32(gate_ptrs, vector < num_vectors) if ONE_GATE else load_f32(gate_ptrs + column, inside)
    ups = load_f32(vector_at(up, vector, up_row, up_head, NUM_HEADS) + column, inside)
    store(row_at(out, vector, WIDTH) + column, activated(gates, ups, KIND, A, B), inside)


def activate_launches(call: calls.Activate, card: CardConfig) -> list[Launchable]:
    num_tokens, num_heads, width = by_head(call.up).shape
    tile, activation = cut_vectors(card, width), call.activation
    main = launch(
        activate, (cdiv(num_tokens * num_heads, tile.m), cdiv(width, tile.n)), tile,
        gate=by_head(call.gate), up=by_head(call.up), out=call.out, num_vectors=num_tokens * num_heads,
        KIND=activation.kind, A=float(activation.a), B=float(activation.b), ONE_GATE=call.gate.shape[-1] == 1,
        NUM_HEADS=num_heads, WIDTH=width, M=tile.m, N=tile.n,
    )  # fmt: skip
    return [main]


@kernel
def mix(
    at, sources, strides, weight, eps, out, num_tokens, WIDTH: tl.constexpr, M: tl.constexpr, N: tl.constexpr
):
    """Attention residuals, with an online softmax so that each vector is read once."""
    i, _, _ = tile_coords(at)
    row, column, inside = tile_indices(i, 0, num_tokens, WIDTH, M, N)
    query = load_f32(weight + column, column < WIDTH)
    max_score, exp_sum = tl.full((M, 1), -INF, tl.float32), tl.full((M, 1), 0, tl.float32)
    total = tl.full((M, N), 0, tl.float32)
    for index in tl.static_range(len(sources)):
        values = load_f32(row_at(sources[index], row, strides[index]) + column, inside)
        score = tl.sum(values * query, 1, keep_dims=True) * inverse_rms(values, eps, WIDTH)
        new_max = tl.maximum(max_score, score)
        rescale, prob = tl.exp(max_score - new_max), tl.exp(score - new_max)
        max_score, exp_sum, total = new_max, exp_sum * rescale + prob, total * rescale + values * prob
    store(row_at(out, row, WIDTH) + column, total / exp_sum, inside)


def mix_launches(call: calls.AttentionResidual, card: CardConfig) -> list[Launchable]:
    num_tokens, width = call.out.shape
    tile = whole_vectors(card, width)
    main = launch(
        mix, (cdiv(num_tokens, tile.m),), tile,
        sources=call.vectors, strides=tuple(vector.stride(0) for vector in call.vectors), weight=call.weight,
        eps=float(call.eps), out=call.out, num_tokens=num_tokens, WIDTH=width, M=tile.m, N=tile.n,
    )  # fmt: skip
    return [main]
