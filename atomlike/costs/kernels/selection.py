"""An indexer's scores, and the top-k that chooses from them."""

from typing import Any

import numpy as np
from torch import Tensor

from atomlike.costs.kernels.attention import Ints, in_launch_order, split_spans
from atomlike.costs.kernels.rowwise import streaming
from atomlike.costs.registry import cost_of, stands_in_for
from atomlike.costs.step import Step
from atomlike.costs.work import Work, dot, nbytes, rate_of
from atomlike.ops import calls
from atomlike.ops.triton import index_scores, top_k
from atomlike.ops.triton.launch import Launch

cost_of(top_k.join)(streaming())


def _lengths(step: Step, first_row: int, end_row: int) -> Ints:
    """The entries that each of these rows sees. A padding row has none."""
    return np.pad(np.tile(step.seq_lens, step.num_seqs), (0, end_row))[first_row:end_row]


@cost_of(index_scores.score_entries)
def _score_entries(launch: Launch, step: Step) -> Work:
    args, splits = launch.args, launch.grid[2]
    lengths = _lengths(step, args["first_row"], args["end_row"])
    lengths = lengths * (lengths > args["UNSCORED"])
    rows, runs = np.arange(args["first_row"], args["end_row"]), -(-lengths // args["RUN"])
    within = np.minimum(rows % step.query_len, rows - rows[0])  # the sequence's rows before this one
    tile_rows = 1 if args["query_start_loc"] is None else args["ROWS"]
    columns = args["P"] * np.maximum.reduceat(runs, np.flatnonzero(within % tile_rows == 0))[:, None]
    m, n = args["ROWS"] * args["HEADS"], args["RUNS"] * args["P"]
    span = split_spans(columns, splits, args["busy_splits"], 1, n)
    iterations = -(-np.clip(columns - np.arange(splits) * span, 0, span) // n)[: launch.grid[0]]
    loads = iterations[:, None] if "at" in args else in_launch_order(iterations, launch.grid)

    entries = np.maximum.reduceat(lengths, np.flatnonzero(within == 0)).sum()
    read = entries * (args["k_cache"][0, 0].nbytes + 4 / args["BLOCK_SIZE"])
    read += np.count_nonzero(lengths) * nbytes(args["q"], args["head_weights"]) / len(args["q"])
    flops = dot(m, n, args["D"], rate_of(args["q"].dtype), launch.warps) * iterations.sum()
    return Work(read, 4 * runs.sum() * args["out"].shape[1], flops, loads=loads if iterations.any() else 1)


@cost_of(top_k.keep_best)
def _keep_best(launch: Launch, step: Step) -> Work:
    args, (rows, num_lists, splits) = launch.args, launch.grid
    n, wanted = args["N"], args["TOP_K"]

    def kept(count: Ints) -> Ints:
        return np.where(count > n, count // n * wanted + np.minimum(count % n, wanted), -1)

    count = -(-_lengths(step, args["first_row"], args["first_row"] + rows) // args["RUN"])
    for _ in range(args["earlier_rounds"]):
        count = kept(count)
    read = 4 + np.maximum(count, 0) * (8 if args["earlier_rounds"] else 4)  # for each list of a row
    result = nbytes(args["out"], args["out_scores"]) / args["out"].shape[:2].numel()
    written = np.where(count > n, 8 * kept(count), result * (count >= 0))
    chunks = np.maximum(-(-count // n), 1)[:, None, None]
    share = -(-np.maximum(chunks - np.arange(splits), 0) // splits) / chunks
    loads = share * (read + written)[:, None, None]
    return Work(num_lists * read.sum(), num_lists * written.sum(), loads=loads)


@stands_in_for("top_k_per_row_decode")
def _aiter_top_k(
    call: calls.SelectEntries, step: Step, scores: Tensor, next_n: int, seq_lens: Tensor, indices: Tensor,
    *args: Any, **options: Any,
) -> tuple[Work, None]:  # fmt: skip
    first_row = int(indices.storage_offset() - call.indices.storage_offset()) // indices.shape[1]
    lengths = _lengths(step, first_row, first_row + len(indices))
    return Work(scores.itemsize * lengths[lengths > indices.shape[1]].sum(), nbytes(indices)), None
