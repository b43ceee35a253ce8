"""Gated MLPs and mixtures of them. Each returns this rank's term of a sum over the TP ranks."""

from dataclasses import dataclass

import torch
from torch import Tensor

from atomlike.layers.linear import LinearLayer, MergedLinearLayer, RMSNormLayer
from atomlike.ops.calls import Activation, ProcessGroup, Routing
from atomlike.ops.ops import Ops


@dataclass(frozen=True)
class MLP:
    inputs: MergedLinearLayer  # gate, up, and perhaps one logit whose sigmoid scales the result
    activation: Activation
    down: LinearLayer

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        gate, up, *logit = self.inputs(ops, x)
        y = self.down(ops, ops.activate(gate, up, self.activation))
        return ops.activate(logit[0], y, Activation("sigmoid")) if logit else y


@dataclass(frozen=True, kw_only=True)
class Bottleneck:
    """Into and out of the narrower space that the experts of a latent MoE work in."""

    down: LinearLayer
    norm: RMSNormLayer | None
    up: LinearLayer  # takes only the `features` that are this rank's
    features: slice
    group: ProcessGroup | None

    def leave(self, ops: Ops, y: Tensor) -> Tensor:
        y = ops.all_reduce(y, self.group)
        if self.norm is not None:
            y = self.norm(ops, y)
        return self.up(ops, y[:, self.features])


@dataclass(frozen=True, kw_only=True)
class MoE:
    router: LinearLayer
    choice_bias: Tensor | None
    routing: Routing
    first: int  # the id of this rank's first expert
    gate_up: LinearLayer  # stacks, with a matrix and a bias for each expert
    down: LinearLayer
    activation: Activation
    bottleneck: Bottleneck | None
    shared: MLP | None

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        ids, weights = ops.select_experts(self.router(ops, x, torch.float32), self.routing, self.choice_bias)
        y = ops.fused_moe(
            x if self.bottleneck is None else self.bottleneck.down(ops, x),
            ids,
            weights,
            self.gate_up.weight,
            self.down.weight,
            self.activation,
            gate_up_bias=self.gate_up.bias,
            down_bias=self.down.bias,
            first=self.first,
        )
        if self.bottleneck is not None:
            y = self.bottleneck.leave(ops, y)
        return y if self.shared is None else ops.add(self.shared(ops, x), y)
