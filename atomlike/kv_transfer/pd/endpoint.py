"""Runs in each rank, on threads of its own, and moves that rank's KV."""

import msgspec
from torch import Tensor

from atomlike.config import EngineConfig
from atomlike.errors import ConfigError
from atomlike.kv_transfer.pd import addresses
from atomlike.kv_transfer.pd.channel import Channel, background, run_in_background, serve
from atomlike.kv_transfer.pd.messages import Message, Pair, Rank
from atomlike.kv_transfer.pd.pools import Pools
from atomlike.kv_transfer.pd.receiver import Receiver
from atomlike.kv_transfer.pd.sender import Sender
from atomlike.kv_transfer.rdma.topology import pci_address
from atomlike.kv_transfer.transports.registry import TRANSPORTS
from atomlike.protocol.cache_spec import PoolLayout
from atomlike.protocol.executor import WorkerInfo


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
        transport = TRANSPORTS[transfer.kv_connector](transfer, host, pci_address(memory[0].device))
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
