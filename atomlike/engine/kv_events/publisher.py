"""Encodes one replica's KV events and sends them, away from the step loop."""

import itertools
import logging
import queue
import threading
import time
from collections.abc import Iterator, Sequence

import zmq
from msgspec import msgpack

from atomlike.config import KVEventsConfig
from atomlike.engine.kv_events import sockets
from atomlike.engine.kv_events.recorder import Change, EventRecorder, main_group, salt_digest
from atomlike.engine.kv_events.replay import ReplayBuffer
from atomlike.protocol.cache_spec import CacheGroup
from atomlike.protocol.kv_events import (
    MAX_HASHES_PER_EVENT,
    SEQUENCE_BYTES,
    AllBlocksCleared,
    BlockHashing,
    BlockRemoved,
    BlockStored,
    KVEvent,
    KVEventBatch,
    KVEventSource,
    Medium,
    PublishedGroup,
    short_hashes,
    wire_hashes,
)
from atomlike.protocol.token_ids import unpack_ids

_VLLM_KINDS = {"paged": "full_attention", "windowed": "sliding_window", "recurrent": "mamba"}
_NO_SALT = salt_digest("")
_LINGER_MS = 200  # at shutdown, for the last batches to leave
_MAX_INCOMING_BYTES = 1 << 16  # a peer sends only a topic or a sequence number

logger = logging.getLogger("atomlike.engine")


class EventPublisher:
    def __init__(self, config: KVEventsConfig, replica: int) -> None:
        """Opens the sockets, or raises ConfigError. Nothing is sent before `start`."""
        self._config, self._replica = config, replica
        self._topic = config.topic.encode()
        self._groups: Sequence[CacheGroup] = ()
        self._queue: queue.SimpleQueue[list[Change] | None] = queue.SimpleQueue()
        self._sender: threading.Thread | None = None
        self._context = zmq.Context()
        self._context.setsockopt(zmq.MAXMSGSIZE, _MAX_INCOMING_BYTES)
        self._context.setsockopt(zmq.LINGER, _LINGER_MS)
        self._is_bound = config.bind or sockets.should_bind(config.endpoint)
        self._replay_socket: zmq.Socket | None = None
        self._replay_endpoint: str | None = None
        try:
            self._socket = self._context.socket(zmq.PUB)
            self._socket.sndhwm = config.hwm
            self._endpoint = sockets.attach(
                self._socket, "endpoint", config.endpoint, replica, bind=self._is_bound
            )
            if config.replay_endpoint is not None:
                self._replay_socket = self._context.socket(zmq.ROUTER)
                # A ROUTER drops what exceeds this, so it has room for two whole replays.
                self._replay_socket.sndhwm = min(2 * (config.buffer_steps + 2), 2**31 - 1)
                self._replay_endpoint = sockets.attach(
                    self._replay_socket, "replay_endpoint", config.replay_endpoint, replica, bind=True
                )
        except BaseException:
            self.close()
            raise

    def start(self, groups: Sequence[CacheGroup], with_tiers: bool = True) -> EventRecorder:
        """Begin with `AllBlocksCleared`, and return the observer whose changes are published after it.

        The weights load between opening and starting. Subscribers of an earlier server at the same endpoint
        reconnect meanwhile, so they hear that its blocks are gone.
        """
        self._groups = groups
        buffer = None
        if self._replay_socket is not None:
            buffer = ReplayBuffer(self._config.buffer_steps, self._replica, self._without_tokens)
            threading.Thread(
                target=buffer.serve, args=(self._replay_socket, self._topic), name="kv-replay", daemon=True
            ).start()
        self._sender = threading.Thread(target=self._send_all, args=(buffer,), name="kv-events", daemon=True)
        self._sender.start()
        replay = f", with replay at {self._replay_endpoint}" if self._replay_endpoint else ""
        logger.info("publishing KV events %s %s%s", "at" if self._is_bound else "to", self._endpoint, replay)
        return EventRecorder(groups, self._offer, with_tiers)

    def source(self, hashing: BlockHashing) -> KVEventSource:
        return KVEventSource(
            endpoint=self._endpoint,
            is_bound=self._is_bound,
            replay_endpoint=self._replay_endpoint,
            topic=self._config.topic,
            hashing=hashing,
            groups=tuple(PublishedGroup(group.kind, group.block_tokens) for group in self._groups),
        )

    def close(self) -> None:
        if self._sender is None:
            self._context.destroy()
        else:  # each thread closes its own socket
            self._queue.put(None)
            self._sender.join()
            self._context.term()

    def _offer(self, changes: list[Change]) -> bool:
        if has_room := self._queue.qsize() < self._config.max_queue_size:
            self._queue.put(changes)
        return has_room

    def _send_all(self, buffer: ReplayBuffer | None) -> None:
        events: list[KVEvent] = [AllBlocksCleared()]
        with self._socket:
            for number in itertools.count():
                payload = msgpack.encode(KVEventBatch(time.time(), events, self._replica))
                if buffer:  # first, so that a batch which a subscriber has seen can always be replayed
                    buffer.append(payload)
                # A PUB socket never waits. It drops the batches of a subscriber that is `hwm` behind.
                self._socket.send_multipart([self._topic, number.to_bytes(SEQUENCE_BYTES), payload])
                if (changes := self._queue.get()) is None:
                    return
                events = [event for change in changes for event in self._events(change)]

    def _events(self, change: Change) -> Iterator[KVEvent]:
        medium, group = change.medium, change.group
        hashes = wire_hashes(short_hashes(change.hashes), group)
        if change.packed_ids:
            event = self._stored(medium, group, hashes)
            event.token_ids = unpack_ids(change.packed_ids).tolist()
            if not change.starts_prompt:
                [event.parent_block_hash] = wire_hashes(short_hashes([change.parent]), group)
            elif change.parent != _NO_SALT:
                event.extra_keys = [[change.parent], *[None] * (len(hashes) - 1)]
            yield event
        elif change.is_stored:
            yield from self._without_tokens(medium, group, hashes)
        else:
            yield from (BlockRemoved(part, medium, group) for part in _parts(hashes))

    def _without_tokens(self, medium: Medium, group: int, hashes: list[int]) -> Iterator[BlockStored]:
        return (self._stored(medium, group, part) for part in _parts(hashes))

    def _stored(self, medium: Medium, index: int, hashes: list[int]) -> BlockStored:
        group = self._groups[index]
        # Dynamo indexes every group of full attention, and skips a later group of no known kind.
        is_second_paged = group.kind.name == "paged" and index != main_group(self._groups)
        return BlockStored(
            block_hashes=hashes,
            parent_block_hash=None,
            token_ids=[],
            block_size=group.block_tokens,
            lora_id=None,
            medium=medium,
            lora_name=None,
            group_idx=index,
            kv_cache_spec_kind=None if is_second_paged else _VLLM_KINDS[group.kind.name],
            kv_cache_spec_sliding_window=group.kind.window or None,
        )


def _parts(hashes: list[int]) -> Iterator[list[int]]:
    return (hashes[i : i + MAX_HASHES_PER_EVENT] for i in range(0, len(hashes), MAX_HASHES_PER_EVENT))
