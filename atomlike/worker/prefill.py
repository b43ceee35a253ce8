"""Runs a CPU's prefill steps from a recording, as mono runs its decode steps.

A prefill op is long enough to push the interpreter out of the CPU's caches, so Python between ops is slow.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from atomlike.mono.cpu import CpuRuntime
from atomlike.ops.calls import Take
from atomlike.ops.ops import Ops
from atomlike.ops.record import record

# A recording never frees its activations, and in a longer step Python's share of the time is small.
MAX_RECORDED_TOKENS = 512


class RecordedPrefill:
    """One recording for any step of up to `max_num_tokens`. The runtime must take every op of the model."""

    def __init__(
        self,
        runtime: CpuRuntime,
        ops: Ops,
        max_num_tokens: int,
        forward: Callable[[Ops, Tensor], Sequence[Tensor]],
    ) -> None:
        """`forward(ops, logits_indices)` is the forward pass over the padded inputs."""
        self._logits_indices = torch.zeros(max_num_tokens, dtype=torch.int32)
        recording = record(ops, lambda ops: forward(ops, self._logits_indices))
        calls, self._outputs = recording.calls, recording.outputs
        # From its first `Take` on, the last pipeline stage computes only the rows in `logits_indices`.
        cut = next((index for index, call in enumerate(calls) if isinstance(call, Take)), len(calls))
        self._on_all_rows = runtime.build(calls[:cut])
        self._on_logits_rows = runtime.build(calls[cut:]) if calls[cut:] else None

    def run(self, num_tokens: int, logits_indices: Tensor | None) -> list[Tensor]:
        """What `ModelRunner.forward` returns. The tensors are valid until the next run."""
        self._on_all_rows(num_tokens)
        num_rows = num_tokens
        if self._on_logits_rows:
            logits_indices = torch.arange(num_tokens) if logits_indices is None else logits_indices
            num_rows = len(logits_indices)
            self._logits_indices[:num_rows] = logits_indices
            self._on_logits_rows(num_rows)
        first, *rest = self._outputs
        return [first[:num_rows], *(output[:num_tokens] for output in rest)]
