"""The ops that scale queries and keys by a factor for each row."""

import triton
import triton.language as tl

from atomlike.ops import calls
from atomlike.ops.triton.cards import CardConfig
from atomlike.ops.triton.launch import Launchable, cdiv, cut_vectors, kernel, launch, padded, whole_vectors
from atomlike.ops.triton.tiles import load_f32, row_at, store, tile_coords, tile_indices


@triton.jit
def _sum_of_squares(x, x_row, i, num_tokens, WIDTH: tl.constexpr, M: tl.constexpr, N: tl.constexpr):
    row, column, inside = tile_indices(i, 0, num_tokens, WIDTH, M, N)
    values = load_f32(row_at(x, row, x_row) + column, inside)
    return tl.sum(values * values, 1, keep_dims=True)


@kernel
def mean_squares(
    at, q, q_row, k, k_row, q_count, k_count, out, num_tokens,
    Q_WIDTH: tl.constexpr, K_WIDTH: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K_N: tl.constexpr,
):  # fmt: skip
    i, _, _ = tile_coords(at)
    row, column, inside = tile_indices(i, 0, num_tokens, 2, M, 2)
    of_q = _sum_of_squares(q, q_row, i, num_tokens, Q_WIDTH, M, N) / q_count
    of_k = _sum_of_squares(k, k_row, i, num_tokens, K_WIDTH, M, K_N) / k_count
    tl.store(out + row * 2 + column, tl.where(column == 0, of_q, of_k), inside)


def mean_squares_launches(call: calls.MeanSquares, card: CardConfig) -> list[Launchable]:
    (num_tokens, q_width), k_width = call.q.shape, call.k.shape[1]
    tile = whole_vectors(card, q_width)
    main = launch(
        mean_squares, (cdiv(num_tokens, tile.m),), tile,
        q=call.q, k=call.k, q_count=float(call.q_count), k_count=float(call.k_count), out=call.out,
        num_tokens=num_tokens, Q_WIDTH=q_width, K_WIDTH=k_width, M=tile.m, N=tile.n, K_N=padded(k_width),
    )  # fmt: skip
    return [main]


@triton.jit
def _normed(x, weight, mean_square, eps, column, live, WIDTH: tl.constexpr):
    """The normalized `column`s of the rows at `x` [M, 1], and zeros for columns outside those rows."""
    inside = (column >= 0) & (column < WIDTH)
    factor = tl.rsqrt(tl.load(mean_square, live, other=1.0) + eps)
    return tl.where(
        inside, load_f32(x + column, live & inside) * factor * load_f32(weight + column, inside), 0
    )


@kernel
def norm_all_heads(
    at, q, q_row, k, k_row, mean_squares, mean_squares_row, q_weight, k_weight, eps, out, num_tokens,
    Q_WIDTH: tl.constexpr, WIDTH: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    i, j, _ = tile_coords(at)
    row, column, inside = tile_indices(i, j, num_tokens, WIDTH, M, N)
    squares, live = row_at(mean_squares, row, mean_squares_row), row < num_tokens
    of_q = _normed(row_at(q, row, q_row), q_weight, squares, eps, column, live, Q_WIDTH)
    of_k = _normed(row_at(k, row, k_row), k_weight, squares + 1, eps, column - Q_WIDTH, live, WIDTH - Q_WIDTH)
    store(row_at(out, row, WIDTH) + column, of_q + of_k, inside)


def norm_all_heads_launches(call: calls.NormAllHeads, card: CardConfig) -> list[Launchable]:
    num_tokens, width = call.out.shape
    tile = cut_vectors(card, width)
    main = launch(
        norm_all_heads, (cdiv(num_tokens, tile.m), cdiv(width, tile.n)), tile,
        q=call.q, k=call.k, mean_squares=call.mean_squares, q_weight=call.q_weight, k_weight=call.k_weight,
        eps=float(call.eps), out=call.out, num_tokens=num_tokens, Q_WIDTH=call.q.shape[1], WIDTH=width,
        M=tile.m, N=tile.n,
    )  # fmt: skip
    return [main]


@kernel
def scale_by_position(
    at, x, x_row, positions, growth, out, num_tokens,
    PERIOD: tl.constexpr, OFFSET: tl.constexpr, WIDTH: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    i, j, _ = tile_coords(at)
    row, column, inside = tile_indices(i, j, num_tokens, WIDTH, M, N)
    periods = (tl.load(positions + row, row < num_tokens, other=0) + OFFSET) // PERIOD
    factor = 1 + growth * tl.log(1 + periods.to(tl.float32))
    store(row_at(out, row, WIDTH) + column, load_f32(row_at(x, row, x_row) + column, inside) * factor, inside)


def scale_by_position_launches(call: calls.ScaleByPosition, card: CardConfig) -> list[Launchable]:
    num_tokens, width = call.out.shape
    tile = cut_vectors(card, width)
    main = launch(
        scale_by_position, (cdiv(num_tokens, tile.m), cdiv(width, tile.n)), tile,
        x=call.x, positions=call.positions, growth=float(call.growth), out=call.out, num_tokens=num_tokens,
        PERIOD=call.period, OFFSET=call.offset, WIDTH=width, M=tile.m, N=tile.n,
    )  # fmt: skip
    return [main]
