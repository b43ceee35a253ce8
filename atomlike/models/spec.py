"""A model as data. A family turns config.json into a `ModelSpec`, and the one decoder runs any such spec.

Sizes are the whole model's, before sharding. `num_params` counts only the large matrices, and serves to
balance pipeline stages.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from atomlike.models.quantization import Quantization
from atomlike.models.rope import RopeSpec
from atomlike.models.stage_tensors import StageTensor

# The arguments of `ops.calls.Activation`. That class cannot be imported here, because it would load torch.
ActivationSpec = tuple[Literal["silu", "gelu", "clamped", "clamped_silu", "situ"], float, float]
SILU: ActivationSpec = ("silu", 0.0, 0.0)


class QueryScaling(NamedTuple):
    """Multiplies the queries at position t by 1 + growth * ln(1 + (t + offset) // period)."""

    growth: float
    period: int
    offset: int = 0


@dataclass(frozen=True, kw_only=True)
class BlockSelectionSpec:
    """Each KV head attends only to the `top_k` runs of `span` tokens that its index query scores highest."""

    head_dim: int  # of the index queries and keys
    span: int
    top_k: int
    num_local: int  # so many of the latest runs are always among them
    has_indexer: bool = True  # if not, the layer uses the selection of the last layer that has one

    def tensor(self, num_kv_heads: int) -> StageTensor:
        return StageTensor("block_selection", (num_kv_heads, self.top_k), "int32", by_head=True)


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """Grouped-query attention."""

    num_heads: int
    num_kv_heads: int
    head_dim: int  # of queries and keys
    v_head_dim: int
    scale: float  # multiplies the scores before the softmax
    query_scaling: QueryScaling | None = None
    rope: RopeSpec | None
    rope_interleave: bool = False  # whether RoPE pairs neighbouring features instead of the two halves
    sliding_window: int = 0  # 0 means full attention
    chunked: bool = False  # whether windows begin at the multiples of their size, instead of sliding
    fused_qkv: bool = False  # whether the checkpoint has one qkv_proj
    qkv_bias: bool = False
    o_bias: bool = False
    qk_norm: bool = False
    # That norm takes each head alone, with or without a weight, or else all the heads together.
    qk_norm_form: Literal["per_head", "weightless", "all_heads"] = "per_head"
    output_gate: bool = False  # whether q_proj also gives a sigmoid gate for each head's output
    sinks: bool = False
    sinks_name: str = "sinks"
    block_selection: BlockSelectionSpec | None = None

    @property
    def shared_reads(self) -> tuple[StageTensor, ...]:
        selection = self.block_selection
        return (selection.tensor(self.num_kv_heads),) if selection and not selection.has_indexer else ()

    @property
    def shared_writes(self) -> tuple[StageTensor, ...]:
        selection = self.block_selection
        return (selection.tensor(self.num_kv_heads),) if selection and selection.has_indexer else ()

    def num_params(self, hidden_size: int) -> int:
        gates = self.output_gate * self.num_heads * self.v_head_dim
        return hidden_size * (
            (self.num_heads + self.num_kv_heads) * (self.head_dim + self.v_head_dim) + gates
        )


@dataclass(frozen=True, kw_only=True)
class LatentAttentionSpec:
    """Multi-head latent attention (MLA)."""

    num_heads: int
    q_lora_rank: int  # 0 means that a single projection gives the queries
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int
    scale: float
    rope: RopeSpec | None
    rope_interleave: bool = False  # whether RoPE pairs neighbouring features instead of the two halves
    bias: bool = False
    output_gate: bool = False  # whether g_proj gives a sigmoid gate for each head's output
    latent_eps: float = 1e-6  # of the two inner norms, which in most models do not follow rms_norm_eps

    def num_params(self, hidden_size: int) -> int:
        q = (
            self.num_heads
            * (self.qk_nope_head_dim + self.qk_rope_head_dim)
            * (self.q_lora_rank or hidden_size)
        )
        kv = self.num_heads * (self.qk_nope_head_dim + self.v_head_dim) * self.kv_lora_rank
        out = (1 + self.output_gate) * self.num_heads * self.v_head_dim
        return q + kv + hidden_size * (self.q_lora_rank + self.kv_lora_rank + self.qk_rope_head_dim + out)


@dataclass(frozen=True, kw_only=True)
class IndexedAttentionSpec(LatentAttentionSpec):
    """DeepSeek sparse attention (DSA): MLA over the `index_topk` tokens that an indexer scores highest."""

    index_n_heads: int
    index_head_dim: int
    index_topk: int
    index_rope_interleave: bool
    has_indexer: bool = True  # if not, the layer uses the selection of the last layer that has one

    @property
    def selection(self) -> StageTensor:
        return StageTensor("selection", (1, self.index_topk), "int32")

    @property
    def shared_reads(self) -> tuple[StageTensor, ...]:
        return () if self.has_indexer else (self.selection,)

    @property
    def shared_writes(self) -> tuple[StageTensor, ...]:
        return (self.selection,) if self.has_indexer else ()

    def num_params(self, hidden_size: int) -> int:
        indexer = self.index_head_dim * (self.index_n_heads * self.q_lora_rank + hidden_size)
        return super().num_params(hidden_size) + self.has_indexer * indexer


@dataclass(frozen=True, kw_only=True)
class CompressedAttentionSpec:
    """DeepSeek-V4's attention, over a window of recent tokens and over entries that pool groups of tokens."""

    num_heads: int
    head_dim: int
    q_lora_rank: int
    o_groups: int  # the output projection first takes each of so many groups of heads to `o_lora_rank`
    o_lora_rank: int
    scale: float
    rope: RopeSpec
    sliding_window: int
    compress_ratio: int = 0  # the tokens in a group; 0 means that there is only the window
    index_topk: int = 0  # the entries that a token attends to; 0 means all, and no indexer
    index_n_heads: int = 0
    index_head_dim: int = 0

    @property
    def overlap(self) -> bool:
        """Whether an entry also pools the group before its own."""
        return self.index_topk > 0

    def num_params(self, hidden_size: int) -> int:
        pooled = 2 * (1 + self.overlap) * (self.head_dim + self.index_head_dim) if self.compress_ratio else 0
        heads, index_heads = self.num_heads * self.head_dim, self.index_n_heads * self.index_head_dim
        outer = self.q_lora_rank + self.head_dim + pooled + self.o_groups * self.o_lora_rank
        return hidden_size * outer + self.q_lora_rank * (heads + index_heads) + heads * self.o_lora_rank


@dataclass(frozen=True, kw_only=True)
class DeltaNetSpec:
    """Gated DeltaNet: linear attention with one decay for each head."""

    num_heads: int  # the value heads
    num_k_heads: int  # the query and key heads
    k_head_dim: int
    v_head_dim: int
    conv_kernel_size: int
    fused_qkvz: bool  # whether the checkpoint has in_proj_qkvz and in_proj_ba, with rows grouped by key head

    def num_params(self, hidden_size: int) -> int:
        return hidden_size * (2 * self.num_k_heads * self.k_head_dim + 3 * self.num_heads * self.v_head_dim)


@dataclass(frozen=True, kw_only=True)
class KDASpec:
    """Kimi Delta Attention: linear attention with one decay for each key feature."""

    num_heads: int
    head_dim: int
    conv_kernel_size: int
    gate_lower_bound: float | None = None  # the lower bound of the log-decay
    full_rank_gate: bool = False  # whether a single projection gives the output gate

    def num_params(self, hidden_size: int) -> int:
        return hidden_size * self.num_heads * self.head_dim * (4 + self.full_rank_gate)


@dataclass(frozen=True, kw_only=True)
class MLPSpec:
    intermediate_size: int
    activation: ActivationSpec = SILU
    bias: bool = False
    name: str = "mlp"  # the module's name in the checkpoint, below its layer
    # The names of gate, up and down below it. If there are two, the first has gate's rows and then up's.
    projections: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
    output_gate_name: str | None = None  # names a projection to one logit, whose sigmoid scales the result

    def num_params(self, hidden_size: int) -> int:
        return 3 * hidden_size * self.intermediate_size


@dataclass(frozen=True, kw_only=True)
class ExpertNames:
    """The names of a layer's experts in a checkpoint.

    The loader looks for one module per expert first, and otherwise for two tensors that stack all experts.
    """

    block: str = "mlp"  # the module that holds the router and the experts
    router: str = "gate"
    correction_bias: str = "gate.e_score_correction_bias"
    per_expert: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")  # below experts.N
    stacked: tuple[str, str] = ("experts.gate_up_proj", "experts.down_proj")
    interleaved: bool = False  # whether gate and up rows alternate
    transposed: bool = False  # whether unquantized stacks are [num_experts, in_features, out_features]


@dataclass(frozen=True, kw_only=True)
class MoESpec:
    num_experts: int
    top_k: int
    intermediate_size: int  # of one expert
    activation: ActivationSpec = SILU
    scoring_func: Literal["softmax", "sigmoid", "sqrtsoftplus"] = "softmax"
    renormalize: bool = True
    routed_scaling_factor: float = 1.0
    num_expert_groups: int = 1
    topk_group: int = 1
    correction_bias: bool = False  # e_score_correction_bias affects which experts run, but not their weights
    hashed: bool = False  # whether a table gives each token id's experts, and the scores only weigh them
    bias: bool = False  # whether the router and the experts have biases
    # With one expert a token: whether the sigmoid of its logit scales that expert's input.
    scales_input: bool = False
    shared_experts: MLPSpec | None = None
    latent_size: int = 0  # the size of an expert's input and output; 0 means hidden_size
    latent_norm: bool = False
    names: ExpertNames = ExpertNames()

    def num_params(self, hidden_size: int) -> int:
        routed = 3 * self.num_experts * self.intermediate_size * (self.latent_size or hidden_size)
        shared = self.shared_experts.num_params(hidden_size) if self.shared_experts else 0
        return routed + 2 * self.latent_size * hidden_size + shared


# A mixer is a layer's attention or linear-attention part.
MixerSpec = AttentionSpec | LatentAttentionSpec | CompressedAttentionSpec | DeltaNetSpec | KDASpec


@dataclass(frozen=True)
class LayerSpec:
    mixer: MixerSpec
    feed_forward: MLPSpec | MoESpec
    mixer_input_scale: float = 1.0  # is folded into the weight of the mixer's norm


@dataclass(frozen=True, kw_only=True)
class HyperConnectionSpec:
    """A residual of several streams, which each sublayer mixes by weights that depend on the token."""

    num_streams: int
    sinkhorn_iterations: int
    eps: float


@dataclass(frozen=True, kw_only=True)
class MonoConfig:
    """The conditions under which a model may decode on mono, the resident decode kernel."""

    max_rows: int = 64  # the most tokens in a step
    dtypes: tuple[str, ...] = ("bfloat16", "float16", "float32")
    # The (kv_connector, kv_role) pairs allowed on a GPU. Any other pair may run copy kernels, which would
    # take compute units away from the resident grid.
    gpu_connectors: tuple[tuple[str, str], ...] = (("mooncake", "kv_consumer"), ("moriio", "kv_consumer"))
    # The KV tiers allowed on a GPU, alone or beside one of those pairs. Plain copies fill them, and never
    # wait for the model. LMCache is left out because its engine runs in the rank, and may use the GPU.
    gpu_tiers: tuple[str, ...] = ("host", "disk", "mooncake")


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    architecture: str
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    max_position_embeddings: int
    dtype: str | None  # None if config.json does not say
    quantization: Quantization | None
    rms_norm_eps: float
    tie_word_embeddings: bool
    mono: MonoConfig
    ties_absent_head: bool = False  # whether a checkpoint with no `lm_head` is tied all the same
    norm_offset: float = 0.0  # is added to the stored weights of norms
    output_norms: bool = False  # whether each sublayer's output is normalized too
    embedding_scale: float = 1.0
    rounds_embedding_scale: bool = False  # whether that is first rounded to the weights' dtype
    residual_scale: float = 1.0  # multiplies each sublayer's output
    logit_scale: float = 1.0
    attn_res_block_size: int = 0  # the layers in each block of attention residuals; 0 means plain residuals
    hyper_connections: HyperConnectionSpec | None = None
    # Parts of tensor names that a checkpoint may use, each with the part that the builders ask for.
    tensor_aliases: tuple[tuple[str, str], ...] = ()
    # Where a checkpoint has its MTP layer: as one more of `model.layers`, or below the module of that name.
    mtp_layout: Literal["after_layers", "mtp", "mtp.0", "model.mtp"] | None = None
    mtp_layer: LayerSpec | None = None  # None: it is like the last layer, with the last attention
    has_vision: bool = False  # whether the checkpoint has a vision tower, which is not loaded
