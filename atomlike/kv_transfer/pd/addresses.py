"""The address on which a process listens for P/D peers, and the address that peers are given."""

import contextlib
import errno
import socket

from atomlike import envs
from atomlike.errors import ConfigError
from atomlike.kv_transfer.channel import SideChannel, connect, network_id
from atomlike.kv_transfer.pd.messages import DIALECT, RankEndpoint

_WILDCARD_TO_LOOPBACK = {"0.0.0.0": "127.0.0.1", "": "127.0.0.1", "::": "::1"}


def listen(host: str, port: int) -> socket.socket:
    """Listen on ATOMLIKE_HOST_IP if it is this machine's, and otherwise on the server's `host`."""
    if host in _WILDCARD_TO_LOOPBACK and not envs.PD_SECRET.get():
        host = _WILDCARD_TO_LOOPBACK[host]  # Without a secret, only loopback peers would be served anyway.
    if (advertised := envs.HOST_IP.get()) and host not in _WILDCARD_TO_LOOPBACK:
        with contextlib.suppress(ConfigError):
            _bind(advertised, 0).close()
            host = advertised
    return _bind(host, port)


def _bind(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        advice = "; choose another handshake_port" if error.errno == errno.EADDRINUSE else ""
        raise ConfigError(f"cannot listen for P/D peers on {host}:{port}: {error.strerror}{advice}") from None


def advertised_host(listener: socket.socket) -> str:
    bound: str = listener.getsockname()[0]
    return envs.HOST_IP.get() or (socket.gethostname() if bound in _WILDCARD_TO_LOOPBACK else bound)


def bound_host(listener: socket.socket) -> str:
    bound: str = listener.getsockname()[0]
    return _WILDCARD_TO_LOOPBACK.get(bound, bound)


async def connect_to_own_rank(number: int, rank: RankEndpoint) -> SideChannel:
    host = rank.bound_host if rank.network_id == network_id() else rank.host
    return await connect(host, rank.port, f"rank {number}", DIALECT)
