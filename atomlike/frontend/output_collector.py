"""Holds the engine's deltas for one request until its reader takes them."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable

from atomlike.protocol.engine_messages import EngineCoreOutput


class RequestOutputCollector:
    """A choice's unread deltas are merged, so a slow reader loses nothing and no queue builds up."""

    __slots__ = ("_cancel", "_loop", "_waiter", "open", "unread")

    def __init__(self, choices: int, cancel: Callable[[int | None], None]) -> None:
        self.open = set(range(choices))  # These are the choices whose last delta has not arrived.
        self._cancel = cancel  # It tells the engine to abort a choice, and is called after `open` changes.
        self.unread: dict[int, EngineCoreOutput] = {}  # by choice
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[None] | None = None

    def wait(self) -> Awaitable[None]:
        """Wait until a delta arrives or a choice is stopped. Cancelling the wait loses nothing."""
        # This runs for every token, so it returns the future instead of wrapping it in a coroutine.
        self._waiter = self._loop.create_future()
        return self._waiter

    def take(self) -> Iterable[EngineCoreOutput]:
        """The unread deltas, which are at most one per choice."""
        unread, self.unread = self.unread, {}
        return unread.values()

    def put(self, delta: EngineCoreOutput) -> int:
        """Store a delta. If it was merged into an unread one, return that one's token count, or else 0."""
        if delta.index not in self.open:
            return 0
        if delta.finish_reason:
            self.open.remove(delta.index)
        if earlier := self.unread.get(delta.index):
            earlier.merge(delta)
            return len(earlier.token_ids)
        self.unread[delta.index] = delta
        self._wake()
        return 0

    def abort(self, index: int | None = None) -> None:
        """End one choice, or all, each with an "abort" delta."""
        ending = [choice for choice in sorted(self.open) if index in (None, choice)]
        # Prefill holds KV for a ticket even after the request has ended. If nobody will read it, free the KV.
        unread_ticket = index is None and any(delta.kv_transfer_params for delta in self.unread.values())
        for choice in ending:
            self.put(EngineCoreOutput(choice, [], "abort"))
        if ending or unread_ticket:
            self._cancel(index)

    def stop(self, index: int) -> None:
        """End a choice that the reader has ended itself, at a stop string. It gets no further delta."""
        self.unread.pop(index, None)
        if index in self.open:
            self.open.remove(index)
            self._cancel(index)
        self._wake()

    def fail(self, error: str) -> None:
        for choice in sorted(self.open):
            self.put(EngineCoreOutput(choice, [], "error", error=error))
        self._cancel(None)

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)
