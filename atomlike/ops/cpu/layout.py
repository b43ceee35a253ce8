"""The layout that the CPU kernels read: panels of 16 outputs."""

from dataclasses import dataclass, fields

import torch
from torch import Tensor

from atomlike.ops.cpu.memory import Slabs
from atomlike.ops.weights import Weight

PANEL = 16  # output features that lie side by side


@dataclass(frozen=True, eq=False)
class PanelWeight(Weight):
    """Each tensor is [..., ceil(n / 16), columns, 16]."""

    packed: bool = True

    def copy_from(self, source: Weight) -> None:
        for target, values in zip(self.tensors, source.tensors, strict=True):
            _to_panels(values.to(target.dtype), target)

    def dense(self) -> Tensor:
        return Weight.dense(self.map(lambda panels: _from_panels(panels, self.n)))


class Packer:
    def __init__(self) -> None:
        self._slabs = Slabs()

    def __call__(self, weight: Weight) -> Weight:
        empty = weight.map(
            lambda rows: self._slabs.empty(
                (*rows.shape[:-2], -(-rows.shape[-2] // PANEL), rows.shape[-1], PANEL), rows.dtype
            )
        )
        packed = PanelWeight(**{each.name: getattr(empty, each.name) for each in fields(Weight)})
        packed.copy_from(weight)
        return packed


def _to_panels(rows: Tensor, panels: Tensor) -> None:
    if spare := -rows.shape[-2] % PANEL:
        rows = torch.cat((rows, rows.new_zeros(*rows.shape[:-2], spare, rows.shape[-1])), dim=-2)
    transposed = rows.unflatten(-2, (-1, PANEL)).transpose(-1, -2)
    if rows.dtype == torch.bfloat16:
        panels.unflatten(-1, (8, 2)).transpose(-1, -2).copy_(transposed.unflatten(-1, (2, 8)))
    else:
        panels.copy_(transposed)


def _from_panels(panels: Tensor, n: int) -> Tensor:
    if panels.dtype == torch.bfloat16:
        panels = panels.unflatten(-1, (8, 2)).transpose(-1, -2).flatten(-2)
    return panels.transpose(-1, -2).flatten(-3, -2)[..., :n, :]
