"""Weight matrices, quantized or not, in the checkpoint's order or packed for the CPU kernels."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

PANEL = 16  # output features that lie side by side in a packed weight
MXFP4_GROUP = 32
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@dataclass(frozen=True, eq=False)
class Weight:
    """A matrix [n, k], or a stack [experts or heads, n, k]. `data`'s type says the format:

    float32, bfloat16, float16: plain values, and no scale.
    int8, float8_e4m3fn: w[i, j] = data[i, j] * scale[i, j // group], with a float32 scale.
    uint8 (MXFP4): data is [n, k / 2], the even j in the low four bits; scale is E8M0 bytes; group is 32.

    Scales are always per output row, so that rows can be cut, joined and permuted freely.
    When `packed`, data and scale are [..., ceil(n / 16), columns, 16]; see `to_panels`.
    """

    data: Tensor
    n: int
    k: int
    scale: Tensor | None = None
    group: int = 0
    packed: bool = False

    @staticmethod
    def plain(data: Tensor) -> "Weight":
        return Weight(data, data.shape[-2], data.shape[-1])

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (self.data,) if self.scale is None else (self.data, self.scale)

    def copy_from(self, source: "Weight") -> None:
        """Overwrite the values with those of a weight of the same shape and format, which is not packed."""
        for target, values in zip(self.tensors, source.tensors, strict=True):
            if self.packed:
                to_panels(values.to(target.dtype), target)
            else:
                target.copy_(values)

    def select(self, index: int) -> "Weight":
        """One matrix of a stack."""
        return replace(self, data=self.data[index], scale=None if self.scale is None else self.scale[index])

    def dense(self) -> Tensor:
        """The values as float32 [..., n, k]."""
        data, scale = self.data, self.scale
        if self.packed:
            data = from_panels(data, self.n)
            scale = None if scale is None else from_panels(scale, self.n)
        if scale is None:
            return data.float()
        if data.dtype == torch.uint8:
            codes = torch.stack((data & 15, data >> 4), dim=-1).flatten(-2).long()
            data = torch.tensor([*_E2M1, *(-value for value in _E2M1)], device=data.device)[codes]
            scale = torch.exp2(scale.float() - 127)
        return data.float() * scale.repeat_interleave(self.group, dim=-1)[..., : self.k]


def quantize(values: Tensor, dtype: torch.dtype, group: int) -> Weight:
    """Round [..., n, k] to int8 or float8_e4m3fn, with one scale for each `group` inputs of a row."""
    n, k = values.shape[-2:]
    groups = torch.nn.functional.pad(values.float(), (0, -k % group)).unflatten(-1, (-1, group))
    largest = 127.0 if dtype == torch.int8 else torch.finfo(dtype).max
    scale = groups.abs().amax(-1).div_(largest).clamp_(min=torch.finfo(torch.float32).tiny)
    scaled = (groups / scale[..., None]).clamp_(-largest, largest).flatten(-2)[..., :k]
    data = (scaled.round_() if dtype == torch.int8 else scaled).to(dtype).contiguous()
    return Weight(data, n, k, scale, group)


def to_panels(rows: Tensor, panels: Tensor) -> None:
    """Copy [..., n, columns] into [..., ceil(n / 16), columns, 16].

    A panel is 16 rows, transposed so that each fills one SIMD lane. In bfloat16 the lanes are interleaved
    (0, 8, 1, 9, ...), so that a shift widens the first eight to float32 and a mask widens the rest.
    """
    if spare := -rows.shape[-2] % PANEL:
        rows = torch.cat((rows, rows.new_zeros(*rows.shape[:-2], spare, rows.shape[-1])), dim=-2)
    transposed = rows.unflatten(-2, (-1, PANEL)).transpose(-1, -2)
    if rows.dtype == torch.bfloat16:
        panels.unflatten(-1, (8, 2)).transpose(-1, -2).copy_(transposed.unflatten(-1, (2, 8)))
    else:
        panels.copy_(transposed)


def from_panels(panels: Tensor, n: int) -> Tensor:
    if panels.dtype == torch.bfloat16:
        panels = panels.unflatten(-1, (8, 2)).transpose(-1, -2).flatten(-2)
    return panels.transpose(-1, -2).flatten(-3, -2)[..., :n, :]
