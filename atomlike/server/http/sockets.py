"""Listening sockets."""

import socket

from atomlike.errors import ConfigError

BACKLOG = 4096


def reserve(host: str, port: int) -> socket.socket:
    """Take the port now, so that a clash shows before a long load. Clients are refused until `listen`."""
    sock = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        try:
            sock.bind((host, port))  # without SO_REUSEADDR if it can, which keeps other binders out
        except OSError:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # a last run's connections may linger
            sock.bind((host, port))
    except (OSError, OverflowError) as error:
        sock.close()
        raise ConfigError(f"cannot listen on {host}:{port}: {error}; try another --port or --host") from None
    return sock


def listen(sock: socket.socket) -> None:
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # for the next run's sake
    try:
        sock.listen(BACKLOG)
    except OSError as error:
        raise ConfigError(f"cannot listen on {url_of(sock)}: {error}") from None


def url_of(sock: socket.socket) -> str:
    """Where a client on this machine reaches `sock`."""
    host, port = sock.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
