"""Sends a reply that is not streamed, and counts a large one as held until its client has read it."""

import asyncio
import contextlib
from collections.abc import Callable

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from atomlike.frontend.output_budget import MAX_REQUEST_BYTES, SMALL_BYTES, OutputAccount
from atomlike.server.http.process import first_of
from atomlike.server.http.responses import JSON, json_response


def whole_response(body: bytes, open_account: Callable[[], OutputAccount]) -> Response:
    return json_response(body) if len(body) <= SMALL_BYTES else _LargeResponse(body, open_account)


class _LargeResponse(Response):
    """Written at once, the body would stay in the connection's buffer, where no limit can reach it.

    If the server runs out of room for output, the largest reply is cut short, which closes its connection.
    """

    def __init__(self, body: bytes, open_account: Callable[[], OutputAccount]) -> None:
        super().__init__(body, media_type=JSON)
        self._open_account = open_account

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        overflowed = asyncio.Event()
        with contextlib.closing(self._open_account()) as account:
            account.on_overflow.append(lambda _: overflowed.set())
            # The JSON may be a little larger than the estimate with which the request kept to its own limit.
            account.add(min(len(self.body), MAX_REQUEST_BYTES))
            await first_of(self._send_in_parts(send), overflowed.wait())

    async def _send_in_parts(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        for start in range(0, len(self.body), SMALL_BYTES):
            part = self.body[start : start + SMALL_BYTES]
            await send({"type": "http.response.body", "body": part, "more_body": True})
            await asyncio.sleep(0)
        await send({"type": "http.response.body", "body": b""})
