"""Linear attention by the gated delta rule: Gated DeltaNet, and Kimi Delta Attention (KDA).

T is the step's number of tokens, and head counts are this rank's.
"""

from dataclasses import dataclass

from torch import Tensor

from atomlike.layers.context import ForwardContext, Heads
from atomlike.layers.linear import LinearLayer, MergedLinearLayer, RMSNormLayer
from atomlike.ops.batch import RecurrentMetadata
from atomlike.ops.calls import Activation
from atomlike.protocol.cache_spec import CacheKind, CachePart

_RECURRENT = CacheKind("recurrent")


def _records_key(layer: int, part_name: str) -> tuple[int, str]:
    return layer, f"{part_name}_records"


def _records(ctx: ForwardContext, metadata: RecurrentMetadata, layer: int, part_name: str) -> Tensor | None:
    """Under ReplaySSM, the [rings, L, width] records that bring this cache part up to date."""
    return None if metadata.replay is None else ctx.caches[_records_key(layer, part_name)]


@dataclass(frozen=True)
class ShortConv:
    """A depthwise causal convolution, whose state is its last `conv_kernel_size - 1` inputs.

    q, k and v each have their own, so that every cache part divides among ranks by whole heads.
    """

    name: str
    heads: Heads
    weight: Tensor  # [conv_kernel_size, num_heads * head_dim]

    @property
    def head_dim(self) -> int:
        return self.weight.shape[1] // self.heads.count

    def cache_part(self, layer: int) -> CachePart:
        state_len = len(self.weight) - 1
        return self.heads.cache_part(_RECURRENT, layer, self.name, "float32", state_len, self.head_dim)

    def __call__(self, ctx: ForwardContext, metadata: RecurrentMetadata, layer: int, x: Tensor) -> Tensor:
        """[T, num_heads * head_dim] -> [T, num_heads, head_dim]."""
        # The state is [num_blocks, conv_kernel_size - 1, num_heads * head_dim].
        state = ctx.caches[layer, self.name].flatten(2)
        records = _records(ctx, metadata, layer, self.name)
        return self.heads.split(ctx.ops.causal_conv1d(x, self.weight, metadata, state, records))


@dataclass(frozen=True, kw_only=True)
class DeltaRule:
    """`decay_dim` is 1 in Gated DeltaNet, which decays a whole head at once, and k_head_dim in KDA."""

    layer: int
    heads: Heads  # the value heads; q and k may have fewer
    in_proj: MergedLinearLayer  # gives q, k, v, the output gate, beta and the decay
    # In KDA, `in_proj` gives the decay, and in some models the gate, at a low rank. These expand them.
    gate_b_proj: LinearLayer | None
    decay_b_proj: LinearLayer | None
    convs: tuple[ShortConv, ...]  # for q, k and v
    dt_bias: Tensor  # [num_heads, decay_dim]
    decay_rate: Tensor  # [num_heads]: exp(A_log)
    gate_lower_bound: float | None  # the lower bound of the log-decay, if the model has one
    norm: RMSNormLayer
    gate_activation: Activation
    o_proj: LinearLayer

    def cache_parts(self, block_size: int, kv_dtype: str) -> list[CachePart]:
        _, k, v = self.convs
        state = self.heads.cache_part(_RECURRENT, self.layer, "state", "float32", 1, k.head_dim * v.head_dim)
        return [state, *(conv.cache_part(self.layer) for conv in self.convs)]

    def record_widths(self) -> dict[tuple[int, str], int]:
        """The width on this rank of each tensor of ReplaySSM records, by its key in `ctx.caches`."""
        _, k, v = self.convs
        widths = {conv.name: conv.weight.shape[1] for conv in self.convs}
        # The delta rule records k, v, the decay and beta.
        widths["state"] = widths[k.name] + widths[v.name] + self.dt_bias.numel() + self.heads.count
        return {_records_key(self.layer, name): width for name, width in widths.items()}

    def __call__(self, ctx: ForwardContext, x: Tensor) -> Tensor:
        """[T, hidden_size] -> [T, num_heads, v_head_dim]."""
        ops, metadata = ctx.ops, ctx.batch.recurrent
        assert metadata is not None
        *qkv, gate, beta, decay = self.in_proj(ops, x)
        if self.gate_b_proj is not None:
            gate = self.gate_b_proj(ops, gate)  # [T, num_heads * v_head_dim]
        if self.decay_b_proj is not None:
            decay = self.decay_b_proj(ops, decay)  # [T, num_heads * decay_dim]
        q, k, v = (conv(ctx, metadata, self.layer, part) for conv, part in zip(self.convs, qkv, strict=True))
        state = ctx.caches[self.layer, "state"][:, 0].unflatten(-1, (k.shape[-1], v.shape[-1]))
        out = ops.gated_delta_rule(  # [T, num_heads, v_head_dim]
            q,  # [T, num_k_heads, k_head_dim]
            k,  # [T, num_k_heads, k_head_dim]
            v,  # [T, num_heads, v_head_dim]
            metadata,
            state,  # [num_blocks, num_heads, k_head_dim, v_head_dim]
            decay=self.heads.split(decay),  # [T, num_heads, decay_dim]
            beta=beta,  # [T, num_heads]
            decay_bias=self.dt_bias,
            rate=self.decay_rate,
            bound=self.gate_lower_bound,
            records=_records(ctx, metadata, self.layer, "state"),
        )
        return ops.activate(self.heads.split(gate), self.norm(ops, out), self.gate_activation)
