"""One rank of a model with its real shapes and dummy weights, together with a decode batch to run on it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from msgspec import structs
from torch import Tensor

from atomlike import machine
from atomlike.config import EngineConfig
from atomlike.models.expansion import expansion_calls
from atomlike.models.loader.checkpoint import Checkpoint
from atomlike.models.loader.load import load_decoder
from atomlike.models.shard import Shard
from atomlike.ops.batch import AttentionMetadata, ForwardBatch
from atomlike.ops.calls import Call
from atomlike.ops.ops import Ops
from atomlike.ops.probes import make_attention_metadata, make_recurrent_metadata
from atomlike.ops.record import record
from atomlike.ops.shape_only import ShapeOnlyGroup
from atomlike.protocol.cache_spec import CacheGroup, CacheKind
from atomlike.worker.kv_pools import KVPools
from atomlike.worker.sizing import block_bytes

# The fields of EngineConfig that change a rank's shapes or dtypes.
SETTINGS = (
    "dtype", "kv_cache_dtype", "quantization", "online_quant_config", "block_size", "hf_overrides",
    "tensor_parallel_size", "decode_context_parallel_size", "enable_expert_parallel", "activation_dtype",
)  # fmt: skip
_MEMORY_PER_WEIGHT_BYTE = 6  # allows for the reference back end, which converts weights to float32
_CACHED_TOKENS = 20  # how many tokens each sequence of the batch has in the cache
_SERVING_POOL_BYTES = 16 << 30


@dataclass(frozen=True)
class _LoopbackGroup:
    """Rank 0 of a process group without peers. Its collectives use its own values for every rank."""

    size: int
    rank: int = 0
    peers: None = None

    def all_reduce(self, x: Tensor, out: Tensor) -> None:
        out.copy_(x)

    def all_gather(self, x: Tensor, out: Tensor) -> None:
        out.copy_(x.unsqueeze(1))

    def all_to_all(self, x: Tensor, out: Tensor) -> None:
        out.copy_(x)


def _decode_metadata(
    kind: CacheKind, rows: int, block_size: int, longest: int, device: torch.device
) -> tuple[AttentionMetadata, int]:
    """That of a decode step after `_CACHED_TOKENS` tokens, and the number of blocks that it needs."""
    ratio = kind.tokens_per_entry
    shape = ((_CACHED_TOKENS // ratio, 1),) * rows
    metadata, blocks = make_attention_metadata(shape, kind.block_entries(block_size), device)
    if (_CACHED_TOKENS + 1) % ratio:  # The rows complete no entry.
        no_slots = torch.full_like(metadata.slot_mapping, -1)
        metadata = replace(metadata, seq_lens=metadata.seq_lens - 1, slot_mapping=no_slots)
    # As in a worker's decode step, the bound on the sequence length is the model's maximum.
    return replace(metadata, max_seq_len=max(longest // ratio, metadata.max_seq_len)), blocks


class DummyModel:
    """On a real device it holds one layer of each kind, and on the meta device all layers."""

    def __init__(
        self, checkpoint: Checkpoint, config: EngineConfig, ops: Ops, kv_dtype: str, rows: int
    ) -> None:
        self.ops, self.rows, device = ops, rows, ops.device
        if device.type != "meta":
            spec = replace(checkpoint.spec, layers=tuple(dict.fromkeys(checkpoint.spec.layers)))
            checkpoint = replace(checkpoint, spec=spec)
        tp, dcp = config.tensor_parallel_size, config.decode_context_parallel_size
        group = partial(ShapeOnlyGroup, 0) if device.type == "meta" else _LoopbackGroup
        context = group(dcp) if dcp > 1 else None
        shard = Shard(group(tp), dcp_group=context, expert_parallel=config.enable_expert_parallel)
        if device.type == "cpu":  # Running out of host memory would kill the process, so check first.
            shapes = load_decoder(checkpoint, config, Ops(torch.device("meta"), ops.dtype, {}), shard)
            if _MEMORY_PER_WEIGHT_BYTE * shapes.weight_bytes > machine.free_memory():
                raise MemoryError(f"one layer of each kind takes {shapes.weight_bytes / 1e9:.1f} GB")
        self.decoder = load_decoder(checkpoint, structs.replace(config, model="a stand-in"), ops, shard)

        parts = self.decoder.cache_parts(config.block_size, kv_dtype)
        recurrent, recurrent_blocks = make_recurrent_metadata(((_CACHED_TOKENS, 1),) * rows, device)
        groups, attention = [], {}
        for kind, size in block_bytes(parts):
            blocks = recurrent_blocks
            if kind.name != "recurrent":
                longest = checkpoint.spec.max_position_embeddings
                attention[kind], blocks = _decode_metadata(kind, rows, config.block_size, longest, device)
            if device.type == "meta":  # Triton compiles other code for pools as large as a server's.
                blocks = max(blocks, _SERVING_POOL_BYTES // size)
            groups.append(
                CacheGroup(kind=kind, blocks=blocks, block_tokens=kind.block_tokens(config.block_size))
            )
        self.caches = KVPools(groups, parts, device).caches
        tokens = torch.arange(rows, dtype=torch.int32, device=device) % checkpoint.spec.vocab_size
        self.batch = ForwardBatch(tokens, torch.full_like(tokens, _CACHED_TOKENS), attention, recurrent)

    def decode(self, ops: Ops) -> Sequence[Tensor]:
        """Runs a decode step, and returns its logits."""
        return [self.decoder.logits(ops, *self.decoder.forward(ops, self.batch, self.caches))]

    def decode_calls(self) -> list[Call]:
        return record(self.ops, self.decode).calls

    def calls(self) -> list[Call]:
        """Returns a decode step's calls, and those that a prefill and the sampler add."""

        def prefill_and_sample(ops: Ops) -> Sequence[Tensor]:
            batch = replace(self.batch, logits_indices=self.batch.input_ids)
            logits = self.decoder.logits(ops, *self.decoder.forward(ops, batch, self.caches))
            settings = ops.empty(self.rows, 5, dtype=torch.float32)
            return [ops.sample(logits, settings), ops.log_sum_exp(logits)]

        return record(self.ops, prefill_and_sample).calls + expansion_calls(
            self.decoder, self.ops, self.caches
        )
