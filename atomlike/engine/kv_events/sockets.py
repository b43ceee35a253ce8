"""The endpoints of `--kv-events-config`, which are read as vLLM reads them."""

import re
import socket
from pathlib import Path

import zmq

from atomlike.errors import ConfigError

_TCP = re.compile(r"(tcp://[^/\s]+):([0-9]{1,5}|\*)")
_IPC = "ipc://"
_MAX_PORT = 65535


def should_bind(endpoint: str) -> bool:
    """An endpoint that names one host and one port is a subscriber's, and the publisher connects to it."""
    return "*" in endpoint or "::" in endpoint or endpoint.startswith((_IPC, "tcp://0.0.0.0:"))


def attach(sock: zmq.Socket, key: str, endpoint: str, replica: int, *, bind: bool) -> str:
    """Bind or connect to this replica's form of the setting `key`, and return the real endpoint."""
    try:
        endpoint = _for_replica(endpoint, replica)
        if endpoint.startswith(_IPC):
            _check_unused(endpoint.removeprefix(_IPC))
        sock.ipv6 = "::" in endpoint or "[" in endpoint
        (sock.bind if bind else sock.connect)(endpoint)
    except (ValueError, OSError, zmq.ZMQError) as error:
        cause = str(error).partition(" (addr=")[0]  # pyzmq repeats the endpoint there
        if isinstance(error, zmq.ZMQError) and error.errno == zmq.EADDRINUSE:
            cause += (
                "; each data-parallel replica adds its rank to both ports, and the port * is any free one"
            )
        raise ConfigError(f"--kv-events-config: `{key}` {endpoint!r} cannot be used: {cause}") from None
    return sock.getsockopt_string(zmq.LAST_ENDPOINT) if bind else endpoint


def _for_replica(endpoint: str, replica: int) -> str:
    if endpoint.startswith(_IPC) and endpoint != _IPC:
        return f"{endpoint}_dp{replica}" if replica and endpoint != f"{_IPC}*" else endpoint
    if not (match := _TCP.fullmatch(endpoint)):
        raise ValueError("it must be like tcp://*:5557 or ipc:///run/kv-events")
    if match[2] == "*" or not int(match[2]):
        return f"{match[1]}:*"
    if (port := int(match[2]) + replica) > _MAX_PORT:
        raise ValueError(f"the port {port} is above {_MAX_PORT}")
    return f"{match[1]}:{port}"


def _check_unused(path: str) -> None:
    """ZMQ deletes whatever is at the path that it binds, even a file or another server's socket."""
    if not Path(path).exists():
        return
    if not Path(path).is_socket():
        raise ValueError("something other than a socket is at that path")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(path)
        except ConnectionRefusedError:  # the process that made it has ended
            return
    raise ValueError("it is already in use")
