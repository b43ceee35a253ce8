"""Passes a step's intermediate tensors from one pipeline stage to the next, packed into a single transfer."""

import math
from collections import deque
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from msgspec import Struct
from torch import Tensor

from atomlike.distributed import SEND_BUFFERS

_ALIGNMENT = 16


class Packing(Struct, frozen=True):
    """Where a stage's input tensors lie in the bytes of a transfer. They follow each other."""

    tensors: list[tuple[tuple[int, ...], str]]  # for each, the shape of one token's part, and the dtype
    max_num_tokens: int

    @classmethod
    def of(cls, tensors: Sequence[Tensor]) -> "Packing":
        described = [(tuple(x.shape[1:]), str(x.dtype).removeprefix("torch.")) for x in tensors]
        return cls(described, max(map(len, tensors), default=0))

    def _sizes(self, num_tokens: int) -> list[int]:
        return [
            num_tokens * math.prod(shape) * getattr(torch, dtype).itemsize for shape, dtype in self.tensors
        ]

    def offsets(self, num_tokens: int) -> list[int]:
        """Each tensor's first byte, followed by the size of the transfer."""
        return list(accumulate((size + -size % _ALIGNMENT for size in self._sizes(num_tokens)), initial=0))

    def unpack(self, packed: Tensor, num_tokens: int) -> list[Tensor]:
        """The tensors, as views of the bytes `packed`."""
        places = zip(self.tensors, self.offsets(num_tokens), self._sizes(num_tokens), strict=False)
        return [
            packed[offset : offset + size].view(getattr(torch, dtype)).view(num_tokens, *shape)
            for (shape, dtype), offset, size in places
        ]


class IntermediateSender:
    """Uses its buffers in turn, so that one step's tensors can be on their way while the next is computed.

    The buffers exist before the pools are sized, and no send allocates. Releasing each send's own tensor
    would not bound the memory: gloo reports a send as complete only once it has been waited for, and on a
    GPU a released tensor stays reserved until RCCL has finished with it.
    """

    def __init__(self, group: Any, to: int, packing: Packing, device: torch.device) -> None:
        self._group, self._to, self._packing = group, to, packing
        self.buffer_bytes = packing.offsets(packing.max_num_tokens)[-1]
        self._buffers: deque[tuple[Tensor, Any]] = deque(
            (torch.empty(self.buffer_bytes, dtype=torch.uint8, device=device), None)
            for _ in range(SEND_BUFFERS)
        )

    def send(self, tensors: Sequence[Tensor]) -> None:
        buffer, earlier = self._buffers.popleft()
        if earlier is not None:
            # gloo makes this thread wait, and RCCL makes the stream wait. Neither can deadlock: the next
            # stage already has the earlier step's plan, and needs nothing else from this stage to run it.
            earlier.wait()
        num_tokens = len(tensors[0])
        packed = buffer[: self._packing.offsets(num_tokens)[-1]]
        for place, tensor in zip(self._packing.unpack(packed, num_tokens), tensors, strict=True):
            place.copy_(tensor)  # a float32 residual is rounded here, once for each stage
        self._buffers.append((buffer, dist.isend(packed, self._to, self._group)))


def receive_intermediates(group: Any, source: int, tensors: Sequence[Tensor]) -> None:
    """Fills `tensors` with what the rank `source` sends next."""
    packing, num_tokens = Packing.of(tensors), len(tensors[0])
    packed = tensors[0].new_empty(packing.offsets(num_tokens)[-1], dtype=torch.uint8)
    dist.recv(packed, source, group)
    torch._foreach_copy_(list(tensors), packing.unpack(packed, num_tokens))
