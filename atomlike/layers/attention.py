"""Grouped-query attention (GQA).

T is the step's number of tokens, and head counts are this rank's.
"""

from dataclasses import dataclass

from torch import Tensor

from atomlike.layers.all_heads_norm import AllHeadsNorm
from atomlike.layers.block_selection import BlockSelection
from atomlike.layers.context import ForwardContext, Heads, RotaryEmbedding
from atomlike.layers.linear import LinearLayer, MergedLinearLayer
from atomlike.ops.calls import Activation
from atomlike.protocol.cache_spec import CacheKind, CachePart

PAGED = CacheKind("paged")
_SIGMOID = Activation("sigmoid")


@dataclass(frozen=True, kw_only=True)
class Attention:
    layer: int
    heads: Heads
    kv_heads: Heads
    head_dim: int  # of queries and keys
    v_head_dim: int
    scale: float
    query_scaling: tuple[float, int, int] | None  # the growth, period and offset of `ScaleByPosition`
    sliding_window: int  # 0 means full attention
    chunked: bool  # as in `Attend`. A chunk lies within the sliding window, so the cache is the same.
    rotary: RotaryEmbedding | None
    rope_interleave: bool
    qkv_proj: MergedLinearLayer
    output_gate: bool  # whether each head's query is followed by a gate for that head's output
    q_norm: Tensor | None  # [head_dim]
    k_norm: Tensor | None  # [head_dim]
    all_heads_norm: AllHeadsNorm | None
    rms_norm_eps: float
    sinks: Tensor | None  # [num_heads]: the logits of the attention sinks
    block_selection: BlockSelection | None  # `qkv_proj` ends with the queries and the key of its indexer
    o_proj: LinearLayer

    @property
    def cache_kind(self) -> CacheKind:
        return CacheKind("windowed", self.sliding_window) if self.sliding_window else PAGED

    def cache_parts(self, block_size: int, kv_dtype: str) -> list[CachePart]:
        parts = [
            self.kv_heads.cache_part(self.cache_kind, self.layer, name, kv_dtype, block_size, width)
            for name, width in (("k", self.head_dim), ("v", self.v_head_dim))
        ]
        return parts + (
            self.block_selection.cache_parts(block_size, kv_dtype) if self.block_selection else []
        )

    def __call__(self, ctx: ForwardContext, x: Tensor) -> Tensor:
        """[T, hidden_size] -> [T, num_heads, v_head_dim]."""
        ops, metadata = ctx.ops, ctx.batch.attention[self.cache_kind]
        q_flat, k_flat, v_flat, *for_indexer = self.qkv_proj(ops, x)
        if self.all_heads_norm is not None:
            q_flat, k_flat = self.all_heads_norm(ops, q_flat, k_flat)
        q_and_gate = self.heads.split(q_flat)  # [T, num_heads, head_dim], or 2 * head_dim with a gate
        q = q_and_gate[..., : self.head_dim] if self.output_gate else q_and_gate
        q = self._rope_write(ctx, q, k_flat, v_flat)  # [T, num_heads, head_dim]
        if self.query_scaling is not None:
            q = self.heads.split(
                ops.scale_by_position(q.flatten(1), ctx.batch.positions, *self.query_scaling)
            )
        if (selection := self.block_selection) is None:
            out = ops.attend(
                q, metadata, *self._caches(ctx), self.scale, self.sliding_window, self.sinks, self.chunked
            )
        else:
            runs = selection(ctx, *for_indexer)  # [T, num_kv_heads, top_k]
            out = ops.attend_selected(q, metadata, *self._caches(ctx), self.scale, runs, selection.span)
        return ops.activate(q_and_gate[..., self.head_dim :], out, _SIGMOID) if self.output_gate else out

    def write_cache(self, ctx: ForwardContext, x: Tensor) -> None:
        """Stores the keys and values of `x`, [T, hidden_size], and attends to nothing."""
        k_flat, v_flat = self.qkv_proj(ctx.ops, x, first=1)
        if self.all_heads_norm is not None:
            k_flat = self.all_heads_norm.of_keys(ctx.ops, k_flat)
        self._rope_write(ctx, self.kv_heads.split(k_flat), k_flat, v_flat)  # the keys stand in for queries

    def _caches(self, ctx: ForwardContext) -> tuple[Tensor, Tensor]:
        """They are [num_blocks, block_size, num_kv_heads, head_dim or v_head_dim]."""
        return ctx.caches[self.layer, "k"], ctx.caches[self.layer, "v"]

    def _rope_write(self, ctx: ForwardContext, q: Tensor, k_flat: Tensor, v_flat: Tensor) -> Tensor:
        """One op normalizes and rotates q and k, writes k and v to the cache, and returns q."""
        return ctx.ops.rope_write(
            q,
            self.kv_heads.split(k_flat),  # [T, num_kv_heads, head_dim]
            self.kv_heads.split(v_flat),  # [T, num_kv_heads, v_head_dim]
            ctx.batch.attention[self.cache_kind],
            *self._caches(ctx),
            angles=ctx.angles(self.rotary),
            interleaved=self.rope_interleave,
            q_norm=self.q_norm,
            k_norm=self.k_norm,
            eps=self.rms_norm_eps,
        )
