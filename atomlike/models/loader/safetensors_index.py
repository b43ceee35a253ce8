"""Where each tensor lies in a folder of safetensors files."""

import math
import re
from pathlib import Path
from typing import NamedTuple

import msgspec

from atomlike import hub
from atomlike.errors import ConfigError
from atomlike.models.quantization import text_name

_LONGEST_HEADER = 100_000_000  # the format's own limit
# The format's names for the types that can be read: torch's name, and the size.
DTYPES = {
    "F32": ("float32", 4),
    "BF16": ("bfloat16", 2),
    "F16": ("float16", 2),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "F8_E8M0": ("uint8", 1),
    "U8": ("uint8", 1),
}
# `transformers` saves a Kimi model's dense MLPs under the name of its expert blocks.
_MISNAMED_MLP = re.compile(r"\.block_sparse_moe\.(?=(gate|up|down)_proj\.)")


class Entry(NamedTuple):
    path: Path
    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int


class _Listing(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def list_tensors(folder: Path) -> dict[str, Entry]:
    """Only what the index assigns, if there is one. Every file is checked to be present and whole."""
    headers = {name: _read_header(folder / name) for name in hub.weight_files(folder)}
    if (folder / hub.INDEX).exists():
        assigned = hub.read_json(folder / hub.INDEX)["weight_map"]
    else:
        assigned = {name: file for file, header in headers.items() for name in header}
    tensors = {}
    for name, file in assigned.items():
        if name not in headers[file]:
            raise ConfigError(f"{hub.INDEX} assigns {name} to {file}, which does not hold it")
        tensors[_MISNAMED_MLP.sub(".mlp.", text_name(name))] = headers[file][name]
    return tensors


def _read_header(path: Path) -> dict[str, Entry]:
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            if length > min(size - 8, _LONGEST_HEADER):
                raise ConfigError(f"{path} is truncated or is not a safetensors file")
            header = msgspec.json.decode(file.read(length), type=dict[str, msgspec.Raw])
        header.pop("__metadata__", None)
        listings = {name: msgspec.json.decode(raw, type=_Listing) for name, raw in header.items()}
    except FileNotFoundError:
        raise ConfigError(f"weight file {path} is missing; only safetensors checkpoints are read") from None
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ConfigError(f"{path} has a corrupt safetensors header: {error}") from None
    entries = {}
    for name, listing in listings.items():
        start, end = (8 + length + offset for offset in listing.data_offsets)
        if end > size:
            raise ConfigError(f"{path} is truncated: it has {size} bytes, and {name} ends at byte {end}")
        known = DTYPES.get(listing.dtype)
        if start < 8 + length or (known and end - start != math.prod(listing.shape) * known[1]):
            raise ConfigError(f"{path} is corrupt: the bytes of {name} do not fit its shape and type")
        entries[name] = Entry(path, listing.dtype, listing.shape, start, end)
    return entries
