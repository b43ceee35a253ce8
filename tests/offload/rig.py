"""A real block store with real rank endpoints in this process, over pools of random bytes."""

import hashlib
import itertools
import select

import msgspec
import numpy as np
import torch

from atomlike.config import EngineConfig, KVOffloadConfig
from atomlike.kv_transfer.offload.connector import open_block_store
from atomlike.kv_transfer.offload.endpoint import OffloadEndpoint
from atomlike.kv_transfer.offload.tiers import BlockKey
from atomlike.kv_transfer.offload.tiers.registry import open_tiers
from atomlike.protocol.block_store import Done, HashedBlocks
from atomlike.protocol.executor import MonoInfo, WorkerInfo
from atomlike.protocol.metrics import SharedStats
from tests.kv_transfer.layouts import Shape, attention, layouts_by_rank

GIB = 1 << 30
DENSE = [attention()] * 2
DENSE_BYTES = 4096  # of a block on one rank
INFO = WorkerInfo(
    architecture="made up",
    fingerprint="f",
    weights_digest="w",
    device="cpu",
    dtype="bfloat16",
    kv_cache_dtype="bfloat16",
    threads=1,
    vocab_size=9,
    eos_token_ids=(),
    max_model_len=99,
    max_num_batched_tokens=99,
    max_num_seqs=1,
    groups=(),
    depth=1,
    async_scheduling=False,
    ops={},
    mono=MonoInfo(enabled=False),
)


def hash_of(number):
    return hashlib.sha256(b"%d" % number).digest()


def key_of(number, namespace=b"n"):
    return BlockKey(namespace * 32, hash_of(number))


def block_of(number, nbytes=1000):
    return np.random.default_rng(number).integers(0, 256, nbytes, np.uint8)


def block_files(folder):
    return sorted(folder.rglob("*.kv"))


class Replica:
    """Blocks are named by numbers. Each method acts on every cache group."""

    def __init__(self, model=DENSE, shape=Shape(), blocks=32, tiers=None, **settings):  # noqa: B008
        """`tiers` has each rank's tiers, in place of those that the settings name."""
        self.config = EngineConfig(
            model="",
            tensor_parallel_size=shape.tp,
            pipeline_parallel_size=shape.pp,
            decode_context_parallel_size=shape.dcp,
            kv_offload_config=msgspec.convert(settings, KVOffloadConfig),
        )
        self.layouts = layouts_by_rank(model, shape, blocks)
        self.pools = [[random_pool(layout) for layout in own] for own in self.layouts]
        tiers = tiers or [open_tiers(self.config) for _ in self.layouts]
        self.endpoints = list(map(OffloadEndpoint, tiers, self.layouts, self.pools))
        self.stats = SharedStats()
        descriptions = [endpoint.description for endpoint in self.endpoints]
        self.store = open_block_store(self.config, INFO, descriptions, self.stats)
        self.groups = range(len(self.layouts[0]))
        self._keys, self._done, self._index = itertools.count(), {}, set()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.store.close()

    def start(self, action, numbers, blocks=None):
        """A block is at the place of its number in the pools, unless `blocks` says otherwise."""
        key, hashes = next(self._keys), list(map(hash_of, numbers))
        each = hashes if action == "match" else HashedBlocks(hashes, list(blocks or numbers))
        getattr(self.store, action)(key, [each for _ in self.groups])
        return key

    def wait(self, key):
        """Returns the job's error."""
        while key not in self._done:
            assert select.select([self.store], [], [], 60)[0], "no answer came"
            self._poll()
        return self._done[key].error

    def save(self, numbers, blocks=None):
        assert self.wait(self.start("save", numbers, blocks)) is None

    def load(self, numbers, blocks=None):
        return self.wait(self.start("load", numbers, blocks))

    def match(self, numbers):
        assert self.wait(self.start("match", numbers)) is None

    def held(self, tier, among=range(64)):
        """The blocks that the events so far have put into a tier, in every group."""
        self._poll()
        return [n for n in among if all((tier, group, hash_of(n)) in self._index for group in self.groups)]

    def metric(self, slots, tier):
        return self.stats.values[slots[tier]]

    def contents(self, blocks):
        """The bytes of every part of these blocks, on every rank."""
        return [
            pool[list(blocks), offset : offset + part.nbytes].numpy().tobytes()
            for layouts, pools in zip(self.layouts, self.pools, strict=True)
            for layout, pool in zip(layouts, pools, strict=True)
            for part, offset in zip(layout.parts, layout.offsets, strict=True)
        ]

    def _poll(self):
        for event in self.store.poll():
            if isinstance(event, Done):
                assert event.key not in self._done
                self._done[event.key] = event
            else:
                self._index |= {(event.tier, event.group, each) for each in event.stored}
                self._index -= {(event.tier, event.group, each) for each in event.removed}


def random_pool(layout):
    return torch.randint(0, 256, (layout.blocks, layout.block_bytes), dtype=torch.uint8)
