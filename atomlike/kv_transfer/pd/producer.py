"""The prefill engine's part of P/D: leases on held prompts, and the sessions in which decodes fetch them.

All of it runs on the side channel's event loop.
"""

import asyncio
import logging
from collections import deque
from dataclasses import dataclass

from atomlike.errors import RequestError
from atomlike.kv_transfer import channel as channels
from atomlike.kv_transfer.channel import Message, PeerError, SideChannel, Watchdog
from atomlike.kv_transfer.events import EventQueue
from atomlike.kv_transfer.pd import addresses, ticket
from atomlike.kv_transfer.pd.messages import (
    GIVEN_UP,
    Ack,
    CancelTransfer,
    Hello,
    PeerIdentity,
    PullTransfer,
    RankEndpoint,
    ReleaseLease,
    RenewLeases,
    SendTransfer,
    StartSession,
    TransferDone,
    TransferProgress,
)
from atomlike.protocol.kv_connector import BlockSpan, Released, TransferEvent

_NOT_HELD = "prefill no longer holds it: its lease ran out, or the ticket was used before"
_GIVEN_UP_KEPT = 1024

logger = logging.getLogger(__name__)


@dataclass
class HeldPrompt:
    """A computed prompt of `length` tokens, whose blocks are kept until it is fetched or its lease ends."""

    key: int
    length: int
    spans: list[BlockSpan]
    expiry: asyncio.TimerHandle | None = None


@dataclass
class _ActiveTransfer:
    hold: HeldPrompt
    ranks_left: set[int]
    nbytes: int = 0
    error: str | None = None


class Producer:
    def __init__(
        self,
        identity: PeerIdentity,
        engine_id: str,
        ranks: list[RankEndpoint],
        lease_s: float,
        checksum: bool,
        events: EventQueue[TransferEvent],
    ) -> None:
        self.ranks, self.events = ranks, events
        self.identity = identity
        self._engine_id, self._lease_s, self._checksum = engine_id, lease_s, checksum
        self._holds: dict[str, HeldPrompt] = {}  # by transfer id, until a decode pulls them
        self._given_up: deque[str] = deque(maxlen=_GIVEN_UP_KEPT)  # transfer ids
        self._decodes: set[SideChannel] = set()

    def hold(self, transfer_id: str, hold: HeldPrompt) -> None:
        self._holds[transfer_id] = hold
        self.renew(transfer_id)

    def renew(self, transfer_id: str) -> bool:
        if hold := self._holds.get(transfer_id):
            if hold.expiry:
                hold.expiry.cancel()
            hold.expiry = asyncio.get_running_loop().call_later(self._lease_s, self._expire, transfer_id)
        return hold is not None

    def take(self, transfer_id: str) -> HeldPrompt | None:
        hold = self._holds.pop(transfer_id, None)
        if hold and hold.expiry:
            hold.expiry.cancel()
        return hold

    def cancel(self, key: int) -> None:
        for transfer_id in [name for name, hold in self._holds.items() if hold.key == key]:
            self._give_up(transfer_id)

    def why_not_held(self, transfer_id: str) -> str:
        return GIVEN_UP if transfer_id in self._given_up else _NOT_HELD

    def close(self) -> None:
        for decode in self._decodes:
            decode.abandon("prefill is shutting down")

    def _expire(self, transfer_id: str) -> None:
        logger.warning("no decode claimed transfer %s within %g s; freeing it", transfer_id, self._lease_s)
        self._release(transfer_id)

    def _give_up(self, transfer_id: str) -> None:
        if transfer_id in self._holds:
            self._given_up.append(transfer_id)
            self._release(transfer_id)

    def _release(self, transfer_id: str) -> None:
        if hold := self.take(transfer_id):
            self.events.post(Released(hold.key))

    async def handle(self, decode: SideChannel, first: Message) -> None:
        if isinstance(first, ReleaseLease):
            self._give_up(first.transfer_id)
            return
        if not isinstance(first, Hello):
            raise decode.unexpected(first)
        try:
            ticket.check_compatible(self.identity, first.identity)
        except RequestError as error:
            raise PeerError(str(error)) from None
        if first.engine_id != self._engine_id:
            raise PeerError("prefill has restarted since it issued the ticket")
        # A receiver that must not launch GPU kernels cannot read back what arrived, so it gets no checksum
        # unless it asks for one.
        checksum = first.checksum or (self._checksum and all(rank.can_scatter for rank in first.receivers))
        self._decodes.add(decode)
        try:
            await _DecodeSession(self, decode).run(
                StartSession(first.session, self.ranks, first.receivers, checksum)
            )
        finally:
            self._decodes.discard(decode)


class _DecodeSession:
    """Passes one decode's pulls to every prefill rank, and reports each as done when the last rank has."""

    def __init__(self, producer: Producer, decode: SideChannel) -> None:
        self._producer, self._decode = producer, decode
        self._ranks: list[SideChannel] = []
        self._transfers: dict[int, _ActiveTransfer] = {}  # by the decode's key

    async def run(self, start: StartSession) -> None:
        watchdog = Watchdog(self._decode)
        try:
            for number, rank in enumerate(self._producer.ranks):
                self._ranks.append(await addresses.connect_to_own_rank(number, rank))
                self._ranks[-1].send(start)
            for channel in self._ranks:
                await channel.expect(Ack)
            for number in range(len(self._ranks)):
                channels.spawn(self._read_rank(number, watchdog))
            self._decode.send(Ack())
            while True:
                self._on_decode(await self._decode.receive())
                watchdog.restart(expecting=bool(self._transfers))  # A live decode keeps renewing.
        except PeerError as error:
            if self._transfers:
                logger.warning("gave up %d KV transfers: %s", len(self._transfers), error)
            raise
        finally:
            watchdog.restart(expecting=False)
            for channel in self._ranks:
                channel.close()
            # A rank may read these blocks a moment longer, but only for a transfer that can no longer land.
            while self._transfers:
                self._producer.events.post(Released(self._transfers.popitem()[1].hold.key))

    def _on_decode(self, message: Message) -> None:
        match message:
            case PullTransfer(key=key, spans=wanted) if key not in self._transfers and self._has_every_group(
                wanted
            ):
                if hold := self._producer.take(message.transfer_id):
                    self._transfers[key] = _ActiveTransfer(hold, set(range(len(self._ranks))))
                    self._send_to_ranks(SendTransfer(key, hold.length, hold.spans, wanted))
                else:
                    self._refuse(key, message.transfer_id)
            case RenewLeases(transfer_ids=transfer_ids):
                for key, transfer_id in transfer_ids.items():
                    if key not in self._transfers and not self._producer.renew(transfer_id):
                        self._refuse(key, transfer_id)
            case CancelTransfer():
                self._send_to_ranks(message)
            case _:
                raise self._decode.unexpected(message)

    def _refuse(self, key: int, transfer_id: str) -> None:
        self._decode.send(TransferDone(key, error=self._producer.why_not_held(transfer_id)))

    def _has_every_group(self, spans: list[BlockSpan]) -> bool:
        return len(spans) == len(self._producer.ranks[0].layouts)

    def _send_to_ranks(self, message: Message) -> None:
        for channel in self._ranks:
            channel.send(message)

    async def _read_rank(self, number: int, watchdog: Watchdog) -> None:
        try:
            while True:
                match await self._ranks[number].receive():
                    case TransferProgress() as progress:
                        self._decode.send(progress)
                    case TransferDone() as done if done.key in self._transfers:
                        self._on_done(number, done)
                        if not self._transfers:
                            watchdog.restart(expecting=False)
        except PeerError as error:
            self._decode.abandon(str(error))

    def _on_done(self, number: int, done: TransferDone) -> None:
        transfer = self._transfers[done.key]
        transfer.ranks_left.discard(number)
        transfer.nbytes += done.nbytes
        transfer.error = transfer.error or done.error
        if not transfer.ranks_left:
            del self._transfers[done.key]
            self._decode.send(TransferDone(done.key, transfer.nbytes, transfer.error))
            self._producer.events.post(Released(transfer.hold.key, transfer.nbytes))
