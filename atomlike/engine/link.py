"""The step loop's link to the API process."""

import contextlib
import select
import socket
from typing import Protocol

from atomlike import ipc
from atomlike.protocol.engine_messages import EngineCommand, EngineMessage

WAIT_RESOLUTION_S = 0.001  # a wait's timeout is rounded to a multiple of this


class FrontendLink(Protocol):
    @property
    def descriptors(self) -> list[int]:
        """File descriptors that any thread may watch.

        One becomes readable when a command arrives after `receive` has returned, or when `wake` is called.
        """

    def receive(self) -> list[EngineCommand]:
        """Every command that has arrived. This never waits."""

    def has_input(self) -> bool:
        """Whether a command or a `wake` may have come since `receive` returned. This takes the wake-ups."""

    def send(self, message: EngineMessage) -> None: ...

    def wait(self, timeout_s: float, *descriptors: int) -> None:
        """Wait until a command arrives, `wake` is called, or one of the file descriptors is readable."""

    def wake(self) -> None:
        """End a `wait`, from any thread."""


class ParentLink:
    """The link of a real engine process, whose parent is the API process."""

    def __init__(self, parent: ipc.Parent[EngineCommand]) -> None:
        self._parent = parent
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._wakeup_reader.setblocking(False)
        self._wakeup_writer.setblocking(False)
        self.descriptors = [parent.fileno(), self._wakeup_reader.fileno()]
        self._poller = select.poll()
        for descriptor in self.descriptors:
            self._poller.register(descriptor, select.POLLIN)

    def receive(self) -> list[EngineCommand]:
        commands = []
        while (command := self._parent.receive_nowait()) is not None:
            commands.append(command)
        return commands

    def has_input(self) -> bool:
        if not self._poller.poll(0):
            return False
        self._take_wakeups()
        return True

    def send(self, message: EngineMessage) -> None:
        self._parent.send(message)

    def wait(self, timeout_s: float, *descriptors: int) -> None:
        descriptors = self._wakeup_reader.fileno(), *descriptors
        self._parent.wait(timeout_s + WAIT_RESOLUTION_S / 2, *descriptors)  # that rounds down
        self._take_wakeups()

    def wake(self) -> None:
        with contextlib.suppress(BlockingIOError):  # the socket is full of earlier wake-ups
            self._wakeup_writer.send(b"\0")

    def _take_wakeups(self) -> None:
        with contextlib.suppress(BlockingIOError):  # there are none
            self._wakeup_reader.recv(4096)
