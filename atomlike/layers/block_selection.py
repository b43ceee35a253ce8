"""MiniMax-M3's block-sparse attention: each KV head attends only to the runs of tokens that score highest.

T is the step's number of tokens. A rank has the index queries of its own KV heads, and all the index keys.
"""

from dataclasses import dataclass

from torch import Tensor

from atomlike.layers.context import ForwardContext, Heads, RotaryEmbedding
from atomlike.protocol.cache_spec import INDEX_KEY, CacheKind, CachePart

_PAGED = CacheKind("paged")


@dataclass(frozen=True, kw_only=True)
class BlockIndexer:
    """Caches one key for each token, and scores the keys against one query for each KV head."""

    layer: int
    top_k: int  # the runs that a KV head keeps
    num_local: int  # how many of those are always the latest runs
    rotary: RotaryEmbedding | None
    q_norm: Tensor  # [head_dim]
    k_norm: Tensor  # [head_dim]
    rms_norm_eps: float

    def cache_part(self, block_size: int, kv_dtype: str) -> CachePart:
        head_dim = len(self.k_norm)
        return Heads(0, 1, 1).cache_part(_PAGED, self.layer, INDEX_KEY, kv_dtype, block_size, head_dim)

    def __call__(self, ctx: ForwardContext, q_flat: Tensor, k: Tensor, span: int) -> Tensor:
        """[T, num_kv_heads * head_dim] and [T, head_dim] -> [T, num_kv_heads, top_k]."""
        where = ctx.batch.attention[_PAGED], ctx.caches[self.layer, INDEX_KEY]
        q = ctx.ops.rope_write(
            q_flat.unflatten(1, (-1, k.shape[1])),  # [T, num_kv_heads, head_dim]
            k.unsqueeze(1),
            None,
            *where,
            None,
            angles=ctx.angles(self.rotary),
            q_norm=self.q_norm,
            k_norm=self.k_norm,
            eps=self.rms_norm_eps,
        )
        return ctx.ops.select_entries(q, *where, self.top_k, span=span, num_local=self.num_local)


@dataclass(frozen=True, kw_only=True)
class BlockSelection:
    span: int  # the tokens in a run
    indexer: BlockIndexer | None  # None: the layer uses the selection of the last layer that has one
    name: str  # of the selection in `ForwardContext.shared`

    def cache_parts(self, block_size: int, kv_dtype: str) -> list[CachePart]:
        return [self.indexer.cache_part(block_size, kv_dtype)] if self.indexer else []

    def __call__(self, ctx: ForwardContext, *projections: Tensor) -> Tensor:
        """Returns the runs to attend to. With an indexer, `projections` are its queries and its key."""
        if self.indexer is not None:
            q_flat, k = projections
            ctx.shared[self.name] = self.indexer(ctx, q_flat, k, self.span)
        return ctx.shared[self.name]
