"""Multi-head latent attention (MLA). T is the step's number of tokens, and head counts are this rank's."""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from atomlike.layers.context import ForwardContext, Heads, RotaryEmbedding
from atomlike.layers.linear import LinearLayer, MergedLinearLayer, RMSNormLayer
from atomlike.ops.calls import Activation, AttendExpanded, ProcessGroup
from atomlike.ops.expansion import BreakEven, runs_of
from atomlike.ops.ops import Ops
from atomlike.ops.weights import Weight
from atomlike.protocol.cache_spec import CacheKind, CachePart

PAGED = CacheKind("paged")
_SIGMOID = Activation("sigmoid")


@dataclass(frozen=True, kw_only=True)
class LatentAttention:
    """MLA, in two forms that give the same result.

    In the absorbed form, queries are projected into the latent space, attend to the cached latents as to a
    single KV head, and the results are projected out of that space. The expanded form makes each head's keys
    and values from the latents, which takes fewer FLOPs if a sequence has many new rows. It is used only
    where a back end has a kernel for it.
    """

    layer: int
    heads: Heads
    qk_rope_head_dim: int
    scale: float
    rotary: RotaryEmbedding | None
    # Gives the query or its low-rank form, the KV latent, the RoPE key that all heads share, and any gate.
    in_proj: MergedLinearLayer
    q_up: tuple[RMSNormLayer, MergedLinearLayer] | None  # q_a_layernorm and q_b_proj, for a low-rank query
    kv_a_layernorm: RMSNormLayer
    w_uk: Weight  # [num_heads, kv_lora_rank, qk_nope_head_dim]: the key half of kv_b_proj, transposed
    w_uv: Weight  # [num_heads, v_head_dim, kv_lora_rank]: the value half of kv_b_proj
    dcp_group: ProcessGroup | None  # the ranks that split the cache under decode context parallelism
    o_proj: LinearLayer

    @property
    def kv_lora_rank(self) -> int:
        return self.w_uk.n

    @property
    def cache_dim(self) -> int:
        """The size of one token's cache entry: its latent, followed by its RoPE key."""
        return self.kv_lora_rank + self.qk_rope_head_dim

    @cached_property
    def _expands(self) -> BreakEven:
        return BreakEven(self.kv_lora_rank, self.w_uk.k, self.w_uv.n)

    def cache_parts(self, block_size: int, kv_dtype: str) -> list[CachePart]:
        return [Heads(0, 1, 1).cache_part(PAGED, self.layer, "latent", kv_dtype, block_size, self.cache_dim)]

    def __call__(self, ctx: ForwardContext, x: Tensor) -> Tensor:
        """[T, hidden_size] -> [T, num_heads, v_head_dim]."""
        ops = ctx.ops
        q_input, kv_latent, k_rope, *gate = self.in_proj(ops, x)
        q = self.heads.split(self._queries(ops, q_input)[0])  # [T, num_heads, qk_head_dim]
        if runs := ops.has_kernel(AttendExpanded) and runs_of(ctx.batch.attention[PAGED], self._expands):
            out = ops.empty(len(x), self.heads.count, self.w_uv.n)
            for run in runs:
                rows, form = run.rows, self._expanded if run.expanded else self._absorbed
                form(
                    ctx.narrowed(rows, PAGED, run.metadata), q[rows], kv_latent[rows], k_rope[rows], out[rows]
                )
        else:
            out = self._absorbed(ctx, q, kv_latent, k_rope, None)
        return ops.activate(self.heads.split(gate[0]), out, _SIGMOID) if gate else out

    def _absorbed(
        self,
        ctx: ForwardContext,
        q: Tensor,
        kv_latent: Tensor,
        k_rope: Tensor,
        out: Tensor | None,
        selection: Tensor | None = None,
    ) -> Tensor:
        ops, metadata = ctx.ops, ctx.batch.attention[PAGED]
        k_cache = ctx.caches[self.layer, "latent"]  # [num_blocks, block_size, 1, cache_dim]
        v_cache = k_cache[..., : self.kv_lora_rank]  # the latent is also the value
        q_nope, q_rope = q[..., : self.w_uk.k], q[..., self.w_uk.k :]
        q = ops.concat(ops.head_linear(q_nope, self.w_uk), q_rope)  # [T, num_heads, cache_dim]
        q = self._rope_write(ctx, q, self._cache_entry(ops, kv_latent, k_rope))
        operands = q, metadata, k_cache, v_cache, self.scale
        if self.dcp_group is not None:
            latent = ops.attend_across(*operands, self.dcp_group, selection)
        elif selection is not None:
            latent = ops.attend_selected(*operands, selection)
        else:
            latent = ops.attend(*operands)  # [T, num_heads, kv_lora_rank]
        return ops.head_linear(latent, self.w_uv, out)  # [T, num_heads, v_head_dim]

    def _expanded(
        self, ctx: ForwardContext, q: Tensor, kv_latent: Tensor, k_rope: Tensor, out: Tensor
    ) -> Tensor:
        self._store(ctx, kv_latent, k_rope)
        where = ctx.batch.attention[PAGED], ctx.caches[self.layer, "latent"]
        weights = self.w_uk, self.w_uv
        ctx.ops.attend_expanded(q, ctx.angles(self.rotary), *where, weights, self.scale, self.dcp_group, out)
        return out

    def write_cache(self, ctx: ForwardContext, x: Tensor) -> None:
        """Stores the cache entries of `x`, [T, hidden_size], and attends to nothing."""
        kv_latent, k_rope, *_ = self.in_proj(ctx.ops, x, first=1)
        self._store(ctx, kv_latent, k_rope)

    def _store(self, ctx: ForwardContext, kv_latent: Tensor, k_rope: Tensor) -> None:
        entry = self._cache_entry(ctx.ops, kv_latent, k_rope)
        self._rope_write(ctx, entry, entry)  # the entries stand in for queries

    def _rope_write(self, ctx: ForwardContext, q: Tensor, entry: Tensor) -> Tensor:
        """One op rotates q and the entries, writes the entries to the cache, and returns q."""
        return ctx.ops.rope_write(
            q,
            entry,
            None,
            ctx.batch.attention[PAGED],
            ctx.caches[self.layer, "latent"],
            None,
            angles=ctx.angles(self.rotary),
            rotary_start=self.kv_lora_rank,
        )

    def _queries(self, ops: Ops, q_input: Tensor) -> list[Tensor]:
        """[T, q_lora_rank], or the flat query if it is not low-rank, -> the flat query and any others."""
        if self.q_up is None:
            return [q_input]
        q_a_layernorm, q_b_proj = self.q_up
        return q_b_proj(ops, q_a_layernorm(ops, q_input))

    def _cache_entry(self, ops: Ops, kv_latent: Tensor, k_rope: Tensor) -> Tensor:
        """[T, kv_lora_rank] and [T, qk_rope_head_dim] -> [T, 1, cache_dim]."""
        return ops.concat(self.kv_a_layernorm(ops, kv_latent).unsqueeze(1), k_rope.unsqueeze(1))
