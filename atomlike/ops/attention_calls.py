"""The ops of RoPE and of dense attention. calls.py has the conventions."""

from dataclasses import dataclass

from torch import Tensor

from atomlike.ops.batch import AttentionMetadata
from atomlike.ops.call import Call
from atomlike.ops.weights import Weight


@dataclass(eq=False)
class Angles(Call):
    """out[t] = scale * (cos a, then sin a), with a = float32(positions[t]) * frequencies."""

    positions: Tensor
    frequencies: Tensor
    scale: float
    out: Tensor


@dataclass(eq=False)
class RopeWrite(Call):
    """Normalize q and k per head, apply RoPE, write k and v to their cache slots, and put q in `out`.

    With r = angles.shape[1], feature `rotary_start + i` pairs with `rotary_start + r / 2 + i`. If RoPE is
    `interleaved`, pair i is instead feature `rotary_start + 2 i` and its next neighbour.
    An FP8 cache stores values unscaled, clamped to the type's range.
    """

    writes = ("out", "k_cache", "v_cache")
    q: Tensor  # [T, num_heads, head_dim]
    k: Tensor  # [T, num_kv_heads, head_dim]
    v: Tensor | None  # None for a latent (MLA) cache, whose values are a slice of its keys
    q_norm: Tensor | None
    k_norm: Tensor | None
    eps: float
    angles: Tensor | None
    rotary_start: int
    metadata: AttentionMetadata
    k_cache: Tensor  # [blocks, block_size, num_kv_heads, head_dim]; each block is contiguous
    v_cache: Tensor | None
    out: Tensor
    interleaved: bool = False


@dataclass(eq=False)
class Attend(Call):
    """Paged attention. A row attends to its sequence's first `seq_lens[row]` entries, or to only the last
    `window` of those if that is not 0. If `chunked`, windows do not slide: they begin at the multiples of
    `window`, and a row sees the one that its last entry is in.

    A sink is one more logit per head, with no value. A row with no entries gives zeros, and -inf in `lse`.
    """

    writes = ("out", "lse")
    q: Tensor  # [T, num_heads, head_dim]
    k_cache: Tensor
    v_cache: Tensor  # under MLA, a view of the first features of `k_cache`
    metadata: AttentionMetadata
    scale: float
    window: int
    sinks: Tensor | None
    out: Tensor  # [T, num_heads, v_head_dim]
    lse: Tensor | None  # float32 [T, num_heads]: the log-sum-exp of each head's scores
    chunked: bool = False

    def oldest_entries(self, seq_lens: Tensor) -> Tensor:
        """The first entry that rows of these lengths see."""
        if self.chunked:
            return (seq_lens - 1).clamp(min=0) // self.window * self.window
        return (seq_lens - self.window).clamp(min=0) if self.window else seq_lens * 0


@dataclass(eq=False)
class AttendExpanded(Call):
    """MLA prefill in the expanded form. A row attends to its sequence's prefix, and to the rows up to itself.

    A cache entry is a latent c and a RoPE key r. Head h's key is c w_uk[h] followed by r, and its value is
    w_uv[h] c. These, and the rotated queries, are activations. The rows' entries are in the cache already.
    """

    q: Tensor  # [T, num_heads, qk_nope_head_dim + qk_rope_head_dim]
    angles: Tensor | None  # for the last qk_rope_head_dim features, as in `RopeWrite`
    k_cache: Tensor  # [blocks, block_size, 1, kv_lora_rank + qk_rope_head_dim]; each block is contiguous
    block_table: Tensor  # this and the next three are as in `AttentionMetadata`
    req_pool_indices: Tensor
    prefix_lens: tuple[int, ...]
    query_lens: tuple[int, ...]
    w_uk: Weight  # [num_heads, kv_lora_rank, qk_nope_head_dim], not quantized
    w_uv: Weight  # [num_heads, v_head_dim, kv_lora_rank]
    scale: float
    chunk_entries: int  # how many entries a back end should expand at once
    out: Tensor  # [T, num_heads, v_head_dim]


@dataclass(eq=False)
class MergeAttnStates(Call, name="merge"):
    """Combine attention over several parts of a cache into attention over all of it."""

    parts: Tensor  # [T, parts, num_heads, v_head_dim]
    lse: Tensor  # [T, parts, num_heads]
    out: Tensor  # [T, num_heads, v_head_dim]
