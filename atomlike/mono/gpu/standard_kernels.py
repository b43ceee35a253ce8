"""Stages that run the standard path's Triton kernels, one tile at a time.

This file adds only what the schedule needs to know: which parts of which tensors each tile reads and writes.
A cache is represented by its first block, since the blocks that a tile uses depend on the step.
Likewise, ReplaySSM's records are represented by their first ring.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
from torch import Tensor

from atomlike.mono.gpu import compression, row_merge, selection
from atomlike.mono.gpu.stage import Access, Ints, LiveRows, Span, Stage, Variable, block, grid, reads, writes
from atomlike.mono.gpu.target import Target
from atomlike.ops import calls
from atomlike.ops.triton import launches_for
from atomlike.ops.triton.cards import CardConfig
from atomlike.ops.triton.launch import Launch, by_head, cdiv, padded

Arguments = Mapping[str, Any]
_Touched = tuple[tuple[Access, ...], Ints]  # the accesses, and each tile's first row
# Arguments whose values differ between row buckets.
_BY_BUCKET = ("num_seqs", "splits", "busy_splits", "parts_row", "lse_row", "end_row")
# These read far more than their accesses show, such as a cache or a matrix, or search what they have read.
_HEAVY = ("attend", "delta_recurrent", "score_entries", "keep_best", "join", "pool_groups", "update_streams")
_BYTES_PER_CHOICE = 40 << 10  # routing takes about 170 instructions for each expert that it chooses
# These get larger tiles, so that a few short rows are a single task, which is cheap to recompute. A long row
# is a tile by itself, as in the reduction that it follows.
_STREAMING = (
    calls.Add, calls.RMSNorm, calls.AddRMSNorm, calls.LayerNorm, calls.Activate, calls.Concat,
    calls.RopeWrite, calls.NormAllHeads, calls.ScaleByPosition, calls.Rotate,
)  # fmt: skip
_STREAMING_SCALE = 4
# The arguments through which an op's stages pass results. All layers use the same memory for them.
_SCRATCH = ("parts", "parts_lse", "sums", "pooled")


def _vectors(i: Ints, count: int, heads: int) -> tuple[Span, Span]:
    """The rows and heads of the i-th `count` vectors of [T, heads, width]."""
    (row, head), (last_row, last_head) = np.divmod(i * count, heads), np.divmod((i + 1) * count - 1, heads)
    one_row = row == last_row
    return (row, last_row + 1), (head * one_row, np.where(one_row, last_head + 1, heads))


def _first_block(cache: Tensor | None) -> Tensor | None:
    return None if cache is None else cache[:1]


def _rowwise(
    args: Arguments, tiles: Ints, cut: str = "", whole: str = "", written: str = "out", wide: bool = False
) -> _Touched:
    """The accesses of a kernel whose tile is M vectors by N columns.

    `cut` names the inputs of which a tile reads its own columns, and `whole` those of which it reads all
    columns. `written` names the outputs. `wide` says that a tile covers all the columns.
    """
    count, heads = args["M"], args.get("NUM_HEADS", 1)
    columns = None if wide else block(tiles[:, 1], args["N"])
    accesses: tuple[Access, ...] = ()
    for names, span in ((cut, columns), (whole, None)):
        for name in names.split():
            for tensor in args[name] if isinstance(args[name], tuple) else (args[name],):
                one_gate = tensor.shape[-1] == 1
                accesses += reads(
                    by_head(tensor), *_vectors(tiles[:, 0], count, heads), None if one_gate else span
                )
    for name in written.split():
        # Outputs are dense, so a tile that straddles rows still has a box of its own in this view.
        accesses += writes(args[name].flatten(0, -2), block(tiles[:, 0], count), columns)
    return accesses, tiles[:, 0] * count // heads


def _take(args: Arguments, tiles: Ints) -> _Touched:
    accesses, first_rows = _rowwise(args, tiles)
    return accesses + reads(args["x"], None, block(tiles[:, 1], args["N"])), first_rows


def _rope_write(args: Arguments, tiles: Ints) -> _Touched:
    i, keys, count = tiles[:, 0], tiles[:, 1] == 1, args["M"]
    rows, heads = _vectors(i, count, args["NUM_HEADS"])
    kv_rows, kv_heads = _vectors(i, count, args["NUM_KV_HEADS"])

    def only(span: Span, where: Any) -> Span:
        assert span is not None
        return span[0] * where, span[1] * where

    accesses = reads(args["q"], only(rows, ~keys), heads) + reads(args["cos_sin"], only(rows, ~keys))
    accesses += writes(args["out"].flatten(0, 1), only(block(i, count), ~keys))
    accesses += reads(args["cos_sin"], only(kv_rows, keys))
    for name in ("k", "v"):
        accesses += reads(args[name], only(kv_rows, keys), kv_heads)
        accesses += writes(_first_block(args[f"{name}_cache"]), only((0, 1), keys), scattered=True)
    return accesses, i * count // np.where(keys, args["NUM_KV_HEADS"], args["NUM_HEADS"])


def _rotate_tail(args: Arguments, tiles: Ints) -> _Touched:
    accesses, first_rows = _rowwise(args, tiles, wide=True)
    rows, heads = _vectors(tiles[:, 0], args["M"], args["NUM_HEADS"])
    for name in ("x", "lse", "other", "other_lse"):
        accesses += reads(args[name], rows, heads)
    return accesses + reads(args["cos_sin"], rows), first_rows


def _attend(args: Arguments, tiles: Ints) -> _Touched:
    (row, j, split), group, tile_heads = tiles.T, args["GROUP"], args["TILE_HEADS"]
    kv_head, part = np.divmod(j, cdiv(group, tile_heads))
    heads = kv_head * group + part * tile_heads, kv_head * group + np.minimum((part + 1) * tile_heads, group)
    accesses = reads(args["q"], block(row), heads) + reads(args["indices"], block(row), block(kv_head))
    for name in ("k_cache", "v_cache"):
        accesses += reads(_first_block(args[name]), None, None, block(kv_head))
    if args["splits"] == 1:
        return accesses + writes(args["out"], block(row), heads) + writes(args["lse"], block(row), heads), row
    for name in ("parts", "parts_lse"):
        accesses += writes(args[name], block(row), block(split), heads)
    return accesses, row


def _merge(args: Arguments, tiles: Ints) -> _Touched:
    accesses, first_rows = _rowwise(args, tiles)
    rows, heads = _vectors(tiles[:, 0], args["M"], args["NUM_HEADS"])
    accesses += reads(args["parts"], rows, None, heads, block(tiles[:, 1], args["N"]))
    accesses += reads(args["parts_lse"], rows, None, heads)
    lse = None if args["lse"] is None else args["lse"].flatten()
    first = tiles[:, 0] * args["M"]  # only a vector's first tile writes its lse
    return accesses + writes(lse, (first, first + args["M"] * (tiles[:, 1] == 0))), first_rows


def _conv(args: Arguments, tiles: Ints) -> _Touched:
    accesses, first_rows = _rowwise(args, tiles)
    columns = block(tiles[:, 1], args["N"])
    rows = np.maximum(first_rows - args["CONV_KERNEL_SIZE"] + 1, 0), first_rows + args["M"]
    accesses += reads(args["x"], rows, columns)
    for name in ("cache", "records"):
        accesses += writes(_first_block(args[name]), None, None, columns, scattered=True)
    return accesses, first_rows


def _delta(args: Arguments, tiles: Ints) -> _Touched:
    """The tile at a sequence's first row runs all its rows, so any tile may touch any row."""
    row, head, j = tiles.T
    key_heads, heads, values = block(head // args["GROUP"]), block(head), block(j, args["N"])
    accesses = reads(args["q"], None, key_heads) + reads(args["k"], None, key_heads)
    accesses += reads(args["v"], None, heads, values)
    accesses += reads(args["decay"], None, heads) + reads(args["beta"], None, heads)
    accesses += writes(args["out"], None, heads, values, scattered=True)
    # Tiles share parts of a record, such as its key, but none reads a record that this step writes.
    accesses += writes(_first_block(args["records"]), scattered=True)
    return accesses + writes(args["cache"][:1], None, heads, None, values, scattered=True), row


_TOUCHES: dict[str, Callable[[Arguments, Ints], _Touched]] = {
    "embed": _rowwise,
    "take": _take,
    "add": partial(_rowwise, cut="x residual"),
    "concat": partial(_rowwise, whole="left right"),
    "norm": partial(_rowwise, whole="x", wide=True),
    "layer_norm": partial(_rowwise, whole="x", wide=True),
    "add_norm": partial(_rowwise, whole="x residual", written="out total", wide=True),
    "activate": partial(_rowwise, cut="gate up"),
    "mix": partial(_rowwise, whole="sources", wide=True),
    "mean_squares": partial(_rowwise, whole="q k", wide=True),
    "norm_all_heads": partial(_rowwise, whole="q k mean_squares"),
    "scale_by_position": partial(_rowwise, cut="x"),
    "angles": partial(_rowwise, wide=True),
    "route": partial(_rowwise, whole="logits", written="ids weights", wide=True),
    "rope_write": _rope_write,
    "rotate_tail": _rotate_tail,
    "pool_groups": compression.pool_groups,
    "write_entries": compression.write_entries,
    "update_streams": compression.update_streams,
    "read_streams": compression.read_streams,
    "sinkhorn": partial(_rowwise, whole="logits", wide=True),
    "attend": _attend,
    "score_entries": selection.score_entries,
    "keep_best": selection.keep_best,
    "join": selection.join,
    "merge": _merge,
    "conv": _conv,
    "delta_recurrent": _delta,
}


def _stage(launch: Launch) -> Stage:
    name, args, tiles = launch.kernel.__name__, dict(launch.args), grid(*launch.grid)
    if name == "rope_write":  # its grid has as many tiles for keys as for queries
        tiles = tiles[
            (tiles[:, 1] == 0) | (tiles[:, 0] * args["M"] < args["num_tokens"] * args["NUM_KV_HEADS"])
        ]
    if name in ("attend", "score_entries", "keep_best"):
        # The last splits are usually empty, so each split is dealt out to all workgroups.
        tiles = tiles[np.argsort(tiles[:, 2], kind="stable")]
    accesses, first_rows = _TOUCHES[name](args, tiles)
    args |= {key: Variable(args[key]) for key in _BY_BUCKET if key in args}
    args |= {
        key: LiveRows(per)
        for key, per in (("num_tokens", 1), ("num_vectors", args.get("NUM_HEADS", 1)))
        if key in args
    }
    arithmetic = _BYTES_PER_CHOICE * args["TOP_K"] if name == "route" else 0
    return Stage(name, launch.kernel, args, tiles, accesses, first_rows, name not in _HEAVY, arithmetic)


def _sharing_scratch(target: Target, launch: Launch) -> Launch:
    shared = {name: target.scratch(name, x, *x.shape) for name, x in launch.args.items() if name in _SCRATCH}
    return replace(launch, args=launch.args | shared)


def _settings(target: Target, call: calls.Call) -> CardConfig:
    card = target.tiles(call.num_rows)
    if isinstance(call, _STREAMING):
        width, most = padded(call.out.shape[-1]), _STREAMING_SCALE * card.elements
        return replace(card, elements=min(width, most) if width > card.elements else most)
    if isinstance(call, calls.Attend | calls.AttendSelected) and call.lse is not None:
        # No workgroup recomputes the merge of its splits, so each split may be as short as one iteration.
        tiles = card.latent if call.q.shape[2] > 256 else card.attention
        return replace(card, kv_span=min(card.kv_span, tiles[0].n))
    return card


def stages(target: Target, call: calls.Call) -> list[Stage]:
    # With `max_query_len` at 1, the decode kernels are chosen. They work row by row, so they take drafts too.
    if isinstance(call, calls.Attend | calls.SelectEntries | calls.GatedDeltaRule):
        metadata: Any = call.metadata
        call = replace(call, metadata=replace(metadata, max_query_len=1))
    launches = cast(list[Launch], launches_for(call, _settings(target, call)))
    if isinstance(call, calls.SelectEntries):
        launches = selection.sharing_scratch(target, launches)
    if isinstance(call, calls.Attend | calls.AttendSelected | calls.MixStreams | calls.Compress):
        launches = [_sharing_scratch(target, launch) for launch in launches]
    is_split = isinstance(call, calls.Attend | calls.AttendSelected) and len(launches) == 2
    if is_split and call.num_rows == 1 and (merging := launches[1].args)["lse"] is None:
        return [_stage(launches[0]), row_merge.stage(merging["parts"], merging["parts_lse"], merging["out"])]
    return [_stage(launch) for launch in launches]
