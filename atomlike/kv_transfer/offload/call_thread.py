"""A thread that makes blocking calls for the event loop."""

import asyncio
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")


class CallThread:
    """Makes its calls in order. Unlike a `ThreadPoolExecutor`, it lets the process exit while one hangs."""

    def __init__(self, name: str) -> None:
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        threading.Thread(target=self._run, name=name, daemon=True).start()

    def call(self, function: Callable[..., T], *args: Any) -> asyncio.Future[T]:
        future: Future[T] = Future()
        self._calls.put((future, partial(function, *args)))
        return asyncio.wrap_future(future)

    def stop(self) -> None:
        self._calls.put(None)

    def _run(self) -> None:
        for future, call in iter(self._calls.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call())
                except Exception as error:
                    future.set_exception(error)
            del future, call  # An idle thread must not keep blocks in memory.
