"""Turn a forward pass into a list of calls, by running it on an `Ops` that collects them and runs none."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields

import torch
from torch import Tensor

from atomlike.ops.calls import Call
from atomlike.ops.ops import Ops

# Given a step's calls, returns the activations that must still be readable when the step is over.
Keep = Callable[[Sequence[Call]], Iterable[Tensor]]


@dataclass(frozen=True)
class Recording:
    """Calls over real tensors. Fill the batch's tensors, run the calls in order, and read `outputs`.

    A runtime may run only the first rows of every activation.
    """

    calls: list[Call]
    outputs: Sequence[Tensor]


def operands(call: Call) -> Iterator[tuple[Tensor, bool]]:
    """Yield a call's activations, vectors and caches, each with whether the call writes it."""
    for field in fields(call):
        value = getattr(call, field.name)
        for item in value if isinstance(value, tuple) else (value,):
            if isinstance(item, Tensor):
                yield item, field.name in call.writes


class _Recorder(Ops):
    def __init__(self, ops: Ops, allocate: Callable[[int, tuple[int, ...], torch.dtype], Tensor]) -> None:
        super().__init__(ops.device, ops.dtype, ops.choices)
        self.calls: list[Call] = []
        self.buffers: list[Tensor] = []
        self._allocate = allocate

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        self.buffers.append(self._allocate(len(self.buffers), shape, dtype or self.dtype))
        return self.buffers[-1]

    def run(self, call: Call) -> None:
        self.calls.append(call)


def record(
    ops: Ops, forward: Callable[[Ops], Sequence[Tensor]], keep: Keep | None = None, reuse_delay: int = 0
) -> Recording:
    """Record `forward`, reusing each activation's memory from `reuse_delay` calls after its last reader.

    Only buffers of one shape and type share memory, so row i of one buffer is always row i of the next.
    `forward` runs twice: on the meta device to find the buffers' lifetimes, and then on real memory.
    """
    dry_run = _Recorder(ops, lambda _, shape, dtype: torch.empty(shape, dtype=dtype, device="meta"))
    outputs = forward(dry_run)
    owners = _share_buffers(dry_run, [*outputs, *(keep(dry_run.calls) if keep else ())], reuse_delay)
    # `empty_like` of a meta tensor would import SymPy, which takes a fifth of a small model's start-up.
    needed = {owner: dry_run.buffers[owner] for owner in set(owners)}
    memory = {owner: torch.empty(x.shape, dtype=x.dtype, device=ops.device) for owner, x in needed.items()}
    final = _Recorder(ops, lambda index, *_: memory[owners[index]])
    return Recording(final.calls, forward(final))


def _share_buffers(dry_run: _Recorder, kept: Sequence[Tensor], delay: int) -> list[int]:
    """For each buffer, the earliest buffer whose memory it can take."""

    def storage(tensor: Tensor) -> int:
        return id(tensor if tensor._base is None else tensor._base)

    first_use: dict[int, int] = {}
    last_use: dict[int, int] = {}
    for time, call in enumerate(dry_run.calls):
        for tensor, _ in operands(call):
            first_use.setdefault(storage(tensor), time)
            last_use[storage(tensor)] = time
    last_use |= {storage(tensor): len(dry_run.calls) for tensor in kept}

    owners = []
    busy_until: dict[tuple[torch.Size, torch.dtype], dict[int, int]] = {}
    for index, buffer in enumerate(dry_run.buffers):
        same_kind = busy_until.setdefault((buffer.shape, buffer.dtype), {})
        owner = next((owner for owner, time in same_kind.items() if time < first_use[id(buffer)]), index)
        same_kind[owner] = last_use[id(buffer)] + delay
        owners.append(owner)
    return owners
