"""The part of P/D that runs in each rank, on background threads, and sends or receives that rank's KV."""

import msgspec
from torch import Tensor

from atomlike.config import EngineConfig
from atomlike.errors import ConfigError
from atomlike.kv_transfer.channel import (
    Message,
    SideChannel,
    background_loop,
    network_id,
    run_in_background,
    serve,
)
from atomlike.kv_transfer.pd import addresses
from atomlike.kv_transfer.pd.messages import DIALECT, RankEndpoint, StartSession
from atomlike.kv_transfer.pd.pools import RegisteredPools
from atomlike.kv_transfer.pd.receiver import Receiver
from atomlike.kv_transfer.pd.sender import Sender
from atomlike.kv_transfer.rdma.topology import gpu_address
from atomlike.kv_transfer.transports.registry import TRANSPORTS
from atomlike.protocol.cache_spec import PoolLayout
from atomlike.protocol.executor import WorkerInfo


class Endpoint:
    """Registers a rank's pools with the transport and listens for connections.

    `description` is an encoded `RankEndpoint`, which the engine passes to `open_connector`.
    """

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
        transport = TRANSPORTS[transfer.kv_connector](transfer, host, gpu_address(memory[0].device))
        receives = transfer.kv_role == "kv_consumer"
        gpu_mono = info.mono.enabled and info.device != "cpu"
        if receives and gpu_mono and (transport.queues_device_work or transfer.checksum):
            cause = "the checksum" if transfer.checksum else f"the {transfer.kv_connector} connector"
            raise ConfigError(
                f"{cause} queues work on the GPU, which mono could starve; set ATOMLIKE_MONO_ENABLE=0"
            )
        self._rank, self._pools = rank, RegisteredPools(transport, layouts, memory)
        self.description = msgspec.msgpack.encode(
            RankEndpoint(
                host=host,
                port=listener.getsockname()[1],
                network_id=network_id(),
                bound_host=addresses.bound_host(listener),
                layouts=list(layouts),
                pools=self._pools.regions,
                can_scatter=not gpu_mono,
                protocol=transport.protocol,
                nics=list(transport.nics),
            )
        )
        handle = Receiver(self._pools, can_scatter=not gpu_mono).handle if receives else self._send
        self._server = run_in_background(serve(listener, handle, DIALECT))

    def close(self) -> None:
        """Take no more connections. Those that are open end with their sessions."""
        background_loop().call_soon_threadsafe(self._server.close)

    async def _send(self, engine: SideChannel, first: Message) -> None:
        if not isinstance(first, StartSession):
            raise engine.unexpected(first)
        await Sender(self._pools, self._rank, engine, first).run()
