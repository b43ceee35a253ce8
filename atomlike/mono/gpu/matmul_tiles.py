"""Mono's matrix products. Its other tiles use the standard path's kernels.

An ordinary kernel hides memory latency behind its other workgroups. Here a compute unit has one workgroup,
with only a few output columns, so its waves split the inputs: one batched dot keeps PARTS x K weights of
every column in flight, and the parts are summed at the end.

Related arguments travel as tuples. `weight`, FORMAT and `rows` are those of ops/triton/weight_tiles.py.

    bias        (pointer or None, the stride between the matrices of a stack)
    TILE        (N columns, PARTS, K, how the weights are dequantized)
    ACTIVATION  (kind or None, a, b). It is never None itself, because Triton 3.6 cannot evaluate `is None`
                on a tuple that holds a string.
"""

import triton
import triton.language as tl

from atomlike.ops.triton.tiles import activated, dot, load_f32, row_at, store
from atomlike.ops.triton.weight_tiles import (
    DATA,
    ROW_SCALE,
    SCALE,
    ZEROS,
    row_pointers,
    unpacked,
    weight_tile,
    zeros_in_scales,
)

EXPERT_ROWS = tl.constexpr(16)  # an expert's rows are multiplied this many at a time
COLUMN_STEP = tl.constexpr(8)  # workgroups divide the columns at multiples of this


@triton.jit
def _by_part(row_ptrs, start, WIDTH: tl.constexpr, PARTS: tl.constexpr, COUNT: tl.constexpr):
    """Load [PARTS, COUNT, N] from column `start` on, of the rows at `row_ptrs` [N]; zeros past WIDTH."""
    column = start + tl.arange(0, PARTS)[:, None, None] * COUNT + tl.arange(0, COUNT)[None, :, None]
    where = row_ptrs[None, None, :] + column
    # Weights are read once a step, so they should not push activations out of the cache.
    if WIDTH % (PARTS * COUNT) == 0:
        values = tl.load(where, cache_modifier=".cg")
    else:
        values = tl.load(where, column < WIDTH, other=0.0, cache_modifier=".cg")
    return values


@triton.jit
def _product(x_rows, live, weight, member, features, FORMAT: tl.constexpr, TILE: tl.constexpr):
    """float32 [rows, features], from a pointer to each row of x."""
    INPUTS: tl.constexpr = FORMAT[0]
    GROUP: tl.constexpr = FORMAT[1]
    N: tl.constexpr = TILE[0]
    PARTS: tl.constexpr = TILE[1]
    K: tl.constexpr = TILE[2]
    rows = (member, 0, features)
    w = row_pointers(weight[DATA], (member, features, 0))
    part = tl.arange(0, PARTS)[:, None, None] * K
    total = tl.full((PARTS, x_rows.shape[0], N), 0, tl.float32)
    for start in range(0, INPUTS, PARTS * K):
        inputs = start + part + tl.arange(0, K)[None, None, :]
        x = tl.load(x_rows[None, :, None] + inputs, live[None, :, None] & (inputs < INPUTS), other=0.0)
        if TILE[3] == "plain":
            weights = _by_part(w, start, INPUTS, PARTS, K)
            total = dot(x if x.dtype == weights.dtype else x.to(tl.float32), weights, total)
        elif TILE[3] == "by part":  # a part lies within one group, so its sums are scaled and not its weights
            group = tl.minimum(start + part, INPUTS - 1) // GROUP
            scale = tl.load(row_pointers(weight[SCALE], rows)[None, None, :] + group)
            if FORMAT[2] == "native":
                weights = _by_part(w, start, INPUTS, PARTS, K)
            else:
                pairs = _by_part(w, start // 2, INPUTS // 2, PARTS, K // 2)
                weights = unpacked(pairs.permute(0, 2, 1), FORMAT).permute(0, 2, 1)
                if FORMAT[4] != 0:
                    weights -= FORMAT[3] + zeros_in_scales(scale, FORMAT)
                elif weight[ZEROS][0] is None:
                    weights -= FORMAT[3]
                else:
                    zeros = tl.load(row_pointers(weight[ZEROS], rows)[None, None, :] + group)
                    weights -= zeros.to(tl.float32)
            total += dot(x, weights) * scale.to(tl.float32)
        elif TILE[3] == "in hardware":  # MXFP4
            pairs = _by_part(w, start // 2, INPUTS // 2, PARTS, K // 2)
            scales = row_pointers(weight[SCALE], rows)
            scale = _by_part(scales, start // GROUP, INPUTS // GROUP, PARTS, K // GROUP)
            kind: tl.constexpr = "bf16" if x.dtype.is_bf16() else "fp16"
            total = tl.dot_scaled(x, None, kind, pairs, scale.permute(0, 2, 1), "e2m1", total)
        else:
            weights = weight_tile(weight, (member, features[:, None], 0), start, FORMAT, PARTS * K)
            total = dot(x, weights.reshape(N, PARTS, K).permute(1, 2, 0), total)
    sums = tl.sum(total, 0)
    if weight[ROW_SCALE][0] is not None:
        sums *= tl.load(row_pointers(weight[ROW_SCALE], rows))[None, :]
    return sums


@triton.jit
def _project(
    x_rows, live, weight, bias, member, first, end, out_rows, gated_rows,
    OUTPUTS: tl.constexpr, FORMAT: tl.constexpr, TILE: tl.constexpr, ACTIVATION: tl.constexpr,
):  # fmt: skip
    """Columns `first` up to `end` of the product with one `member` of a stack go to `out_rows`.

    With an activation, the matrix is the gate rows followed by the up rows. The same columns of both halves
    are then computed together, and the activated values go to `gated_rows`.
    """
    N: tl.constexpr = TILE[0]
    HALVES: tl.constexpr = 1 if ACTIVATION[0] is None else 2
    offset = tl.arange(0, N)
    for start in range(first, end, N // HALVES):
        column = start + offset // HALVES
        features = tl.minimum(column, end - 1) + offset % HALVES * (OUTPUTS // 2)
        values = _product(x_rows, live, weight, member, features, FORMAT, TILE)
        if bias[0] is not None:
            values += tl.load(row_at(bias[0], member, bias[1]) + features)[None, :]
        if out_rows is not None:
            store(out_rows[:, None] + features[None, :], values, live[:, None] & (column < end)[None, :])
        if ACTIVATION[0] is not None:
            gate, up = values.reshape(x_rows.shape[0], N // 2, 2).split()
            gated = activated(gate, up, ACTIVATION[0], ACTIVATION[1], ACTIVATION[2])
            columns = start + tl.arange(0, N // 2)[None, :]
            store(gated_rows[:, None] + columns, gated, live[:, None] & (columns < end))


@triton.jit
def linear(
    at, num_tokens, x, x_row, x_head, weight, bias, out, gated,
    NUM_HEADS: tl.constexpr, ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr, FORMAT: tl.constexpr, TILE: tl.constexpr, ACTIVATION: tl.constexpr,
):  # fmt: skip
    head, first, end = at
    row = tl.arange(0, ROWS)
    _project(
        x + head * x_head + row * x_row, row < num_tokens, weight, bias, head, first, end,
        out + (row * NUM_HEADS + head) * OUTPUTS, None if gated is None else gated + row * (OUTPUTS // 2),
        OUTPUTS, FORMAT, TILE, ACTIVATION,
    )  # fmt: skip


@triton.jit
def experts(
    at, num_workgroups, num_tokens, x, x_row, x_pair, ids, ids_row, first_expert, num_local, top_k, weight,
    bias, out,
    ROWS: tl.constexpr, TOP_K_PADDED: tl.constexpr, EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr, FORMAT: tl.constexpr, TILE: tl.constexpr, ACTIVATION: tl.constexpr,
):  # fmt: skip
    """One projection of the chosen experts. `out[row, k_idx]` is the result of the row's k_idx-th expert.

    Every workgroup finds the step's distinct experts for itself, and takes an equal share of their columns,
    laid end to end. So the load is even whatever the routing, although the schedule was made without it.
    """
    WIDTH: tl.constexpr = OUTPUTS if ACTIVATION[0] is None else OUTPUTS // 2
    row, k_idx = tl.arange(0, ROWS)[:, None], tl.arange(0, TOP_K_PADDED)[None, :]
    chosen = (
        tl.load(ids + row * ids_row + k_idx, (row < num_tokens) & (k_idx < top_k), other=-1) - first_expert
    )
    flat = chosen.reshape(ROWS * TOP_K_PADDED)
    wanted = (tl.histogram(flat, EXPERTS, (flat >= 0) & (flat < num_local)) > 0).to(tl.int32)
    running_count, columns = tl.cumsum(wanted, 0), tl.sum(wanted) * WIDTH
    share = tl.cdiv(columns, num_workgroups * COLUMN_STEP) * COLUMN_STEP
    low = at[0] * share
    high = tl.minimum(low + share, columns)
    for nth in range(low // WIDTH, tl.where(low < high, tl.cdiv(high, WIDTH), 0)):
        expert = tl.sum((running_count <= nth).to(tl.int32))
        first, end = tl.maximum(low - nth * WIDTH, 0), tl.minimum(high - nth * WIDTH, WIDTH)
        pairs = tl.max(tl.where(chosen == expert, row * top_k + k_idx, -1), 1)  # by row
        nth_row = tl.cumsum((pairs >= 0).to(tl.int32), 0)
        for done in range(0, tl.max(nth_row), EXPERT_ROWS):
            in_pass = nth_row[None, :] == done + 1 + tl.arange(0, EXPERT_ROWS)[:, None]
            pair = tl.max(tl.where(in_pass, pairs[None, :], -1), 1)
            x_rows, out_rows = x + pair // top_k * x_row + pair % top_k * x_pair, out + pair * WIDTH
            _project(
                x_rows, pair >= 0, weight, bias, expert, first, end,
                out_rows if ACTIVATION[0] is None else None, out_rows, OUTPUTS, FORMAT, TILE, ACTIVATION,
            )  # fmt: skip


@triton.jit
def combine(
    at, results, ids, ids_row, weights, weights_row, first_expert, num_local, top_k, out,
    WIDTH: tl.constexpr, TOP_K_PADDED: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    """The weighted sum of a row's `results` from the experts of this shard."""
    row, k_idx, column = at[0], tl.arange(0, TOP_K_PADDED)[:, None], at[1] * N + tl.arange(0, N)
    expert = tl.load(ids + row * ids_row + k_idx, k_idx < top_k, other=-1) - first_expert
    local = (expert >= 0) & (expert < num_local)
    values = load_f32(
        results + (row * top_k + k_idx) * WIDTH + column[None, :], local & (column[None, :] < WIDTH)
    )
    total = tl.sum(values * load_f32(weights + row * weights_row + k_idx, local), 0)
    store(out + row * WIDTH + column, total, column < WIDTH)
