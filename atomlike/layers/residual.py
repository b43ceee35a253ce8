"""The residual stream of one step. A sublayer `read`s its input from it, and `add`s its output to it.

A tensor here is [T, hidden_size] unless it says otherwise, where T is the step's number of tokens.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from atomlike.layers.linear import RMSNormLayer
from atomlike.ops.calls import HyperConnection
from atomlike.ops.ops import Ops


@dataclass(frozen=True)
class PreNorm:
    """The norm in front of a sublayer or of the LM head. The other fields are for special streams."""

    norm: RMSNormLayer
    attn_res_weight: Tensor | None = None  # [hidden_size]: scores each block's sum
    starts_block: bool = False  # whether this sublayer's output begins a new block's sum
    connection: HyperConnection | None = None


class ResidualStream:
    """The usual running sum. An addition is deferred to the next norm, so that one fused op does both."""

    dtype: ClassVar[torch.dtype | None] = torch.float32  # of the sum; `Ops.add_rms_norm` says why

    def __init__(self, ops: Ops, tensors: Sequence[Tensor], residual_scale: float) -> None:
        self.ops, self.residual_scale = ops, residual_scale
        # The sum, followed by the deferred addition if there is one. Pipeline stages pass these on.
        self.tensors = list(tensors)

    def read(self, pre_norm: PreNorm) -> Tensor:
        """Returns the normalized sum."""
        norm = pre_norm.norm
        if len(self.tensors) == 1:
            return norm(self.ops, self.tensors[0])
        residual, deferred = self.tensors
        x, residual = self.ops.add_rms_norm(deferred, residual, norm.weight, norm.eps, self.residual_scale)
        self.tensors = [residual]
        return x

    def add(self, x: Tensor) -> None:
        self.tensors.append(x)

    def running_sum(self) -> Tensor:
        """The sum as it stands, in the activations' dtype. The stream itself does not change."""
        residual, *deferred = self.tensors
        if deferred:
            return self.ops.add(deferred[0], residual, self.residual_scale)
        return self.ops.add(residual, residual, scale=0.0)  # this only converts it

    def final_state(self, normalized: Tensor) -> Tensor:
        """What an MTP layer reads, once the final norm has given `normalized`."""
        return normalized

    def keep_rows(self, indices: Tensor | None) -> None:
        """Reduces every tensor to these rows. None keeps all rows."""
        self.tensors = [self.ops.take(tensor, indices) for tensor in self.tensors]


class AttentionResidualStream(ResidualStream):
    """Kimi-K3's attention residuals: `tensors` holds the embedding and one sum for each block of layers.

    A sublayer's input is a softmax-weighted average of those tensors, with weights of its own for each token.
    """

    dtype = None  # the activations' dtype, because there are many sums to keep and to send between stages
    starts_block = False

    def read(self, pre_norm: PreNorm) -> Tensor:
        self.starts_block = pre_norm.starts_block
        norm, weight = pre_norm.norm, pre_norm.attn_res_weight
        x = self.tensors[0] if weight is None else self.ops.attention_residual(self.tensors, weight, norm.eps)
        return norm(self.ops, x)

    def add(self, x: Tensor) -> None:
        self.tensors.append(x if self.starts_block else self.ops.add(x, self.tensors.pop()))

    def running_sum(self) -> Tensor:
        """The current block's sum, without the earlier blocks."""
        return self.tensors[-1]


class HyperConnectedStream(ResidualStream):
    """DeepSeek-V4's hyper-connections. The residual is n streams, which begin as copies of the embedding.

    `tensors` holds the streams, [T, n * hidden_size], then the weights by which the running sublayer mixes
    them, and then its deferred output. One fused op finishes that sublayer and makes the next one's input.
    """

    dtype = None  # the activations' dtype, as in DeepSeek's own code

    def read(self, pre_norm: PreNorm) -> Tensor:
        self._last_read = pre_norm
        x, streams, mixing = self._mix(pre_norm)
        self.tensors = [streams] if mixing is None else [streams, mixing]
        return x

    def running_sum(self) -> Tensor:
        """The streams as they stand. After the final norm has read them, this costs nothing."""
        return self.tensors[0] if len(self.tensors) == 1 else self._mix(self._last_read)[1]

    def final_state(self, normalized: Tensor) -> Tensor:
        return self.running_sum()

    def _mix(self, pre_norm: PreNorm) -> tuple[Tensor, Tensor, Tensor | None]:
        assert pre_norm.connection is not None
        streams, *rest = self.tensors
        added = (rest[1], rest[0]) if rest else None
        return self.ops.mix_streams(
            streams, added, pre_norm.connection, pre_norm.norm.weight, pre_norm.norm.eps
        )
