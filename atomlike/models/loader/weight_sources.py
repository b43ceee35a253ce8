"""The sources of weights: safetensors files, dummy weights, and the first laid over the second.

They return views, which cost nothing until a part of them is copied.
"""

import re
from collections.abc import Mapping
from typing import Protocol

import torch
from torch import Tensor

from atomlike.errors import ConfigError
from atomlike.models.loader.dummy_weights import DummyWeights
from atomlike.models.loader.float_layouts import open_fp4, open_fp8, open_joint_kv
from atomlike.models.loader.int4_layouts import open_int4
from atomlike.models.loader.mapped_tensors import FLOATS, MappedTensors, Shape, check_shape
from atomlike.models.loader.safetensors_index import TensorEntry
from atomlike.models.loader.stored_matrix import StoredMatrix
from atomlike.models.quantization import Quantization
from atomlike.ops.formats import INT4, NVFP4
from atomlike.ops.weights import Weight

# What follows a module's name in the names of its weight and of its scales, in the formats that are read.
_WEIGHT_SUFFIXES = (".weight", ".weight_packed", ".qweight", "_blocks", "")
_SCALE_SUFFIXES = (".weight_scale_inv", ".weight_scale", ".scales", "_scales", "_scale_inv", "_scale")
# A module that has one of these needs more than its matrix, or has that in a layout that is not read.
_UNSUPPORTED = {
    ".pre_quant_scale": "a scale for each input",
    ".B": "Marlin's layout",
    ".B_24": "Marlin's sparse layout",
}
# These may lie beside a quantized matrix, and do not affect its values. Most describe how another engine
# would round the activations or the KV cache.
_NOT_OF_THE_MATRIX = re.compile(
    r"(input|output|[qkv]|kv)_(global_scale|scale|zero_point)|[kv]_bias"
    r"|(input|output)_quantizer\.(_amax|scale|zero_point)|weight_shape|e_score_correction_bias"
)


class WeightSource(Protocol):
    def has(self, module: str) -> bool:
        """Returns whether the module has a stored weight."""

    def tensor(self, name: str, shape: Shape) -> Tensor:
        """Returns a tensor that is never quantized. The shape check ignores axes of size 1."""

    def choices(self, name: str, shape: Shape, count: int) -> Tensor:
        """Returns a table of integers below `count`."""

    def bias(self, module: str, shape: Shape) -> Tensor: ...

    def matrix(
        self,
        module: str,
        shape: Shape,
        *,
        transposed: bool = False,
        unquantized: bool = False,
        has_bias: bool = False,
    ) -> StoredMatrix:
        """Returns a weight of shape [n, k] or [num_experts, n, k].

        `transposed` says that an unquantized weight is stored with its last two axes swapped. `unquantized`
        marks a module that quantized checkpoints leave alone; only dummy weights need to be told.
        `has_bias` says that the caller reads the module's bias too.
        """

    def joint_kv(
        self, prefix: str, num_heads: int, dims: tuple[int, int], k: int
    ) -> list[StoredMatrix] | None:
        """Returns an attention module's k_proj and v_proj if they share scales, as `open_joint_kv` tells."""

    def are_equal(self, module: str, other: str) -> bool:
        """Returns whether two modules that it has store the same unquantized values. This reads them."""


class SafetensorsWeights:
    """With `meta`, it returns only shapes. It still reads and checks scales, zero points and `g_idx`."""

    def __init__(
        self, tensors: Mapping[str, TensorEntry], quantization: Quantization | None, meta: bool
    ) -> None:
        self._tensors, self._quantization = MappedTensors(tensors, meta), quantization
        self.names_read = self._tensors.names_read
        self._fp8_block = (quantization and quantization.block) or (128, 128)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors.entries

    def has(self, module: str) -> bool:
        return self._tensors.find(module, *_WEIGHT_SUFFIXES, *_UNSUPPORTED) is not None

    def are_equal(self, module: str, other: str) -> bool:
        names = self._weight_name(module), self._weight_name(other)
        if not all(self._tensors.entry(name).dtype in FLOATS for name in names):
            return False
        one, two = (self._tensors.map(name, FLOATS, values=True) for name in names)
        return one.dtype == two.dtype and torch.equal(one, two)

    def tensor(self, name: str, shape: Shape) -> Tensor:
        values = self._tensors.map(name, FLOATS)
        if name.endswith(".A_log") and values.dim() == 1 and (values.is_meta or not values[shape[0] :].any()):
            values = values[: shape[0]]  # Kimi-K3 pads it with zeros
        check_shape(name, values.shape, shape)
        return values.reshape(shape)

    def choices(self, name: str, shape: Shape, count: int) -> Tensor:
        table = self._tensors.map(name, ("I64", "I32"), shape, values=True)
        if table.min() < 0 or table.max() >= count:
            raise ConfigError(f"tensor {name} must hold numbers from 0 to {count - 1}")
        return table

    def bias(self, module: str, shape: Shape) -> Tensor:
        return self.tensor(self._tensors.find(module, ".bias", "_bias") or f"{module}.bias", shape)

    def matrix(
        self,
        module: str,
        shape: Shape,
        *,
        transposed: bool = False,
        unquantized: bool = False,
        has_bias: bool = False,
    ) -> StoredMatrix:
        tensors, quantization, (*stack, n, k) = self._tensors, self._quantization, shape
        if extra := tensors.find(module, *_UNSUPPORTED):
            raise ConfigError(
                f"tensor {extra} has {_UNSUPPORTED[extra[len(module) :]]}, which is not supported"
            )
        name, scale_name = self._weight_name(module), tensors.find(module, *_SCALE_SUFFIXES)
        dtype, int4 = tensors.entry(name).dtype, quantization and quantization.int4_scheme(module)
        if name.endswith(".qweight") or (dtype == "I32" and name.endswith("_packed")):
            if not int4:
                raise ConfigError(
                    f"tensor {name} holds packed integers, but config.json names no such format. If its "
                    "settings are in quantize_config.json (GPTQ) or quant_config.json (AWQ), give them with "
                    """--hf-overrides '{"quantization_config": {"quant_method": "gptq", "bits": 4, ...}}', """
                    'or with "awq" as the method'
                )
            return self._complete(open_int4(tensors, module, name, shape, int4), module, has_bias)
        if dtype in FLOATS:
            if scale_name:
                raise ConfigError(f"tensor {name} has a scale but is {dtype}, not quantized")
            values = self.tensor(name, (*stack, k, n)).mT if transposed else self.tensor(name, shape)
            return StoredMatrix(Weight.plain(values))
        if dtype == "I8" and quantization and quantization.has_format("mxfp4"):
            dtype = "U8"  # DeepSeek stores pairs of FP4 codes as signed bytes
        if dtype not in ("F8_E4M3", "U8"):
            raise ConfigError(f"tensor {name} is {dtype}; supported for it: {', '.join(FLOATS)}, F8_E4M3, U8")
        if scale_name is None:
            usual = f"{module}.weight_scale"
            raise ConfigError(f"{name} is quantized, but the checkpoint has no {usual} or {usual}_inv")
        if dtype == "U8":
            return self._complete(open_fp4(tensors, module, name, scale_name, shape), module, has_bias)
        return self._complete(open_fp8(tensors, name, scale_name, shape, self._fp8_block), module, has_bias)

    def joint_kv(
        self, prefix: str, num_heads: int, dims: tuple[int, int], k: int
    ) -> list[StoredMatrix] | None:
        return open_joint_kv(self._tensors, prefix, num_heads, dims, k, self._fp8_block)

    def _complete(self, matrix: StoredMatrix, module: str, has_bias: bool) -> StoredMatrix:
        """Returns `matrix`, unless the module has a tensor that was not read and may change its results.

        INT4 and NVFP4 have many variants, so any unknown tensor counts. In FP8 and MXFP4, a zero point does.
        """
        for name in self._tensors.unread(module):
            end = name.removeprefix(f"{module}.")
            if matrix.weight.format not in (INT4, NVFP4) and end != "weight_zero_point":
                continue
            if _NOT_OF_THE_MATRIX.fullmatch(end) or (has_bias and end == "bias"):
                continue
            # Old releases of AutoGPTQ save a bias of zeros for every module.
            if end not in ("bias", "weight_zero_point") or not self._tensors.is_zero(name):
                raise ConfigError(
                    f"tensor {name} is not supported beside this model's {matrix.weight.format} weights"
                )
        return matrix

    def _weight_name(self, module: str) -> str:
        """If there is none, this is the name that the module's other tensors imply."""
        if name := self._tensors.find(module, *_WEIGHT_SUFFIXES):
            return name
        if self._tensors.find(module, ".qzeros", ".scales"):
            return f"{module}.qweight"
        packed = self._tensors.find(module, ".weight_shape", ".weight_global_scale")
        return f"{module}.weight_packed" if packed else f"{module}.weight"


class OverlaidWeights:
    """Dummy weights, of which an update has replaced some."""

    def __init__(self, stored: SafetensorsWeights, dummy: DummyWeights) -> None:
        self._stored, self._dummy = stored, dummy
        self.has, self.are_equal, self.joint_kv = stored.has, stored.are_equal, stored.joint_kv

    def tensor(self, name: str, shape: Shape) -> Tensor:
        return (self._stored if name in self._stored else self._dummy).tensor(name, shape)

    def choices(self, name: str, shape: Shape, count: int) -> Tensor:
        return (self._stored if name in self._stored else self._dummy).choices(name, shape, count)

    def bias(self, module: str, shape: Shape) -> Tensor:
        return self.tensor(f"{module}_bias" if f"{module}_bias" in self._stored else f"{module}.bias", shape)

    def matrix(
        self,
        module: str,
        shape: Shape,
        *,
        transposed: bool = False,
        unquantized: bool = False,
        has_bias: bool = False,
    ) -> StoredMatrix:
        source = self._stored if self._stored.has(module) else self._dummy
        return source.matrix(module, shape, transposed=transposed, unquantized=unquantized, has_bias=has_bias)
