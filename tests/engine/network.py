"""Connectors between two simulated workers, over a network that a test moves by hand."""

import itertools
import socket
import time

from atomlike.errors import RequestError
from atomlike.protocol.kv_connector import Landed, LoadFailed, Quarantined, Released
from tests.engine.simulation import entry_ends

GARBAGE = 12345


class End:
    def __init__(self, network, role):
        self.network, self.role = network, role
        self.worker = None  # the rig's
        self.events = []
        self.polls = 0
        self._bell, self._clapper = socket.socketpair()

    def post(self, *events):
        self.events += events
        self._clapper.send(b"\0")

    def poll(self):
        self.polls += 1
        events, self.events = self.events, []
        if events:
            self._bell.recv(4096)
        return events

    def fileno(self):
        return self._bell.fileno()

    def close(self):
        self._bell.close()
        self._clapper.close()

    def hold(self, key, prompt, spans, handoff):
        self.network.holds[key] = prompt, spans, handoff
        return {"do_remote_prefill": True, "hold": key}

    def claim(self, key, prompt, ticket):
        if "hold" not in ticket:
            raise RequestError("kv_transfer_params", "is not a ticket")
        held = self.network.holds.get(ticket["hold"])
        if held is None or held[0] != prompt:
            return None
        self.network.claims[key] = ticket["hold"]
        return held[2]

    def load(self, key, spans):
        self.network.loads[key] = spans
        self.network.scribble(key)

    def cancel(self, key):
        if self.role == "kv_producer":
            self.network.expire(key)
        elif key in self.network.claims and key not in self.network.loads:
            self.network.expire(self.network.claims.pop(key))


class Network:
    def __init__(self):
        self.producer, self.consumer = End(self, "kv_producer"), End(self, "kv_consumer")
        self.holds = {}  # by the producer's key
        self.claims = {}  # the consumer's key -> the producer's
        self.loads = {}  # until Released
        self.failed = set()

    def close(self):
        self.producer.close()
        self.consumer.close()

    def expire(self, hold):
        if self.holds.pop(hold, None):
            self.producer.post(Released(hold))

    def scribble(self, key):
        """What a writer may do to a load's blocks at any time before `Released`."""
        worker = self.consumer.worker
        for group, memory, span in zip(worker.info.groups, worker.memory, self.loads[key], strict=True):
            memory.update(dict.fromkeys(itertools.product(span.blocks, range(group.block_tokens)), GARBAGE))

    def land(self, key):
        if key in self.failed or self.claims[key] not in self.holds:
            self.fail(key)
            self.release(key)
            return
        prompt, sources, _ = self.holds[self.claims[key]]
        moved = 0
        for index, (source, target) in enumerate(zip(sources, self.loads[key], strict=True)):
            ours, theirs = self.consumer.worker, self.producer.worker
            recurrent = ours.info.groups[index].kind.name == "recurrent"
            assert source.start <= target.start
            stored = entry_ends(ours.info.groups[index], target.start, len(prompt) // 4)
            for position in [0] if recurrent else stored:
                value = theirs.memory[index][_slot(theirs, index, source, position)]
                ours.memory[index][_slot(ours, index, target, position)] = value
                moved += 1
        del self.loads[key]
        self.expire(self.claims.pop(key))
        self.consumer.post(Landed(key, time.monotonic()), Released(key, moved))

    def land_all(self):
        for key in list(self.loads):
            self.land(key)

    def fail(self, key, silently=False):
        if key not in self.failed:
            self.failed.add(key)
            self.consumer.post(LoadFailed(key, "the test said so"))
        if silently:
            self.consumer.post(Quarantined(key))

    def release(self, key):
        self.scribble(key)
        del self.loads[key]
        self.expire(self.claims.pop(key))
        self.consumer.post(Released(key))


def _slot(worker, group, span, position):
    size = worker.info.groups[group].block_tokens
    return span.blocks[position // size - span.start // size], position % size
