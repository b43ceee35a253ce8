"""The ops of compressed attention, in which one cache entry stands for a group of tokens."""

from dataclasses import dataclass

from torch import Tensor

from atomlike.ops.batch import AttentionMetadata
from atomlike.ops.call import Call


@dataclass(eq=False)
class Rotate(Call):
    """Apply interleaved RoPE to the last features of each head of `x`, or undo it if `backwards`.

    With `other`, what is rotated is attention over two caches. `x` and `other` are then the results over
    each, and are first merged as in `MergeAttnStates`. Only `other_lse` may be -inf.
    """

    x: Tensor  # [T, num_heads, head_dim]
    angles: Tensor
    backwards: bool
    out: Tensor
    lse: Tensor | None = None  # float32 [T, num_heads]
    other: Tensor | None = None
    other_lse: Tensor | None = None


@dataclass(eq=False)
class Compress(Call):
    """Pool each complete group of r tokens into one cache entry, where r = len(position_bias).

    Every row stores its values, followed by its gates, in its slot of `tails`. A row that has a slot in
    `cache` ends a group. Each feature of its entry is the sum of the group's values, weighted by the softmax
    of their gates + position_bias[position % r]. The entry is normalized, and its last features take
    interleaved RoPE at the position of the group's first token. An FP8 cache is as in `RopeWrite`.

    If the rows are twice as wide as an entry, the groups overlap. The softmax then covers 2 r tokens: the
    second halves of the group's own rows, and the first halves of the previous group's, if there is one.

    `tails` has the type of the rows, so a kernel may read the step's own tokens from either.
    """

    writes = ("cache", "tails")
    values: Tensor  # [T, width], where width is head_dim or 2 * head_dim
    gates: Tensor  # [T, width]
    position_bias: Tensor  # [r, width]
    norm: Tensor  # [head_dim]
    eps: float
    frequencies: Tensor  # as in `Angles`, with a scale of 1
    metadata: AttentionMetadata  # of `tails`, whose window holds all the tokens that a softmax covers
    tails: Tensor  # [blocks, block_size, 1, 2 * width]; each block is contiguous
    slot_mapping: Tensor  # [T]: the slot in `cache`, or -1
    cache: Tensor  # [blocks, entries, 1, head_dim]; each block is contiguous

    @property
    def num_rows(self) -> int:
        return len(self.values)
