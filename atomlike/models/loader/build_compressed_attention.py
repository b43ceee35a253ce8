"""Builds one rank's share of DeepSeek-V4's attention. A `prefix` is a checkpoint's module name."""

import torch

from atomlike.layers.compressed_attention import CompressedAttention, CompressedIndexer, Compressor
from atomlike.layers.context import Heads
from atomlike.models.loader.head_projections import input_projection, open_heads, output_projection, per_head
from atomlike.models.loader.stored_matrix import Projection
from atomlike.models.loader.weight_reader import WeightReader
from atomlike.models.loader.weight_transforms import as_stack
from atomlike.models.spec import CompressedAttentionSpec
from atomlike.ops.weights import Weight
from atomlike.protocol.cache_spec import INDEX_KEY


def build_compressed_attention(
    reader: WeightReader, spec: CompressedAttentionSpec, layer: int, prefix: str, query_apart: bool = False
) -> CompressedAttention:
    hidden_size, head_dim, q_lora_rank = reader.hidden_size, spec.head_dim, spec.q_lora_rank
    heads, groups, rotary = (
        reader.heads(spec.num_heads),
        reader.heads(spec.o_groups),
        reader.rotary(spec.rope),
    )
    assert rotary is not None
    of_input = [
        reader.open(f"{prefix}.wq_a", q_lora_rank, hidden_size),
        reader.open(f"{prefix}.wkv", head_dim, hidden_size),
    ]
    of_query = [open_heads(reader, f"{prefix}.wq_b", heads, head_dim, q_lora_rank)]

    def compressor_of(module: str, name: str, entry_dim: int) -> Compressor:
        width = 2 * entry_dim if spec.overlap else entry_dim
        of_input.extend(_unquantized(reader, f"{module}.{each}", width) for each in ("wkv", "wgate"))
        position_bias = reader.source.tensor(f"{module}.ape", (spec.compress_ratio, width))
        return Compressor(
            layer=layer,
            name=name,
            position_bias=reader.place_float32(position_bias),
            norm=reader.norm(f"{module}.norm", entry_dim),
            rotary=rotary,
            tail_dtype=str(reader.ops.dtype).removeprefix("torch."),
        )

    compressor = compressor_of(f"{prefix}.compressor", "entries", head_dim) if spec.compress_ratio else None
    indexer = None
    if spec.index_topk:
        module, index_dim = f"{prefix}.indexer", spec.index_head_dim
        keys = compressor_of(f"{module}.compressor", INDEX_KEY, index_dim)
        indexer = CompressedIndexer(compressor=keys, top_k=spec.index_topk)
        of_input.append(_unquantized(reader, f"{module}.weights_proj", spec.index_n_heads))
        of_query.append(reader.open(f"{module}.wq_b", spec.index_n_heads * index_dim, q_lora_rank))
    return CompressedAttention(
        layer=layer,
        heads=heads,
        scale=spec.scale,
        sliding_window=spec.sliding_window,
        rotary=rotary,
        in_proj=input_projection(reader, query_apart, *of_input),
        q_norm=reader.norm(f"{prefix}.q_norm", q_lora_rank),
        q_up=reader.merged_column_parallel(*of_query),
        head_norm=reader.place_float32(torch.ones(head_dim)),
        kv_norm=reader.norm(f"{prefix}.kv_norm", head_dim),
        sinks=reader.place_float32(per_head(reader, f"{prefix}.attn_sink", heads)[:, 0]),
        compressor=compressor,
        indexer=indexer,
        wo_a=_grouped_projection(reader, spec, f"{prefix}.wo_a", heads, groups),
        o_proj=output_projection(reader, f"{prefix}.wo_b", groups, spec.o_lora_rank),
    )


def _unquantized(reader: WeightReader, module: str, n: int) -> Projection:
    return reader.open(module, n, reader.hidden_size, unquantized=True)


def _grouped_projection(
    reader: WeightReader, spec: CompressedAttentionSpec, module: str, heads: Heads, groups: Heads
) -> Weight:
    """Returns a matrix for each of this rank's groups of heads.

    Ranks that share a group take the columns of their own heads. All that follows is linear, so the decoder's
    all-reduce completes the sum.
    """
    group_size = spec.num_heads // spec.o_groups
    in_group = Heads(heads.first % group_size, min(heads.count, group_size), group_size)
    local = open_heads(reader, module, groups, spec.o_lora_rank, group_size * spec.head_dim)
    weight = reader.convert(local, in_group.features(spec.head_dim), unquantized=True).weight
    return reader.place(as_stack(weight, groups.count))
