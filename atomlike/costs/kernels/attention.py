"""Attention, RoPE and the cache write."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from atomlike.costs.floors import paged_attention
from atomlike.costs.kernels.rowwise import streaming
from atomlike.costs.registry import cost_of, stands_in_for
from atomlike.costs.step import Step
from atomlike.costs.work import Flops, Work, dot, nbytes, rate_of
from atomlike.ops import calls
from atomlike.ops.aiter import attention as aiter_attention
from atomlike.ops.aiter import flash as aiter_flash
from atomlike.ops.triton import attention, expanded, merge, rope
from atomlike.ops.triton.launch import Launch, cdiv

Ints = NDArray[np.int64]
# The bytes of each tensor of partial results that were written. The merge that follows reads only those.
_PARTS_WRITTEN = WeakIdKeyDictionary()

cost_of(rope.angles, rope.rotate, rope.rotate_tail)(streaming())


@cost_of(rope.rope_write)
def _rope_write(launch: Launch, step: Step) -> Work:
    args = launch.args
    read = nbytes(*(args[name] for name in ("q", "k", "v", "q_norm", "k_norm", "cos_sin", "slot_mapping")))
    stored = nbytes(args["k"], args["v"]) / args["k"].itemsize * args["k_cache"].itemsize / step.dcp_size
    vectors = args["num_tokens"] * np.array([args["NUM_HEADS"], args["NUM_KV_HEADS"]])
    loads = np.clip(vectors - np.arange(launch.grid[0])[:, None] * args["M"], 0, args["M"])
    return Work(read, nbytes(args["out"]) + stored, loads=loads[:, :, None])


def _by_split(
    first_seen: Ints, end_seen: Ints, tile_size: int, spans: Callable[[Ints], Ints], splits: int
) -> tuple[Ints, int]:
    """For queries that see the entries from `first_seen` to `end_seen`, in tiles of `tile_size`: how many
    entries each tile reads in each split, and how many partial results the queries have in all."""
    firsts = np.arange(0, len(end_seen), tile_size)
    oldest = first_seen[firsts, None]
    newest = end_seen[np.minimum(firsts + tile_size, len(end_seen)) - 1, None]
    span = spans(newest - oldest)
    begin = oldest + np.arange(splits) * span  # [tiles, splits]
    stop, tile = np.minimum(begin + span, newest), np.arange(len(end_seen)) // tile_size
    seen = np.minimum(stop[tile], end_seen[:, None]) > np.maximum(begin[tile], first_seen[:, None])
    return np.maximum(stop - begin, 0), int(seen.sum())


def split_spans(length: Ints, splits: int, busy_splits: int, least: int, n: int) -> Ints:
    """The entries in each of a range's splits, as the kernels' `split_range` has them."""
    busy = np.minimum(-(-length // busy_splits), attention.LONGEST_SPLIT)
    return -(-np.maximum(np.maximum(busy, -(-length // splits)), least) // n) * n


def _iteration_flops(launch: Launch) -> Flops:
    """The scores of M queries with N keys, and their product with the values."""
    args, rate = launch.args, rate_of(launch.args["q"].dtype)
    m, n, slices = args["M"], args["N"], args.get("SLICES")
    flops = dot(m, args["V"], n, rate, launch.warps)
    for features, parts in ((args["MAIN"], slices or 1), (args["REST"], 1)):
        if parts > 1:
            flops += dot(m, n, features // parts, rate, 1) * parts
        elif features:
            sides = (n, m) if slices and m < n else (m, n)
            flops += dot(*sides, features, rate, launch.warps, feeds_dot=True)
    return flops


def in_launch_order(loads: NDArray[Any], grid: tuple[int, int, int]) -> NDArray[Any]:
    """Lays out [tiles, splits] in the order in which they start: heads fastest, and the last tile first."""
    ordered = np.repeat(loads[::-1].ravel("F"), grid[1])
    return np.pad(ordered, (0, math.prod(grid) - len(ordered))).reshape(grid, order="F")


def _entries_read(args: dict[str, Any], step: Step) -> tuple[Ints, float, float]:
    """Where each row's range ends, and how many distinct entries and blocks a sequence's rows read."""
    if args["indices"] is None:
        entries = step.entries(args["WINDOW"], args["CHUNKED"])
        return step.seq_lens, entries, entries / args["BLOCK_SIZE"]
    top_k, run = args["TOP_K"], args["RUN"]
    selected = step.selected_entries(top_k, run)
    blocks = min(selected / min(run, args["BLOCK_SIZE"]), step.entries() / args["BLOCK_SIZE"])
    return -(-step.selected(top_k, run) // run) * run, selected, blocks


@cost_of(attention.attend)
def _attend(launch: Launch, step: Step) -> Work:
    args, (num_tiles, head_tiles, splits) = launch.args, launch.grid
    n, group = args["N"], args["GROUP"]

    def spans(length: Ints) -> Ints:
        return split_spans(length, splits, args["busy_splits"], args["SPAN"], n)

    seen, entries, blocks = _entries_read(args, step)
    ends = np.repeat(seen, group)  # for each (row, head) pair of a sequence and a KV head
    tile_size = group if args["query_start_loc"] is None else args["M"]
    starts = np.repeat(step.oldest_entries(args["WINDOW"], args["CHUNKED"]), group)
    lengths, results = _by_split(starts, ends, tile_size, spans, splits)
    iterations = np.tile(-(-lengths // n), (step.num_seqs, 1))  # [tiles, splits]
    if "at" in args:
        loads = np.pad(iterations, ((0, num_tiles - len(iterations)), (0, 0)))[:, None]
    else:
        loads = in_launch_order(iterations, launch.grid)

    entry = sum(args[name][0, 0].nbytes for name in ("k_cache", "v_cache") if args[name] is not None)
    written: float = nbytes(args["out"], args["lse"])
    if splits > 1:
        written = _PARTS_WRITTEN[args["parts"]] = step.num_seqs * results / group * args["parts"][0, 0].nbytes
        written += nbytes(args["parts_lse"])
    read = step.num_seqs * (entries * entry + 4 * blocks)
    read += nbytes(args["q"], args["sinks"], args["seq_lens"], args["indices"])
    return Work(read, written, _iteration_flops(launch) * (iterations.sum() * head_tiles), loads=loads)


@cost_of(expanded.expand)
def _expand(launch: Launch, step: Step) -> Work:
    args, rate = launch.args, rate_of(launch.args["k"].dtype)
    m, k, entry = args["M"], args["K"], args["k_cache"][0, 0].nbytes + 4 / args["BLOCK_SIZE"]
    flops = dot(m, args["KEY"], k, rate, launch.warps) + dot(m, args["V"], k, rate, launch.warps)
    read = len(args["k"]) * entry + nbytes(args["w_uk"], args["weight"])
    return Work(read, nbytes(args["k"], args["v"]), flops * (cdiv(args["FORMAT"][0], k) * launch.grid[0]))


@cost_of(expanded.flash)
def _flash(launch: Launch, step: Step) -> Work:
    args, (_, num_heads, splits) = launch.args, launch.grid
    m, n, rows, keys = args["M"], args["N"], *(len(args[name]) // args["num_seqs"] for name in "qk")
    ends = np.minimum(keys - rows * args["causal"] + np.arange(rows) + 1, keys)
    lengths, results = _by_split(
        0 * ends, ends, m, lambda length: split_spans(length, splits, splits, args["SPAN"], n), splits
    )
    iterations = np.tile(-(-lengths // n), (args["num_seqs"], 1))  # [tiles, splits]
    written = _PARTS_WRITTEN[args["out"]] = args["num_seqs"] * results * args["out"][0, 0].nbytes
    return Work(
        nbytes(args["q"], args["k"], args["v"]),
        written + nbytes(args["lse"]),
        _iteration_flops(launch) * (iterations.sum() * num_heads),
        loads=iterations[::-1, None],
    )


@cost_of(merge.merge)
def _merge(launch: Launch, step: Step) -> Work:
    work, parts = streaming("out lse")(launch, step), launch.args["parts"]
    return replace(work, read=work.read - parts.nbytes + _PARTS_WRITTEN.get(parts, parts.nbytes))


@cost_of(aiter_attention.by_sequence)
def _by_sequence(launch: Launch, step: Step) -> Work:
    """Only a step's first layer launches it. The meta device has no addresses, so every layer is charged."""
    args = launch.args
    blocks = step.num_seqs * cdiv(step.context, args["BLOCK_SIZE"])
    return Work(blocks * args["block_table"].itemsize, nbytes(args["tables"], args["seqused_k"]))


@cost_of(aiter_attention.zero_tails)
def _zero_tails(launch: Launch, step: Step) -> Work:
    args = launch.args
    zeroed = step.num_seqs * (-step.context % args["BLOCK_SIZE"]) * args["cache"][0, 0].nbytes
    return Work(nbytes(args["seqused_k"]), zeroed)


@cost_of(aiter_flash.gather_entries)
def _gather_entries(launch: Launch, step: Step) -> Work:
    args = launch.args
    entry = 2 * args["k_cache"][0, 0].nbytes + 4 / args["BLOCK_SIZE"]
    return Work(len(args["k"]) * entry, nbytes(args["k"], args["v"]))


@stands_in_for("flash_attn_varlen_func")
def _aiter_flash(
    call: calls.Call, step: Step, q: Tensor, k: Tensor, v: Tensor, starts: Tensor, *args: Any, **options: Any
) -> tuple[Work, tuple[Tensor, Tensor]]:
    (num_tokens, num_heads, head_dim), num_seqs = q.shape, len(starts) - 1
    seen = len(k) / num_seqs - options["causal"] * (num_tokens / num_seqs - 1) / 2  # by the average row
    flops = Flops({rate_of(q.dtype): 2 * num_tokens * num_heads * seen * (head_dim + v.shape[2])})
    out, lse = options["out"], q.new_empty(num_heads, num_tokens, dtype=torch.float32)
    return Work(nbytes(q, k, v), nbytes(out, lse), flops), (out, lse)


@stands_in_for("ops.triton.fusions.fused_kv_cache.fused_qk_rope_reshape_and_cache")
def _aiter_rope_write(call: calls.RopeWrite, step: Step, *args: Any, **options: Any) -> tuple[Work, None]:
    return Work(nbytes(call.q, call.k, call.v, call.angles), nbytes(call.out, call.k, call.v)), None


@stands_in_for(
    "ops.triton.attention.mla.mla_decode_fwd", "ops.triton.attention.unified_attention.unified_attention"
)
def _aiter_attend(call: calls.Attend, step: Step, *args: Any, **options: Any) -> tuple[Work, None]:
    return paged_attention(call, step), None
