"""Runs in each rank, on threads of its own, and moves that rank's KV."""

import msgspec
from torch import Tensor

from atomlike.caches import PoolLayout
from atomlike.config import EngineConfig
from atomlike.disagg import addresses
from atomlike.disagg.channel import Channel, background, run_in_background, serve
from atomlike.disagg.messages import Message, Pair, Rank
from atomlike.disagg.pools import Pools
from atomlike.disagg.rdma.topology import pci_address
from atomlike.disagg.receiver import Receiver
from atomlike.disagg.sender import Sender
from atomlike.disagg.transports import Transport
from atomlike.disagg.transports.mooncake import MooncakeTransport
from atomlike.disagg.transports.shm import ShmTransport
from atomlike.errors import ConfigError
from atomlike.plan import WorkerInfo


def attach(
    config: EngineConfig,
    rank: int,
    info: WorkerInfo,
    layouts: tuple[PoolLayout, ...],
    memory: tuple[Tensor, ...],
) -> bytes:
    """Start this rank's endpoint for the life of the process, and describe it to the engine's connector."""
    return Endpoint(config, rank, info, layouts, memory).description


class Endpoint:
    def __init__(
        self,
        config: EngineConfig,
        rank: int,
        info: WorkerInfo,
        layouts: tuple[PoolLayout, ...],
        memory: tuple[Tensor, ...],
    ) -> None:
        transfer = config.kv_transfer_config
        assert transfer is not None
        listener = addresses.listen(config.host, 0)
        host = addresses.advertised_host(listener)
        transport: Transport = (
            MooncakeTransport(transfer, host, pci_address(memory[0].device))
            if transfer.kv_connector == "mooncake"
            else ShmTransport()
        )
        receives = transfer.kv_role == "kv_consumer"
        resident_grid = info.mono.enabled and info.device != "cpu"
        if receives and resident_grid and (transport.queues_device_work or transfer.checksum):
            cause = "the checksum" if transfer.checksum else f"the {transfer.kv_connector} connector"
            raise ConfigError(
                f"{cause} queues work on the GPU, which mono could starve; set ATOMLIKE_MONO_ENABLE=0"
            )
        self._rank, self._pools = rank, Pools(transport, layouts, memory)
        self.description = msgspec.msgpack.encode(
            Rank(
                host=host,
                port=listener.getsockname()[1],
                place=addresses.place(),
                bound_host=addresses.bound_host(listener),
                layouts=list(layouts),
                pools=self._pools.regions,
                scatters=not resident_grid,
                protocol=transport.protocol,
                nics=list(transport.nics),
            )
        )
        handle = Receiver(self._pools, scatters=not resident_grid).handle if receives else self._send
        self._server = run_in_background(serve(listener, handle))

    def close(self) -> None:
        """Take no more connections. Those that are open end with their sessions."""
        background().call_soon_threadsafe(self._server.close)

    async def _send(self, engine: Channel, first: Message) -> None:
        if not isinstance(first, Pair):
            raise engine.unexpected(first)
        await Sender(self._pools, self._rank, engine, first).run()
