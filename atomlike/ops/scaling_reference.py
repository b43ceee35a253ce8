"""What the ops of scaling_calls.py compute, in plain float32 torch."""

import torch

from atomlike.ops import calls


def mean_squares(call: calls.MeanSquares) -> None:
    call.out[:, 0] = call.q.float().square().sum(-1) / call.q_count
    call.out[:, 1] = call.k.float().square().sum(-1) / call.k_count


def norm_all_heads(call: calls.NormAllHeads) -> None:
    q_factor, k_factor = torch.rsqrt(call.mean_squares + call.eps).split(1, dim=-1)
    call.out.copy_(torch.cat((call.q * q_factor * call.q_weight, call.k * k_factor * call.k_weight), dim=-1))


def scale_by_position(call: calls.ScaleByPosition) -> None:
    periods = (call.positions[:, None] + call.offset) // call.period
    call.out.copy_(call.x * (1 + call.growth * periods.float().log1p()))
