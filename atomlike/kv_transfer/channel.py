"""The side channel: typed, size-limited messages over TCP, each authenticated with a secret."""

import asyncio
import atexit
import contextlib
import functools
import hmac
import ipaddress
import logging
import secrets
import socket
import struct
import threading
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, Union

import msgspec

from atomlike import envs

M = TypeVar("M", bound="Message")
T = TypeVar("T")

MAX_MESSAGE_BYTES = 16 << 20
GREETING_S = 5.0
SILENCE_S = 10.0  # A connection is abandoned if an expected answer takes longer than this.

# The greeting is the magic, the layout version and a random challenge. Its format is the same in every
# version.
_GREETING = struct.Struct("<11sH16s")
_MAC_BYTES = 32

logger = logging.getLogger(__name__)


class PeerError(Exception):
    """A peer has disconnected, has gone silent or has refused a message. The error's text names the peer."""


class Message(msgspec.Struct, frozen=True):
    """Every message sets its own `tag`, which is its name on the wire."""


class Refused(Message, frozen=True, tag="Refused"):
    """The sender is ending the connection. `SideChannel.receive` raises the reason as a PeerError."""

    reason: str


@dataclass(frozen=True)
class Dialect:
    """What the two ends of a connection must agree on."""

    name: str
    magic: bytes  # 11 bytes
    version: int
    base: type[Message]  # the messages are its subclasses, and `Refused`
    secret: str | None = None  # None stands for ATOMLIKE_PD_SECRET

    @functools.cached_property
    def decoder(self) -> msgspec.msgpack.Decoder[Message]:
        return msgspec.msgpack.Decoder(Union[(Refused, *self.base.__subclasses__())])

    def untrusted_reason(self, host: str) -> str | None:
        return None if self.secret else untrusted_reason(host)


class SideChannel:
    """One connection. A frame is a 4-byte length, a MessagePack body, and an HMAC of its number and body."""

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, name: str, dialect: Dialect
    ) -> None:
        self.name, self._dialect = name, dialect
        self._reader, self._writer = reader, writer
        self._send_key = self._receive_key = b""
        self._sent = self._received = 0

    async def greet(self, *, as_client: bool) -> None:
        """Agree on the version, and prove to each other that the secret is the same."""
        dialect, challenge = self._dialect, secrets.token_bytes(16)
        greeting = _GREETING.pack(dialect.magic, dialect.version, challenge)
        # The server goes first, so that a forged ticket cannot make us send bytes to another service.
        if not as_client:
            self._writer.write(greeting)
        magic, version, theirs = _GREETING.unpack(await self._read(_GREETING.size))
        if magic != dialect.magic:
            raise PeerError(f"{self.name} is not an atomlike {dialect.name} peer")
        if as_client:
            self._writer.write(greeting)
        if version != dialect.version:
            raise PeerError(f"layout_version is {version} at {self.name} and {dialect.version} here")
        secret = (dialect.secret or envs.PD_SECRET.get() or "").encode()
        roles = (b"client", b"server") if as_client else (b"server", b"client")
        self._send_key = hmac.digest(secret, roles[0] + challenge + theirs, "sha256")
        self._receive_key = hmac.digest(secret, roles[1] + theirs + challenge, "sha256")
        self._writer.write(_mac(self._send_key, 0, b""))
        if not hmac.compare_digest(await self._read(_MAC_BYTES), _mac(self._receive_key, 0, b"")):
            raise PeerError(
                f"{'the secret' if dialect.secret else envs.PD_SECRET.name} differs at {self.name}"
            )

    def send(self, message: Message) -> None:
        """Queue a message. If the connection is broken, the next `receive` raises the error."""
        if not self._writer.is_closing():
            body = msgspec.msgpack.encode(message)
            self._sent += 1
            self._writer.write(
                len(body).to_bytes(4, "little") + body + _mac(self._send_key, self._sent, body)
            )

    async def receive(self) -> Message:
        size = int.from_bytes(await self._read(4), "little")
        if size > MAX_MESSAGE_BYTES:
            raise PeerError(f"{self.name} sent {size} bytes; a message may have {MAX_MESSAGE_BYTES}")
        frame = await self._read(size + _MAC_BYTES)
        self._received += 1
        if not hmac.compare_digest(frame[size:], _mac(self._receive_key, self._received, frame[:size])):
            raise PeerError(f"a message from {self.name} is not authentic")
        try:
            message = self._dialect.decoder.decode(frame[:size])
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise PeerError(f"a message from {self.name} is malformed: {error}") from None
        if isinstance(message, Refused):
            raise PeerError(message.reason)
        return message

    async def call(self, message: Message, answer: type[M]) -> M:
        self.send(message)
        return await self.expect(answer)

    async def expect(self, kind: type[M]) -> M:
        message = await self.receive()
        if not isinstance(message, kind):
            raise self.unexpected(message)
        return message

    def unexpected(self, message: Message) -> PeerError:
        return PeerError(f"{self.name} sent {message.__struct_config__.tag} out of turn")

    async def closed_by_peer(self) -> bool:
        """Wait for the connection to end. Returns False on a time-out, since the peer may still be alive."""
        try:
            while await self._reader.read(1 << 16):
                pass
        except OSError as error:
            return isinstance(error, ConnectionResetError | BrokenPipeError)
        return True

    def close(self) -> None:
        self._writer.close()

    def abandon(self, reason: str) -> None:
        """Close, and make `receive` raise this reason at both ends."""
        self.send(Refused(reason))
        self._reader.set_exception(PeerError(reason))
        self.close()

    async def _read(self, size: int) -> bytes:
        try:
            return await self._reader.readexactly(size)
        except (OSError, asyncio.IncompleteReadError):
            raise PeerError(f"the connection to {self.name} ended") from None


def _mac(key: bytes, number: int, body: bytes) -> bytes:
    return hmac.digest(key, number.to_bytes(8, "little") + body, "sha256")


class Watchdog:
    """Abandons a channel whose peer is silent for too long. No timer runs while no answer is expected."""

    def __init__(self, channel: SideChannel) -> None:
        self._channel = channel
        self._timer: asyncio.TimerHandle | None = None

    def restart(self, expecting: bool) -> None:
        if self._timer:
            self._timer.cancel()
        reason = f"{self._channel.name} was silent for {SILENCE_S:g} s"
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(SILENCE_S, self._channel.abandon, reason) if expecting else None


def network_id() -> str:
    """An id that is the same for all processes that share a loopback interface."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text() + str(Path("/proc/self/ns/net").readlink())
    except OSError:
        return socket.gethostname()


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def untrusted_reason(host: str) -> str | None:
    """Why this process may not connect to or serve `host`, or None if it may."""
    if envs.PD_SECRET.get() or is_loopback(host):
        return None
    return f"{host} is not a loopback address; set {envs.PD_SECRET.name} on both servers to pair across hosts"


async def connect(host: str, port: int, role: str, dialect: Dialect) -> SideChannel:
    name = f"{role} at {host}:{port}"
    if reason := dialect.untrusted_reason(host):
        raise PeerError(reason)
    with contextlib.ExitStack() as on_failure:
        try:
            async with asyncio.timeout(GREETING_S):
                channel = SideChannel(*await asyncio.open_connection(host, port), name, dialect)
                on_failure.callback(channel.close)
                await channel.greet(as_client=True)
        except (OSError, ValueError) as error:
            raise PeerError(f"cannot reach {name}: {str(error) or 'no answer'}") from None
        on_failure.pop_all()
    return channel


async def serve(
    listener: socket.socket, handle: Callable[[SideChannel, Message], Awaitable[None]], dialect: Dialect
) -> asyncio.Server:
    """Call `handle` with each authenticated connection and its first message.

    If `handle` raises PeerError, the peer is sent the error's text.
    """

    async def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        host, port = (writer.get_extra_info("peername") or ("?", 0))[:2]
        channel = SideChannel(reader, writer, f"the peer at {host}:{port}", dialect)
        with contextlib.closing(channel):
            try:
                if reason := dialect.untrusted_reason(host):
                    raise PeerError(reason)
                _enable_keepalive(writer.get_extra_info("socket"))
                async with asyncio.timeout(GREETING_S):
                    await channel.greet(as_client=False)
                    first = await channel.receive()
            except (PeerError, OSError) as error:
                cause = str(error) or f"{channel.name} said nothing"
                logger.warning("refused a %s connection: %s", dialect.name, cause)
                return
            try:
                await handle(channel, first)
            except PeerError as error:
                channel.send(Refused(str(error)))
            except Exception as error:
                # Closing the connection fails its transfers, and frees what they hold.
                logger.exception("the connection with %s failed", channel.name)
                channel.send(Refused(f"{type(error).__name__}: {error}"))

    def on_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        spawn(accept(reader, writer))

    return await asyncio.start_server(on_connection, sock=listener)


def _enable_keepalive(connection: socket.socket) -> None:
    """A host that has rebooted answers a keep-alive probe with a reset, which confirms the peer's death."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (("TCP_KEEPIDLE", 30), ("TCP_KEEPINTVL", 30), ("TCP_KEEPCNT", 127)):
        if hasattr(socket, option):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)


def _on_exception(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """Treat an exception that leaves a task or a callback as one that leaves the thread.

    In an engine or a rank, that ends the process. Going on would leave a request waiting for a transfer
    that nothing is working on. asyncio also reports socket errors here, and recovers from those itself.
    """
    if "handle" in context and (error := context.get("exception")):
        thread = threading.current_thread()
        threading.excepthook(threading.ExceptHookArgs([type(error), error, error.__traceback__, thread]))
    else:
        loop.default_exception_handler(context)


@functools.cache
def background_loop() -> asyncio.AbstractEventLoop:
    """The event loop that runs this process's side channels, on a thread of its own."""
    loop = asyncio.new_event_loop()
    loop.set_exception_handler(_on_exception)
    thread = threading.Thread(target=loop.run_forever, name="side-channels", daemon=True)
    thread.start()

    @atexit.register
    def stop() -> None:  # A daemon thread that is inside torch or Mooncake at exit aborts the process.
        loop.call_soon_threadsafe(loop.stop)
        thread.join(GREETING_S)

    return loop


def run_in_background(work: Coroutine[Any, Any, T]) -> T:
    return asyncio.run_coroutine_threadsafe(work, background_loop()).result()


_tasks: set[asyncio.Task[Any]] = set()


def spawn(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Start a task and keep a reference to it, because the event loop keeps only a weak one."""
    task = asyncio.create_task(work)
    _tasks.add(task)
    task.add_done_callback(_forget)
    return task


def _forget(task: asyncio.Task[Any]) -> None:
    _tasks.discard(task)
    if not task.cancelled():
        task.result()  # Nothing awaits the task, so its exception goes to the event loop's handler from here.
