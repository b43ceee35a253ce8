"""What every token mixer is given for a step, and what it declares in return."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from atomlike.layers.linear import LinearLayer
from atomlike.ops.batch import ForwardBatch
from atomlike.ops.ops import Ops
from atomlike.protocol.cache_spec import CacheKind, CachePart

Caches = Mapping[tuple[int, str], Tensor]  # (layer, part name) to [blocks, rows, heads, width]


@dataclass(frozen=True, eq=False)
class Rotary:
    """One RoPE setting. Layers that share it share its angles."""

    frequencies: Tensor
    scale: float


@dataclass(frozen=True)
class ForwardContext:
    ops: Ops
    batch: ForwardBatch
    caches: Caches
    rotations: Mapping[Rotary, Tensor]

    def angles(self, rotary: Rotary | None) -> Tensor | None:
        return None if rotary is None else self.rotations[rotary]


@dataclass(frozen=True)
class Heads:
    """The run of a layer's heads that this rank holds."""

    first: int
    count: int
    total: int

    def features(self, width: int) -> slice:
        return slice(self.first * width, (self.first + self.count) * width)

    def split(self, x: Tensor) -> Tensor:
        """[T, heads * width] as [T, heads, width]."""
        return x.unflatten(-1, (self.count, x.shape[-1] // self.count))

    def part(self, kind: CacheKind, layer: int, name: str, dtype: str, rows: int, width: int) -> CachePart:
        return CachePart(
            kind=kind,
            layer=layer,
            name=name,
            dtype=dtype,
            rows=rows,
            first_head=self.first,
            heads=self.count,
            total_heads=self.total,
            width=width,
        )


class Mixer(Protocol):
    """Moves information between tokens. The decoder applies `out`, to just the rows that it still needs."""

    @property
    def out(self) -> LinearLayer: ...

    def cache_parts(self, block_size: int, kv_dtype: str) -> list[CachePart]: ...

    def __call__(self, step: ForwardContext, x: Tensor) -> Tensor:
        """[T, hidden] gives [T, heads, width]."""
