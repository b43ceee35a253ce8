"""Finds where each tensor lies in a folder of safetensors files.

The headers are parsed here because the loader maps each tensor separately, which needs its byte offsets.
"""

import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import msgspec

from atomlike import hub
from atomlike.errors import ConfigError
from atomlike.models.quantization import text_model_name
from atomlike.protocol.worker_control import StagedTensor

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
# Maps the safetensors name of each supported dtype to torch's name for it and its size in bytes.
DTYPES = {
    "F32": ("float32", 4),
    "BF16": ("bfloat16", 2),
    "F16": ("float16", 2),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "F8_E8M0": ("uint8", 1),
    "I8": ("uint8", 1),  # only as packed codes
    "U8": ("uint8", 1),
    "I32": ("int32", 4),
    "I64": ("int64", 8),
}
# `transformers` saves a Kimi model's dense MLPs under the name of its expert blocks.
_MISNAMED_MLP = re.compile(r"\.block_sparse_moe\.(?=(gate|up|down)_proj\.)")
# The index of DeepSeek-V4-Flash-FP8 lists the scales of a matrix that its files hold dequantized. If a matrix
# does need such a scale, the loader says that it is missing.
_STALE_SCALE = ".wo_a.scale"
# torch.compile and DistributedDataParallel put these before every name of a state dict.
_WRAPPERS = re.compile(r"^(_orig_mod\.|module\.)+")
# A base model, which has no head, is saved with no `model.` before its names.
_IN_BASE_MODEL = re.compile(r"^(?=(embed_tokens|layers|norm|output_attn_res_\w+)\.)")


class TensorEntry(NamedTuple):
    path: Path
    dtype: str
    shape: tuple[int, ...]
    start: int  # byte offsets in the file
    end: int


class _HeaderEntry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def list_tensors(folder: Path) -> dict[str, TensorEntry]:
    """Lists the tensors that the index assigns, or all if there is none. Every file must be complete."""
    headers = {name: _read_header(folder / name) for name in hub.weight_files(folder)}
    if (folder / hub.INDEX).exists():
        assigned = hub.read_json(folder / hub.INDEX)["weight_map"]
    else:
        assigned = {name: file for file, header in headers.items() for name in header}
    tensors = {}
    for name, file in assigned.items():
        if name in headers[file]:
            tensors[_loaders_name(name)] = headers[file][name]
        elif not name.endswith(_STALE_SCALE):
            raise ConfigError(f"{hub.INDEX} assigns {name} to {file}, which does not hold it")
    return tensors


def list_staged(path: Path, staged: Iterable[StagedTensor]) -> dict[str, TensorEntry]:
    """Lists the tensors of a weight update, which lie in one file that has no header."""
    dtypes = {in_torch: name for name, (in_torch, _) in DTYPES.items()}
    return {
        _loaders_name(name): TensorEntry(path, dtypes.get(dtype, dtype), shape, start, end)
        for name, dtype, shape, start, end in map(msgspec.structs.astuple, staged)
    }


def _loaders_name(name: str) -> str:
    name = text_model_name(_WRAPPERS.sub("", name))
    return _IN_BASE_MODEL.sub("model.", _MISNAMED_MLP.sub(".mlp.", name))


def _read_header(path: Path) -> dict[str, TensorEntry]:
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            if length > min(size - 8, _MAX_HEADER_BYTES):
                raise ConfigError(f"{path} is truncated or is not a safetensors file")
            header = msgspec.json.decode(file.read(length), type=dict[str, msgspec.Raw])
        header.pop("__metadata__", None)
        declared = {name: msgspec.json.decode(raw, type=_HeaderEntry) for name, raw in header.items()}
    except FileNotFoundError:
        raise ConfigError(f"weight file {path} is missing; only safetensors checkpoints are read") from None
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ConfigError(f"{path} has a corrupt safetensors header: {error}") from None
    entries = {}
    for name, tensor in declared.items():
        start, end = (8 + length + offset for offset in tensor.data_offsets)
        if end > size:
            raise ConfigError(f"{path} is truncated: it has {size} bytes, and {name} ends at byte {end}")
        known = DTYPES.get(tensor.dtype)
        if start < 8 + length or (known and end - start != math.prod(tensor.shape) * known[1]):
            raise ConfigError(f"{path} is corrupt: the bytes of {name} do not fit its shape and type")
        entries[name] = TensorEntry(path, tensor.dtype, tensor.shape, start, end)
    return entries
