"""Collectives as two stages: one writes this rank's message into every mailbox, and one reads its own.

A slot is laid out as [T, source rank, width]. An all-reduce sums it in order of rank, so every rank gets the
same bits. The other collectives copy it out.

A large all-reduce is a reduce-scatter and then an all-gather, with a third stage between them. That costs one
more hand-off, but a link carries 2 / ranks of the message instead of all of it.

Exchange k uses the slot of exchange k - 4, and a rank sends it only after it has received all of k - 2. Its
peers had by then sent k - 2, and so had finished reading k - 4. With two slots the same rule would make each
exchange wait for the one before it, even where the two are independent.
"""

from dataclasses import dataclass, replace

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from atomlike.errors import ConfigError
from atomlike.mono.gpu import mailbox
from atomlike.mono.gpu.columns import column_indices, column_tiles, elementwise_sizes
from atomlike.mono.gpu.mailbox import Mailbox
from atomlike.mono.gpu.stage import Access, PeerExchange, Stage, block, grid, reads, writes
from atomlike.mono.gpu.target import Target
from atomlike.ops import calls
from atomlike.ops.triton.launch import cdiv, padded
from atomlike.ops.triton.tiles import load_f32, store

_ELEMENTS = 8192  # in a receiving tile: a whole row of the residual stream, for the norm that follows
_RELAYED_ELEMENTS = 128  # in a tile of the stage between the halves of a large all-reduce
# An MI355X's link takes 3.4 us for this much, so by estimate the saving then pays for the hand-off.
LARGE_BYTES = 256 << 10


@triton.jit
def send(
    at, num_tokens, x, x_row, x_rank, places, WIDTH: tl.constexpr, SCATTER: tl.constexpr, ROWS: tl.constexpr,
    N: tl.constexpr,
):  # fmt: skip
    """`places` has this rank's [T, WIDTH] place in each rank's slot.

    The ranks' messages begin `x_rank` apart, or if that is None, all get the same. With SCATTER they lie side
    by side, and a tile's columns count through all of them.
    """
    for start in range(at[1], at[2], N):
        row, column, inside = column_indices(start, at[2], num_tokens, ROWS, N)
        values = tl.load(x + row * x_row + column, inside)
        for rank in tl.static_range(len(places)):
            place = places[rank] + row * (len(places) * WIDTH) + column
            if SCATTER:
                tl.store(place - rank * WIDTH, values, inside & (column // WIDTH == rank))
            else:
                if x_rank is not None and rank > 0:
                    values = tl.load(x + row * x_row + rank * x_rank + column, inside)
                tl.store(place, values, inside)


@triton.jit
def receive(at, slot, outs, out_row, PARTS: tl.constexpr, WIDTH: tl.constexpr, N: tl.constexpr):
    """Sum one row of [T, PARTS, WIDTH] over its parts, into each of `outs`."""
    row, column = at[0], at[1] * N + tl.arange(0, N)
    if slot.dtype.element_ty.is_int():  # an indexer's selections, which are only ever copied
        values = tl.load(slot + row * WIDTH + column, column < WIDTH)
        tl.store(outs[0] + row * out_row + column, values, column < WIDTH)
    else:
        total = tl.full((N,), 0, tl.float32)
        for part in tl.static_range(PARTS):
            total += load_f32(slot + (row * PARTS + part) * WIDTH + column, column < WIDTH)
        for index in tl.static_range(len(outs)):
            store(outs[index] + row * out_row + column, total, column < WIDTH)


def takes(call: calls.Collective) -> bool:
    group = call.group
    slot_bytes = call.out.nbytes * (group.size if isinstance(call, calls.AllReduce) else 1)
    typed = call.x.is_floating_point() or not isinstance(call, calls.AllReduce)
    fits = group.size <= mailbox.MAX_RANKS and slot_bytes <= mailbox.SLOT_BYTES
    return group.peers is not None and call.x[0].is_contiguous() and typed and fits


@dataclass(frozen=True)
class _Slot:
    exchange: PeerExchange
    own: Tensor  # [T, ranks, width] in this rank's mailbox
    places: tuple[Tensor, ...]  # this rank's [T, width] of it, in every rank's mailbox


def _next_slot(box: Mailbox, earlier: list[PeerExchange], like: Tensor, width: int) -> _Slot:
    if len(earlier) == mailbox.MAX_EXCHANGES:
        raise ConfigError(f"a step has more than {mailbox.MAX_EXCHANGES} exchanges between ranks")
    after = earlier[-mailbox.SLOTS // 2] if len(earlier) >= mailbox.SLOTS // 2 else None
    earlier.append(exchange := PeerExchange(box, len(earlier), after))
    slots = box.slot(exchange.index, (len(like), len(box.by_rank), width), like.dtype)
    return _Slot(exchange, slots[box.rank], tuple(slot[:, box.rank] for slot in slots))


def stages(target: Target, call: calls.Collective, earlier: list[PeerExchange]) -> list[Stage]:
    """`earlier` is the segment's exchanges within this group so far. This call's are appended."""
    box, ranks, out = target.mailbox(call.group), call.group.size, call.out.view(len(call.x), -1)
    x = call.x.view(len(call.x), ranks if isinstance(call, calls.AllToAll) else 1, -1)
    large = isinstance(call, calls.AllReduce) and ranks > 2 and x.nbytes >= LARGE_BYTES
    width = x.shape[2] // ranks if large and x.shape[2] % ranks == 0 else x.shape[2]
    slot = _next_slot(box, earlier, x, width)
    result = [_sending(f"{call.name}.send", target, x, slot)]
    if width < x.shape[2]:
        scattered, slot = slot, _next_slot(box, earlier, x, width)
        result.append(_receiving(f"{call.name}.relay", scattered, slot.places, slot.exchange))
    return [*result, _receiving(f"{call.name}.receive", slot, (out,))]


def _in_mailbox(accesses: tuple[Access, ...]) -> tuple[Access, ...]:
    return tuple(replace(access, in_mailbox=True) for access in accesses)


def _sending(name: str, target: Target, x: Tensor, slot: _Slot) -> Stage:
    """`x` is [T, 1 or ranks, columns]. If it has more columns than a place, it is scattered."""
    (num_tokens, messages, columns), width = x.shape, slot.own.shape[2]
    tiles, scatter = column_tiles(columns, target.workgroups), width < columns
    arguments = {
        "x": x, "x_row": x.stride(0), "x_rank": x.stride(1) if messages > 1 else None, "places": slot.places,
        "WIDTH": width, "SCATTER": scatter, **elementwise_sizes(num_tokens, tiles),
    }  # fmt: skip
    accesses = reads(x, None, None, (tiles[:, 1], tiles[:, 2]))
    for rank, place in enumerate(slot.places):
        first, end = np.maximum(tiles[:, 1:] - scatter * rank * width, 0).T
        accesses += _in_mailbox(writes(place, None, (first, end)))
    return Stage(name, send, arguments, tiles, accesses, light=True, sends=slot.exchange)


def _receiving(name: str, slot: _Slot, outs: tuple[Tensor, ...], sends: PeerExchange | None = None) -> Stage:
    """`outs` is the call's output or, with `sends`, this rank's places in the next slot."""
    num_tokens, width = outs[0].shape
    parts = slot.own.view(num_tokens, -1, width)
    n = min(padded(width), _RELAYED_ELEMENTS if sends else _ELEMENTS)
    tiles = grid(num_tokens, cdiv(width, n))
    row, columns = block(tiles[:, 0]), block(tiles[:, 1], n)
    arguments = {
        "slot": parts, "outs": outs, "out_row": outs[0].stride(0), "PARTS": parts.shape[1], "WIDTH": width,
        "N": n,
    }  # fmt: skip
    written = sum((writes(out, row, columns) for out in outs), ())
    accesses = _in_mailbox(reads(parts, row, None, columns)) + (_in_mailbox(written) if sends else written)
    return Stage(
        name,
        receive,
        arguments,
        tiles,
        accesses,
        tiles[:, 0],
        light=True,
        sends=sends,
        receives=slot.exchange,
    )
