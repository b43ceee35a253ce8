"""Ops that treat each row, or each head of a row, alone."""

import triton.language as tl

from atomlike.ops import calls
from atomlike.ops.triton.cards import Card
from atomlike.ops.triton.launch import Step, by_head, cdiv, cut_vectors, kernel, launch, whole_vectors
from atomlike.ops.triton.tiles import (
    INF,
    activated,
    floats,
    here,
    inverse_rms,
    patch,
    row_at,
    store,
    vector_at,
)


@kernel
def take(at, x, x_row, ids, out, rows, WIDTH: tl.constexpr, M: tl.constexpr, N: tl.constexpr):
    i, j, _ = here(at)
    row, column, inside = patch(i, j, rows, WIDTH, M, N)
    source = tl.load(ids + row, row < rows, other=0)
    tl.store(row_at(out, row, WIDTH) + column, tl.load(row_at(x, source, x_row) + column, inside), inside)


def plan_take(call: calls.Take, card: Card) -> list[Step]:
    rows, width = call.out.shape
    tile = cut_vectors(card, width)
    grid = cdiv(rows, tile.m), cdiv(width, tile.n)
    return [
        launch(
            take,
            grid,
            tile,
            x=call.x,
            ids=call.rows,
            out=call.out,
            rows=rows,
            WIDTH=width,
            M=tile.m,
            N=tile.n,
        )
    ]


@kernel
def add(
    at, x, x_row, residual, residual_row, scale, out, rows,
    WIDTH: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    i, j, _ = here(at)
    row, column, inside = patch(i, j, rows, WIDTH, M, N)
    total = floats(row_at(residual, row, residual_row) + column, inside)
    total += scale * floats(row_at(x, row, x_row) + column, inside)
    store(row_at(out, row, WIDTH) + column, total, inside)


def plan_add(call: calls.Add, card: Card) -> list[Step]:
    rows, width = call.out.shape
    tile = cut_vectors(card, width)
    step = launch(
        add, (cdiv(rows, tile.m), cdiv(width, tile.n)), tile,
        x=call.x, residual=call.residual, scale=float(call.scale), out=call.out, rows=rows,
        WIDTH=width, M=tile.m, N=tile.n,
    )  # fmt: skip
    return [step]


@kernel
def concat(
    at, left, left_row, left_head, right, right_row, right_head, out, vectors,
    HEADS: tl.constexpr, LEFT: tl.constexpr, WIDTH: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    i, j, _ = here(at)
    vector, column, inside = patch(i, j, vectors, WIDTH, M, N)
    first = tl.load(vector_at(left, vector, left_row, left_head, HEADS) + column, inside & (column < LEFT))
    rest = vector_at(right, vector, right_row, right_head, HEADS) + column - LEFT
    joined = tl.where(column < LEFT, first, tl.load(rest, inside & (column >= LEFT)))
    tl.store(row_at(out, vector, WIDTH) + column, joined, inside)


def plan_concat(call: calls.Concat, card: Card) -> list[Step]:
    rows, heads, width = call.out.shape
    tile = cut_vectors(card, width)
    step = launch(
        concat, (cdiv(rows * heads, tile.m), cdiv(width, tile.n)), tile,
        left=call.left, right=call.right, out=call.out, vectors=rows * heads,
        HEADS=heads, LEFT=call.left.shape[2], WIDTH=width, M=tile.m, N=tile.n,
    )  # fmt: skip
    return [step]


@kernel
def norm(
    at, x, x_row, x_head, weight, eps, out, vectors,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    i, _, _ = here(at)
    vector, column, inside = patch(i, 0, vectors, WIDTH, M, N)
    values = floats(vector_at(x, vector, x_row, x_head, HEADS) + column, inside)
    values *= inverse_rms(values, eps, WIDTH)
    store(row_at(out, vector, WIDTH) + column, values * floats(weight + column, column < WIDTH), inside)


def plan_norm(call: calls.RMSNorm, card: Card) -> list[Step]:
    rows, heads, width = by_head(call.x).shape
    tile = whole_vectors(card, width)
    step = launch(
        norm, (cdiv(rows * heads, tile.m),), tile,
        x=by_head(call.x), weight=call.weight, eps=float(call.eps), out=call.out, vectors=rows * heads,
        HEADS=heads, WIDTH=width, M=tile.m, N=tile.n,
    )  # fmt: skip
    return [step]


@kernel
def add_norm(
    at, x, x_row, residual, residual_row, scale, weight, eps, out, total, rows,
    WIDTH: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    i, _, _ = here(at)
    row, column, inside = patch(i, 0, rows, WIDTH, M, N)
    values = floats(row_at(residual, row, residual_row) + column, inside)
    values += scale * floats(row_at(x, row, x_row) + column, inside)
    store(row_at(total, row, WIDTH) + column, values, inside)
    values *= inverse_rms(values, eps, WIDTH)
    store(row_at(out, row, WIDTH) + column, values * floats(weight + column, column < WIDTH), inside)


def plan_add_norm(call: calls.AddRMSNorm, card: Card) -> list[Step]:
    rows, width = call.out.shape
    tile = whole_vectors(card, width)
    step = launch(
        add_norm, (cdiv(rows, tile.m),), tile,
        x=call.x, residual=call.residual, scale=float(call.scale), weight=call.weight, eps=float(call.eps),
        out=call.out, total=call.total, rows=rows, WIDTH=width, M=tile.m, N=tile.n,
    )  # fmt: skip
    return [step]


@kernel
def activate(
    at, gate, gate_row, gate_head, up, up_row, up_head, out, vectors,
    KIND: tl.constexpr, A: tl.constexpr, B: tl.constexpr, ONE_GATE: tl.constexpr,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    i, j, _ = here(at)
    vector, column, inside = patch(i, j, vectors, WIDTH, M, N)
    starts = vector_at(gate, vector, gate_row, gate_head, HEADS)
    gates = floats(starts, vector < vectors) if ONE_GATE else floats(starts + column, inside)
    ups = floats(vector_at(up, vector, up_row, up_head, HEADS) + column, inside)
    store(row_at(out, vector, WIDTH) + column, activated(gates, ups, KIND, A, B), inside)


def plan_activate(call: calls.Activate, card: Card) -> list[Step]:
    rows, heads, width = by_head(call.up).shape
    tile, activation = cut_vectors(card, width), call.activation
    step = launch(
        activate, (cdiv(rows * heads, tile.m), cdiv(width, tile.n)), tile,
        gate=by_head(call.gate), up=by_head(call.up), out=call.out, vectors=rows * heads,
        KIND=activation.kind, A=float(activation.a), B=float(activation.b), ONE_GATE=call.gate.shape[-1] == 1,
        HEADS=heads, WIDTH=width, M=tile.m, N=tile.n,
    )  # fmt: skip
    return [step]


@kernel
def mix(at, sources, strides, weight, eps, out, rows, WIDTH: tl.constexpr, M: tl.constexpr, N: tl.constexpr):
    """A running softmax, so that each vector is read once."""
    i, _, _ = here(at)
    row, column, inside = patch(i, 0, rows, WIDTH, M, N)
    probe = floats(weight + column, column < WIDTH)
    best, mass = tl.full((M, 1), -INF, tl.float32), tl.full((M, 1), 0, tl.float32)
    total = tl.full((M, N), 0, tl.float32)
    for index in tl.static_range(len(sources)):
        values = floats(row_at(sources[index], row, strides[index]) + column, inside)
        score = tl.sum(values * probe, 1, keep_dims=True) * inverse_rms(values, eps, WIDTH)
        higher = tl.maximum(best, score)
        kept, share = tl.exp(best - higher), tl.exp(score - higher)
        best, mass, total = higher, mass * kept + share, total * kept + values * share
    store(row_at(out, row, WIDTH) + column, total / mass, inside)


def plan_mix(call: calls.AttentionResidual, card: Card) -> list[Step]:
    rows, width = call.out.shape
    tile = whole_vectors(card, width)
    step = launch(
        mix, (cdiv(rows, tile.m),), tile,
        sources=call.vectors, strides=tuple(vector.stride(0) for vector in call.vectors), weight=call.weight,
        eps=float(call.eps), out=call.out, rows=rows, WIDTH=width, M=tile.m, N=tile.n,
    )  # fmt: skip
    return [step]
