"""Uvicorn, with a limit on headers and with signals left to the caller."""

import contextlib
from collections.abc import Iterator
from typing import Any

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from atomlike.server.http import sockets
from atomlike.server.http.limits import MAX_HEADER_BYTES

KEEP_ALIVE_SECONDS = 75  # longer than clients keep a connection, so that none is closed just as it is reused


class _Protocol(HttpToolsProtocol):
    """httptools would buffer a header for as long as it kept coming."""

    _unparsed = 0  # bytes in the reads since the last one that ended the headers or held some body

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
            raise ValueError("headers too large")  # uvicorn answers 400
        self._unparsed = 0
        super().on_headers_complete()


class Listener(uvicorn.Server):
    def __init__(self, app: Any) -> None:
        config = uvicorn.Config(
            app,
            http=_Protocol,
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
