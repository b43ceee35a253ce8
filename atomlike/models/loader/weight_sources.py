"""The sources of weights: safetensors files, dummy weights, and the first laid over the second.

They return views, which cost nothing until a part of them is copied.
"""

import math
import mmap
import zlib
from collections.abc import Mapping
from typing import Protocol

import torch
from torch import Tensor

from atomlike.errors import ConfigError
from atomlike.models.loader.safetensors_index import DTYPES, TensorEntry
from atomlike.models.quantization import Quantization
from atomlike.ops.formats import FP8, MXFP4, decode_scales
from atomlike.ops.weights import Weight

Shape = tuple[int, ...]
# What follows a module's name in the names of its weight and of its scales, in the formats that are read.
_WEIGHT_SUFFIXES = (".weight", ".weight_packed", "_blocks", "")
_SCALE_SUFFIXES = (".weight_scale_inv", ".weight_scale", "_scales", "_scale_inv", "_scale")


class WeightSource(Protocol):
    def has(self, module: str) -> bool:
        """Returns whether the module has a stored weight."""

    def tensor(self, name: str, shape: Shape) -> Tensor:
        """Returns a tensor that is never quantized. The shape check ignores axes of size 1."""

    def bias(self, module: str, shape: Shape) -> Tensor: ...

    def matrix(
        self, module: str, shape: Shape, *, transposed: bool = False, unquantized: bool = False
    ) -> Weight:
        """Returns a weight of shape [n, k] or [num_experts, n, k].

        `transposed` says that an unquantized weight is stored with its last two axes swapped. `unquantized`
        marks a module that quantized checkpoints leave alone; only dummy weights need to be told.
        """

    def are_equal(self, module: str, other: str) -> bool:
        """Returns whether two modules that it has store the same unquantized values. This reads them."""


class SafetensorsWeights:
    """Maps each tensor separately, so that it is unmapped with its last view.

    With `meta`, it returns only shapes.
    """

    def __init__(
        self, tensors: Mapping[str, TensorEntry], quantization: Quantization | None, meta: bool
    ) -> None:
        self._tensors, self._quantization, self._meta = tensors, quantization, meta
        self.names_read: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def has(self, module: str) -> bool:
        return self._find(module, _WEIGHT_SUFFIXES) is not None

    def are_equal(self, module: str, other: str) -> bool:
        with_values = SafetensorsWeights(self._tensors, self._quantization, meta=False)
        one, two = (with_values._map(self._find(each, _WEIGHT_SUFFIXES) or each) for each in (module, other))
        self.names_read |= with_values.names_read
        return one.dtype == two.dtype and one.element_size() > 1 and torch.equal(one, two)

    def tensor(self, name: str, shape: Shape) -> Tensor:
        values = self._map(name)
        if name.endswith(".A_log") and values.dim() == 1 and (self._meta or not values[shape[0] :].any()):
            values = values[: shape[0]]  # Kimi-K3 pads it with zeros
        if values.element_size() == 1:
            raise ConfigError(
                f"tensor {name} is {self._tensors[name].dtype}; supported for it: F32, BF16, F16"
            )
        _check_shape(name, values, shape)
        return values.reshape(shape)

    def bias(self, module: str, shape: Shape) -> Tensor:
        return self.tensor(self._find(module, (".bias", "_bias")) or f"{module}.bias", shape)

    def matrix(
        self, module: str, shape: Shape, *, transposed: bool = False, unquantized: bool = False
    ) -> Weight:
        name = self._find(module, _WEIGHT_SUFFIXES) or f"{module}.weight"
        data, (*stack, n, k) = self._map(name), shape
        if data.element_size() > 1:
            if self._find(module, _SCALE_SUFFIXES):
                raise ConfigError(
                    f"tensor {name} has a scale but is {self._tensors[name].dtype}, not quantized"
                )
            return Weight.plain(
                self.tensor(name, (*stack, k, n)).mT if transposed else self.tensor(name, shape)
            )
        scale_name = self._find(module, _SCALE_SUFFIXES) or f"{module}.weight_scale"
        if scale_name not in self._tensors:
            raise ConfigError(
                f"{name} is quantized, but the checkpoint has no {scale_name} or {scale_name}_inv"
            )
        scale = self._map(scale_name)
        if data.dtype != torch.uint8:
            _check_shape(name, data, shape)
            scale, group = self._fp8_scale(scale_name, scale, shape)
            return Weight(FP8, data.reshape(shape), n, k, scale, group)
        if k % MXFP4.group or scale.dtype != torch.uint8:
            raise ConfigError(f"{name} is not MXFP4, which has an E8M0 scale for every {MXFP4.group} inputs")
        data = data.flatten(-2) if name.endswith("_blocks") and data.dim() > 1 else data
        _check_shape(name, data, (*stack, n, k // 2))
        _check_shape(scale_name, scale, (*stack, n, k // MXFP4.group))
        return Weight(MXFP4, data.reshape(*stack, n, -1), n, k, scale.reshape(*stack, n, -1), MXFP4.group)

    def _fp8_scale(self, name: str, scale: Tensor, shape: Shape) -> tuple[Tensor, int]:
        """Expands scales per tensor, channel or block to [..., n, groups]. Also returns the group size."""
        *stack, n, k = shape
        scale = decode_scales(scale)
        if scale.numel() == 1:
            scale = scale.reshape(()).expand(stack)
        block = (self._quantization and self._quantization.block) or (128, 128)
        for rows, columns in ((n, k), (1, k), block):
            grid = (*stack, -(-n // rows), -(-k // columns))
            if _squeezed(scale.shape) == _squeezed(grid):
                return scale.reshape(grid)[..., torch.arange(n) // rows, :], min(columns, k)
        raise ConfigError(
            f"tensor {name} has shape {list(scale.shape)}; supported for a {list(shape)} weight: "
            f"a scale per tensor, per channel, or per {block[0]}x{block[1]} block"
        )

    def _find(self, module: str, suffixes: tuple[str, ...]) -> str | None:
        return next((module + suffix for suffix in suffixes if module + suffix in self._tensors), None)

    def _map(self, name: str) -> Tensor:
        entry = self._tensors.get(name)
        if entry is None:
            raise ConfigError(f"tensor {name} is missing from the checkpoint")
        if entry.dtype not in DTYPES:
            raise ConfigError(f"tensor {name} is {entry.dtype}; supported: {', '.join(DTYPES)}")
        if entry.start == entry.end:
            raise ConfigError(f"tensor {name} is empty")
        self.names_read.add(name)
        dtype = getattr(torch, DTYPES[entry.dtype][0])
        if self._meta:
            return torch.empty(entry.shape, dtype=dtype, device="meta")
        page_offset = entry.start % mmap.ALLOCATIONGRANULARITY
        with entry.path.open("rb", buffering=0) as file:
            length, offset = entry.end - entry.start + page_offset, entry.start - page_offset
            pages = mmap.mmap(file.fileno(), length, access=mmap.ACCESS_COPY, offset=offset)
        return torch.frombuffer(pages, dtype=dtype, offset=page_offset).view(entry.shape)


def _squeezed(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]


def _check_shape(name: str, values: Tensor, shape: Shape) -> None:
    if _squeezed(values.shape) != _squeezed(shape):
        raise ConfigError(
            f"tensor {name} has shape {list(values.shape)}, but config.json implies {list(shape)}"
        )


class DummyWeights:
    """Random weights for --load-dummy, in the formats that config.json names.

    A tensor's name seeds its values, so every parallel layout sees the same model. A matrix's rows are
    overlapping windows on one short noise vector, so even the largest costs almost nothing. With `meta`,
    there are only shapes.
    """

    _ROW_STRIDE = 7

    def __init__(self, quantization: Quantization | None, norm_offset: float, meta: bool) -> None:
        self._quantization, self._norm_offset, self._meta = quantization, norm_offset, meta

    def has(self, module: str) -> bool:
        return False

    def are_equal(self, module: str, other: str) -> bool:
        return False

    def tensor(self, name: str, shape: Shape) -> Tensor:
        if self._meta:
            return torch.empty(shape, device="meta")
        noise = torch.randn(shape, generator=_seeded(name))
        if name.endswith("norm.weight"):
            return noise * 0.1 + (1.0 if "linear_attn" in name else 1.0 - self._norm_offset)
        return noise * (0.5 if "conv1d" in name else 0.1)

    def bias(self, module: str, shape: Shape) -> Tensor:
        return self.tensor(f"{module}.bias", shape)

    def matrix(
        self, module: str, shape: Shape, *, transposed: bool = False, unquantized: bool = False
    ) -> Weight:
        *stack, n, k = shape
        scheme = self._quantization and self._quantization.scheme_of(module)
        if scheme is None or unquantized or (scheme.format == "mxfp4" and k % MXFP4.group):
            return Weight.plain(self._noise(module, shape, torch.bfloat16, k**-0.5))
        if scheme.format == "mxfp4":
            exponent = 127 + round(math.log2(k**-0.5 / 3))  # random FP4 codes have a std of about 3
            scale = self._filled((*stack, n, k // MXFP4.group), exponent, torch.uint8)
            return Weight(
                MXFP4, self._noise(module, (*stack, n, k // 2), torch.uint8), n, k, scale, MXFP4.group
            )
        group = min(scheme.block[1], k) if scheme.block else k
        scale = self._filled((*stack, n, -(-k // group)), k**-0.5, torch.float32)
        return Weight(FP8, self._noise(module, shape, torch.float8_e4m3fn), n, k, scale, group)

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


class OverlaidWeights:
    """Dummy weights, of which an update has replaced some."""

    def __init__(self, stored: SafetensorsWeights, dummy: DummyWeights) -> None:
        self._stored, self._dummy = stored, dummy
        self.has, self.are_equal = stored.has, stored.are_equal

    def tensor(self, name: str, shape: Shape) -> Tensor:
        return (self._stored if name in self._stored else self._dummy).tensor(name, shape)

    def bias(self, module: str, shape: Shape) -> Tensor:
        return self.tensor(f"{module}_bias" if f"{module}_bias" in self._stored else f"{module}.bias", shape)

    def matrix(
        self, module: str, shape: Shape, *, transposed: bool = False, unquantized: bool = False
    ) -> Weight:
        source = self._stored if self._stored.has(module) else self._dummy
        return source.matrix(module, shape, transposed=transposed, unquantized=unquantized)


def _seeded(name: str) -> torch.Generator:
    return torch.Generator().manual_seed(zlib.crc32(name.encode()))
