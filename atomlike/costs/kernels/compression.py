"""The compressor, and the hyper-connections."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from atomlike.costs.kernels.rowwise import streaming
from atomlike.costs.registry import cost_of, stands_in_for
from atomlike.costs.step import Step
from atomlike.costs.work import Work, dot, nbytes
from atomlike.ops import calls
from atomlike.ops.triton import compression, hyper_connections
from atomlike.ops.triton.launch import Launch, cdiv


def _ends_by_tile(launch: Launch, step: Step) -> np.ndarray:
    """How many groups end among the rows of each tile."""
    rows = np.flatnonzero(np.tile(step.ends_group(launch.args["RATIO"]), step.num_seqs))
    return np.bincount(rows // launch.args["M"], minlength=launch.grid[0])


@cost_of(compression.pool_groups)
def _pool_groups(launch: Launch, step: Step) -> Work:
    args, ends = launch.args, _ends_by_tile(launch, step)
    ratio, head_dim, halves = args["RATIO"], args["HEAD_DIM"], args["WIDTH"] // args["HEAD_DIM"]
    tail = args["tails"][0, 0].nbytes
    earlier = step.num_seqs * step.pooled_earlier(ratio, halves) * tail / halves
    bias = nbytes(args["position_bias"]) if ends.any() else 0
    stored = np.clip(step.num_tokens - np.arange(len(ends)) * args["M"], 0, args["M"])
    return Work(
        step.num_tokens * tail + earlier + bias,
        step.num_tokens * tail + int(ends.sum()) * head_dim * args["pooled"].itemsize,
        loads=(stored + ends * ratio)[:, None, None],
    )


@cost_of(compression.write_entries)
def _write_entries(launch: Launch, step: Step) -> Work:
    args, ends = launch.args, _ends_by_tile(launch, step)
    weights = nbytes(args["norm"], args["frequencies"]) if ends.any() else 0
    return Work(
        int(ends.sum()) * args["pooled"][0].nbytes + weights + nbytes(args["entry_slots"]),
        int(ends.sum()) * args["cache"][0, 0].nbytes,
        loads=(ends if ends.any() else ends + 1)[:, None, None],
    )


@cost_of(hyper_connections.update_streams)
def _update_streams(launch: Launch, step: Step) -> Work:
    args, (row_tiles, splits, _) = launch.args, launch.grid
    steps, in_halves = cdiv(args["WIDTH"], args["N"]), args["total"].dtype == torch.bfloat16
    # The product is so narrow that the waves divide only its rows.
    rate = "bf16" if in_halves else "fp32"
    one_stream = dot(args["M"], args["P"], args["N"], rate, launch.warps, feeds_dot=True)
    span = cdiv(steps, splits)
    return Work(
        nbytes(*(args[name] for name in ("streams", "x", "mixing", "projection"))),
        nbytes(args["total"], args["sums"]),
        one_stream * ((1 + in_halves) * args["COUNT"] * steps * row_tiles),
        loads=np.minimum(steps - np.arange(splits) * span, span)[None, :, None],
    )


cost_of(hyper_connections.read_streams)(streaming("out logits"))
cost_of(hyper_connections.sinkhorn)(streaming())


@stands_in_for("get_mhc_fused_post_pre_config")
def _one_split(call: calls.MixStreams, step: Step, *sizes: int) -> tuple[Work, tuple[int, ...]]:
    return Work(), (1, 0, 0, 0)


@stands_in_for("mhc_fused_post_pre_gemm_sqrsum", "mhc_pre_big_fuse_rmsnorm")
def _aiter_mhc(call: calls.MixStreams, step: Step, *operands: Tensor, **options: Any) -> tuple[Work, None]:
    """Both functions take their three outputs first."""
    return Work(nbytes(operands[3:]), nbytes(operands[:3])), None
