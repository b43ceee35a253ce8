"""The prefill engine's side: leases on held prompts, and the sessions in which decodes fetch them.

All of it runs on the side channel's event loop.
"""

import asyncio
import logging
from dataclasses import dataclass

from atomlike.errors import RequestError
from atomlike.kv_transfer.pd import addresses, ticket
from atomlike.kv_transfer.pd import channel as channels
from atomlike.kv_transfer.pd.channel import Channel, PeerError, Watchdog
from atomlike.kv_transfer.pd.events import Events
from atomlike.kv_transfer.pd.messages import (
    Cancel,
    Done,
    Hello,
    Identity,
    Message,
    Pair,
    Progress,
    Pull,
    Rank,
    Ready,
    Release,
    Renew,
    Send,
)
from atomlike.protocol.kv_connector import BlockSpan, Released

_GONE = "prefill no longer holds it: its lease ran out, or the ticket was used before"

logger = logging.getLogger(__name__)


@dataclass
class Hold:
    key: int
    length: int
    spans: list[BlockSpan]
    expiry: asyncio.TimerHandle | None = None


@dataclass
class _Job:
    hold: Hold
    ranks_left: set[int]
    nbytes: int = 0
    error: str | None = None


class Producer:
    def __init__(
        self,
        identity: Identity,
        engine_id: str,
        ranks: list[Rank],
        lease_s: float,
        checksum: bool,
        events: Events,
    ) -> None:
        self.ranks, self.events = ranks, events
        self._identity, self._engine_id, self._lease_s, self._checksum = (
            identity,
            engine_id,
            lease_s,
            checksum,
        )
        self._holds: dict[str, Hold] = {}  # by transfer id, until a decode pulls them
        self._decodes: set[Channel] = set()

    def hold(self, transfer_id: str, hold: Hold) -> None:
        self._holds[transfer_id] = hold
        self.renew(transfer_id)

    def renew(self, transfer_id: str) -> bool:
        if hold := self._holds.get(transfer_id):
            if hold.expiry:
                hold.expiry.cancel()
            hold.expiry = asyncio.get_running_loop().call_later(self._lease_s, self._expire, transfer_id)
        return hold is not None

    def take(self, transfer_id: str) -> Hold | None:
        hold = self._holds.pop(transfer_id, None)
        if hold and hold.expiry:
            hold.expiry.cancel()
        return hold

    def cancel(self, key: int) -> None:
        for transfer_id in [name for name, hold in self._holds.items() if hold.key == key]:
            self._release(transfer_id)

    def close(self) -> None:
        for decode in self._decodes:
            decode.abandon("prefill is shutting down")

    def _expire(self, transfer_id: str) -> None:
        logger.warning("no decode claimed transfer %s within %g s; freeing it", transfer_id, self._lease_s)
        self._release(transfer_id)

    def _release(self, transfer_id: str) -> None:
        if hold := self.take(transfer_id):
            self.events.post(Released(hold.key))

    async def handle(self, decode: Channel, first: Message) -> None:
        if isinstance(first, Release):
            self._release(first.transfer_id)
            return
        if not isinstance(first, Hello):
            raise decode.unexpected(first)
        try:
            ticket.check_alike(self._identity, first.identity)
        except RequestError as error:
            raise PeerError(str(error)) from None
        if first.engine_id != self._engine_id:
            raise PeerError("prefill has restarted since it issued the ticket")
        # A receiver that may queue no device work cannot read back what arrived.
        checksum = first.checksum or (self._checksum and all(rank.scatters for rank in first.receivers))
        self._decodes.add(decode)
        try:
            await _Session(self, decode).run(Pair(first.session, self.ranks, first.receivers, checksum))
        finally:
            self._decodes.discard(decode)


class _Session:
    """Passes one decode's pulls to every rank, and answers each when the last rank has."""

    def __init__(self, producer: Producer, decode: Channel) -> None:
        self._producer, self._decode = producer, decode
        self._ranks: list[Channel] = []
        self._jobs: dict[int, _Job] = {}  # by the decode's key

    async def run(self, pair: Pair) -> None:
        watchdog = Watchdog(self._decode)
        try:
            for number, rank in enumerate(self._producer.ranks):
                self._ranks.append(await addresses.connect_to_own_rank(number, rank))
                self._ranks[-1].send(pair)
            for channel in self._ranks:
                await channel.expect(Ready)
            for number in range(len(self._ranks)):
                channels.spawn(self._hear_rank(number, watchdog))
            self._decode.send(Ready())
            while True:
                self._on_decode(await self._decode.receive())
                watchdog.restart(owed=bool(self._jobs))  # a live decode keeps renewing
        except PeerError as error:
            if self._jobs:
                logger.warning("gave up %d KV transfers: %s", len(self._jobs), error)
            raise
        finally:
            watchdog.restart(owed=False)
            for channel in self._ranks:
                channel.close()
            # A rank may read these blocks a moment longer, but only for a transfer that can no longer land.
            while self._jobs:
                self._producer.events.post(Released(self._jobs.popitem()[1].hold.key))

    def _on_decode(self, message: Message) -> None:
        match message:
            case Pull(key=key, spans=wanted) if key not in self._jobs and self._fits(wanted):
                if hold := self._producer.take(message.transfer_id):
                    self._jobs[key] = _Job(hold, set(range(len(self._ranks))))
                    self._tell_ranks(Send(key, hold.length, hold.spans, wanted))
                else:
                    self._decode.send(Done(key, error=_GONE))
            case Renew(transfer_ids=transfer_ids):
                for key, transfer_id in transfer_ids.items():
                    if key not in self._jobs and not self._producer.renew(transfer_id):
                        self._decode.send(Done(key, error=_GONE))
            case Cancel():
                self._tell_ranks(message)
            case _:
                raise self._decode.unexpected(message)

    def _fits(self, spans: list[BlockSpan]) -> bool:
        return len(spans) == len(self._producer.ranks[0].layouts)

    def _tell_ranks(self, message: Message) -> None:
        for channel in self._ranks:
            channel.send(message)

    async def _hear_rank(self, number: int, watchdog: Watchdog) -> None:
        try:
            while True:
                match await self._ranks[number].receive():
                    case Progress() as progress:
                        self._decode.send(progress)
                    case Done() as done if done.key in self._jobs:
                        self._on_done(number, done)
                        if not self._jobs:
                            watchdog.restart(owed=False)
        except PeerError as error:
            self._decode.abandon(str(error))

    def _on_done(self, number: int, done: Done) -> None:
        job = self._jobs[done.key]
        job.ranks_left.discard(number)
        job.nbytes += done.nbytes
        job.error = job.error or done.error
        if not job.ranks_left:
            del self._jobs[done.key]
            self._decode.send(Done(done.key, job.nbytes, job.error))
            self._producer.events.post(Released(job.hold.key, job.nbytes))
