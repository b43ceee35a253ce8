"""Softmax attention: grouped-query, and multi-head latent (MLA)."""

from dataclasses import dataclass

from torch import Tensor

from atomlike.layers.context import ForwardContext, Heads, Rotary
from atomlike.layers.linear import LinearLayer, MergedLinearLayer, RMSNormLayer
from atomlike.ops.calls import Activation, ProcessGroup
from atomlike.ops.weights import Weight
from atomlike.protocol.cache_spec import CacheKind, CachePart

_PAGED = CacheKind("paged")
_SIGMOID = Activation("sigmoid")


@dataclass(frozen=True, kw_only=True)
class Attention:
    layer: int
    heads: Heads
    kv_heads: Heads
    width: int
    scale: float
    window: int
    rotary: Rotary | None
    qkv: MergedLinearLayer
    gated: bool  # each head's query is followed by a gate for its output
    q_norm: Tensor | None
    k_norm: Tensor | None
    eps: float
    sinks: Tensor | None
    out: LinearLayer

    @property
    def kind(self) -> CacheKind:
        return CacheKind("windowed", self.window) if self.window else _PAGED

    def cache_parts(self, block_size: int, kv_dtype: str) -> list[CachePart]:
        return [
            self.kv_heads.part(self.kind, self.layer, name, kv_dtype, block_size, self.width) for name in "kv"
        ]

    def __call__(self, step: ForwardContext, x: Tensor) -> Tensor:
        ops, pages = step.ops, step.batch.attention[self.kind]
        k_cache, v_cache = step.caches[self.layer, "k"], step.caches[self.layer, "v"]
        q, k, v = self.qkv(ops, x)
        q = self.heads.split(q)
        rotated = ops.rope_write(
            q[..., : self.width] if self.gated else q,
            self.kv_heads.split(k),
            self.kv_heads.split(v),
            pages,
            k_cache,
            v_cache,
            angles=step.angles(self.rotary),
            q_norm=self.q_norm,
            k_norm=self.k_norm,
            eps=self.eps,
        )
        y = ops.attend(rotated, pages, k_cache, v_cache, self.scale, self.window, self.sinks)
        return ops.activate(q[..., self.width :], y, _SIGMOID) if self.gated else y


@dataclass(frozen=True, kw_only=True)
class LatentAttention:
    """Keys and values are never expanded: queries are taken into the latent space, and results out of it."""

    layer: int
    heads: Heads
    rope_width: int
    scale: float
    rotary: Rotary | None
    # Gives the query or its low-rank form, the latent, the key that all heads share, and perhaps a gate.
    inputs: MergedLinearLayer
    q_up: tuple[RMSNormLayer, LinearLayer] | None
    latent_norm: RMSNormLayer
    into_latent: Weight  # [heads, latent, key width without RoPE]
    from_latent: Weight  # [heads, value width, latent]
    context: ProcessGroup | None  # the ranks that the cache is dealt out among
    out: LinearLayer

    def cache_parts(self, block_size: int, kv_dtype: str) -> list[CachePart]:
        width = self.into_latent.n + self.rope_width
        return [Heads(0, 1, 1).part(_PAGED, self.layer, "latent", kv_dtype, block_size, width)]

    def __call__(self, step: ForwardContext, x: Tensor) -> Tensor:
        ops, pages, cache = step.ops, step.batch.attention[_PAGED], step.caches[self.layer, "latent"]
        rank, plain = self.into_latent.n, self.into_latent.k
        q, latent, shared_key, *gate = self.inputs(ops, x)
        for stage in self.q_up or ():
            q = stage(ops, q)
        q = self.heads.split(q)
        q = ops.concat(ops.head_linear(q[..., :plain], self.into_latent), q[..., plain:])
        k = ops.concat(self.latent_norm(ops, latent).unsqueeze(1), shared_key.unsqueeze(1))
        q = ops.rope_write(q, k, None, pages, cache, None, angles=step.angles(self.rotary), rotary_start=rank)
        if self.context is None:
            y = ops.attend(q, pages, cache, cache[..., :rank], self.scale)
        else:
            y = ops.attend_across(q, pages, cache, cache[..., :rank], self.scale, self.context)
        y = ops.head_linear(y, self.from_latent)
        return ops.activate(self.heads.split(gate[0]), y, _SIGMOID) if gate else y
