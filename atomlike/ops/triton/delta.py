"""The gated delta rule: row by row for decode, and in chunks of matrix products for prefill.

A run is the rows of one sequence that lie in one aligned chunk, up to a row whose state is saved. With S the
state before a run and G the running sum of its log-decays g, the rule unrolls to

    new = U - W S,    out = (q e^G) S + P new,    S' = e^G[last] S + (k e^(G[last] - G))^T new,

where [U, W] = (I + L)^-1 beta [v, k e^G], L[i, j] = beta[i] k[i] . k[j] e^(G[i] - G[j]) for j < i, and
P[i, j] = q[i] . k[j] e^(G[i] - G[j]) for j <= i. `delta_prepare` finds all that does not depend on S, for
every chunk at once; `delta_scan` then carries S along each sequence.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from atomlike.ops import calls
from atomlike.ops.triton.cards import Card
from atomlike.ops.triton.conv import PREVIOUS_ROW
from atomlike.ops.triton.launch import Step, cdiv, kernel, launch, padded
from atomlike.ops.triton.tiles import INF, dot, floats, here, only_if, row_at, store

RECURRENT_ROWS = 16  # sequences up to this long go row by row


@triton.jit
def _unit(x, AXIS: tl.constexpr):
    return x * tl.rsqrt(tl.sum(x * x, AXIS, keep_dims=True) + 1e-6)


@triton.jit
def _log_decay(z, rate, BOUND: tl.constexpr):
    if BOUND is None:
        # log(1 + e) loses a small e to rounding, and its series does not.
        e = tl.exp(-tl.abs(z))
        g = -rate * (tl.where(z < 0, 0.0, z) + tl.where(e < 0.01, e * (1 - e * (0.5 - e / 3)), tl.log(1 + e)))
    else:
        g = BOUND * tl.sigmoid(rate * z)
    return g


@kernel
def delta_recurrent(
    at, q, q_row, q_head, k, k_row, k_head, v, v_row, v_head, decay, decay_row, decay_head,
    beta, beta_row, beta_head, decay_bias, decay_bias_row, rate, reads, writes, cache, cache_block, out, rows,
    BOUND: tl.constexpr, KEYED: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr,
    WIDTH: tl.constexpr, V_WIDTH: tl.constexpr, K: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    """The tile at a sequence's first row runs the sequence, for N value features of one head."""
    row, head, j = here(at)
    read = tl.load(reads + row)
    if read != PREVIOUS_ROW:
        key, value = tl.arange(0, K)[:, None], j * N + tl.arange(0, N)[None, :]
        keys, values = key < WIDTH, value < V_WIDTH
        cells, gate = (head * WIDTH + key) * V_WIDTH + value, key if KEYED else key * 0
        state = floats(row_at(cache, read, cache_block) + cells, only_if(read >= 0, keys & values))
        bias, speed = floats(decay_bias + head * decay_bias_row + gate, keys), tl.load(rate + head)
        going = row < rows
        while going:
            query = _unit(floats(row_at(q, row, q_row) + head // GROUP * q_head + key, keys), 0) * WIDTH**-0.5
            address = _unit(floats(row_at(k, row, k_row) + head // GROUP * k_head + key, keys), 0)
            z = floats(row_at(decay, row, decay_row) + head * decay_head + gate, keys) + bias
            strength = tl.sigmoid(tl.load(row_at(beta, row, beta_row) + head * beta_head).to(tl.float32))
            target = floats(row_at(v, row, v_row) + head * v_head + value, values)
            state *= tl.exp(_log_decay(z, speed, BOUND))
            state += address * (strength * (target - tl.sum(state * address, 0, keep_dims=True)))
            store(
                row_at(out, row * HEADS + head, V_WIDTH) + value,
                tl.sum(state * query, 0, keep_dims=True),
                values,
            )
            write = tl.load(writes + row)
            tl.store(row_at(cache, write, cache_block) + cells, state, only_if(write >= 0, keys & values))
            row += 1
            going = tl.load(reads + row, row < rows, other=0) == PREVIOUS_ROW


@triton.jit
def _summed(mask, g, KEYED: tl.constexpr):
    """Row i sums the rows of g that `mask[i]` marks. All terms have one sign, so nothing cancels."""
    return dot(mask.to(tl.float32), g) if KEYED else tl.sum(tl.where(mask, g.T, 0.0), 1, keep_dims=True)


@triton.jit
def _solve(query, address, g, strength, together, dtype: tl.constexpr, KEYED: tl.constexpr, M: tl.constexpr):
    """(I + L)^-1 and P, from blocks that double in size. Each step joins two halves: the decay from a row of
    the first to a row of the second is split at their border, into two factors that cannot overflow."""
    i, j = tl.arange(0, M)[:, None], tl.arange(0, M)[None, :]
    inverse = (i == j).to(tl.float32)
    attention = inverse * tl.sum(query * address, 1, keep_dims=True)
    if not KEYED:
        fade = tl.exp(dot(tl.where(j <= i, g.T, 0.0), (i > j).to(tl.float32)))
        overlap = dot(address.to(dtype), address.T) * fade
        attention = tl.where(together & (j <= i), dot(query.to(dtype), address.T) * fade, 0.0)
    half = 1
    while half < M:
        across = together & (i > j) & ((i ^ j) // half == 1)
        if KEYED:
            fade = tl.exp(_summed(((i ^ j) < half) & tl.where(i & half != 0, j <= i, j > i), g, KEYED))
            faded = (address * fade).to(dtype)
            overlap = dot(faded, faded.T)
            attention = tl.where(across, dot((query * fade).to(dtype), faded.T), attention)
        inverse -= dot(dot(inverse, tl.where(across, strength * overlap, 0.0)), inverse)
        half *= 2
    return inverse, attention


@kernel
def delta_prepare(
    at, q, q_row, q_head, k, k_row, k_head, v, v_row, v_head, decay, decay_row, decay_head,
    beta, beta_row, beta_head, decay_bias, decay_bias_row, rate, reads, writes,
    u, w, p, faded_q, faded_k, kept, rows,
    BOUND: tl.constexpr, KEYED: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr,
    WIDTH: tl.constexpr, V_WIDTH: tl.constexpr, M: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
):  # fmt: skip
    chunk, head, _ = here(at)
    i, j = tl.arange(0, M)[:, None], tl.arange(0, M)[None, :]
    row, key, value = chunk * M + i, tl.arange(0, K)[None, :], tl.arange(0, V)[None, :]
    live = row < rows
    keys, values = live & (key < WIDTH), live & (value < V_WIDTH)
    gate = tl.arange(0, K if KEYED else 1)[None, :]
    query = _unit(floats(row_at(q, row, q_row) + head // GROUP * q_head + key, keys), 1) * WIDTH**-0.5
    address = _unit(floats(row_at(k, row, k_row) + head // GROUP * k_head + key, keys), 1)
    target = floats(row_at(v, row, v_row) + head * v_head + value, values)
    strength = tl.sigmoid(floats(row_at(beta, row, beta_row) + head * beta_head, live))
    z = floats(row_at(decay, row, decay_row) + head * decay_head + gate, live & (gate < WIDTH))
    g = _log_decay(
        z + floats(decay_bias + head * decay_bias_row + gate, gate < WIDTH), tl.load(rate + head), BOUND
    )

    # Sequences share a chunk, and zero times NaN is NaN. So a broken row is left out here, and marked in U.
    probe = tl.sum(query + address + g, 1, keep_dims=True) + tl.sum(target, 1, keep_dims=True) + strength
    sound = tl.abs(probe) < INF
    query, address, target = (
        tl.where(sound, query, 0.0),
        tl.where(sound, address, 0.0),
        tl.where(sound, target, 0.0),
    )
    g, strength = tl.where(sound, g, 0.0), tl.where(sound, strength, 0.0)

    saved = tl.load(writes + row, live, other=0) >= 0
    last = saved | (tl.load(reads + row + 1, row + 1 < rows, other=0) != PREVIOUS_ROW) | (i == M - 1)
    run = tl.sum((last.T & (j < i)).to(tl.int32), 1, keep_dims=True)
    together = run == run.T
    dtype: tl.constexpr = w.dtype.element_ty
    inverse, attention = _solve(query, address, g, strength, together, dtype, KEYED, M)
    since, until = (
        tl.exp(_summed(together & (j <= i), g, KEYED)),
        tl.exp(_summed(together & (j > i), g, KEYED)),
    )

    vector, inverse = row * HEADS + head, inverse * strength.T
    store(row_at(u, vector, V_WIDTH) + value, tl.where(sound, dot(inverse, target), probe - probe), values)
    store(row_at(w, vector, WIDTH) + key, dot(inverse, address * since), keys)
    store(row_at(p, vector, M) + j, attention, live)
    store(row_at(faded_q, vector, WIDTH) + key, query * since, keys)
    store(row_at(faded_k, vector, WIDTH) + key, address * until, keys)
    tl.store(row_at(kept, vector, WIDTH if KEYED else 1) + gate, since, live & last & (gate < WIDTH))


@kernel
def delta_scan(
    at, u, w, p, faded_q, faded_k, kept, starts, reads, writes, cache, cache_block, out,
    KEYED: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr, V_WIDTH: tl.constexpr,
    M: tl.constexpr, K: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    sequence, head, j = here(at)
    first, end = tl.load(starts + sequence), tl.load(starts + sequence + 1)
    key, value = tl.arange(0, K), j * N + tl.arange(0, N)[None, :]
    cells, inside = (
        (head * WIDTH + key[:, None]) * V_WIDTH + value,
        (key[:, None] < WIDTH) & (value < V_WIDTH),
    )
    read = tl.load(reads + first, first < end, other=-1)
    state = floats(row_at(cache, read, cache_block) + cells, only_if(read >= 0, inside))
    while first < end:
        row = first // M * M + tl.arange(0, M)[:, None]
        saved = tl.load(writes + row, (row >= first) & (row < end), other=-1) >= 0
        last = tl.min(tl.where(saved, row, tl.minimum(first // M * M + M, end) - 1))
        live, vector = (row >= first) & (row <= last), row * HEADS + head
        keys, values = live & (key[None, :] < WIDTH), live & (value < V_WIDTH)
        by_key = vector.to(tl.int64) * WIDTH + key[None, :]
        new = floats(row_at(u, vector, V_WIDTH) + value, values) - dot(
            tl.load(w + by_key, keys, other=0.0), state
        )
        result = dot(tl.load(faded_q + by_key, keys, other=0.0), state)
        result = dot(tl.load(row_at(p, vector, M) + tl.arange(0, M)[None, :], live, other=0.0), new, result)
        store(row_at(out, vector, V_WIDTH) + value, result, values)
        fades = row_at(kept, last * HEADS + head, WIDTH if KEYED else 1)
        state *= floats(fades + key, key < WIDTH)[:, None] if KEYED else tl.load(fades)
        state = dot(tl.load(faded_k + by_key, keys, other=0.0).T, new, state)
        write = tl.load(writes + last)
        if write >= 0:
            tl.store(row_at(cache, write, cache_block) + cells, state, inside)
        first = last + 1


def plan_delta(call: calls.GatedDeltaRule, card: Card) -> list[Step]:
    (rows, heads, v_width), (_, key_heads, width), tile = call.v.shape, call.k.shape, card.chunk
    states, n = call.metadata, min(tile.n, padded(v_width, least=16))
    args: dict[str, Any] = dict(  # noqa: C408
        q=call.q, k=call.k, v=call.v, decay=call.decay, beta=call.beta, decay_bias=call.decay_bias,
        rate=call.rate, starts=states.query_start_loc, reads=states.state_reads, writes=states.state_writes,
        cache=call.cache, out=call.out, rows=rows,
        BOUND=call.bound, KEYED=call.decay.shape[2] > 1, HEADS=heads, GROUP=heads // key_heads,
        WIDTH=width, V_WIDTH=v_width, M=tile.m, N=n, K=padded(width, least=16), V=padded(v_width, least=16),
    )  # fmt: skip
    if states.max_query_len <= RECURRENT_ROWS:
        return [launch(delta_recurrent, (rows, heads, cdiv(v_width, n)), tile, **args)]
    widths = {"w": width, "p": tile.m, "faded_q": width, "faded_k": width}
    args |= {name: call.out.new_empty(rows, heads, size) for name, size in widths.items()}
    args["u"] = call.out.new_empty(call.out.shape, dtype=torch.float32)
    args["kept"] = call.out.new_empty(call.decay.shape, dtype=torch.float32)
    return [
        launch(delta_prepare, (cdiv(rows, tile.m), heads), tile, **args),
        launch(delta_scan, (len(states.query_start_loc) - 1, heads, cdiv(v_width, n)), tile, **args),
    ]
