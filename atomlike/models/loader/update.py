"""Replaces the values of a decoder's weights in place.

No address changes, so mono's programs and a GPU's graphs stay valid. The weights go through the same builders
as at start-up, so they end up with the bits that a fresh server would have. A decoder is rewritten in parts,
which `load.decoder_parts` names.
"""

import dataclasses
import hashlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from atomlike.errors import ConfigError
from atomlike.models.decoder import Decoder
from atomlike.models.loader.checkpoint import Checkpoint
from atomlike.models.loader.dummy_weights import DummyWeights
from atomlike.models.loader.load import EMBEDDING, LM_HEAD, decoder_parts
from atomlike.models.loader.safetensors_index import TensorEntry
from atomlike.models.loader.weight_reader import WeightReader, WeightUse
from atomlike.models.loader.weight_sources import OverlaidWeights, SafetensorsWeights
from atomlike.models.shard import Shard
from atomlike.models.spec import ModelSpec
from atomlike.ops.ops import Ops
from atomlike.ops.weights import Weight

_TIED_NAMES = frozenset({f"{EMBEDDING}.weight", f"{LM_HEAD}.weight"})
# These fields of a spec may differ in a trainer's copy of a model, and do not affect its weights.
_FREE_FIELDS = ("architecture", "dtype", "mono", "has_vision", "max_position_embeddings")

_FileStamp = tuple[int, int, int] | None  # inode, size and time of change; None if the file is gone


@dataclass(frozen=True)
class WeightFiles:
    """Where one version of the weights can be read from."""

    tensors: Mapping[str, TensorEntry]
    fingerprint: str
    stamps: Mapping[Path, _FileStamp]  # of the files, when they were listed
    over_dummy: bool  # whether a tensor that is not listed has the values of --load-dummy

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self:
        tensors = checkpoint.tensors or {}
        stamps = {path: _stamp(path) for path in {entry.path for entry in tensors.values()}}
        return cls(tensors, checkpoint.fingerprint, stamps, over_dummy=checkpoint.tensors is None)

    def overlaid(self, newer: "WeightFiles", tied: bool) -> "WeightFiles":
        """These weights, with the tensors that `newer` has in place of their own."""
        tensors = {**self.tensors, **newer.tensors}
        if tied and len(given := _TIED_NAMES & newer.tensors.keys()) == 1:
            tensors |= dict.fromkeys(_TIED_NAMES, newer.tensors[min(given)])
        stamps = {**self.stamps, **newer.stamps}
        return WeightFiles(
            tensors,
            hashlib.sha256((self.fingerprint + newer.fingerprint).encode()).hexdigest()[:32],
            {entry.path: stamps[entry.path] for entry in tensors.values()},
            self.over_dummy,
        )


class WeightWriter:
    """Checks and writes one rank's weights. `checkpoint` is the one that `decoder` was loaded from."""

    def __init__(self, decoder: Decoder, checkpoint: Checkpoint, ops: Ops, shard: Shard) -> None:
        self._placed, self._checkpoint, self._ops, self._shard = decoder.weights, checkpoint, ops, shard
        self._formats = decoder.weight_formats
        self._loaders = decoder_parts(checkpoint.spec, shard)

    def check(self, files: WeightFiles, parts: Collection[str]) -> set[str]:
        """Raises ConfigError unless `write` can take these parts. Returns the names that it would read."""
        ops = Ops(torch.device("meta"), self._ops.dtype, {}, input_formats=self._ops.input_formats)
        reader = WeightReader(self._checkpoint, ops, self._shard)
        stored = self._use(files, reader)
        for part in sorted(parts):
            self._loaders[part](reader)
            _check_formats(part, [format for _, format in reader.take_placed()], self._formats[part])
        for path in sorted({files.tensors[name].path for name in stored.names_read}):
            if _stamp(path) != files.stamps[path]:
                raise ConfigError(f"{path}, which the weights came from, has been changed or removed")
        return stored.names_read

    def write(self, files: WeightFiles, parts: Collection[str]) -> None:
        reader = _Overwriter(self._checkpoint, self._ops, self._shard)
        self._use(files, reader)
        for part in sorted(parts):
            reader.targets = iter(self._placed[part])
            self._loaders[part](reader)

    def _use(self, files: WeightFiles, reader: WeightReader) -> SafetensorsWeights:
        spec, meta = reader.spec, reader.ops.device.type == "meta"
        stored = reader.source = SafetensorsWeights(files.tensors, spec.quantization, meta)
        if files.over_dummy:
            reader.source = OverlaidWeights(stored, DummyWeights(spec, meta))
        return stored


class _Overwriter(WeightReader):
    """Places each weight over the one that was placed in the same turn at start-up."""

    targets: Iterator[Any]

    def place(self, weight: Weight, use: WeightUse = "dense") -> Weight:
        target: Weight = next(self.targets)
        target.copy_from(weight.map(self._on_device))
        return target

    def place_float32(self, values: Tensor) -> Tensor:
        target: Tensor = next(self.targets)
        return target.copy_(self._on_device(values))

    place_int32 = place_float32


def check_same_model(served: ModelSpec, new: ModelSpec) -> None:
    for field in dataclasses.fields(ModelSpec):
        old, other = getattr(served, field.name), getattr(new, field.name)
        if field.name not in _FREE_FIELDS and old != other:
            raise ConfigError(f"its config.json is of another model: {_difference(field.name, old, other)}")


def _difference(name: str, old: Any, new: Any) -> str:
    """Names the innermost field of a spec that differs."""
    if dataclasses.is_dataclass(old) and type(old) is type(new):
        inner = [
            (f"{name}.{f.name}", getattr(old, f.name), getattr(new, f.name)) for f in dataclasses.fields(old)
        ]
    elif isinstance(old, tuple) and isinstance(new, tuple):
        if len(old) != len(new):
            return f"it has {len(new)} {name}, and not {len(old)}"
        inner = [(f"{name}[{i}]", *pair) for i, pair in enumerate(zip(old, new, strict=True))]
    else:
        return f"{name} is {new!r:.80}, and not {old!r:.80}"
    return next(_difference(*entry) for entry in inner if entry[1] != entry[2])


def _check_formats(part: str, given: Sequence[str], held: Sequence[str]) -> None:
    if given != held:
        pairs = zip([*given, "nothing"], [*held, "nothing"], strict=False)
        found, expected = next(pair for pair in pairs if pair[0] != pair[1])
        raise ConfigError(f"the format of {part} differs: the update has {found}, and the server {expected}")


def _stamp(path: Path) -> _FileStamp:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns
