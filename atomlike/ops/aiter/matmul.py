"""AITER's FP8 GEMMs, and its fused MoE for the experts that expert_layout.py has laid out for it."""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from atomlike import envs
from atomlike.ops import calls
from atomlike.ops.aiter.expert_layout import block_scales, kernels_for
from atomlike.ops.aiter.shared import HALVES, find, once_per_tensor
from atomlike.ops.formats import FP8, MXFP4
from atomlike.ops.shuffled import ShuffledWeight
from atomlike.ops.weights import FP8_BLOCK, Weight

_ACTIVATIONS = {"silu": "Silu", "clamped_silu": "Silu", "clamped": "Swiglu", "situ": "Situv2"}
# A larger bound stands for none, and needs a tanh that is exact near zero, which AITER does not promise.
_LARGEST_SITU_BOUND = 2.0**20
_OUTPUT_MULTIPLE = 64  # AITER has tuned kernels for DeepSeek's 2,112 outputs, whose last block is half full

_block_scales = once_per_tensor(block_scales)


def _scales(weight: Weight) -> Tensor | None:
    """A weight's scales as AITER takes them, if it has a layout for them."""
    if weight.scale is None or weight.format is MXFP4:
        return None if weight.scale is None else weight.scale.flatten(0, 1)
    if weight.group >= weight.k:
        return weight.scale.contiguous()
    return _block_scales(weight.scale) if weight.group == FP8_BLOCK else None


def takes_linear(call: calls.Linear) -> bool:
    weight = call.weight
    if weight.format is not FP8 or weight.data.dtype != find("dtypes").fp8 or not weight.data.is_contiguous():
        return False
    # The scales are checked before the size, so that a warm-up call of any size converts and caches them.
    usable = weight.n % _OUTPUT_MULTIPLE == weight.k % FP8_BLOCK == 0 and _scales(weight) is not None
    return usable and weight.rounding(len(call.x)) is not None and call.out.dtype in HALVES


def linear(call: calls.Linear) -> None:
    weight, x = call.weight, call.x.contiguous()
    if weight.group >= weight.k:
        rounded, x_scale = find("per_token_quant_hip")(x, quant_dtype=weight.data.dtype)
        call.out.copy_(
            find("gemm_a8w8")(rounded, weight.data, x_scale, _scales(weight), dtype=call.out.dtype)
        )
    else:
        rounded, x_scale = find("per_group_quant_hip")(x, quant_dtype=weight.data.dtype, group_size=FP8_BLOCK)
        product, options = _block_gemm(len(x), weight)
        product(rounded, weight.data, x_scale, _scales(weight), call.out, **options)
    if call.bias is not None:
        call.out.add_(call.bias)


def _block_gemm(rows: int, weight: Weight) -> tuple[Any, dict[str, Any]]:
    """The kernel that `gemm_a8w8_blockscale` would run. Called by itself, it writes to an output of ours."""
    table = find("jit.core.AITER_CONFIGS").AITER_CONFIG_GEMM_A8W8_BLOCKSCALE_FILE
    tuned = find("get_CKGEMM_config")(rows, weight.n, weight.k, table)
    if tuned is None:
        return find("gemm_a8w8_blockscale_ck"), {}
    options = {"splitK": int(tuned.get("splitK", 0)), "kernelName": str(tuned.get("kernelName", ""))}
    kernels = {"ck": find("gemm_a8w8_blockscale_ck"), "cktile": find("gemm_a8w8_blockscale_cktile")}
    return kernels[tuned["libtype"]], options


def takes_experts(call: calls.FusedMoE) -> bool:
    gate_up, down = call.gate_up, call.down
    if not (isinstance(gate_up, ShuffledWeight) and isinstance(down, ShuffledWeight)):
        return False
    if call.activation.kind == "clamped_silu" and not find("ops.flydsl.utils.is_flydsl_available")():
        return False  # it would choose kernels that ignore the limit
    if call.activation.kind == "situ" and call.activation.b > _LARGEST_SITU_BOUND:
        return False
    if _is_one_block_deep(call):
        return _block_scales(down.scale) is not None
    return kernels_for(gate_up) == kernels_for(down)


def _is_one_block_deep(call: calls.FusedMoE) -> bool:
    """Whether the experts are in FP8's blocks, and a rank's down projection has only one block of inputs.

    By itself, such a projection looks like one with a scale for each channel.
    """
    gate_up, down = call.gate_up, call.down
    in_blocks = gate_up.format is down.format is FP8 and gate_up.group == FP8_BLOCK < gate_up.k
    return in_blocks and down.k == FP8_BLOCK


def _data(weight: Weight) -> Tensor:
    data: Any = weight.data.view(torch.float4_e2m1fn_x2 if weight.format is MXFP4 else weight.data.dtype)
    data.is_shuffled = True
    return data


@once_per_tensor
def _padded_bias(bias: Tensor, halves: int, width: int) -> Tensor:
    parts = bias.unflatten(1, (halves, -1))
    return F.pad(parts, (0, width - parts.shape[2])).flatten(1)


@cache
def _zeros(rows: int, columns: int, device: torch.device) -> Tensor:
    return torch.zeros(rows, columns, device=device)


@cache
def _expert_mask(local: range, num_experts: int, device: torch.device) -> Tensor:
    mask = torch.zeros(num_experts + 1, dtype=torch.int32, device=device)
    mask[local.start : local.stop] = 1
    return mask


def experts(call: calls.FusedMoE) -> None:
    gate_up, down, activation, kernels = call.gate_up, call.down, call.activation, kernels_for(call.gate_up)
    assert kernels is not None
    for name, value in kernels.switches.items():
        envs.impose(name, value)
    num_local, hidden, size = len(down.data), down.data.shape[1], gate_up.data.shape[1] // 2
    ids, weights, options = call.ids.contiguous(), call.weights.contiguous(), dict[str, Any]()
    if num_local < call.num_experts:
        # With a mask, AITER looks up its tuned kernels as if each row's last choice were a masked expert.
        ids, weights = F.pad(ids, (0, 1), value=call.num_experts), F.pad(weights, (0, 1))
        local = range(call.first, call.first + num_local)
        options["expert_mask"] = _expert_mask(local, call.num_experts, ids.device)
    if down.format is MXFP4:
        options |= {"hidden_pad": hidden - down.n, "intermediate_pad": size - down.k}
    if call.gate_up_bias is not None:
        options["bias1"] = _padded_bias(call.gate_up_bias, 2, size)
        # Under tensor parallelism only the first rank adds the second bias, but the kernels take both.
        bias = _zeros(num_local, hidden, ids.device) if call.down_bias is None else call.down_bias
        options["bias2"] = _padded_bias(bias, 1, hidden)
    if activation.kind in ("clamped", "clamped_silu"):
        options["swiglu_limit"] = activation.b
    elif activation.kind == "situ":
        options |= {"beta": activation.a, "linear_beta": activation.b}
    result = find("fused_moe.fused_moe")(
        F.pad(call.x, (0, hidden - down.n)) if hidden > down.n else call.x.contiguous(),
        _data(gate_up),
        _data(down),
        weights,
        ids,
        activation=getattr(find("ActivationType"), _ACTIVATIONS[activation.kind]),
        quant_type=getattr(find("QuantType"), kernels.quant_type),
        w1_scale=_scales(gate_up),
        w2_scale=_block_scales(down.scale) if _is_one_block_deep(call) else _scales(down),
        gate_mode="interleave" if kernels.interleaved else "separated",
        **options,
    )
    call.out.copy_(result[:, : down.n])
