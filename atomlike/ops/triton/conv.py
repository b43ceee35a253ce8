"""The short causal convolution ahead of the delta rule."""

import triton.language as tl

from atomlike.ops import batch, calls
from atomlike.ops.triton.cards import CardConfig
from atomlike.ops.triton.launch import Launchable, cdiv, cut_vectors, kernel, launch
from atomlike.ops.triton.tiles import load_f32, row_at, store, tile_coords, tile_indices

PREVIOUS_ROW = tl.constexpr(batch.PREVIOUS_ROW)


@kernel
def conv(
    at, x, x_row, weight, weight_row, state_reads, state_writes, cache, cache_block, out, num_tokens,
    CONV_KERNEL_SIZE: tl.constexpr, CHANNELS: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    """Rows run in parallel. Each reads its earlier inputs from its sequence's rows, then from the state."""
    i, j, _ = tile_coords(at)
    row, column, inside = tile_indices(i, j, num_tokens, CHANNELS, M, N)
    write = tl.load(state_writes + row, row < num_tokens, other=-1)
    source, depth = row, tl.full((M, 1), 0, tl.int32)
    values, total = load_f32(row_at(x, row, x_row) + column, inside), tl.full((M, N), 0, tl.float32)
    for tap in tl.static_range(CONV_KERNEL_SIZE - 1, -1, -1):
        total += values * load_f32(weight + tap * weight_row + column, column < CHANNELS)
        if tap > 0:
            tl.store(
                row_at(cache, write, cache_block) + (tap - 1) * CHANNELS + column,
                values,
                inside & (write >= 0),
            )
            read = tl.load(state_reads + source, row < num_tokens, other=-1)
            earlier = read == PREVIOUS_ROW
            source, depth = tl.where(earlier, source - 1, source), tl.where(earlier, 0, depth + 1)
            state = row_at(cache, read, cache_block) + (CONV_KERNEL_SIZE - 1 - depth) * CHANNELS + column
            values = load_f32(row_at(x, source, x_row) + column, inside & earlier) + load_f32(
                state, inside & (read >= 0)
            )
    store(row_at(out, row, CHANNELS) + column, total * tl.sigmoid(total), inside)


def conv_launches(call: calls.CausalConv1d, card: CardConfig) -> list[Launchable]:
    num_tokens, channels = call.x.shape
    tile = cut_vectors(card, channels)
    main = launch(
        conv, (cdiv(num_tokens, tile.m), cdiv(channels, tile.n)), tile,
        x=call.x, weight=call.weight, state_reads=call.metadata.state_reads,
        state_writes=call.metadata.state_writes, cache=call.cache, out=call.out, num_tokens=num_tokens,
        CONV_KERNEL_SIZE=len(call.weight), CHANNELS=channels, M=tile.m, N=tile.n,
    )  # fmt: skip
    return [main]
