"""Runs an app on uvicorn, with limits on headers and on slow clients. Signals are left to the caller."""

import asyncio
import contextlib
import math
import socket
from collections.abc import AsyncIterator, Iterator
from typing import Any, cast

import httptools
import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from atomlike.server.http import sockets
from atomlike.server.http.app import HttpApp
from atomlike.server.http.limits import MAX_HEADER_BYTES
from atomlike.server.http.process import supervised
from atomlike.server.http.request_log import RequestLog

# This is longer than clients keep an idle connection, so that none is closed just as a client reuses it.
KEEP_ALIVE_SECONDS = 75
WRITE_STALL_SECONDS = 300
_LAST_WRITE_SECONDS = 1  # At shutdown, a client gets this long to take the rest of its reply.


class _HeaderLimitProtocol(HttpToolsProtocol):
    """Answers 400 to oversized headers, and closes a connection whose headers do not come.

    Left alone, httptools buffers a header of any length. Uvicorn starts its idle timer only after a reply,
    and stops it at the next byte.
    """

    # The bytes received since the last read that completed the headers or contained part of a body.
    _unparsed = 0
    _header_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_headers()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_header_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._unparsed += len(data)
        super().data_received(data)
        if self._unparsed > MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The request's headers are over the limit of {MAX_HEADER_BYTES} bytes.")
        self._await_headers()

    def send_400_response(self, msg: str) -> None:
        log = RequestLog()
        log.refusal = msg
        cast(HttpApp, self.config.app).record_refusal(log, "a request", 400)
        super().send_400_response(msg)

    def on_body(self, body: bytes) -> None:
        self._unparsed = 0
        super().on_body(body)

    def on_headers_complete(self) -> None:
        if len(self.url) + sum(len(name) + len(value) for name, value in self.headers) > MAX_HEADER_BYTES:
            raise ValueError("headers too large")  # Uvicorn turns this into a 400.
        self._unparsed = 0
        self._stop_header_timer()
        super().on_headers_complete()

    def _await_headers(self) -> None:
        if self._header_timer is None and (self.cycle is None or self.cycle.response_complete):
            self._header_timer = self.loop.call_later(KEEP_ALIVE_SECONDS, self.transport.close)

    def _stop_header_timer(self) -> None:
        if self._header_timer is not None:
            self._header_timer.cancel()
            self._header_timer = None


class _WriteLimitProtocol(_HeaderLimitProtocol):
    """Drops a client that has stopped reading, which would otherwise keep its request's memory for ever."""

    _write_timer: asyncio.TimerHandle | None = None

    def pause_writing(self) -> None:
        super().pause_writing()
        self._check_progress(math.inf)

    def resume_writing(self) -> None:
        self._stop_write_timer()
        super().resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_write_timer()
        super().connection_lost(exc)

    def _check_progress(self, unsent_before: float) -> None:
        if (unsent := self.transport.get_write_buffer_size()) < unsent_before:
            self._write_timer = self.loop.call_later(WRITE_STALL_SECONDS, self._check_progress, unsent)
        else:
            self.transport.abort()

    def _stop_write_timer(self) -> None:
        if self._write_timer is not None:
            self._write_timer.cancel()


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


class _NoUpgradeProtocol(_WriteLimitProtocol):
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
    def __init__(self, app: HttpApp) -> None:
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
            timeout_graceful_shutdown=5 * _LAST_WRITE_SECONDS,
        )
        super().__init__(config)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    def drop_connections(self) -> None:
        """Each handler then ends as if its client had left. Uvicorn would cancel it, with a traceback."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()


@contextlib.asynccontextmanager
async def listening(app: HttpApp, sock: socket.socket) -> AsyncIterator[None]:
    """Serve `app` on a socket from `sockets.reserve` until the block ends.

    Requests that are still running at that point get one more second, and then lose their connections.
    If uvicorn fails, the block is cancelled and `EngineError` is raised.
    """
    listener = _UvicornServer(app)
    sockets.listen(sock)
    async with supervised("the HTTP listener", listener.serve([sock])) as serving:
        try:
            yield
        finally:
            listener.should_exit = True
            while not (await asyncio.wait([serving], timeout=_LAST_WRITE_SECONDS))[0]:
                listener.drop_connections()
