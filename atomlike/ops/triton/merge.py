"""Merges attention over parts of a cache by their log-sum-exps: splits, DCP ranks, or expanded chunks."""

import triton.language as tl
from torch import Tensor

from atomlike.ops import calls
from atomlike.ops.triton.cards import CardConfig, Tile
from atomlike.ops.triton.launch import Launch, Launchable, cdiv, kernel, launch, padded, whole_vectors
from atomlike.ops.triton.tiles import INF, load_f32, row_at, store, tile_coords, tile_indices, vector_at

LOWEST_SCORE = tl.constexpr(-1e30)  # a running maximum starts here, so that it never meets -inf minus -inf
_FEW_PARTS = 8  # a tile of whole vectors reads this many parts at a time
_MANY_PARTS = 32  # from here on, that takes too many turns
_NARROW = 32  # the features of a tile that reads many parts at a time: 64 bytes of each


@kernel
def merge(
    at, parts, parts_row, parts_part, parts_head, parts_lse, lse_row, lse_part, lse_head, splits, prior,
    prior_lse, out, lse, num_vectors,
    NUM_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, M: tl.constexpr, N: tl.constexpr, P: tl.constexpr,
):  # fmt: skip
    """A tile is N features of M vectors, and reads P parts at a time.

    A part whose lse is -inf may be unwritten, so it is not read. `prior` is one more part, and may be `out`.
    """
    i, j, _ = tile_coords(at)
    vector, column, inside = tile_indices(i, j, num_vectors, HEAD_DIM, M, N)
    values = (vector_at(parts, vector, parts_row, parts_head, NUM_HEADS) + column)[None]
    logs = vector_at(parts_lse, vector, lse_row, lse_head, NUM_HEADS)[None]
    max_score, exp_sum = tl.full((M, 1), LOWEST_SCORE, tl.float32), tl.full((M, 1), 0, tl.float32)
    acc = tl.full((M, N), 0, tl.float32)
    if prior is not None:
        max_score, exp_sum = load_f32(prior_lse + vector, vector < num_vectors), exp_sum + 1
        acc = load_f32(row_at(prior, vector, HEAD_DIM) + column, inside)
    for base in range(0, splits, P):
        part = base + tl.arange(0, P)[:, None, None]
        log = tl.load(logs + part * lse_part, (part < splits) & (vector < num_vectors)[None], other=-INF)
        new_max = tl.maximum(max_score, tl.max(log, 0))
        rescale, probs = tl.exp(max_score - new_max), tl.exp(log - new_max[None])
        weighted = probs * load_f32(values + part * parts_part, inside[None] & (log != -INF))
        max_score, exp_sum = new_max, exp_sum * rescale + tl.sum(probs, 0)
        acc = acc * rescale + tl.sum(weighted, 0)
    store(row_at(out, vector, HEAD_DIM) + column, acc * tl.where(exp_sum == 0, 0.0, 1 / exp_sum), inside)
    if lse is not None:  # noqa: SIM102 (the first test is made at compile time)
        if j == 0:
            tl.store(lse + vector, max_score + tl.log(exp_sum), vector < num_vectors)


def merged(
    parts: Tensor,
    parts_lse: Tensor,
    out: Tensor,
    lse: Tensor | None,
    card: CardConfig,
    prior: tuple[Tensor, Tensor] | None = None,
    at_a_time: int = _FEW_PARTS,
) -> Launch:
    """Merges `parts`, [T, parts, num_heads, head_dim]. `prior` is an earlier merge's `out` and `lse`."""
    num_tokens, splits, num_heads, head_dim = parts.shape
    num_vectors = num_tokens * num_heads
    tile = whole_vectors(card, at_a_time * head_dim)
    width = padded(head_dim)
    if at_a_time > 1 and splits >= _MANY_PARTS and cdiv(num_vectors, tile.m) < card.units:
        # A few vectors with many parts each: narrow tiles spread them over the card.
        width = min(width, _NARROW)
        tile, at_a_time = Tile(1, width, stages=1), min(card.elements // width, padded(card.units))
    lse_row, lse_part, lse_head = parts_lse.stride()
    prior_out, prior_lse = prior or (None, None)
    return launch(
        merge, (cdiv(num_vectors, tile.m), cdiv(head_dim, width)), tile,
        parts=parts, parts_part=parts.stride(1), parts_head=parts.stride(2), parts_lse=parts_lse,
        lse_row=lse_row, lse_part=lse_part, lse_head=lse_head, splits=splits, prior=prior_out,
        prior_lse=prior_lse, out=out, lse=lse, num_vectors=num_vectors, NUM_HEADS=num_heads,
        HEAD_DIM=head_dim, M=tile.m, N=width, P=at_a_time,
    )  # fmt: skip


def merge_launches(call: calls.MergeAttnStates, card: CardConfig) -> list[Launchable]:
    return [merged(call.parts, call.lse, call.out, None, card)]
