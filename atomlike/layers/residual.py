"""The residual stream of one step. Sublayers `read` their input from it and `add` their output to it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from atomlike.layers.linear import RMSNormLayer
from atomlike.ops.ops import Ops


@dataclass(frozen=True)
class Tap:
    """A place where the stream is read. The last two fields are for attention residuals."""

    norm: RMSNormLayer
    scorer: Tensor | None = None
    banks: bool = False  # whether a new block starts here


class Stream:
    """A plain running sum. Each addition waits for the next norm, which does both in one op."""

    dtype: ClassVar[torch.dtype | None] = torch.float32  # of the sums; `Ops.add_norm` gives the reason

    def __init__(self, ops: Ops, tensors: Sequence[Tensor], scale: float) -> None:
        self.ops, self.scale = ops, scale
        self.tensors = list(
            tensors
        )  # the sum, then any addition that waits; a pipeline stage passes these on

    def read(self, tap: Tap) -> Tensor:
        if len(self.tensors) == 1:
            return tap.norm(self.ops, self.tensors[0])
        total, waiting = self.tensors
        x, total = self.ops.add_rms_norm(waiting, total, tap.norm.weight, tap.norm.eps, self.scale)
        self.tensors = [total]
        return x

    def add(self, x: Tensor) -> None:
        self.tensors.append(x)

    def take(self, rows: Tensor | None) -> None:
        self.tensors = [self.ops.take(tensor, rows) for tensor in self.tensors]


class BankedStream(Stream):
    """Attention residuals: `tensors` has one sum per block of layers, and a read attends over them."""

    dtype = None  # the activations' type, because there are many sums to keep and to send between stages
    starts_block = False

    def read(self, tap: Tap) -> Tensor:
        self.starts_block = tap.banks
        x = (
            self.tensors[0]
            if tap.scorer is None
            else self.ops.attention_residual(self.tensors, tap.scorer, tap.norm.eps)
        )
        return tap.norm(self.ops, x)

    def add(self, x: Tensor) -> None:
        self.tensors.append(x if self.starts_block else self.ops.add(x, self.tensors.pop()))
