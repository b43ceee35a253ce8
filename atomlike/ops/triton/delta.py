"""The gated delta rule: row by row for decode, and in chunks of matrix products for prefill.

Chunks are M rows, aligned in the batch. A run is the rows of one sequence in one chunk, and it also ends at
any row whose state is saved. With S the state before a run, and G the running sum of its log-decays g, the
rule unrolls to

    new = U - W S,    out = (q e^G) S + P new,    S' = e^G[last] S + (k e^(G[last] - G))^T new,

where [U, W] = (I + L)^-1 beta [v, k e^G], L[i, j] = beta[i] k[i] . k[j] e^(G[i] - G[j]) for j < i, and
P[i, j] = q[i] . k[j] e^(G[i] - G[j]) for j <= i. `delta_prepare` finds all that does not depend on S, for
every chunk at once. `delta_scan` then advances S along each sequence. PER_KEY says that each key feature has
a decay of its own.

A sequence that replays records (ReplaySSM) always goes row by row, whatever else is in its step.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from atomlike.ops import calls
from atomlike.ops.triton.cards import CardConfig
from atomlike.ops.triton.launch import Launchable, cdiv, kernel, launch, padded
from atomlike.ops.triton.recurrent import NO_REPLAY, PREVIOUS_ROW, record_at, replay_arguments
from atomlike.ops.triton.tiles import INF, dot, load_f32, mask_if, row_at, softplus, store, tile_coords

RECURRENT_ROWS = 16  # sequences up to this long go row by row
_LEAST_FEATURES = 16  # the narrowest matrix instruction


@triton.jit
def _l2_normalize(x, AXIS: tl.constexpr):
    return x * tl.rsqrt(tl.sum(x * x, AXIS, keep_dims=True) + 1e-6)


@triton.jit
def _log_decay(z, rate, BOUND: tl.constexpr):
    return -rate * softplus(z) if BOUND is None else BOUND * tl.sigmoid(rate * z)


@triton.jit
def _advance(state, k, v, decay, beta, bias, rate, BOUND: tl.constexpr):
    """The [K, N] state after one more token. `k`, `decay` and `bias` are [K, 1], and `v` is [1, N]."""
    k_unit = _l2_normalize(k, 0)
    state *= tl.exp(_log_decay(decay + bias, rate, BOUND))
    return state + k_unit * (tl.sigmoid(beta) * (v - tl.sum(state * k_unit, 0, keep_dims=True)))


@kernel
def delta_recurrent(
    at, q, q_row, q_head, k, k_row, k_head, v, v_row, v_head, decay, decay_row, decay_head,
    beta, beta_row, beta_head, decay_bias, decay_bias_row, rate, query_start_loc, state_reads, state_writes,
    cache, cache_block, out, num_tokens,
    records, req_pool_indices, positions, state_lens, fold_lens, fold_writes,
    BOUND: tl.constexpr, PER_KEY: tl.constexpr, NUM_HEADS: tl.constexpr, GROUP: tl.constexpr,
    K_HEAD_DIM: tl.constexpr, V_HEAD_DIM: tl.constexpr, RING_LEN: tl.constexpr, K: tl.constexpr,
    N: tl.constexpr,
):  # fmt: skip
    """The tile at a sequence's first row computes all of its rows, for N value features of one head.

    With `query_start_loc`, the grid counts sequences and not rows, and only those that replay are computed.
    """
    row, head, j = tile_coords(at)
    if query_start_loc is None:
        read = tl.load(state_reads + row)
    else:
        row, end = tl.load(query_start_loc + row), tl.load(query_start_loc + row + 1)
        wanted = tl.load(state_lens + row, row < end, other=NO_REPLAY) != NO_REPLAY
        read = tl.load(state_reads + row, wanted, other=PREVIOUS_ROW)
    if read != PREVIOUS_ROW:
        key, value = tl.arange(0, K)[:, None], j * N + tl.arange(0, N)[None, :]
        keys, values = key < K_HEAD_DIM, value < V_HEAD_DIM
        cells, gate = (head * K_HEAD_DIM + key) * V_HEAD_DIM + value, key if PER_KEY else key * 0
        state = load_f32(row_at(cache, read, cache_block) + cells, mask_if(read >= 0, keys & values))
        bias, decay_rate = load_f32(decay_bias + head * decay_bias_row + gate, keys), tl.load(rate + head)
        if records is not None:
            # Where this tile's inputs are in a record.
            DECAYS: tl.constexpr = K_HEAD_DIM if PER_KEY else 1
            V_START: tl.constexpr = NUM_HEADS // GROUP * K_HEAD_DIM
            DECAY_START: tl.constexpr = V_START + NUM_HEADS * V_HEAD_DIM
            BETA_START: tl.constexpr = DECAY_START + NUM_HEADS * DECAYS
            WIDTH: tl.constexpr = BETA_START + NUM_HEADS
            k_at, v_at = head // GROUP * K_HEAD_DIM + key, V_START + head * V_HEAD_DIM + value
            decay_at, beta_at = DECAY_START + head * DECAYS + gate, BETA_START + head

            position, ring = tl.load(state_lens + row), tl.load(req_pool_indices + row)
            replays = position != NO_REPLAY
            first_position = tl.load(positions + row, replays, other=NO_REPLAY)
            fold_len, fold_write = tl.load(fold_lens + row), tl.load(fold_writes + row)
            while position < first_position:
                record = record_at(records, ring, position, RING_LEN, WIDTH)
                state = _advance(
                    state, load_f32(record + k_at, keys), load_f32(record + v_at, values),
                    load_f32(record + decay_at, keys), tl.load(record + beta_at).to(tl.float32), bias,
                    decay_rate, BOUND,
                )  # fmt: skip
                position += 1
                if (position == fold_len) & (fold_write >= 0):
                    tl.store(row_at(cache, fold_write, cache_block) + cells, state, keys & values)
        in_sequence = row < num_tokens
        while in_sequence:
            q_unit = _l2_normalize(load_f32(row_at(q, row, q_row) + head // GROUP * q_head + key, keys), 0)
            q_unit *= K_HEAD_DIM**-0.5
            k_in = load_f32(row_at(k, row, k_row) + head // GROUP * k_head + key, keys)
            decay_in = load_f32(row_at(decay, row, decay_row) + head * decay_head + gate, keys)
            beta_in = tl.load(row_at(beta, row, beta_row) + head * beta_head).to(tl.float32)
            v_in = load_f32(row_at(v, row, v_row) + head * v_head + value, values)
            state = _advance(state, k_in, v_in, decay_in, beta_in, bias, decay_rate, BOUND)
            store(
                row_at(out, row * NUM_HEADS + head, V_HEAD_DIM) + value,
                tl.sum(state * q_unit, 0, keep_dims=True),
                values,
            )
            write = tl.load(state_writes + row)
            tl.store(row_at(cache, write, cache_block) + cells, state, mask_if(write >= 0, keys & values))
            if records is not None:
                # Of the tiles that share an input, the first records it.
                record, first_tile = record_at(records, ring, position, RING_LEN, WIDTH), replays & (j == 0)
                tl.store(record + k_at, k_in, mask_if(first_tile & (head % GROUP == 0), keys))
                tl.store(record + v_at, v_in, mask_if(replays, values))
                tl.store(record + decay_at, decay_in, mask_if(first_tile, key < DECAYS))
                tl.store(record + beta_at, beta_in, first_tile)
                position += 1
            row += 1
            in_sequence = tl.load(state_reads + row, row < num_tokens, other=0) == PREVIOUS_ROW


@triton.jit
def _summed(mask, g, PRECISION: tl.constexpr, PER_KEY: tl.constexpr):
    """Row i sums the rows of g that `mask[i]` marks. All terms have one sign, so nothing cancels."""
    if PER_KEY:
        sums = tl.dot(mask.to(tl.float32), g, input_precision=PRECISION)
    else:
        sums = tl.sum(tl.where(mask, g.T, 0.0), 1, keep_dims=True)
    return sums


@triton.jit
def _solve(
    q_unit, k_unit, g, update_gate, same_run,
    dtype: tl.constexpr, PRECISION: tl.constexpr, PER_KEY: tl.constexpr, M: tl.constexpr,
):  # fmt: skip
    """Compute (I + L)^-1 and P, from diagonal blocks that double in size.

    Each round joins two halves. The decay from a row of the first half to a row of the second is split at
    their border into two factors, neither of which can overflow.
    """
    i, j = tl.arange(0, M)[:, None], tl.arange(0, M)[None, :]
    inverse = (i == j).to(tl.float32)
    attention = inverse * tl.sum(q_unit * k_unit, 1, keep_dims=True)
    if not PER_KEY:
        pair_decay = tl.exp(
            tl.dot(tl.where(j <= i, g.T, 0.0), (i > j).to(tl.float32), input_precision=PRECISION)
        )
        overlap = dot(k_unit.to(dtype), k_unit.T) * pair_decay
        attention = tl.where(same_run & (j <= i), dot(q_unit.to(dtype), k_unit.T) * pair_decay, 0.0)
    half = 1
    while half < M:
        across = same_run & (i > j) & ((i ^ j) // half == 1)
        if PER_KEY:
            pair_decay = tl.exp(
                _summed(((i ^ j) < half) & tl.where(i & half != 0, j <= i, j > i), g, PRECISION, PER_KEY)
            )
            k_decayed = (k_unit * pair_decay).to(dtype)
            overlap = dot(k_decayed, k_decayed.T)
            attention = tl.where(across, dot((q_unit * pair_decay).to(dtype), k_decayed.T), attention)
        coupling = tl.dot(inverse, tl.where(across, update_gate * overlap, 0.0), input_precision=PRECISION)
        inverse -= tl.dot(coupling, inverse, input_precision=PRECISION)
        half *= 2
    return inverse, attention


@kernel
def delta_prepare(
    at, q, q_row, q_head, k, k_row, k_head, v, v_row, v_head, decay, decay_row, decay_head,
    beta, beta_row, beta_head, decay_bias, decay_bias_row, rate, state_reads, state_writes,
    u, w, p, decayed_q, decayed_k, run_decay, num_tokens,
    BOUND: tl.constexpr, PER_KEY: tl.constexpr, NUM_HEADS: tl.constexpr, GROUP: tl.constexpr,
    K_HEAD_DIM: tl.constexpr, V_HEAD_DIM: tl.constexpr, M: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    chunk, head, _ = tile_coords(at)
    i, j = tl.arange(0, M)[:, None], tl.arange(0, M)[None, :]
    row, key, value = chunk * M + i, tl.arange(0, K)[None, :], tl.arange(0, V)[None, :]
    live = row < num_tokens
    keys, values = live & (key < K_HEAD_DIM), live & (value < V_HEAD_DIM)
    gate = tl.arange(0, K if PER_KEY else 1)[None, :]
    q_unit = (
        _l2_normalize(load_f32(row_at(q, row, q_row) + head // GROUP * q_head + key, keys), 1)
        * K_HEAD_DIM**-0.5
    )
    k_unit = _l2_normalize(load_f32(row_at(k, row, k_row) + head // GROUP * k_head + key, keys), 1)
    v_values = load_f32(row_at(v, row, v_row) + head * v_head + value, values)
    update_gate = tl.sigmoid(load_f32(row_at(beta, row, beta_row) + head * beta_head, live))
    z = load_f32(row_at(decay, row, decay_row) + head * decay_head + gate, live & (gate < K_HEAD_DIM))
    g = _log_decay(
        z + load_f32(decay_bias + head * decay_bias_row + gate, gate < K_HEAD_DIM),
        tl.load(rate + head),
        BOUND,
    )

    # Sequences share a chunk, and zero times NaN is NaN. So that a row which is not finite cannot spoil other
    # sequences, it is zeroed here, and its row of U is set to NaN below.
    checksum = (
        tl.sum(q_unit + k_unit + g, 1, keep_dims=True) + tl.sum(v_values, 1, keep_dims=True) + update_gate
    )
    finite = tl.abs(checksum) < INF
    q_unit, k_unit, v_values = (
        tl.where(finite, q_unit, 0.0),
        tl.where(finite, k_unit, 0.0),
        tl.where(finite, v_values, 0.0),
    )
    g, update_gate = tl.where(finite, g, 0.0), tl.where(finite, update_gate, 0.0)

    saved = tl.load(state_writes + row, live, other=0) >= 0
    last = (
        saved | (tl.load(state_reads + row + 1, row + 1 < num_tokens, other=0) != PREVIOUS_ROW) | (i == M - 1)
    )
    run = tl.sum((last.T & (j < i)).to(tl.int32), 1, keep_dims=True)
    same_run = run == run.T
    dtype: tl.constexpr = w.dtype.element_ty
    inverse, attention = _solve(q_unit, k_unit, g, update_gate, same_run, dtype, PRECISION, PER_KEY, M)
    decay_in, decay_out = (
        tl.exp(_summed(same_run & (j <= i), g, PRECISION, PER_KEY)),
        tl.exp(_summed(same_run & (j > i), g, PRECISION, PER_KEY)),
    )

    vector, inverse = row * NUM_HEADS + head, inverse * update_gate.T
    store(
        row_at(u, vector, V_HEAD_DIM) + value,
        tl.where(finite, tl.dot(inverse, v_values, input_precision=PRECISION), checksum - checksum),
        values,
    )
    store(
        row_at(w, vector, K_HEAD_DIM) + key,
        tl.dot(inverse, k_unit * decay_in, input_precision=PRECISION),
        keys,
    )
    store(row_at(p, vector, M) + j, attention, live)
    store(row_at(decayed_q, vector, K_HEAD_DIM) + key, q_unit * decay_in, keys)
    store(row_at(decayed_k, vector, K_HEAD_DIM) + key, k_unit * decay_out, keys)
    tl.store(
        row_at(run_decay, vector, K_HEAD_DIM if PER_KEY else 1) + gate,
        decay_in,
        live & last & (gate < K_HEAD_DIM),
    )


@kernel
def delta_scan(
    at, u, w, p, decayed_q, decayed_k, run_decay, query_start_loc, state_reads, state_writes, state_lens,
    cache, cache_block, out,
    PER_KEY: tl.constexpr, NUM_HEADS: tl.constexpr, K_HEAD_DIM: tl.constexpr, V_HEAD_DIM: tl.constexpr,
    M: tl.constexpr, K: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    sequence, head, j = tile_coords(at)
    first, end = tl.load(query_start_loc + sequence), tl.load(query_start_loc + sequence + 1)
    if state_lens is not None:  # a sequence that replays is left to `delta_recurrent`
        end = tl.where(tl.load(state_lens + first, first < end, other=NO_REPLAY) == NO_REPLAY, end, first)
    key, value = tl.arange(0, K), j * N + tl.arange(0, N)[None, :]
    cells, inside = (
        (head * K_HEAD_DIM + key[:, None]) * V_HEAD_DIM + value,
        (key[:, None] < K_HEAD_DIM) & (value < V_HEAD_DIM),
    )
    read = tl.load(state_reads + first, first < end, other=-1)
    state = load_f32(row_at(cache, read, cache_block) + cells, mask_if(read >= 0, inside))
    while first < end:
        row = first // M * M + tl.arange(0, M)[:, None]
        saved = tl.load(state_writes + row, (row >= first) & (row < end), other=-1) >= 0
        last = tl.min(tl.where(saved, row, tl.minimum(first // M * M + M, end) - 1))
        live, vector = (row >= first) & (row <= last), row * NUM_HEADS + head
        keys, values = live & (key[None, :] < K_HEAD_DIM), live & (value < V_HEAD_DIM)
        by_key = vector.to(tl.int64) * K_HEAD_DIM + key[None, :]
        new = load_f32(row_at(u, vector, V_HEAD_DIM) + value, values) - dot(
            tl.load(w + by_key, keys, other=0.0), state
        )
        result = dot(tl.load(decayed_q + by_key, keys, other=0.0), state)
        result = dot(tl.load(row_at(p, vector, M) + tl.arange(0, M)[None, :], live, other=0.0), new, result)
        store(row_at(out, vector, V_HEAD_DIM) + value, result, values)
        run_decay_ptr = row_at(run_decay, last * NUM_HEADS + head, K_HEAD_DIM if PER_KEY else 1)
        state *= (
            load_f32(run_decay_ptr + key, key < K_HEAD_DIM)[:, None] if PER_KEY else tl.load(run_decay_ptr)
        )
        state = dot(tl.load(decayed_k + by_key, keys, other=0.0).T, new, state)
        write = tl.load(state_writes + last)
        if write >= 0:
            tl.store(row_at(cache, write, cache_block) + cells, state, inside)
        first = last + 1


def delta_launches(call: calls.GatedDeltaRule, card: CardConfig) -> list[Launchable]:
    (num_tokens, num_heads, v_head_dim), (_, num_k_heads, k_head_dim), tile = (
        call.v.shape,
        call.k.shape,
        card.chunk,
    )
    metadata, n = call.metadata, min(tile.n, padded(v_head_dim, least=16))
    args: dict[str, Any] = dict(
        q=call.q, k=call.k, v=call.v, decay=call.decay, beta=call.beta, decay_bias=call.decay_bias,
        rate=call.rate, query_start_loc=metadata.query_start_loc, state_reads=metadata.state_reads,
        state_writes=metadata.state_writes, cache=call.cache, out=call.out, num_tokens=num_tokens,
        BOUND=call.bound, PER_KEY=call.decay.shape[2] > 1, NUM_HEADS=num_heads,
        GROUP=num_heads // num_k_heads, K_HEAD_DIM=k_head_dim, V_HEAD_DIM=v_head_dim, M=tile.m, N=n,
        K=padded(k_head_dim, least=16), V=padded(v_head_dim, least=16), **replay_arguments(call),
    )  # fmt: skip
    if metadata.max_query_len <= RECURRENT_ROWS:
        args["query_start_loc"] = None
        return [launch(delta_recurrent, (num_tokens, num_heads, cdiv(v_head_dim, n)), tile, **args)]
    widths = {"w": k_head_dim, "p": tile.m, "decayed_q": k_head_dim, "decayed_k": k_head_dim}
    args |= {name: call.out.new_empty(num_tokens, num_heads, size) for name, size in widths.items()}
    args["u"] = call.out.new_empty(call.out.shape, dtype=torch.float32)
    args["run_decay"] = call.out.new_empty(call.decay.shape, dtype=torch.float32)
    # Sums of decays and the inverse need more bits than the activations have. With each operand split into
    # two bfloat16 parts, three products keep about 16, in a fifth of the time that float32 takes on MI355X.
    # The interpreter has no such product.
    split = card.split_dot and call.out.itemsize == 2 and not triton.knobs.runtime.interpret
    args["PRECISION"] = "bf16x3" if split else "ieee"
    # A prompt's chunks follow each other, so only its heads and value features can spread over the card.
    if num_heads * cdiv(v_head_dim, n) < card.units:
        args["N"] = n = _LEAST_FEATURES
    by_sequence = len(metadata.query_start_loc) - 1, num_heads, cdiv(v_head_dim, n)
    launches: list[Launchable] = [
        launch(delta_prepare, (cdiv(num_tokens, tile.m), num_heads), tile, **args),
        launch(delta_scan, by_sequence, tile, **args),
    ]
    if metadata.replay is not None:
        launches.append(launch(delta_recurrent, by_sequence, tile, **args))
    return launches
