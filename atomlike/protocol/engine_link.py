"""Both ends of the link between the API process and an engine: msgspec over ZMQ, in a private directory."""

import asyncio
import contextlib
import socket
from collections.abc import Callable
from pathlib import Path

import zmq
from msgspec import Struct, msgpack

from atomlike.config import EngineConfig
from atomlike.protocol.engine_messages import EngineCommand, EngineMessage

MAX_MESSAGE_BYTES = 1 << 30


class Launch(Struct, frozen=True):
    """What an engine process reads from its standard input, as one line of JSON."""

    config: EngineConfig
    replica: int
    directory: str
    log_level: int


def board_path(directory: Path) -> Path:
    return directory / "board"


def _open(context: zmq.Context, kind: int, path: Path) -> zmq.Socket:
    """Senders connect, because only that side can queue a message before its peer is there."""
    end = context.socket(kind)
    end.hwm = 0  # the queue limit bounds what can pile up; a send must never block or drop
    end.linger = 0
    end.maxmsgsize = MAX_MESSAGE_BYTES
    (end.connect if kind == zmq.PUSH else end.bind)(f"ipc://{path}")
    return end


def _readable(end: zmq.Socket) -> bool:
    return bool(int(end.getsockopt(zmq.EVENTS)) & zmq.POLLIN.value)


class EngineEnd:
    def __init__(self, directory: Path) -> None:
        self._context = zmq.Context()
        self._commands = _open(self._context, zmq.PULL, directory / "commands")
        self._news = _open(self._context, zmq.PUSH, directory / "news")
        self._decode = msgpack.Decoder(EngineCommand).decode
        self._encode = msgpack.Encoder().encode
        self._bell, self._clapper = socket.socketpair()
        self._clapper.setblocking(False)

    def receive(self) -> list[EngineCommand]:
        commands = []
        while _readable(self._commands):
            commands.append(self._decode(self._commands.recv()))
        return commands

    def send(self, news: EngineMessage) -> None:
        self._news.send(self._encode(news))

    def wait(self, seconds: float, also: int | None) -> None:
        poller = zmq.Poller()
        for source in (self._commands, self._bell.fileno(), also):
            if source is not None:
                poller.register(source, zmq.POLLIN)
        if self._bell.fileno() in dict(poller.poll(int(seconds * 1000))):
            self._bell.recv(4096)

    def wake(self) -> None:
        with contextlib.suppress(BlockingIOError):  # it is ringing already
            self._clapper.send(b"\0")

    def close(self, linger_s: float) -> None:
        self._news.linger = int(linger_s * 1000)
        self._context.destroy()


class ClientEnd:
    """Calls `on_news` from the running event loop."""

    def __init__(self, directory: Path, on_news: Callable[[EngineMessage], None]) -> None:
        self._context = zmq.Context()
        self._commands = _open(self._context, zmq.PUSH, directory / "commands")
        self._news = _open(self._context, zmq.PULL, directory / "news")
        self._decode = msgpack.Decoder(EngineMessage).decode
        self._on_news = on_news
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._news.fileno(), self.read)

    def send(self, message: bytes) -> None:
        if not self._commands.closed:
            self._commands.send(message, zmq.DONTWAIT)

    def read(self) -> None:
        # The descriptor signals only a change, so read until there is nothing left.
        while not self._news.closed and _readable(self._news):
            self._on_news(self._decode(self._news.recv()))

    def close(self) -> None:
        if not self._news.closed:
            self._loop.remove_reader(self._news.fileno())
            self._context.destroy()
