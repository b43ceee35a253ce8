"""Decides whether a request that a worker has failed may go to another.

The router cannot tell whether a request killed a worker or was only there when it died. So a request may
be present at only two deaths in a row, over prefill and decode together.
"""

import asyncio
from collections import Counter

from atomlike.server.router.worker_pool import RemoteWorker

MAX_DEATHS = 2
MAX_FAILURES = 16  # This bounds one request's failed calls of every kind, however many workers there are.
ATTEMPTS_PER_WORKER = 2
# A stream that gets this many tokens of one choice from a worker did not cause the earlier deaths. One token
# would not show that, because prefill samples it, and a request may kill a worker in its first decode step.
PROGRESS_TOKENS = 8
_NOTICE_DEATH_S = 0.1  # A dead worker's other calls fail within about this time.
_RECOVERY_S = 5.0


class RetryBudget:
    """One request's failures. Its owner must call `close`."""

    def __init__(self, recoveries: set[asyncio.Future[None]]) -> None:
        """All requests share `recoveries`. It has a future for each stream that is resuming after a death."""
        self.num_failures = 0
        self._attempts_used: Counter[RemoteWorker] = Counter()
        self._deaths: set[tuple[RemoteWorker, int]] = set()  # A worker that has restarted can die again.
        self._has_progressed = False
        self._recoveries = recoveries
        self._recovery: asyncio.Future[None] | None = None

    @property
    def exhausted(self) -> str | None:
        """Why the request may not be tried again on any worker, or None if it may."""
        if len(self._deaths) >= MAX_DEATHS:
            return f"{MAX_DEATHS} workers have failed while they had this request, which may be the cause"
        return f"{MAX_FAILURES} calls have failed" if self.num_failures >= MAX_FAILURES else None

    def candidates(self, workers: list[RemoteWorker]) -> list[RemoteWorker]:
        """Return the healthy workers that have failed this request least, of those that may still get it."""
        used = self._attempts_used
        allowed = [worker for worker in workers if worker.healthy and used[worker] < ATTEMPTS_PER_WORKER]
        least = min((used[worker] for worker in allowed), default=0)
        return [] if self.exhausted else [worker for worker in allowed if used[worker] == least]

    def record_progress(self) -> None:
        self._has_progressed = True
        self._deaths.clear()
        self._attempts_used.clear()
        self.close()

    async def record_failure(self, worker: RemoteWorker, *, may_retry: bool, died_in: int | None) -> None:
        """Return when the next call may be made. If the worker may have died, `died_in` is its `num_starts`.

        A request that has made no progress is the likelier cause of a death. It waits until the streams that
        were running well have resumed, so that it cannot be their second death too.
        """
        self.num_failures += 1
        self._attempts_used[worker] += 1 if may_retry else ATTEMPTS_PER_WORKER
        if died_in is None:
            return
        self._deaths.add((worker, died_in))
        if self._has_progressed:
            self._recovery = self._recovery or asyncio.get_running_loop().create_future()
            self._recoveries.add(self._recovery)
        elif not self.exhausted:
            await asyncio.sleep(_NOTICE_DEATH_S)
            if self._recoveries:
                await asyncio.wait(self._recoveries, timeout=_RECOVERY_S)

    def close(self) -> None:
        if self._recovery is not None:
            self._recoveries.remove(self._recovery)
            self._recovery.set_result(None)
            self._recovery = None
