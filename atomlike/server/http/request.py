"""The request that a route's handler receives."""

from dataclasses import dataclass

from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from atomlike.errors import RequestError
from atomlike.server.http.limits import SMALL_BODY_BYTES
from atomlike.server.http.middleware import CALLER
from atomlike.server.http.responses import EventStream


@dataclass
class BodyBudget:
    """The memory that an app's request bodies may take up together, and how much of it they use."""

    max_bytes: int | None
    used_bytes: int = 0


class RawRequest(Request):
    """A Starlette request whose body is kept as unparsed bytes, and which can be answered with a stream."""

    def __init__(self, scope: Scope, receive: Receive, send: Send, budget: BodyBudget) -> None:
        super().__init__(scope, receive, send)
        self.path: str = scope["path"]
        self.caller: str = scope[CALLER]  # An opaque name for the API key, or "" if none is needed.
        self.events = EventStream(send)
        # The body, in the pieces in which it arrived. Joining a large body would block the event loop.
        self.chunks: list[bytes] = []
        self.body_size = 0
        self._budget = budget

    async def read_body(self) -> None:
        """Fill `chunks`. The app calls this before it calls the handler."""
        budget = self._budget
        async for chunk in self.stream():
            self.chunks.append(chunk)
            self.body_size += len(chunk)
            budget.used_bytes += len(chunk)
            over_budget = budget.max_bytes is not None and budget.used_bytes > budget.max_bytes
            if over_budget and self.body_size > SMALL_BODY_BYTES:
                raise RequestError(None, "too many large requests are waiting; try again shortly", 429)

    def release_body(self) -> None:
        """Free the body and return its bytes to the budget.

        The app does this when the request ends. A handler that runs for long should do it after parsing.
        """
        self._budget.used_bytes -= self.body_size
        self.chunks, self.body_size = [], 0

    async def wait_for_disconnect(self) -> None:
        while (await self.receive())["type"] != "http.disconnect":
            pass
