"""Opens matrices that are stored as 4-bit integers, eight to an int32 word with the first in its low bits.

With G groups of inputs, the tensors of a matrix [n, k] have these shapes:

    layout               codes        zero points   scales
    AWQ                  [k, n / 8]   [G, n / 8]    [G, n]
    GPTQ                 [k / 8, n]   [G, n / 8]    [G, n]
    compressed-tensors   [n, k / 8]   [n / 8, G]    [n, G]
"""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from atomlike.errors import ConfigError
from atomlike.models.loader.mapped_tensors import FLOATS, MappedTensors, Shape
from atomlike.models.loader.stored_matrix import CODES_PER_WORD, StoredMatrix
from atomlike.models.quantization import Quantization
from atomlike.ops.formats import INT4, as_bytes, unpack_nibbles
from atomlike.ops.weights import Weight

_WORDS = ("I32",)
_LOW_NIBBLES = 0x0F0F0F0F
_ONE_IN_EACH_NIBBLE = 0x11111111
# An AWQ word holds its eight outputs in the order 0, 2, 4, 6, 1, 3, 5, 7. This is the place of each.
_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)


def open_int4(
    tensors: MappedTensors, module: str, name: str, shape: Shape, scheme: Quantization
) -> StoredMatrix:
    """`name` is the tensor that holds the codes."""
    *stack, _, k = shape
    is_packed = scheme.layout == "compressed-tensors"
    if name != (expected := f"{module}.weight_packed" if is_packed else f"{module}.qweight"):
        raise ConfigError(f"the checkpoint has {name}, but config.json implies {expected}")
    if k % 2 or (stack and not is_packed):
        raise ConfigError(f"tensor {name} is 4-bit; supported: one matrix, with an even number of inputs")
    group = min(scheme.group or k, k)
    opener = _compressed_tensors if is_packed else _awq if scheme.layout == "awq" else _gptq
    matrix = opener(tensors, module, shape, group, scheme)
    zeros = matrix.weight.zeros
    if scheme.symmetric and zeros is not None and bool((zeros == INT4.zero).all()):
        zeros = None
    g_idx = _g_idx(
        tensors, f"{module}.weight_g_idx" if is_packed else f"{module}.g_idx", shape, group, scheme
    )
    return replace(matrix, weight=replace(matrix.weight, zeros=zeros, g_idx=g_idx))


def _words(codes: int) -> int:
    return -(-codes // CODES_PER_WORD)


def _by_inputs(tensors: MappedTensors, module: str, shape: Shape, group: int, zeros: Tensor) -> StoredMatrix:
    """What AWQ and GPTQ have in common. `zeros` is uint8 [G, n or more]."""
    (n, k), scale_name = shape, f"{module}.scales"
    scale = tensors.map(scale_name, FLOATS, (-(-k // group), n), values=True)
    data = torch.empty((), dtype=torch.uint8, device="meta" if tensors.meta else "cpu").expand(n, k // 2)
    return StoredMatrix(Weight(INT4, data, n, k, scale.T, group, zeros[:, :n].T), scale_name=scale_name)


def _awq(tensors: MappedTensors, module: str, shape: Shape, group: int, scheme: Quantization) -> StoredMatrix:
    n, k = shape
    codes = tensors.map(f"{module}.qweight", _WORDS, (k, _words(n)))
    words = tensors.map(f"{module}.qzeros", _WORDS, (-(-k // group), _words(n)), values=True)
    zeros = unpack_nibbles(as_bytes(words)).unflatten(1, (-1, CODES_PER_WORD))[..., _AWQ_PLACES].flatten(1)
    return replace(_by_inputs(tensors, module, shape, group, zeros), unpack=partial(_unpack_awq, codes))


def _unpack_awq(codes: Tensor, rows: Tensor, columns: slice) -> Tensor:
    word_of_row = rows // CODES_PER_WORD
    used, word_of_row = word_of_row.unique(return_inverse=True)
    part = codes[columns] if len(used) == codes.shape[1] else codes[columns].index_select(1, used)
    even, odd = part[0::2], part[1::2]
    # Each byte of these words holds one output's codes for two neighbouring inputs.
    even_places = (even & _LOW_NIBBLES) | (odd & _LOW_NIBBLES) << 4
    odd_places = (even >> 4 & _LOW_NIBBLES) | (odd & ~_LOW_NIBBLES)
    by_output = as_bytes(torch.cat((even_places, odd_places), dim=1)).T.contiguous()
    place = torch.tensor(_AWQ_PLACES)[rows % CODES_PER_WORD]
    return by_output.index_select(0, (place % 2 * len(used) + word_of_row) * 4 + place // 2)


def _gptq(
    tensors: MappedTensors, module: str, shape: Shape, group: int, scheme: Quantization
) -> StoredMatrix:
    n, k = shape
    codes = tensors.map(f"{module}.qweight", _WORDS, (_words(k), n))
    words = tensors.map(f"{module}.qzeros", _WORDS, (-(-k // group), _words(n)), values=True)
    # The first version stores each zero point less one. GPTQModel subtracts from the whole word, so that a
    # zero point of 0 borrows from the next one. AutoGPTQ reads each zero point by itself, modulo 16.
    if scheme.layout == "gptqmodel":
        words = words + _ONE_IN_EACH_NIBBLE
    zeros = unpack_nibbles(as_bytes(words))
    if scheme.layout == "gptq":
        zeros = (zeros + 1) & 15
    return replace(_by_inputs(tensors, module, shape, group, zeros), unpack=partial(_unpack_gptq, codes))


def _unpack_gptq(codes: Tensor, rows: Tensor, columns: slice) -> Tensor:
    part = codes[columns.start // CODES_PER_WORD : _words(columns.stop)].index_select(1, rows)
    return as_bytes(part.T)[:, : (columns.stop - columns.start) // 2]


def _compressed_tensors(
    tensors: MappedTensors, module: str, shape: Shape, group: int, scheme: Quantization
) -> StoredMatrix:
    """Its codes and zero points are signed, and are stored plus 8, which leaves their difference the same."""
    (*stack, n, k), scale_name, zeros_name = shape, f"{module}.weight_scale", f"{module}.weight_zero_point"
    groups = -(-k // group)
    data = tensors.map(f"{module}.weight_packed", _WORDS, (*stack, n, _words(k))).view(torch.uint8)
    scale = tensors.map(scale_name, FLOATS, (*stack, n, groups), values=True)
    if shape_name := tensors.find(module, ".weight_shape"):
        stated = tensors.map(shape_name, ("I64", "I32"), (len(shape),), values=True).tolist()
        if stated != list(shape):
            raise ConfigError(f"tensor {shape_name} holds {stated}, but config.json implies {list(shape)}")
    zeros = None
    if zeros_name in tensors.entries or not scheme.symmetric:
        words = tensors.map(zeros_name, _WORDS, (*stack, _words(n), groups), values=True)
        zeros = unpack_nibbles(as_bytes(words.mT))[..., :n].mT
    return StoredMatrix(Weight(INT4, data[..., : k // 2], n, k, scale, group, zeros), scale_name=scale_name)


def _g_idx(
    tensors: MappedTensors, name: str, shape: Shape, group: int, scheme: Quantization
) -> Tensor | None:
    """With activation order, it is kept even if it happens to be in order, so that all experts have one."""
    *stack, _, k = shape
    if name not in tensors.entries and (group == k or not scheme.act_order):
        return None
    g_idx, groups = tensors.map(name, ("I32", "I64"), (*stack, k), values=True), -(-k // group)
    if g_idx.min() < 0 or g_idx.max() >= groups:
        raise ConfigError(f"tensor {name} names a group outside 0 to {groups - 1}")
    in_order = bool((g_idx == torch.arange(k) // group).all())
    return None if groups == 1 or (in_order and not scheme.act_order) else g_idx.int()
