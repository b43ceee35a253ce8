"""Builds one rank's share of each kind of attention. A `prefix` is a checkpoint's module name."""

import torch
from torch import Tensor

from atomlike.layers.context import Heads, Mixer
from atomlike.layers.delta import DeltaRule, ShortConv
from atomlike.models.loader.build_attention import build_attention
from atomlike.models.loader.build_compressed_attention import build_compressed_attention
from atomlike.models.loader.build_latent_attention import build_latent_attention
from atomlike.models.loader.head_projections import (
    open_heads,
    output_projection,
    per_head,
)
from atomlike.models.loader.stored_matrix import Projection
from atomlike.models.loader.weight_reader import WeightReader
from atomlike.models.spec import (
    AttentionSpec,
    CompressedAttentionSpec,
    DeltaNetSpec,
    KDASpec,
    LatentAttentionSpec,
    MixerSpec,
)
from atomlike.ops.calls import Activation


def build_mixer(reader: WeightReader, spec: MixerSpec, layer: int, layer_prefix: str) -> Mixer:
    match spec:
        case AttentionSpec():
            return build_attention(reader, spec, layer, f"{layer_prefix}.self_attn")
        case LatentAttentionSpec():
            return build_latent_attention(reader, spec, layer, f"{layer_prefix}.self_attn")
        case CompressedAttentionSpec():
            return build_compressed_attention(reader, spec, layer, f"{layer_prefix}.attn")
        case DeltaNetSpec():
            return _delta_net(reader, spec, layer, f"{layer_prefix}.linear_attn")
        case KDASpec():
            return _kda(reader, spec, layer, f"{layer_prefix}.self_attn")


def build_draft_attention(
    reader: WeightReader, spec: MixerSpec, layer: int, layer_prefix: str, in_features: int
) -> Mixer:
    """A drafter needs only the keys and values of most tokens, so its query has a matmul of its own."""
    prefix = f"{layer_prefix}.self_attn"
    if isinstance(spec, CompressedAttentionSpec):
        return build_compressed_attention(reader, spec, layer, f"{layer_prefix}.attn", query_apart=True)
    if isinstance(spec, LatentAttentionSpec):
        return build_latent_attention(reader, spec, layer, prefix, in_features, query_apart=True)
    assert isinstance(spec, AttentionSpec)
    return build_attention(reader, spec, layer, prefix, in_features, query_apart=True)


def _delta_net(reader: WeightReader, spec: DeltaNetSpec, layer: int, prefix: str) -> DeltaRule:
    heads, k_heads = reader.heads(spec.num_heads), reader.heads(spec.num_k_heads)
    k_size, v_size = spec.num_k_heads * spec.k_head_dim, spec.num_heads * spec.v_head_dim
    local_k, local_v = k_heads.features(spec.k_head_dim), heads.features(spec.v_head_dim)
    # This rank's part of q, k, v, the output gate (z), beta (b) and the decay (a).
    local = (local_k, local_k, local_v, local_v, heads.features(1), heads.features(1))

    def open_parts(module: str, *sizes: int) -> list[tuple[Projection, Tensor]]:
        """For each part of a fused projection, returns the projection and the indices of that part's rows."""
        groups = spec.num_k_heads if spec.fused_qkvz else 1
        whole = reader.open(f"{prefix}.{module}", sum(sizes), reader.hidden_size)
        rows = torch.arange(sum(sizes)).view(groups, -1).split([size // groups for size in sizes], -1)
        return [(whole, indices.flatten()) for indices in rows]

    if spec.fused_qkvz:
        parts = open_parts("in_proj_qkvz", k_size, k_size, v_size, v_size)
        parts += open_parts("in_proj_ba", spec.num_heads, spec.num_heads)
    else:
        parts = open_parts("in_proj_qkv", k_size, k_size, v_size) + open_parts("in_proj_z", v_size)
        parts += open_parts("in_proj_b", spec.num_heads) + open_parts("in_proj_a", spec.num_heads)
    conv1d = reader.source.tensor(f"{prefix}.conv1d.weight", (2 * k_size + v_size, spec.conv_kernel_size))
    convs = zip(
        "qkv", (k_heads, k_heads, heads), conv1d.split([k_size, k_size, v_size]), local[:3], strict=True
    )
    return DeltaRule(
        layer=layer,
        heads=heads,
        in_proj=reader.merged_column_parallel(
            *(whole.outputs(rows[own]) for (whole, rows), own in zip(parts, local, strict=True))
        ),
        gate_b_proj=None,
        decay_b_proj=None,
        convs=tuple(
            ShortConv(f"conv_{name}", conv_heads, reader.place_float32(weight[own].T))
            for name, conv_heads, weight, own in convs
        ),
        dt_bias=reader.place_float32(per_head(reader, f"{prefix}.dt_bias", heads)),
        decay_rate=_decay_rate(reader, heads, prefix),
        gate_lower_bound=None,
        norm=reader.norm(f"{prefix}.norm", spec.v_head_dim, add_offset=False),
        gate_activation=Activation("silu"),
        o_proj=output_projection(reader, f"{prefix}.out_proj", heads, spec.v_head_dim),
    )


def _kda(reader: WeightReader, spec: KDASpec, layer: int, prefix: str) -> DeltaRule:
    heads, hidden_size, head_dim = reader.heads(spec.num_heads), reader.hidden_size, spec.head_dim

    def conv(name: str) -> ShortConv:
        shape = (spec.num_heads * head_dim, spec.conv_kernel_size)
        weight = reader.source.tensor(f"{prefix}.{name}_conv1d.weight", shape)
        return ShortConv(f"conv_{name}", heads, reader.place_float32(weight[heads.features(head_dim)].T))

    # The low-rank projections of the gate (g) and of the decay (f) have rank head_dim.
    if spec.full_rank_gate:
        gate, gate_b_proj = open_heads(reader, f"{prefix}.g_proj", heads, head_dim), None
    else:
        gate = reader.open(f"{prefix}.g_a_proj", head_dim, hidden_size)
        gate_b_proj = reader.linear(open_heads(reader, f"{prefix}.g_b_proj", heads, head_dim, head_dim))
    return DeltaRule(
        layer=layer,
        heads=heads,
        in_proj=reader.merged_column_parallel(
            *(open_heads(reader, f"{prefix}.{name}_proj", heads, head_dim) for name in "qkv"),
            gate,
            open_heads(reader, f"{prefix}.b_proj", heads, 1),
            reader.open(f"{prefix}.f_a_proj", head_dim, hidden_size),
        ),
        gate_b_proj=gate_b_proj,
        decay_b_proj=reader.linear(open_heads(reader, f"{prefix}.f_b_proj", heads, head_dim, head_dim)),
        convs=tuple(map(conv, "qkv")),
        dt_bias=reader.place_float32(per_head(reader, f"{prefix}.dt_bias", heads, head_dim)),
        decay_rate=_decay_rate(reader, heads, prefix),
        gate_lower_bound=spec.gate_lower_bound,
        norm=reader.norm(f"{prefix}.o_norm", head_dim),
        gate_activation=Activation("sigmoid"),
        o_proj=output_projection(reader, f"{prefix}.o_proj", heads, head_dim),
    )


def _decay_rate(reader: WeightReader, heads: Heads, prefix: str) -> Tensor:
    return reader.place_float32(per_head(reader, f"{prefix}.A_log", heads)[:, 0].float().exp())
