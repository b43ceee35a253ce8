"""Guards a tier that can be slow, fail or hang, such as a disk or a shared store.

Writes wait in a backlog, from which their blocks can already be read. They reach the tier one batch at a
time, so a read waits for one batch at most. Every call has a deadline. After a failure the tier is left alone
until it has answered a probe, which no request waits for. If only a write has failed, as on a full
disk, the tier goes on being read.
"""

import asyncio
import logging
import math
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from itertools import compress, islice
from typing import Any, TypeVar

from atomlike.config import TierName
from atomlike.kv_transfer.channel import spawn
from atomlike.kv_transfer.offload.call_thread import CallThread
from atomlike.kv_transfer.offload.reporter import Reporter
from atomlike.kv_transfer.offload.tiers import BlockKey, Buffer, Tier, TierError

T = TypeVar("T")

DEADLINE_S = 10.0  # for one call
MATCH_S = 5.0  # A request waits no longer for its lookup, however many calls are ahead of it.
PAUSE_S = 10.0
BACKLOG_BYTES = 512 << 20
_LOOKUP_KEYS = 4096  # in one call
_MAX_KNOWN_KEYS = 1 << 18
_MAX_QUEUED_TOUCHES = 64
_PROBE = BlockKey(bytes(32), bytes(32))

logger = logging.getLogger(__name__)


class SlowTier:
    def __init__(self, name: TierName, tier: Tier, reporter: Reporter) -> None:
        self._name, self._tier, self._reporter, self._usage = name, tier, reporter, reporter.usage[name]
        self._thread = CallThread(f"kv-{name}")
        # Both locks are fair. Only the holder of the second asks for the first on behalf of a write.
        self._calling, self._writing = asyncio.Lock(), asyncio.Lock()
        self._backlog: dict[BlockKey, Buffer] = {}
        self._backlog_bytes = self._queued_touches = self._damaged_blocks = 0
        self._known: OrderedDict[BlockKey, None] = OrderedDict()  # the keys last seen in the tier
        self._forgotten: set[BlockKey] = set()  # to be removed, and never served until they have been
        self._recovery: asyncio.Task[None] | None = None  # while the tier is left alone
        self._no_writes_until = 0.0  # 0 once a write has succeeded

    async def match(self, keys: list[BlockKey]) -> None:
        if any(key in self._backlog for key in keys):
            self.touch(keys)  # The writes to come would upset the order of eviction.
        lookup = spawn(self._look_up(keys, self._note, time.monotonic() + MATCH_S))
        await asyncio.wait([lookup], timeout=MATCH_S)

    def admit(self, keys: list[BlockKey], nbytes: int) -> set[BlockKey]:
        """Returns the blocks that the tier lacks, as far as the backlog has room for them."""
        if not self._takes_writes():
            return set()
        self._reporter.send_blocks(self._name, (key for key in keys if key in self._known), present=True)
        lacking = [key for key in keys if key not in self._known and key not in self._backlog]
        room = max((BACKLOG_BYTES - self._backlog_bytes) // nbytes, 0 if self._backlog else 1)
        self._usage.dropped += len(lacking[room:]) * nbytes
        return set(lacking[:room])

    def write(self, blocks: dict[BlockKey, Buffer]) -> None:
        if blocks:
            self._backlog |= blocks
            self._backlog_bytes += sum(map(len, blocks.values()))
            self._after_writes(partial(self._write, blocks))

    def touch(self, keys: list[BlockKey]) -> None:
        """Once the backlog is written, mark these as recently used, with the last to be evicted first."""

        async def look_up() -> None:
            self._queued_touches -= 1
            await self._look_up(keys, self._note_losses)

        if self._queued_touches < _MAX_QUEUED_TOUCHES:
            self._queued_touches += 1
            self._after_writes(look_up)

    async def read(self, keys: list[BlockKey], nbytes: int) -> dict[BlockKey, Buffer]:
        blocks = {key: self._backlog[key] for key in keys if key in self._backlog}
        others = [key for key in keys if key not in blocks]
        if asked := [key for key in others if key not in self._forgotten]:
            found = await self._call(self._tier.get, asked, nbytes) or [None] * len(asked)
            blocks |= {key: block for key, block in zip(asked, found, strict=True) if block is not None}
        self._note(others, [key in blocks for key in others])
        if damaged := self._tier.damaged_blocks - self._damaged_blocks:
            logger.warning(
                "the %s tier had %d damaged KV block(s), and has removed them", self._name, damaged
            )
            self._damaged_blocks += damaged
            self._usage.errors += damaged
        self._usage.loaded += len(blocks) * nbytes
        return blocks

    def remove(self, keys: list[BlockKey]) -> None:
        self._forgotten.update(keys)
        self._leave_backlog(keys)
        self._note(keys, [False] * len(keys))
        self._after_writes(self._remove_forgotten)

    async def close(self) -> None:
        await asyncio.sleep(0)  # The writes that have just been spawned take the lock first.
        async with self._writing:
            await self._call(self._tier.close)
        if self._recovery:
            self._recovery.cancel()
            self._thread.call(self._tier.close)  # Nothing waits for a tier that may hang.
        self._thread.stop()

    def _takes_writes(self) -> bool:
        return not self._recovery and time.monotonic() >= self._no_writes_until

    def _after_writes(self, work: Callable[[], Awaitable[object]]) -> None:
        async def in_turn() -> None:
            async with self._writing:
                await work()

        spawn(in_turn())

    async def _look_up(
        self,
        keys: list[BlockKey],
        note: Callable[[list[BlockKey], list[bool]], None],
        until: float = math.inf,
    ) -> None:
        def contains(batch: list[BlockKey]) -> list[bool]:
            return self._tier.contains(batch) if time.monotonic() < until else []

        for start in reversed(range(0, len(keys), _LOOKUP_KEYS)):
            batch = keys[start : start + _LOOKUP_KEYS]
            if (found := await self._call(contains, batch)) == []:
                return  # Nobody waits for it any more.
            note(batch, found or [False] * len(batch))

    async def _remove_forgotten(self) -> bool:
        """Returns whether it could. If not, it is tried again at the next write or when the tier is back."""

        def remove(keys: list[BlockKey]) -> bool:
            self._tier.remove(keys)
            return True

        while keys := list(islice(self._forgotten, _LOOKUP_KEYS)):
            if not await self._call(remove, keys, writes=True):
                return False
            self._forgotten.difference_update(keys)
        return True

    async def _write(self, given: dict[BlockKey, Buffer]) -> None:
        may_write = self._takes_writes() and await self._remove_forgotten()
        blocks = {key: block for key, block in given.items() if self._backlog.get(key) is block}
        outcome = await self._call(self._put, blocks, writes=True) if blocks and may_write else None
        held, written, evicted = outcome or (set(), 0, [])
        if written and self._no_writes_until:
            self._no_writes_until = 0.0
            logger.info("the %s tier takes KV blocks again", self._name)
        keys = [key for key, block in blocks.items() if self._backlog.get(key) is block]
        self._leave_backlog(keys)
        self._usage.saved += written
        self._usage.dropped += sum(len(blocks[key]) for key in keys if key not in held)
        self._reporter.send_usage()
        self._note(evicted, [False] * len(evicted))
        self._note(keys, [key in held for key in keys])

    def _put(self, blocks: dict[BlockKey, Buffer]) -> tuple[set[BlockKey], int, list[BlockKey]]:
        """On the tier's thread. Returns the keys now held, the bytes written, and the keys evicted."""
        held = set(compress(blocks, self._tier.contains(list(blocks))))  # Another rank may have been quicker.
        if not (keys := [key for key in blocks if key not in held]):
            return held, 0, []
        stored, evicted = self._tier.put(keys, [blocks[key] for key in keys])
        written = set(compress(keys, stored))
        return held.difference(evicted) | written, sum(len(blocks[key]) for key in written), evicted

    def _leave_backlog(self, keys: Iterable[BlockKey]) -> None:
        for key in keys:
            if (block := self._backlog.pop(key, None)) is not None:
                self._backlog_bytes -= len(block)

    def _note(self, keys: list[BlockKey], in_tier: list[bool]) -> None:
        """Remember and report which of these the tier has. Those in the backlog can be read too."""
        present, absent = list[BlockKey](), list[BlockKey]()
        for key, is_in_tier in zip(keys, in_tier, strict=True):
            self._known.pop(key, None)
            if is_in_tier and key not in self._forgotten:
                self._known[key] = None
            (present if key in self._known or key in self._backlog else absent).append(key)
        while len(self._known) > _MAX_KNOWN_KEYS:
            self._known.popitem(last=False)
        self._reporter.send_blocks(self._name, absent, present=False)
        self._reporter.send_blocks(self._name, present, present=True)

    def _note_losses(self, keys: list[BlockKey], in_tier: list[bool]) -> None:
        lost = [key for key, found in zip(keys, in_tier, strict=True) if key in self._known and not found]
        self._note(lost, [False] * len(lost))

    async def _call(self, function: Callable[..., T], *args: Any, writes: bool = False) -> T | None:
        """Returns None if the call has failed or timed out, or if the tier is being left alone."""
        async with self._calling:
            if self._recovery:
                return None
            call = self._thread.call(function, *args)
            await asyncio.wait([call], timeout=DEADLINE_S)
            if call.cancel():
                self._pause(f"it did not answer within {DEADLINE_S:g} s")
            elif (error := call.exception()) is None:
                return call.result()
            elif writes:
                self._pause_writes(_describe(error))
            else:
                self._pause(_describe(error))
            self._usage.errors += 1
            self._reporter.send_usage()
            return None

    def _pause_writes(self, cause: str) -> None:
        if not self._no_writes_until:
            logger.warning(
                "the %s tier cannot be written, and is tried every %g s: %s", self._name, PAUSE_S, cause
            )
        self._no_writes_until = time.monotonic() + PAUSE_S

    def _pause(self, cause: str) -> None:
        logger.warning("the %s tier is not used until it works again: %s", self._name, cause)
        self._known.clear()
        self._recovery = spawn(self._recover())

    async def _recover(self) -> None:
        while True:
            await asyncio.sleep(PAUSE_S)
            try:
                await self._thread.call(self._tier.contains, [_PROBE])  # It waits behind a call that hangs.
                break
            except Exception:
                self._usage.errors += 1
                self._reporter.send_usage()
        self._recovery = None
        logger.info("the %s tier works again", self._name)
        self._after_writes(self._remove_forgotten)


def _describe(error: BaseException) -> str:
    """A tier may drive another project's code, so any exception counts as the tier's failure."""
    return str(error) if isinstance(error, TierError | OSError) else f"{type(error).__name__}: {error}"
