"""Routing, and the grouped GEMMs of a mixture of experts.

A pair is a token and one of its chosen experts, numbered `row * top_k + k_idx`. A GEMM's tile takes pairs of
one expert, so that its weights are read once for all of them. Results are stored by pair and summed in order
of `k_idx`, so they do not depend on how the pairs were grouped into tiles.
"""

import triton
import triton.language as tl

from atomlike.ops import calls
from atomlike.ops.triton.cards import CardConfig, tile_for_rows
from atomlike.ops.triton.launch import Launchable, cdiv, cut_vectors, kernel, launch, padded, whole_vectors
from atomlike.ops.triton.matmul import SKINNY_ROWS, product, product_args, summed
from atomlike.ops.triton.tiles import INF, activated, load_f32, row_at, store, tile_coords, tile_indices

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
    at, logits, logits_row, bias, scale, ids, weights, num_tokens,
    GROUPS: tl.constexpr, SIZE: tl.constexpr, TOP_GROUPS: tl.constexpr, TOP_K: tl.constexpr,
    SOFTMAX: tl.constexpr, RENORMALIZE: tl.constexpr, M: tl.constexpr, G: tl.constexpr, N: tl.constexpr,
    TOP_K_PADDED: tl.constexpr,
):  # fmt: skip
    """Choose each row's experts. The GROUPS groups of SIZE experts are padded to G groups of N."""
    i, _, _ = tile_coords(at)
    row, k_idx, inside = tile_indices(i, 0, num_tokens, TOP_K, M, TOP_K_PADDED)
    column = tl.arange(0, G * N)[None, :]
    expert, real = column // N * SIZE + column % N, (column // N < GROUPS) & (column % N < SIZE)
    scores = tl.load(logits + tl.minimum(row, num_tokens - 1) * logits_row + expert, real, other=-INF).to(
        tl.float32
    )
    if SOFTMAX:
        scores = tl.exp(scores - tl.max(scores, 1, keep_dims=True))
        scores /= tl.sum(scores, 1, keep_dims=True)
    else:
        scores = tl.sigmoid(scores)
    biased = scores if bias is None else scores + load_f32(bias + expert, real)
    biased = tl.where(biased == biased, biased, -INF)
    if GROUPS > 1:
        biased = _best_groups_only(biased, real, TOP_GROUPS, SIZE, M, G, N)

    available = tl.broadcast_to(real, (M, G * N))
    chosen, topk_weights = tl.full((M, TOP_K_PADDED), 0, tl.int32), tl.full((M, TOP_K_PADDED), 0, tl.float32)
    for nth in range(TOP_K):
        winner = _first_best(biased, expert, available)[1]
        score = tl.sum(tl.where(available & (expert == winner), scores, 0.0), 1, keep_dims=True)
        chosen, topk_weights = (
            tl.where(k_idx == nth, winner, chosen),
            tl.where(k_idx == nth, score, topk_weights),
        )
        available &= expert != winner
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
        num_tokens=num_tokens, GROUPS=routing.groups, SIZE=size, TOP_GROUPS=routing.top_groups,
        TOP_K=routing.top_k, SOFTMAX=routing.scoring == "softmax", RENORMALIZE=routing.renormalize,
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
    at, x, x_row, weight, bias, bias_row, weights, weights_row,
    ids, ids_row, first, counts, lists, out, num_tokens,
    KIND: tl.constexpr, A: tl.constexpr, B: tl.constexpr, LOCAL_EXPERTS: tl.constexpr, TOP_K: tl.constexpr,
    OUTPUTS: tl.constexpr, FORMAT: tl.constexpr, SCALED_DOT: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, SEARCH: tl.constexpr,
):  # fmt: skip
    """One of the two grouped GEMMs, into `out` [pairs, OUTPUTS].

    If `weights` is None, this is the gate and up projection of x [T, inputs], with the activation. Otherwise
    it is the down projection of x [pairs, inputs], times the routing weights.
    """
    j, tile_idx, _ = tile_coords(at)
    expert, pair = _pairs_of(
        tile_idx, ids, ids_row, first, counts, lists, num_tokens, LOCAL_EXPERTS, TOP_K, M, SEARCH
    )
    if tl.max(pair) >= 0:
        row, index = pair // TOP_K, j * N + tl.arange(0, N)
        if weights is None:  # gate and up features alternate
            source, features = row, tl.minimum(index // 2, OUTPUTS - 1) + index % 2 * OUTPUTS
        else:
            source, features = pair, tl.minimum(index, OUTPUTS - 1)
        total = product(
            row_at(x, source, x_row), pair >= 0, weight, (expert, 0, features[:, None]),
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
        store(row_at(out, pair, OUTPUTS) + column, result, (pair >= 0) & (column < OUTPUTS))


def experts_launches(call: calls.FusedMoE, card: CardConfig) -> list[Launchable]:
    (num_tokens, top_k), num_local, activation = call.ids.shape, len(call.down.data), call.activation
    pairs, launches = num_tokens * top_k, list[Launchable]()
    shared = {
        "ids": call.ids,
        "first": call.first,
        "num_tokens": num_tokens,
        "LOCAL_EXPERTS": num_local,
        "TOP_K": top_k,
    }
    tile = tile_for_rows(card.experts, num_tokens)
    if num_tokens <= min(tile.m, SKINNY_ROWS):
        num_tiles = min(pairs, num_local)
        shared |= {"counts": None, "lists": None, "SEARCH": padded(top_k)}
    else:
        tile = tile_for_rows(card.experts, pairs // num_local)
        num_tiles = pairs // tile.m + min(pairs, num_local)
        counts, lists = call.ids.new_empty(num_local), call.ids.new_empty(num_local, num_tokens)
        shared |= {"counts": counts, "lists": lists, "SEARCH": padded(num_local)}
        list_tile = cut_vectors(card, 8 * top_k)
        grid = (cdiv(num_tokens, list_tile.m),)
        launches += [
            counts.zero_,
            launch(list_pairs, grid, list_tile, M=list_tile.m, N=padded(top_k), **shared),
        ]

    intermediate, parts = (
        call.out.new_empty(pairs, call.down.k),
        call.out.new_empty(num_tokens, top_k, call.down.n),
    )
    for x, weight, bias, weights, out in (
        (call.x, call.gate_up, call.gate_up_bias, None, intermediate),
        (intermediate, call.down, call.down_bias, call.weights, parts),
    ):
        main = launch(
            expert_product, (cdiv(weight.n, tile.n), num_tiles), tile,
            x=x, bias=bias, weights=weights, out=out, OUTPUTS=out.shape[-1],
            KIND=activation.kind, A=float(activation.a), B=float(activation.b),
            **shared, **product_args(x, weight, card, tile),
        )  # fmt: skip
        launches.append(main)
    return [*launches, summed(parts, call.out, card, call.ids, range(call.first, call.first + num_local))]
