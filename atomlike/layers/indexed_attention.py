"""DeepSeek sparse attention (DSA): MLA over only the tokens that an indexer selects for each row.

T is the step's number of tokens. Every rank has the whole indexer, so selecting needs no collective, except
under decode context parallelism (DCP).
"""

from dataclasses import dataclass

from torch import Tensor

from atomlike.layers.context import ForwardContext, Heads, RotaryEmbedding
from atomlike.layers.latent_attention import PAGED, LatentAttention
from atomlike.layers.linear import LinearLayer
from atomlike.ops.calls import ProcessGroup
from atomlike.protocol.cache_spec import INDEX_KEY, CachePart

_KEY_NORM_EPS = 1e-6  # whatever the model's rms_norm_eps is


@dataclass(frozen=True, kw_only=True)
class Indexer:
    """Caches one small key for each token, and scores the keys against several query heads."""

    layer: int
    head_dim: int
    top_k: int
    rotary: RotaryEmbedding | None  # turns the first features of the queries and keys
    k_norm: tuple[Tensor, Tensor]  # the weight and the bias of a LayerNorm
    weights_proj: LinearLayer  # hidden_size -> a weight for each head
    dcp_group: ProcessGroup | None

    def cache_part(self, block_size: int, kv_dtype: str) -> CachePart:
        return Heads(0, 1, 1).cache_part(PAGED, self.layer, INDEX_KEY, kv_dtype, block_size, self.head_dim)

    def __call__(self, ctx: ForwardContext, x: Tensor, q_flat: Tensor, k: Tensor) -> Tensor:
        """Takes [T, hidden_size], [T, heads * head_dim] and [T, head_dim], and returns [T, 1, top_k]."""
        q = self.write_cache(ctx, k, q_flat.unflatten(1, (-1, self.head_dim)))  # [T, heads, head_dim]
        return ctx.ops.select_entries(
            q,
            ctx.batch.attention[PAGED],
            ctx.caches[self.layer, INDEX_KEY],
            self.top_k,
            head_weights=self.weights_proj(ctx.ops, x),
            scale=(q.shape[1] * self.head_dim) ** -0.5,
            group=self.dcp_group,
        )

    def write_cache(self, ctx: ForwardContext, k: Tensor, q: Tensor | None = None) -> Tensor:
        """One op rotates q and the keys, writes the keys to the cache, and returns q."""
        k = ctx.ops.layer_norm(k, *self.k_norm, _KEY_NORM_EPS).unsqueeze(1)  # [T, 1, head_dim]
        where = ctx.batch.attention[PAGED], ctx.caches[self.layer, INDEX_KEY], None
        return ctx.ops.rope_write(k if q is None else q, k, None, *where, angles=ctx.angles(self.rotary))


@dataclass(frozen=True, kw_only=True)
class IndexedAttention(LatentAttention):
    """It always takes MLA's absorbed form, because rows that select differently share no expanded keys.

    With an indexer, `in_proj` ends with its key, and `q_up` with its queries.
    """

    indexer: Indexer | None  # None: the layer uses the selection of the last layer that has one
    selection_name: str  # in `ForwardContext.shared`

    def cache_parts(self, block_size: int, kv_dtype: str) -> list[CachePart]:
        index_keys = [self.indexer.cache_part(block_size, kv_dtype)] if self.indexer else []
        return super().cache_parts(block_size, kv_dtype) + index_keys

    def __call__(self, ctx: ForwardContext, x: Tensor) -> Tensor:
        """[T, hidden_size] -> [T, num_heads, v_head_dim]."""
        q_input, kv_latent, k_rope, *index_k = self.in_proj(ctx.ops, x)
        q_flat, *index_q = self._queries(ctx.ops, q_input)
        if self.indexer is not None:
            ctx.shared[self.selection_name] = self.indexer(ctx, x, index_q[0], index_k[0])
        selection = ctx.shared[self.selection_name]
        return self._absorbed(ctx, self.heads.split(q_flat), kv_latent, k_rope, None, selection)

    def write_cache(self, ctx: ForwardContext, x: Tensor) -> None:
        """Stores the cache entries and index keys of `x`, [T, hidden_size], and attends to nothing."""
        kv_latent, k_rope, *index_k = self.in_proj(ctx.ops, x, first=1)
        self._store(ctx, kv_latent, k_rope)
        if self.indexer is not None:
            self.indexer.write_cache(ctx, index_k[0])
