"""AITER's norm, gated SiLU, attention-residual mix and routing."""

import torch

from atomlike.ops import calls
from atomlike.ops.aiter.shared import HALVES, aligned, find, narrowed, once_per_tensor

_WIDEST_NORM = 8192
_MOST_CHOICES = 32  # `topk_gating` keeps each in a lane of one wave
_ones = once_per_tensor(torch.ones_like)


def takes_norm(call: calls.RMSNorm) -> bool:
    x = call.x
    return x.dim() == 2 and x.dtype in HALVES and x.shape[1] <= _WIDEST_NORM and aligned(x)


def norm(call: calls.RMSNorm) -> None:
    find("rmsnorm")(call.out, call.x, narrowed(call.weight, call.x.dtype), call.eps)


def takes_activate(call: calls.Activate) -> bool:
    """The gate and up halves must be one dense [T, 2 * width] array."""
    gate, up, intermediate_size = call.gate, call.up, call.up.shape[-1]
    joined = (
        gate.stride() == up.stride() == (2 * intermediate_size, 1)
        and up.data_ptr() == gate.data_ptr() + intermediate_size * up.itemsize
    )
    return (
        call.activation.kind in ("silu", "clamped_silu") and up.dtype in HALVES and joined and aligned(gate)
    )


def activate(call: calls.Activate) -> None:
    num_tokens, intermediate_size = call.up.shape
    both = call.gate.as_strided((num_tokens, 2 * intermediate_size), (2 * intermediate_size, 1))
    find("silu_and_mul")(call.out, both, call.activation.b if call.activation.kind == "clamped_silu" else 0.0)


def takes_mix(call: calls.AttentionResidual) -> bool:
    dense = all(x.is_contiguous() and aligned(x) for x in call.vectors)
    return dense and call.out.dtype in HALVES and call.out.shape[1] % 16 == 0


def mix(call: calls.AttentionResidual) -> None:
    mixed = find("ops.triton.fusions.attn_res.attn_res_fwd")
    call.out.copy_(mixed(call.weight, call.vectors, _ones(call.weight), rms_eps=call.eps))


def takes_route(call: calls.SelectExperts) -> bool:
    routing = call.routing
    if call.table is not None:
        return False
    if routing.scoring == "sqrtsoftplus":
        return routing.groups == 1 and routing.top_k <= _MOST_CHOICES
    if routing.scoring == "softmax":
        return call.bias is None and routing.groups == 1 and routing.scale == 1
    return call.bias is not None and routing.renormalize and routing.groups in (1, 2, 4, 8)


def route(call: calls.SelectExperts) -> None:
    # The ids must be valid even for a broken row, and AITER does not promise that.
    logits, routing = call.logits.nan_to_num(0, 0, 0).contiguous(), call.routing
    if routing.scoring == "sqrtsoftplus":
        find("topk_gating")(
            call.weights, call.ids, logits, call.bias, routing.renormalize, routing.scale, "sqrtsoftplus"
        )
    elif call.bias is None:
        find("topk_softmax")(call.weights, call.ids, torch.empty_like(call.ids), logits, routing.renormalize)
    else:
        find("biased_grouped_topk")(
            logits, call.bias, call.weights, call.ids, routing.groups, routing.top_groups, True, routing.scale
        )
