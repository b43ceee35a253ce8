"""Builds one rank's share of MLA. A `prefix` is a checkpoint's module name."""

import torch
from torch import Tensor

from atomlike.layers.context import Heads
from atomlike.layers.latent_attention import LatentAttention
from atomlike.models.loader.head_projections import head_rows, input_projection, open_heads, output_projection
from atomlike.models.loader.kv_scales import KVScales
from atomlike.models.loader.weight_reader import WeightReader
from atomlike.models.loader.weight_transforms import as_stack, dequantize
from atomlike.models.spec import LatentAttentionSpec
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
    rope_order = torch.arange(spec.qk_rope_head_dim)
    if spec.rope_interleave:
        # The ops rotate feature i with feature i + half. Reordering q and k alike changes no score.
        rope_order = torch.cat((rope_order[0::2], rope_order[1::2]))
    q_rows = head_rows(heads, qk_head_dim, torch.cat((torch.arange(nope_dim), nope_dim + rope_order)))
    q_module = f"{prefix}.q_b_proj" if q_lora_rank else f"{prefix}.q_proj"
    q = reader.open(q_module, spec.num_heads * qk_head_dim, q_lora_rank or in_features).outputs(q_rows)
    q_up = None
    if q_lora_rank:
        q_up = reader.norm(f"{prefix}.q_a_layernorm", q_lora_rank, eps=spec.latent_eps), reader.linear(q)
        q = reader.open(f"{prefix}.q_a_proj", q_lora_rank, in_features, spec.bias)
    kv = reader.open(
        f"{prefix}.kv_a_proj_with_mqa", kv_lora_rank + spec.qk_rope_head_dim, in_features, spec.bias
    )
    gate = [open_heads(reader, f"{prefix}.g_proj", heads, spec.v_head_dim)] if spec.output_gate else []
    # The cache holds its entries divided by this. The softmax's scale and w_uv undo that.
    cached = reader.kv_scales.get(prefix, KVScales()).k
    w_uk, w_uv = _split_kv_b_proj(reader, spec, heads, f"{prefix}.kv_b_proj", cached)
    dcp_group = reader.shard.dcp_group
    return LatentAttention(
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
