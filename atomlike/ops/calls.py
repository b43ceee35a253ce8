"""The ops, each as a record of one call. `reference.py` defines what they compute.

A call writes the fields named in `writes` and reads every other tensor. The first axis of an activation is
the step's rows (T), the last is contiguous, and the others may have any stride. Activations have the `Ops`
object's type; weight vectors, biases, angles, routing weights and logits are float32; indices are int32.
"""

from dataclasses import dataclass
from typing import ClassVar, Literal, Protocol

from torch import Tensor

from atomlike.ops.batch import AttentionMetadata, RecurrentMetadata
from atomlike.ops.weights import Weight


@dataclass(frozen=True)
class Activation:
    """f(gate, up).

    silu: gate sigmoid(gate) up.  sigmoid: sigmoid(gate) up.
    clamped (GPT-OSS): g sigmoid(a g) (clamp(up, -b, b) + 1), with g = min(gate, b).
    situ (Kimi-K3): a tanh(gate / a) sigmoid(gate) b tanh(up / b).
    """

    kind: Literal["silu", "sigmoid", "clamped", "situ"] = "silu"
    a: float = 0.0
    b: float = 0.0


@dataclass(frozen=True)
class Routing:
    """Score all experts, choose `top_k` by score + bias (ties: lowest id), and weigh them by score.

    With several `groups`, only the `top_groups` whose two best experts sum highest may be chosen from.
    """

    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    renormalize: bool = True
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1


class ProcessGroup(Protocol):
    """Ranks that take part in a collective. A reduction gives every rank the same bits."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def all_reduce(self, x: Tensor, out: Tensor) -> None: ...

    def all_gather(self, x: Tensor, out: Tensor) -> None: ...

    def all_to_all(self, x: Tensor, out: Tensor) -> None: ...


@dataclass(eq=False)
class Call:
    writes: ClassVar[tuple[str, ...]] = ("out",)
    name: ClassVar[str]

    def __init_subclass__(cls, name: str = "") -> None:
        """`name` defaults to the class's, in snake case. /server_info and traces show it, so it must stay."""
        cls.name = name or "".join(f"_{c.lower()}" if c.isupper() else c for c in cls.__name__)[1:]


@dataclass(eq=False)
class Embed(Call):
    """out = scale * weight[ids - first]; zeros for an id outside this shard. `out` may be float32."""

    ids: Tensor
    weight: Weight
    first: int
    scale: float
    out: Tensor


@dataclass(eq=False)
class Take(Call):
    """out = x[rows]."""

    x: Tensor
    rows: Tensor
    out: Tensor


@dataclass(eq=False)
class Add(Call):
    """out = residual + scale * x."""

    x: Tensor
    residual: Tensor
    scale: float
    out: Tensor


@dataclass(eq=False)
class Concat(Call):
    """Join [T, heads, a] and [T, heads, b] along the last axis."""

    left: Tensor
    right: Tensor
    out: Tensor


@dataclass(eq=False)
class RMSNorm(Call, name="norm"):
    """RMSNorm over the last axis of [T, width] or [T, heads, width]. `x` may be float32."""

    x: Tensor
    weight: Tensor
    eps: float
    out: Tensor


@dataclass(eq=False)
class AddRMSNorm(Call, name="add_norm"):
    """total = residual + scale * x, and out = RMSNorm(total). `total` is float32, and `residual` may be."""

    writes = ("out", "total")
    x: Tensor
    residual: Tensor
    scale: float
    weight: Tensor
    eps: float
    out: Tensor
    total: Tensor


@dataclass(eq=False)
class Linear(Call):
    """out = x weight^T + bias. `out` may be float32 whatever x is."""

    x: Tensor
    weight: Weight
    bias: Tensor | None
    out: Tensor


@dataclass(eq=False)
class HeadLinear(Call):
    """A matrix per head: [T, heads, k] by [heads, n, k] gives [T, heads, n]."""

    x: Tensor
    weight: Weight
    out: Tensor


@dataclass(eq=False)
class Activate(Call):
    """out = activation(gate, up), on [T, width] or [T, heads, width]. A gate of width 1 is broadcast."""

    gate: Tensor
    up: Tensor
    activation: Activation
    out: Tensor


@dataclass(eq=False)
class Angles(Call):
    """out[t] = scale * (cos a, then sin a), with a = float32(positions[t]) * frequencies."""

    positions: Tensor
    frequencies: Tensor
    scale: float
    out: Tensor


@dataclass(eq=False)
class RopeWrite(Call):
    """Normalize q and k per head, rotate them, store k and v at `metadata.slot_mapping`, and put q in `out`.

    With r = angles' width, feature `rotary_start + i` pairs with `rotary_start + r / 2 + i`.
    An FP8 cache stores values unscaled, clamped to the type's range.
    """

    writes = ("out", "k_cache", "v_cache")
    q: Tensor  # [T, heads, width]
    k: Tensor  # [T, kv heads, width]
    v: Tensor | None  # None for a latent cache, whose values are a slice of its keys
    q_norm: Tensor | None
    k_norm: Tensor | None
    eps: float
    angles: Tensor | None
    rotary_start: int
    metadata: AttentionMetadata
    k_cache: Tensor  # [blocks, block size, kv heads, width]; only the first stride is free
    v_cache: Tensor | None
    out: Tensor


@dataclass(eq=False)
class Attend(Call):
    """Softmax attention of each row over its lane's last `window` (0: all) entries below its length.

    A sink is one more logit per head, with no value. A row with no entries gives zeros, and -inf in `lse`.
    """

    writes = ("out", "lse")
    q: Tensor  # [T, heads, width]
    k_cache: Tensor
    v_cache: Tensor  # may be the first features of `k_cache`
    metadata: AttentionMetadata
    scale: float
    window: int
    sinks: Tensor | None
    out: Tensor  # [T, heads, value width]
    lse: Tensor | None  # float32 [T, heads]

    pages = property(lambda self: self.metadata)  # the former name, which doctor/ still reads


@dataclass(eq=False)
class MergeAttnStates(Call, name="merge"):
    """Attention over a whole cache, from attention over its parts."""

    parts: Tensor  # [T, parts, heads, width]
    lse: Tensor  # [T, parts, heads]
    out: Tensor  # [T, heads, width]


@dataclass(eq=False)
class SelectExperts(Call, name="route"):
    writes = ("ids", "weights")
    logits: Tensor  # float32 [T, experts]
    bias: Tensor | None
    routing: Routing
    ids: Tensor  # [T, top_k], best first; always valid, even if the logits are NaN
    weights: Tensor


@dataclass(eq=False)
class FusedMoE(Call, name="experts"):
    """The weighted sum of the chosen experts' MLPs. Experts outside this shard add nothing."""

    x: Tensor
    ids: Tensor
    weights: Tensor
    gate_up: Weight  # [experts, 2 * inner, hidden]: all gate rows, then all up rows
    down: Weight  # [experts, hidden, inner]
    gate_up_bias: Tensor | None  # [experts, 2 * inner]
    down_bias: Tensor | None
    activation: Activation
    first: int  # the id of this shard's first expert
    num_experts: int  # over all shards
    out: Tensor


@dataclass(eq=False)
class CausalConv1d(Call, name="conv"):
    """SiLU of a depthwise causal convolution. The state is the last taps - 1 inputs, oldest first."""

    writes = ("out", "cache")
    x: Tensor  # [T, channels]
    weight: Tensor  # [taps, channels], oldest tap first
    metadata: RecurrentMetadata
    cache: Tensor  # float32 [blocks, taps - 1, channels]
    out: Tensor

    states = property(lambda self: self.metadata)  # the former name, which doctor/ still reads


@dataclass(eq=False)
class GatedDeltaRule(Call, name="delta"):
    """The gated delta rule. q and k are L2-normalized (1e-6 under the root); q is scaled by width^-0.5.

    With z = decay + decay_bias and r = rate, g = -r softplus(z), or `bound` * sigmoid(r z) if there is one.
    Per row: S = exp(g) S, by key feature; S += k (sigmoid(beta) (v - S^T k))^T; out = S^T q.
    Value head h uses key head h // (heads / key heads).
    """

    writes = ("out", "cache")
    q: Tensor  # [T, key heads, key width]
    k: Tensor
    v: Tensor  # [T, heads, value width]
    decay: Tensor  # [T, heads, 1 or key width]
    beta: Tensor  # [T, heads]
    decay_bias: Tensor  # [heads, 1 or key width]
    rate: Tensor  # [heads]: exp(A_log)
    bound: float | None
    metadata: RecurrentMetadata
    cache: Tensor  # float32 [blocks, heads, key width, value width]
    out: Tensor

    states = property(lambda self: self.metadata)  # the former name, which doctor/ still reads


@dataclass(eq=False)
class AttentionResidual(Call, name="mix"):
    """The sum of `vectors`, weighted by the softmax of their scores: weight . v / rms(v)."""

    vectors: tuple[Tensor, ...]
    weight: Tensor
    eps: float
    out: Tensor


@dataclass(eq=False)
class Sample(Call):
    """Draw a token per row, or -1 if a logit is NaN or +inf, or all are -inf.

    Temperature 0 takes the first largest logit. Otherwise p = softmax(logits / temperature) is cut to the
    `top_k` (0: all) largest, then to the fewest largest that hold `top_p` of what is left, then to those of
    at least `min_p` times the largest; ties with a kept value stay. The token is the first, in order of id,
    at which the running sum passes `uniform` times the kept total.
    """

    logits: Tensor  # float32 [T, vocabulary]
    settings: Tensor  # float32 [T, 5]: temperature, top_k, top_p, min_p, uniform
    out: Tensor  # [T]


@dataclass(eq=False)
class LogSumExp(Call):
    logits: Tensor
    out: Tensor  # float32 [T]


@dataclass(eq=False)
class AllReduce(Call):
    x: Tensor
    group: ProcessGroup
    out: Tensor


@dataclass(eq=False)
class AllGather(Call):
    """[T, ...] from each rank gives [T, ranks, ...]."""

    x: Tensor
    group: ProcessGroup
    out: Tensor


@dataclass(eq=False)
class AllToAll(Call):
    """Both tensors are [T, ranks, ...]. Rank a's `x[:, b]` becomes rank b's `out[:, a]`."""

    x: Tensor
    group: ProcessGroup
    out: Tensor


CALLS: tuple[type[Call], ...] = tuple(Call.__subclasses__())
COLLECTIVES: tuple[type[Call], ...] = (AllReduce, AllGather, AllToAll)  # the ops that need other ranks
