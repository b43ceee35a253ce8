"""Sends a pipeline stage's intermediate tensors to the next stage, from a fixed amount of memory."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from atomlike.distributed import SEND_BUFFERS


class IntermediateSender:
    """Uses its buffers in turn, so that one step's tensors can be on their way while the next is computed.

    The buffers exist before the pools are sized, and no send allocates. Releasing each send's own tensor
    would not bound the memory: gloo reports a send as complete only once it has been waited for, and on a
    GPU a released tensor stays reserved until RCCL has finished with it.
    """

    def __init__(self, group: Any, to: int, size: int, like: Tensor) -> None:
        """One step sends at most `size` elements to the rank `to`, with the type and the device of `like`."""
        self._group, self._to = group, to
        self._buffers: deque[tuple[Tensor, Any]] = deque(
            (like.new_empty(size), None) for _ in range(SEND_BUFFERS)
        )

    def send(self, tensors: Sequence[Tensor]) -> None:
        buffer, earlier = self._buffers.popleft()
        if earlier is not None:
            # gloo makes this thread wait, and RCCL makes the stream wait. Neither can deadlock: the next
            # stage already has the earlier step's plan, and needs nothing else from this stage to run it.
            earlier.wait()
        # [tensors, num_tokens, hidden_size]
        packed = buffer[: len(tensors) * tensors[0].numel()].view(len(tensors), *tensors[0].shape)
        for place, tensor in zip(packed, tensors, strict=True):
            place.copy_(tensor)  # a float32 residual is rounded here, once for each stage
        self._buffers.append((buffer, dist.isend(packed, self._to, self._group)))
