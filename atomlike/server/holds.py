"""Frees the KV that prefill holds for a request which no decode engine will take over.

A router names the hold in a header of the prefill request, and sends the same header to `RELEASE_PATH`. That
works even if it never read the ticket. The two calls use different connections, so either may arrive first.
"""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Sequence

import msgspec
from msgspec import Struct

from atomlike.errors import RequestError
from atomlike.kv_transfer.channel import spawn
from atomlike.kv_transfer.pd import ticket as tickets
from atomlike.kv_transfer.pd.ticket import Ticket

HOLD_ID_HEADER = "x-kv-hold-id"
RELEASE_PATH = "/release_kv"
# This many names are remembered. A hold that is older than all of them is left to its lease.
MAX_NAMES = 1 << 15


class NamedHolds:
    def __init__(self) -> None:
        # The value frees the hold, and does nothing if a decode has fetched it. None marks an early release.
        self._by_name: OrderedDict[str, Callable[[], None] | None] = OrderedDict()

    def add(self, name: str, free: Callable[[], None]) -> None:
        if self._by_name.get(name, free) is None:
            free()
        else:
            self._remember(name, free)

    def release(self, name: str) -> None:
        if free := self._by_name.get(name):
            free()
        self._remember(name, None)

    def _remember(self, name: str, free: Callable[[], None] | None) -> None:
        self._by_name[name] = free
        if len(self._by_name) > MAX_NAMES:
            self._by_name.popitem(last=False)


class _SignedTicket(Ticket, frozen=True, kw_only=True):
    signature: str = ""


class _BodyWithTicket(Struct):
    kv_transfer_params: _SignedTicket


def decline_ticket(chunks: Sequence[bytes]) -> None:
    """On decode: if a body that will not reach the engine has a valid ticket, tell prefill to free its KV."""
    with contextlib.suppress(msgspec.DecodeError, RequestError, UnicodeError, RecursionError):
        body = msgspec.json.decode(b"".join(chunks), type=_BodyWithTicket)
        spawn(tickets.release(tickets.read(msgspec.to_builtins(body.kv_transfer_params))))
