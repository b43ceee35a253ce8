"""A model as data. A family turns config.json into these, and the one decoder runs any of them."""

from dataclasses import dataclass
from typing import Literal

from atomlike.models.quantization import Quantization
from atomlike.models.rope import Rope

# The arguments of the ops' `Activation`, which cannot be named here without loading torch.
ActivationSpec = tuple[Literal["silu", "clamped", "situ"], float, float]
SILU: ActivationSpec = ("silu", 0.0, 0.0)


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    width: int
    scale: float
    rope: Rope | None
    window: int = 0
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False
    gated: bool = False  # q_proj also makes a sigmoid gate for each head's output
    sinks: bool = False

    def parameters(self, hidden: int) -> int:
        return hidden * self.width * ((2 + self.gated) * self.heads + 2 * self.kv_heads)


@dataclass(frozen=True, kw_only=True)
class LatentAttentionSpec:
    heads: int
    q_rank: int  # 0: queries are projected in one step
    kv_rank: int
    plain_width: int  # a key's features that come from the latent,
    rope_width: int  # and those that all heads share
    value_width: int
    scale: float
    rope: Rope | None
    interleaved: bool = False  # RoPE pairs neighbouring features
    bias: bool = False
    gated: bool = False

    def parameters(self, hidden: int) -> int:
        q = self.heads * (self.plain_width + self.rope_width) * (self.q_rank or hidden)
        kv = self.heads * (self.plain_width + self.value_width) * self.kv_rank
        out = (1 + self.gated) * self.heads * self.value_width
        return q + kv + hidden * (self.q_rank + self.kv_rank + self.rope_width + out)


@dataclass(frozen=True, kw_only=True)
class DeltaNetSpec:
    """Gated DeltaNet: one decay for each head."""

    heads: int
    kv_heads: int  # of queries and keys; `heads` counts those of values
    key_width: int
    value_width: int
    taps: int
    grouped: bool  # the checkpoint has in_proj_qkvz and in_proj_ba, ordered by key head

    def parameters(self, hidden: int) -> int:
        return hidden * (2 * self.kv_heads * self.key_width + 3 * self.heads * self.value_width)


@dataclass(frozen=True, kw_only=True)
class KDASpec:
    """Kimi Delta Attention: one decay for each key feature."""

    heads: int
    width: int
    taps: int
    bound: float | None = None  # of the log-decay
    full_rank_gate: bool = False

    def parameters(self, hidden: int) -> int:
        return hidden * self.heads * self.width * (4 + self.full_rank_gate)


@dataclass(frozen=True, kw_only=True)
class MLPSpec:
    inner: int
    activation: ActivationSpec = SILU
    bias: bool = False
    name: str = "mlp"
    scaled_by: str | None = None  # a projection to one logit, whose sigmoid scales the result

    def parameters(self, hidden: int) -> int:
        return 3 * hidden * self.inner


@dataclass(frozen=True, kw_only=True)
class ExpertNames:
    """Where a checkpoint keeps a layer's experts: a module each if it has those, or else two stacks."""

    block: str = "mlp"
    router: str = "gate"
    each: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")  # under experts.N
    stacks: tuple[str, str] = ("experts.gate_up_proj", "experts.down_proj")
    interleaved: bool = False  # gate and up rows alternate
    transposed: bool = False  # unquantized stacks are [experts, inputs, outputs]


@dataclass(frozen=True, kw_only=True)
class MoESpec:
    experts: int
    top_k: int
    inner: int
    activation: ActivationSpec = SILU
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    renormalize: bool = True
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    choice_bias: bool = False  # e_score_correction_bias steers the choice, but not the weights
    bias: bool = False  # on the router and the experts
    shared: MLPSpec | None = None
    latent: int = 0  # the width that experts work in, if not the hidden size
    latent_norm: bool = False
    names: ExpertNames = ExpertNames()

    def parameters(self, hidden: int) -> int:
        routed = 3 * self.experts * self.inner * (self.latent or hidden) + 2 * self.latent * hidden
        return routed + (self.shared.parameters(hidden) if self.shared else 0)


MixerSpec = AttentionSpec | LatentAttentionSpec | DeltaNetSpec | KDASpec


@dataclass(frozen=True)
class LayerSpec:
    mixer: MixerSpec
    feed_forward: MLPSpec | MoESpec


@dataclass(frozen=True, kw_only=True)
class MonoConfig:
    """What a model admits to resident decode."""

    max_rows: int = 64
    dtypes: tuple[str, ...] = ("bfloat16", "float16", "float32")
    # Any other P/D role may run copy kernels, which would take compute units from a resident grid.
    gpu_connectors: tuple[tuple[str, str], ...] = (("mooncake", "kv_consumer"),)
    launched_on_gpu: frozenset[str] = frozenset()  # ops that may run between segments, besides collectives


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    architecture: str
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    max_position_embeddings: int
    dtype: str | None  # None if config.json does not say
    quantization: Quantization | None
    eps: float
    tied: bool
    mono: MonoConfig
    norm_offset: float = 0.0  # added to the stored weights of norms
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    residual_block: int = 0  # attention residuals: layers in a block
    has_vision: bool = False  # the checkpoint has a vision tower, which is not loaded
