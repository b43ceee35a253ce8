"""The engine's `BlockStore`. It runs in the engine process, loads no torch, and moves no KV itself."""

import asyncio
import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from atomlike.config import EngineConfig, TierName
from atomlike.errors import EngineError
from atomlike.kv_transfer import channel
from atomlike.kv_transfer.channel import PeerError, SideChannel
from atomlike.kv_transfer.events import EventQueue
from atomlike.kv_transfer.offload import messages
from atomlike.kv_transfer.offload.messages import BlockJob, BlocksMoved, JobDone, OffloadAddress, UsageReport
from atomlike.kv_transfer.offload.namespace import namespace_of
from atomlike.kv_transfer.offload.tiers.registry import check_tiers
from atomlike.protocol import metrics
from atomlike.protocol.block_store import BlockStore, Done, HashedBlocks, StoreEvent, TierChanged
from atomlike.protocol.executor import WorkerInfo
from atomlike.protocol.metrics import SharedStats

__all__ = ["check_tiers", "open_block_store"]

CLOSE_S = 2.0  # for the slow tiers' last writes. An engine has 3 s in all to stop.
LOST_RANK_S = 2.0  # If a rank has died, the executor gets this long to say why.
_MAX_PARTIAL_BLOCKS = 1 << 18

logger = logging.getLogger(__name__)


def open_block_store(
    config: EngineConfig, info: WorkerInfo, endpoints: Sequence[bytes], stats: SharedStats, replica: int = 0
) -> BlockStore:
    """`endpoints` has each rank's `OffloadEndpoint.description`."""
    assert config.kv_offload_config is not None
    ranks = [msgspec.msgpack.decode(endpoint, type=OffloadAddress) for endpoint in endpoints]
    store = _OffloadConnector(config, info, ranks, stats)
    logger.info("replica %d offloads KV to: %s", replica, ", ".join(config.kv_offload_config.tiers))
    return store


class _Holders:
    """Turns what single ranks report into what the replica holds, for one set of weights."""

    def __init__(self, config: EngineConfig, info: WorkerInfo, ranks: list[OffloadAddress]) -> None:
        # By cache group: the namespace of each rank that has parts in it.
        self.namespaces = [
            {rank: namespace_of(config, info, own) for rank, own in enumerate(layouts) if own.parts}
            for layouts in zip(*(rank.layouts for rank in ranks), strict=True)
        ]
        self._groups = {each: group for group, own in enumerate(self.namespaces) for each in own.values()}
        # The blocks that only some ranks have reported so far, with a bit for each of those ranks. A rank
        # reports a block again at each match and save, so nothing else has to be remembered.
        self._partial: OrderedDict[tuple[TierName, bytes, int], int] = OrderedDict()

    def merge(self, rank: int, moved: BlocksMoved) -> TierChanged | None:
        if (group := self._groups.get(moved.namespace)) is None:
            return None  # It is of other weights, or another server's.
        namespaces, partial, tier = self.namespaces[group], self._partial, moved.tier
        if not moved.present:
            losers = sum(1 << each for each, own in namespaces.items() if own == moved.namespace)
            losers = 1 << rank if namespaces.get(rank) == moved.namespace else losers
            for block_hash in moved.hashes:
                if (tier, block_hash, group) in partial:
                    partial[tier, block_hash, group] &= ~losers
            return TierChanged(tier, group, removed=moved.hashes)
        everyone, stored = sum(1 << each for each in namespaces), []
        for block_hash in moved.hashes:
            if (holders := partial.pop((tier, block_hash, group), 0) | 1 << rank) == everyone:
                stored.append(block_hash)
            else:
                partial[tier, block_hash, group] = holders
        while len(partial) > _MAX_PARTIAL_BLOCKS:
            partial.popitem(last=False)
        return TierChanged(tier, group, stored=stored) if stored else None


@dataclass
class _Outstanding:
    answers: int  # that are still to come
    error: str | None = None


class _OffloadConnector:
    """The step loop calls the public methods, which pass their work to the side channels' thread."""

    def __init__(
        self, config: EngineConfig, info: WorkerInfo, ranks: list[OffloadAddress], stats: SharedStats
    ) -> None:
        self._config, self._info, self._ranks, self._stats = config, info, ranks, stats
        self._holders, self._holders_lock = _Holders(config, info, ranks), threading.Lock()
        self._events = EventQueue[StoreEvent]()
        self.fileno = self._events.fileno
        self._call_soon = channel.background_loop().call_soon_threadsafe
        self._channels: list[SideChannel] = []
        self._readers: list[asyncio.Task[None]] = []
        self._usage: dict[int, UsageReport] = {}
        self._outstanding: dict[int, _Outstanding] = {}
        self._failure: str | None = None
        self._is_closed = False
        try:
            channel.run_in_background(self._attach())
        except PeerError as error:
            raise EngineError(f"KV offload cannot start: {error}") from None

    def match(self, key: int, hashes: Sequence[list[bytes]]) -> None:
        self._start(key, "match", [HashedBlocks(own, []) for own in hashes])

    def load(self, key: int, targets: Sequence[HashedBlocks]) -> None:
        self._start(key, "load", targets)

    def save(self, key: int, sources: Sequence[HashedBlocks]) -> None:
        self._start(key, "save", sources)

    def forget(self, hashes: Sequence[list[bytes]]) -> None:
        self._start(None, "forget", [HashedBlocks(own, []) for own in hashes])

    def set_weights(self, fingerprint: str, weights_digest: str) -> None:
        info = msgspec.structs.replace(self._info, fingerprint=fingerprint, weights_digest=weights_digest)
        if info != self._info:
            with self._holders_lock:
                self._info, self._holders = info, _Holders(self._config, info, self._ranks)
                self._events.poll()

    def poll(self) -> list[StoreEvent]:
        if self._failure:
            raise EngineError(self._failure)
        return self._events.poll()

    def close(self) -> None:
        channel.run_in_background(self._close())

    def _start(self, key: int | None, action: str, groups: Sequence[HashedBlocks]) -> None:
        """The slices are copies, so the caller may go on changing its lists."""
        jobs = []
        for group, (own, namespaces) in enumerate(zip(groups, self._holders.namespaces, strict=True)):
            # The last blocks go first, so that they are the least recently used.
            for start in reversed(range(0, len(own.hashes), messages.MAX_HASHES)):
                part = slice(start, start + messages.MAX_HASHES)
                hashes, blocks = own.hashes[part], own.blocks[part]
                for rank, namespace in namespaces.items():
                    jobs.append((rank, BlockJob(group, namespace, hashes, blocks)))
        if jobs:
            self._call_soon(self._send, key, action, jobs)
        elif key is not None:
            self._events.post(Done(key, time.monotonic()))

    def _send(self, key: int | None, action: str, jobs: list[tuple[int, BlockJob]]) -> None:
        if key is not None:
            self._outstanding[key] = _Outstanding(len(jobs))
        for rank, job in jobs:
            self._channels[rank].send(messages.RunJob(key, action, job))

    async def _attach(self) -> None:
        for number, rank in enumerate(self._ranks):
            link = await channel.connect(
                rank.host, rank.port, f"rank {number}", messages.dialect(rank.secret)
            )
            self._channels.append(link)
            self._on_usage(number, await link.call(messages.Attach(), UsageReport))
            self._readers.append(channel.spawn(self._read(number, link)))

    async def _read(self, rank: int, link: SideChannel) -> None:
        try:
            while True:
                message = await link.receive()
                if isinstance(message, BlocksMoved):
                    with self._holders_lock:
                        if change := self._holders.merge(rank, message):
                            self._events.post(change)
                elif isinstance(message, UsageReport):
                    self._on_usage(rank, message)
                elif isinstance(message, JobDone):
                    self._on_done(message)
                else:
                    raise link.unexpected(message)
        except PeerError as error:
            if not self._is_closed:
                asyncio.get_running_loop().call_later(LOST_RANK_S, self._fail, f"KV offload failed: {error}")

    def _fail(self, reason: str) -> None:
        """The rank may still be writing to the blocks of a load, so the engine cannot go on."""
        self._failure = reason
        self._events.post()  # only wakes the engine

    def _on_done(self, done: JobDone) -> None:
        outstanding = self._outstanding[done.key]
        outstanding.answers -= 1
        outstanding.error = outstanding.error or done.error
        if not outstanding.answers:
            del self._outstanding[done.key]
            self._events.post(Done(done.key, time.monotonic(), outstanding.error))

    def _on_usage(self, rank: int, report: UsageReport) -> None:
        self._usage[rank] = report
        values = self._stats.values
        for tier in report.tiers:
            shares = [each.tiers[tier] for each in self._usage.values()]
            values[metrics.TIER_LIMIT[tier]] = sum(share.limit for share in shares)
            values[metrics.TIER_USED[tier]] = sum(share.used for share in shares)
            values[metrics.TIER_SAVED[tier]] = sum(share.saved for share in shares)
            values[metrics.TIER_LOADED[tier]] = sum(share.loaded for share in shares)
            values[metrics.TIER_DROPPED[tier]] = sum(share.dropped for share in shares)
            values[metrics.TIER_ERRORS[tier]] = sum(share.errors for share in shares)

    async def _close(self) -> None:
        self._is_closed = True
        for link in self._channels:
            link.send(messages.CloseTiers())
        _, unfinished = await asyncio.wait(self._readers, timeout=CLOSE_S)
        if unfinished:
            logger.warning("the offload tiers had not finished writing after %g s", CLOSE_S)
        for link in self._channels:
            link.close()
