"""What a serving process needs: stop signals, enough file descriptors, and tasks that cannot die unseen."""

import asyncio
import contextlib
import logging
import resource
import signal
from collections.abc import AsyncIterator, Coroutine
from typing import Any

from atomlike.errors import EngineError

logger = logging.getLogger(__name__)


def stop_signals() -> asyncio.Queue[int]:
    """Catch SIGTERM and SIGINT from now on, and return the queue on which their numbers arrive."""
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    return signals


def raise_open_files_limit() -> None:
    """Raise the soft limit to the hard one. The usual 1,024 is fewer than the streams of one engine."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


async def first_of(*coroutines: Coroutine[Any, Any, Any]) -> list[Any]:
    """Run the coroutines as tasks until one ends, then cancel the others and wait for them to clean up.

    Returns each one's result, with None for those that were cancelled. An exception is raised again.
    """
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    try:
        return [None if each.cancelled() else each.result() for each in tasks]
    finally:
        del task, tasks  # An exception's traceback has this frame, so these would form a reference cycle.


@contextlib.asynccontextmanager
async def supervised(name: str, work: Coroutine[Any, Any, Any]) -> AsyncIterator[asyncio.Task[Any]]:
    """Run `work` as a task until the block ends. If it raises, cancel the block and raise `EngineError`.

    A `TaskGroup` would do the same, but would wrap the block's own exceptions in a group.
    """

    def on_done(task: asyncio.Task[Any]) -> None:
        if not task.cancelled() and (error := task.exception()):
            logger.error("%s failed", name, exc_info=error)
            if is_running:
                interrupt.reschedule(0)

    task, is_running = asyncio.create_task(work), True
    task.add_done_callback(on_done)
    try:
        async with asyncio.timeout(None) as interrupt:
            try:
                yield task
            finally:
                is_running = False
                task.cancel()
    except TimeoutError:
        if not interrupt.expired():
            raise
        raise EngineError(f"{name} failed: {task.exception()!r}") from None
