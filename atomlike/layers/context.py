"""The interface of a mixer, which is a layer's attention or linear-attention part, and what it is given."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol

from torch import Tensor

from atomlike.layers.linear import LinearLayer
from atomlike.ops.batch import AttentionMetadata, ForwardBatch
from atomlike.ops.ops import Ops
from atomlike.protocol.cache_spec import CacheKind, CachePart

# Maps a `CachePart`'s layer and name to its tensor, which is [num_blocks, part.rows, part.heads, part.width].
Caches = Mapping[tuple[int, str], Tensor]


@dataclass(frozen=True, eq=False)
class RotaryEmbedding:
    """One RoPE setting. Its cos and sin are computed once per step, for all the layers that share it."""

    inv_freq: Tensor  # float32 [rotary_dim / 2]
    scale: float  # multiplies cos and sin


@dataclass(frozen=True)
class ForwardContext:
    """What every mixer needs for one step."""

    ops: Ops
    batch: ForwardBatch
    caches: Caches
    cos_sin: Mapping[RotaryEmbedding, Tensor]  # each is float32 [T, rotary_dim]
    # What a layer leaves for later ones, by name. Its spec must declare that: see `SharesTensors`.
    shared: dict[str, Tensor] = field(default_factory=dict)

    def angles(self, rotary: RotaryEmbedding | None) -> Tensor | None:
        return None if rotary is None else self.cos_sin[rotary]

    def narrowed(self, rows: slice, kind: CacheKind, metadata: AttentionMetadata) -> "ForwardContext":
        """The context for attention over some whole sequences of the step, which have this `metadata`."""
        batch = ForwardBatch(self.batch.input_ids[rows], self.batch.positions[rows], {kind: metadata}, None)
        cos_sin = {rope: x[rows] for rope, x in self.cos_sin.items()}
        return replace(
            self, batch=batch, cos_sin=cos_sin, shared={k: x[rows] for k, x in self.shared.items()}
        )


@dataclass(frozen=True)
class Heads:
    """The consecutive heads that this rank holds, out of a layer's `total`."""

    first: int
    count: int
    total: int

    def features(self, head_dim: int) -> slice:
        """Where these heads lie on an axis of size `total * head_dim`."""
        return slice(self.first * head_dim, (self.first + self.count) * head_dim)

    def split(self, x: Tensor) -> Tensor:
        """Views [T, count * head_dim] as [T, count, head_dim]."""
        return x.unflatten(-1, (self.count, x.shape[-1] // self.count))

    def cache_part(
        self, kind: CacheKind, layer: int, name: str, dtype: str, rows: int, head_dim: int
    ) -> CachePart:
        """Declares a cache tensor for these heads, with `rows` entries in each block."""
        return CachePart(
            kind=kind,
            layer=layer,
            name=name,
            dtype=dtype,
            rows=rows,
            first_head=self.first,
            heads=self.count,
            total_heads=self.total,
            width=head_dim,
        )


class Mixer(Protocol):
    """The part of a layer that moves information between tokens."""

    @property
    def o_proj(self) -> LinearLayer:
        """The output projection. The decoder applies it, so that the last layer can first drop rows."""

    def cache_parts(self, block_size: int, kv_dtype: str) -> list[CachePart]:
        """The cache tensors that this mixer needs on this rank."""

    def __call__(self, ctx: ForwardContext, x: Tensor) -> Tensor:
        """[T, hidden_size] -> [T, num_heads, v_head_dim]."""
