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
_WRITTEN_AT_ONCE = 4096  # candidates: the addresses of a whole chunk would not fit the registers
_Candidates = list[tuple[Tensor, Tensor]]  # for each round, their scores and ids: [rows, lists, count]


@triton.jit
def _keys(scores, present):
    """Integers that are ordered as the scores are. Both zeros get the same one."""
    bits = scores.to(tl.int32, bitcast=True)
    return tl.where(present, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), _ABSENT)


@triton.jit
def _cut(keys, count, wanted):
    """Of `count` keys, the `wanted` largest are those above a threshold and some of those that equal it.

    Returns the threshold, and how many of those that equal it are wanted.
    """
    threshold, bit = tl.full((), _ABSENT, tl.int32), tl.full((), 31, tl.int32)
    while (count > wanted) & (bit >= 0):
        trial = threshold ^ (1 << bit)
        reached = tl.sum((keys >= trial).to(tl.int32))
        threshold = tl.where(reached >= wanted, trial, threshold)
        count = tl.where(reached >= wanted, reached, count)
        bit -= 1
    return threshold, wanted - tl.sum((keys > threshold).to(tl.int32))


@triton.jit
def _pad(values, count, padding, TOP_K: tl.constexpr):
    place = tl.arange(0, triton.next_power_of_2(TOP_K))
    tl.store(values + place, padding, (place >= count) & (place < TOP_K))


@triton.jit
def _read(values, index, end):
    """It reads whole vectors, which is possible because a list's room is a multiple of their size."""
    return tl.load(values + index, index < (end + 3) // 4 * 4, other=0)


@triton.jit
def _write_kept(scores, ids, has_ids, begin, end, threshold, ties, to_scores, to_ids, M: tl.constexpr):
    """Copy the candidates that are above the threshold, and the first `ties` that equal it, M at a time."""
    written = 0
    for start in range(begin, end, M):
        index = tl.multiple_of(start, M) + tl.arange(0, M)
        values = _read(scores, index, end)
        keys = _keys(values, index < end)
        above, tied = keys > threshold, (keys == threshold) & (index < end)
        both = above.to(tl.int32) + (tied.to(tl.int32) << 16)  # one scan counts the two kinds
        counts, totals = tl.cumsum(both, 0), tl.sum(both)
        kept = above | (tied & (counts >> 16 <= ties))
        place = written + (counts & 0xFFFF) + tl.minimum(counts >> 16, ties) - 1
        if has_ids:
            index = _read(ids, index, end)
        tl.store(to_ids + place, index, kept)
        if to_scores is not None:
            tl.store(to_scores + place, values, kept)
        taken = tl.minimum(totals >> 16, ties)
        written, ties = written + (totals & 0xFFFF) + taken, ties - taken


@kernel
def keep_best(
    at, seq_lens, first_row, earlier_rounds, scores, ids, pitch, kept_scores, kept_ids, kept_pitch, out,
    out_scores, splits, LISTS: tl.constexpr, RUN: tl.constexpr, TOP_K: tl.constexpr, M: tl.constexpr,
    N: tl.constexpr,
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
        index, end = chunk * N + tl.arange(0, N), tl.minimum(chunk * N + N, count)
        threshold, ties = _cut(_keys(_read(scores, index, count), index < count), end - chunk * N, TOP_K)
        if is_last:
            to_ids = out + result
            to_scores = None if out_scores is None else out_scores + result
            _write_kept(scores, ids, earlier_rounds > 0, 0, end, threshold, ties, to_scores, to_ids, M)
            _pad(to_ids, count, -1, TOP_K)
            if out_scores is not None:
                _pad(to_scores, count, -INF, TOP_K)
        else:
            kept = (row * LISTS + j).to(tl.int64) * kept_pitch + chunk * TOP_K
            _write_kept(
                scores, ids, earlier_rounds > 0, chunk * N, end, threshold, ties, kept_scores + kept,
                kept_ids + kept, M,
            )  # fmt: skip


def _tile(candidates: int) -> Tile:
    return Tile(min(candidates, _WRITTEN_AT_ONCE), candidates, warps=4 if candidates <= 2048 else 8, stages=1)


def _round_tile(card: CardConfig, top_k: int) -> Tile:
    return _tile(max(card.elements, SHRINK * padded(top_k)))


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
            LISTS=num_lists, RUN=call.span, TOP_K=top_k, M=tile.m, N=tile.n,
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


@triton.jit
def _offered(indices, scores, rank, inside, RANKS: tl.constexpr, BLOCK_SIZE: tl.constexpr):
    """The entries at these pointers, their keys, and keys that are higher for a lower position."""
    entry = tl.load(indices, inside, other=-1)
    position = (entry // BLOCK_SIZE * RANKS + rank) * BLOCK_SIZE + entry % BLOCK_SIZE
    return entry, _keys(tl.load(scores, inside, other=0.0), entry >= 0), -position


@kernel
def join(
    at, indices, indices_row, indices_head, scores, scores_row, scores_head, out, own_rank,
    RANKS: tl.constexpr, BLOCK_SIZE: tl.constexpr, TOP_K: tl.constexpr, K: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    """A tile is a row. K is TOP_K, padded, and N holds that many candidates of each rank."""
    row, _, _ = tile_coords(at)
    indices, scores = row_at(indices, row, indices_row), row_at(scores, row, scores_row)
    rank, place = tl.arange(0, N) // K, tl.arange(0, N) % K
    _, keys, earliness = _offered(
        indices + (rank * indices_head + place), scores + (rank * scores_head + place), rank,
        (rank < RANKS) & (place < TOP_K), RANKS, BLOCK_SIZE,
    )  # fmt: skip
    threshold, ties = _cut(keys, tl.sum((keys != _ABSENT).to(tl.int32)), TOP_K)
    # The candidates are not in order of position, so the ties take a search of their own.
    earliness = tl.where((keys == threshold) & (keys != _ABSENT), earliness, _ABSENT)
    latest, _ = _cut(earliness, tl.sum((earliness != _ABSENT).to(tl.int32)), ties)

    own = tl.arange(0, K)
    entry, own_keys, own_earliness = _offered(
        indices + own_rank * indices_head + own, scores + own_rank * scores_head + own, own_rank, own < TOP_K,
        RANKS, BLOCK_SIZE,
    )  # fmt: skip
    kept = (own_keys > threshold) | ((own_keys == threshold) & (own_earliness >= latest) & (entry >= 0))
    tl.store(out + row * TOP_K + tl.cumsum(kept.to(tl.int32), 0) - 1, entry, kept)
    _pad(out + row * TOP_K, tl.sum(kept.to(tl.int32)), -1, TOP_K)


def join_launches(call: calls.JoinSelections, card: CardConfig) -> list[Launchable]:
    num_tokens, num_ranks, top_k = call.indices.shape
    tile = _tile(padded(num_ranks) * padded(top_k))
    main = launch(
        join, (num_tokens,), tile,
        indices=call.indices, scores=call.scores, out=call.out, own_rank=call.rank, RANKS=num_ranks,
        BLOCK_SIZE=call.block_size, TOP_K=top_k, K=padded(top_k), N=tile.n,
    )  # fmt: skip
    return [main]
