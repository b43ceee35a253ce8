"""The ways in which a rank's process ends: it fails, a peer dies, rank 0 stops it, or it is left idle.

A rank also ends when its parent does, which `ipc.connect` sees to.
"""

import math
import threading
import time
from typing import TYPE_CHECKING, NoReturn

import msgspec

from atomlike import ipc
from atomlike.protocol.worker_messages import ExitWhenIdle, RankFailed

if TYPE_CHECKING:  # this module is imported before torch is
    from atomlike.distributed.process_groups import DistributedParallelState

_IDLE_S = 5.0


def fail(parent: ipc.Parent[msgspec.Raw], message: str, *, misconfigured: bool = False) -> NoReturn:
    """Report a failure to the parent, and exit. Any thread may call this."""
    parent.send(RankFailed(message, misconfigured))
    parent.exit(1)


class IdleExit(threading.Thread):
    """Waits for the parent's `ExitWhenIdle`, and then exits once no command has come for `_IDLE_S`.

    Rank 0 does not start this thread, because its command loop is what reads from the parent.
    """

    def __init__(self, parent: ipc.Parent[msgspec.Raw]) -> None:
        super().__init__(name="idle exit", daemon=True)
        self._parent = parent
        self._needed_until = 0.0

    def command_started(self) -> None:
        self._needed_until = math.inf

    def command_finished(self) -> None:
        self._needed_until = time.monotonic() + _IDLE_S

    def run(self) -> None:
        msgspec.msgpack.decode(self._parent.receive(), type=ExitWhenIdle)
        while True:
            time.sleep(_IDLE_S)
            if time.monotonic() > self._needed_until:
                self._parent.exit(0)


class PeerMonitor:
    """Keeps a receive pending between rank 0 and each other rank, because it fails as soon as either dies.

    Two kinds of message complete such a receive. The last pipeline stage sends rank 0 its outputs, which go
    on to the executor, and rank 0 tells the other ranks to stop.
    """

    def __init__(self, parallel: "DistributedParallelState", parent: ipc.Parent[msgspec.Raw]) -> None:
        self._parallel, self._parent = parallel, parent
        self._stopping = False
        for peer in range(1, parallel.size) if parallel.rank == 0 else [0]:
            threading.Thread(target=self._watch, args=(peer,), daemon=True).start()

    def stop_all_ranks(self) -> NoReturn:
        """On rank 0: make every rank exit with status 0."""
        self._stopping = True
        for rank in range(1, self._parallel.size):
            self._parallel.monitor_queue.send(b"stop", rank)
        self._parent.exit(0)

    def _watch(self, peer: int) -> None:
        try:
            while True:
                message = self._parallel.monitor_queue.receive(peer)
                if self._parallel.rank != 0:
                    self._parent.exit(0)
                self._parent.send(msgspec.Raw(message))
        except RuntimeError:
            if not self._stopping:
                fail(self._parent, f"rank {peer} died, or cannot be reached")
