"""The engine's `KVConnector`. It runs in the engine process, loads no torch, and moves no KV itself."""

import logging
import math
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from atomlike import envs
from atomlike.config import EngineConfig
from atomlike.errors import ConfigError, RequestError
from atomlike.kv_transfer.channel import (
    background_loop,
    network_id,
    run_in_background,
    serve,
    spawn,
    untrusted_reason,
)
from atomlike.kv_transfer.events import EventQueue
from atomlike.kv_transfer.pd import addresses
from atomlike.kv_transfer.pd import ticket as tickets
from atomlike.kv_transfer.pd.consumer import Consumer
from atomlike.kv_transfer.pd.messages import DIALECT, RankEndpoint
from atomlike.kv_transfer.pd.producer import HeldPrompt, Producer
from atomlike.kv_transfer.pd.ticket import Ticket
from atomlike.kv_transfer.transports.registry import TRANSPORTS
from atomlike.protocol.executor import WorkerInfo
from atomlike.protocol.kv_connector import BlockSpan, Handoff, KVConnector, TransferEvent
from atomlike.protocol.token_ids import count_ids

# This key, beside a ticket, says that prefill's weights have been updated since it started. Between servers
# that have had no update, different weights are a mistake, and the ticket is refused.
_UPDATED = "weights_updated"

logger = logging.getLogger(__name__)


def check_transport(config: EngineConfig) -> None:
    """Report a missing library or NIC now, so that the user does not wait for the weights to load first."""
    if transfer := config.kv_transfer_config:
        with addresses.listen(config.host, 0) as listener:
            host = addresses.advertised_host(listener)
        TRANSPORTS[transfer.kv_connector].check(transfer, host)


def open_connector(
    config: EngineConfig, info: WorkerInfo, endpoints: Sequence[bytes], replica: int = 0
) -> KVConnector:
    """`endpoints` has each rank's `Endpoint.description`."""
    assert config.kv_transfer_config is not None
    ranks = [msgspec.msgpack.decode(endpoint, type=RankEndpoint) for endpoint in endpoints]
    for number, rank in enumerate(ranks):
        if rank.network_id != network_id() and not envs.PD_SECRET.get():
            raise ConfigError(f"rank {number} is on another host, so P/D needs {envs.PD_SECRET.name}")
        if rank.protocol != ranks[0].protocol:
            raise ConfigError(
                f"rank 0 on {ranks[0].host} uses {ranks[0].protocol}, but rank {number} on {rank.host} uses "
                f"{rank.protocol}. {tickets.PROTOCOL_ADVICE}"
            )
    if reason := untrusted_reason(ranks[0].host):
        logger.warning("no peer will pair with this server: %s", reason)
    side = _PrefillConnector if config.kv_transfer_config.kv_role == "kv_producer" else _DecodeConnector
    return side(config, info, ranks, replica)


class _BaseConnector:
    """What both roles share. The step loop calls these methods, which pass their work to another thread."""

    _side: Producer | Consumer

    def __init__(
        self, config: EngineConfig, info: WorkerInfo, ranks: list[RankEndpoint], replica: int
    ) -> None:
        assert config.kv_transfer_config is not None
        self._transfer = config.kv_transfer_config
        self._identity = tickets.identify(self._transfer, info, ranks[0].protocol)
        self._has_new_weights = False
        self._events = EventQueue[TransferEvent]()
        self._call_soon = background_loop().call_soon_threadsafe
        self.poll, self.fileno = self._events.poll, self._events.fileno
        self.info: dict[str, Any] = {
            "kv_role": self._transfer.kv_role,
            **msgspec.to_builtins(self._identity),
            "block_size": config.block_size,
            "tp_size": config.tensor_parallel_size,
            "pp_size": config.pipeline_parallel_size,
            "dcp_size": config.decode_context_parallel_size,
            "dp_size": config.data_parallel_size,
            "dp_rank": replica,
            "ib_devices": [rank.nics for rank in ranks],
        }

    def hold(self, key: int, prompt: bytes, spans: Sequence[BlockSpan], handoff: Handoff) -> dict[str, Any]:
        raise RequestError("kv_transfer_params.do_remote_decode", "this server is not a kv_producer")

    def claim(self, key: int, prompt: bytes, kv_transfer_params: Mapping[str, Any]) -> Handoff | None:
        raise RequestError("kv_transfer_params.do_remote_prefill", "this server is not a kv_consumer")

    def load(self, key: int, spans: Sequence[BlockSpan]) -> None:
        raise KeyError(key)

    def set_fingerprint(self, fingerprint: str) -> None:
        self._has_new_weights |= fingerprint != self._identity.model
        self._identity = msgspec.structs.replace(self._identity, model=fingerprint)
        self._call_soon(setattr, self._side, "identity", self._identity)

    def _transport(self) -> str:
        """Describe the transport for the log, such as "mooncake rdma (NICs by rank: ionic_0 ionic_1)"."""
        name = f"{self._identity.kv_connector} {self._identity.protocol}".strip()
        nics = " ".join(",".join(own) for own in self.info["ib_devices"]).strip()
        return f"{name} (NICs by rank: {nics})" if nics else name


class _PrefillConnector(_BaseConnector):
    def __init__(
        self, config: EngineConfig, info: WorkerInfo, ranks: list[RankEndpoint], replica: int
    ) -> None:
        super().__init__(config, info, ranks, replica)
        port = self._transfer.handshake_port
        listener = addresses.listen(config.host, port + replica if port else 0)
        self._host, self._port = addresses.advertised_host(listener), listener.getsockname()[1]
        self._engine_id, self._lease_s = secrets.token_hex(8), envs.PD_LEASE_S.get()
        self._side = self._producer = Producer(
            self._identity, self._engine_id, ranks, self._lease_s, self._transfer.checksum, self._events
        )
        self._server = run_in_background(serve(listener, self._producer.handle, DIALECT))
        self.info |= {"host": self._host, "handshake_port": self._port, "engine_id": self._engine_id}
        logger.info("serving KV over %s; decodes pair at %s:%d", self._transport(), self._host, self._port)

    def hold(self, key: int, prompt: bytes, spans: Sequence[BlockSpan], handoff: Handoff) -> dict[str, Any]:
        ticket = Ticket(
            **msgspec.structs.asdict(self._identity),
            remote_host=self._host,
            remote_handshake_port=self._port,
            remote_engine_id=self._engine_id,
            transfer_id=secrets.token_hex(16),
            lease_ms=min(math.ceil(self._lease_s * 1000), 2**52),
            prompt_sha256=tickets.digest(prompt),
            first_token_id=handoff.first_tokens[0].allowed.token,
            handoff=msgspec.msgpack.encode(handoff),
        )
        self._call_soon(
            self._producer.hold, ticket.transfer_id, HeldPrompt(key, count_ids(prompt), _copied(spans))
        )
        updated = {_UPDATED: True} if self._has_new_weights else {}
        # ATOM's router reads these two fields.
        placement = {"tp_size": self.info["tp_size"], "dp_rank": self.info["dp_rank"]}
        return tickets.issue(ticket) | updated | placement

    def cancel(self, key: int) -> None:
        self._call_soon(self._producer.cancel, key)

    def close(self) -> None:
        self._call_soon(self._server.close)
        self._call_soon(self._producer.close)


class _DecodeConnector(_BaseConnector):
    def __init__(
        self, config: EngineConfig, info: WorkerInfo, ranks: list[RankEndpoint], replica: int
    ) -> None:
        super().__init__(config, info, ranks, replica)
        self._vocab_size = info.vocab_size
        self._side = self._consumer = Consumer(self._identity, ranks, self._transfer.checksum, self._events)
        logger.info("receiving KV over %s", self._transport())

    def claim(self, key: int, prompt: bytes, kv_transfer_params: Mapping[str, Any]) -> Handoff | None:
        ticket = tickets.read(kv_transfer_params)
        either_updated = self._has_new_weights or kv_transfer_params.get(_UPDATED)
        if either_updated and ticket.model != self._identity.model:
            # A fleet's servers do not all change their weights at the same moment.
            logger.warning("transfer %s is of other weights, so decode computes it", ticket.transfer_id)
            self._decline(ticket)
            return None
        try:
            tickets.check_compatible(ticket, self._identity)
            handoff = tickets.read_handoff(ticket, self._vocab_size)
            if ticket.prompt_sha256 == tickets.digest(prompt):
                self._call_soon(self._consumer.claim, key, ticket)
                return handoff
        except RequestError:
            self._decline(ticket)
            raise
        logger.warning("transfer %s is of another prompt, so decode computes this one", ticket.transfer_id)
        self._decline(ticket)
        return None

    def load(self, key: int, spans: Sequence[BlockSpan]) -> None:
        self._call_soon(self._consumer.load, key, _copied(spans))

    def cancel(self, key: int) -> None:
        self._call_soon(self._consumer.cancel, key)

    def close(self) -> None:
        self._call_soon(self._consumer.close)

    def _decline(self, ticket: Ticket) -> None:
        self._call_soon(spawn, tickets.release(ticket))


def _copied(spans: Sequence[BlockSpan]) -> list[BlockSpan]:
    """The scheduler goes on changing its block tables while another thread reads these."""
    return [BlockSpan(span.start, list(span.blocks)) for span in spans]
