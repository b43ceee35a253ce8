"""Triton kernels for every op.

Each op has a function that turns a call into a list of launches, from its shapes alone. Nothing is read back
from the device, so a step can be captured in a graph, and a call on the meta device can be compiled with no
GPU.
"""

from collections.abc import Callable
from typing import Any

from atomlike.ops import calls
from atomlike.ops.backend import Backend
from atomlike.ops.triton import (
    attention,
    collectives,
    compression,
    conv,
    delta,
    expanded,
    experts,
    hyper_connections,
    matmul,
    merge,
    rope,
    rowwise,
    sampling,
    scaling,
    top_k,
)
from atomlike.ops.triton.cards import CardConfig, card_of
from atomlike.ops.triton.execute import execute
from atomlike.ops.triton.launch import Launchable

_LAUNCH_BUILDERS: dict[type[calls.Call], Callable[[Any, CardConfig], list[Launchable]]] = {
    calls.Embed: matmul.embed_launches,
    calls.Take: rowwise.take_launches,
    calls.Add: rowwise.add_launches,
    calls.Concat: rowwise.concat_launches,
    calls.RMSNorm: rowwise.norm_launches,
    calls.AddRMSNorm: rowwise.add_norm_launches,
    calls.LayerNorm: rowwise.layer_norm_launches,
    calls.Linear: matmul.linear_launches,
    calls.HeadLinear: matmul.head_linear_launches,
    calls.Activate: rowwise.activate_launches,
    calls.MeanSquares: scaling.mean_squares_launches,
    calls.NormAllHeads: scaling.norm_all_heads_launches,
    calls.ScaleByPosition: scaling.scale_by_position_launches,
    calls.Angles: rope.angles_launches,
    calls.RopeWrite: rope.rope_write_launches,
    calls.Rotate: rope.rotate_launches,
    calls.Compress: compression.compress_launches,
    calls.Attend: attention.attend_launches,
    calls.AttendExpanded: expanded.attend_expanded_launches,
    calls.SelectEntries: top_k.select_launches,
    calls.JoinSelections: top_k.join_launches,
    calls.AttendSelected: attention.attend_selected_launches,
    calls.MergeAttnStates: merge.merge_launches,
    calls.SelectExperts: experts.route_launches,
    calls.FusedMoE: experts.experts_launches,
    calls.CausalConv1d: conv.conv_launches,
    calls.GatedDeltaRule: delta.delta_launches,
    calls.AttentionResidual: rowwise.mix_launches,
    calls.MixStreams: hyper_connections.mix_streams_launches,
    calls.Sample: sampling.sample_launches,
    calls.LogSumExp: sampling.log_sum_exp_launches,
    **dict.fromkeys(calls.COLLECTIVES, collectives.collective_launches),
}


def launches_for(call: calls.Call, card: CardConfig) -> list[Launchable]:
    """The launches that compute `call`, in order. They own their scratch memory. Outputs must be dense."""
    return _LAUNCH_BUILDERS[type(call)](call, card) if call.num_rows else []


def run(call: calls.Call, card: CardConfig | None = None) -> None:
    device = getattr(call, call.writes[0]).device
    execute(launches_for(call, card or card_of(device)), device)


def _accepts(call: calls.Call) -> bool:
    return not isinstance(call, calls.Collective) or collectives.takes(call)


TRITON = Backend("triton", dict.fromkeys(_LAUNCH_BUILDERS, run), _accepts, connect=collectives.connect)
