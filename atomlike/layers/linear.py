"""Projections and norms. Each holds its weights, and calls the op that applies them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from atomlike.ops.ops import Ops
from atomlike.ops.weights import Weight


@dataclass(frozen=True)
class LinearLayer:
    weight: Weight
    bias: Tensor | None = None

    def __call__(self, ops: Ops, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """[T, in_features] -> [T, out_features], in `dtype` or else in the activations' dtype."""
        return ops.linear(x, self.weight, self.bias, dtype)


@dataclass(frozen=True)
class MergedLinearLayer:
    """Several projections of one input. Neighbours whose weights have the same format share one matmul."""

    matmuls: tuple[
        tuple[LinearLayer, tuple[int, ...]], ...
    ]  # each with the sizes that its output splits into

    def __call__(self, ops: Ops, x: Tensor, first: int = 0) -> list[Tensor]:
        """[T, in_features] -> one [T, out_features] view for each projection, from the `first` on."""
        parts: list[Tensor] = []
        for linear, sizes in self.matmuls:
            if first < len(sizes):
                parts += linear(ops, x).split(sizes, -1)[max(first, 0) :]
            first -= len(sizes)
        return parts


@dataclass(frozen=True)
class RMSNormLayer:
    weight: Tensor
    eps: float

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        """Normalizes the last axis, and keeps the shape."""
        return ops.rms_norm(x, self.weight, self.eps)
