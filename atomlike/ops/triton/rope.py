"""Rotary angles, and the fused per-head norm, rotation and cache write."""

import triton
import triton.language as tl

from atomlike.ops import calls
from atomlike.ops.triton.cards import Card
from atomlike.ops.triton.launch import Step, cdiv, kernel, launch, whole_vectors
from atomlike.ops.triton.tiles import floats, here, inverse_rms, patch, row_at, store, vector_at


@kernel
def angles(
    at, positions, frequencies, scale, out, rows, HALF: tl.constexpr, M: tl.constexpr, N: tl.constexpr
):
    i, _, _ = here(at)
    row, column, inside = patch(i, 0, rows, HALF, M, N)
    turn = tl.load(positions + row, row < rows, other=0).to(tl.float32) * floats(
        frequencies + column, column < HALF
    )
    tl.store(out + row * 2 * HALF + column, scale * tl.cos(turn), inside)
    tl.store(out + row * 2 * HALF + HALF + column, scale * tl.sin(turn), inside)


def plan_angles(call: calls.Angles, card: Card) -> list[Step]:
    rows, half = len(call.positions), len(call.frequencies)
    tile = whole_vectors(card, 8 * half)  # a sine costs many registers
    step = launch(
        angles, (cdiv(rows, tile.m),), tile,
        positions=call.positions, frequencies=call.frequencies, scale=float(call.scale), out=call.out,
        rows=rows, HALF=half, M=tile.m, N=tile.n // 8,
    )  # fmt: skip
    return [step]


@triton.jit
def _weighted(x, weight, column, mask):
    values = floats(x + column, mask)
    if weight is not None:
        values *= floats(tl.broadcast_to(weight + column, mask.shape), mask)
    return values


@triton.jit
def _rotated(x, weight, eps, cos_sin, row, cos_sin_row, column, inside, WIDTH, START, HALF):
    """The vectors that start at `x` [M, 1]. A feature's partner is read again, in place of a shuffle."""
    values = _weighted(x, weight, column, inside)
    if cos_sin is not None:
        low = inside & (column >= START) & (column < START + HALF)
        high = inside & (column >= START + HALF) & (column < START + 2 * HALF)
        turn = cos_sin + row * cos_sin_row + column - START
        cos = floats(turn, low) + floats(turn - HALF, high)
        sin = floats(turn, high) - floats(turn + HALF, low)
        partner = _weighted(x, weight, column + HALF, low) + _weighted(x, weight, column - HALF, high)
        values = tl.where(low | high, values * cos + partner * sin, values)
    if weight is not None:
        values *= inverse_rms(floats(x + column, inside), eps, WIDTH)
    return values


@kernel
def rope_write(
    at, q, q_row, q_head, k, k_row, k_head, v, v_row, v_head, q_norm, k_norm, eps, cos_sin, cos_sin_row,
    slots, k_cache, k_cache_block, v_cache, v_cache_block, out, rows,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, WIDTH: tl.constexpr, V_WIDTH: tl.constexpr,
    START: tl.constexpr, HALF: tl.constexpr, BLOCK_SIZE: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    """Tiles (i, 0) take M query heads each, and tiles (i, 1) M key and value heads."""
    i, keys, _ = here(at)
    if keys == 0:
        vector, column, inside = patch(i, 0, rows * HEADS, WIDTH, M, N)
        x = vector_at(q, vector, q_row, q_head, HEADS)
        values = _rotated(
            x, q_norm, eps, cos_sin, vector // HEADS, cos_sin_row, column, inside, WIDTH, START, HALF
        )
        store(row_at(out, vector, WIDTH) + column, values, inside)
    elif i * M < rows * KV_HEADS:
        vector, column, inside = patch(i, 0, rows * KV_HEADS, WIDTH, M, N)
        row = vector // KV_HEADS
        slot = tl.load(slots + row, row < rows, other=-1)
        block, place = slot // BLOCK_SIZE, slot % BLOCK_SIZE * KV_HEADS + vector % KV_HEADS
        x = vector_at(k, vector, k_row, k_head, KV_HEADS)
        values = _rotated(x, k_norm, eps, cos_sin, row, cos_sin_row, column, inside, WIDTH, START, HALF)
        store(row_at(k_cache, block, k_cache_block) + place * WIDTH + column, values, inside & (slot >= 0))
        if v is not None:
            stored = (slot >= 0) & (column < V_WIDTH)
            values = floats(vector_at(v, vector, v_row, v_head, KV_HEADS) + column, stored)
            store(row_at(v_cache, block, v_cache_block) + place * V_WIDTH + column, values, stored)


def plan_rope_write(call: calls.RopeWrite, card: Card) -> list[Step]:
    rows, heads, width = call.q.shape
    v_width = 0 if call.v is None else call.v.shape[2]
    tile = whole_vectors(card, max(width, v_width))
    step = launch(
        rope_write, (cdiv(rows * heads, tile.m), 2), tile,
        q=call.q, k=call.k, v=call.v, q_norm=call.q_norm, k_norm=call.k_norm, eps=float(call.eps),
        cos_sin=call.angles, slots=call.metadata.slot_mapping, k_cache=call.k_cache, v_cache=call.v_cache,
        out=call.out, rows=rows, HEADS=heads, KV_HEADS=call.k.shape[1], WIDTH=width, V_WIDTH=v_width,
        START=call.rotary_start, HALF=0 if call.angles is None else call.angles.shape[1] // 2,
        BLOCK_SIZE=call.k_cache.shape[1], M=tile.m, N=tile.n,
    )  # fmt: skip
    return [step]
