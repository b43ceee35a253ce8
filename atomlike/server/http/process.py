"""What a serving process needs from the operating system: stop signals and enough file descriptors."""

import asyncio
import contextlib
import resource
import signal
from collections.abc import Coroutine
from typing import Any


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
