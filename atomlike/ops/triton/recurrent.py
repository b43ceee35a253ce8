"""What the recurrent kernels share: their metadata's constants, and ReplaySSM's rings of records."""

from dataclasses import fields
from typing import Any

import triton
import triton.language as tl

from atomlike.ops import batch, calls
from atomlike.ops.triton.tiles import row_at

PREVIOUS_ROW = tl.constexpr(batch.PREVIOUS_ROW)
NO_REPLAY = tl.constexpr(batch.NO_REPLAY)


@triton.jit
def record_at(records, ring, position, RING_LEN: tl.constexpr, WIDTH: tl.constexpr):
    return row_at(records, ring * RING_LEN + position % RING_LEN, WIDTH)


def replay_arguments(call: calls.CausalConv1d | calls.GatedDeltaRule) -> dict[str, Any]:
    """A kernel's arguments for ReplaySSM. Without it they are all None, which compiles that code out."""
    replay, records = call.metadata.replay, call.records
    args = {field.name: replay and getattr(replay, field.name) for field in fields(batch.ReplayMetadata)}
    return args | {"records": records, "RING_LEN": None if records is None else records.shape[1]}
