"""A decode rank's half of its sessions: it vouches for what has arrived, and for who may still write."""

import asyncio
import logging

import numpy as np

from atomlike.kv_transfer import tensor_copy
from atomlike.kv_transfer.copy_list import BATCH_BYTES, Pieces
from atomlike.kv_transfer.pd.channel import Channel, PeerError
from atomlike.kv_transfer.pd.headroom import Headroom
from atomlike.kv_transfer.pd.messages import (
    Admit,
    Fence,
    Inbox,
    Link,
    Message,
    Ready,
    Refused,
    Scatter,
    Seal,
    Verify,
)
from atomlike.kv_transfer.pd.pools import Buffer, Pools

SEAL_WAIT_S = 2.0

logger = logging.getLogger(__name__)


class Receiver:
    def __init__(self, pools: Pools, scatters: bool) -> None:
        self._pools, self._scatters = pools, scatters
        self._headroom = Headroom(pools.layouts, pools.memory)
        self._sessions: dict[str, list[asyncio.Event]] = {}  # per link: set once it can write no more

    async def handle(self, channel: Channel, first: Message) -> None:
        match first:
            case Admit(session=session):
                await self._admit(channel, session)
            case Link(session=session) if session in self._sessions:
                await self._serve_link(channel, self._sessions[session])
            case _:
                raise channel.unexpected(first)

    async def _admit(self, engine: Channel, session: str) -> None:
        links = self._sessions[session] = []
        try:
            await engine.call(Ready(), Fence)
        finally:
            del self._sessions[session]
        for stopped in links:
            await stopped.wait()
        engine.send(Ready())

    async def _serve_link(self, link: Channel, links: list[asyncio.Event]) -> None:
        inbox, stopped = self._pools.take_buffer(), asyncio.Event()
        links.append(stopped)
        try:
            link.send(Inbox(inbox.region))
            while True:
                await self._answer(link, inbox, await link.receive())
                link.send(Ready())
        except Exception as error:
            if not isinstance(error, PeerError):
                logger.exception("a KV transfer failed")
            link.send(Refused(str(error)))
        if await link.closed_by_peer():
            await asyncio.sleep(self._pools.transport.settle_s)
            self._pools.spare.append(inbox)
            stopped.set()

    async def _answer(self, link: Channel, inbox: Buffer, question: Message) -> None:
        match question:
            case Seal(seal=seal, reached=reached):
                await _arrival(inbox, seal)
                self._headroom.extend(reached)
            case Scatter(group=group, seal=seal) if self._scatters:
                pieces = self._pieces(question)
                await _arrival(inbox, seal)
                await asyncio.to_thread(tensor_copy.copy, self._pools.memory[group], inbox.memory, pieces)
            case Verify(group=group, checksum=expected):
                pieces = self._pieces(question)
                written = Pieces(pieces.targets, pieces.sources, pieces.lengths)
                if (
                    await asyncio.to_thread(tensor_copy.checksum, self._pools.memory[group], written)
                    != expected
                ):
                    raise PeerError("the KV that arrived has the wrong checksum")
            case _:
                raise link.unexpected(question)

    def _pieces(self, question: Scatter | Verify) -> Pieces:
        """From the inbox to the places that `question` names."""
        if 0 <= question.group < len(self._pools.memory) and len(question.offsets) == len(question.lengths):
            offsets, lengths = (
                np.frombuffer(column, "<i8") for column in (question.offsets, question.lengths)
            )
            room = len(self._pools.memory[question.group])
            inside = (offsets >= 0) & (lengths > 0) & (lengths <= room) & (offsets <= room - lengths)
            if inside.all() and 0 < lengths.sum() <= BATCH_BYTES:
                return Pieces(offsets, offsets, lengths).unpacking()
        raise PeerError("a transfer names bytes outside the pool")


async def _arrival(inbox: Buffer, seal: bytes) -> None:
    """A transport may report a write as done while it is still on its way."""
    deadline = asyncio.get_running_loop().time() + SEAL_WAIT_S
    while inbox.seal != seal:
        if asyncio.get_running_loop().time() > deadline:
            raise PeerError("a write that was reported as done never arrived")
        await asyncio.sleep(0.001)
