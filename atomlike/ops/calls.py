"""The ops. Each is a dataclass that describes one call, and reference.py defines what it computes.
The ops of attention have modules of their own, and are imported here.

A call writes the fields named in `writes` and reads every other tensor. The first axis of an activation is
the step's rows (T, one for each token). The last axis is contiguous, and the others may have any stride,
except in an activation that the call writes, which is dense. Activations and their records have the type
`Ops.dtype`. Weight vectors, biases, angles, routing weights and logits are float32, and indices are int32.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol, get_args

from torch import Tensor

from atomlike.ops.attention_calls import Angles as Angles
from atomlike.ops.attention_calls import Attend as Attend
from atomlike.ops.attention_calls import AttendExpanded as AttendExpanded
from atomlike.ops.attention_calls import MergeAttnStates as MergeAttnStates
from atomlike.ops.attention_calls import RopeWrite as RopeWrite
from atomlike.ops.batch import RecurrentMetadata
from atomlike.ops.call import Call as Call
from atomlike.ops.compression_calls import Compress as Compress
from atomlike.ops.compression_calls import Rotate as Rotate
from atomlike.ops.scaling_calls import MeanSquares as MeanSquares
from atomlike.ops.scaling_calls import NormAllHeads as NormAllHeads
from atomlike.ops.scaling_calls import ScaleByPosition as ScaleByPosition
from atomlike.ops.sparse_calls import AttendSelected as AttendSelected
from atomlike.ops.sparse_calls import JoinSelections as JoinSelections
from atomlike.ops.sparse_calls import LayerNorm as LayerNorm
from atomlike.ops.sparse_calls import SelectEntries as SelectEntries
from atomlike.ops.weights import Weight

COLLECTIVE_LIMIT_S = 900.0  # a rank that has waited this long for a living peer gives up


@dataclass(frozen=True)
class Activation:
    """A gated activation function of `gate` and `up`.

    silu: gate * sigmoid(gate) * up
    sigmoid: sigmoid(gate) * up
    gelu (Gemma): gate * (1 + tanh(sqrt(2 / pi) * (gate + 0.044715 * gate^3))) / 2 * up
    product: gate * up
    clamped (GPT-OSS): g * sigmoid(a * g) * (clamp(up, -b, b) + 1), with g = min(gate, b)
    clamped_silu (DeepSeek-V4): silu(min(gate, b)) * clamp(up, -b, b)
    situ (Kimi-K3): a * tanh(gate / a) * sigmoid(gate) * b * tanh(up / b)
    """

    kind: Literal["silu", "sigmoid", "gelu", "product", "clamped", "clamped_silu", "situ"] = "silu"
    a: float = 0.0
    b: float = 0.0


@dataclass(frozen=True)
class Routing:
    """Score all experts, choose `top_k` by score + bias (ties: lowest id), and weigh them by score.

    With several `groups`, only the `top_groups` whose two best experts sum highest may be chosen from.
    """

    top_k: int
    scoring: Literal["softmax", "sigmoid", "sqrtsoftplus"] = "softmax"
    renormalize: bool = True
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1


class HyperConnection(NamedTuple):
    """What decides how a sublayer reads and writes the residual streams: these fields of `MixStreams`."""

    projection: Tensor
    scale: Tensor
    base: Tensor
    iterations: int
    mix_eps: float


class PeerMemory(Protocol):
    """Memory that every rank of a group can read and write, from its own kernels."""

    def allocate(self, nbytes: int, cached: bool = False) -> Sequence[Tensor]:
        """All ranks call this together. Returns every rank's buffer by rank: zeroed uint8 [nbytes], 256-byte
        aligned, mapped into this process. Nobody returns before all are zeroed and mapped.

        If any rank fails, all raise OSError. A GPU's buffers are never freed, so allocate once. A GPU may
        cache a buffer that is `cached`, so kernels must then fence their accesses at system scope.
        """


class ProcessGroup(Protocol):
    """Ranks that take part in a collective. A reduction gives every rank the same bits."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    @property
    def peers(self) -> PeerMemory | None:
        """None if the ranks cannot map each other's memory. That is the same on all ranks."""

    def all_reduce(self, x: Tensor, out: Tensor) -> None: ...

    def all_gather(self, x: Tensor, out: Tensor) -> None: ...

    def all_to_all(self, x: Tensor, out: Tensor) -> None: ...


@dataclass(eq=False)
class Embed(Call):
    """out = scale * weight[ids - first], or zeros for an id outside this shard. `out` may be float32."""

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
    """out = residual + scale * x. Any of the three may be float32."""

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
    """out = activation(gate, up), on [T, width] or [T, heads, width]. A gate of width 1 is broadcast.

    `gate` may be float32.
    """

    gate: Tensor
    up: Tensor
    activation: Activation
    out: Tensor


@dataclass(eq=False)
class SelectExperts(Call, name="route"):
    """With a `table`, a row's experts are those of its token id, and the scores only weigh them."""

    writes = ("ids", "weights")
    logits: Tensor  # float32 [T, num_experts]
    bias: Tensor | None
    routing: Routing
    ids: Tensor  # [T, top_k], best first; always valid, even if the logits are NaN
    weights: Tensor
    # int32 [vocab_size, 2 * top_k]: different experts, and then how many times the score of each counts
    table: Tensor | None = None
    token_ids: Tensor | None = None  # [T], given exactly if `table` is; they are clamped to its rows


@dataclass(eq=False)
class FusedMoE(Call, name="experts"):
    """The weighted sum of the chosen experts' MLPs. Experts outside this shard add nothing."""

    x: Tensor
    ids: Tensor
    weights: Tensor
    gate_up: Weight  # [local experts, 2 * intermediate_size, hidden_size]: gate rows, then up rows
    down: Weight  # [local experts, hidden_size, intermediate_size]
    gate_up_bias: Tensor | None  # [local experts, 2 * intermediate_size]
    down_bias: Tensor | None
    activation: Activation
    first: int  # the id of this shard's first expert
    num_experts: int  # over all shards
    out: Tensor


@dataclass(eq=False)
class CausalConv1d(Call, name="conv"):
    """SiLU of a depthwise causal convolution. The state is the most recent inputs, oldest first."""

    writes = ("out", "cache", "records")
    x: Tensor  # [T, channels]
    weight: Tensor  # [conv_kernel_size, channels]; row 0 multiplies the oldest input
    metadata: RecurrentMetadata
    cache: Tensor  # float32 [blocks, conv_kernel_size - 1, channels]
    out: Tensor
    # Given exactly if `metadata.replay` is: contiguous [rings, L, channels]. A token's record is its `x`.
    records: Tensor | None = None


@dataclass(eq=False)
class GatedDeltaRule(Call, name="delta"):
    """The gated delta rule. Value head h uses key head h // (num_heads / num_k_heads).

    q and k are first L2-normalized, with 1e-6 under the root, and q is scaled by k_head_dim^-0.5. With
    z = decay + decay_bias, the log-decay is g = -rate * softplus(z), or g = bound * sigmoid(rate * z) if
    there is a `bound`. Each row then updates its head's state S [k_head_dim, v_head_dim] and reads it:

        S = diag(exp(g)) S
        S += k (sigmoid(beta) * (v - S^T k))^T
        out = S^T q
    """

    writes = ("out", "cache", "records")
    q: Tensor  # [T, num_k_heads, k_head_dim]
    k: Tensor
    v: Tensor  # [T, num_heads, v_head_dim]
    decay: Tensor  # [T, num_heads, 1 or k_head_dim]
    beta: Tensor  # [T, num_heads]
    decay_bias: Tensor  # [num_heads, 1 or k_head_dim]
    rate: Tensor  # [num_heads]: exp(A_log)
    bound: float | None
    metadata: RecurrentMetadata
    cache: Tensor  # float32 [blocks, num_heads, k_head_dim, v_head_dim]
    out: Tensor
    # Given exactly if `metadata.replay` is: contiguous [rings, L, width]. A token's record is its `k`, `v`,
    # `decay` and `beta` as they are given here, flattened and joined in that order.
    records: Tensor | None = None


@dataclass(eq=False)
class AttentionResidual(Call, name="mix"):
    """The sum of `vectors`, weighted by the softmax of their scores: weight . v / rms(v)."""

    vectors: tuple[Tensor, ...]
    weight: Tensor
    eps: float
    out: Tensor


@dataclass(eq=False)
class MixStreams(Call):
    """The step between two sublayers of a model with hyper-connections, whose residual is n streams.

    It first adds the earlier sublayer's output `x`, by that sublayer's `mixing`, which is `post` [n] followed
    by C [n, n]. Without `x`, `total` is a copy of `streams`, or n copies if that is a single stream.

        total[j] = post[j] * x + sum_i C[i, j] * streams[i]

    It then makes the next sublayer's input from `total` as it is stored. With all streams flattened,
    `projection` total / rms(total) has three parts, of n, n and n * n values. Each is multiplied by its
    `scale`, and `base` is added:

        pre = sigmoid(first part) + mix_eps
        post = 2 * sigmoid(second part)
        C = softmax(each row of the third part) + mix_eps
        out = RMSNorm(sum_i pre[i] * total[i])

    C's columns are then divided by their sums + mix_eps, and after that its rows and its columns, in turn,
    `iterations` - 1 more times. In front of the LM head there is only the first part, and no `next_mixing`.
    """

    writes = ("out", "total", "next_mixing")
    streams: Tensor  # [T, n * hidden_size], or without `x` perhaps [T, hidden_size]
    x: Tensor | None  # [T, hidden_size]
    mixing: Tensor | None  # float32 [T, n + n * n], given exactly if `x` is
    projection: Tensor  # float32 [2 n + n * n, or n; n * hidden_size], contiguous
    scale: Tensor  # [3, or 1]
    base: Tensor  # [len(projection)]
    iterations: int
    mix_eps: float
    weight: Tensor  # [hidden_size]: the norm's
    eps: float  # of both root mean squares
    out: Tensor  # [T, hidden_size]
    total: Tensor  # [T, n * hidden_size]
    next_mixing: Tensor | None


@dataclass(eq=False)
class Sample(Call):
    """Draw a token per row, or -1 if a logit is NaN or +inf, or all are -inf.

    Temperature 0 takes the first largest logit. Otherwise p = softmax(logits / temperature) is cut to the
    `top_k` (0: all) largest, then to the fewest largest that hold `top_p` of what is left, then to those of
    at least `min_p` times the largest; ties with a kept value stay. The token is the first, in order of id,
    at which the running sum passes `uniform` times the kept total.
    """

    logits: Tensor  # float32 [T, vocab_size]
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
Collective = AllReduce | AllGather | AllToAll  # the ops that need other ranks
COLLECTIVES: tuple[type[Call], ...] = get_args(Collective)
