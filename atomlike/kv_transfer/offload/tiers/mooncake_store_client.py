"""The child process in which one rank's client of Mooncake Store runs, and the messages that it takes.

Mooncake holds the GIL while it connects and while it closes, for 30 s if the master is frozen. In a rank's
own process, that would stop the step loop. Objects pass through a staging buffer that both processes map.
"""

import ctypes
import mmap
import socket
import time
from itertools import accumulate
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from atomlike import envs, ipc
from atomlike.errors import ConfigError
from atomlike.kv_transfer.mooncake_ports import retry_if_port_taken

_RETRY_S = 0.5
_CONNECT_S = 3.0
_NO_MASTER = frozenset({-900, -901})  # a call to it has failed, or has timed out


class ClientArgs(Struct, frozen=True):
    master: tuple[str, int]
    lent_bytes: int
    nics: list[str]  # with none, it uses TCP
    staging_path: str


class Request(Struct, frozen=True):
    """For a get or a put, the objects lie one after another from the start of the staging buffer."""

    action: Literal["exist", "get", "put", "remove", "close"]
    keys: list[str] = []
    sizes: list[int] = []


class Reply(Struct, frozen=True):
    """The child sends one after each attempt to connect. Once it has connected, each answers a request."""

    codes: list[int] = []  # Mooncake's, for each key
    error: str | None = None


def _bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host


class _StoreClient:
    def __init__(self, args: ClientArgs) -> None:
        """Raises OSError if the master cannot be reached."""
        # Mooncake would take seconds to report a closed port. This also finds the address to give peers.
        with socket.create_connection(args.master, _CONNECT_S) as probe:
            host, master = envs.HOST_IP.get() or probe.getsockname()[0], probe.getpeername()[0]
        if ":" in master:
            envs.offer("MC_USE_IPV6", "1")  # Mooncake reads this when it is first imported.
        from mooncake.store import ReplicateConfig

        self._store = retry_if_port_taken(lambda: _connect(args, _bracketed(host)))
        # A prompt's blocks stay together in this rank's own memory while it has room. Were they spread, the
        # loss of any one lender would cut every prefix short.
        self._placement = ReplicateConfig()
        if args.lent_bytes:
            self._placement.preferred_segment = self._store.get_hostname()
        self._staging_path = Path(args.staging_path)
        self._mappings: list[mmap.mmap] = []  # A transfer that has timed out may still use an old one.
        self._address = 0

    def run(self, request: Request) -> list[int]:
        store, keys, sizes = self._store, request.keys, request.sizes
        if request.action == "close":
            return [] if store.health_check() else [store.close()]
        if store.health_check():  # This is the outcome of the last heartbeat. A call would take seconds.
            raise OSError("its master does not answer")
        codes: list[int]
        if request.action == "exist":
            codes = store.batch_is_exist(keys)
        elif request.action == "remove":
            codes = store.batch_remove(keys, force=True)  # Without force, a recent look-up would prevent it.
        elif request.action == "get":
            codes = store.batch_get_into(keys, self._addresses(sizes), sizes)
        else:
            codes = store.batch_put_from(keys, self._addresses(sizes), sizes, self._placement)
        if _NO_MASTER.intersection(codes):
            raise OSError("its master does not answer")
        return codes

    def _addresses(self, sizes: list[int]) -> list[int]:
        if not self._mappings or len(self._mappings[-1]) < sum(sizes):
            with self._staging_path.open("r+b") as file:
                mapping = mmap.mmap(file.fileno(), 0)
            address = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
            if code := self._store.register_buffer(address, len(mapping)):
                raise OSError(f"Mooncake could not register a buffer (error {code}); check `ulimit -l`")
            self._mappings.append(mapping)
            self._address = address
        return list(accumulate(sizes[:-1], initial=self._address))


def _connect(args: ClientArgs, host: str) -> Any:
    from mooncake.store import MooncakeDistributedStore

    store, master = MooncakeDistributedStore(), f"{_bracketed(args.master[0])}:{args.master[1]}"
    protocol = "rdma" if args.nics else "tcp"  # RDMA has never been run.
    if code := store.setup(host, "P2PHANDSHAKE", args.lent_bytes, 0, protocol, ",".join(args.nics), master):
        raise OSError(f"Mooncake could not join it over {protocol} (error {code}); see its messages above")
    return store


def _main() -> None:
    args, parent = ipc.connect(ClientArgs, Request)
    envs.offer("MC_LOG_LEVEL", "WARNING")
    envs.offer("MC_TCP_ENABLE_CONNECTION_POOL", "1")
    envs.offer("MC_STORE_CLIENT_SETUP_RETRIES", "2")
    client = None
    while client is None:  # Once it has connected, Mooncake itself finds a master that has restarted.
        try:
            client = _StoreClient(args)
        except (OSError, ImportError, ConfigError) as error:
            parent.send(Reply(error=str(error)))
            time.sleep(_RETRY_S)
    parent.send(Reply())
    while True:
        try:
            parent.send(Reply(client.run(parent.receive())))
        except OSError as error:
            parent.send(Reply(error=str(error)))


if __name__ == "__main__":
    _main()
