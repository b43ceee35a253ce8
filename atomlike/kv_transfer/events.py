"""Passes events from the side channel's thread to the step loop."""

import socket
import threading
from typing import Generic, TypeVar

Event = TypeVar("Event")


class EventQueue(Generic[Event]):
    """A queue whose `fileno` is readable exactly while it has events, so an idle engine can wait on it."""

    def __init__(self) -> None:
        self._waiting: list[Event] = []
        self._lock = threading.Lock()
        self._readable, self._writable = socket.socketpair()

    def post(self, *events: Event) -> None:
        with self._lock:
            if not self._waiting:
                self._writable.send(b"!")
            self._waiting += events

    def poll(self) -> list[Event]:
        with self._lock:
            events, self._waiting = self._waiting, []
            if events:
                self._readable.recv(1)
        return events

    def fileno(self) -> int:
        return self._readable.fileno()
