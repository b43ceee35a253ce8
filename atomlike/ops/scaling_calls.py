"""The ops that scale queries and keys by a factor for each row. calls.py has the conventions.

A norm over all heads is two ops, because tensor parallelism adds up the ranks' squares between them.
"""

from dataclasses import dataclass

from torch import Tensor

from atomlike.ops.call import Call


@dataclass(eq=False)
class MeanSquares(Call):
    """out[t] = (the sum of q[t]^2 / q_count, the sum of k[t]^2 / k_count)."""

    q: Tensor  # [T, num_heads * head_dim]
    k: Tensor  # [T, num_kv_heads * head_dim]
    q_count: int  # the features that all ranks have together
    k_count: int
    out: Tensor  # float32 [T, 2]


@dataclass(eq=False)
class NormAllHeads(Call):
    """RMSNorm of q and of k, by the mean squares that it is given. `out` has the two side by side."""

    q: Tensor
    k: Tensor
    mean_squares: Tensor  # float32 [T, 2]
    q_weight: Tensor
    k_weight: Tensor
    eps: float
    out: Tensor


@dataclass(eq=False)
class ScaleByPosition(Call):
    """out[t] = x[t] * (1 + growth * ln(1 + (positions[t] + offset) // period)), on [T, width]."""

    x: Tensor
    positions: Tensor
    growth: float
    period: int
    offset: int
    out: Tensor
