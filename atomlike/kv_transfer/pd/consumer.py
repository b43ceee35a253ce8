"""The decode engine's side: claims on tickets, and a session with each prefill that they name.

All of it runs on the side channel's event loop.
"""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass

from atomlike.kv_transfer.pd import addresses
from atomlike.kv_transfer.pd import channel as channels
from atomlike.kv_transfer.pd.channel import Channel, PeerError, Watchdog
from atomlike.kv_transfer.pd.events import Events
from atomlike.kv_transfer.pd.messages import (
    Admit,
    Cancel,
    Done,
    Fence,
    Hello,
    Identity,
    Pull,
    Rank,
    Ready,
    Renew,
)
from atomlike.kv_transfer.pd.ticket import Ticket, release
from atomlike.protocol.kv_connector import BlockSpan, Landed, LoadFailed, Quarantined, Released

RENEW_S = 1.0  # or a third of the lease, if that is shorter

logger = logging.getLogger(__name__)


@dataclass
class _Claim:
    ticket: Ticket
    spans: list[BlockSpan] | None = None  # once the engine has given blocks
    pulled: bool = False  # prefill may be writing them
    cancelled: bool = False


class Consumer:
    def __init__(self, identity: Identity, ranks: list[Rank], checksum: bool, events: Events) -> None:
        self.identity, self.ranks, self.checksum, self.events = identity, ranks, checksum, events
        self.peers: dict[tuple[str, int, str], _Peer] = {}
        self.lost: dict[int, str] = {}  # why, for claims that failed before the engine loaded them

    def claim(self, key: int, ticket: Ticket) -> None:
        address = (ticket.remote_host, ticket.remote_handshake_port, ticket.remote_engine_id)
        if address not in self.peers:
            self.peers[address] = _Peer(self, *address)
            channels.spawn(self.peers[address].run(on_end=lambda: self.peers.pop(address)))
        self.peers[address].claim(key, ticket)

    def load(self, key: int, spans: list[BlockSpan]) -> None:
        if peer := self._peer_of(key):
            peer.load(key, spans)
        else:
            self.events.post(LoadFailed(key, self.lost.pop(key, "it was not claimed")), Released(key))

    def cancel(self, key: int) -> None:
        self.lost.pop(key, None)
        if peer := self._peer_of(key):
            peer.cancel(key)

    def close(self) -> None:
        for peer in self.peers.values():
            peer.close()

    def _peer_of(self, key: int) -> "_Peer | None":
        return next((peer for peer in self.peers.values() if key in peer.claims), None)


class _Peer:
    """One life of one prefill engine. After any fault it is paired with afresh, and never shunned."""

    def __init__(self, consumer: Consumer, host: str, port: int, engine_id: str) -> None:
        self.claims: dict[int, _Claim] = {}
        self._consumer, self._events = consumer, consumer.events
        self._host, self._port, self._engine_id = host, port, engine_id
        self._session: tuple[Channel, Watchdog] | None = None
        self._renewal: asyncio.TimerHandle | None = None

    def claim(self, key: int, ticket: Ticket) -> None:
        self.claims[key] = _Claim(ticket)
        if self._renewal is None:
            self._renew()

    def load(self, key: int, spans: list[BlockSpan]) -> None:
        self.claims[key].spans = spans
        self._pull(key)

    def cancel(self, key: int) -> None:
        claim = self.claims[key]
        claim.cancelled = True
        if claim.pulled and self._session:
            self._session[0].send(Cancel(key))
        else:
            channels.spawn(release(claim.ticket))
            self._fail(key, "it was cancelled")

    def close(self) -> None:
        self.claims.clear()
        if self._session:
            self._session[0].abandon("decode is shutting down")

    async def run(self, on_end: Callable[[], object]) -> None:
        while self.claims:
            ranks: list[Channel] = []
            try:
                await self._converse(await self._pair(ranks))
            except PeerError as error:
                self._recover(ranks, str(error))
            await asyncio.sleep(0.02)  # a peer that pairs and then hangs up must not make this spin
        on_end()

    async def _pair(self, ranks: list[Channel]) -> Channel:
        consumer, session = self._consumer, secrets.token_hex(16)
        for number, rank in enumerate(consumer.ranks):
            ranks.append(await addresses.connect_to_own_rank(number, rank))
            await ranks[-1].call(Admit(session), Ready)
        prefill = await channels.connect(self._host, self._port, "prefill")
        watchdog = Watchdog(prefill)
        watchdog.restart(owed=True)
        try:
            hello = Hello(consumer.identity, self._engine_id, session, consumer.ranks, consumer.checksum)
            await prefill.call(hello, Ready)
        except PeerError:
            prefill.close()
            raise
        finally:
            watchdog.restart(owed=False)
        logger.info("paired with %s", prefill.name)
        self._session = prefill, watchdog
        return prefill

    async def _converse(self, prefill: Channel) -> None:
        assert self._session
        watchdog = self._session[1]
        try:
            self._renew()
            for key in self.claims:
                self._pull(key)
            while True:
                message = await prefill.receive()
                if isinstance(message, Done) and message.key in self.claims:  # a repeated one is harmless
                    self._on_done(message)
                watchdog.restart(owed=self._is_owed())
        finally:
            watchdog.restart(owed=False)
            prefill.close()

    def _is_owed(self) -> bool:
        return any(claim.pulled for claim in self.claims.values())

    def _pull(self, key: int) -> None:
        claim = self.claims[key]
        if self._session and claim.spans is not None:
            prefill, watchdog = self._session
            if not self._is_owed():
                watchdog.restart(owed=True)
            claim.pulled = True
            prefill.send(Pull(key, claim.ticket.transfer_id, claim.spans))

    def _renew(self) -> None:
        if self._renewal:
            self._renewal.cancel()
        self._renewal = None
        if self._session and self.claims:
            self._session[0].send(
                Renew({key: claim.ticket.transfer_id for key, claim in self.claims.items()})
            )
            lease_s = next(iter(self.claims.values())).ticket.lease_ms / 1000
            self._renewal = asyncio.get_running_loop().call_later(
                min(RENEW_S, max(lease_s / 3, 0.01)), self._renew
            )

    def _on_done(self, done: Done) -> None:
        if done.error is None and self.claims[done.key].pulled:
            del self.claims[done.key]
            self._events.post(Landed(done.key, time.monotonic()), Released(done.key, done.nbytes))
        else:
            self._fail(done.key, done.error or "prefill finished a transfer that was never asked for")

    def _fail(self, key: int, reason: str, outcome: type[Released | Quarantined] = Released) -> None:
        claim = self.claims.pop(key)
        if not claim.cancelled:
            logger.warning(
                "transfer %s failed, so decode computes the prompt: %s", claim.ticket.transfer_id, reason
            )
        if claim.spans is not None:
            self._events.post(LoadFailed(key, reason), outcome(key))
        elif not claim.cancelled:
            self._consumer.lost[key] = reason

    def _recover(self, ranks: list[Channel], reason: str) -> None:
        """A session has ended. Claims that it had not pulled wait for the next, unless it never paired."""
        pulled = [key for key, claim in self.claims.items() if claim.pulled]
        for key in pulled or ([] if self._session else list(self.claims)):
            channels.spawn(release(self.claims[key].ticket))
            self._fail(key, reason, Quarantined if pulled else Released)
        self._session = None
        channels.spawn(self._fence(ranks, pulled))

    async def _fence(self, ranks: list[Channel], keys: list[int]) -> None:
        """Release these loads once every rank has seen every writer stop, however long that takes."""
        with contextlib.suppress(PeerError):  # one of this engine's own ranks has died, and so will it
            if keys:
                await asyncio.gather(*(rank.call(Fence(), Ready) for rank in ranks))
                self._events.post(*map(Released, keys))
        for rank in ranks:
            rank.close()
