"""A stand-in for AITER: the signatures and layouts of the functions that the adapters call, in plain torch.

Each function is registered under the name that it is looked up by, with the file of AITER's that defines it.
`test_signatures.py` holds these signatures to the recorded ones. The asserts are AITER's own requirements.
"""

import enum
import sys
from contextlib import contextmanager
from itertools import pairwise
from types import ModuleType, SimpleNamespace

import torch
import torch.nn.functional as F

from atomlike.ops.aiter import problem

FP8 = torch.float8_e4m3fn
HALVES = (torch.bfloat16, torch.float16)
TOP_LEVEL_MODULES = ("aiter", "file_baton", "cpp_extension")  # AITER imports the last two by bare name
FUNCTIONS = {}  # dotted name: (function, file)
ActivationType = enum.Enum("ActivationType", "Silu Gelu")
QuantType = enum.Enum("QuantType", "No per_Token per_1x128")


def exported(file):
    """Defined in `file`, and exported by the package itself."""
    return lambda function: FUNCTIONS.setdefault(f"aiter.{function.__name__}", (function, file))[0]


def within(module):
    file = module.replace(".", "/") + ".py"
    return lambda function: FUNCTIONS.setdefault(f"aiter.{module}.{function.__name__}", (function, file))[0]


@contextmanager
def installed(fp8=FP8):
    contents = {name: function for name, (function, _) in FUNCTIONS.items()} | {
        "aiter.dtypes": SimpleNamespace(fp8=fp8),
        "aiter.ActivationType": ActivationType,
        "aiter.QuantType": QuantType,
    }
    with apart():
        for path, value in contents.items():
            module, _, name = path.rpartition(".")
            setattr(sys.modules.setdefault(module, ModuleType(module)), name, value)
        yield


@contextmanager
def apart():
    """Whatever is imported as `aiter` inside is forgotten afterwards."""

    def take_out():
        problem.cache_clear()
        names = [name for name in sys.modules if name.split(".")[0] in TOP_LEVEL_MODULES]
        return {name: sys.modules.pop(name) for name in names}

    real = take_out()
    try:
        yield
    finally:
        take_out()
        sys.modules.update(real)


def _normed(x, weight, epsilon):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon) * weight.float()


@exported("ops/rmsnorm.py")
def rmsnorm(out, input, weight, epsilon, gemma_norm=False):
    assert input.dim() == 2 and input.shape[1] <= 8192 and weight.dtype == input.dtype in HALVES
    out.copy_(_normed(input.float(), weight, epsilon))


@exported("ops/activation.py")
def silu_and_mul(out, input, limit=0.0):
    assert input.is_contiguous()
    gate, up = input.float().chunk(2, -1)
    out.copy_(F.silu(gate) * up)


@within("ops.triton.fusions.attn_res")
def attn_res_fwd(query, residuals, rms_weight, output_rms_weight=None, rms_eps=1e-6, scale=1.0):
    assert query.shape[-1] % 16 == 0
    stacked = torch.stack(residuals, 1).float()
    shares = (_normed(stacked, rms_weight, rms_eps) @ query * scale).softmax(1)
    return (stacked * shares[..., None]).sum(1).to(residuals[0].dtype)


@exported("ops/moe_op.py")
def topk_softmax(topk_weights, topk_indices, token_expert_indices, gating_output, need_renorm):
    assert gating_output.is_contiguous() and topk_indices.dtype == token_expert_indices.dtype == torch.int32
    weights, ids = gating_output.softmax(-1).topk(topk_indices.shape[1])
    topk_indices.copy_(ids)
    topk_weights.copy_(F.normalize(weights, p=1) if need_renorm else weights)


@exported("ops/topk.py")
def biased_grouped_topk(
    gating_output, correction_bias, topk_weights, topk_ids, num_expert_group, topk_group, need_renorm,
    routed_scaling_factor=1.0,
):  # fmt: skip
    assert num_expert_group in (1, 2, 4, 8) and correction_bias.dtype == gating_output.dtype and need_renorm
    scores = gating_output.sigmoid()
    merit = (scores + correction_bias).unflatten(1, (num_expert_group, -1))
    strength = merit.topk(2).values.sum(-1, keepdim=True)
    closed = strength < strength.topk(topk_group, dim=1).values[:, -1:]
    topk_ids.copy_(ids := merit.masked_fill(closed, -torch.inf).flatten(1).topk(topk_ids.shape[1]).indices)
    topk_weights.copy_(F.normalize(scores.gather(1, ids), p=1) * routed_scaling_factor)


@within("ops.triton.fusions.fused_kv_cache")
def fused_qk_rope_reshape_and_cache(
    q, k, v, key_cache, value_cache, slot_mapping, pos, cos, sin, k_scale, v_scale, is_neox, flash_layout,
    apply_scale=True, offs=None, q_out=None, k_out=None, output_zeros=True,
):  # fmt: skip
    assert is_neox and flash_layout and key_cache.dtype in (torch.bfloat16, FP8)
    assert q.shape[2] == v.shape[2] == 2 * cos.shape[1] and cos.stride() == sin.stride()

    def turned(x):
        (low, high), c, s = x.float().chunk(2, -1), cos[pos, None], sin[pos, None]
        return torch.cat((low * c - high * s, high * c + low * s), -1)

    q_out.copy_(turned(q))
    for slot, key, value in zip(slot_mapping.tolist(), turned(k), v, strict=True):
        if slot >= 0:
            place = divmod(slot, key_cache.shape[1])
            key_cache[place], value_cache[place] = key, value


def _paged(q, k, v, out, starts, lengths, tables, scale, sinks=None):
    """Whole blocks are read, as in AITER: what lies past a sequence's end is multiplied by zero."""
    for table, length, (first, end) in zip(tables, lengths.tolist(), pairwise(starts.tolist()), strict=True):
        if not (blocks := table[: -(-length // k.shape[1])].tolist()):
            continue
        keys, values = (
            torch.cat([x[block].float() for block in blocks]).repeat_interleave(q.shape[1] // x.shape[2], 1)
            for x in (k, v)
        )
        scores = torch.einsum("thd,ehd->the", q[first:end].float(), keys) * scale
        hidden = torch.arange(len(keys)) > torch.arange(length - end + first, length)[:, None, None]
        scores.masked_fill_(hidden, -torch.inf)
        if sinks is not None:
            scores = torch.cat((scores, sinks[:, None].expand(end - first, -1, 1)), -1)
        out[first:end] = torch.einsum("the,ehd->thd", scores.softmax(-1)[..., : len(keys)], values)


@within("ops.triton.attention.unified_attention")
def unified_attention(
    q, k, v, out, cu_seqlens_q, max_seqlen_q, seqused_k, max_seqlen_k, softmax_scale, causal, window_size,
    block_table, softcap, q_descale, k_descale, v_descale, q_scales=None, alibi_slopes=None,
    output_scale=None, qq_bias=None, sinks=None,
):  # fmt: skip
    assert causal and window_size[0] == -1 and softcap == 0 and k.shape == v.shape
    _paged(q, k, v, out, cu_seqlens_q, seqused_k, block_table, softmax_scale, sinks)


@within("ops.triton.attention.mla")
def mla_decode_fwd(
    q, kv_buffer, out, cu_seqlens_q, seqused_k, max_seqlen_kv, block_tables, softmax_scale, kv_lora_rank,
    qk_rope_head_dim, causal, q_descale, kv_descale,
):  # fmt: skip
    assert len(q) % len(seqused_k) == 0  # every sequence has as many rows
    assert causal and kv_lora_rank + qk_rope_head_dim == q.shape[2]
    values = kv_buffer[..., :kv_lora_rank]
    _paged(q, kv_buffer, values, out, cu_seqlens_q, seqused_k, block_tables, softmax_scale)


@exported("ops/quant.py")
def per_token_quant_hip(x, scale=None, quant_dtype=torch.int8):
    return per_group_quant_hip(x, scale, quant_dtype, x.shape[1])


@exported("ops/quant.py")
def per_group_quant_hip(x, scale=None, quant_dtype=torch.int8, group_size=128):
    assert x.is_contiguous() and scale is None
    groups = x.float().unflatten(1, (-1, group_size))
    scale = groups.abs().amax(-1) / torch.finfo(quant_dtype).max
    return (groups / scale[..., None]).flatten(1).to(quant_dtype), scale


def _scaled(values, scale, rows, columns):
    assert values.dtype == FP8 and scale.dtype == torch.float32 and scale.is_contiguous()
    assert scale.shape == (*values.shape[:-2], values.shape[-2] // rows, values.shape[-1] // columns)
    return values.float() * scale.repeat_interleave(rows, -2).repeat_interleave(columns, -1)


@exported("ops/gemm_op_a8w8.py")
def gemm_a8w8(XQ, WQ, x_scale, w_scale, bias=None, dtype=torch.bfloat16):
    return (_scaled(XQ, x_scale, 1, XQ.shape[1]) @ _scaled(WQ, w_scale, 1, WQ.shape[1]).T).to(dtype)


@exported("ops/gemm_op_a8w8.py")
def gemm_a8w8_blockscale(XQ, WQ, x_scale, w_scale, dtype=torch.bfloat16):
    assert dtype in HALVES
    return (_scaled(XQ, x_scale, 1, 128) @ _scaled(WQ, w_scale, 128, 128).T).to(dtype)


@within("ops.shuffle")
def shuffle_weight(x, layout=(16, 16)):
    """The real order is opaque to callers; any order that only `fused_moe` undoes will do."""
    assert x.shape[-2] % layout[0] == x.shape[-1] % (2 * layout[1]) == 0
    shuffled = x.view(torch.uint8).flip(1).view(x.dtype)
    shuffled.is_shuffled = True
    return shuffled


@within("fused_moe")
def fused_moe(
    hidden_states, w1, w2, topk_weight, topk_ids, expert_mask=None, activation=ActivationType.Silu,
    quant_type=QuantType.No, doweight_stage1=False, w1_scale=None, w2_scale=None,
):  # fmt: skip
    """w1 is [experts, gate rows and then up rows, hidden]. The mask marks the ids that those experts have."""
    assert w1.is_shuffled and w2.is_shuffled and activation is ActivationType.Silu
    assert topk_ids.dtype == expert_mask.dtype == torch.int32 and topk_weight.dtype == torch.float32
    assert topk_ids.min() >= 0 and topk_ids.max() < len(expert_mask)

    def plain(weight, scale):
        weight = weight.view(torch.uint8).flip(1).view(weight.dtype)
        if quant_type is QuantType.No:
            return weight.float()
        block = (1, weight.shape[2]) if quant_type is QuantType.per_Token else (128, 128)
        return _scaled(weight, scale, *block)

    total, matrices = torch.zeros(hidden_states.shape), (plain(w1, w1_scale), plain(w2, w2_scale))
    for expert, first, second in zip(expert_mask.nonzero(), *matrices, strict=True):
        gate, up = (hidden_states.float() @ first.T).chunk(2, -1)
        total += (F.silu(gate) * up) @ second.T * (topk_weight * (topk_ids == expert)).sum(1, keepdim=True)
    return total.to(hidden_states.dtype)
