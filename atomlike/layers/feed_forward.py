"""Gated MLPs and mixtures of experts (MoE).

Each returns this rank's partial sum, which the decoder all-reduces. T is the step's number of tokens, and
intermediate sizes are this rank's share.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from atomlike.layers.linear import LinearLayer, MergedLinearLayer, RMSNormLayer
from atomlike.ops.calls import Activation, ProcessGroup, Routing
from atomlike.ops.ops import Ops

_BEST_SIGMOID = Routing(top_k=1, scoring="sigmoid", renormalize=False)


@dataclass(frozen=True)
class MLP:
    gate_up_proj: MergedLinearLayer  # may also give one logit, whose sigmoid scales the result
    activation: Activation
    down_proj: LinearLayer
    reads_token_ids: ClassVar[bool] = False

    def __call__(self, ops: Ops, x: Tensor, token_ids: Tensor | None = None) -> Tensor:
        """[T, hidden_size] -> [T, hidden_size]."""
        gate, up, *logit = self.gate_up_proj(ops, x)  # gate and up: [T, intermediate_size]; logit: [T, 1]
        out = self.down_proj(ops, ops.activate(gate, up, self.activation))
        return ops.activate(logit[0], out, Activation("sigmoid")) if logit else out


@dataclass(frozen=True, kw_only=True)
class LatentProjections:
    """The projections into and out of the narrower space in which the experts of a latent MoE work."""

    down_proj: LinearLayer  # hidden_size -> latent_size, whole on every rank
    norm: RMSNormLayer | None
    up_proj: LinearLayer  # row-parallel: it takes only this rank's `features` of the latent
    features: slice
    tp_group: ProcessGroup | None

    def to_hidden(self, ops: Ops, latent: Tensor) -> Tensor:
        """A partial sum [T, latent_size] -> a partial sum [T, hidden_size]."""
        latent = ops.all_reduce(latent, self.tp_group)
        if self.norm is not None:
            latent = self.norm(ops, latent)
        return self.up_proj(ops, latent[:, self.features])


@dataclass(frozen=True, kw_only=True)
class MoE:
    """`expert_dim` is the size of an expert's input and output: hidden_size, or else latent_size."""

    router: LinearLayer
    correction_bias: Tensor | None  # [num_experts]: added to the scores only to choose the experts
    expert_table: Tensor | None = None  # a `SelectExperts.table`, if each token id has fixed experts
    routing: Routing
    scales_input: bool  # with one expert a token: whether the sigmoid of its logit scales that expert's input
    first_expert: int  # the id of this rank's first expert
    gate_up_proj: LinearLayer  # [num_local_experts, 2 * intermediate_size, expert_dim]
    down_proj: LinearLayer  # [num_local_experts, expert_dim, intermediate_size]
    activation: Activation
    latent: LatentProjections | None
    shared_experts: MLP | None

    @property
    def reads_token_ids(self) -> bool:
        return self.expert_table is not None

    def __call__(self, ops: Ops, x: Tensor, token_ids: Tensor | None = None) -> Tensor:
        """[T, hidden_size] -> [T, hidden_size]."""
        logits = self.router(ops, x, torch.float32)  # [T, num_experts]
        topk_ids, topk_weights = ops.select_experts(  # both [T, top_k]
            logits,
            self.routing,
            self.correction_bias,
            self.expert_table,
            token_ids if self.reads_token_ids else None,
        )
        expert_input = x if self.latent is None else self.latent.down_proj(ops, x)  # [T, expert_dim]
        if self.scales_input:  # `routing` has given the only expert's output a weight of 1
            _, score = ops.select_experts(logits, _BEST_SIGMOID)  # [T, 1]
            expert_input = ops.activate(score, expert_input, Activation("product"))
        out = ops.fused_moe(  # [T, expert_dim]
            expert_input,
            topk_ids,
            topk_weights,
            self.gate_up_proj.weight,
            self.down_proj.weight,
            self.activation,
            gate_up_bias=self.gate_up_proj.bias,
            down_bias=self.down_proj.bias,
            first_expert=self.first_expert,
            num_experts=self.router.weight.n,
        )
        if self.latent is not None:
            out = self.latent.to_hidden(ops, out)  # [T, hidden_size]
        return out if self.shared_experts is None else ops.add(self.shared_experts(ops, x), out)
