"""The methods of `Ops` that touch no cache: norms, products, experts, sampling and collectives."""

from collections.abc import Sequence

import torch
from torch import Tensor

from atomlike.ops import calls
from atomlike.ops.backend import Dispatcher
from atomlike.ops.calls import Activation, HyperConnection, ProcessGroup, Routing
from atomlike.ops.weights import Weight


class StatelessOps(Dispatcher):
    def embed(
        self,
        ids: Tensor,
        weight: Weight,
        first: int = 0,
        scale: float = 1.0,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        out = self.empty(ids.shape[0], weight.k, dtype=dtype)
        self.run(calls.Embed(ids, weight, first, scale, out))
        return out

    def take(self, x: Tensor, rows: Tensor | None) -> Tensor:
        if rows is None:
            return x
        out = self.empty(rows.shape[0], x.shape[1], dtype=x.dtype)
        self.run(calls.Take(x, rows, out))
        return out

    def add(
        self, x: Tensor, residual: Tensor, scale: float = 1.0, dtype: torch.dtype | None = None
    ) -> Tensor:
        out = self.empty(*x.shape, dtype=dtype)
        self.run(calls.Add(x, residual, scale, out))
        return out

    def concat(self, left: Tensor, right: Tensor) -> Tensor:
        out = self.empty(*left.shape[:2], left.shape[2] + right.shape[2])
        self.run(calls.Concat(left, right, out))
        return out

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = self.empty(*x.shape)
        self.run(calls.RMSNorm(x, weight, eps, out))
        return out

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        out = self.empty(*x.shape)
        self.run(calls.LayerNorm(x, weight, bias, eps, out))
        return out

    def add_rms_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float, scale: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """Return the normalized sum and the sum itself.

        The sum is the residual stream, and stays in float32. Rounding it to 16 bits in every layer would
        double the error of the logprobs.
        """
        out, total = self.empty(*x.shape), self.empty(*x.shape, dtype=torch.float32)
        self.run(calls.AddRMSNorm(x, residual, scale, weight, eps, out, total))
        return out, total

    def linear(
        self, x: Tensor, weight: Weight, bias: Tensor | None = None, dtype: torch.dtype | None = None
    ) -> Tensor:
        out = self.empty(x.shape[0], weight.n, dtype=dtype)
        self.run(calls.Linear(x, weight, bias, out))
        return out

    def head_linear(self, x: Tensor, weight: Weight, out: Tensor | None = None) -> Tensor:
        out = self.empty(*x.shape[:2], weight.n) if out is None else out
        self.run(calls.HeadLinear(x, weight, out))
        return out

    def activate(self, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        out = self.empty(*up.shape)
        self.run(calls.Activate(gate, up, activation, out))
        return out

    def mean_squares(self, q: Tensor, k: Tensor, q_count: int, k_count: int) -> Tensor:
        out = self.empty(q.shape[0], 2, dtype=torch.float32)
        self.run(calls.MeanSquares(q, k, q_count, k_count, out))
        return out

    def norm_all_heads(
        self, q: Tensor, k: Tensor, mean_squares: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float
    ) -> Tensor:
        out = self.empty(q.shape[0], q.shape[1] + k.shape[1])
        self.run(calls.NormAllHeads(q, k, mean_squares, q_weight, k_weight, eps, out))
        return out

    def scale_by_position(
        self, x: Tensor, positions: Tensor, growth: float, period: int, offset: int
    ) -> Tensor:
        out = self.empty(*x.shape)
        self.run(calls.ScaleByPosition(x, positions, growth, period, offset, out))
        return out

    def angles(self, positions: Tensor, frequencies: Tensor, scale: float = 1.0) -> Tensor:
        out = self.empty(positions.shape[0], 2 * frequencies.shape[0], dtype=torch.float32)
        self.run(calls.Angles(positions, frequencies, scale, out))
        return out

    def select_experts(
        self,
        logits: Tensor,
        routing: Routing,
        bias: Tensor | None = None,
        table: Tensor | None = None,
        token_ids: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the chosen experts' ids and weights, both [T, top_k]."""
        ids = self.empty(logits.shape[0], routing.top_k, dtype=torch.int32)
        weights = self.empty(logits.shape[0], routing.top_k, dtype=torch.float32)
        self.run(calls.SelectExperts(logits, bias, routing, ids, weights, table, token_ids))
        return ids, weights

    def fused_moe(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        gate_up: Weight,
        down: Weight,
        activation: Activation,
        *,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        first_expert: int = 0,
        num_experts: int | None = None,
    ) -> Tensor:
        """Under expert parallelism, this rank's experts start at `first_expert`, of `num_experts` in all."""
        out = self.empty(x.shape[0], down.n)
        biases, shard = (gate_up_bias, down_bias), (first_expert, num_experts or len(down.data))
        self.run(calls.FusedMoE(x, ids, weights, gate_up, down, *biases, activation, *shard, out))
        return out

    def attention_residual(self, vectors: Sequence[Tensor], weight: Tensor, eps: float) -> Tensor:
        out = self.empty(*vectors[0].shape)
        self.run(calls.AttentionResidual(tuple(vectors), weight, eps, out))
        return out

    def mix_streams(
        self,
        streams: Tensor,
        added: tuple[Tensor, Tensor] | None,
        connection: HyperConnection,
        weight: Tensor,
        eps: float,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """`added` is a sublayer's output and its mixing. Return `out`, `total` and `next_mixing`."""
        (size, width), rows = connection.projection.shape, len(streams)
        out, total, count = self.empty(rows, len(weight)), self.empty(rows, width), width // len(weight)
        mixing = self.empty(rows, size - count, dtype=torch.float32) if size > count else None
        x, last_mixing = added or (None, None)
        self.run(calls.MixStreams(streams, x, last_mixing, *connection, weight, eps, out, total, mixing))
        return out, total, mixing

    def sample(self, logits: Tensor, settings: Tensor) -> Tensor:
        out = self.empty(logits.shape[0], dtype=torch.int32)
        self.run(calls.Sample(logits, settings, out))
        return out

    def log_sum_exp(self, logits: Tensor) -> Tensor:
        out = self.empty(logits.shape[0], dtype=torch.float32)
        self.run(calls.LogSumExp(logits, out))
        return out

    def all_reduce(self, x: Tensor, group: ProcessGroup | None) -> Tensor:
        if group is None or group.size == 1:
            return x
        out = self.empty(*x.shape, dtype=x.dtype)
        self.run(calls.AllReduce(x, group, out))
        return out

    def all_gather(self, x: Tensor, group: ProcessGroup | None) -> Tensor:
        if group is None or group.size == 1:
            return x.unsqueeze(1)
        out = self.empty(x.shape[0], group.size, *x.shape[1:], dtype=x.dtype)
        self.run(calls.AllGather(x, group, out))
        return out

    def all_to_all(self, x: Tensor, group: ProcessGroup) -> Tensor:
        out = self.empty(*x.shape, dtype=x.dtype)
        self.run(calls.AllToAll(x, group, out))
        return out
