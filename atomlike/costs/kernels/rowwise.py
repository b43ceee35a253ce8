"""Kernels that read whole tensors, write whole tensors, and execute no matrix instruction."""

from typing import Any

from torch import Tensor

from atomlike.costs.registry import KernelCost, cost_of, stands_in_for
from atomlike.costs.step import Step
from atomlike.costs.work import Work, nbytes
from atomlike.ops.calls import Call
from atomlike.ops.record import operands
from atomlike.ops.triton import experts, rowwise, sampling, scaling
from atomlike.ops.triton.launch import Launch


def streaming(written: str = "out") -> KernelCost:
    """The cost of a kernel that writes the tensors named in `written`, and reads all its other tensors."""

    def work(launch: Launch, step: Step) -> Work:
        outputs = nbytes(*(launch.args[name] for name in written.split()))
        return Work(nbytes(*launch.args.values()) - outputs, outputs)

    return work


cost_of(rowwise.add, rowwise.concat, rowwise.norm, rowwise.layer_norm, rowwise.activate, rowwise.mix)(
    streaming()
)
cost_of(rowwise.add_norm)(streaming("out total"))
cost_of(sampling.sample, sampling.log_sum_exp)(streaming())
cost_of(scaling.mean_squares, scaling.norm_all_heads, scaling.scale_by_position)(streaming())


@cost_of(experts.route)
def _route(launch: Launch, step: Step) -> Work:
    """Of a table, it reads each token's row."""
    args = launch.args
    looked_up = 0 if args["table"] is None else nbytes(args["token_ids"]) + 2 * nbytes(args["ids"])
    return Work(nbytes(args["logits"], args["bias"]) + looked_up, nbytes(args["ids"], args["weights"]))


@cost_of(rowwise.take)
def _take(launch: Launch, step: Step) -> Work:
    return Work(nbytes(launch.args["ids"], launch.args["out"]), nbytes(launch.args["out"]))


@stands_in_for(
    "rmsnorm",
    "silu_and_mul",
    "topk_softmax",
    "topk_gating",
    "biased_grouped_topk",
    "ops.triton.fusions.attn_res.attn_res_fwd",
)
def _whole_call(call: Call, step: Step, *args: Any, **options: Any) -> tuple[Work, Tensor]:
    read, written = (nbytes([x for x, writes in operands(call) if writes == side]) for side in (False, True))
    return Work(read, written), getattr(call, call.writes[0]).new_empty(getattr(call, call.writes[0]).shape)
