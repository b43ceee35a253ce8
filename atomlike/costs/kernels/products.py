"""Matrix products and experts."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from atomlike.costs.floors import floor
from atomlike.costs.registry import cost_of, stands_in_for
from atomlike.costs.step import Step
from atomlike.costs.work import Flops, Work, dot, nbytes, rate_of
from atomlike.ops import calls
from atomlike.ops.triton import experts, matmul, rounding
from atomlike.ops.triton.launch import Launch, cdiv


def multiplied_as(x: Tensor, weight: tuple[Any, ...]) -> str:
    """Weights are widened to the activations' type. Plain ones of another type multiply in float32."""
    (data, *_), (scale, *_), *_ = weight
    return "fp32" if scale is None and data.dtype != x.dtype else rate_of(x.dtype)


def _tile_flops(launch: Launch) -> Flops:
    """Of one tile, over all of the inputs. FP4 weights reach the FP4 rate only with FP4 inputs."""
    args = launch.args
    rate = multiplied_as(args["x"], args["weight"]) if args["x"].dtype != torch.uint8 else "fp4"
    return dot(args["M"], args["N"], args["K"], rate, launch.warps) * cdiv(args["FORMAT"][0], args["K"])


@cost_of(matmul.linear)
def _linear(launch: Launch, step: Step) -> Work:
    args, (rows, columns, parts) = launch.args, launch.grid
    splits, steps = args["splits"], cdiv(args["FORMAT"][0], args["K"])
    span = cdiv(steps, splits)
    return Work(
        nbytes(args["x"], args["x_scale"], args["weight"], args["bias"]),
        nbytes(args["out" if splits == 1 else "parts"]),
        _tile_flops(launch) * (rows * columns * parts // splits),
        loads=1 if splits == 1 else np.minimum(steps - span * np.arange(splits), span),
    )


@cost_of(matmul.sum_splits)
def _sum_splits(launch: Launch, step: Step) -> Work:
    return Work(nbytes(launch.args["parts"]), nbytes(launch.args["out"]))


def _local_share(args: dict[str, Any], num_tokens: int, step: Step) -> float:
    """The share of a step's pairs whose experts are this rank's."""
    return float(args["LOCAL_EXPERTS"] * step.expert_rows(num_tokens) / (num_tokens * args["TOP_K"]))


@cost_of(experts.sum_pairs)
def _sum_pairs(launch: Launch, step: Step) -> Work:
    args = launch.args
    read = _local_share(args, args["num_tokens"], step) * nbytes(args["results"])
    return Work(read + nbytes(args["ids"]), nbytes(args["out"]))


@cost_of(rounding.round_inputs)
def _round_inputs(launch: Launch, step: Step) -> Work:
    args = launch.args
    share = 1 if args["ids"] is None else _local_share(args, len(args["ids"]), step)
    return Work(
        share * nbytes(args["x"]) + nbytes(args["ids"]), share * nbytes(args["codes"], args["scales"])
    )


@cost_of(matmul.embed)
def _embed(launch: Launch, step: Step) -> Work:
    args = launch.args
    rows = min(args["num_tokens"] / args["OUTPUTS"], 1)
    return Work(rows * nbytes(args["weight"]) + nbytes(args["ids"]), nbytes(args["out"]))


@cost_of(experts.list_pairs)
def _list_pairs(launch: Launch, step: Step) -> Work:
    args = launch.args
    pairs = args["LOCAL_EXPERTS"] * step.expert_rows(args["num_tokens"])
    return Work(nbytes(args["ids"], args["counts"]), nbytes(args["counts"]) + pairs * args["lists"].itemsize)


@cost_of(experts.expert_product)
def _expert_product(launch: Launch, step: Step) -> Work:
    args, (columns, most_tiles, _) = launch.args, launch.grid
    num_tokens, num_local, x = args["num_tokens"], args["LOCAL_EXPERTS"], args["x"]
    tiles, pairs = (
        num_local * step.expert_tiles(num_tokens, args["M"]),
        num_local * step.expert_rows(num_tokens),
    )
    inputs = min(pairs / len(x), 1) * nbytes(x, args["x_scale"])
    return Work(
        step.expert_tiles(num_tokens) * nbytes(args["weight"], args["bias"])
        + inputs
        + nbytes(args["ids"], args["weights"]),
        pairs / len(args["out"]) * nbytes(args["out"], args["out_scale"]),
        _tile_flops(launch) * (columns * tiles),
        loads=(np.arange(most_tiles) < max(round(tiles), 1))[:, None],
    )


@stands_in_for("per_token_quant_hip", "per_group_quant_hip")
def _quantize(
    call: calls.Call, step: Step, x: Tensor, quant_dtype: torch.dtype, group_size: int = 0
) -> tuple[Work, Any]:
    scales = x.new_empty(len(x), x.shape[1] // group_size if group_size else 1, dtype=torch.float32)
    results = x.new_empty(x.shape, dtype=quant_dtype), scales
    return Work(nbytes(x), nbytes(results)), results


def _gemm_work(x: Tensor, weight: Tensor, scales: Sequence[Tensor], out: Tensor) -> Work:
    return Work(nbytes(x, weight, scales), nbytes(out), Flops({"fp8": 2.0 * len(x) * weight.numel()}))


@stands_in_for("gemm_a8w8")
def _gemm(
    call: calls.Call, step: Step, x: Tensor, weight: Tensor, *scales: Tensor, dtype: torch.dtype
) -> tuple[Work, Any]:
    out = x.new_empty(len(x), len(weight), dtype=dtype)
    return _gemm_work(x, weight, scales, out), out


@stands_in_for("gemm_a8w8_blockscale_ck")
def _block_gemm(call: calls.Linear, step: Step, x: Tensor, weight: Tensor, *rest: Tensor) -> tuple[Work, Any]:
    *scales, out = rest
    return _gemm_work(x, weight, scales, out), out


@stands_in_for("get_CKGEMM_config")
def _no_tuned_gemm(call: calls.Call, step: Step, *key: Any) -> tuple[Work, Any]:
    return Work(), None


@stands_in_for("ops.flydsl.utils.is_flydsl_available")
def _has_flydsl(call: calls.Call, step: Step) -> tuple[Work, bool]:
    return Work(), True


@stands_in_for("fused_moe.fused_moe")
def _fused_moe(call: calls.FusedMoE, step: Step, x: Tensor, *args: Any, **options: Any) -> tuple[Work, Any]:
    """The floor's work, at the rate of the instruction that the inputs' format allows."""
    [work], inputs = floor(call, step), call.down.rounding(len(x))
    rate = {4: "fp4", 8: "fp8"}[inputs.bits] if inputs else rate_of(x.dtype)
    return replace(work, flops=Flops({rate: work.flops.total})), x.new_empty(x.shape)
