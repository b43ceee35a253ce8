"""The steps and the inputs of the probes of sparse attention (see probes.py).

A rounding error could change a selection, and selections are compared exactly. So an indexer's probe has
small integers, whose scores are the same in any order of summation. Many of them are ties.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from atomlike.ops import calls
from atomlike.ops.selection_scratch import SHRINK

_EXACT_SCALE = 0.125
_PREFILL_ROWS = 70  # enough for the largest tile, and for AITER


def steps(call: calls.SelectEntries | calls.AttendSelected) -> list[Sequence[tuple[int, int]]]:
    """Steps whose rows have fewer entries than a list holds, and more."""
    top_k = call.indices.shape[2]
    full = top_k * call.span
    decode = (full + 300, 1), (0, 1), (37, 1)
    if isinstance(call, calls.AttendSelected):  # its tiles take one row each, whatever the step
        return [decode, ((full + 300, 1),), ((0, 20),)]
    long_decode = ((max((SHRINK + 1) * top_k, 2 * full), 1),)  # a large top-k then takes a second round
    return [decode, long_decode, ((full + 300, 2), (0, 1)), ((max(full - 8, 0), _PREFILL_ROWS), (0, 3))]


def small_integers(normal: Tensor) -> Tensor:
    return normal.clamp_(-2, 2).round_()


def _lists(available: Sequence[int], top_k: int) -> Tensor:
    """For each count, a random selection from so many runs."""
    generator, lists = torch.Generator().manual_seed(0), torch.full((len(available), top_k), -1)
    for each, count in zip(lists, available, strict=True):
        each[:count] = torch.randperm(count, generator=generator)[:top_k].sort().values
    return lists.int()


def inputs(call: calls.Call, seq_lens: Sequence[int], random: dict[str, Any]) -> dict[str, Any]:
    """The fields that a probe needs beyond its `random` activations, which may be changed in place."""
    rows = len(seq_lens)
    match call:
        case calls.SelectEntries():
            for name in {"q", "head_weights"} & random.keys():
                small_integers(random[name])
            return {"scale": _EXACT_SCALE}
        case calls.AttendSelected():
            _, num_lists, top_k = call.indices.shape
            runs = [-(-length // call.span) for length in seq_lens for _ in range(num_lists)]
            return {"indices": _lists(runs, top_k).view(rows, num_lists, top_k).to(call.out.device)}
        case calls.JoinSelections():
            _, num_ranks, top_k = call.indices.shape
            held = [row * top_k // 2 for row in range(rows) for _ in range(num_ranks)]
            indices = _lists(held, top_k).view(rows, num_ranks, top_k).to(call.out.device)
            small_integers(random["scores"]).masked_fill_(indices < 0, -math.inf)
            return {"indices": indices}
    return {}
