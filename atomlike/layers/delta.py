"""Linear attention by the gated delta rule: Gated DeltaNet, and Kimi Delta Attention (KDA)."""

from dataclasses import dataclass

from torch import Tensor

from atomlike.layers.context import ForwardContext, Heads
from atomlike.layers.linear import LinearLayer, MergedLinearLayer, RMSNormLayer
from atomlike.ops.batch import RecurrentMetadata
from atomlike.ops.calls import Activation
from atomlike.protocol.cache_spec import CacheKind, CachePart

_RECURRENT = CacheKind("recurrent")


@dataclass(frozen=True)
class ShortConv:
    """q, k and v each have their own, so that every cache part divides among ranks by whole heads."""

    name: str
    heads: Heads
    taps: Tensor  # [taps, heads * width]

    @property
    def width(self) -> int:
        return self.taps.shape[1] // self.heads.count

    def cache_part(self, layer: int) -> CachePart:
        return self.heads.part(_RECURRENT, layer, self.name, "float32", len(self.taps) - 1, self.width)

    def __call__(self, step: ForwardContext, states: RecurrentMetadata, layer: int, x: Tensor) -> Tensor:
        cache = step.caches[layer, self.name].flatten(2)
        return self.heads.split(step.ops.causal_conv1d(x, self.taps, states, cache))


@dataclass(frozen=True, kw_only=True)
class DeltaRule:
    layer: int
    heads: Heads
    inputs: MergedLinearLayer  # q, k, v, the output gate, beta and the decay
    gate_up: LinearLayer | None  # KDA makes its gate and its decay through a low rank
    decay_up: LinearLayer | None
    convs: tuple[ShortConv, ...]  # of q, k and v
    decay_bias: Tensor
    rate: Tensor
    bound: float | None
    norm: RMSNormLayer
    gating: Activation
    out: LinearLayer

    def cache_parts(self, block_size: int, kv_dtype: str) -> list[CachePart]:
        _, k, v = self.convs
        state = self.heads.part(_RECURRENT, self.layer, "state", "float32", 1, k.width * v.width)
        return [state, *(conv.cache_part(self.layer) for conv in self.convs)]

    def __call__(self, step: ForwardContext, x: Tensor) -> Tensor:
        ops, states = step.ops, step.batch.recurrent
        assert states is not None
        *qkv, gate, beta, decay = self.inputs(ops, x)
        if self.gate_up is not None:
            gate = self.gate_up(ops, gate)
        if self.decay_up is not None:
            decay = self.decay_up(ops, decay)
        q, k, v = (conv(step, states, self.layer, part) for conv, part in zip(self.convs, qkv, strict=True))
        y = ops.gated_delta_rule(
            q,
            k,
            v,
            states,
            step.caches[self.layer, "state"][:, 0].unflatten(-1, (k.shape[-1], v.shape[-1])),
            decay=self.heads.split(decay),
            beta=beta,
            decay_bias=self.decay_bias,
            rate=self.rate,
            bound=self.bound,
        )
        return ops.activate(self.heads.split(gate), self.norm(ops, y), self.gating)
