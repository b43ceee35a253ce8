"""Works out a rank's memory from config.json alone, by running the real loader on the meta device."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from atomlike import envs
from atomlike.config import EngineConfig
from atomlike.layers.compressed_attention import TAILS
from atomlike.layers.latent_attention import LatentAttention
from atomlike.models.decoder import Decoder
from atomlike.models.expansion import expansion_bytes
from atomlike.models.loader.checkpoint import dummy_checkpoint, make_drafter
from atomlike.models.loader.load import load_decoder
from atomlike.models.loader.load_drafter import LoadedDrafter, load_drafter
from atomlike.models.shard import Shard
from atomlike.models.spec import (
    AttentionSpec,
    CompressedAttentionSpec,
    IndexedAttentionSpec,
    MixerSpec,
    MoESpec,
)
from atomlike.ops.ops import Ops
from atomlike.ops.shape_only import ShapeOnlyGroup
from atomlike.protocol.cache_spec import INDEX_KEY, CachePart

# Under DCP a rank attends for the heads of all ranks. It holds their partial results, which are no wider than
# their queries, three times during the all-to-all: as computed, as sent and as received.
_DCP_COPIES = 3


@dataclass(frozen=True, kw_only=True)
class RankFootprint:
    layers: range
    weight_bytes: int
    drafter_bytes: int  # the part of `weight_bytes` that only a drafter needs
    dense_bytes: int  # the weights that every step reads
    expert_bytes: int  # the routed experts, which are read only when a token chooses them
    active_expert_fraction: float  # top_k / num_experts
    cache_parts: list[CachePart]
    # For the target model's parts: the most tokens whose share of the part a decode step reads.
    tokens_read: Mapping[CachePart, int]
    record_features: int  # how many values ReplaySSM would keep for a token
    received_bytes: int  # what comes from the previous stage for each token
    dcp_features: int  # how many values per token attention holds at its peak under DCP
    expansion_bytes: Callable[[int], int]  # the scratch memory of MLA prefill on a GPU, by a step's tokens

    def decode_bytes(self, num_tokens: int = 1) -> int:
        """Returns the weight bytes that a decode step is expected to read, if tokens route at random."""
        fraction_read = 1 - (1 - self.active_expert_fraction) ** num_tokens
        return self.dense_bytes + round(self.expert_bytes * fraction_read)


def load_shapes(
    config_json: Mapping[str, Any],
    config: EngineConfig,
    ops: Ops,
    stage: int,
    tp_rank: int,
    draft_config_json: Mapping[str, Any] | None,
) -> tuple[Decoder, LoadedDrafter | None, Shard]:
    """Loads a rank with `ops` of the meta device. If there is a drafter, the decoder has its taps."""
    checkpoint, dcp = dummy_checkpoint(config_json, config), config.decode_context_parallel_size
    maps_peers = envs.PEER_MEMORY.get()
    shard = Shard(
        tp_group=ShapeOnlyGroup(tp_rank, config.tensor_parallel_size, maps_peers),
        pp_rank=stage,
        pp_size=config.pipeline_parallel_size,
        dcp_group=ShapeOnlyGroup(tp_rank % dcp, dcp, maps_peers) if dcp > 1 else None,
        expert_parallel=config.enable_expert_parallel,
    )
    decoder = load_decoder(checkpoint, config, ops, shard)
    if stored := make_drafter(config, checkpoint, draft_config_json, None):
        drafter = load_drafter(stored, decoder, config, ops, shard)
        return drafter.target, drafter, shard
    return decoder, None, shard


def footprint(
    config_json: Mapping[str, Any],
    config: EngineConfig,
    kv_dtype: str,
    stage: int = 0,
    tp_rank: int = 0,
    draft_config_json: Mapping[str, Any] | None = None,
) -> RankFootprint:
    """`kv_dtype` is a key of `cache_spec.ITEM_BYTES`. Raises ConfigError for a layout that cannot work."""
    checkpoint = dummy_checkpoint(config_json, config)
    ops = Ops(torch.device("meta"), getattr(torch, checkpoint.dtype), {})
    decoder, drafter, _ = load_shapes(config_json, config, ops, stage, tp_rank, draft_config_json)
    cache_parts = decoder.cache_parts(config.block_size, kv_dtype)
    tokens_read = {part: _tokens_read(part, checkpoint.spec.layers[part.layer].mixer) for part in cache_parts}
    cache_parts += drafter.cache_parts(config.block_size, kv_dtype) if drafter else []
    drafter_bytes = drafter.weight_bytes if drafter else 0
    sparse = [
        layer.feed_forward for layer in checkpoint.spec.layers if isinstance(layer.feed_forward, MoESpec)
    ]
    latent = [layer.mixer for layer in decoder.layers if isinstance(layer.mixer, LatentAttention)]
    query_features = max((mixer.heads.count * mixer.cache_dim for mixer in latent), default=0)
    dcp = config.decode_context_parallel_size
    return RankFootprint(
        layers=decoder.layer_range,
        weight_bytes=decoder.weight_bytes + drafter_bytes,
        drafter_bytes=drafter_bytes,
        dense_bytes=decoder.bytes_by_use.get("dense", 0),
        expert_bytes=decoder.bytes_by_use.get("experts", 0),
        active_expert_fraction=sparse[0].top_k / sparse[0].num_experts if sparse else 0.0,
        cache_parts=cache_parts,
        tokens_read=tokens_read,
        record_features=sum(decoder.record_widths().values()),
        received_bytes=sum(tensor.nbytes for tensor in decoder.empty_inputs(ops, 1)),
        dcp_features=_DCP_COPIES * dcp * query_features if dcp > 1 else 0,
        expansion_bytes=partial(
            expansion_bytes,
            decoder,
            max_model_len=config.max_model_len or checkpoint.spec.max_position_embeddings,
            itemsize=ops.dtype.itemsize,
            kv_dtype=kv_dtype,
        ),
    )


def _tokens_read(part: CachePart, mixer: MixerSpec) -> int:
    """A sparse layer reads all its index keys, and only what they select of its other paged caches."""
    if part.name.endswith(TAILS):
        return 1  # on average, because each token's values and gates are pooled once
    if part.kind.name == "paged" and part.name != INDEX_KEY:
        if isinstance(mixer, IndexedAttentionSpec | CompressedAttentionSpec) and mixer.index_topk:
            return mixer.index_topk * part.kind.tokens_per_entry
        if isinstance(mixer, AttentionSpec) and (selection := mixer.block_selection):
            return selection.top_k * selection.span
    return sys.maxsize
