"""Loads one rank's part of a checkpoint into a `Decoder`, one tensor at a time."""

import logging
from collections.abc import Iterable
from pathlib import Path

import torch
from rich.console import Console
from rich.markup import escape
from rich.progress import track

from atomlike.config import EngineConfig
from atomlike.layers.residual import PreNorm
from atomlike.models.decoder import Decoder, DecoderLayer
from atomlike.models.loader.build_feed_forwards import build_feed_forward
from atomlike.models.loader.build_mixers import build_mixer
from atomlike.models.loader.checkpoint import Checkpoint
from atomlike.models.loader.weight_reader import WeightReader
from atomlike.models.loader.weight_transforms import format_of, pad_rows, take_rows
from atomlike.models.shard import Shard, stage_layers
from atomlike.ops.ops import Ops
from atomlike.ops.weights import Weight

_EMBEDDING, _LM_HEAD = "model.embed_tokens", "lm_head"

logger = logging.getLogger(__name__)


def load_decoder(checkpoint: Checkpoint, config: EngineConfig, ops: Ops, shard: Shard) -> Decoder:
    """On the meta device the decoder has only shapes. Its tensors must exist, but they are not read."""
    spec = checkpoint.spec
    # The ranks share a terminal, so only the first one reports progress.
    verbose = ops.device.type != "meta" and shard.rank == 0 and shard.pp_rank == 0
    if verbose and spec.has_vision:
        logger.info("skipping the vision tower of %s: this server takes text only", spec.architecture)
    reader = WeightReader(checkpoint, ops, shard)
    layer_range = stage_layers(spec, shard.pp_size)[shard.pp_rank]
    is_first, is_last = layer_range.start == 0, layer_range.stop == len(spec.layers)
    # This is rounded up to the same size on every rank, so that logits can be all-gathered.
    local_vocab_size = -(-spec.vocab_size // shard.size)
    # The largest matrices load first, when their temporary copies add least to peak memory.
    embed_tokens, lm_head = _embedding_and_head(reader, local_vocab_size, is_first, is_last)
    indices: Iterable[int] = layer_range
    if verbose:
        label = f"Loading weights of {escape(Path(config.model).name)}"
        indices = track(layer_range, label, console=Console(stderr=True))
    layers = [_layer(reader, index) for index in indices]
    final_norm = None
    if is_last:  # The logits are linear in this norm's weight, so their scale is folded into it.
        final_norm = _pre_norm(reader, "model.norm", "model.output_attn_res", scale=spec.logit_scale)
    return Decoder(
        spec=spec,
        tp_group=shard.tp_group,
        layer_range=layer_range,
        layers=layers,
        rotaries=list(reader.rotaries.values()),
        vocab_start=shard.rank * local_vocab_size,
        embed_tokens=embed_tokens,
        final_norm=final_norm,
        lm_head=lm_head,
        bytes_by_use=dict(reader.bytes_by_use),
    )


def _layer(reader: WeightReader, index: int) -> DecoderLayer:
    spec, prefix = reader.spec.layers[index], f"model.layers.{index}"
    # The first layer can read only the embedding, so it has no weights for attention residuals.
    attn_res = f"{prefix}.self_attention_res" if index else None
    block_size = reader.spec.attn_res_block_size
    starts_block = block_size > 0 and index % block_size == 0
    return DecoderLayer(
        _pre_norm(reader, f"{prefix}.input_layernorm", attn_res, starts_block=starts_block),
        build_mixer(reader, spec.mixer, index, prefix),
        _pre_norm(reader, f"{prefix}.post_attention_layernorm", f"{prefix}.mlp_res"),
        build_feed_forward(reader, spec.feed_forward, prefix),
    )


def _pre_norm(
    reader: WeightReader, module: str, attn_res: str | None, *, starts_block: bool = False, scale: float = 1.0
) -> PreNorm:
    """`attn_res` begins the names of the two vectors whose product scores the attention residuals."""
    norm = reader.norm(module, reader.hidden_size, scale=scale)
    if attn_res is None or not reader.spec.attn_res_block_size:
        return PreNorm(norm, None, starts_block)
    norm_weight, query = (
        reader.source.tensor(f"{attn_res}_{name}.weight", (reader.hidden_size,)) for name in ("norm", "proj")
    )
    return PreNorm(norm, reader.place_float32(norm_weight.float() * query.float()), starts_block)


def _embedding_and_head(
    reader: WeightReader, local_vocab_size: int, is_first: bool, is_last: bool
) -> tuple[Weight | None, Weight | None]:
    """Returns this rank's rows of the embedding and of the LM head, or None on a stage that needs none."""
    spec, source, start = reader.spec, reader.source, reader.shard.rank * local_vocab_size
    tied = spec.tie_word_embeddings

    def open_local(module: str) -> Weight:
        whole = source.matrix(module, (spec.vocab_size, spec.hidden_size), unquantized=True)
        return take_rows(whole, slice(start, start + local_vocab_size))

    def load(module: str, *, as_head: bool) -> Weight:
        # A tied embedding is quantized on every stage, so that a pipeline computes what one process does.
        weight = reader.convert(open_local(module), unquantized=not as_head and not tied)
        return reader.place(pad_rows(weight, local_vocab_size), "dense" if as_head else "lookup")

    embedding = _LM_HEAD if tied and source.has(_LM_HEAD) and not source.has(_EMBEDDING) else _EMBEDDING
    shared = tied and is_last
    if shared and source.has(_LM_HEAD) and not _same_values(open_local(embedding), open_local(_LM_HEAD)):
        logger.warning("tie_word_embeddings is set, but lm_head differs from the embedding; using lm_head")
        shared = False
    lm_head = load(embedding if shared else _LM_HEAD, as_head=True) if is_last else None
    if not is_first:
        return None, lm_head
    return lm_head if shared else load(embedding, as_head=False), lm_head


def _same_values(one: Weight, other: Weight) -> bool:
    if format_of(one) != format_of(other) or one.scale is not None:
        return False
    return one.data.is_meta or torch.equal(one.data, other.data)
