"""A decode rank's part of P/D. It confirms that writes have arrived, and tracks who may still write."""

import asyncio
import logging

import numpy as np

from atomlike.kv_transfer import tensor_copy
from atomlike.kv_transfer.channel import Message, PeerError, Refused, SideChannel
from atomlike.kv_transfer.copy_list import BATCH_BYTES, CopyList
from atomlike.kv_transfer.pd.messages import (
    Ack,
    AdmitSession,
    AwaitSeal,
    FenceSession,
    LinkOpened,
    OpenLink,
    Scatter,
    VerifyChecksum,
)
from atomlike.kv_transfer.pd.pools import RegisteredPools, StagingBuffer
from atomlike.kv_transfer.pd.prefault import Prefaulter

SEAL_WAIT_S = 2.0

logger = logging.getLogger(__name__)


class Receiver:
    def __init__(self, pools: RegisteredPools, can_scatter: bool) -> None:
        self._pools, self._can_scatter = pools, can_scatter
        self._prefaulter = Prefaulter(pools.layouts, pools.memory)
        # Each session has an event per link, which is set once that link can write no more.
        self._sessions: dict[str, list[asyncio.Event]] = {}

    async def handle(self, channel: SideChannel, first: Message) -> None:
        match first:
            case AdmitSession(session=session):
                await self._admit(channel, session)
            case OpenLink(session=session) if session in self._sessions:
                await self._serve_link(channel, self._sessions[session])
            case _:
                raise channel.unexpected(first)

    async def _admit(self, engine: SideChannel, session: str) -> None:
        """Accept the session's links until the engine fences it, and answer when all have stopped."""
        links = self._sessions[session] = []
        try:
            await engine.call(Ack(), FenceSession)
        finally:
            del self._sessions[session]
        for stopped in links:
            await stopped.wait()
        engine.send(Ack())

    async def _serve_link(self, link: SideChannel, links: list[asyncio.Event]) -> None:
        staging, stopped = self._pools.take_buffer(), asyncio.Event()
        links.append(stopped)
        try:
            link.send(LinkOpened(staging.region))
            while True:
                await self._execute(link, staging, await link.receive())
                link.send(Ack())
        except Exception as error:
            if not isinstance(error, PeerError):
                logger.exception("a KV transfer failed")
            link.send(Refused(str(error)))
        if await link.closed_by_peer():
            await asyncio.sleep(self._pools.transport.settle_s)
            self._pools.free_buffers.append(staging)
            stopped.set()

    async def _execute(self, link: SideChannel, staging: StagingBuffer, command: Message) -> None:
        match command:
            case AwaitSeal(seal=seal, reached=reached):
                await _wait_for_seal(staging, seal)
                self._prefaulter.extend(reached)
            case Scatter(group=group, seal=seal) if self._can_scatter:
                pieces = self._pieces(command)
                await _wait_for_seal(staging, seal)
                await asyncio.to_thread(tensor_copy.copy, self._pools.memory[group], staging.memory, pieces)
            case VerifyChecksum(group=group, checksum=expected):
                pieces = self._pieces(command)
                written = CopyList(pieces.targets, pieces.sources, pieces.lengths)
                if (
                    await asyncio.to_thread(tensor_copy.checksum, self._pools.memory[group], written)
                    != expected
                ):
                    raise PeerError("the KV that arrived has the wrong checksum")
            case _:
                raise link.unexpected(command)

    def _pieces(self, command: Scatter | VerifyChecksum) -> CopyList:
        """Check the pool ranges that `command` names, and return the copy to them from the staging buffer."""
        if 0 <= command.group < len(self._pools.memory) and len(command.offsets) == len(command.lengths):
            offsets, lengths = (np.frombuffer(column, "<i8") for column in (command.offsets, command.lengths))
            pool_bytes = len(self._pools.memory[command.group])
            inside = (
                (offsets >= 0) & (lengths > 0) & (lengths <= pool_bytes) & (offsets <= pool_bytes - lengths)
            )
            if inside.all() and 0 < lengths.sum() <= BATCH_BYTES:
                return CopyList(offsets, offsets, lengths).unpacking()
        raise PeerError("a transfer names bytes outside the pool")


async def _wait_for_seal(staging: StagingBuffer, seal: bytes) -> None:
    """Wait for the seal, because a transport may report a write as done while it is still on its way."""
    deadline = asyncio.get_running_loop().time() + SEAL_WAIT_S
    while staging.seal != seal:
        if asyncio.get_running_loop().time() > deadline:
            raise PeerError("a write that was reported as done never arrived")
        await asyncio.sleep(0.001)
