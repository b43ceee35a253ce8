"""MiniMax-M2's norm of queries and keys. `RopeWrite` applies the usual one, which takes each head alone.

T is the step's number of tokens, and widths are this rank's.
"""

from dataclasses import dataclass, replace

from torch import Tensor

from atomlike.ops.calls import ProcessGroup
from atomlike.ops.ops import Ops


@dataclass(frozen=True, kw_only=True)
class AllHeadsNorm:
    """An RMSNorm over all query heads together, and another over all key heads."""

    q_weight: Tensor  # [num_heads * head_dim]
    k_weight: Tensor  # [num_kv_heads * head_dim]
    # How many features all ranks hold together. A KV head counts once for each rank that has a copy of it.
    q_count: int
    k_count: int
    eps: float
    tp_group: ProcessGroup | None

    def __call__(self, ops: Ops, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        """Takes and returns [T, num_heads * head_dim] and [T, num_kv_heads * head_dim]."""
        squares = ops.all_reduce(ops.mean_squares(q, k, self.q_count, self.k_count), self.tp_group)  # [T, 2]
        both = ops.norm_all_heads(q, k, squares, self.q_weight, self.k_weight, self.eps)
        return both[:, : q.shape[1]], both[:, q.shape[1] :]

    def of_keys(self, ops: Ops, k: Tensor) -> Tensor:
        """The keys stand in for the queries, which are not wanted."""
        return replace(self, q_weight=self.k_weight, q_count=self.k_count)(ops, k, k)[1]
