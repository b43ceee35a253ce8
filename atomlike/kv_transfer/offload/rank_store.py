"""Moves one rank's blocks between its pools and its tiers. It runs on the side channels' event loop."""

import asyncio
from collections.abc import Sequence
from itertools import compress

from atomlike.kv_transfer.offload.call_thread import CallThread
from atomlike.kv_transfer.offload.copier import BlockCopier
from atomlike.kv_transfer.offload.messages import BlockJob
from atomlike.kv_transfer.offload.reporter import Reporter
from atomlike.kv_transfer.offload.slow_tier import SlowTier
from atomlike.kv_transfer.offload.tiers import BATCH_BYTES, BlockKey, Buffer, Tier, TierError
from atomlike.kv_transfer.offload.tiers.registry import OpenTier

_BATCH_BLOCKS = 128


class _HostMemory:
    """The host tier, with the methods of `SlowTier`. It needs no thread, because no call to it can wait."""

    def __init__(self, tier: Tier, reporter: Reporter) -> None:
        self._tier, self._reporter, self._usage = tier, reporter, reporter.usage["host"]

    async def match(self, keys: list[BlockKey]) -> None:
        found = self._tier.contains(keys)
        self._reporter.send_blocks("host", compress(keys, found), present=True)
        self._reporter.send_blocks("host", compress(keys, (not each for each in found)), present=False)

    def admit(self, keys: list[BlockKey], nbytes: int) -> set[BlockKey]:
        keys = keys[: self._tier.limit_bytes // nbytes]  # Any more would evict the first.
        found = self._tier.contains(keys)
        self._reporter.send_blocks("host", compress(keys, found), present=True)
        return set(compress(keys, (not each for each in found)))

    def write(self, blocks: dict[BlockKey, Buffer]) -> None:
        stored, evicted = self._tier.put(list(blocks), list(blocks.values()))
        self._usage.saved += sum(map(len, compress(blocks.values(), stored)))
        self._reporter.send_blocks("host", evicted, present=False)
        self._reporter.send_blocks("host", compress(blocks, stored), present=True)

    def touch(self, keys: list[BlockKey]) -> None:
        self._tier.contains(keys)

    async def read(self, keys: list[BlockKey], nbytes: int) -> dict[BlockKey, Buffer]:
        found = zip(keys, self._tier.get(keys, nbytes), strict=True)
        blocks = {key: block for key, block in found if block is not None}
        self._usage.loaded += len(blocks) * nbytes
        self._reporter.send_blocks("host", (key for key in keys if key not in blocks), present=False)
        return blocks

    def remove(self, keys: list[BlockKey]) -> None:
        self._tier.remove(keys)
        self._reporter.send_blocks("host", keys, present=False)

    async def close(self) -> None:
        self._tier.close()


class RankStore:
    def __init__(self, tiers: Sequence[OpenTier], copier: BlockCopier, reporter: Reporter) -> None:
        self._copier, self._copies = copier, CallThread("kv-copies")
        self._tiers = [
            _HostMemory(tier, reporter) if name == "host" else SlowTier(name, tier, reporter)
            for name, tier, _ in tiers
        ]
        self._saving = asyncio.Lock()  # It is fair, so whoever takes it comes after the earlier saves.

    async def match(self, job: BlockJob) -> None:
        async with self._saving:
            keys = _keys(job)
            lookups = asyncio.gather(*(tier.match(keys) for tier in self._tiers))
        await lookups

    async def save(self, job: BlockJob) -> None:
        keys, nbytes = _keys(job), self._copier.block_bytes[job.group]
        async with self._saving:
            admitted = {tier: tier.admit(keys, nbytes) for tier in self._tiers}
            wanted = set().union(*admitted.values())
            sources = [source for source in zip(keys, job.blocks, strict=True) if source[0] in wanted]
            batches = _batches(len(sources), nbytes)
            for batch in batches:
                own_keys, blocks = zip(*sources[batch], strict=True)
                buffers = await self._copies.call(self._copier.read, job.group, blocks)
                copied = dict(zip(own_keys, buffers, strict=True))
                for tier, lacking in admitted.items():
                    tier.write({key: buffer for key, buffer in copied.items() if key in lacking})
            for tier, lacking in admitted.items():
                if len(batches) > 1 or len(lacking) < len(keys):  # One write has the right order by itself.
                    tier.touch(keys)

    async def load(self, job: BlockJob) -> None:
        """One batch is read while the one before it is copied.

        After a miss the other blocks are still read, so that one load finds all the damage.
        """
        keys, nbytes = _keys(job), self._copier.block_bytes[job.group]
        copy, missing = None, 0
        try:
            for batch in _batches(len(keys), nbytes):
                found = await self._read(keys[batch], nbytes)
                missing += sum(key not in found for key in keys[batch])
                if copy:
                    await copy
                if not missing:
                    buffers = [found[key] for key in keys[batch]]
                    copy = self._copies.call(self._copier.write, job.group, job.blocks[batch], buffers)
        finally:
            if copy:
                await copy  # Nothing may write to the blocks once the engine has its answer.
        if missing:
            raise TierError(f"{missing} of {len(keys)} blocks could not be read from any tier")

    async def forget(self, job: BlockJob) -> None:
        async with self._saving:
            for tier in self._tiers:
                tier.remove(_keys(job))

    async def close(self) -> None:
        await asyncio.sleep(0)  # The jobs that have just been spawned take the lock first.
        async with self._saving:
            await asyncio.gather(*(tier.close() for tier in self._tiers))
        self._copies.stop()

    async def _read(self, keys: list[BlockKey], nbytes: int) -> dict[BlockKey, Buffer]:
        found: dict[BlockKey, Buffer] = {}
        for tier in self._tiers:
            if lacking := [key for key in keys if key not in found]:
                found |= await tier.read(lacking, nbytes)
        return found


def _keys(job: BlockJob) -> list[BlockKey]:
    return [BlockKey(job.namespace, block_hash) for block_hash in job.hashes]


def _batches(count: int, nbytes: int) -> list[slice]:
    size = max(1, min(BATCH_BYTES // nbytes, _BATCH_BLOCKS))
    return [slice(start, start + size) for start in range(0, count, size)]
