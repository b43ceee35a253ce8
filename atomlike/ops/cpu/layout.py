"""The layout that the CPU kernels read: panels of 16 outputs, each of which fills one SIMD lane.

Every tensor with a row for each output becomes [..., ceil(n / 16), columns, 16]. The encoding says what a
column of the data holds for each of its outputs:

    float32, float16, int8, fp8   one value
    bfloat16                      32 bits with two values
    uint8                         32 bits with four codes, each 128 more than its int8
    uint4, fp4                    32 bits with eight codes
    packed12                      bytes: csrc/packed12.h describes them
"""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from atomlike.ops import calls
from atomlike.ops.cpu import CpuBackend
from atomlike.ops.cpu.memory import Slabs, reserve
from atomlike.ops.cpu.numa import NumaPlacement
from atomlike.ops.formats import BFLOAT16, INT4, INT4_COMPACT, INT8, MXFP4, NVFP4, as_bytes
from atomlike.ops.weights import Weight

PANEL = 16
# By the weights' bits: the most activations that share a scale, which is `Dot::kGroup` in the kernels. The
# codes are padded to a multiple of it.
INPUT_GROUPS = {4: 32, 8: 64}
# Any other format's encoding has the format's name.
_ENCODINGS = {INT4: "uint4", INT4_COMPACT: "uint4", MXFP4: "fp4", NVFP4: "fp4"}
_IN_WORDS = ("bfloat16", "uint8", "uint4", "fp4")
# A block of packed12 has four columns in 96 bytes, and an escape has the high bytes of one block.
_BLOCK_COLUMNS, _BLOCK_BYTES, _ESCAPE_BYTES = 4, 96, 64
_ESCAPED = -1  # the first word of a block that has an escape; the second is the escape's index
_SAMPLED_VALUES = 1 << 16
_BLOCKS_AT_ONCE = 1 << 14

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False, kw_only=True)
class PanelWeight(Weight):
    backend: CpuBackend
    encoding: str
    inputs: str  # what the kernels round the activations to: float32 (not at all), bfloat16 or int8
    input_group: int  # for int8 inputs: how many share a scale

    def copy_from(self, source: Weight) -> None:
        for name, values in source.named_tensors.items():
            target = getattr(self, name)
            if name == "data":
                self._copy_data(values.to(self.format.dtype))
            elif name == "g_idx":
                target.copy_(values)
            else:
                _to_panels(values.to(target.dtype), target)

    def _copy_data(self, data: Tensor) -> None:
        if self.encoding in _IN_WORDS:
            codes = as_bytes(data) ^ 128 if self.encoding == "uint8" else as_bytes(data)
            spare = 4 * self.data.shape[-2] - codes.shape[-1]
            if spare or codes.storage_offset() % 4:  # the copy is aligned, as a view of words must be
                codes = F.pad(codes, (0, spare))
            data = codes.view(torch.int32)
        _to_panels(data, self.data)

    def dense(self) -> Tensor:
        if self.data.dim() == 4:
            return torch.stack([self.select(index).dense() for index in range(len(self.data))])
        out = torch.empty(self.n, self.k)
        self.backend.thread_pool.run_one(calls.Embed(torch.arange(self.n).int(), self, 0, 1.0, out))
        return out


@dataclass(frozen=True, eq=False, kw_only=True)
class Packed12Weight(PanelWeight):
    """`escapes` has room for every block, so that any update fits. Only the pages in use take memory."""

    high_bytes: Tensor  # uint8 [16]
    escapes: Tensor  # uint8
    num_escapes: Tensor  # int32 [1]

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.data, self.escapes

    def contents(self) -> Iterator[Tensor]:
        """Threads number the escapes in any order, so this gives them in their blocks' order, unnumbered."""
        yield self.high_bytes
        escapes = self.escapes.view(-1, _ESCAPE_BYTES)
        for blocks in self.data.view(-1, _BLOCK_BYTES).view(torch.int32).split(_BLOCKS_AT_ONCE):
            unnumbered, escaped = blocks.clone(), (blocks[:, 0] == _ESCAPED).nonzero()[:, 0]
            unnumbered[escaped, 1] = 0
            yield unnumbered
            yield escapes[blocks[escaped, 1]]

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + int(self.num_escapes) * _ESCAPE_BYTES

    def copy_from(self, source: Weight) -> None:
        values = source.data.to(torch.bfloat16).contiguous().view(-1, self.n, self.k)
        self.high_bytes.copy_(_commonest_high_bytes(values))
        self.num_escapes.zero_()
        for matrix, out in zip(values, self.data.view(len(values), *self.data.shape[-3:]), strict=True):
            job = _Pack12(matrix, self.high_bytes, self.escapes, self.num_escapes, out)
            self.backend.thread_pool.run_one(job)


@dataclass(eq=False)
class _Pack12:
    name: ClassVar = "pack12"
    writes: ClassVar = ("out",)
    values: Tensor
    high_bytes: Tensor
    escapes: Tensor
    num_escapes: Tensor
    out: Tensor


class Packer:
    """Copies weights into panels, and so chooses the kernels that will multiply by them."""

    def __init__(
        self,
        backend: CpuBackend,
        pack_bf16: bool = True,
        activation_dtype: str = "float32",
        placement: NumaPlacement | None = None,
    ) -> None:
        self._backend, self._slabs, self._placement = backend, Slabs(), placement
        self._pack_bf16 = pack_bf16 and backend.native.has_fast_look_up
        self._bf16_inputs = activation_dtype == "bfloat16" and backend.native.has_bf16_dot
        if activation_dtype == "bfloat16" and not self._bf16_inputs:
            logger.warning("--activation-dtype bfloat16 needs AVX-512 BF16, so activations stay float32")

    def __call__(self, weight: Weight) -> Weight:
        inputs, input_group = self._inputs(weight)
        encoding = _ENCODINGS.get(weight.format, weight.format.name)
        if weight.format is INT8 and inputs == "int8":
            encoding = "uint8"
        elif weight.format is BFLOAT16 and self._pack_bf16:
            encoding = "packed12"
        parts: dict[str, Any] = {each.name: getattr(weight, each.name) for each in fields(Weight)}
        parts |= {name: self._room_for(name, weight, encoding) for name in weight.named_tensors}
        parts |= {
            "backend": self._backend,
            "encoding": encoding,
            "inputs": inputs,
            "input_group": input_group,
        }
        packed = _with_escapes(parts) if encoding == "packed12" else PanelWeight(**parts)
        packed.copy_from(weight)
        return packed

    def _inputs(self, weight: Weight) -> tuple[str, int]:
        if weight.int8_inputs and weight.g_idx is None:
            most = INPUT_GROUPS[weight.format.bits]
            size = most if weight.group >= weight.k else math.gcd(weight.group, most)
            if size % 8 == 0:  # only an unusual cut between ranks leaves smaller groups
                return "int8", size
        return "bfloat16" if weight.format is BFLOAT16 and self._bf16_inputs else "float32", 0

    def _room_for(self, name: str, weight: Weight, encoding: str) -> Tensor:
        rows = getattr(weight, name)
        if name == "g_idx":
            return self._slabs.empty(rows.shape, rows.dtype)
        columns, dtype = rows.shape[-1], rows.dtype
        if name == "data" and encoding == "packed12":
            columns, dtype = -(-weight.k // _BLOCK_COLUMNS) * _BLOCK_BYTES // PANEL, torch.uint8
        elif name == "data" and encoding in _IN_WORDS:
            k = weight.k + -weight.k % (INPUT_GROUPS[weight.format.bits] if weight.int8_inputs else 1)
            columns, dtype = -(-k * weight.format.bits // 32), torch.int32
        panels = self._slabs.empty((*rows.shape[:-2], -(-weight.n // PANEL), columns, PANEL), dtype)
        if self._placement:
            self._placement.place(panels)
        return panels


def _with_escapes(parts: dict[str, Any]) -> Packed12Weight:
    return Packed12Weight(
        **parts,
        high_bytes=torch.empty(16, dtype=torch.uint8),
        escapes=reserve(parts["data"].nbytes // _BLOCK_BYTES * _ESCAPE_BYTES, huge_pages=False),
        num_escapes=torch.zeros(1, dtype=torch.int32),
    )


def _commonest_high_bytes(values: Tensor) -> Tensor:
    """This reads only a sample, because a poor choice costs escapes and changes no value."""
    rows = values.view(-1, values.shape[-1])
    sample = rows[:: max(1, rows.numel() // _SAMPLED_VALUES)].view(torch.uint8)[:, 1::2]
    return torch.bincount(sample.flatten(), minlength=256).topk(16).indices


def _to_panels(rows: Tensor, panels: Tensor) -> None:
    if spare := -rows.shape[-2] % PANEL:
        rows = torch.cat((rows, rows.new_zeros(*rows.shape[:-2], spare, rows.shape[-1])), dim=-2)
    panels.copy_(rows.unflatten(-2, (-1, PANEL)).transpose(-1, -2))
