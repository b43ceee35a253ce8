"""Replay: a subscriber sends a sequence number, and gets the batches from that one on."""

import contextlib
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable

import zmq
from msgspec import msgpack

from atomlike.protocol.kv_events import (
    END_OF_REPLAY,
    SEQUENCE_BYTES,
    AllBlocksCleared,
    BlockRemoved,
    BlockStored,
    KVEvent,
    KVEventBatch,
    Medium,
)

StoredEvents = Callable[[Medium, int, list[int]], Iterable[KVEvent]]  # from a medium, a group and its hashes

_decode = msgpack.Decoder(KVEventBatch).decode


class ReplayBuffer:
    """The latest batches, and the blocks that the earlier ones left stored.

    A subscriber that asks for a batch which is no longer kept first gets a summary of those blocks. So a
    router that starts late still learns of all that a tier has held since long before.
    """

    def __init__(self, max_batches: int, replica: int, stored_events: StoredEvents) -> None:
        self._max_batches, self._replica, self._stored_events = max_batches, replica, stored_events
        self._lock = threading.Lock()
        self._payloads: deque[bytes] = deque()
        self._first = 0  # the sequence number of the first payload
        self._stored_before: defaultdict[tuple[Medium, int], set[int]] = defaultdict(set)

    def append(self, payload: bytes) -> None:
        with self._lock:
            self._payloads.append(payload)
            if len(self._payloads) > self._max_batches:
                self._first += 1
                for event in _decode(self._payloads.popleft()).events:
                    self._summarize(event)

    def since(self, start: int) -> list[tuple[int, bytes]]:
        """The numbered batches from `start` on. A summary has the number of the last batch that it covers."""
        with self._lock:
            num_wanted = min(self._first + len(self._payloads) - start, len(self._payloads))
            latest = list(self._payloads)[-num_wanted:] if num_wanted > 0 else []
            if start >= self._first:
                return list(enumerate(latest, start))
            first = self._first
            stored = {key: list(hashes) for key, hashes in self._stored_before.items()}
        events: list[KVEvent] = [AllBlocksCleared()]
        for (medium, group), hashes in stored.items():
            events += self._stored_events(medium, group, hashes)
        summary = msgpack.encode(KVEventBatch(time.time(), events, self._replica))
        return list(enumerate([summary, *latest], first - 1))

    def serve(self, sock: zmq.Socket, topic: bytes) -> None:
        """Answer the requests that come to a ROUTER socket, until its context is ended.

        After the empty frame, a batch has the frames of a live one, as it has had since vLLM 0.26.
        """
        with sock, contextlib.suppress(zmq.ContextTerminated):
            while True:
                client, *request = sock.recv_multipart()
                if len(request) != 2 or len(request[1]) != SEQUENCE_BYTES:
                    continue
                for number, payload in self.since(int.from_bytes(request[1])):
                    frames = [client, b"", topic, number.to_bytes(SEQUENCE_BYTES), payload]
                    sock.send_multipart(frames, copy=False)
                sock.send_multipart([client, b"", b"", END_OF_REPLAY, b""])

    def _summarize(self, event: KVEvent) -> None:
        if isinstance(event, BlockStored):
            self._stored_before[event.medium, event.group_idx or 0].update(event.block_hashes)
        elif isinstance(event, BlockRemoved):
            self._stored_before[event.medium, event.group_idx or 0].difference_update(event.block_hashes)
        else:
            self._stored_before.clear()
