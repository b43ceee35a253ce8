"""Lets a decode server act on new requests and landed KV while its step loop is inside a forward pass."""

import select
import threading
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

T = TypeVar("T")


class InputThread:
    """Calls `take_input` whenever one of the file descriptors is readable.

    The engine's state has one owner at a time. The step loop holds the lock from the start, and lends it
    only for the length of a `call`. So neither thread ever sees the other's work half done, and all calls
    to the device stay on the step loop's thread.
    """

    def __init__(self, descriptors: Iterable[int], take_input: Callable[[], object]) -> None:
        self._take_input = take_input
        self._error: BaseException | None = None
        self._poller = select.poll()
        for descriptor in descriptors:
            self._poller.register(descriptor, select.POLLIN)
        self._lock = threading.Lock()
        self._lock.acquire()
        threading.Thread(target=self._run, name="engine inputs", daemon=True).start()

    def call(self, function: Callable[..., T], *args: Any) -> T:
        """Run a function that touches none of the engine's state. Raises what `take_input` has raised."""
        self._lock.release()
        try:
            result = function(*args)
        finally:
            self._lock.acquire()
        if self._error:
            raise self._error
        return result

    def _run(self) -> None:
        while not self._error:
            self._poller.poll()
            with self._lock:
                try:
                    self._take_input()
                except BaseException as error:
                    self._error = error
