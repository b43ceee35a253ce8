"""The source of weights for --load-dummy."""

import math
import zlib

import torch
from torch import Tensor

from atomlike.models.loader.mapped_tensors import Shape
from atomlike.models.loader.stored_matrix import StoredMatrix
from atomlike.models.quantization import Quantization
from atomlike.models.spec import ModelSpec
from atomlike.ops.formats import FP8, INT4, MXFP4, NVFP4
from atomlike.ops.weights import Weight

# A format can hold a matrix only if its number of inputs is a multiple of this.
_INPUT_MULTIPLES = {"fp8": 1, "int4": 2, "mxfp4": MXFP4.group, "nvfp4": NVFP4.group}
_FP4_STD, _INT4_STD = 3.0, 4.6  # of random codes


class DummyWeights:
    """Random weights, in the formats that config.json names.

    A tensor's name seeds its values, so every parallel layout sees the same model. A matrix's rows are
    overlapping windows on one short noise vector, so even the largest costs almost nothing. With `meta`,
    there are only shapes.
    """

    _ROW_STRIDE = 7

    def __init__(self, spec: ModelSpec, meta: bool) -> None:
        self._quantization, self._norm_offset, self._meta = spec.quantization, spec.norm_offset, meta
        self._dtype = getattr(torch, spec.dtype or "bfloat16")

    def has(self, module: str) -> bool:
        return False

    def are_equal(self, module: str, other: str) -> bool:
        return False

    def joint_kv(self, prefix: str, num_heads: int, dims: tuple[int, int], k: int) -> None:
        return None

    def tensor(self, name: str, shape: Shape) -> Tensor:
        if self._meta:
            return torch.empty(shape, device="meta")
        noise = torch.randn(shape, generator=_seeded(name))
        if name.endswith("norm.weight"):
            return noise * 0.1 + (1.0 if "linear_attn" in name else 1.0 - self._norm_offset)
        return noise * (0.5 if "conv1d" in name else 0.1)

    def choices(self, name: str, shape: Shape, count: int) -> Tensor:
        if self._meta:
            return torch.empty(shape, dtype=torch.int32, device="meta")
        first = torch.randint(count, (shape[0], 1), generator=_seeded(name))
        return (first + torch.arange(shape[1]) * (count // shape[1])) % count

    def bias(self, module: str, shape: Shape) -> Tensor:
        return self.tensor(f"{module}.bias", shape)

    def matrix(
        self,
        module: str,
        shape: Shape,
        *,
        transposed: bool = False,
        unquantized: bool = False,
        has_bias: bool = False,
    ) -> StoredMatrix:
        scheme = None if unquantized or not self._quantization else self._quantization.scheme_of(module)
        if scheme is None or shape[-1] % _INPUT_MULTIPLES[scheme.format]:
            return StoredMatrix(Weight.plain(self._noise(module, shape, torch.bfloat16, shape[-1] ** -0.5)))
        return StoredMatrix(self._quantized(module, shape, scheme))

    def _quantized(self, module: str, shape: Shape, scheme: Quantization) -> Weight:
        *stack, n, k = shape
        std = k**-0.5

        def scales(group: int, value: float, dtype: torch.dtype) -> Tensor:
            return self._filled((*stack, n, -(-k // group)), value, dtype)

        if scheme.format == "fp8":
            group = min(scheme.block[1], k) if scheme.block else k
            data = self._noise(module, shape, torch.float8_e4m3fn)
            return Weight(FP8, data, n, k, scales(group, std, torch.float32), group)
        data = self._noise(module, (*stack, n, k // 2), torch.uint8)
        if scheme.format == "mxfp4":
            exponent = 127 + round(math.log2(std / _FP4_STD))
            return Weight(MXFP4, data, n, k, scales(MXFP4.group, exponent, torch.uint8), MXFP4.group)
        if scheme.format == "nvfp4":
            scale, factor = (
                scales(NVFP4.group, 1, torch.float8_e4m3fn),
                scales(k, std / _FP4_STD, torch.float32),
            )
            return Weight(NVFP4, data, n, k, scale, NVFP4.group, row_scale=factor)
        group = min(scheme.group or k, k)
        scale_dtype = self._dtype if scheme.layout == "compressed-tensors" else torch.float16
        zeros = None if scheme.symmetric else scales(group, INT4.zero, torch.uint8)
        g_idx = None
        if scheme.act_order and group < k:  # Projections of one input share an order, as in a checkpoint.
            g_idx = (torch.randperm(k, generator=_seeded("g_idx")) // group).int().expand(*stack, k)
        scale = scales(group, std / _INT4_STD, scale_dtype)
        return Weight(INT4, data, n, k, scale, group, zeros, g_idx=g_idx)

    def _filled(self, shape: Shape, value: float, dtype: torch.dtype) -> Tensor:
        if self._meta:
            return torch.empty(shape, dtype=dtype, device="meta")
        return torch.full((), value, dtype=dtype).expand(shape)

    def _noise(self, name: str, shape: Shape, dtype: torch.dtype, std: float = 1.0) -> Tensor:
        if self._meta:
            return torch.empty(shape, dtype=dtype, device="meta")
        rows, width = math.prod(shape[:-1]), shape[-1]
        length = (rows - 1) * self._ROW_STRIDE + width
        if dtype == torch.uint8:
            noise = torch.randint(256, (length,), dtype=dtype, generator=_seeded(name))
        else:
            noise = (torch.randn(length, generator=_seeded(name)) * std).to(dtype)
        return noise.unfold(0, width, self._ROW_STRIDE).unflatten(0, shape[:-1])


def _seeded(name: str) -> torch.Generator:
    return torch.Generator().manual_seed(zlib.crc32(name.encode()))
