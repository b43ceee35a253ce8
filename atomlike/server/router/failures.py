"""The ways in which a call to a worker fails, and whose fault each is."""

import errno
import os
import socket

import aiohttp

from atomlike.errors import RequestError

# The router is out of file descriptors, memory, socket buffers or local ports.
_OWN_ERRNOS = {errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS, errno.EADDRNOTAVAIL, errno.EADDRINUSE}


class WorkerFailed(Exception):
    """A worker could not finish a request, but another worker might."""


class WorkerRefused(WorkerFailed):
    """A worker is full, is shutting down or did not get the body in time. The request is not the cause."""


class RouterOverloaded(RequestError):
    """The router lacks something that it needs for a call. That says nothing about the worker."""

    def __init__(self, code: int) -> None:
        super().__init__(None, f"the router cannot call its workers: {os.strerror(code)}", 503)


CALL_FAILURES = (aiohttp.ClientError, TimeoutError, WorkerFailed)
NOT_CONNECTED = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)  # The worker got nothing.


def failure_for(status: object, engine_died: bool, message: str) -> WorkerFailed:
    """Return the exception for an error that a worker has reported, as a reply or as an event."""
    return (WorkerRefused if status in (408, 429, 503) and not engine_died else WorkerFailed)(message)


def raise_if_own(error: Exception) -> None:
    """Raise `RouterOverloaded` if a call failed with `error` because of the router's own state."""
    if isinstance(error, MemoryError):
        raise RouterOverloaded(errno.ENOMEM) from None
    if isinstance(error, OSError) and error.errno in _OWN_ERRNOS:
        raise RouterOverloaded(error.errno) from None
    if isinstance(error, aiohttp.ClientConnectorError):
        # A resolver that has no file descriptor reports only that it does not know the name.
        try:
            socket.socket().close()
        except OSError as own:
            raise_if_own(own)
