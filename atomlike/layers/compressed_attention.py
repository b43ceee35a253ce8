"""DeepSeek-V4's attention, over a window of recent tokens and over entries that each pool a group of tokens.

There is one KV head, whose keys are also its values. T is the step's number of tokens, and head counts are
this rank's.
"""

from dataclasses import dataclass

from torch import Tensor

from atomlike.layers.context import ForwardContext, Heads, RotaryEmbedding
from atomlike.layers.linear import LinearLayer, MergedLinearLayer, RMSNormLayer
from atomlike.ops.batch import AttentionMetadata
from atomlike.ops.ops import Attended
from atomlike.ops.weights import Weight
from atomlike.protocol.cache_spec import CacheKind, CachePart

TAILS = "_tails"  # follows the name of a cache of entries in the name of its tails
_ONE_HEAD = Heads(0, 1, 1)


@dataclass(frozen=True, kw_only=True)
class Compressor:
    """Keeps a cache that has one entry for each complete group of tokens.

    The rows from which an entry is pooled wait in a windowed cache, the tails. They are kept token by token,
    like any KV, so a sequence can go back after a rejected draft, or resume from a prefix, inside a group.
    """

    layer: int
    name: str  # of the cache of entries
    position_bias: Tensor  # [tokens in a group, head_dim], or twice as wide if the groups overlap
    norm: RMSNormLayer
    rotary: RotaryEmbedding
    tail_dtype: str  # the activations'

    @property
    def head_dim(self) -> int:
        return len(self.norm.weight)

    @property
    def entry_kind(self) -> CacheKind:
        return CacheKind("paged", tokens_per_entry=len(self.position_bias))

    @property
    def tail_kind(self) -> CacheKind:
        return CacheKind("windowed", self.position_bias.numel() // self.head_dim)

    def cache_parts(self, block_size: int, kv_dtype: str) -> list[CachePart]:
        entries, tail_width = self.entry_kind.block_entries(block_size), 2 * self.position_bias.shape[1]
        return [
            _ONE_HEAD.cache_part(self.entry_kind, self.layer, self.name, kv_dtype, entries, self.head_dim),
            _ONE_HEAD.cache_part(
                self.tail_kind, self.layer, self.name + TAILS, self.tail_dtype, block_size, tail_width
            ),
        ]

    def __call__(
        self, ctx: ForwardContext, values: Tensor, gates: Tensor
    ) -> tuple[AttentionMetadata, Tensor]:
        """Writes the entries that this step completes. Returns the cache of entries, after its metadata."""
        entries = ctx.batch.attention[self.entry_kind], ctx.caches[self.layer, self.name]
        ctx.ops.compress(
            values,
            gates,
            (ctx.batch.attention[self.tail_kind], ctx.caches[self.layer, self.name + TAILS]),
            entries,
            position_bias=self.position_bias,
            norm=self.norm.weight,
            eps=self.norm.eps,
            frequencies=self.rotary.inv_freq,
        )
        return entries


@dataclass(frozen=True, kw_only=True)
class CompressedIndexer:
    """Chooses the entries that a token attends to. Every rank has all its heads, so all choose alike."""

    compressor: Compressor  # makes a small key for each entry
    top_k: int

    def __call__(
        self, ctx: ForwardContext, q_flat: Tensor, values: Tensor, gates: Tensor, head_weights: Tensor
    ) -> Tensor:
        """[T, index heads * index_head_dim], the compressor's rows, and [T, index heads] -> [T, 1, top_k]."""
        ops, compressor = ctx.ops, self.compressor
        q = ops.rotate(q_flat.unflatten(1, (-1, compressor.head_dim)), ctx.cos_sin[compressor.rotary])
        metadata, keys = compressor(ctx, values, gates)
        scale = q_flat.shape[1] ** -0.5
        return ops.select_entries(q, metadata, keys, self.top_k, head_weights=head_weights, scale=scale)


@dataclass(frozen=True, kw_only=True)
class CompressedAttention:
    """One softmax covers the window, the compressed entries and a sink."""

    layer: int
    heads: Heads
    scale: float
    sliding_window: int
    rotary: RotaryEmbedding
    # Gives the query's low-rank form and the KV, then the compressor's values and gates, and then the
    # indexer's values, gates and head weights.
    in_proj: MergedLinearLayer
    q_norm: RMSNormLayer  # of the low-rank form
    q_up: MergedLinearLayer  # gives the queries, and then the indexer's
    head_norm: Tensor  # [head_dim]: all ones, because the norm of each query head has no weight
    kv_norm: RMSNormLayer
    sinks: Tensor  # [num_heads]
    compressor: Compressor | None  # without one, there is only the window
    indexer: CompressedIndexer | None  # without one, a token attends to all complete entries
    wo_a: Weight  # [groups, o_lora_rank, the features of a group's heads]
    o_proj: LinearLayer

    @property
    def window_kind(self) -> CacheKind:
        return CacheKind("windowed", self.sliding_window)

    def cache_parts(self, block_size: int, kv_dtype: str) -> list[CachePart]:
        head_dim = len(self.head_norm)
        parts = [_ONE_HEAD.cache_part(self.window_kind, self.layer, "kv", kv_dtype, block_size, head_dim)]
        for compressor in (self.compressor, self.indexer and self.indexer.compressor):
            parts += compressor.cache_parts(block_size, kv_dtype) if compressor else []
        return parts

    def __call__(self, ctx: ForwardContext, x: Tensor) -> Tensor:
        """[T, hidden_size] -> [T, groups, o_lora_rank]."""
        ops, metadata, window = ctx.ops, ctx.batch.attention[self.window_kind], ctx.caches[self.layer, "kv"]
        q_low_rank, kv, *rows = self.in_proj(ops, x)
        q_flat, *index_q = self.q_up(ops, self.q_norm(ops, q_low_rank))
        q = self._rope_write(ctx, self.heads.split(q_flat), kv)  # [T, num_heads, head_dim]
        recent: Attended
        if self.compressor is None:
            out = ops.attend(q, metadata, window, window, self.scale, self.sliding_window, self.sinks)
            recent, pooled = (out, None), None
        else:
            of_entries, entries = self.compressor(ctx, *rows[:2])
            indices = self.indexer(ctx, *index_q, *rows[2:]) if self.indexer else None
            # The window comes after the indexer, so that mono can attend to it during the indexer's choice.
            recent = ops.attend_partial(
                q, metadata, window, window, self.scale, window=self.sliding_window, sinks=self.sinks
            )
            pooled = ops.attend_partial(q, of_entries, entries, entries, self.scale, indices=indices)
        # The values were rotated as keys. Turning the result back leaves only their relative positions in it.
        out = ops.rotate_back(ctx.cos_sin[self.rotary], recent, pooled)  # [T, num_heads, head_dim]
        return ops.head_linear(out.flatten(1).unflatten(1, (-1, self.wo_a.k)), self.wo_a)

    def write_cache(self, ctx: ForwardContext, x: Tensor) -> None:
        """Stores what later tokens need of `x`, [T, hidden_size], and attends to nothing."""
        kv, *rows = self.in_proj(ctx.ops, x, first=1)
        self._rope_write(ctx, kv.unsqueeze(1), kv)  # the keys stand in for queries
        if self.compressor:
            self.compressor(ctx, *rows[:2])
        if self.indexer:
            self.indexer.compressor(ctx, *rows[2:4])

    def _rope_write(self, ctx: ForwardContext, q: Tensor, kv: Tensor) -> Tensor:
        """One op normalizes and rotates q and the KV, writes the KV to the window, and returns q."""
        angles = ctx.cos_sin[self.rotary]
        return ctx.ops.rope_write(
            q,
            kv.unsqueeze(1),
            None,
            ctx.batch.attention[self.window_kind],
            ctx.caches[self.layer, "kv"],
            None,
            angles=angles,
            rotary_start=kv.shape[1] - angles.shape[1],
            interleaved=True,
            q_norm=self.head_norm,
            k_norm=self.kv_norm.weight,
            eps=self.kv_norm.eps,
        )
