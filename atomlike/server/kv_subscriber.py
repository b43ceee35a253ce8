"""Follows one replica's KV events, in order, and fills any gap in them by replay."""

import asyncio
import contextlib
import re
from collections.abc import Callable
from typing import NoReturn

import msgspec
import zmq
import zmq.asyncio
from zmq.utils.monitor import parse_monitor_message

from atomlike.protocol.kv_events import (
    END_OF_REPLAY,
    SEQUENCE_BYTES,
    AllBlocksCleared,
    KVEvent,
    KVEventBatch,
    KVEventSource,
)

ANSWER_TIMEOUT_S = 10.0
# A lost batch shows only when the next one comes, so a quiet publisher is asked for a replay this often.
QUIET_S = 1.0
_HASHES_PER_YIELD = 4096  # The event loop gets a turn each time that this many have been applied.
_ON_ITS_OWN_HOST = re.compile(r"^tcp://(0\.0\.0\.0|127\.[\d.]+|\[::1?\]):")

_decode = msgspec.msgpack.Decoder(KVEventBatch).decode


class KVSubscriber:
    """`apply` gets each event once. Where some are lost for good, it gets `AllBlocksCleared` instead."""

    def __init__(
        self, source: KVEventSource, apply: Callable[[KVEvent], object], host: str = "127.0.0.1"
    ) -> None:
        """`host` is where the server runs."""
        self.is_current = False  # Whether it is connected, and has had its first replay.
        self._source = source
        self._apply = apply
        self._host = f"[{host}]" if ":" in host else host
        self._next = 0  # The sequence number of the batch that is due.
        self._num_hashes = 0

    async def run(self) -> NoReturn:
        """Raises ConnectionError if the publisher cannot be reached, or goes away as it does in a restart."""
        try:
            with contextlib.ExitStack() as sockets:
                await self._follow(sockets)
        except TimeoutError:
            raise ConnectionError("its KV event sockets do not answer") from None
        except (zmq.ZMQError, ValueError, msgspec.DecodeError) as error:
            raise ConnectionError(f"its KV events cannot be read: {error}") from None
        finally:
            self.is_current = False

    async def _follow(self, sockets: contextlib.ExitStack) -> NoReturn:
        source, context = self._source, zmq.asyncio.Context.instance()
        live = sockets.enter_context(context.socket(zmq.SUB))
        monitor = live.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED)
        sockets.enter_context(monitor)
        sockets.callback(live.disable_monitor)
        live.subscribe(source.topic)
        self._connect(live, source.endpoint)
        replay = None
        if source.replay_endpoint:
            replay = sockets.enter_context(context.socket(zmq.DEALER))
            self._connect(replay, source.replay_endpoint)
        if parse_monitor_message(await _receive(monitor))["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            await self._catch_up(replay)
            self.is_current = True
            poller = zmq.asyncio.Poller()
            for sock in (live, monitor):
                poller.register(sock, zmq.POLLIN)
            while monitor not in (ready := dict(await poller.poll(QUIET_S * 1000))):
                await (self._take_live(live, replay) if ready else self._catch_up(replay))
        raise ConnectionError("the connection to its KV events has closed")

    def _connect(self, sock: zmq.asyncio.Socket, endpoint: str) -> None:
        endpoint = _ON_ITS_OWN_HOST.sub(f"tcp://{self._host}:", endpoint)
        sock.linger, sock.ipv6 = 0, "[" in endpoint
        sock.connect(endpoint)

    async def _take_live(self, live: zmq.asyncio.Socket, replay: zmq.asyncio.Socket | None) -> None:
        _, number, payload = await live.recv_multipart()
        if int.from_bytes(number) > self._next:
            await self._catch_up(replay)
        await self._take(number, payload)

    async def _catch_up(self, replay: zmq.asyncio.Socket | None) -> None:
        if replay is not None:
            await replay.send_multipart([b"", self._next.to_bytes(SEQUENCE_BYTES)])
            while True:
                _, _, number, payload = await _receive(replay)
                if number == END_OF_REPLAY:
                    return
                await self._take(number, payload)

    async def _take(self, number_bytes: bytes, payload: bytes) -> None:
        if (number := int.from_bytes(number_bytes)) < self._next:
            return  # It has been replayed already.
        if number > self._next:
            self._apply(AllBlocksCleared())
        self._next = number + 1
        for event in _decode(payload).events:
            self._apply(event)
            # Receiving from a socket that has a backlog never gives the event loop a turn.
            self._num_hashes += 64 + (0 if isinstance(event, AllBlocksCleared) else len(event.block_hashes))
            if self._num_hashes >= _HASHES_PER_YIELD:
                self._num_hashes = 0
                await asyncio.sleep(0)


async def _receive(sock: zmq.asyncio.Socket) -> list[bytes]:
    async with asyncio.timeout(ANSWER_TIMEOUT_S):
        return await sock.recv_multipart()
