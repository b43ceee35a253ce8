"""Real connectors, endpoints and pools, with no model.

Each cached value is computed from its layer, position, head and prompt, so that a misplaced byte shows. Run
as a module, this is a prefill in a process of its own, for tests that kill or freeze one.
"""

import itertools
import json
import mmap
import os
import random
import select
import subprocess
import sys
import time
import weakref
import zlib
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
import torch

from atomlike.config import make_config
from atomlike.kv_transfer.pd.connector import open_connector
from atomlike.kv_transfer.pd.endpoint import Endpoint
from atomlike.protocol.kv_connector import FirstTokenPair, Handoff, Released
from atomlike.protocol.plan import Logprobs, SampledToken
from atomlike.protocol.token_ids import count_ids
from tests.kv_transfer.layouts import MIXED, Shape, cells, layouts_by_rank, spans_for
from tests.support.mooncake import need_mooncake
from tests.support.processes import ROOT, environment

HANDOFF = Handoff([FirstTokenPair(SampledToken(7, None), SampledToken(2, Logprobs(-0.1, [2], [-0.1])))])
BLOCKS = 256
OPEN = []  # closed after each test


def prompt_of(length, seed=0):
    return np.random.default_rng(seed).integers(100, size=length, dtype="<i4").tobytes()


def _values(layout, span, prompt):
    """The offset and the right value of each byte that a rank has of a prompt."""
    names, offsets, sizes = cells(layout, span, count_ids(prompt))
    cell = np.repeat(np.arange(len(names)), sizes)
    byte = np.arange(len(cell)) - (np.cumsum(sizes) - sizes)[cell]
    mixed = ((names[cell] ^ zlib.crc32(prompt)) * 1_000_003 + byte) * 0x2545F4914F6CDD1D
    return offsets[cell] + byte, (mixed >> 40).astype(np.uint8) | 1


class Side:
    """One engine's connector with all its ranks. `mapped=False` stands for pools that peers cannot map."""

    def __init__(self, role, connector="shm", shape=Shape(), model=MIXED, mapped=True, transfer=None, **info):  # noqa: B008
        if connector == "mooncake":
            need_mooncake()
        protocol = "rdma" if connector == "moriio" else "tcp"
        transfer = {"kv_role": role, "kv_connector": connector, "protocol": protocol, **(transfer or {})}
        config = make_config(model="rig", kv_transfer_config=transfer)
        usual = {"fingerprint": "abc", "dtype": "bfloat16", "kv_cache_dtype": "bfloat16", "device": "cpu"}
        info = SimpleNamespace(**{**usual, "vocab_size": 100, "mono": SimpleNamespace(enabled=True), **info})
        self.shape, self.layouts, self.memory = shape, [], []
        for layouts in layouts_by_rank(model, shape, BLOCKS):
            pools = [_pool(layout, mapped) for layout in layouts]
            self.layouts.append(tuple(layout for layout, _ in pools))
            self.memory.append(tuple(memory for _, memory in pools))
        ranks = enumerate(zip(self.layouts, self.memory, strict=True))
        self.endpoints = [Endpoint(config, rank, info, *own) for rank, own in ranks]
        self.connector = open_connector(config, info, [each.description for each in self.endpoints])
        OPEN.append(self)
        self.free = [set(range(BLOCKS)) for _ in self.layouts[0]]
        self.allocated, self.events = {}, []
        self._keys, self._random = itertools.count(), random.Random(0)

    def close(self):
        for part in (self.connector, *self.endpoints):
            part.close()

    def allocate(self, key, prompt, cached=0):
        spans = spans_for(self.layouts[0], self.shape, count_ids(prompt), self._random, cached, self.free)
        self.allocated[key] = spans
        return spans

    def _each_pool(self, spans, prompt):
        for layouts, memory in zip(self.layouts, self.memory, strict=True):
            for layout, pool, span in zip(layouts, memory, spans, strict=True):
                yield pool.view(-1).numpy(), *_values(layout, span, prompt)

    def hold(self, prompt):
        """Hold a prompt, and return its key and its ticket after a round trip through JSON."""
        key = next(self._keys)
        spans = self.allocate(key, prompt)
        for pool, offsets, values in self._each_pool(spans, prompt):
            pool[offsets] = values
        return key, json.loads(json.dumps(self.connector.hold(key, prompt, spans, HANDOFF)))

    def claim(self, prompt, ticket):
        key = next(self._keys)
        assert self.connector.claim(key, prompt, ticket) == HANDOFF
        return key

    def load(self, key, prompt, cached=0):
        spans = self.allocate(key, prompt, cached)
        self.connector.load(key, spans)
        return spans

    def has(self, spans, prompt):
        return all((pool[at] == values).all() for pool, at, values in self._each_pool(spans, prompt))

    def bytes_written(self):
        return sum(int(pool.count_nonzero()) for memory in self.memory for pool in memory)

    def pump(self, timeout=0.0):
        select.select([self.connector], [], [], timeout)
        events = self.connector.poll()
        self.events += events
        for event in events:
            if isinstance(event, Released):
                for free, span in zip(self.free, self.allocated.pop(event.key), strict=True):
                    free.update(span.blocks)
        return events

    def wait(self, key, kind=Released, timeout=60):
        """This key's events, once one of them is of `kind`."""
        deadline = time.monotonic() + timeout
        while not any(event.key == key and isinstance(event, kind) for event in self.events):
            if time.monotonic() > deadline:
                pytest.fail(f"no {kind.__name__} for {key}; saw {self.events}")
            self.pump(0.2)
        return [event for event in self.events if event.key == key]


def _pool(layout, mapped):
    nbytes = layout.blocks * layout.block_bytes
    if not (mapped and nbytes):
        return layout, torch.zeros(layout.blocks, layout.block_bytes, dtype=torch.uint8)
    descriptor = os.memfd_create("atomlike-test")
    os.ftruncate(descriptor, nbytes)
    memory = torch.frombuffer(mmap.mmap(descriptor, nbytes), dtype=torch.uint8).view(layout.blocks, -1)
    weakref.finalize(memory, os.close, descriptor)
    return msgspec.structs.replace(layout, shared_path=f"/proc/{os.getpid()}/fd/{descriptor}"), memory


class RemotePrefill:
    """A prefill `Side` in a process of its own."""

    def __init__(self, connector, env=None):
        if connector == "mooncake":
            need_mooncake()
        self.process = subprocess.Popen(
            [sys.executable, "-m", "tests.kv_transfer.rig", connector],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=ROOT,
            env=environment(env),
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()

    def hold(self, length):
        """The ticket for `prompt_of(length)`."""
        print(length, file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())


if __name__ == "__main__":
    prefill = Side("kv_producer", sys.argv[1])
    for line in sys.stdin:
        print(json.dumps(prefill.hold(prompt_of(int(line)))[1]), flush=True)
