"""An exact top-k with no sort, in which the lowest position wins a tie.

A workgroup holds a chunk of a list's candidates in its registers. It finds the k-th largest score bit by bit,
and writes those that it keeps in their order. A list of several chunks is spread over the card, and what the
chunks keep is the next round's candidates. The round that has a single chunk writes the result.
"""

from collections.abc import Callable, Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor

from atomlike.ops import calls
from atomlike.ops.selection_scratch import SHRINK, aligned, rows_per_pass
from atomlike.ops.triton.cards import CardConfig, Tile
from atomlike.ops.triton.index_scores import scored
from atomlike.ops.triton.launch import Launch, Launchable, cdiv, kernel, launch, padded
from atomlike.ops.triton.tiles import INF, row_at, tile_coords

_ABSENT = tl.constexpr(-(2**31))  # a key that is lower than that of any score
_MOST_CANDIDATES = 32768  # in a chunk, so that two counts of them fit in an int32
_Candidates = list[tuple[Tensor, Tensor]]  # for each round, their scores and ids: [rows, lists, count]


@triton.jit
def _keys(scores, present):
    """Integers that are ordered as the scores are. Both zeros get the same one."""
    bits = scores.to(tl.int32, bitcast=True)
    return tl.where(present, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), _ABSENT)


@triton.jit
def _cut(keys, count, wanted):
    """Of `count` keys, the `wanted` largest are those above a threshold and some of those that equal it.

    Returns a mask of each kind, and how many of the second kind are wanted.
    """
    threshold, bit = tl.full((), _ABSENT, tl.int32), tl.full((), 31, tl.int32)
    while (count > wanted) & (bit >= 0):
        trial = threshold ^ (1 << bit)
        reached = tl.sum((keys >= trial).to(tl.int32))
        threshold = tl.where(reached >= wanted, trial, threshold)
        count = tl.where(reached >= wanted, reached, count)
        bit -= 1
    above = keys > threshold
    return above, (keys == threshold) & (keys != _ABSENT), wanted - tl.sum(above.to(tl.int32))


@triton.jit
def _pad(values, count, padding, TOP_K: tl.constexpr):
    place = tl.arange(0, triton.next_power_of_2(TOP_K))
    tl.store(values + place, padding, (place >= count) & (place < TOP_K))


@kernel
def keep_best(
    at, seq_lens, first_row, earlier_rounds, scores, ids, pitch, kept_scores, kept_ids, kept_pitch, out,
    out_scores, splits, LISTS: tl.constexpr, RUN: tl.constexpr, TOP_K: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    """Tile (row, list, split) takes every `splits`-th chunk of N candidates. Rows count from `first_row`.

    A list's candidates are `pitch` apart from the next list's. In the first round, each run is one, and `ids`
    is not read.
    """
    row, j, split = tile_coords(at)
    count = (tl.load(seq_lens + first_row + row) + RUN - 1) // RUN
    for _ in range(earlier_rounds):  # the count becomes negative once a round has written the result
        count = tl.where(count > N, count // N * TOP_K + tl.minimum(count % N, TOP_K), -1)
    scores, ids = row_at(scores, row * LISTS + j, pitch), row_at(ids, row * LISTS + j, pitch)
    result, is_last = ((first_row + row) * LISTS + j) * TOP_K, count <= N
    for chunk in range(split, tl.where(count == 0, 1, (count + N - 1) // N), splits):
        index = chunk * N + tl.arange(0, N)
        # Whole vectors are read, which is possible because `pitch` is a multiple of their size.
        values = tl.load(scores + index, index < (count + 3) // 4 * 4, other=0.0)
        above, tied, wanted = _cut(_keys(values, index < count), tl.minimum(count - chunk * N, N), TOP_K)
        counts = tl.cumsum(above.to(tl.uint32) + (tied.to(tl.uint32) << 16), 0)
        num_above, num_tied = (counts & 0xFFFF).to(tl.int32), (counts >> 16).to(tl.int32)
        kept, place = above | (tied & (num_tied <= wanted)), num_above + tl.minimum(num_tied, wanted) - 1
        if earlier_rounds > 0:
            index = tl.load(ids + index, index < (count + 3) // 4 * 4, other=0)
        if is_last:
            tl.store(out + result + place, index, kept)
            _pad(out + result, count, -1, TOP_K)
            if out_scores is not None:
                tl.store(out_scores + result + place, values, kept)
                _pad(out_scores + result, count, -INF, TOP_K)
        else:
            tl.store(row_at(kept_ids, row * LISTS + j, kept_pitch) + chunk * TOP_K + place, index, kept)
            tl.store(row_at(kept_scores, row * LISTS + j, kept_pitch) + chunk * TOP_K + place, values, kept)


def _tile(candidates: int) -> Tile:
    return Tile(1, candidates, warps=4 if candidates <= 4096 else 8, stages=1)


def _round_tile(card: CardConfig, top_k: int) -> Tile:
    assert 2 * top_k <= _MOST_CANDIDATES, f"a top-k of {top_k} is too large"
    return _tile(max(card.elements, min(SHRINK * padded(top_k), _MOST_CANDIDATES)))


def _candidates(scores: Tensor, top_k: int, card: CardConfig) -> _Candidates:
    """Room for each round's candidates. The first round reads no ids, so its scores stand in for them."""
    candidates, chunk = [(scores, scores.view(torch.int32))], _round_tile(card, top_k).n
    while (count := candidates[-1][0].shape[2]) > chunk:
        shape = *scores.shape[:2], aligned(count // chunk * top_k + min(count % chunk, top_k))
        candidates.append((scores.new_empty(shape), scores.new_empty(shape, dtype=torch.int32)))
    return candidates


def _rounds(
    call: calls.SelectEntries, rows: range, candidates: _Candidates, card: CardConfig
) -> Iterator[Launch]:
    _, num_lists, top_k = call.indices.shape
    tile = _round_tile(card, top_k)
    for index, (scores, ids) in enumerate(candidates):
        kept_scores, kept_ids = candidates[min(index + 1, len(candidates) - 1)]  # the last round keeps none
        splits = min(cdiv(scores.shape[2], tile.n), cdiv(card.units, len(rows) * num_lists))
        yield launch(
            keep_best, (len(rows), num_lists, splits), tile,
            seq_lens=call.metadata.seq_lens, first_row=rows.start, earlier_rounds=index, scores=scores,
            ids=ids, pitch=scores.shape[2], kept_scores=kept_scores, kept_ids=kept_ids,
            kept_pitch=kept_ids.shape[2], out=call.indices, out_scores=call.scores, splits=splits,
            LISTS=num_lists, RUN=call.span, TOP_K=top_k, N=tile.n,
        )  # fmt: skip


def select_launches(
    call: calls.SelectEntries, card: CardConfig, library: Callable[[range, Tensor], Launchable] | None = None
) -> list[Launchable]:
    """The rows go in passes, which use the same scratch memory in turn.

    `library` replaces the top-k, and is given a pass's rows and their scores.
    """
    num_tokens, num_lists, top_k = call.indices.shape
    num_runs = max(cdiv(call.metadata.max_seq_len, call.span), 1)
    pass_rows = min(num_tokens, rows_per_pass(num_lists, num_runs))
    scores = call.q.new_empty(pass_rows, num_lists, aligned(num_runs), dtype=torch.float32)
    candidates = [] if library else _candidates(scores, top_k, card)
    launches: list[Launchable] = []
    for first_row in range(0, num_tokens, pass_rows):
        rows = range(first_row, min(first_row + pass_rows, num_tokens))
        launches.append(scored(call, rows, scores, card))
        launches += [library(rows, scores)] if library else _rounds(call, rows, candidates, card)
    return launches


@kernel
def join(
    at, indices, indices_row, indices_head, scores, scores_row, scores_head, out, own_rank,
    RANKS: tl.constexpr, BLOCK_SIZE: tl.constexpr, TOP_K: tl.constexpr, K: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    """A tile is a row. K is TOP_K, padded, and N holds that many candidates of each rank."""
    row, _, _ = tile_coords(at)
    rank, place = tl.arange(0, N) // K, tl.arange(0, N) % K
    inside = (rank < RANKS) & (place < TOP_K)
    entry = tl.load(row_at(indices, row, indices_row) + rank * indices_head + place, inside, other=-1)
    values = tl.load(row_at(scores, row, scores_row) + rank * scores_head + place, inside, other=0.0)
    above, tied, wanted = _cut(_keys(values, entry >= 0), tl.sum((entry >= 0).to(tl.int32)), TOP_K)
    # The candidates are not in order of position, so the ties take a search of their own.
    position = (entry // BLOCK_SIZE * RANKS + rank) * BLOCK_SIZE + entry % BLOCK_SIZE
    earlier, last, _ = _cut(tl.where(tied, -position, _ABSENT), tl.sum(tied.to(tl.int32)), wanted)
    own = ((above | earlier | last) & (rank == own_rank)).to(tl.int32)
    tl.store(out + row * TOP_K + tl.cumsum(own, 0) - 1, entry, own != 0)
    _pad(out + row * TOP_K, tl.sum(own), -1, TOP_K)


def join_launches(call: calls.JoinSelections, card: CardConfig) -> list[Launchable]:
    num_tokens, num_ranks, top_k = call.indices.shape
    tile = _tile(padded(num_ranks) * padded(top_k))
    main = launch(
        join, (num_tokens,), tile,
        indices=call.indices, scores=call.scores, out=call.out, own_rank=call.rank, RANKS=num_ranks,
        BLOCK_SIZE=call.block_size, TOP_K=top_k, K=padded(top_k), N=tile.n,
    )  # fmt: skip
    return [main]
