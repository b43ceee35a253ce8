"""Routing, and the grouped products of a mixture of experts.

A pair is one row's choice of one expert, numbered `row * top_k + place`. A product's tile takes pairs of one
expert, so that its weights are read once for all of them. Results are stored by pair and summed in order of
place: they do not depend on how the pairs fell into tiles.
"""

import triton
import triton.language as tl

from atomlike.ops import calls
from atomlike.ops.triton.cards import Card, holding
from atomlike.ops.triton.launch import Step, cdiv, cut_vectors, kernel, launch, padded, whole_vectors
from atomlike.ops.triton.matmul import SKINNY_ROWS, product, product_args, summed
from atomlike.ops.triton.tiles import INF, activated, floats, here, patch, row_at, store

_NOBODY = tl.constexpr(1 << 30)


@triton.jit
def _first_best(merit, index, allowed):
    """Along the last axis, the best allowed merit and the lowest index that has it."""
    best = tl.max(tl.where(allowed, merit, -INF), -1, keep_dims=True)
    return best, tl.min(tl.where(allowed & (merit == best), index, _NOBODY), -1, keep_dims=True)


@triton.jit
def _best_groups_only(merit, real, TOP_GROUPS, SIZE, M, G, N):
    """`merit` [M, G * N] with -inf outside the groups whose two best experts sum highest."""
    grouped, members = merit.reshape(M, G, N), real.reshape(1, G, N)
    member = tl.arange(0, N)[None, None, :]
    strength, leader = _first_best(grouped, member, members)
    if SIZE > 1:
        strength += _first_best(grouped, member, members & (member != leader))[0]
    strength, group = strength.reshape(M, G), tl.arange(0, G)[None, :]
    closed = tl.full((M, G), True, tl.int1)
    for _ in range(TOP_GROUPS):
        closed &= group != _first_best(strength, group, closed)[1]
    return tl.where(closed[:, :, None], -INF, grouped).reshape(M, G * N)


@kernel
def route(
    at, logits, logits_row, bias, scale, ids, weights, rows,
    GROUPS: tl.constexpr, SIZE: tl.constexpr, TOP_GROUPS: tl.constexpr, TOP_K: tl.constexpr,
    SOFTMAX: tl.constexpr, RENORMALIZE: tl.constexpr, M: tl.constexpr, G: tl.constexpr, N: tl.constexpr,
    PLACES: tl.constexpr,
):  # fmt: skip
    """GROUPS groups of SIZE experts are padded to G of N."""
    i, _, _ = here(at)
    row, place, inside = patch(i, 0, rows, TOP_K, M, PLACES)
    column = tl.arange(0, G * N)[None, :]
    expert, real = column // N * SIZE + column % N, (column // N < GROUPS) & (column % N < SIZE)
    scores = tl.load(logits + tl.minimum(row, rows - 1) * logits_row + expert, real, other=-INF).to(
        tl.float32
    )
    if SOFTMAX:
        scores = tl.exp(scores - tl.max(scores, 1, keep_dims=True))
        scores /= tl.sum(scores, 1, keep_dims=True)
    else:
        scores = tl.sigmoid(scores)
    merit = scores if bias is None else scores + floats(bias + expert, real)
    merit = tl.where(merit == merit, merit, -INF)
    if GROUPS > 1:
        merit = _best_groups_only(merit, real, TOP_GROUPS, SIZE, M, G, N)

    free = tl.broadcast_to(real, (M, G * N))
    chosen, shares = tl.full((M, PLACES), 0, tl.int32), tl.full((M, PLACES), 0, tl.float32)
    for rank in range(TOP_K):
        winner = _first_best(merit, expert, free)[1]
        share = tl.sum(tl.where(free & (expert == winner), scores, 0.0), 1, keep_dims=True)
        chosen, shares = tl.where(place == rank, winner, chosen), tl.where(place == rank, share, shares)
        free &= expert != winner
    if RENORMALIZE:
        shares /= tl.sum(shares, 1, keep_dims=True) + 1e-20
    tl.store(ids + row * TOP_K + place, chosen, inside)
    tl.store(weights + row * TOP_K + place, shares * scale, inside)


def plan_route(call: calls.SelectExperts, card: Card) -> list[Step]:
    (rows, experts), routing = call.logits.shape, call.routing
    size = experts // routing.groups
    tile = whole_vectors(card, 4 * padded(routing.groups) * padded(size))  # a row needs many registers
    step = launch(
        route, (cdiv(rows, tile.m),), tile,
        logits=call.logits, bias=call.bias, scale=float(routing.scale), ids=call.ids, weights=call.weights,
        rows=rows, GROUPS=routing.groups, SIZE=size, TOP_GROUPS=routing.top_groups, TOP_K=routing.top_k,
        SOFTMAX=routing.scoring == "softmax", RENORMALIZE=routing.renormalize,
        M=tile.m, G=padded(routing.groups), N=padded(size), PLACES=padded(routing.top_k),
    )  # fmt: skip
    return [step]


@kernel
def list_pairs(
    at, ids, ids_row, first, counts, lists, rows,
    HELD: tl.constexpr, TOP_K: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    """Append each pair to its expert's list, in [HELD, rows]: a row chooses an expert at most once."""
    i, _, _ = here(at)
    row, place, inside = patch(i, 0, rows, TOP_K, M, N)
    expert = tl.load(ids + row * ids_row + place, inside, other=-1) - first
    held = (expert >= 0) & (expert < HELD)
    rank = tl.atomic_add(counts + expert, 1, held, sem="relaxed")
    tl.store(row_at(lists, expert, rows) + rank, row * TOP_K + place, held & (rank < rows))


@triton.jit
def _pairs_of(slot, ids, ids_row, first, counts, lists, rows, HELD, TOP_K, M, SEARCH):
    """A tile's expert, and its pairs [M, 1], with -1 for none."""
    if lists is None:
        # All rows fit one tile. Slots are experts, or pairs if they are fewer: then an expert's first works.
        row, place, inside = patch(0, 0, rows, TOP_K, M, SEARCH)
        by_pair = rows * TOP_K < HELD
        own = tl.load(ids + slot // TOP_K * ids_row + slot % TOP_K, by_pair & (slot < rows * TOP_K), other=-1)
        expert = tl.where(by_pair, own - first, slot)
        chosen = inside & (tl.load(ids + row * ids_row + place, inside) - first == expert)
        pair = tl.max(tl.where(chosen, row * TOP_K + place, -1), 1, keep_dims=True)
        repeated = by_pair & (tl.min(tl.where(pair < 0, _NOBODY, pair)) != slot)
        pair = tl.where(repeated | (expert < 0) | (expert >= HELD), -1, pair)
    else:
        index = tl.arange(0, SEARCH)
        tiles = (tl.load(counts + index, index < HELD, other=0) + M - 1) // M
        earlier = tl.cumsum(tiles, 0) <= slot
        expert = tl.sum(earlier.to(tl.int32))
        rank = (slot - tl.sum(tl.where(earlier, tiles, 0))) * M + tl.arange(0, M)[:, None]
        count = tl.minimum(tl.load(counts + expert, expert < HELD, other=0), rows)
        pair = tl.load(row_at(lists, expert, rows) + rank, rank < count, other=-1)
    return expert, pair


@kernel
def expert_product(
    at, x, x_row, w, w_head, w_row, scales, scales_head, scales_row, bias, bias_row, weights, weights_row,
    ids, ids_row, first, counts, lists, out, rows,
    KIND: tl.constexpr, A: tl.constexpr, B: tl.constexpr, HELD: tl.constexpr, TOP_K: tl.constexpr,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, GROUP: tl.constexpr, SCALED_DOT: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, SEARCH: tl.constexpr,
):  # fmt: skip
    """out is [pairs, OUTPUTS]. Without `weights`: the activated gate and up products of x [T, INPUTS].
    With them: the weighted down product of x [pairs, INPUTS]."""
    j, slot, _ = here(at)
    expert, pair = _pairs_of(slot, ids, ids_row, first, counts, lists, rows, HELD, TOP_K, M, SEARCH)
    if tl.max(pair) >= 0:
        row, index = pair // TOP_K, j * N + tl.arange(0, N)
        if weights is None:  # gate and up features alternate
            source, features = row, tl.minimum(index // 2, OUTPUTS - 1) + index % 2 * OUTPUTS
        else:
            source, features = pair, tl.minimum(index, OUTPUTS - 1)
        total = product(
            row_at(x, source, x_row), pair >= 0, row_at(w, expert, w_head), w_row,
            None if scales is None else row_at(scales, expert, scales_head), scales_row, features,
            0, INPUTS, INPUTS, GROUP, SCALED_DOT, K,
        )  # fmt: skip
        if bias is not None:
            total += tl.load(bias + expert * bias_row + features)[None, :]
        if weights is None:
            gate, up = total.reshape(M, N // 2, 2).split()
            result = activated(gate, up, KIND, A, B)
        else:
            result = total * floats(weights + row * weights_row + pair % TOP_K, pair >= 0)
        column = j * result.shape[1] + tl.arange(0, result.shape[1])[None, :]
        store(row_at(out, pair, OUTPUTS) + column, result, (pair >= 0) & (column < OUTPUTS))


def plan_experts(call: calls.FusedMoE, card: Card) -> list[Step]:
    (rows, top_k), held, activation = call.ids.shape, len(call.down.data), call.activation
    pairs, steps = rows * top_k, list[Step]()
    shared = {"ids": call.ids, "first": call.first, "rows": rows, "HELD": held, "TOP_K": top_k}
    tile = holding(card.experts, rows)
    if rows <= min(tile.m, SKINNY_ROWS):
        slots = min(pairs, held)
        shared |= {"counts": None, "lists": None, "SEARCH": padded(top_k)}
    else:
        tile = holding(card.experts, pairs // held)
        slots = pairs // tile.m + min(pairs, held)
        counts, lists = call.ids.new_empty(held), call.ids.new_empty(held, rows)
        shared |= {"counts": counts, "lists": lists, "SEARCH": padded(held)}
        listing = cut_vectors(card, 8 * top_k)
        grid = (cdiv(rows, listing.m),)
        steps += [counts.zero_, launch(list_pairs, grid, listing, M=listing.m, N=padded(top_k), **shared)]

    inner, parts = call.out.new_empty(pairs, call.down.k), call.out.new_empty(rows, top_k, call.down.n)
    for x, weight, bias, weights, out in (
        (call.x, call.gate_up, call.gate_up_bias, None, inner),
        (inner, call.down, call.down_bias, call.weights, parts),
    ):
        step = launch(
            expert_product, (cdiv(weight.n, tile.n), slots), tile,
            x=x, bias=bias, weights=weights, out=out, OUTPUTS=out.shape[-1],
            KIND=activation.kind, A=float(activation.a), B=float(activation.b),
            **shared, **product_args(x, weight, card, tile),
        )  # fmt: skip
        steps.append(step)
    return [*steps, summed(parts, call.out, card, call.ids, range(call.first, call.first + held))]
