"""Triton kernels for every op but the collectives.

A planner turns a call into launches from its shapes alone. Nothing is read back from the device, so a step
can be captured in a graph, and a call on the meta device can be compiled with no GPU.
"""

from collections.abc import Callable
from typing import Any

from atomlike.ops import calls
from atomlike.ops.ops import Backend
from atomlike.ops.triton import attention, conv, delta, experts, matmul, rope, rowwise, sampling
from atomlike.ops.triton.cards import Card, card_of
from atomlike.ops.triton.execute import execute
from atomlike.ops.triton.launch import Step

_PLANNERS: dict[type[calls.Call], Callable[[Any, Card], list[Step]]] = {
    calls.Embed: matmul.plan_embed,
    calls.Take: rowwise.plan_take,
    calls.Add: rowwise.plan_add,
    calls.Concat: rowwise.plan_concat,
    calls.RMSNorm: rowwise.plan_norm,
    calls.AddRMSNorm: rowwise.plan_add_norm,
    calls.Linear: matmul.plan_linear,
    calls.HeadLinear: matmul.plan_head_linear,
    calls.Activate: rowwise.plan_activate,
    calls.Angles: rope.plan_angles,
    calls.RopeWrite: rope.plan_rope_write,
    calls.Attend: attention.plan_attend,
    calls.MergeAttnStates: attention.plan_merge,
    calls.SelectExperts: experts.plan_route,
    calls.FusedMoE: experts.plan_experts,
    calls.CausalConv1d: conv.plan_conv,
    calls.GatedDeltaRule: delta.plan_delta,
    calls.AttentionResidual: rowwise.plan_mix,
    calls.Sample: sampling.plan_sample,
    calls.LogSumExp: sampling.plan_log_sum_exp,
}


def plan(call: calls.Call, card: Card) -> list[Step]:
    """The steps that compute `call`, in order. They hold their scratch memory. Outputs must be dense."""
    return _PLANNERS[type(call)](call, card) if len(getattr(call, call.writes[0])) else []


def run(call: calls.Call, card: Card | None = None) -> None:
    device = getattr(call, call.writes[0]).device
    execute(plan(call, card or card_of(device)), device)


TRITON = Backend("triton", dict.fromkeys(_PLANNERS, run))
