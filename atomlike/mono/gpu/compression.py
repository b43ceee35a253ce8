"""What the tiles of the compressor and of the hyper-connections touch, for standard_kernels.py."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from atomlike.mono.gpu.stage import Access, Ints, block, reads, writes
from atomlike.ops.triton.launch import cdiv

_Touched = tuple[tuple[Access, ...], Ints]


def pool_groups(args: Mapping[str, Any], tiles: Ints) -> _Touched:
    first_rows, head_dim = tiles[:, 0] * args["M"], args["HEAD_DIM"]
    rows, features = (
        (np.maximum(first_rows - args["G"] + 1, 0), first_rows + args["M"]),
        block(tiles[:, 1], args["N"]),
    )
    accesses = writes(args["pooled"], block(tiles[:, 0], args["M"]), features)
    for name in ("values", "gates"):
        accesses += reads(args[name].unflatten(1, (-1, head_dim)), rows, None, features)
    # No tile reads a token from the tails that this step stores there.
    return accesses + writes(args["tails"][:1], scattered=True), first_rows


def write_entries(args: Mapping[str, Any], tiles: Ints) -> _Touched:
    accesses = reads(args["pooled"], block(tiles[:, 0], args["M"])) + writes(
        args["cache"][:1], scattered=True
    )
    return accesses, tiles[:, 0] * args["M"]


def update_streams(args: Mapping[str, Any], tiles: Ints) -> _Touched:
    rows, width = block(tiles[:, 0], args["M"]), args["WIDTH"]
    columns = block(tiles[:, 1], cdiv(cdiv(width, args["N"]), args["splits"]) * args["N"])
    streams, total = (args[name].unflatten(1, (-1, width)) for name in ("streams", "total"))
    accesses = (
        reads(streams, rows, None, columns) + reads(args["x"], rows, columns) + reads(args["mixing"], rows)
    )
    accesses += writes(total, rows, None, columns) + writes(args["sums"], rows, block(tiles[:, 1]))
    return accesses, tiles[:, 0] * args["M"]


def read_streams(args: Mapping[str, Any], tiles: Ints) -> _Touched:
    rows = block(tiles[:, 0], args["M"])
    accesses = reads(args["sums"], rows) + reads(args["total"].unflatten(1, (-1, args["WIDTH"])), rows)
    return accesses + writes(args["out"], rows) + writes(args["logits"], rows), tiles[:, 0] * args["M"]
