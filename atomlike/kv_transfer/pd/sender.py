"""A prefill rank's part of a session: it writes its share of each prompt to the decode ranks that need it."""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from atomlike.kv_transfer import channel as channels
from atomlike.kv_transfer import tensor_copy
from atomlike.kv_transfer.channel import Message, PeerError, SideChannel
from atomlike.kv_transfer.copy_list import BATCH_BYTES, CopyList, Ints
from atomlike.kv_transfer.pd.messages import (
    DIALECT,
    Ack,
    AwaitSeal,
    CancelTransfer,
    LinkOpened,
    OpenLink,
    RankEndpoint,
    Scatter,
    SendTransfer,
    StartSession,
    TransferDone,
    TransferProgress,
    VerifyChecksum,
)
from atomlike.kv_transfer.pd.planner import PlanError, RankMapping, map_ranks, plan_copies
from atomlike.kv_transfer.pd.pools import SEAL_BYTES, RegisteredPools
from atomlike.kv_transfer.transports import TransportError, Writer

T = TypeVar("T")

TRIAL_S = 7.0  # This is less than channel.SILENCE_S, so that decode learns which address failed.
_FEW_PIECES = 8
# A direct batch is sized to take about this long, so that on a slow network a cancellation, another transfer
# and the next sign of progress do not wait for a large one.
_BATCH_S = 0.05

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _DecodeLink:
    """The connection to one decode rank, and writers for its staging buffer and its pools."""

    rank: RankEndpoint
    mappings: dict[int, RankMapping]  # by cache group
    link: SideChannel
    staging: Writer
    pools: list[Writer | None]


class Sender:
    def __init__(self, pools: RegisteredPools, rank: int, engine: SideChannel, start: StartSession) -> None:
        self._pools, self._rank, self._engine, self._session = pools, rank, engine, start
        self._staging = pools.take_buffer()
        self._links: list[SideChannel] = []
        self._targets: list[_DecodeLink] = []
        self._transfers: dict[int, asyncio.Task[None]] = {}  # by key
        self._errors: dict[int, str] = {}  # by key: why a running transfer is to stop early
        # Transfers take turns batch by batch, so that a long one does not hold up a short one.
        self._batch_lock = asyncio.Lock()
        self._direct_bytes = BATCH_BYTES  # the size of the next direct batch
        self._thread = ThreadPoolExecutor(1, "pd-send")

    async def run(self) -> None:
        """Serve until the engine ends the session or a write fails."""
        try:
            await self._link_to_receivers()
            self._engine.send(Ack())
            while True:
                match await self._engine.receive():
                    case SendTransfer(key=key) as transfer:
                        self._transfers[key] = channels.spawn(self._send(transfer))
                    case CancelTransfer(key=key):
                        if key in self._transfers:
                            self._errors.setdefault(key, "it was cancelled")
                    case other:
                        raise self._engine.unexpected(other)
        finally:
            channels.spawn(self._stop())

    async def _stop(self) -> None:
        for task in self._transfers.values():
            task.cancel()
        await self._blocking(lambda: None)  # This waits for the write in flight, if there is one.
        self._thread.shutdown(wait=False)
        for link in self._links:
            link.close()
        self._targets.clear()  # This unmaps the peer's memory.
        self._pools.free_buffers.append(self._staging)

    async def _link_to_receivers(self) -> None:
        """Link to each decode rank that needs something from here, and make a trial transfer."""
        receivers = self._session.receivers
        # Each sender starts with a different receiver, so that they do not all write to the same one at once.
        for number in ((self._rank + shift) % len(receivers) for shift in range(len(receivers))):
            rank = receivers[number]
            try:
                if mappings := await self._blocking(self._map_ranks, number):
                    async with asyncio.timeout(TRIAL_S):
                        self._targets.append(await self._link(number, mappings))
            except PlanError as error:
                raise PeerError(str(error)) from None
            except (PeerError, TransportError, TimeoutError) as error:
                raise PeerError(
                    f"the trial transfer to decode rank {number} at {rank.host}:{rank.port} failed: "
                    f"{str(error) or 'its data port does not answer'}"
                ) from None

    def _map_ranks(self, number: int) -> dict[int, RankMapping]:
        senders, targets = self._session.senders, self._session.receivers[number].layouts
        held, wanted = ([layout.kind for layout in side] for side in (senders[0].layouts, targets))
        if held != wanted:
            raise PlanError(f"the cache groups are {held} on prefill and {wanted} on decode")
        mappings = (
            map_ranks([sender.layouts[group] for sender in senders], self._rank, target, number)
            for group, target in enumerate(targets)
        )
        return {group: mapping for group, mapping in enumerate(mappings) if mapping}

    async def _link(self, number: int, mappings: dict[int, RankMapping]) -> _DecodeLink:
        rank, transport = self._session.receivers[number], self._pools.transport
        link = await channels.connect(rank.host, rank.port, f"decode rank {number}", DIALECT)
        self._links.append(link)
        staging = transport.open((await link.call(OpenLink(self._session.session), LinkOpened)).region)
        pools = [transport.open(pool) if pool else None for pool in rank.pools]
        target = _DecodeLink(rank, mappings, link, staging, pools)
        await link.call(AwaitSeal(await self._blocking(self._write_seal, target)), Ack)
        return target

    async def _send(self, transfer: SendTransfer) -> None:
        try:
            nbytes = 0
            for target in self._targets:
                if transfer.key not in self._errors:
                    nbytes += await self._send_to(target, transfer)
            self._engine.send(TransferDone(transfer.key, nbytes, self._errors.get(transfer.key)))
        except Exception as error:
            # Bytes may still be on their way, so decode must not hear that the transfer is done. Ending the
            # session makes it quarantine the blocks instead.
            if not isinstance(error, PeerError | TransportError):
                logger.exception("a KV transfer failed")
            self._engine.abandon(str(error))
        finally:
            del self._transfers[transfer.key]
            self._errors.pop(transfer.key, None)

    async def _send_to(self, target: _DecodeLink, transfer: SendTransfer) -> int:
        """Returns the number of bytes written, once the decode rank has confirmed that all have arrived."""
        batches_left, nbytes = self._write_batches(target, transfer), 0
        while True:
            async with self._batch_lock:
                written, commands = await self._blocking(next, batches_left)
                for command in commands:
                    await target.link.call(command, Ack)
            if not written:
                return nbytes
            nbytes += written
            self._engine.send(TransferProgress())

    def _write_batches(
        self, target: _DecodeLink, transfer: SendTransfer
    ) -> Iterator[tuple[int, list[Message]]]:
        """Write one batch at a time, and yield its size and the commands for the decode rank.

        The last item has size 0 and seals whatever was written. A transfer that stops early is sealed too,
        because decode reuses its blocks as soon as it hears that the transfer is done.
        """
        reached: dict[int, int] = {}
        batches = (
            (group, batch)
            for group, mapping in target.mappings.items()
            for planned in plan_copies(mapping, transfer.held[group], transfer.wanted[group], transfer.length)
            for batch in self._cut(target, group, planned)
        )
        try:
            for group, batch in batches:
                if transfer.key in self._errors:
                    break
                reached[group] = max(reached.get(group, 0), int(batch.targets[-1] + batch.lengths[-1]))
                yield batch.nbytes, self._write(target, group, batch)
        except PlanError as error:
            self._errors[transfer.key] = str(error)
        yield 0, [AwaitSeal(self._write_seal(target), reached)] if reached else []

    def _cut(self, target: _DecodeLink, group: int, pieces: CopyList) -> Iterator[CopyList]:
        """Cut `pieces` into batches. Only one that `_write` sends direct may exceed a staging buffer."""
        if target.pools[group] is None or self._session.checksum:  # Decode checks a buffer's worth at a time.
            yield from pieces.batches()
            return
        for batch in pieces.batches(self._direct_bytes):
            if self._has_large_pieces(batch):
                yield batch
            else:  # A recurrent state, for example, has a few large pieces among many small ones.
                is_large = batch.lengths >= self._pools.transport.small_bytes
                yield from batch.select(is_large).batches(batch.nbytes)
                yield from batch.select(~is_large).batches()

    def _write(self, target: _DecodeLink, group: int, batch: CopyList) -> list[Message]:
        """Write a batch by the cheapest path, and return the commands that the decode rank must then run.

        Large pieces go straight from pool to pool. Small ones are packed here first. If their targets are
        scattered too, they go to the decode rank's staging buffer, and that rank scatters them.
        """
        pool, staging, direct = self._pools.memory[group], self._staging.memory, target.pools[group]
        runs = batch.unpacking()
        destination = (group, _as_bytes(runs.targets), _as_bytes(runs.lengths))
        commands: list[Message] = []
        if direct and self._has_large_pieces(batch):
            started = time.monotonic()
            direct(pool, batch)
            self._resize_batches(batch.nbytes, time.monotonic() - started)
        else:
            tensor_copy.copy(staging, pool, batch.packing())
            if direct and (self._has_large_pieces(runs) or not target.rank.can_scatter):
                direct(staging, runs)
            else:
                target.staging(staging, CopyList.one(0, 0, batch.nbytes))
                commands.append(Scatter(*destination, self._write_seal(target)))
        if self._session.checksum:
            if not commands:  # The bytes must have arrived before they are read back.
                commands.append(AwaitSeal(self._write_seal(target)))
            commands.append(VerifyChecksum(*destination, tensor_copy.checksum(pool, batch)))
        return commands

    def _resize_batches(self, nbytes: int, seconds: float) -> None:
        """A small batch that was quick says little about the network, so it cannot make batches smaller."""
        # It at most doubles, because socket buffers can make a batch look quicker than the network is.
        fitting = int(nbytes * _BATCH_S / max(seconds, _BATCH_S / 2))
        if seconds > _BATCH_S or fitting > self._direct_bytes:
            self._direct_bytes = max(fitting, BATCH_BYTES)

    def _has_large_pieces(self, pieces: CopyList) -> bool:
        return (len(pieces) - _FEW_PIECES) * self._pools.transport.small_bytes <= pieces.nbytes

    def _write_seal(self, target: _DecodeLink) -> bytes:
        self._staging.seal[:] = seal = secrets.token_bytes(SEAL_BYTES)
        target.staging(self._staging.memory, CopyList.one(BATCH_BYTES, BATCH_BYTES, SEAL_BYTES))
        return seal

    async def _blocking(self, work: Callable[..., T], *args: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work, *args)


def _as_bytes(values: Ints) -> bytes:
    return values.astype("<i8").tobytes()
