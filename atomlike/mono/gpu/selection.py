"""What the tiles of an indexer's kernels touch, and the scratch memory that all layers' indexers share."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from atomlike.mono.gpu.stage import Access, Ints, block, reads, writes
from atomlike.mono.gpu.target import MAX_ROWS, Target
from atomlike.ops.triton.launch import Launch

_Touched = tuple[tuple[Access, ...], Ints]  # the accesses, and each tile's first row


def score_entries(args: Mapping[str, Any], tiles: Ints) -> _Touched:
    rows = tiles[:, 0] + args["first_row"]
    accesses = reads(args["q"], block(rows)) + reads(args["head_weights"], block(rows))
    accesses += reads(args["k_cache"][:1])
    return accesses + writes(args["out"], block(tiles[:, 0]), scattered=True), rows


def keep_best(args: Mapping[str, Any], tiles: Ints) -> _Touched:
    """Any round may be the one that writes the result. Its first split then does."""
    row, j, split = tiles.T
    own, rows = (block(row), block(j)), row + args["first_row"]
    accesses = reads(args["scores"], *own) + reads(args["ids"], *own)
    if args["kept_ids"] is not args["ids"]:
        for name in ("kept_scores", "kept_ids"):
            accesses += writes(args[name], *own, scattered=True)
    for name in ("out", "out_scores"):
        accesses += writes(args[name], (rows, rows + (split == 0)), block(j))
    return accesses, rows


def join(args: Mapping[str, Any], tiles: Ints) -> _Touched:
    row = block(tiles[:, 0])
    return reads(args["indices"], row) + reads(args["scores"], row) + writes(args["out"], row), tiles[:, 0]


def sharing_scratch(target: Target, launches: list[Launch]) -> list[Launch]:
    """The scores of long contexts are large, so the programs for all numbers of rows share them too."""
    scratch = [launch.args[name] for launch in launches[1:] for name in ("scores", "ids")]
    shared: dict[int, Tensor] = {}  # by the id of the tensor that it replaces
    for index, x in enumerate(scratch):
        name = f"candidates {max(index, 1)}"  # the first round's scores stand in for its ids
        shared[id(x)] = target.scratch(name, scratch[0], MAX_ROWS, *x.shape[1:])[: len(x)].view(x.dtype)
    return [
        replace(launch, args={name: shared.get(id(value), value) for name, value in launch.args.items()})
        for launch in launches
    ]
