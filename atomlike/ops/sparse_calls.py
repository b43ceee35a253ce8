"""The ops of sparse attention, in which an indexer chooses the cache entries that each row attends to.

A selection is int32 [T, lists, top_k]. Each list is ascending, and is padded at its end with -1. Index i
stands for the run of entries from i * span to (i + 1) * span, as far as the row's `seq_lens` lets it see.
"""

from dataclasses import dataclass

from torch import Tensor

from atomlike.ops.batch import AttentionMetadata
from atomlike.ops.call import Call


@dataclass(eq=False)
class LayerNorm(Call):
    """out = (x - mean) / sqrt(variance + eps) * weight + bias, over the last axis of [T, width]."""

    x: Tensor
    weight: Tensor
    bias: Tensor
    eps: float
    out: Tensor


@dataclass(eq=False)
class SelectEntries(Call):
    """Score a row's first `seq_lens[row]` index keys, and list the `top_k` best runs, or all if fewer.

    With `head_weights` there is one list, and entry e scores sum_h head_weights[h] * relu(scale * q_h . k_e).
    Without, each head has a list, in which entry e scores scale * q_h . k_e. A run scores as its best visible
    entry does, except that the row's last `num_local` runs score +inf.

    Among equal scores the lowest index wins, and -0.0 equals 0.0. If a score is NaN, any runs may be chosen,
    but the list is still well formed.
    """

    writes = ("indices", "scores")
    q: Tensor  # [T, index heads, head_dim]
    head_weights: Tensor | None  # an activation, [T, index heads]. With it, `span` is 1 and `num_local` is 0.
    k_cache: Tensor  # [blocks, block_size, 1, head_dim]
    metadata: AttentionMetadata
    scale: float  # positive
    span: int
    num_local: int
    indices: Tensor  # [T, 1 or index heads, top_k]
    scores: Tensor | None  # float32, of each of `indices`; -inf for the padding


@dataclass(eq=False)
class JoinSelections(Call):
    """Under DCP, cut this rank's selection down to its share of the best `top_k` entries of all ranks.

    The ranks hold a sequence's blocks in turn, so entry e of rank r is at position
    (e // block_size * ranks + r) * block_size + e % block_size. Among equal scores the lowest position wins,
    so the ranks together keep what one rank would select from the whole cache.
    """

    indices: Tensor  # [T, ranks, top_k]: each rank's one list, of its own entries
    scores: Tensor  # float32 [T, ranks, top_k]
    rank: int
    block_size: int
    out: Tensor  # [T, 1, top_k]: a selection of this rank's entries, which may be empty


@dataclass(eq=False)
class AttendSelected(Call):
    """Paged attention over the selected runs only. Each KV head has a list, which its query heads share.

    A row that has nothing to attend to gives zeros, and -inf in `lse`.
    """

    writes = ("out", "lse")
    q: Tensor  # [T, num_heads, head_dim]
    k_cache: Tensor  # [blocks, block_size, num_kv_heads, head_dim]
    v_cache: Tensor  # may be `k_cache`, or a view of its first features
    metadata: AttentionMetadata
    indices: Tensor  # [T, num_kv_heads, top_k]; every run that is listed has a visible entry
    span: int
    scale: float
    out: Tensor  # [T, num_heads, v_head_dim]
    lse: Tensor | None  # float32 [T, num_heads]
