"""The step loop's link to the API process."""

import contextlib
import socket
from typing import Protocol

from atomlike import ipc
from atomlike.protocol.engine_messages import EngineCommand, EngineMessage


class FrontendLink(Protocol):
    def receive(self) -> list[EngineCommand]:
        """Every command that has arrived. This never waits."""

    def send(self, message: EngineMessage) -> None: ...

    def wait(self, timeout_s: float, descriptor: int | None) -> None:
        """Wait until a command arrives, `wake` is called, or the file descriptor is readable."""

    def wake(self) -> None:
        """End a `wait`, from any thread."""


class ParentLink:
    """The link of a real engine process, whose parent is the API process."""

    def __init__(self, parent: ipc.Parent[EngineCommand]) -> None:
        self._parent = parent
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._wakeup_reader.setblocking(False)
        self._wakeup_writer.setblocking(False)

    def receive(self) -> list[EngineCommand]:
        commands = []
        while (command := self._parent.receive_nowait()) is not None:
            commands.append(command)
        return commands

    def send(self, message: EngineMessage) -> None:
        self._parent.send(message)

    def wait(self, timeout_s: float, descriptor: int | None) -> None:
        self._parent.wait(
            timeout_s, self._wakeup_reader.fileno(), *([] if descriptor is None else [descriptor])
        )
        with contextlib.suppress(BlockingIOError):  # something else ended the wait
            self._wakeup_reader.recv(4096)

    def wake(self) -> None:
        with contextlib.suppress(BlockingIOError):  # the socket is full of earlier wake-ups
            self._wakeup_writer.send(b"\0")
