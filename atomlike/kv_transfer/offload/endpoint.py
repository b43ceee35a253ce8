"""The part of offload that runs in each rank, on background threads, and takes the engine's jobs."""

import logging
import secrets
import socket
from collections.abc import Sequence

import msgspec
from torch import Tensor

from atomlike import envs
from atomlike.errors import ConfigError
from atomlike.kv_transfer.channel import Message, SideChannel, run_in_background, serve, spawn
from atomlike.kv_transfer.offload import messages
from atomlike.kv_transfer.offload.copier import BlockCopier
from atomlike.kv_transfer.offload.rank_store import RankStore
from atomlike.kv_transfer.offload.reporter import Reporter
from atomlike.kv_transfer.offload.tiers import TierError
from atomlike.kv_transfer.offload.tiers.registry import OpenTier
from atomlike.protocol.cache_spec import PoolLayout

logger = logging.getLogger(__name__)


class OffloadEndpoint:
    """`description` is an encoded `OffloadAddress`, which the engine passes to `open_block_store`."""

    def __init__(
        self,
        tiers: Sequence[OpenTier],
        layouts: Sequence[PoolLayout],
        memory: Sequence[Tensor],
        is_remote: bool = False,
    ) -> None:
        """A rank listens on loopback, unless it `is_remote`: on another host than its engine."""
        self._tiers, self._copier = tiers, BlockCopier(layouts, memory)
        host = "127.0.0.1"
        try:
            host = _address_towards_engine() if is_remote else host
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            listener = socket.create_server((host, 0), family=family)
        except OSError as error:
            raise ConfigError(f"KV offload cannot listen for its engine: {error}") from None
        address = messages.OffloadAddress(host, listener.getsockname()[1], secrets.token_hex(), list(layouts))
        self.description = msgspec.msgpack.encode(address)
        self._server = run_in_background(serve(listener, self._serve, messages.dialect(address.secret)))

    async def _serve(self, engine: SideChannel, first: Message) -> None:
        if not isinstance(first, messages.Attach):
            raise engine.unexpected(first)
        self._server.close()  # A rank has one engine for life.
        reporter = Reporter(engine.send, self._tiers)
        store = RankStore(self._tiers, self._copier, reporter)
        reporter.send_usage()
        while isinstance(message := await engine.receive(), messages.RunJob):
            spawn(_run(message, store, reporter, engine))
        await store.close()


def _address_towards_engine() -> str:
    """This host's address on the route to rank 0's. Connecting a UDP socket sends nothing."""
    family, kind, _, _, master = socket.getaddrinfo(envs.foreign("MASTER_ADDR"), 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(master)
        return str(probe.getsockname()[0])


async def _run(order: messages.RunJob, store: RankStore, reporter: Reporter, engine: SideChannel) -> None:
    actions = {"match": store.match, "load": store.load, "save": store.save, "forget": store.forget}
    error = None
    try:
        await actions[order.action](order.job)
    except TierError as problem:
        error = str(problem)
    except (MemoryError, RuntimeError) as problem:  # such as a copy that the device has refused
        logger.exception("a %s of KV blocks has failed", order.action)
        error = f"{type(problem).__name__}: {problem}"
    reporter.send_usage()
    if order.key is not None:
        engine.send(messages.JobDone(order.key, error))
