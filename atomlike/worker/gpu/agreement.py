"""Makes a replica's ranks run each op on the same back end."""

import logging
from collections.abc import Sequence

from atomlike.distributed.parallel_state import ParallelState
from atomlike.ops.calls import Call
from atomlike.ops.guard import guard
from atomlike.ops.ops import Ops

logger = logging.getLogger(__name__)


def guard_on_all_ranks(ops: Ops, calls: Sequence[Call], max_num_tokens: int, parallel: ParallelState) -> None:
    """Check each call's kernel against the reference, and keep only the back ends that pass on every rank.

    Each TP rank computes the MoE router's scores for itself, so two back ends that round differently could
    send one token to different experts. No rank returns before all have finished compiling and checking.
    """
    unchecked = calls
    while True:
        if unchecked:
            guard(ops, unchecked, max_num_tokens)
        own = {op.name: [backend.name for backend in backends] for op, backends in ops.choices.items()}
        by_rank = parallel.share(own, dict[str, list[str]])
        if all(theirs == own for theirs in by_rank):
            return
        changed = set()
        for op, backends in ops.choices.items():
            for backend in list(backends):
                if lacking := [i for i, theirs in enumerate(by_rank) if backend.name not in theirs[op.name]]:
                    logger.warning(
                        "%s: %s is not used, because ranks %s lack it", op.name, backend.name, lacking
                    )
                    backends.remove(backend)
                    changed.add(op)
        # The back ends that take over have yet to be compiled and checked on this rank.
        unchecked = [call for call in calls if type(call) in changed]
