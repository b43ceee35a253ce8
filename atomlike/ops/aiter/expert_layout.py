"""Which stacks of experts AITER's fused MoE can take, and laying them out for it while they load.

Nothing here imports AITER, so a plan can ask without it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from atomlike.ops.formats import BFLOAT16, FP8, MXFP4
from atomlike.ops.shuffled import ShuffledWeight
from atomlike.ops.weights import FP8_BLOCK, ExpertRole, Weight

_MOST_GROWTH = 7 / 6  # padding may add this much to a stack's memory, which admits gpt-oss's 2,880 -> 3,072
_SWIGLU = ("clamped", 1.702, 7.0)  # some of AITER's kernels have these constants built in


@dataclass(frozen=True)
class MoeKernels:
    """One family of AITER's MoE kernels."""

    quant_type: str
    hidden_multiple: int = 128
    intermediate_multiple: int = 128
    interleaved: bool = False  # whether gate and up rows take turns
    takes_shards: bool = True
    # AITER chooses what it rounds the inputs of MXFP4 experts to by these environment variables.
    switches: Mapping[str, str] = field(default_factory=dict)


def _mxfp4(intermediate_multiple: int, *, interleaved: bool = False, **switches: int) -> MoeKernels:
    """Some of the kernels for separate gate and up rows refuse expert parallelism."""
    offered = {name: str(value) for name, value in switches.items()}
    return MoeKernels("per_1x32", 256, intermediate_multiple, interleaved, interleaved, offered)


# By the activation function and the inputs' format.
_MXFP4_KERNELS = {
    ("silu", "mxfp8"): _mxfp4(256, interleaved=True, AITER_BF16_FP8_MOE_BOUND=0),
    ("silu", "mxfp4"): _mxfp4(256),
    # Only the FlyDSL kernels, and others that its tables choose for these inputs, apply the limit.
    ("clamped_silu", "mxfp8"): _mxfp4(
        128, interleaved=True, AITER_BF16_FP8_MOE_BOUND=0, AITER_FLYDSL_FORCE=1
    ),
    ("clamped", None): _mxfp4(256, interleaved=True, AITER_BF16_FP8_MOE_BOUND=2**31),
    ("clamped", "mxfp8"): _mxfp4(256, interleaved=True, AITER_BF16_FP8_MOE_BOUND=0),
    ("situ", None): _mxfp4(128, AITER_SITUV2_A8W4=0, AITER_SITUV2_A4W4=0),
    ("situ", "mxfp8"): _mxfp4(128, interleaved=True, AITER_SITUV2_A8W4=1),
    ("situ", "mxfp4"): _mxfp4(128, AITER_SITUV2_A8W4=0, AITER_SITUV2_A4W4=1),
}


def kernels_for(weight: Weight) -> MoeKernels | None:
    """The kernels for a stack's format and role, whatever its sizes."""
    if (role := weight.role) is None:
        return None
    kind = role.activation[0]
    if weight.format is MXFP4:
        kernels = _MXFP4_KERNELS.get((kind, weight.input_format))
        fits = role.activation == _SWIGLU if kind == "clamped" else not role.has_bias
        return kernels if kernels and fits and (kernels.takes_shards or not role.is_shard) else None
    if kind != "silu" or role.has_bias:
        return None
    if weight.format is FP8 and weight.input_format and weight.group >= weight.k:
        return MoeKernels("per_Token")
    if weight.format is FP8 and weight.input_format and weight.group == FP8_BLOCK:
        return MoeKernels("per_1x128")
    return MoeKernels("No") if weight.format is BFLOAT16 else None


def block_scales(scale: Tensor) -> Tensor | None:
    """[..., n, groups] -> [..., n / 128, groups], if each run of 128 rows has the same scales."""
    firsts = scale[..., ::FP8_BLOCK, :].contiguous()
    if scale.is_meta or scale.equal(firsts.repeat_interleave(FP8_BLOCK, -2)[..., : scale.shape[-2], :]):
        return firsts
    return None


def _sizes(weight: Weight, role: ExpertRole) -> tuple[int, int]:
    """The hidden size and the intermediate size."""
    return (weight.k, weight.n // 2) if role.projection == "gate_up" else (weight.n, weight.k)


def pack(weight: Weight, *, arch: str, dtype: torch.dtype) -> Weight:
    """`Ops.pack` for activations of this type. Weights that AITER has no kernels for stay as they are."""
    kernels, role = kernels_for(weight), weight.role
    if kernels is None or role is None or dtype != torch.bfloat16:
        return weight
    if arch not in (("gfx950",) if weight.format.is_quantized else ("gfx942", "gfx950")):
        return weight
    hidden, size = _sizes(weight, role)
    wide_hidden = hidden + -hidden % kernels.hidden_multiple
    wide_size = size + -size % kernels.intermediate_multiple
    growth = wide_hidden * wide_size / (hidden * size)
    if kernels.quant_type == "per_1x128":  # padding would move rows out of their blocks
        if growth > 1 or weight.scale is None or block_scales(weight.scale) is None:
            return weight
    elif growth > _MOST_GROWTH:
        return weight
    if role.projection == "down":
        return ShuffledWeight.of(weight, wide_hidden, wide_size, interleaved=False)
    return ShuffledWeight.of(weight, 2 * wide_size, wide_hidden, interleaved=kernels.interleaved)
