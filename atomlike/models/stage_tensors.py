"""What one pipeline stage sends to the next: the residual stream, what layers share, and features.

This module loads no torch, so that specs can declare such tensors.
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol, runtime_checkable

if TYPE_CHECKING:
    from atomlike.models.spec import ModelSpec


@dataclass(frozen=True)
class StageTensor:
    """A tensor of the shape [T, *shape], where T is the number of tokens in a step."""

    name: str
    shape: tuple[int, ...]
    dtype: str | None = None  # torch's name for it; None stands for the activations' dtype
    by_head: bool = False  # whether the first axis of `shape` is heads, of which a TP rank has only its own

    def on_rank(self, tp_size: int) -> "StageTensor":
        if not self.by_head:
            return self
        return replace(self, shape=(max(self.shape[0] // tp_size, 1), *self.shape[1:]), by_head=False)


@runtime_checkable
class SharesTensors(Protocol):
    """The spec of a mixer that uses `ForwardContext.shared`, as one with a shared indexer does."""

    @property
    def shared_reads(self) -> tuple[StageTensor, ...]:
        """What the mixer needs of an earlier layer."""

    @property
    def shared_writes(self) -> tuple[StageTensor, ...]:
        """What it leaves for later layers, in place of any earlier tensor of that name."""


def residual_tensors(spec: "ModelSpec", first_layer: int) -> list[StageTensor]:
    """The residual stream in front of that layer, in the order of the stream's `tensors`."""
    if spec.hyper_connections:
        count = spec.hyper_connections.num_streams
        return [
            StageTensor("streams", (count * spec.hidden_size,)),
            StageTensor("mixing", (count + count * count,), "float32"),
            StageTensor("deferred", (spec.hidden_size,)),
        ]
    names = ["residual", "deferred"]
    if block_size := spec.attn_res_block_size:
        names = ["embedding", *(f"block_{index}" for index in range(-(-first_layer // block_size)))]
    return [StageTensor(name, (spec.hidden_size,)) for name in names]


def shared_tensors(spec: "ModelSpec", first_layer: int) -> list[StageTensor]:
    """What the layers from that one on read of the layers before it."""
    needed: dict[StageTensor, None] = {}
    written: set[StageTensor] = set()
    for layer in spec.layers[first_layer:]:
        if isinstance(layer.mixer, SharesTensors):
            needed |= dict.fromkeys(each for each in layer.mixer.shared_reads if each not in written)
            written.update(layer.mixer.shared_writes)
    return list(needed)
