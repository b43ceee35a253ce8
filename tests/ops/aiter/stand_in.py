"""A stand-in for AITER: the signatures and layouts of the functions that the adapters call, in plain torch.

Each function is registered under the name that it is looked up by, with the file of AITER's that defines it.
`test_signatures.py` holds these signatures to the recorded ones. The asserts are AITER's own requirements.
"""

import enum
import os
import sys
from contextlib import contextmanager
from itertools import pairwise
from types import ModuleType, SimpleNamespace
from unittest import mock

import torch
import torch.nn.functional as F

from atomlike.ops.aiter import problem
from atomlike.ops.formats import MXFP4
from atomlike.ops.rounding import Rounding

FP8 = torch.float8_e4m3fn
HALVES = (torch.bfloat16, torch.float16)
TOP_LEVEL_MODULES = ("aiter", "file_baton", "cpp_extension")  # AITER imports the last two by bare name
FUNCTIONS = {}  # dotted name: (function, file)
ActivationType = enum.Enum("ActivationType", "Silu Gelu Swiglu Situv2")
QuantType = enum.Enum("QuantType", "No per_Token per_1x128 per_1x32")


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
        "aiter.jit.core.AITER_CONFIGS": SimpleNamespace(
            AITER_CONFIG_GEMM_A8W8_BLOCKSCALE_FILE="blockscale.csv"
        ),
    }
    with apart(), mock.patch.dict(os.environ):  # the adapters set some of AITER's variables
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


def _silu_mul(gate, up, limit):
    limit = limit or torch.inf
    return F.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)


@exported("ops/rmsnorm.py")
def rmsnorm(out, input, weight, epsilon, gemma_norm=False):
    assert input.dim() == 2 and input.shape[1] <= 8192 and weight.dtype == input.dtype in HALVES
    out.copy_(_normed(input.float(), weight, epsilon))


@exported("ops/activation.py")
def silu_and_mul(out, input, limit=0.0):
    assert input.is_contiguous()
    out.copy_(_silu_mul(*input.float().chunk(2, -1), limit))


@exported("ops/mhc.py")
def get_mhc_fused_post_pre_config(m, hidden_size):
    return 2, 16, 32, 32


@exported("ops/mhc.py")
def mhc_fused_post_pre_gemm_sqrsum(
    gemm_out_mul, gemm_out_sqrsum, next_residual, layer_input, residual_in, post_layer_mix, comb_res_mix, fn,
    tile_m=16, tile_n=32, tile_k=32,
):  # fmt: skip
    rows, splits = len(layer_input), len(gemm_out_mul)
    assert all(x.is_contiguous() for x in (next_residual, residual_in, post_layer_mix, comb_res_mix, fn))
    assert (post_layer_mix.shape, comb_res_mix.shape) == ((rows, 4), (rows, 4, 4))
    assert (gemm_out_mul.shape, gemm_out_sqrsum.shape) == ((splits, rows, len(fn)), (splits, rows))
    kept = torch.einsum("tij,tih->tjh", comb_res_mix, residual_in.float())
    next_residual.copy_(kept + post_layer_mix[..., None] * layer_input[:, None])
    parts = next_residual.float().view(rows, splits, -1)
    gemm_out_mul.copy_(torch.einsum("tsk,nsk->stn", parts, fn.view(len(fn), splits, -1)))
    gemm_out_sqrsum.copy_(parts.square().sum(2).T)


@exported("ops/mhc.py")
def mhc_pre_big_fuse_rmsnorm(
    post_mix, comb_mix, out, gemm_out_mul, gemm_out_sqrsum, hc_scale, hc_base, residual, norm_weight,
    rms_eps=1e-6, hc_pre_eps=1e-6, hc_sinkhorn_eps=1e-6, norm_eps=1e-6, hc_post_mult_value=1.0,
    sinkhorn_repeat=20,
):  # fmt: skip
    assert out.shape[1] in (1280, 2560, 4096, 7168) and norm_weight.dtype == out.dtype in HALVES
    assert post_mix.is_contiguous() and comb_mix.is_contiguous()
    mixes = gemm_out_mul.sum(0) * (gemm_out_sqrsum.sum(0)[:, None] / residual[0].numel() + rms_eps).rsqrt()
    pre, post, comb = (mixes * hc_scale.repeat_interleave(torch.tensor([4, 4, 16])) + hc_base).split(
        [4, 4, 16], 1
    )
    post_mix.copy_(post.sigmoid() * hc_post_mult_value)
    comb = comb.reshape(-1, 4, 4).softmax(2) + hc_sinkhorn_eps
    for turn in range(2 * sinkhorn_repeat - 1):
        comb = comb / (comb.sum(1 + turn % 2, keepdim=True) + hc_sinkhorn_eps)
    comb_mix.view(-1, 4, 4).copy_(comb)
    out.copy_(_normed(((pre.sigmoid() + hc_pre_eps)[..., None] * residual).sum(1), norm_weight, norm_eps))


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


@exported("ops/topk.py")
def topk_gating(
    topk_weights, topk_indices, gating_output, correction_bias=None, need_renorm=True,
    routed_scaling_factor=1.0, score_func="sqrtsoftplus",
):  # fmt: skip
    assert score_func == "sqrtsoftplus" and gating_output.is_contiguous()
    scores = F.softplus(gating_output).sqrt()
    merit = scores if correction_bias is None else scores + correction_bias
    topk_indices.copy_(ids := merit.topk(topk_indices.shape[1]).indices)
    weights = scores.gather(1, ids)
    topk_weights.copy_((F.normalize(weights, p=1) if need_renorm else weights) * routed_scaling_factor)


@exported("ops/topk.py")
def top_k_per_row_decode(logits, next_n, seqLens, indices, numRows, stride0, stride1, k=2048, stable=False):
    """It compares the scores' bits, so -0.0 is below 0.0. Unless it is `stable`, it keeps no order."""
    assert logits.dtype == torch.float32 and logits.stride() == (stride0, stride1) and stride1 == 1
    assert indices.is_contiguous() and indices.shape == (numRows, k) and stable
    for row in range(numRows):
        bits = logits[row, : seqLens[row // next_n] - next_n + row % next_n + 1].view(torch.int32)
        best = torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits).argsort(descending=True, stable=True)[:k]
        indices[row] = F.pad(best.sort().values, (0, k - len(best)), value=-1)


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


@exported("ops/mha.py")
def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, min_seqlen_q=0, dropout_p=0.0,
    softmax_scale=None, logits_soft_cap=0.0, causal=False, window_size=(-1, -1, 0), bias=None,
    alibi_slopes=None, deterministic=False, return_lse=False, return_attn_probs=False, how_v3_bf16_cvt=1,
    block_table=None, out=None,
):  # fmt: skip
    """The sizes and type are those of the assembly kernels. A causal mask ends at a sequence's last key."""
    assert (q.shape[2], v.shape[2]) in ((128, 128), (192, 128)) and q.dtype == k.dtype == torch.bfloat16
    assert return_lse and cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32
    assert max_seqlen_q == cu_seqlens_q.diff().max() and max_seqlen_k == cu_seqlens_k.diff().max()
    lse, group = torch.empty(q.shape[1], len(q)), q.shape[1] // k.shape[1]
    for rows, keys in zip(*(pairwise(x.tolist()) for x in (cu_seqlens_q, cu_seqlens_k)), strict=True):
        own_k, own_v = (x[slice(*keys)].float().repeat_interleave(group, 1) for x in (k, v))
        scores = torch.einsum("thd,ehd->hte", q[slice(*rows)].float(), own_k) * softmax_scale
        if causal:
            scores += torch.full_like(scores, -torch.inf).triu(scores.shape[2] - scores.shape[1] + 1)
        out[slice(*rows)] = torch.einsum("hte,ehd->thd", scores.softmax(-1), own_v)
        lse[:, slice(*rows)] = scores.logsumexp(-1)
    return out, lse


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
    scale = groups.abs().amax(-1) * (1 / torch.finfo(quant_dtype).max)
    return (groups * (1 / scale[..., None])).flatten(1).to(quant_dtype), scale


def _scaled(values, scale, rows, columns):
    assert values.dtype == FP8 and scale.dtype == torch.float32 and scale.is_contiguous()
    assert scale.shape == (*values.shape[:-2], -(-values.shape[-2] // rows), values.shape[-1] // columns)
    by_value = scale.repeat_interleave(rows, -2).repeat_interleave(columns, -1)
    return values.float() * by_value[..., : values.shape[-2], :]


@exported("ops/gemm_op_a8w8.py")
def gemm_a8w8(XQ, WQ, x_scale, w_scale, bias=None, dtype=torch.bfloat16):
    return (_scaled(XQ, x_scale, 1, XQ.shape[1]) @ _scaled(WQ, w_scale, 1, WQ.shape[1]).T).to(dtype)


@exported("ops/gemm_op_a8w8.py")
def get_CKGEMM_config(M, N, K, tuned_file=None):
    """The table has a row only for an N that ends in half a block."""
    assert tuned_file == "blockscale.csv"
    return {"libtype": "cktile", "splitK": 1.0, "kernelName": "tuned"} if N % 128 else None


@exported("ops/gemm_op_a8w8.py")
def gemm_a8w8_blockscale_ck(XQ, WQ, x_scale, w_scale, Out, splitK=0, kernelName=""):
    assert Out.dtype in HALVES and Out.is_contiguous()
    return Out.copy_(_scaled(XQ, x_scale, 1, 128) @ _scaled(WQ, w_scale, 128, 128).T)


@exported("ops/gemm_op_a8w8.py")
def gemm_a8w8_blockscale_cktile(XQ, WQ, x_scale, w_scale, Out, isBpreshuffled=False, splitK=0, kernelName=""):
    assert not isBpreshuffled and type(splitK) is int and kernelName == "tuned"
    return gemm_a8w8_blockscale_ck(XQ, WQ, x_scale, w_scale, Out)


def _expert_matrices(weight, scale, quant_type, interleaved):
    """Reads each byte from its place in the shuffled layout. test_source.py holds that to AITER's own."""
    assert weight.is_shuffled and weight.is_contiguous()
    stored = weight.view(torch.uint8)
    experts, n, width = stored.shape
    row, byte = torch.arange(n)[:, None], torch.arange(width)
    if interleaved:
        row = row % (n // 2) // 16 * 32 + row // (n // 2) * 16 + row % 16
    data = stored.flatten(1)[:, row // 16 * 16 * width + byte // 16 * 256 + row % 16 * 16 + byte % 16]
    if quant_type is QuantType.No:
        return data.view(weight.dtype).float()
    if quant_type is not QuantType.per_1x32:
        return _scaled(
            data.view(FP8), scale, *((1, width) if quant_type is QuantType.per_Token else (128, 128))
        )
    assert weight.dtype == torch.float4_e2m1fn_x2 and scale.dim() == 2 and scale.shape[1] % 8 == 0
    group = torch.arange(2 * width) // 32
    place = row // 32 * 32 * scale.shape[1] + group // 8 * 256 + group % 4 * 64 + row % 16 * 4
    exponents = scale.view(experts, -1)[:, place + group // 4 % 2 * 2 + row // 16 % 2]
    return MXFP4.decode(data) * 2 ** (exponents.float() - 127)


def _mxfp4_inputs(activation, gate_mode, rows):
    """What AITER rounds the inputs of MXFP4 experts to."""
    if activation is ActivationType.Situv2:
        a8, a4 = (os.environ.get(f"AITER_SITUV2_A{bits}W4") == "1" for bits in (8, 4))
        assert a8 == (gate_mode == "interleave")
        return "mxfp8" if a8 else "mxfp4" if a4 else None
    if gate_mode == "interleave":
        return None if rows < int(os.environ.get("AITER_BF16_FP8_MOE_BOUND", "256")) else "mxfp8"
    return None if activation is ActivationType.Swiglu and rows < 256 else "mxfp4"


@within("ops.flydsl.utils")
def is_flydsl_available():
    return True


@within("fused_moe")
def fused_moe(
    hidden_states, w1, w2, topk_weight, topk_ids, expert_mask=None, activation=ActivationType.Silu,
    quant_type=QuantType.No, doweight_stage1=False, w1_scale=None, w2_scale=None, a1_scale=None,
    a2_scale=None, block_size_M=None, num_local_tokens=None, moe_sorting_dispatch_policy=0, dtype=None,
    hidden_pad=0, intermediate_pad=0, bias1=None, bias2=None, splitk=0, swiglu_limit=None, beta=None,
    linear_beta=None, gate_mode="separated",
):  # fmt: skip
    """w1 is [experts, gate rows and then up rows, hidden]. The mask marks the ids that those experts have."""
    assert (
        hidden_states.is_contiguous() and topk_ids.dtype == torch.int32 and topk_weight.dtype == torch.float32
    )
    local = range(len(w1))
    if expert_mask is not None:  # its tuned kernels are looked up without the last choice
        assert expert_mask.dtype == torch.int32 and not expert_mask[topk_ids[:, -1]].any()
        assert not expert_mask[:-1].all(), "a mask that leaves nothing out only hides the tuned kernels"
        local = expert_mask.nonzero()
    assert topk_ids.min() >= 0 and topk_ids.max() < len(w1 if expert_mask is None else expert_mask)
    assert (bias1 is None) == (bias2 is None)

    def rounded(x):
        if quant_type is QuantType.per_1x32:
            format, group = _mxfp4_inputs(activation, gate_mode, len(x)), 32
        else:
            format = None if quant_type is QuantType.No else "fp8"
            group = 128 if quant_type is QuantType.per_1x128 else x.shape[1]
        return Rounding(format, group)(x.to(hidden_states.dtype)) if format else x.float()

    def activated(gate, up):
        if activation is ActivationType.Swiglu:
            gate, up = gate.clamp(max=swiglu_limit), up.clamp(-swiglu_limit, swiglu_limit)
            return gate * (1.702 * gate).sigmoid() * (up + 1)
        if activation is ActivationType.Situv2:
            return beta * (gate / beta).tanh() * gate.sigmoid() * linear_beta * (up / linear_beta).tanh()
        by_flydsl = os.environ.get("AITER_FLYDSL_FORCE", "1") == "1"  # the other kernels ignore the limit
        by_flydsl &= _mxfp4_inputs(activation, gate_mode, len(gate)) is not None
        return _silu_mul(gate, up, swiglu_limit if by_flydsl else None)

    first = _expert_matrices(w1, w1_scale, quant_type, gate_mode == "interleave")
    second, total = _expert_matrices(w2, w2_scale, quant_type, False), torch.zeros(hidden_states.shape)
    for index, expert in enumerate(local):
        biases = [None if bias is None else bias[index] for bias in (bias1, bias2)]
        middle = activated(*F.linear(rounded(hidden_states), first[index], biases[0]).chunk(2, -1))
        middle[:, middle.shape[1] - intermediate_pad :] = 0
        share = (topk_weight * (topk_ids == expert)).sum(1, keepdim=True)
        total += F.linear(rounded(middle), second[index], biases[1]) * share
    total[:, total.shape[1] - hidden_pad :] = torch.nan  # it may skip the padding
    return total.to(hidden_states.dtype)
