"""Bounds the memory in which generated output waits for its readers.

How much a request will generate is seldom known when it arrives, so its output is counted as it grows. The
sizes are estimates of what the Python objects take, and docs/api.md states them.
"""

from collections.abc import Callable

from atomlike.errors import RequestError

MAX_REQUEST_BYTES = 256 << 20
MAX_TOTAL_BYTES = 1 << 30
SMALL_BYTES = 1 << 20  # A reservation of up to this size is granted even while the total is used up.

_TOKEN_BYTES, _LOGPROB_BYTES, _ALTERNATIVE_BYTES = 48, 256, 64
_FULL = "too much output is waiting for its readers; try again shortly"


def token_bytes(logprobs: int | None) -> int:
    """What one token takes, with its logprob and that many alternatives if `logprobs` is not None."""
    return _TOKEN_BYTES + (0 if logprobs is None else _LOGPROB_BYTES + logprobs * _ALTERNATIVE_BYTES)


def check_output_size(field: str, nbytes: int, advice: str) -> None:
    """Refuse a request whose output is certain to pass the limit."""
    if nbytes > MAX_REQUEST_BYTES:
        sizes = f"{-(-nbytes >> 20)} MiB of output, and the limit is {MAX_REQUEST_BYTES >> 20} MiB"
        raise RequestError(field, f"would make the request hold {sizes}; {advice}")


class OutputBudget:
    """The output that all of an engine's requests hold."""

    def __init__(self) -> None:
        self.used_bytes = 0
        self.accounts: set[OutputAccount] = set()  # These are the accounts that have ever held anything.


class OutputAccount:
    """The output that one client's request holds, over all of its prompts. Its owner must call `close`."""

    __slots__ = ("_budget", "_closed", "error", "held_bytes", "keeps_output", "on_overflow")

    def __init__(self, budget: OutputBudget, *, keeps_output: bool = False) -> None:
        """With `keeps_output`, a token counts until the request ends, and not only until it is read."""
        self.keeps_output = keeps_output
        self.held_bytes = 0
        self.error: RequestError | None = None  # This is set once the request has been ended for its size.
        self.on_overflow: list[Callable[[RequestError], object]] = []  # These must free what is held.
        self._budget = budget
        self._closed = False

    def reserve(self, nbytes: int) -> None:
        """Count output that is certain to come, or raise a 429 if there is no room for it now."""
        if nbytes > SMALL_BYTES and self._budget.used_bytes + nbytes > MAX_TOTAL_BYTES:
            raise RequestError(None, _FULL, 429)
        if nbytes:
            self.add(nbytes)

    def add(self, nbytes: int) -> None:
        """Count more output, or less if `nbytes` is negative. This may end this request or a larger one."""
        if self._closed:
            return
        budget = self._budget
        budget.accounts.add(self)
        budget.used_bytes += nbytes
        self.held_bytes += nbytes
        if self.held_bytes > MAX_REQUEST_BYTES:
            limit = f"the limit of {MAX_REQUEST_BYTES >> 20} MiB"
            reason = (
                f"the reply has grown past {limit}; ask for fewer tokens, choices or logprobs"
                if self.keeps_output
                else f"the reader has fallen behind by more than {limit}"
            )
            self._overflow(RequestError(None, reason))
        while budget.used_bytes > MAX_TOTAL_BYTES:
            max(budget.accounts, key=lambda each: each.held_bytes)._overflow(RequestError(None, _FULL, 429))

    def close(self) -> None:
        self._budget.used_bytes -= self.held_bytes
        self._budget.accounts.discard(self)
        self._closed, self.held_bytes, self.on_overflow = True, 0, []

    def _overflow(self, error: RequestError) -> None:
        self.error, callbacks = error, self.on_overflow
        self.close()
        for callback in callbacks:
            callback(error)
