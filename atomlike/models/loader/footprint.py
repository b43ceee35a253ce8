"""What a rank would hold, from config.json alone: the real loader, run on shapes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from atomlike.config import EngineConfig
from atomlike.layers.attention import LatentAttention
from atomlike.models.loader.checkpoint import Checkpoint, resolve_dtype
from atomlike.models.loader.load import load_decoder
from atomlike.models.registry import read_spec, text_config
from atomlike.models.shard import Shard, check_layout
from atomlike.models.spec import MoESpec
from atomlike.ops.ops import Ops
from atomlike.protocol.cache_spec import CachePart

# Under DCP a rank attends for the heads of all ranks. It holds their partial results, which are no wider than
# their queries, three times during the all-to-all: as computed, as sent and as received.
_DCP_COPIES = 3


@dataclass(frozen=True, kw_only=True)
class Footprint:
    layers: range
    weight_bytes: int
    dense_bytes: int  # read by every step
    expert_bytes: int  # read only where chosen
    chosen_share: float  # of the experts, by one token
    cache_parts: list[CachePart]
    num_intermediate_tensors: int  # how many [rows, hidden] tensors come from the stage before
    dcp_features: int  # the most values for each row that attention under DCP holds at once

    def decode_bytes(self, rows: int = 1) -> int:
        """Weight bytes that a decode step is expected to read, if its rows choose experts at random."""
        return self.dense_bytes + round(self.expert_bytes * (1 - (1 - self.chosen_share) ** rows))


@dataclass(frozen=True)
class _Place:
    """A rank among others that do not exist."""

    rank: int
    size: int

    def all_reduce(self, x: Tensor, out: Tensor) -> None:
        raise RuntimeError("a footprint has no ranks to talk to")

    all_gather = all_to_all = all_reduce


def footprint(
    config_json: Mapping[str, Any], config: EngineConfig, kv_dtype: str, stage: int = 0, tp_rank: int = 0
) -> Footprint:
    """`kv_dtype` is a key of `caches.ITEM_BYTES`. Raises ConfigError for a layout that cannot work."""
    spec = read_spec(text_config(config_json, config.hf_overrides))
    check_layout(spec, config)
    checkpoint = Checkpoint(spec=spec, dtype=resolve_dtype(spec, config), quantization=config.quantization)
    tp = _Place(tp_rank, config.tensor_parallel_size)
    shard = Shard(tp, stage, config.pipeline_parallel_size, expert_parallel=config.enable_expert_parallel)
    ops = Ops(torch.device("meta"), getattr(torch, checkpoint.dtype), {})
    decoder = load_decoder(checkpoint, config, ops, shard)
    sparse = [layer.feed_forward for layer in spec.layers if isinstance(layer.feed_forward, MoESpec)]
    latent = [layer.mixer for layer in decoder.layers if isinstance(layer.mixer, LatentAttention)]
    query_features = max(
        (each.heads.count * (each.into_latent.n + each.rope_width) for each in latent), default=0
    )
    dcp = config.decode_context_parallel_size
    return Footprint(
        layers=decoder.span,
        weight_bytes=decoder.weight_bytes,
        dense_bytes=decoder.bytes_by_use.get("dense", 0),
        expert_bytes=decoder.bytes_by_use.get("experts", 0),
        chosen_share=sparse[0].top_k / sparse[0].experts if sparse else 0.0,
        cache_parts=decoder.cache_parts(config.block_size, kv_dtype),
        num_intermediate_tensors=decoder.num_intermediate_tensors,
        dcp_features=_DCP_COPIES * dcp * query_features if dcp > 1 else 0,
    )
