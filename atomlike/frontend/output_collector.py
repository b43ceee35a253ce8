"""Holds the engine's deltas for one request until its reader takes them."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from functools import partial

from atomlike.frontend.output_budget import OutputAccount, token_bytes
from atomlike.protocol.engine_messages import EngineCoreOutput
from atomlike.protocol.plan import Logprobs

# A reader gets a long backlog in parts of this many tokens, so that no one read holds up the event loop.
TOKENS_PER_READ = 1024


class RequestOutputCollector:
    """A choice's unread deltas are merged, so a slow reader loses nothing and no queue builds up."""

    __slots__ = (
        "_account", "_cancel", "_counted", "_keeper", "_loop", "_prompt_logprobs", "_token_bytes",
        "_unread_tokens", "_waiter", "error", "open", "unread",
    )  # fmt: skip

    def __init__(
        self,
        choices: int,
        cancel: Callable[[int | None], None],
        account: OutputAccount | None = None,
        logprobs: int | None = None,
    ) -> None:
        """Output is counted in `account`, with that many `logprobs`. Without one, it has no limit."""
        self.open = set(range(choices))  # These are the choices whose last delta has not arrived.
        self._cancel = cancel  # It tells the engine to abort a choice, and is called after `open` changes.
        self.unread: dict[int, EngineCoreOutput] = {}  # by choice
        self.error: Exception | None = None  # This is set by `drop`, for the reader to raise.
        self._unread_tokens = 0
        self._prompt_logprobs: list[Logprobs] | None = None
        self._account = account
        # This spares a stream from reading its account for every token, which is usually a cache miss.
        self._keeper = account if account and account.keeps_output else None
        self._token_bytes = token_bytes(logprobs)
        self._counted = 0  # This many unread tokens are counted in the account until they are read.
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[None] | None = None
        if account:
            account.on_overflow.append(self.drop)

    def wait(self) -> Awaitable[None]:
        """Wait until a delta arrives or a choice is stopped. Cancelling the wait loses nothing."""
        # This runs for every token, so it returns the future instead of wrapping it in a coroutine.
        self._waiter = self._loop.create_future()
        return self._waiter

    def take(self) -> Iterable[EngineCoreOutput]:
        """The unread deltas, which are at most one per choice. Of a long backlog, some are left unread."""
        if self._unread_tokens <= TOKENS_PER_READ:
            unread, self.unread, self._unread_tokens = self.unread, {}, 0
        else:
            share = max(TOKENS_PER_READ // len(self.unread), 1)
            unread = {index: self._take_part(index, share) for index in list(self.unread)}
        if self._counted:
            self._count_backlog()
        return unread.values()

    def put(self, delta: EngineCoreOutput) -> int:
        """Store a delta. If it was merged into an unread one, return that one's token count, or else 0."""
        if delta.cached_tokens is not None:
            # This is a choice's first delta. The engine sends the prompt's logprobs with only one of those.
            if delta.prompt_logprobs is not None:
                self._prompt_logprobs = delta.prompt_logprobs
            delta.prompt_logprobs = self._prompt_logprobs
        if delta.index not in self.open:
            return 0
        if delta.finish_reason:
            self.open.remove(delta.index)
        self._unread_tokens += len(delta.token_ids)
        if earlier := self.unread.get(delta.index):
            earlier.merge(delta)
        else:
            self.unread[delta.index] = delta
            self._wake()
        if self._keeper:
            self._keeper.add(len(delta.token_ids) * self._token_bytes)
        elif earlier:  # A stream whose reader keeps up holds too little to be worth counting.
            self._count_backlog()
        return len(earlier.token_ids) if earlier else 0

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
        if unread := self.unread.pop(index, None):
            self._unread_tokens -= len(unread.token_ids)
            self._count_backlog()
        if index in self.open:
            self.open.remove(index)
            self._cancel(index)
        self._wake()

    def fail(self, error: str) -> None:
        for choice in sorted(self.open):
            self.put(EngineCoreOutput(choice, [], "error", error=error))
        self._cancel(None)

    def aborter(self) -> Callable[[], None]:
        """Return a function that makes the engine free the whole request, and that keeps nothing alive."""
        return partial(self._cancel, None)

    def drop(self, error: Exception) -> None:
        """End the request, and free what has not been read. The reader gets `error` instead."""
        self.error, self._prompt_logprobs = error, None
        self.unread, self._unread_tokens = {}, 0
        self.open.clear()
        self._wake()
        self._cancel(None)

    def _take_part(self, index: int, count: int) -> EngineCoreOutput:
        """Take at most that many of a choice's unread tokens."""
        rest = self.unread[index]
        self._unread_tokens -= min(count, len(rest.token_ids))
        if len(rest.token_ids) <= count:
            return self.unread.pop(index)
        logprobs = rest.logprobs and rest.logprobs[:count]
        part = EngineCoreOutput(
            index, rest.token_ids[:count], None, logprobs, rest.cached_tokens, rest.prompt_logprobs
        )
        rest.cached_tokens = rest.prompt_logprobs = None
        del rest.token_ids[:count]
        if rest.logprobs:
            del rest.logprobs[:count]
        return part

    def _count_backlog(self) -> None:
        if self._account and not self._keeper:
            change, self._counted = self._unread_tokens - self._counted, self._unread_tokens
            self._account.add(change * self._token_bytes)

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)
