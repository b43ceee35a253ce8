"""Builds one rank's share of MLA, and of its indexer if it is sparse. A `prefix` is a module name."""

import torch
from torch import Tensor

from atomlike.layers.context import Heads
from atomlike.layers.indexed_attention import IndexedAttention, Indexer
from atomlike.layers.latent_attention import LatentAttention
from atomlike.models.loader.head_projections import head_rows, input_projection, open_heads, output_projection
from atomlike.models.loader.kv_scales import KVScales
from atomlike.models.loader.stored_matrix import Projection
from atomlike.models.loader.weight_reader import WeightReader
from atomlike.models.loader.weight_transforms import as_stack, dequantize
from atomlike.models.spec import IndexedAttentionSpec, LatentAttentionSpec
from atomlike.ops.weights import Weight


def build_latent_attention(
    reader: WeightReader,
    spec: LatentAttentionSpec,
    layer: int,
    prefix: str,
    in_features: int = 0,
    query_apart: bool = False,
) -> LatentAttention:
    heads, in_features = reader.heads(spec.num_heads), in_features or reader.hidden_size
    q_lora_rank, kv_lora_rank, nope_dim = spec.q_lora_rank, spec.kv_lora_rank, spec.qk_nope_head_dim
    qk_head_dim = nope_dim + spec.qk_rope_head_dim
    rope_order = _rope_order(spec.qk_rope_head_dim, spec.rope_interleave)
    q_rows = head_rows(heads, qk_head_dim, torch.cat((torch.arange(nope_dim), nope_dim + rope_order)))
    q_module = f"{prefix}.q_b_proj" if q_lora_rank else f"{prefix}.q_proj"
    q = reader.open(q_module, spec.num_heads * qk_head_dim, q_lora_rank or in_features).outputs(q_rows)
    indexed = spec if isinstance(spec, IndexedAttentionSpec) and spec.has_indexer else None
    index_q, index_k = (
        _open_indexer(reader, indexed, f"{prefix}.indexer", in_features) if indexed else ((), ())
    )
    q_up = None
    if q_lora_rank:
        q_a_layernorm = reader.norm(f"{prefix}.q_a_layernorm", q_lora_rank, eps=spec.latent_eps)
        q_up = q_a_layernorm, reader.merged_column_parallel(q, *index_q)
        q = reader.open(f"{prefix}.q_a_proj", q_lora_rank, in_features, spec.bias)
    kv = reader.open(
        f"{prefix}.kv_a_proj_with_mqa", kv_lora_rank + spec.qk_rope_head_dim, in_features, spec.bias
    )
    gate = [open_heads(reader, f"{prefix}.g_proj", heads, spec.v_head_dim)] if spec.output_gate else []
    # The cache holds its entries divided by this. The softmax's scale and w_uv undo that.
    cached = reader.kv_scales.get(prefix, KVScales()).k
    w_uk, w_uv = _split_kv_b_proj(reader, spec, heads, f"{prefix}.kv_b_proj", cached)
    dcp_group = reader.shard.dcp_group
    dense = LatentAttention(
        layer=layer,
        heads=heads,
        qk_rope_head_dim=spec.qk_rope_head_dim,
        scale=spec.scale * cached,
        rotary=reader.rotary(spec.rope),
        in_proj=input_projection(
            reader,
            query_apart,
            q,
            kv.outputs(slice(0, kv_lora_rank)),
            kv.outputs(kv_lora_rank + rope_order).scaled(1 / cached),
            *gate,
            *index_k,
        ),
        q_up=q_up,
        kv_a_layernorm=reader.norm(
            f"{prefix}.kv_a_layernorm", kv_lora_rank, eps=spec.latent_eps, scale=1 / cached
        ),
        w_uk=w_uk,
        w_uv=w_uv,
        dcp_group=dcp_group if dcp_group is not None and dcp_group.size > 1 else None,
        o_proj=output_projection(reader, f"{prefix}.o_proj", heads, spec.v_head_dim, spec.bias),
    )
    if not isinstance(spec, IndexedAttentionSpec):
        return dense
    indexer = _indexer(reader, spec, dense, f"{prefix}.indexer", in_features) if indexed else None
    return IndexedAttention(**vars(dense), indexer=indexer, selection_name=spec.selection.name)


def _rope_order(rope_dim: int, interleaved: bool) -> Tensor:
    """The ops rotate feature i with feature i + half. Reordering q and k alike changes no score."""
    features = torch.arange(rope_dim)
    return torch.cat((features[0::2], features[1::2])) if interleaved else features


def _index_order(spec: IndexedAttentionSpec) -> Tensor:
    """The order of an index head's features, of which the first are rotated."""
    rotated = _rope_order(spec.qk_rope_head_dim, spec.index_rope_interleave)
    return torch.cat((rotated, torch.arange(len(rotated), spec.index_head_dim)))


def _open_indexer(
    reader: WeightReader, spec: IndexedAttentionSpec, prefix: str, in_features: int
) -> tuple[tuple[Projection], tuple[Projection]]:
    """Opens the projections to the indexer's queries and to its key. They join the attention's matmuls."""
    num_heads, head_dim, order = spec.index_n_heads, spec.index_head_dim, _index_order(spec)
    q = reader.open(f"{prefix}.wq_b", num_heads * head_dim, spec.q_lora_rank)
    k = reader.open(f"{prefix}.wk", head_dim, in_features)
    return (q.outputs(head_rows(Heads(0, num_heads, num_heads), head_dim, order)),), (k.outputs(order),)


def _indexer(
    reader: WeightReader,
    spec: IndexedAttentionSpec,
    attention: LatentAttention,
    prefix: str,
    in_features: int,
) -> Indexer:
    weight, bias = (
        reader.source.tensor(f"{prefix}.k_norm.{name}", (spec.index_head_dim,))[_index_order(spec)]
        for name in ("weight", "bias")
    )
    # Like a router, this decides what runs, and the published FP8 checkpoints leave it unquantized.
    weights_proj = reader.open(f"{prefix}.weights_proj", spec.index_n_heads, in_features, unquantized=True)
    return Indexer(
        layer=attention.layer,
        head_dim=spec.index_head_dim,
        top_k=spec.index_topk,
        rotary=attention.rotary,
        k_norm=(reader.place_float32(weight), reader.place_float32(bias)),
        weights_proj=reader.router(weights_proj),
        dcp_group=attention.dcp_group,
    )


def _split_kv_b_proj(
    reader: WeightReader, spec: LatentAttentionSpec, heads: Heads, module: str, value_scale: float
) -> tuple[Weight, Weight]:
    """Returns the stack of each local head's key matrix, transposed, and the stack of its value matrix."""
    nope_dim, head_dim = spec.qk_nope_head_dim, spec.qk_nope_head_dim + spec.v_head_dim
    whole = reader.open(module, spec.num_heads * head_dim, spec.kv_lora_rank)

    def stack(features: Tensor, factor: float = 1.0) -> Weight:
        local = whole.outputs(head_rows(heads, head_dim, features)).scaled(factor)
        return as_stack(reader.convert(local, unquantized=True).weight, heads.count)

    keys, values = stack(torch.arange(nope_dim)), stack(torch.arange(nope_dim, head_dim), value_scale)
    # The scales of a transposed matrix would run along the wrong axis, so the keys are dequantized.
    return reader.place(Weight.plain(dequantize(keys, reader.ops.dtype).mT)), reader.place(values)
