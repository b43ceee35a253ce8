"""Routing, and the grouped GEMMs of a mixture of experts.

A pair is a token and one of its chosen experts, numbered `row * top_k + k_idx`. A GEMM's tile takes pairs of
one expert, so that its weights are read once for all of them. Results are stored by pair and summed in order
of `k_idx`, so they do not depend on how the pairs were grouped into tiles.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from atomlike.ops import calls
from atomlike.ops.triton.cards import CardConfig, Tile
from atomlike.ops.triton.launch import (
    Launch,
    Launchable,
    cdiv,
    cut_vectors,
    kernel,
    launch,
    padded,
    whole_vectors,
)
from atomlike.ops.triton.matmul import product, product_args
from atomlike.ops.triton.product_tiles import expert_products, tile_of
from atomlike.ops.triton.rounding import room_for, rounded, store_rounded
from atomlike.ops.triton.tiles import (
    INF,
    activated,
    load_f32,
    row_at,
    softplus,
    store,
    tile_coords,
    tile_indices,
)
from atomlike.ops.weights import FEW_ROWS, Weight

_NO_INDEX = tl.constexpr(1 << 30)


@triton.jit
def _first_best(biased, index, allowed):
    """Along the last axis, the best allowed score and the lowest index that has it."""
    best = tl.max(tl.where(allowed, biased, -INF), -1, keep_dims=True)
    return best, tl.min(tl.where(allowed & (biased == best), index, _NO_INDEX), -1, keep_dims=True)


@triton.jit
def _best_groups_only(biased, real, TOP_GROUPS, SIZE, M, G, N):
    """Set `biased` [M, G * N] to -inf outside the groups whose two best experts sum highest."""
    grouped, members = biased.reshape(M, G, N), real.reshape(1, G, N)
    member = tl.arange(0, N)[None, None, :]
    group_scores, best_member = _first_best(grouped, member, members)
    if SIZE > 1:
        group_scores += _first_best(grouped, member, members & (member != best_member))[0]
    group_scores, group = group_scores.reshape(M, G), tl.arange(0, G)[None, :]
    excluded = tl.full((M, G), True, tl.int1)
    for _ in range(TOP_GROUPS):
        excluded &= group != _first_best(group_scores, group, excluded)[1]
    return tl.where(excluded[:, :, None], -INF, grouped).reshape(M, G * N)


@kernel
def route(
    at, logits, logits_row, bias, table, table_row, vocab_size, token_ids, scale, ids, weights, num_tokens,
    GROUPS: tl.constexpr, SIZE: tl.constexpr, TOP_GROUPS: tl.constexpr, TOP_K: tl.constexpr,
    SCORING: tl.constexpr, RENORMALIZE: tl.constexpr, M: tl.constexpr, G: tl.constexpr, N: tl.constexpr,
    TOP_K_PADDED: tl.constexpr,
):  # fmt: skip
    """Choose each row's experts. The GROUPS groups of SIZE experts are padded to G groups of N.

    With a `table`, the row's token has chosen already, and the scores give only the weights.
    """
    i, _, _ = tile_coords(at)
    row, k_idx, inside = tile_indices(i, 0, num_tokens, TOP_K, M, TOP_K_PADDED)
    column = tl.arange(0, G * N)[None, :]
    expert, real = column // N * SIZE + column % N, (column // N < GROUPS) & (column % N < SIZE)
    scores = tl.load(logits + tl.minimum(row, num_tokens - 1) * logits_row + expert, real, other=-INF).to(
        tl.float32
    )
    if SCORING == "softmax":
        scores = tl.exp(scores - tl.max(scores, 1, keep_dims=True))
        scores /= tl.sum(scores, 1, keep_dims=True)
    elif SCORING == "sigmoid":
        scores = tl.sigmoid(scores)
    else:
        scores = tl.sqrt(softplus(scores))
    biased = scores if bias is None else scores + load_f32(bias + expert, real)
    biased = tl.where(biased == biased, biased, -INF)
    if GROUPS > 1:
        biased = _best_groups_only(biased, real, TOP_GROUPS, SIZE, M, G, N)

    available = tl.broadcast_to(real, (M, G * N))
    chosen, topk_weights = tl.full((M, TOP_K_PADDED), 0, tl.int32), tl.full((M, TOP_K_PADDED), 0, tl.float32)
    if table is not None:
        token = tl.minimum(tl.maximum(tl.load(token_ids + row, row < num_tokens, other=0), 0), vocab_size - 1)
        chosen = tl.load(table + token * table_row + k_idx, inside, other=0)
        counts = tl.load(table + token * table_row + TOP_K + k_idx, inside, other=0)
    for nth in range(TOP_K):
        if table is None:
            winner = _first_best(biased, expert, available)[1]
        else:
            winner = tl.sum(tl.where(k_idx == nth, chosen, 0), 1, keep_dims=True)
        score = tl.sum(tl.where(real & (expert == winner), scores, 0.0), 1, keep_dims=True)
        chosen, topk_weights = (
            tl.where(k_idx == nth, winner, chosen),
            tl.where(k_idx == nth, score, topk_weights),
        )
        available &= expert != winner
    if table is not None:
        topk_weights *= counts.to(tl.float32)
    if RENORMALIZE:
        topk_weights /= tl.sum(topk_weights, 1, keep_dims=True) + 1e-20
    tl.store(ids + row * TOP_K + k_idx, chosen, inside)
    tl.store(weights + row * TOP_K + k_idx, topk_weights * scale, inside)


def route_launches(call: calls.SelectExperts, card: CardConfig) -> list[Launchable]:
    (num_tokens, experts), routing = call.logits.shape, call.routing
    size = experts // routing.groups
    tile = whole_vectors(card, 4 * padded(routing.groups) * padded(size))  # a row needs many registers
    main = launch(
        route, (cdiv(num_tokens, tile.m),), tile,
        logits=call.logits, bias=call.bias, scale=float(routing.scale), ids=call.ids, weights=call.weights,
        table=call.table, vocab_size=0 if call.table is None else len(call.table), token_ids=call.token_ids,
        num_tokens=num_tokens, GROUPS=routing.groups, SIZE=size, TOP_GROUPS=routing.top_groups,
        TOP_K=routing.top_k, SCORING=routing.scoring, RENORMALIZE=routing.renormalize,
        M=tile.m, G=padded(routing.groups), N=padded(size), TOP_K_PADDED=padded(routing.top_k),
    )  # fmt: skip
    return [main]


@kernel
def list_pairs(
    at, ids, ids_row, first, counts, lists, num_tokens,
    LOCAL_EXPERTS: tl.constexpr, TOP_K: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    """Append each pair to its expert's list. A token picks an expert at most once, so `lists` is
    [LOCAL_EXPERTS, num_tokens]."""
    i, _, _ = tile_coords(at)
    row, k_idx, inside = tile_indices(i, 0, num_tokens, TOP_K, M, N)
    expert = tl.load(ids + row * ids_row + k_idx, inside, other=-1) - first
    local = (expert >= 0) & (expert < LOCAL_EXPERTS)
    nth = tl.atomic_add(counts + expert, 1, local, sem="relaxed")
    tl.store(row_at(lists, expert, num_tokens) + nth, row * TOP_K + k_idx, local & (nth < num_tokens))


@triton.jit
def _pairs_of(tile_idx, ids, ids_row, first, counts, lists, num_tokens, LOCAL_EXPERTS, TOP_K, M, SEARCH):
    """A tile's expert, and its pairs [M, 1], with -1 for none."""
    if lists is None:
        # All rows fit in one tile. There is a tile for each local expert, or for each pair if pairs are
        # fewer. In that case the tile of an expert's first pair does the work of all its pairs.
        row, k_idx, inside = tile_indices(0, 0, num_tokens, TOP_K, M, SEARCH)
        by_pair = num_tokens * TOP_K < LOCAL_EXPERTS
        own = tl.load(
            ids + tile_idx // TOP_K * ids_row + tile_idx % TOP_K,
            by_pair & (tile_idx < num_tokens * TOP_K),
            other=-1,
        )
        expert = tl.where(by_pair, own - first, tile_idx)
        chosen = inside & (tl.load(ids + row * ids_row + k_idx, inside) - first == expert)
        pair = tl.max(tl.where(chosen, row * TOP_K + k_idx, -1), 1, keep_dims=True)
        repeated = by_pair & (tl.min(tl.where(pair < 0, _NO_INDEX, pair)) != tile_idx)
        pair = tl.where(repeated | (expert < 0) | (expert >= LOCAL_EXPERTS), -1, pair)
    else:
        index = tl.arange(0, SEARCH)
        tiles = (tl.load(counts + index, index < LOCAL_EXPERTS, other=0) + M - 1) // M
        earlier = tl.cumsum(tiles, 0) <= tile_idx
        expert = tl.sum(earlier.to(tl.int32))
        nth = (tile_idx - tl.sum(tl.where(earlier, tiles, 0))) * M + tl.arange(0, M)[:, None]
        count = tl.minimum(tl.load(counts + expert, expert < LOCAL_EXPERTS, other=0), num_tokens)
        pair = tl.load(row_at(lists, expert, num_tokens) + nth, nth < count, other=-1)
    return expert, pair


@kernel
def expert_product(
    at, x, x_row, x_scale, weight, bias, bias_row, weights, weights_row,
    ids, ids_row, first, counts, lists, out, out_scale, num_tokens,
    KIND: tl.constexpr, A: tl.constexpr, B: tl.constexpr, LOCAL_EXPERTS: tl.constexpr, TOP_K: tl.constexpr,
    OUTPUTS: tl.constexpr, GATE_RUN: tl.constexpr, FORMAT: tl.constexpr, SCALED_DOT: tl.constexpr,
    OUT_GROUP: tl.constexpr, DTYPE: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, SEARCH: tl.constexpr,
):  # fmt: skip
    """One of the two grouped GEMMs, into `out` [pairs, OUTPUTS].

    If `weights` is None, this is the gate and up projection of x [T, inputs], with the activation. Otherwise
    it is the down projection of x [pairs, inputs], times the routing weights. With an `out_scale`, the result
    is rounded for the next product: first to the activations' DTYPE, and then in groups of OUT_GROUP.
    """
    j, tile_idx, _ = tile_coords(at)
    expert, pair = _pairs_of(
        tile_idx, ids, ids_row, first, counts, lists, num_tokens, LOCAL_EXPERTS, TOP_K, M, SEARCH
    )
    if tl.max(pair) >= 0:
        row, index = pair // TOP_K, j * N + tl.arange(0, N)
        if weights is None:  # gate and up features alternate
            source, nth, half = row, tl.minimum(index // 2, OUTPUTS - 1), index % 2
            features, stored = nth + half * OUTPUTS, (nth // GATE_RUN * 2 + half) * GATE_RUN + nth % GATE_RUN
        else:
            source, features = pair, tl.minimum(index, OUTPUTS - 1)
            stored = features
        total = product(
            row_at(x, source, x_row), x_scale, source, pair >= 0, weight, (expert, 0, stored[:, None]),
            0, FORMAT[0], FORMAT, SCALED_DOT, K,
        )  # fmt: skip
        if bias is not None:
            total += tl.load(bias + expert * bias_row + features)[None, :]
        if weights is None:
            gate, up = total.reshape(M, N // 2, 2).split()
            result = activated(gate, up, KIND, A, B)
        else:
            result = total * load_f32(weights + row * weights_row + pair % TOP_K, pair >= 0)
        column = j * result.shape[1] + tl.arange(0, result.shape[1])[None, :]
        if out_scale is None:
            store(row_at(out, pair, OUTPUTS) + column, result, (pair >= 0) & (column < OUTPUTS))
        else:
            result = tl.where(column < OUTPUTS, result.to(DTYPE).to(tl.float32), 0.0)
            store_rounded(out, out_scale, pair, pair >= 0, j, result, OUTPUTS, OUT_GROUP)


@kernel
def sum_pairs(
    at, results, ids, ids_row, first, out, num_tokens,
    LOCAL_EXPERTS: tl.constexpr, TOP_K: tl.constexpr, WIDTH: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    """Sum each token's `results` [pairs, WIDTH] in order, without those of other ranks' experts."""
    i, j, _ = tile_coords(at)
    row, column, inside = tile_indices(i, j, num_tokens, WIDTH, M, N)
    total = tl.full((M, N), 0, tl.float32)
    for k_idx in tl.static_range(TOP_K):
        expert = tl.load(ids + row * ids_row + k_idx, row < num_tokens) - first
        written = inside & (expert >= 0) & (expert < LOCAL_EXPERTS)
        total += load_f32(row_at(results, row * TOP_K + k_idx, WIDTH) + column, written)
    store(row_at(out, row, WIDTH) + column, total, inside)


def _routing_args(call: calls.FusedMoE) -> dict[str, Any]:
    (num_tokens, top_k), num_local = call.ids.shape, len(call.down.data)
    return {
        "ids": call.ids, "first": call.first, "num_tokens": num_tokens, "LOCAL_EXPERTS": num_local,
        "TOP_K": top_k,
    }  # fmt: skip


def _grouping(call: calls.FusedMoE, card: CardConfig) -> tuple[list[Launchable], dict[str, Any]]:
    """The launches that list each expert's pairs, and the arguments by which a GEMM's tile finds its own."""
    (num_tokens, top_k), num_local, args = call.ids.shape, len(call.down.data), _routing_args(call)
    if num_tokens <= FEW_ROWS:
        return [], args | {"counts": None, "lists": None, "SEARCH": padded(top_k)}
    counts, lists = call.ids.new_empty(num_local), call.ids.new_empty(num_local, num_tokens)
    args |= {"counts": counts, "lists": lists, "SEARCH": padded(num_local)}
    tile = cut_vectors(card, 8 * top_k)
    listing = launch(list_pairs, (cdiv(num_tokens, tile.m),), tile, M=tile.m, N=padded(top_k), **args)
    return [counts.zero_, listing], args


def _projection(
    call: calls.FusedMoE, weight: Weight, x: Tensor, card: CardConfig, tile: Tile, **args: Any
) -> Launch:
    pairs, activation = call.ids.numel(), call.activation
    num_tiles = min(pairs, len(call.down.data)) + (0 if args["lists"] is None else pairs // tile.m)
    return launch(
        expert_product, (cdiv(weight.n, tile.n), num_tiles), tile,
        x=x, KIND=activation.kind, A=float(activation.a), B=float(activation.b), GATE_RUN=weight.gate_run,
        DTYPE=getattr(tl, str(call.x.dtype).removeprefix("torch.")),
        **args, **product_args(x, weight, card, tile),
    )  # fmt: skip


def experts_launches(call: calls.FusedMoE, card: CardConfig) -> list[Launchable]:
    num_tokens, pairs, size, width = len(call.ids), call.ids.numel(), call.down.k, call.down.n
    launches, grouping = _grouping(call, card)
    up_tile, down_tile = (tile_of(each, card) for each in expert_products(call))

    x, x_scale = call.x, None
    if rounding := call.gate_up.rounding(num_tokens):
        first, x, x_scale = rounded(x, rounding, card)
        launches.append(first)
    # The first GEMM rounds its own result if each of its tiles has whole groups.
    rounding = call.down.rounding(num_tokens)
    group = rounding.group if rounding and rounding.group <= up_tile.n // 2 else 0
    middle, middle_scale = (
        room_for(x, pairs, size, rounding) if rounding and group else (call.out.new_empty(pairs, size), None)
    )
    gate_up = _projection(
        call, call.gate_up, x, card, up_tile, x_scale=x_scale, bias=call.gate_up_bias, weights=None,
        out=middle, out_scale=middle_scale, OUTPUTS=size, OUT_GROUP=group, **grouping,
    )  # fmt: skip
    launches.append(gate_up)
    if rounding and not group:
        local = range(call.first, call.first + len(call.down.data))
        between, middle, middle_scale = rounded(middle, rounding, card, call.ids, local)
        launches.append(between)

    results = call.out.new_empty(pairs, width)
    down = _projection(
        call, call.down, middle, card, down_tile, x_scale=middle_scale, bias=call.down_bias,
        weights=call.weights, out=results, out_scale=None, OUTPUTS=width, OUT_GROUP=0, **grouping,
    )  # fmt: skip
    # A few rows need narrow tiles to reach many compute units.
    narrow = num_tokens <= FEW_ROWS and card.units > 1
    tile = Tile(1, 128, warps=1, stages=1) if narrow else cut_vectors(card, width)
    adding = launch(
        sum_pairs, (cdiv(num_tokens, tile.m), cdiv(width, tile.n)), tile,
        results=results, out=call.out, WIDTH=width, M=tile.m, N=tile.n, **_routing_args(call),
    )  # fmt: skip
    return [*launches, down, adding]
