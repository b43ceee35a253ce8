"""Runs an app on uvicorn, with a limit on the size of headers and with signals left to the caller."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Iterator
from typing import Any

import httptools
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


class _ReplayingParser(httptools.HttpRequestParser):
    """Where httptools stops at an upgrade, this parses `replayed_head` and then goes on."""

    replayed_head = b""

    def feed_data(self, data: Any) -> None:
        while True:
            try:
                return super().feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                if not self.replayed_head:
                    raise
                data, self.replayed_head = self.replayed_head + data[upgrade.args[0] :], b""


class _NoUpgradeProtocol(_HeaderLimitProtocol):
    """Ignores an Upgrade header, which Java's HttpClient and `curl --http2` send to offer HTTP/2.

    httptools drops the body of a request that has one. So such a request is parsed again, without it.
    """

    parser: _ReplayingParser

    def __init__(self, *args: Any, **keywords: Any) -> None:
        super().__init__(*args, **keywords)
        self.parser = _ReplayingParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # Uvicorn's own parser has this.

    def on_headers_complete(self) -> None:
        parser = self.parser
        if not (parser.should_upgrade() and any(name == b"upgrade" for name, _ in self.headers)):
            super().on_headers_complete()
            return
        line = b"%b %b HTTP/%b" % (parser.get_method(), self.url, parser.get_http_version().encode())
        headers = (b"%b: %b" % header for header in self.headers if header[0] != b"upgrade")
        parser.replayed_head = b"\r\n".join([line, *headers, b"", b""])

    def on_message_complete(self) -> None:
        if not self.parser.replayed_head:
            super().on_message_complete()


class _UvicornServer(uvicorn.Server):
    def __init__(self, app: ASGIApp) -> None:
        config = uvicorn.Config(
            app,
            http=_NoUpgradeProtocol,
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
