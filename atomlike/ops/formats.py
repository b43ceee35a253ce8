"""The number formats that a weight matrix can have. A new format is one row of the table at the end."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


@dataclass(frozen=True, eq=False)
class WeightFormat:
    name: str
    dtype: torch.dtype  # of the data. With 4 bits a byte holds two inputs, the even one in its low half.
    bits: int
    # How a code is read: as a number of `dtype`, as an unsigned integer, or as an E2M1 float.
    codes: Literal["native", "unsigned", "e2m1"] = "native"
    # The types that the scales may have; none if there are no scales. A uint8 scale is an E8M0 exponent.
    scale_dtypes: tuple[torch.dtype, ...] = ()
    group: int = 0  # how many inputs share a scale, if the format fixes that
    zero: int = 0  # the code that stands for 0 in a weight that has no zero points of its own
    zero_mask: int = 0  # the bits of a 16-bit scale that are added to `zero`, and still count in the scale

    @property
    def is_quantized(self) -> bool:
        return bool(self.scale_dtypes)

    @property
    def values_per_item(self) -> int:
        return 8 * self.dtype.itemsize // self.bits

    def decode(self, data: Tensor) -> Tensor:
        """[..., items] -> float32 [..., values], before any zero point or scale is applied."""
        if self.codes == "native":
            return data.float()
        codes = unpack_nibbles(data)
        if self.codes == "unsigned":
            return codes.float()
        return torch.tensor([*_E2M1, *(-value for value in _E2M1)], device=data.device)[codes.long()]

    def __repr__(self) -> str:
        return self.name


def unpack_nibbles(data: Tensor) -> Tensor:
    """uint8 [..., k / 2] -> uint8 [..., k]."""
    return torch.stack((data & 15, data >> 4), dim=-1).flatten(-2)


def pack_nibbles(codes: Tensor) -> Tensor:
    """uint8 [..., k] -> uint8 [..., k / 2]."""
    return codes[..., 0::2] | codes[..., 1::2] << 4


def as_bytes(values: Tensor) -> Tensor:
    """[..., k] of any type -> uint8 [..., k * itemsize]."""
    flat = values.contiguous().flatten()  # an axis of length 1 can have a stride that `view` refuses
    return flat.view(torch.uint8).view(*values.shape[:-1], values.shape[-1] * values.itemsize)


def decode_scales(scale: Tensor) -> Tensor:
    return torch.exp2(scale.float() - 127) if scale.dtype == torch.uint8 else scale.float()


FLOAT32 = WeightFormat("float32", torch.float32, 32)
BFLOAT16 = WeightFormat("bfloat16", torch.bfloat16, 16)
FLOAT16 = WeightFormat("float16", torch.float16, 16)
INT8 = WeightFormat("int8", torch.int8, 8, scale_dtypes=_FLOATS)
FP8 = WeightFormat("fp8", torch.float8_e4m3fn, 8, scale_dtypes=(torch.float32,))
INT4 = WeightFormat("int4", torch.uint8, 4, "unsigned", _FLOATS, zero=8)
# A negative scale mirrors the codes, so two of its bits choose among eight zero points.
INT4_COMPACT = WeightFormat(
    "int4_compact", torch.uint8, 4, "unsigned", (torch.bfloat16,), zero=8, zero_mask=3
)
MXFP4 = WeightFormat("mxfp4", torch.uint8, 4, "e2m1", (torch.uint8,), group=32)
NVFP4 = WeightFormat("nvfp4", torch.uint8, 4, "e2m1", (torch.float8_e4m3fn,), group=16)

PLAIN_FORMATS = {each.dtype: each for each in (FLOAT32, BFLOAT16, FLOAT16)}
