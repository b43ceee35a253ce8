"""Weight matrices, quantized or not. A back end that wants a layout of its own subclasses `Weight`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import torch
from torch import Tensor

from atomlike.ops.formats import INT8, PLAIN_FORMATS, WeightFormat, decode_scales
from atomlike.ops.rounding import InputFormat, Rounding

# The tensors that have a row for each output, so that outputs can be cut, joined and permuted freely.
ROW_TENSORS = ("data", "scale", "zeros", "row_scale")
# Up to this many rows, a GPU's product is bound by reading the weight, so rounding its inputs gains nothing.
FEW_ROWS = 64
FP8_BLOCK = 128


@dataclass(frozen=True)
class ExpertRole:
    """What a stack of experts is used for, which decides the layout that suits it."""

    projection: Literal["gate_up", "down"]
    activation: tuple[str, float, float]  # the fields of `calls.Activation`
    has_bias: bool
    is_shard: bool  # whether other ranks have other experts


@dataclass(frozen=True, eq=False)
class Weight:
    """A matrix [n, k], or a stack [experts or heads, n, k], in which case every tensor has that axis first.

    With g = j // group, or g = g_idx[j] if there is a `g_idx`, a quantized weight's values are:

        w[i, j] = (code[i, j] - zeros[i, g]) * (scale[i, g] * row_scale[i])
    """

    format: WeightFormat
    data: Tensor  # [n, k / format.values_per_item]
    n: int
    k: int
    scale: Tensor | None = None  # [n, groups], in one of `format.scale_dtypes`
    group: int = 0
    zeros: Tensor | None = None  # INT4: uint8 [n, groups]; if it is None, the format gives them
    row_scale: Tensor | None = None  # NVFP4: float32 [n, 1]
    g_idx: Tensor | None = None  # INT4 in GPTQ's activation order: int32 [k]
    int8_inputs: bool = False  # whether a back end may round the activations to 8 bits, and multiply integers
    input_format: InputFormat | None = None  # FP8 and MXFP4: what `Linear` and `FusedMoE` round inputs to
    role: ExpertRole | None = None

    @staticmethod
    def plain(data: Tensor) -> "Weight":
        return Weight(PLAIN_FORMATS[data.dtype], data, data.shape[-2], data.shape[-1])

    @property
    def named_tensors(self) -> dict[str, Tensor]:
        return {name: each for name in (*ROW_TENSORS, "g_idx") if (each := getattr(self, name)) is not None}

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(self.named_tensors.values())

    def contents(self) -> Iterator[Tensor]:
        """Tensors that determine the values, and whose bytes are the same each time they are loaded."""
        return iter(self.tensors)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    @property
    def unrounded_rows(self) -> int:
        """A step of up to this many rows ignores `input_format`. It thus computes what mono does."""
        return FEW_ROWS

    @property
    def gate_run(self) -> int:
        """In a gate and up projection, how many gate rows are stored together, before as many up rows."""
        return self.n // 2

    def rounding(self, num_tokens: int) -> Rounding | None:
        """How a step of this many rows rounds the inputs. They are grouped as the weights are."""
        if self.input_format is None or num_tokens <= self.unrounded_rows:
            return None
        if self.input_format == "fp8" and self.group != FP8_BLOCK and self.group < self.k:
            return None
        return Rounding(self.input_format, self.group)

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        """This weight with `change` applied to each of its tensors."""
        changed: dict[str, Any] = {name: change(tensor) for name, tensor in self.named_tensors.items()}
        return replace(self, **changed)

    def map_rows(self, change: Callable[[Tensor], Tensor]) -> Self:
        """This weight with `change` applied to each tensor that has a row for each output."""
        changed: dict[str, Any] = {
            name: change(tensor) for name, tensor in self.named_tensors.items() if name in ROW_TENSORS
        }
        return replace(self, n=changed["data"].shape[-2], **changed)

    def select(self, index: int) -> Self:
        """One matrix of a stack."""
        return self.map(lambda tensor: tensor[index])

    def copy_from(self, source: "Weight") -> None:
        """Overwrite the values with those of a weight of the same shape and format, in this base layout."""
        for target, values in zip(self.tensors, source.tensors, strict=True):
            target.copy_(values)

    def dense(self) -> Tensor:
        """The values as float32 [..., n, k]."""
        values = self.format.decode(self.data)
        if self.scale is None:
            return values
        scale = decode_scales(self.scale)
        if self.row_scale is not None:
            scale = scale * self.row_scale
        zeros = self.zeros
        if self.format.zero_mask:
            zeros = self.format.zero + (self.scale.view(torch.int16) & self.format.zero_mask)
        values = values - (self.format.zero if zeros is None else self._by_input(zeros))
        return values * self._by_input(scale)

    def _by_input(self, by_group: Tensor) -> Tensor:
        """[..., n, groups] -> [..., n, k]."""
        if self.g_idx is None:
            return by_group.repeat_interleave(self.group, dim=-1)[..., : self.k]
        return by_group.take_along_dim(self.g_idx.long().unsqueeze(-2), dim=-1)


def quantize(values: Tensor, format: WeightFormat, group: int) -> Weight:
    """Round [..., n, k] to INT8 or FP8. Each `group` inputs of a row get a scale from their largest value."""
    n, k = values.shape[-2:]
    groups = torch.nn.functional.pad(values.float(), (0, -k % group)).unflatten(-1, (-1, group))
    largest = 127.0 if format is INT8 else torch.finfo(format.dtype).max
    scale = groups.abs().amax(-1).div_(largest).clamp_(min=torch.finfo(torch.float32).tiny)
    scaled = (groups / scale[..., None]).clamp_(-largest, largest).flatten(-2)[..., :k]
    data = (scaled.round_() if format is INT8 else scaled).to(format.dtype).contiguous()
    return Weight(format, data, n, k, scale, group)
