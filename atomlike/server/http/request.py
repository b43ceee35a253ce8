"""The request that a route's handler receives."""

import asyncio
import zlib
from collections.abc import AsyncIterator
from dataclasses import dataclass

from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from atomlike.errors import RequestError
from atomlike.server.http import limits
from atomlike.server.http.limits import MAX_BODY_BYTES, SMALL_BODY_BYTES, too_large
from atomlike.server.http.middleware import CALLER
from atomlike.server.http.request_log import REQUEST_LOG, RequestLog
from atomlike.server.http.responses import EventStream

_INFLATED_CHUNK_BYTES = 256 << 10
_MAX_GZIP_MEMBERS = 1024  # Each costs a copy of the input that follows it, however little it holds.


@dataclass
class BodyBudget:
    """The memory that an app's request bodies may take up together, and how much of it they use."""

    max_bytes: int
    used_bytes: int = 0

    @property
    def min_upload_rate(self) -> int:
        """In bytes per second. A slow upload is in nobody's way until room is short."""
        is_crowded = 2 * self.used_bytes > self.max_bytes
        return (
            limits.MIN_CROWDED_UPLOAD_BYTES_PER_SECOND if is_crowded else limits.MIN_UPLOAD_BYTES_PER_SECOND
        )


class RawRequest(Request):
    """A Starlette request whose body is kept as unparsed bytes, and which can be answered with a stream."""

    def __init__(self, scope: Scope, receive: Receive, send: Send, budget: BodyBudget) -> None:
        super().__init__(scope, receive, send)
        self.path: str = scope["path"]
        self.caller: str = scope[CALLER]  # An opaque name for the API key, or "" if none is needed.
        self.log: RequestLog = scope[REQUEST_LOG]
        self.events = EventStream(send)
        # The body, in the pieces in which it arrived. Joining a large body would block the event loop.
        self.chunks: list[bytes] = []
        self.body_size = 0
        self._budget = budget

    async def read_body(self) -> None:
        """Fill `chunks`. The app calls this before it calls the handler."""
        compressed = self.headers.get("content-encoding", "").lower() in ("gzip", "deflate")
        now = asyncio.get_running_loop().time
        deadline = now() + limits.UPLOAD_STALL_SECONDS
        try:
            async with asyncio.timeout_at(deadline) as timeout:
                async for chunk in _inflate(self.stream()) if compressed else self.stream():
                    self._keep(chunk)
                    deadline += len(chunk) / self._budget.min_upload_rate
                    deadline = min(deadline, now() + limits.UPLOAD_STALL_SECONDS)
                    timeout.reschedule(deadline)
        except TimeoutError:
            raise RequestError(
                "body", f"stalled, or was too slow, after {self.body_size} bytes", 408
            ) from None

    def _keep(self, chunk: bytes) -> None:
        self.chunks.append(chunk)
        self.count_body_bytes(len(chunk))

    def count_body_bytes(self, num_bytes: int) -> None:
        """A handler that adds to the body calls this, so that the body's limits cover the addition."""
        budget = self._budget
        self.body_size += num_bytes
        budget.used_bytes += num_bytes
        if self.body_size > MAX_BODY_BYTES:  # The middleware sees only the size before inflating.
            raise too_large()
        if budget.used_bytes > budget.max_bytes and self.body_size > SMALL_BODY_BYTES:
            raise RequestError(None, "too many large requests are waiting; try again shortly", 429)

    def release_body(self) -> None:
        """Free the body and return its bytes to the budget.

        The app does this when the request ends. A handler that runs for long should do it after parsing.
        """
        self._budget.used_bytes -= self.body_size
        self.chunks.clear()  # A refusal's traceback may refer to this list, and outlive the request.
        self.body_size = 0

    async def wait_for_disconnect(self) -> None:
        while (await self.receive())["type"] != "http.disconnect":
            pass


async def _inflate(compressed: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Decompress a little at a time, because a small body can inflate to gigabytes."""
    inflater, num_members = None, 0
    try:
        async for data in compressed:
            chunk = b""
            while data or chunk:  # After a full chunk, zlib may have more output with no more input.
                if data and (inflater is None or inflater.eof):  # A gzip body may have several members.
                    if (num_members := num_members + 1) > _MAX_GZIP_MEMBERS:
                        raise RequestError("body", f"has more than {_MAX_GZIP_MEMBERS} compressed members")
                    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # This takes gzip's header or zlib's.
                assert inflater is not None
                chunk = inflater.decompress(data, _INFLATED_CHUNK_BYTES)
                data = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
                yield chunk
                await asyncio.sleep(0)
    except zlib.error as error:
        raise RequestError("body", f"does not match its Content-Encoding: {error}") from None
    if inflater is not None and not inflater.eof:
        raise RequestError("body", "does not match its Content-Encoding: the compressed data stops short")
