"""A prefill rank's half of a session: it writes its part of each prompt to every decode rank."""

import asyncio
import logging
import secrets
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from atomlike.kv_transfer import tensor_copy
from atomlike.kv_transfer.copy_list import BATCH_BYTES, Ints, Pieces
from atomlike.kv_transfer.pd import channel as channels
from atomlike.kv_transfer.pd.channel import Channel, PeerError
from atomlike.kv_transfer.pd.messages import (
    Cancel,
    Done,
    Inbox,
    Link,
    Message,
    Pair,
    Progress,
    Rank,
    Ready,
    Scatter,
    Seal,
    Send,
    Verify,
)
from atomlike.kv_transfer.pd.planner import PlanError, Route, find_route, plan
from atomlike.kv_transfer.pd.pools import SEAL_BYTES, Pools
from atomlike.kv_transfer.transports import TransportError, Writer

T = TypeVar("T")

TRIAL_S = 7.0  # under the silence limit, so that decode hears which address failed
_FEW_PIECES = 8

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Target:
    rank: Rank
    routes: dict[int, Route]  # by cache group
    link: Channel
    inbox: Writer
    pools: list[Writer | None]


class Sender:
    def __init__(self, pools: Pools, rank: int, engine: Channel, pair: Pair) -> None:
        self._pools, self._rank, self._engine, self._pair = pools, rank, engine, pair
        self._outbox = pools.take_buffer()
        self._links: list[Channel] = []
        self._targets: list[_Target] = []
        self._jobs: dict[int, asyncio.Task[None]] = {}
        self._errors: dict[int, str] = {}  # by key: why a running transfer is to stop early
        self._turn = asyncio.Lock()  # transfers take turns by the batch, so a long one delays no short one
        self._thread = ThreadPoolExecutor(1, "pd-send")

    async def run(self) -> None:
        """Serve until the engine ends the session or a write fails."""
        try:
            await self._meet_receivers()
            self._engine.send(Ready())
            while True:
                match await self._engine.receive():
                    case Send(key=key) as job:
                        self._jobs[key] = channels.spawn(self._send(job))
                    case Cancel(key=key):
                        if key in self._jobs:
                            self._errors.setdefault(key, "it was cancelled")
                    case other:
                        raise self._engine.unexpected(other)
        finally:
            channels.spawn(self._stop())

    async def _stop(self) -> None:
        for job in self._jobs.values():
            job.cancel()
        await self._blocking(lambda: None)  # queues behind the write in flight, if there is one
        self._thread.shutdown(wait=False)
        for link in self._links:
            link.close()
        self._targets.clear()  # unmaps the peer's memory
        self._pools.spare.append(self._outbox)

    async def _meet_receivers(self) -> None:
        """Link to each decode rank that needs something from here, and make a trial transfer."""
        receivers = self._pair.receivers
        # Each sender starts with a different receiver, so that no one link takes them all at once.
        for number in ((self._rank + turn) % len(receivers) for turn in range(len(receivers))):
            rank = receivers[number]
            try:
                if routes := await self._blocking(self._find_routes, number):
                    async with asyncio.timeout(TRIAL_S):
                        self._targets.append(await self._link(number, routes))
            except PlanError as error:
                raise PeerError(str(error)) from None
            except (PeerError, TransportError, TimeoutError) as error:
                raise PeerError(
                    f"the trial transfer to decode rank {number} at {rank.host}:{rank.port} failed: "
                    f"{str(error) or 'its data port does not answer'}"
                ) from None

    def _find_routes(self, number: int) -> dict[int, Route]:
        senders, targets = self._pair.senders, self._pair.receivers[number].layouts
        held, wanted = ([layout.kind for layout in side] for side in (senders[0].layouts, targets))
        if held != wanted:
            raise PlanError(f"the cache groups are {held} on prefill and {wanted} on decode")
        routes = (
            find_route([sender.layouts[group] for sender in senders], self._rank, target, number)
            for group, target in enumerate(targets)
        )
        return {group: route for group, route in enumerate(routes) if route}

    async def _link(self, number: int, routes: dict[int, Route]) -> _Target:
        rank, transport = self._pair.receivers[number], self._pools.transport
        link = await channels.connect(rank.host, rank.port, f"decode rank {number}")
        self._links.append(link)
        inbox = transport.open((await link.call(Link(self._pair.session), Inbox)).region)
        pools = [transport.open(pool) if pool else None for pool in rank.pools]
        target = _Target(rank, routes, link, inbox, pools)
        await link.call(Seal(await self._blocking(self._write_seal, target)), Ready)
        return target

    async def _send(self, job: Send) -> None:
        try:
            nbytes = 0
            for target in self._targets:
                if job.key not in self._errors:
                    nbytes += await self._send_to(target, job)
            self._engine.send(Done(job.key, nbytes, self._errors.get(job.key)))
        except Exception as error:
            # Bytes may still be on their way, so decode must not hear that the transfer is done. Ending the
            # session makes it quarantine the blocks instead.
            if not isinstance(error, PeerError | TransportError):
                logger.exception("a KV transfer failed")
            self._engine.abandon(str(error))
        finally:
            del self._jobs[job.key]
            self._errors.pop(job.key, None)

    async def _send_to(self, target: _Target, job: Send) -> int:
        """Returns the number of bytes written, once the decode rank has confirmed that all have arrived."""
        steps, nbytes = self._steps(target, job), 0
        while True:
            async with self._turn:
                written, questions = await self._blocking(next, steps)
                for question in questions:
                    await target.link.call(question, Ready)
            if not written:
                return nbytes
            nbytes += written
            self._engine.send(Progress())

    def _steps(self, target: _Target, job: Send) -> Iterator[tuple[int, list[Message]]]:
        """Write one batch at a time, and yield its size and the requests for the decode rank.

        The last item has size 0 and seals whatever was written. A transfer that stops early is sealed too,
        because decode reuses its blocks as soon as it hears that the transfer is done.
        """
        reached: dict[int, int] = {}
        batches = (
            (group, batch)
            for group, route in target.routes.items()
            for batch in plan(route, job.held[group], job.wanted[group], job.length)
        )
        try:
            for group, batch in batches:
                if job.key in self._errors:
                    break
                reached[group] = max(reached.get(group, 0), int(batch.targets[-1]))
                yield batch.nbytes, self._write(target, group, batch)
        except PlanError as error:
            self._errors[job.key] = str(error)
        yield 0, [Seal(self._write_seal(target), reached)] if reached else []

    def _write(self, target: _Target, group: int, batch: Pieces) -> list[Message]:
        """Send a batch by the cheapest path, and return what the receiver must then do."""
        pool, outbox, direct = self._pools.memory[group], self._outbox.memory, target.pools[group]
        runs = batch.unpacking()
        places = (group, _as_bytes(runs.targets), _as_bytes(runs.lengths))
        questions: list[Message] = []
        if direct and self._is_coarse(batch):
            direct(pool, batch)
        else:
            tensor_copy.copy(outbox, pool, batch.packing())
            if direct and (self._is_coarse(runs) or not target.rank.scatters):
                direct(outbox, runs)
            else:
                target.inbox(outbox, Pieces.one(0, 0, batch.nbytes))
                questions.append(Scatter(*places, self._write_seal(target)))
        if self._pair.checksum:
            questions.append(Verify(*places, tensor_copy.checksum(pool, batch)))
        return questions

    def _is_coarse(self, pieces: Pieces) -> bool:
        return (len(pieces) - _FEW_PIECES) * self._pools.transport.small_bytes <= pieces.nbytes

    def _write_seal(self, target: _Target) -> bytes:
        self._outbox.seal[:] = seal = secrets.token_bytes(SEAL_BYTES)
        target.inbox(self._outbox.memory, Pieces.one(BATCH_BYTES, BATCH_BYTES, SEAL_BYTES))
        return seal

    async def _blocking(self, work: Callable[..., T], *args: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work, *args)


def _as_bytes(values: Ints) -> bytes:
    return values.astype("<i8").tobytes()
