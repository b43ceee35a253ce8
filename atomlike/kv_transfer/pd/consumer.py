"""The decode engine's part of P/D: its claims on tickets, and a session with each prefill that they name.

All of it runs on the side channel's event loop.
"""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass

from atomlike.kv_transfer import channel as channels
from atomlike.kv_transfer.channel import PeerError, SideChannel, Watchdog
from atomlike.kv_transfer.events import EventQueue
from atomlike.kv_transfer.pd import addresses
from atomlike.kv_transfer.pd.messages import (
    DIALECT,
    GIVEN_UP,
    Ack,
    AdmitSession,
    CancelTransfer,
    FenceSession,
    Hello,
    PeerIdentity,
    PullTransfer,
    RankEndpoint,
    RenewLeases,
    TransferDone,
)
from atomlike.kv_transfer.pd.ticket import Ticket, release
from atomlike.protocol.kv_connector import BlockSpan, Landed, LoadFailed, Quarantined, Released, TransferEvent

RENEW_S = 1.0  # Leases are renewed this often, or three times per lease if that is more often.

logger = logging.getLogger(__name__)


@dataclass
class _Claim:
    """A ticket whose lease this decode keeps renewing until the KV has landed or has failed to."""

    ticket: Ticket
    spans: list[BlockSpan] | None = None  # None until the engine has allocated blocks
    pulled: bool = False  # whether prefill was asked for the KV, and so may be writing the blocks
    cancelled: bool = False


def _failure(key: int, reason: str) -> LoadFailed:
    return LoadFailed(key, reason, given_up=reason == GIVEN_UP)


class Consumer:
    def __init__(
        self,
        identity: PeerIdentity,
        ranks: list[RankEndpoint],
        checksum: bool,
        events: EventQueue[TransferEvent],
    ) -> None:
        self.identity, self.ranks, self.checksum, self.events = identity, ranks, checksum, events
        self.peers: dict[tuple[str, int, str], _PrefillPeer] = {}
        # the reason, by key, for claims that failed before the engine loaded them
        self.lost: dict[int, str] = {}

    def claim(self, key: int, ticket: Ticket) -> None:
        address = (ticket.remote_host, ticket.remote_handshake_port, ticket.remote_engine_id)
        if address not in self.peers:
            self.peers[address] = _PrefillPeer(self, *address)
            channels.spawn(self.peers[address].run(on_end=lambda: self.peers.pop(address)))
        self.peers[address].claim(key, ticket)

    def load(self, key: int, spans: list[BlockSpan]) -> None:
        if peer := self._peer_of(key):
            peer.load(key, spans)
        else:
            self.events.post(_failure(key, self.lost.pop(key, "it was not claimed")), Released(key))

    def cancel(self, key: int) -> None:
        self.lost.pop(key, None)
        if peer := self._peer_of(key):
            peer.cancel(key)

    def close(self) -> None:
        for peer in self.peers.values():
            peer.close()

    def _peer_of(self, key: int) -> "_PrefillPeer | None":
        return next((peer for peer in self.peers.values() if key in peer.claims), None)


class _PrefillPeer:
    """The claims on one prefill engine. A prefill that restarts has a new engine id, and so is a new peer.

    After any fault the next claim starts a new session. A peer is never blacklisted.
    """

    def __init__(self, consumer: Consumer, host: str, port: int, engine_id: str) -> None:
        self.claims: dict[int, _Claim] = {}
        self._consumer, self._events = consumer, consumer.events
        self._host, self._port, self._engine_id = host, port, engine_id
        self._session: tuple[SideChannel, Watchdog] | None = None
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
            self._session[0].send(CancelTransfer(key))
        else:
            channels.spawn(release(claim.ticket))
            self._fail(key, "it was cancelled")

    def close(self) -> None:
        self.claims.clear()
        if self._session:
            self._session[0].abandon("decode is shutting down")

    async def run(self, on_end: Callable[[], object]) -> None:
        while self.claims:
            ranks: list[SideChannel] = []
            try:
                await self._run_session(await self._pair(ranks))
            except PeerError as error:
                self._recover(ranks, str(error))
            await asyncio.sleep(0.02)  # A peer that pairs and then disconnects must not make this loop spin.
        on_end()

    async def _pair(self, ranks: list[SideChannel]) -> SideChannel:
        """Announce a new session to this engine's ranks, and then to prefill. This fills `ranks`."""
        consumer, session = self._consumer, secrets.token_hex(16)
        for number, rank in enumerate(consumer.ranks):
            ranks.append(await addresses.connect_to_own_rank(number, rank))
            await ranks[-1].call(AdmitSession(session), Ack)
        prefill = await channels.connect(self._host, self._port, "prefill", DIALECT)
        watchdog = Watchdog(prefill)
        watchdog.restart(expecting=True)
        try:
            hello = Hello(consumer.identity, self._engine_id, session, consumer.ranks, consumer.checksum)
            await prefill.call(hello, Ack)
        except PeerError:
            prefill.close()
            raise
        finally:
            watchdog.restart(expecting=False)
        logger.info("paired with %s", prefill.name)
        self._session = prefill, watchdog
        return prefill

    async def _run_session(self, prefill: SideChannel) -> None:
        assert self._session
        watchdog = self._session[1]
        try:
            self._renew()
            for key in self.claims:
                self._pull(key)
            while True:
                message = await prefill.receive()
                # This ignores a duplicate.
                if isinstance(message, TransferDone) and message.key in self.claims:
                    self._on_done(message)
                watchdog.restart(expecting=self._has_pulls())
        finally:
            watchdog.restart(expecting=False)
            prefill.close()

    def _has_pulls(self) -> bool:
        return any(claim.pulled for claim in self.claims.values())

    def _pull(self, key: int) -> None:
        claim = self.claims[key]
        if self._session and claim.spans is not None:
            prefill, watchdog = self._session
            if not self._has_pulls():
                watchdog.restart(expecting=True)
            claim.pulled = True
            prefill.send(PullTransfer(key, claim.ticket.transfer_id, claim.spans))

    def _renew(self) -> None:
        if self._renewal:
            self._renewal.cancel()
        self._renewal = None
        if self._session and self.claims:
            self._session[0].send(
                RenewLeases({key: claim.ticket.transfer_id for key, claim in self.claims.items()})
            )
            lease_s = next(iter(self.claims.values())).ticket.lease_ms / 1000
            self._renewal = asyncio.get_running_loop().call_later(
                min(RENEW_S, max(lease_s / 3, 0.01)), self._renew
            )

    def _on_done(self, done: TransferDone) -> None:
        if done.error is None and self.claims[done.key].pulled:
            del self.claims[done.key]
            self._events.post(Landed(done.key, time.monotonic()), Released(done.key, done.nbytes))
        else:
            self._fail(done.key, done.error or "prefill finished a transfer that was never asked for")

    def _fail(self, key: int, reason: str, outcome: type[Released | Quarantined] = Released) -> None:
        claim = self.claims.pop(key)
        if not claim.cancelled and reason != GIVEN_UP:
            logger.warning(
                "transfer %s failed, so decode computes the prompt: %s", claim.ticket.transfer_id, reason
            )
        if claim.spans is not None:
            self._events.post(_failure(key, reason), outcome(key))
        elif not claim.cancelled:
            self._consumer.lost[key] = reason

    def _recover(self, ranks: list[SideChannel], reason: str) -> None:
        """Clean up after a session has ended.

        Pulled claims fail, and their blocks are quarantined because prefill may still be writing them. The
        other claims wait for the next session, unless this one never paired, in which case they fail too.
        """
        pulled = [key for key, claim in self.claims.items() if claim.pulled]
        for key in pulled or ([] if self._session else list(self.claims)):
            channels.spawn(release(self.claims[key].ticket))
            self._fail(key, reason, Quarantined if pulled else Released)
        self._session = None
        channels.spawn(self._fence(ranks, pulled))

    async def _fence(self, ranks: list[SideChannel], keys: list[int]) -> None:
        """Release these loads' blocks once every rank has seen its writers stop, however long that takes."""
        # One of this engine's own ranks has died, so the engine is about to stop too.
        with contextlib.suppress(PeerError):
            if keys:
                await asyncio.gather(*(rank.call(FenceSession(), Ack) for rank in ranks))
                self._events.post(*map(Released, keys))
        for rank in ranks:
            rank.close()
