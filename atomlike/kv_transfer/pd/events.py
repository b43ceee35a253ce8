"""Passes transfer events from the side channel's thread to the step loop."""

import socket
import threading

from atomlike.protocol.kv_connector import TransferEvent


class TransferEventQueue:
    """A queue whose `fileno` is readable exactly while it has events, so an idle engine can wait on it."""

    def __init__(self) -> None:
        self._waiting: list[TransferEvent] = []
        self._lock = threading.Lock()
        self._readable, self._writable = socket.socketpair()

    def post(self, *events: TransferEvent) -> None:
        with self._lock:
            if not self._waiting:
                self._writable.send(b"!")
            self._waiting += events

    def poll(self) -> list[TransferEvent]:
        with self._lock:
            events, self._waiting = self._waiting, []
            if events:
                self._readable.recv(1)
        return events

    def fileno(self) -> int:
        return self._readable.fileno()
