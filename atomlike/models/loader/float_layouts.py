"""Opens matrices that are stored as small floats: FP8, MXFP4 and NVFP4. Their dtypes tell them apart."""

import torch
from torch import Tensor

from atomlike.errors import ConfigError
from atomlike.models.loader.mapped_tensors import FLOATS, MappedTensors, Shape, squeezed
from atomlike.models.loader.stored_matrix import StoredMatrix, check_finite
from atomlike.ops.formats import FP8, MXFP4, NVFP4, decode_scales
from atomlike.ops.weights import Weight

_E8M0 = ("U8", "F8_E8M0")


def open_fp8(
    tensors: MappedTensors, name: str, scale_name: str, shape: Shape, block: tuple[int, int]
) -> StoredMatrix:
    """Expands scales per tensor, channel or block to [..., n, groups]."""
    *stack, n, k = shape
    data, scale = tensors.map(name, ("F8_E4M3",), shape), _fp8_scales(tensors, scale_name)
    if scale.numel() == 1:
        scale = scale.reshape(()).expand(stack)
    for rows, columns in ((n, k), (1, k), block):
        grid = (*stack, -(-n // rows), -(-k // columns))
        if squeezed(scale.shape) == squeezed(grid):
            scale = scale.reshape(grid)[..., torch.arange(n) // rows, :]
            return StoredMatrix(Weight(FP8, data, n, k, scale, min(columns, k)))
    raise ConfigError(
        f"tensor {scale_name} has shape {list(tensors.entry(scale_name).shape)}; supported for a "
        f"{list(shape)} weight: a scale per tensor, per channel, or per {block[0]}x{block[1]} block"
    )


def open_joint_kv(
    tensors: MappedTensors, prefix: str, num_heads: int, dims: tuple[int, int], k: int, block: tuple[int, int]
) -> list[StoredMatrix] | None:
    """Opens k_proj and v_proj if each head's rows of the two were quantized as one matrix, as in MiMo-V2.

    `dims` has a head's rows in each. The block that has a head's last key rows then has its first value rows
    too, and that block's scales are stored with the keys. So k_proj has more scales than its size needs.
    """
    (key_dim, value_dim), (rows, columns) = dims, block
    names = [f"{prefix}.{each}_proj.weight" for each in "kv"]
    key_blocks, groups = -(-key_dim // rows), -(-k // columns)
    stored = tensors.entries.get(f"{names[0]}_scale_inv")
    has_spare_scales = num_heads * key_blocks > -(-num_heads * key_dim // rows)
    if stored is None or stored.shape != (num_heads * key_blocks, groups) or not has_spare_scales:
        return None
    counts = key_blocks, -(-(key_dim + value_dim) // rows) - key_blocks
    by_head = [
        _fp8_scales(tensors, f"{name}_scale_inv", (num_heads * count, groups)).view(num_heads, count, groups)
        for name, count in zip(names, counts, strict=True)
    ]
    by_row = torch.cat(by_head, dim=1)[:, torch.arange(key_dim + value_dim) // rows]
    matrices = []
    for name, scale in zip(names, by_row.split(list(dims), dim=1), strict=True):
        n = num_heads * scale.shape[1]
        data = tensors.map(name, ("F8_E4M3",), (n, k))
        matrices.append(StoredMatrix(Weight(FP8, data, n, k, scale.flatten(0, 1), min(columns, k))))
    return matrices


def _fp8_scales(tensors: MappedTensors, name: str, shape: Shape | None = None) -> Tensor:
    scale = decode_scales(tensors.map(name, (*FLOATS, *_E8M0, "F8_E4M3"), shape, values=True))
    check_finite(name, scale)
    return scale


def open_fp4(tensors: MappedTensors, module: str, name: str, scale_name: str, shape: Shape) -> StoredMatrix:
    *stack, n, k = shape
    scale_dtype = tensors.entry(scale_name).dtype
    # ModelOpt stores a factor for the whole matrix, and compressed-tensors stores its reciprocal.
    factor_name = tensors.find(module, ".weight_scale_2", ".weight_global_scale")
    format = NVFP4 if scale_dtype == "F8_E4M3" or factor_name else MXFP4
    if k % format.group or (format is MXFP4 and scale_dtype not in _E8M0):
        raise ConfigError(
            f"{name} is not MXFP4 or NVFP4, which have an E8M0 scale for every 32 inputs or an E4M3 scale "
            f"for every 16: it has {k} inputs, and {scale_name} is {scale_dtype}"
        )
    in_blocks = name.endswith("_blocks") and tensors.entry(name).shape[-1:] == (format.group // 2,)
    row = (k // format.group, format.group // 2) if in_blocks else (k // 2,)
    data = tensors.map(name, ("U8", "I8"), (*stack, n, *row)).view(*stack, n, k // 2)
    scale_dtypes = _E8M0 if format is MXFP4 else ("F8_E4M3",)
    scale = tensors.map(scale_name, scale_dtypes, (*stack, n, k // format.group), values=True)
    row_scale = None
    if format is NVFP4:
        usual = ".weight_global_scale" if name.endswith("_packed") else ".weight_scale_2"
        row_scale = _global_scale(tensors, factor_name or module + usual, (*stack,)).expand(*stack, n, 1)
    weight = Weight(format, data, n, k, scale, format.group, row_scale=row_scale)
    return StoredMatrix(weight, scale_name=scale_name)


def _global_scale(tensors: MappedTensors, name: str, stack: Shape) -> Tensor:
    """Returns float32 [..., 1, 1]. A stack has one factor for each matrix, or one for all."""
    shape = stack if squeezed(tensors.entry(name).shape) else ()
    factor = tensors.map(name, FLOATS, shape, values=True).float()
    check_finite(name, factor)
    if name.endswith("global_scale"):
        check_finite(name, factor := 1 / factor)
    return factor[..., None, None]
