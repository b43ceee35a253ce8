"""Projections and norms: weights with the op that applies them."""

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
        return ops.linear(x, self.weight, self.bias, dtype)


@dataclass(frozen=True)
class MergedLinearLayer:
    """Several projections of one input: one product, unless their formats differ."""

    products: tuple[tuple[LinearLayer, tuple[int, ...]], ...]  # each with the widths that it is split into

    def __call__(self, ops: Ops, x: Tensor) -> list[Tensor]:
        return [part for linear, widths in self.products for part in linear(ops, x).split(widths, -1)]


@dataclass(frozen=True)
class RMSNormLayer:
    weight: Tensor
    eps: float

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.weight, self.eps)
