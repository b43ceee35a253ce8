"""Lowers a segment's calls to stages (see stage.py)."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from torch import Tensor

from atomlike.mono.gpu import collectives, columns, experts, matmuls, standard_kernels
from atomlike.mono.gpu.stage import PeerExchange, Stage, storage
from atomlike.mono.gpu.target import MAX_ROWS, Target
from atomlike.ops import calls
from atomlike.ops.record import operands

# A buffer that is reused sooner makes its new writer wait for its old readers, which would undo the fusion
# and reordering of stages. This many calls are about two layers of the model with the most.
REUSE_DELAY = 64


def takes(call: calls.Call) -> bool:
    """Whether a call can be resident."""
    if isinstance(call, calls.Sample | calls.LogSumExp | calls.AttendExpanded) or call.num_rows > MAX_ROWS:
        return False
    return not isinstance(call, calls.Collective) or collectives.takes(call)


def lower(segment: Sequence[calls.Call], target: Target) -> list[Stage]:
    return [stage for stages in stages_by_call(segment, target) for stage in stages]


def stages_by_call(segment: Sequence[calls.Call], target: Target) -> list[list[Stage]]:
    """A call that is done in the stage of the call before it has none."""
    by_call = list(_own_stages(segment, target))
    for index, call in enumerate(segment):
        if isinstance(call, calls.MixStreams) and call.next_mixing is not None:
            # The mixing is made last among the stages of its level, while its workgroup would otherwise wait.
            later = (i for i in range(index + 1, len(segment)) if _touches(segment[i], call.next_mixing))
            if (user := next(later, None)) is not None:
                by_call[user].insert(0, by_call[index].pop())
    return by_call


def _touches(call: calls.Call, tensor: Tensor) -> bool:
    return any(storage(operand) == storage(tensor) for operand, _ in operands(call))


def _own_stages(segment: Sequence[calls.Call], target: Target) -> Iterator[list[Stage]]:
    exchanges: dict[int, list[PeerExchange]] = defaultdict(list)  # by the group's id
    pending, product = list(reversed(segment)), None
    while pending:
        call = pending.pop()
        if isinstance(call, calls.Linear | calls.HeadLinear):
            activate = pending.pop() if pending and matmuls.fuses(call, pending[-1]) else None
            assert activate is None or isinstance(activate, calls.Activate)
            yield matmuls.linear(target, call, activate)
            if activate:
                yield []
        elif isinstance(call, calls.FusedMoE):
            yield experts.stages(target, call)
        elif isinstance(call, calls.Collective):
            yield collectives.stages(target, call, exchanges[id(call.group)])
        elif isinstance(call, calls.Add) and storage(call.x) == product:
            yield [columns.add_stage(target, call)]
        else:
            yield standard_kernels.stages(target, call)
        product = storage(call.out) if isinstance(call, calls.Linear | calls.FusedMoE) else None
