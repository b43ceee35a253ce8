"""A namespace is a digest of all, except the tokens, that decides a rank's bytes in one cache group.

The rank's number and the pool's size are left out, so ranks and servers that hold the same bytes share them.
Files outlive releases, so no name from this package is hashed. tests/offload/test_namespace.py pins it.
"""

import hashlib
import json

from atomlike.config import EngineConfig
from atomlike.kv_transfer.offload.tiers.header import FORMAT_VERSION
from atomlike.protocol.cache_spec import PoolLayout
from atomlike.protocol.executor import WorkerInfo

_VERSION = 1  # Raise this when the same layout comes to mean other bytes.


def namespace_of(config: EngineConfig, info: WorkerInfo, layout: PoolLayout) -> bytes:
    kind = layout.kind
    described = [
        # Without the format's version, releases that share a folder would delete each other's files.
        [_VERSION, FORMAT_VERSION],
        [info.fingerprint, info.weights_digest],
        [info.device, info.dtype, info.kv_cache_dtype, config.activation_dtype],
        [config.tensor_parallel_size, config.pipeline_parallel_size, config.enable_expert_parallel],
        [config.decode_context_parallel_size, layout.context_rank, layout.context_size],
        config.method if config.has_drafter else None,
        [config.block_size, kind.name, kind.window, kind.tokens_per_entry],
        [
            [p.layer, p.name, p.dtype, p.rows, p.first_head, p.heads, p.total_heads, p.width, p.for_drafter]
            for p in layout.parts
        ],
    ]
    return hashlib.sha256(json.dumps(described).encode()).digest()
