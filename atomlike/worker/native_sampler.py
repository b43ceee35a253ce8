"""Samples from a CPU mono program's logits with no call into torch or NumPy.

Such a call costs up to 0.2 ms here, because the step has pushed the library's code out of the CPU's caches.
"""

import struct

import torch
from torch import Tensor

from atomlike.mono.cpu import CpuRuntime
from atomlike.ops.calls import Sample


class NativeSampler:
    def __init__(self, runtime: CpuRuntime, logits: Tensor, num_settings: int) -> None:
        """`logits` is the program's output, [padded tokens, vocab_size]."""
        self._row = struct.Struct(f"{num_settings}f")
        settings = torch.zeros(len(logits), num_settings, dtype=torch.float32)
        token_ids = torch.zeros(len(logits), dtype=torch.int32)
        self.call = Sample(logits, settings, token_ids)
        self._run = runtime.build([self.call])
        self._settings, self._token_ids = settings.numpy().data.cast("B"), token_ids.numpy().data

    def set_row(self, row: int, settings: tuple[float, ...]) -> None:
        """The row keeps these settings until it is given others."""
        self._row.pack_into(self._settings, row * self._row.size, *settings)

    def sample(self, num_rows: int) -> list[int]:
        self._run(num_rows)
        return self._token_ids[:num_rows].tolist()
