"""Places a rank's threads and weights on the host's NUMA nodes.

The thread pool gives each thread a share of neighbouring panels of every weight. So the threads are dealt
to the nodes in order, and every weight is cut between the nodes in the same shares.
"""

import logging
from collections import Counter
from collections.abc import Mapping
from itertools import accumulate

from torch import Tensor

from atomlike.ops.cpu import CpuBackend
from atomlike.ops.cpu.memory import HUGE_PAGE

logger = logging.getLogger(__name__)


def nodes_of_threads(nodes: Mapping[int, set[int]], threads: int, rank: int, ranks: int) -> list[int]:
    """Each thread's node, or nothing if the OS should choose. `nodes` has each node's usable CPUs.

    `rank` is among the host's `ranks`, which get nodes of their own if they divide evenly.
    """
    ids = sorted(nodes)
    if len(ids) % ranks == 0 or (ids and ranks % len(ids) == 0):
        first = rank * len(ids) // ranks
        ids = ids[first : first + max(1, len(ids) // ranks)]
    cpus = [node for node in ids for _ in nodes[node]]
    # Threads that one node could hold are left alone, since other servers may want the same node.
    fewest = 2 if len(ids) == 1 else 1 + max((len(nodes[node]) for node in ids), default=0)
    if len(nodes) < 2 or not fewest <= threads <= len(cpus):
        return []
    return [cpus[(2 * thread + 1) * len(cpus) // (2 * threads)] for thread in range(threads)]


class NumaPlacement:
    def __init__(self, backend: CpuBackend, nodes: Mapping[int, set[int]], thread_nodes: list[int]) -> None:
        self._native, self._threads_by_node = backend.native, Counter(thread_nodes)
        # Thread 0 is the caller's own, and whatever that starts later would inherit its CPUs.
        try:
            for thread, node in list(enumerate(thread_nodes))[1:]:
                backend.thread_pool.bind(thread, sorted(nodes[node]))
            logger.info("threads by NUMA node: %s", dict(self._threads_by_node))
        except RuntimeError as error:
            self._give_up(error)

    def place(self, panels: Tensor) -> None:
        """Chooses the nodes of a tensor from `Slabs`, which nothing has written yet."""
        shares, threads = self._threads_by_node, self._threads_by_node.total()
        if not shares:
            return
        cuts = [
            panels.data_ptr() + panels.nbytes * n // threads for n in accumulate(shares.values(), initial=0)
        ]
        cuts = [cut + -cut % HUGE_PAGE for cut in cuts]
        try:
            for node, start, end in zip(shares, cuts, cuts[1:], strict=False):
                self._native.prefer_node(start, end - start, node)
        except OSError as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        """A container may forbid the system calls."""
        logger.warning("the weights cannot be placed by NUMA node (%s), so decoding may be slower", error)
        self._threads_by_node = Counter()
