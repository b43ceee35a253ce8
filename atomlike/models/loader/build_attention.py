"""Builds one rank's share of grouped-query attention. A `prefix` is a checkpoint's module name."""

import torch
from torch import Tensor

from atomlike.layers.all_heads_norm import AllHeadsNorm
from atomlike.layers.attention import Attention
from atomlike.layers.block_selection import BlockIndexer, BlockSelection
from atomlike.layers.context import Heads
from atomlike.models.loader.head_projections import input_projection, open_heads, output_projection, per_head
from atomlike.models.loader.kv_scales import KVScales
from atomlike.models.loader.stored_matrix import Projection
from atomlike.models.loader.weight_reader import WeightReader
from atomlike.models.spec import AttentionSpec


def build_attention(
    reader: WeightReader,
    spec: AttentionSpec,
    layer: int,
    prefix: str,
    in_features: int = 0,
    query_apart: bool = False,
) -> Attention:
    heads, kv_heads = _grouped_heads(reader, spec, layer)
    # The cache holds keys and values divided by their scales. The softmax's scale and o_proj undo that.
    cached = reader.kv_scales.get(prefix, KVScales())
    if spec.qk_norm and spec.qk_norm_form == "weightless":
        # Such keys always fit FP8, and their scale may have been measured before the norm.
        cached = KVScales(v=cached.v)
    q_dim = 2 * spec.head_dim if spec.output_gate else spec.head_dim
    q, k, v = _open_qkv(reader, spec, prefix, q_dim, in_features or reader.hidden_size)
    q = q.outputs(heads.features(q_dim))
    k, v = k.outputs(kv_heads.features(spec.head_dim)), v.outputs(kv_heads.features(spec.v_head_dim))
    k, v = k if spec.qk_norm else k.scaled(1 / cached.k), v.scaled(1 / cached.v)
    block_selection, for_indexer = _block_selection(reader, spec, layer, prefix, kv_heads)
    return Attention(
        layer=layer,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=spec.head_dim,
        v_head_dim=spec.v_head_dim,
        scale=spec.scale * cached.k,
        query_scaling=spec.query_scaling,
        sliding_window=spec.sliding_window,
        chunked=spec.chunked,
        rotary=reader.rotary(spec.rope),
        rope_interleave=spec.rope_interleave,
        qkv_proj=input_projection(reader, query_apart, q, k, v, *for_indexer),
        output_gate=spec.output_gate,
        q_norm=_head_norm(reader, spec, f"{prefix}.q_norm"),
        k_norm=_head_norm(reader, spec, f"{prefix}.k_norm", 1 / cached.k),
        all_heads_norm=_all_heads_norm(reader, spec, prefix, heads, kv_heads, 1 / cached.k),
        rms_norm_eps=reader.spec.rms_norm_eps,
        sinks=_sinks(reader, spec, prefix, heads),
        block_selection=block_selection,
        o_proj=output_projection(reader, f"{prefix}.o_proj", heads, spec.v_head_dim, spec.o_bias, cached.v),
    )


def _grouped_heads(reader: WeightReader, spec: AttentionSpec, layer: int) -> tuple[Heads, Heads]:
    """Returns this rank's query heads and KV heads. A KV head's queries stay with it where they can."""
    if spec.num_kv_heads < reader.shard.size:
        return reader.heads(spec.num_heads), reader.heads(spec.num_kv_heads)
    kv_heads = Heads(*reader.shard.kv_heads(spec.num_kv_heads, layer))
    group = spec.num_heads // spec.num_kv_heads
    return Heads(kv_heads.first * group, kv_heads.count * group, spec.num_heads), kv_heads


def _open_qkv(
    reader: WeightReader, spec: AttentionSpec, prefix: str, q_dim: int, in_features: int
) -> list[Projection]:
    """Opens the projections of all heads."""
    kv_dims, modules = (spec.head_dim, spec.v_head_dim), [f"{prefix}.{name}_proj" for name in "qkv"]
    sizes = [spec.num_heads * q_dim, *(spec.num_kv_heads * dim for dim in kv_dims)]
    if not spec.qkv_bias and (kv := reader.source.joint_kv(prefix, spec.num_kv_heads, kv_dims, in_features)):
        return [reader.open(modules[0], sizes[0], in_features), *map(Projection, modules[1:], kv)]
    return reader.open_parts(
        [f"{prefix}.qkv_proj"] if spec.fused_qkv else modules, sizes, in_features, spec.qkv_bias
    )


def _head_norm(reader: WeightReader, spec: AttentionSpec, module: str, scale: float = 1.0) -> Tensor | None:
    if not spec.qk_norm or spec.qk_norm_form == "all_heads":
        return None
    if spec.qk_norm_form == "weightless":
        return reader.place_float32(torch.full((spec.head_dim,), scale))
    return reader.norm(module, spec.head_dim, scale=scale).weight


def _all_heads_norm(
    reader: WeightReader, spec: AttentionSpec, prefix: str, heads: Heads, kv_heads: Heads, k_scale: float
) -> AllHeadsNorm | None:
    if not spec.qk_norm or spec.qk_norm_form != "all_heads":
        return None

    def weight(name: str, own: Heads, scale: float = 1.0) -> Tensor:
        stored = per_head(reader, f"{prefix}.{name}.weight", own, spec.head_dim).flatten()
        return reader.place_float32((stored.float() + reader.spec.norm_offset) * scale)

    return AllHeadsNorm(
        q_weight=weight("q_norm", heads),
        k_weight=weight("k_norm", kv_heads, k_scale),
        q_count=heads.total * spec.head_dim,
        k_count=max(kv_heads.total, reader.shard.size) * spec.head_dim,
        eps=reader.spec.rms_norm_eps,
        tp_group=reader.shard.tp_group,
    )


def _sinks(reader: WeightReader, spec: AttentionSpec, prefix: str, heads: Heads) -> Tensor | None:
    if not spec.sinks:
        return None
    return reader.place_float32(per_head(reader, f"{prefix}.{spec.sinks_name}", heads)[:, 0])


def _block_selection(
    reader: WeightReader, attention: AttentionSpec, layer: int, prefix: str, kv_heads: Heads
) -> tuple[BlockSelection | None, list[Projection]]:
    """Also returns the projections to the indexer's queries and key, if the layer has an indexer."""
    if (spec := attention.block_selection) is None:
        return None, []
    indexer, projections = None, []
    if spec.has_indexer:
        projections = [
            open_heads(reader, f"{prefix}.index_q_proj", kv_heads, spec.head_dim),
            reader.open(f"{prefix}.index_k_proj", spec.head_dim, reader.hidden_size),
        ]
        indexer = BlockIndexer(
            layer=layer,
            top_k=spec.top_k,
            num_local=spec.num_local,
            rotary=reader.rotary(attention.rope),
            q_norm=reader.norm(f"{prefix}.index_q_norm", spec.head_dim).weight,
            k_norm=reader.norm(f"{prefix}.index_k_norm", spec.head_dim).weight,
            rms_norm_eps=reader.spec.rms_norm_eps,
        )
    return BlockSelection(span=spec.span, indexer=indexer, name=spec.tensor(kv_heads.total).name), projections
