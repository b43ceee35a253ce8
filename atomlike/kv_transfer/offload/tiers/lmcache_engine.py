"""LMCache's engine as a store of chunks of any size, through the two interfaces that it lets a caller supply.

The engine sizes a chunk by its number of tokens. So a "token" here is 4 KiB, and a chunk is given as a list
that repeats the chunk's name once for each. The token database takes that name as the key, and hashes
nothing. This has run only on a CPU.
"""

import contextlib
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from lmcache.utils import CacheEngineKey
from lmcache.v1.cache_engine import LMCacheEngine
from lmcache.v1.gpu_connector.gpu_connectors import GPUConnectorInterface
from lmcache.v1.metadata import LMCacheMetadata
from lmcache.v1.token_database import TokenDatabase

from atomlike.kv_transfer.offload.tiers import BlockKey, Buffer
from atomlike.kv_transfer.offload.tiers.header import FORMAT_VERSION

_TOKEN_BYTES = 4096  # LMCache aligns its chunks to this anyway.
_MODEL_NAME = f"atomlike-{FORMAT_VERSION}"
_MEMORY = "LocalCPUBackend"
_LOOKUP_ID = "atomlike"


def _name(key: BlockKey) -> int:
    return int.from_bytes(hashlib.sha256(key.namespace + key.block_hash).digest())


def _engine_key(name: int) -> Any:
    return CacheEngineKey(_MODEL_NAME, world_size=1, worker_id=0, chunk_hash=name, dtype=torch.uint8)


def _tokens_for(nbytes: int) -> int:
    return -(-nbytes // _TOKEN_BYTES)


class _NamedChunks(TokenDatabase):
    def __init__(self) -> None:
        """The base class would only choose a hash function."""

    def process_tokens(self, tokens: list[int], *_: Any, **__: Any) -> Iterator[tuple[int, int, Any]]:
        yield 0, len(tokens), _engine_key(tokens[0])


class _HostConnector(GPUConnectorInterface):
    """What LMCache takes for the GPU's memory is a header and a block, which the caller passes."""

    def from_gpu(self, memory_obj: Any, start: int, end: int, *, parts: Sequence[Buffer], **_: Any) -> None:
        free = memory_obj.tensor.numpy().reshape(-1)
        for part in parts:
            free[: len(part)], free = part, free[len(part) :]
        free[:] = 0

    def to_gpu(self, memory_obj: Any, start: int, end: int, *, parts: Sequence[Buffer], **_: Any) -> None:
        unread = memory_obj.tensor.numpy().reshape(-1)
        if len(unread) == (end - start) * _TOKEN_BYTES:  # Otherwise the header will not match.
            for part in parts:
                part[:], unread = unread[: len(part)], unread[len(part) :]

    def batched_from_gpu(self, memory_objs: Any, starts: list[int], ends: list[int], **kwargs: Any) -> None:
        self.from_gpu(memory_objs[0], starts[0], ends[0], **kwargs)

    def batched_to_gpu(self, memory_objs: Any, starts: list[int], ends: list[int], **kwargs: Any) -> None:
        self.to_gpu(memory_objs[0], starts[0], ends[0], **kwargs)

    def get_shape(self, num_tokens: int) -> torch.Size:
        return torch.Size((1, 1, num_tokens, _TOKEN_BYTES))


class ChunkStore:
    def __init__(self, settings: Any) -> None:
        # To LMCache every rank is a lone worker. A block's namespace already tells the ranks apart.
        self._metadata = LMCacheMetadata(
            model_name=_MODEL_NAME,
            world_size=1,
            local_world_size=1,
            worker_id=0,
            local_worker_id=0,
            kv_dtype=torch.uint8,
            kv_shape=(1, 1, settings.chunk_size, 1, _TOKEN_BYTES),  # layers, K and V, tokens, heads, width
            role="worker",
            chunk_size=settings.chunk_size,
        )
        self._engine = LMCacheEngine(settings, self._metadata, _NamedChunks(), _HostConnector(), None, None)
        self._engine.post_init()
        self._storage, self._stats = self._engine.storage_manager, self._engine.stats_monitor

    @property
    def used_bytes(self) -> int:
        return int(self._stats.local_cache_usage_bytes + self._stats.local_storage_usage_bytes)

    def contains(self, key: BlockKey) -> bool:
        """Only a look-up that pins a chunk marks it as recently used."""
        found = self._engine.lookup([_name(key)], lookup_id=_LOOKUP_ID, pin=True)
        self._engine.lookup_unpin(_LOOKUP_ID)
        self._stats.get_stats_and_clear()  # It keeps a record of every call until this is called.
        return bool(found)

    def is_in_memory(self, key: BlockKey) -> bool:
        return bool(self._storage.contains(_engine_key(_name(key)), [_MEMORY]))

    def is_being_written(self, key: BlockKey) -> bool:
        engine_key = _engine_key(_name(key))
        return any(each.exists_in_put_tasks(engine_key) for each in self._storage.storage_backends.values())

    def is_settled(self, key: BlockKey) -> bool:
        """Whether `contains` can tell yet how a write has ended."""
        return self.is_in_memory(key) or not self.is_being_written(key)

    def make_room(self, nbytes: int) -> bool:
        """Evict until a chunk of this size fits in memory, and return whether it does."""
        shapes = self._metadata.get_shapes(_tokens_for(nbytes))
        room = self._storage.allocate(shapes, self._metadata.get_dtypes(), busy_loop=False)
        if room is not None:
            room.ref_count_down()
        return room is not None

    def write(self, key: BlockKey, *parts: Buffer) -> None:
        self._engine.store([_name(key)] * _tokens_for(sum(map(len, parts))), parts=parts)

    def read(self, key: BlockKey, *parts: Buffer) -> bool:
        tokens = [_name(key)] * _tokens_for(sum(map(len, parts)))
        try:
            return bool(self._engine.retrieve(tokens, parts=parts).all())
        except (KeyError, OSError):  # The disk tier raises KeyError for a file that is gone.
            return False

    def remove(self, key: BlockKey) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._engine.clear([_name(key)])

    def close(self) -> None:
        self._engine.close()
