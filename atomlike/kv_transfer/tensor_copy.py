"""Copies between flat uint8 tensors. On a GPU they use a stream of their own, not the model's."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from atomlike.kv_transfer.copy_list import CopyList

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# A piece of this size gets a copy call of its own. Smaller ones of equal length share one indexed copy.
_LARGE_PIECE_BYTES = 32 << 10


def copy(target: Tensor, source: Tensor, pieces: CopyList) -> None:
    """Copy the pieces, on one device or between two, and return when the bytes are in `target`."""
    device = source.device if target.is_cpu else target.device
    with torch.inference_mode(), _own_stream(device):
        if target.device == source.device:
            _copy_on_device(target, source, pieces)
        else:
            packed = source.new_empty(pieces.nbytes)
            _copy_on_device(packed, source, pieces.packing())
            _copy_on_device(target, packed.to(target.device), pieces.unpacking())


def checksum(source: Tensor, pieces: CopyList) -> int:
    """The CRC-32 of the pieces' sources, laid end to end."""
    packed = torch.empty(pieces.nbytes, dtype=torch.uint8, device="cpu")
    copy(packed, source, pieces.packing())
    return zlib.crc32(packed.numpy().data)


@contextmanager
def _own_stream(device: torch.device) -> Iterator[None]:
    if device.type == "cpu":
        yield
        return
    stream = torch.cuda.Stream(device)
    with torch.cuda.device(device), torch.cuda.stream(stream):  # A new thread would otherwise use GPU 0 too.
        yield
    stream.synchronize()


def _copy_on_device(target: Tensor, source: Tensor, pieces: CopyList) -> None:
    for length in np.unique(pieces.lengths).tolist():
        chosen = pieces.lengths == length
        sources, targets = pieces.sources[chosen], pieces.targets[chosen]
        if length >= _LARGE_PIECE_BYTES or len(sources) < 8:
            for begin, into in zip(sources.tolist(), targets.tolist(), strict=True):
                target[into : into + length] = source[begin : begin + length]
            continue
        word = int(np.gcd.reduce(np.concatenate([sources, targets, [length, 8]])))
        reads, writes = (torch.from_numpy(at // word).to(source.device) for at in (sources, targets))
        _windows(target, length, word)[writes] = _windows(source, length, word)[reads]


def _windows(memory: Tensor, length: int, word: int) -> Tensor:
    """A view whose row i is the `length` bytes that start at word i."""
    return memory[: len(memory) // word * word].view(_WORDS[word]).unfold(0, length // word, 1)
