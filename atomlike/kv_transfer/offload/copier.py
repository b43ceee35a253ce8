"""Copies blocks between a rank's KV pools and host memory.

Outside the pool, a block is its parts laid end to end, without padding. On a GPU, whole blocks pass through a
pinned buffer on a stream of their own. Those are plain contiguous copies, which need no kernel and no device
memory, and the parts are picked out on the host.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from atomlike.kv_transfer.offload.tiers import BATCH_BYTES, Buffer
from atomlike.protocol.cache_spec import PoolLayout


class BlockCopier:
    """Calls come from one thread at a time. The pools may move between calls, as they do during sleep."""

    def __init__(self, layouts: Sequence[PoolLayout], memory: Sequence[Tensor], staged: bool = False) -> None:
        """`staged` makes a CPU's pools take a GPU's path."""
        self._pools = memory
        self._spans = [_spans(layout) for layout in layouts]
        self.block_bytes = [sum(part.nbytes for part in layout.parts) for layout in layouts]  # by group
        device = memory[0].device
        self._stream = None if device.type == "cpu" else torch.cuda.Stream(device)
        self._staging = None
        if staged or self._stream:
            size = max(BATCH_BYTES, *(layout.block_bytes for layout in layouts))
            self._staging = torch.zeros(size, dtype=torch.uint8, device="cpu", pin_memory=bool(self._stream))

    def read(self, group: int, blocks: Sequence[int]) -> list[Buffer]:
        buffers = []
        for batch, rows in self._batches(group, blocks):
            self._exchange(group, batch, to_pool=False)
            buffers += [np.concatenate([row[inside] for inside, _ in self._spans[group]]) for row in rows]
        return buffers

    def write(self, group: int, blocks: Sequence[int], buffers: Sequence[Buffer]) -> None:
        remaining = iter(buffers)
        for batch, rows in self._batches(group, blocks):
            for row in rows:
                buffer = next(remaining)
                for inside, packed in self._spans[group]:
                    row[inside] = buffer[packed]
            self._exchange(group, batch, to_pool=True)

    def _batches(self, group: int, blocks: Sequence[int]) -> Iterator[tuple[Sequence[int], list[Buffer]]]:
        """Some of the blocks, and where the host has each: in the pool itself, or in the pinned buffer."""
        pool = self._pools[group]
        if self._staging is None:
            rows = pool.numpy()
            yield blocks, [rows[block] for block in blocks]
            return
        count, stride = len(self._staging) // pool.shape[1], pool.shape[1]
        rows = self._staging.numpy()[: count * stride].reshape(count, stride)
        for start in range(0, len(blocks), count):
            batch = blocks[start : start + count]
            yield batch, list(rows[: len(batch)])

    def _exchange(self, group: int, blocks: Sequence[int], *, to_pool: bool) -> None:
        """Copy between these blocks and the start of the pinned buffer, and wait until that is done."""
        if self._staging is None:
            return
        pool = self._pools[group]
        stride = pool.shape[1]
        # A new thread is on GPU 0. Leaving the stream would return to that, and make a context there.
        on_device = torch.cuda.device(pool.get_device())
        try:
            with torch.inference_mode(), on_device, torch.cuda.stream(self._stream):
                for start, end in _runs(blocks):
                    in_pool = pool[blocks[start] : blocks[start] + end - start].view(-1)
                    on_host = self._staging[start * stride : end * stride]
                    target, source = (in_pool, on_host) if to_pool else (on_host, in_pool)
                    target.copy_(source, non_blocking=True)
        finally:
            if self._stream:
                self._stream.synchronize()


def _spans(layout: PoolLayout) -> list[tuple[slice, slice]]:
    """Each run of parts that has no padding: its bytes in a pool's block, and in a packed one."""
    runs: list[list[int]] = []
    for part, offset in zip(layout.parts, layout.offsets, strict=True):
        if not runs or runs[-1][1] != offset:
            runs.append([offset, offset])
        runs[-1][1] += part.nbytes
    spans, packed = [], 0
    for start, end in runs:
        spans.append((slice(start, end), slice(packed, packed + end - start)))
        packed += end - start
    return spans


def _runs(blocks: Sequence[int]) -> Iterator[tuple[int, int]]:
    """The first index of each run of consecutive blocks, and the index after its last."""
    start = 0
    for end in range(1, len(blocks) + 1):
        if end == len(blocks) or blocks[end] != blocks[end - 1] + 1:
            yield start, end
            start = end
