"""AITER's FP8 GEMMs and fused MoE, for steps that are bound by arithmetic.

With FP8 weights they round the activations to FP8 too, as such checkpoints expect, to double the matrix rate.
"""

import torch
from torch import Tensor

from atomlike.ops import calls
from atomlike.ops.aiter.shared import HALVES, find, once_per_tensor
from atomlike.ops.triton.matmul import SKINNY_ROWS
from atomlike.ops.weights import Weight

BLOCK = 128
# The fused MoE reads shuffled weights, and mono and the other kernels read plain ones. To keep only one copy
# in memory, they are shuffled on each call. That pays only if the average expert gets this many rows.
EXPERT_ROWS = 512


@once_per_tensor
def _block_scales(scale: Tensor) -> Tensor | None:
    """[..., n / 128, k / 128], if each run of 128 rows has the same scales."""
    runs = scale.unflatten(-2, (-1, BLOCK))
    return runs[..., 0, :].contiguous() if bool((runs == runs[..., :1, :]).all()) else None


def _scales(weight: Weight) -> Tensor | None:
    """The scales of an FP8 weight in AITER's layout, if it has one for them."""
    if weight.data.dtype != find("dtypes").fp8 or weight.scale is None:
        return None
    if weight.group >= weight.k:
        return weight.scale.contiguous()
    return _block_scales(weight.scale) if weight.group == BLOCK else None


def _tileable(weight: Weight) -> bool:
    return weight.n % BLOCK == weight.k % BLOCK == 0 and weight.data.is_contiguous()


def takes_linear(call: calls.Linear) -> bool:
    # The scales are checked before the size, so that a warm-up call of any size converts and caches them.
    usable = _tileable(call.weight) and _scales(call.weight) is not None
    return usable and len(call.x) > SKINNY_ROWS and call.out.dtype in HALVES


def linear(call: calls.Linear) -> None:
    weight, x = call.weight, call.x.contiguous()
    if weight.group >= weight.k:
        rounded, x_scale = find("per_token_quant_hip")(x, quant_dtype=weight.data.dtype)
        product = find("gemm_a8w8")
    else:
        rounded, x_scale = find("per_group_quant_hip")(x, quant_dtype=weight.data.dtype, group_size=BLOCK)
        product = find("gemm_a8w8_blockscale")
    result = product(rounded, weight.data, x_scale, _scales(weight), dtype=call.out.dtype)
    if call.bias is None:
        call.out.copy_(result)
    else:
        torch.add(result, call.bias, out=call.out)


def _quantization(weight: Weight, dtype: torch.dtype) -> str | None:
    """The weight's QuantType, if the fused MoE takes it."""
    if not _tileable(weight):
        return None
    if weight.data.dtype == dtype:
        return "No"
    if _scales(weight) is None:
        return None
    return "per_Token" if weight.group >= weight.k else "per_1x128"


def takes_experts(call: calls.FusedMoE) -> bool:
    kinds = {_quantization(weight, call.x.dtype) for weight in (call.gate_up, call.down)}
    plain = call.activation.kind == "silu" and call.gate_up_bias is None and call.down_bias is None
    # `ids` has the choices of all shards' experts, so the mean load is taken over all of them too.
    busy = call.ids.numel() >= EXPERT_ROWS * call.num_experts
    return len(kinds) == 1 and None not in kinds and plain and busy and call.x.dtype == torch.bfloat16


def experts(call: calls.FusedMoE) -> None:
    num_local, shuffled = len(call.down.data), find("ops.shuffle.shuffle_weight")
    # Experts of other shards all become one more expert, which the mask leaves out.
    local = call.ids - call.first
    local = torch.where((local >= 0) & (local < num_local), local, num_local)
    mask = (torch.arange(num_local + 1, device=local.device) < num_local).int()
    result = find("fused_moe.fused_moe")(
        call.x.contiguous(),
        shuffled(call.gate_up.data, layout=(16, 16)),
        shuffled(call.down.data, layout=(16, 16)),
        call.weights.contiguous(),
        local,
        expert_mask=mask,
        activation=find("ActivationType").Silu,
        quant_type=getattr(find("QuantType"), str(_quantization(call.down, call.x.dtype))),
        w1_scale=_scales(call.gate_up),
        w2_scale=_scales(call.down),
    )
    call.out.copy_(result)
