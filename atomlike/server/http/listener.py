"""Runs an app on uvicorn, with a limit on the size of headers and with signals left to the caller."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Iterator

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from atomlike.server.http import sockets
from atomlike.server.http.limits import MAX_HEADER_BYTES

# This is longer than clients keep an idle connection, so that none is closed just as a client reuses it.
KEEP_ALIVE_SECONDS = 75


class _HeaderLimitProtocol(HttpToolsProtocol):
    """Answers 400 to oversized headers. Left alone, httptools buffers a header of any length."""

    # The bytes received since the last read that completed the headers or contained part of a body.
    _unparsed = 0

    def data_received(self, data: bytes) -> None:
        self._unparsed += len(data)
        super().data_received(data)
        if self._unparsed > MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The request's headers are over the limit of {MAX_HEADER_BYTES} bytes.")

    def on_body(self, body: bytes) -> None:
        self._unparsed = 0
        super().on_body(body)

    def on_headers_complete(self) -> None:
        if len(self.url) + sum(len(name) + len(value) for name, value in self.headers) > MAX_HEADER_BYTES:
            raise ValueError("headers too large")  # Uvicorn turns this into a 400.
        self._unparsed = 0
        super().on_headers_complete()


class _UvicornServer(uvicorn.Server):
    def __init__(self, app: ASGIApp) -> None:
        config = uvicorn.Config(
            app,
            http=_HeaderLimitProtocol,
            interface="asgi3",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=sockets.BACKLOG,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=1,
        )
        super().__init__(config)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


@contextlib.asynccontextmanager
async def listening(app: ASGIApp, sock: socket.socket) -> AsyncIterator[None]:
    """Serve `app` on a socket from `sockets.reserve` until the block ends.

    Requests that are still running at that point get one more second, and are then cancelled.
    """
    listener = _UvicornServer(app)
    sockets.listen(sock)
    serving = asyncio.create_task(listener.serve([sock]))
    try:
        yield
    finally:
        listener.should_exit = True
        await serving
