"""The short causal convolution ahead of the delta rule."""

import triton.language as tl

from atomlike.ops import batch, calls
from atomlike.ops.triton.cards import Card
from atomlike.ops.triton.launch import Step, cdiv, cut_vectors, kernel, launch
from atomlike.ops.triton.tiles import floats, here, patch, row_at, store

PREVIOUS_ROW = tl.constexpr(batch.PREVIOUS_ROW)


@kernel
def conv(
    at, x, x_row, weight, weight_row, reads, writes, cache, cache_block, out, rows,
    TAPS: tl.constexpr, WIDTH: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    """Rows are independent: each walks back through its sequence's rows, and then through the state."""
    i, j, _ = here(at)
    row, column, inside = patch(i, j, rows, WIDTH, M, N)
    write = tl.load(writes + row, row < rows, other=-1)
    source, depth = row, tl.full((M, 1), 0, tl.int32)
    values, total = floats(row_at(x, row, x_row) + column, inside), tl.full((M, N), 0, tl.float32)
    for tap in tl.static_range(TAPS - 1, -1, -1):
        total += values * floats(weight + tap * weight_row + column, column < WIDTH)
        if tap > 0:
            tl.store(
                row_at(cache, write, cache_block) + (tap - 1) * WIDTH + column, values, inside & (write >= 0)
            )
            read = tl.load(reads + source, row < rows, other=-1)
            earlier = read == PREVIOUS_ROW
            source, depth = tl.where(earlier, source - 1, source), tl.where(earlier, 0, depth + 1)
            state = row_at(cache, read, cache_block) + (TAPS - 1 - depth) * WIDTH + column
            values = floats(row_at(x, source, x_row) + column, inside & earlier) + floats(
                state, inside & (read >= 0)
            )
    store(row_at(out, row, WIDTH) + column, total * tl.sigmoid(total), inside)


def plan_conv(call: calls.CausalConv1d, card: Card) -> list[Step]:
    rows, width = call.x.shape
    tile = cut_vectors(card, width)
    step = launch(
        conv, (cdiv(rows, tile.m), cdiv(width, tile.n)), tile,
        x=call.x, weight=call.weight, reads=call.metadata.state_reads, writes=call.metadata.state_writes,
        cache=call.cache, out=call.out, rows=rows, TAPS=len(call.weight), WIDTH=width, M=tile.m, N=tile.n,
    )  # fmt: skip
    return [step]
