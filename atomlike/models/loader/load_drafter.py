"""Loads one rank's part of a drafter: the taps of its pipeline stage and, on the last stage, all the rest."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from msgspec import structs
from torch import Tensor

from atomlike.config import EngineConfig
from atomlike.errors import ConfigError
from atomlike.layers.residual import PreNorm
from atomlike.models.decoder import Decoder, DecoderLayer, Tap
from atomlike.models.drafter import MTP, Drafter, DSpark, Eagle3, MultiStreamMTP
from atomlike.models.drafter_spec import DrafterSpec, blaming_drafter
from atomlike.models.loader.build_feed_forwards import build_feed_forward
from atomlike.models.loader.build_hyper_connections import with_connection
from atomlike.models.loader.build_mixers import build_draft_attention
from atomlike.models.loader.checkpoint import Checkpoint, DrafterCheckpoint
from atomlike.models.loader.load import EMBEDDING, LM_HEAD, load_vocabulary, local_vocab_size
from atomlike.models.loader.mapped_tensors import MappedTensors
from atomlike.models.loader.weight_reader import WeightReader
from atomlike.models.shard import Shard
from atomlike.ops.ops import Ops
from atomlike.ops.weights import Weight
from atomlike.protocol.cache_spec import CachePart


@dataclass(frozen=True)
class LoadedDrafter:
    target: Decoder  # the target's decoder again, with this stage's taps
    model: Drafter | None  # only on the last stage
    weights: Sequence[Weight | Tensor]  # all that the target does not own
    weight_bytes: int

    def cache_parts(self, block_size: int, kv_dtype: str) -> list[CachePart]:
        parts = self.model.decoder.cache_parts(block_size, kv_dtype) if self.model else []
        return [structs.replace(part, for_drafter=True) for part in parts]


def load_drafter(
    stored: DrafterCheckpoint, target: Decoder, config: EngineConfig, ops: Ops, shard: Shard
) -> LoadedDrafter:
    readers = WeightReader(stored.weights, ops, shard), WeightReader(stored.target, ops, shard)
    with blaming_drafter(config):
        tapped = replace(
            target,
            taps=_taps(readers[0], stored.spec, target),
            receives_features=shard.pp_rank > 0 and min(stored.spec.taps) < target.layer_range.start,
        )
        model = None if target.final_norm is None else _drafter(*readers, stored, target)
    weights = [weight for reader in readers for weight, _ in reader.take_placed()]
    return LoadedDrafter(tapped, model, weights, sum(reader.bytes_by_use.total() for reader in readers))


def _taps(reader: WeightReader, spec: DrafterSpec, target: Decoder) -> dict[int, list[Tap]]:
    taps: dict[int, list[Tap]] = defaultdict(list)
    size, layers, depth = reader.hidden_size, target.layer_range, len(target.spec.layers)
    for index, layer in enumerate(spec.taps):
        if min(max(layer, 0), depth - 1) not in layers:
            continue
        if spec.method == "mtp":
            taps[layer].append(Tap())
            continue
        whole = reader.open(spec.names.projection, size, len(spec.taps) * size, unquantized=True)
        norm = reader.norm(f"fc_norm.{index}", size) if spec.normalizes_taps else None
        taps[layer].append(Tap(norm, reader.row_parallel(whole, slice(index * size, (index + 1) * size))))
    return dict(taps)


def _drafter(
    reader: WeightReader, target_reader: WeightReader, stored: DrafterCheckpoint, target: Decoder
) -> Drafter:
    spec, size = stored.spec, reader.hidden_size
    vocab_size, names = target.spec.vocab_size, spec.names
    if spec.has_embedding:
        embed_tokens = load_vocabulary(reader, EMBEDDING, vocab_size, "lookup", unquantized=True)
    else:
        embed_tokens = _target_embedding(target_reader, target)
    in_layer = f"{names.layer.format(0)}." if spec.method == "eagle3" else ""
    common: dict[str, Any] = {
        "spec": spec,
        "decoder": _decoder(reader, spec, target),
        "embed_tokens": embed_tokens,
        "vocab_start": target.vocab_start,
        "hidden_norm": reader.norm(in_layer + names.hidden_norm, size),
        "target_ids": _target_ids(stored.weights, vocab_size).to(reader.ops.device),
    }
    if spec.method == "eagle3":
        return Eagle3(**common)
    if spec.decoder.hyper_connections:
        return MultiStreamMTP(
            **common,
            embedding_norm=reader.norm(names.embedding_norm, size),
            embedding_projection=reader.linear(reader.open(names.embedding_projection, size, size)),
            stream_projection=reader.linear(reader.open(names.projection, size, size)),
        )
    if spec.method == "mtp":
        return MTP(
            **common,
            embedding_norm=reader.norm(names.embedding_norm, size),
            projection=reader.linear(reader.open(names.projection, size, 2 * size, unquantized=True)),
        )
    markov_embedding = markov_head = confidence_head = None
    if spec.markov_rank:
        first, second = (
            reader.open(f"markov_head.markov_w{index}", vocab_size, spec.markov_rank, unquantized=True)
            for index in (1, 2)
        )
        markov_embedding = reader.place(reader.convert(first, unquantized=True).weight, "lookup")
        markov_head = reader.linear(second)
    if spec.has_confidence_head:
        width = size + spec.markov_rank * spec.confidence_with_markov
        confidence_head = reader.router(reader.open("confidence_head.proj", 1, width, True, unquantized=True))
    return DSpark(
        **common, markov_embedding=markov_embedding, markov_head=markov_head, confidence_head=confidence_head
    )


def _target_embedding(reader: WeightReader, target: Decoder) -> Weight:
    """The last stage of a pipeline lacks the embedding, unless the head is the same matrix."""
    held = target.embed_tokens or (target.lm_head if target.spec.tie_word_embeddings else None)
    return held or load_vocabulary(reader, EMBEDDING, target.spec.vocab_size, "lookup", unquantized=True)


def _decoder(reader: WeightReader, spec: DrafterSpec, target: Decoder) -> Decoder:
    size, depth, own = reader.hidden_size, len(target.spec.layers), spec.decoder
    layers = []
    for index, layer in enumerate(own.layers):
        prefix, in_features = spec.names.layer.format(index), 2 * size if spec.method == "eagle3" else size
        input_norm = PreNorm(reader.norm(f"{prefix}.input_layernorm", size, scale=layer.mixer_input_scale))
        post_mixer_norm = PreNorm(reader.norm(f"{prefix}.{spec.names.post_mixer_norm}", size))
        layers.append(
            DecoderLayer(
                with_connection(reader, input_norm, f"{prefix}.hc_attn"),
                build_draft_attention(reader, layer.mixer, depth + index, prefix, in_features),
                with_connection(reader, post_mixer_norm, f"{prefix}.hc_ffn"),
                build_feed_forward(reader, layer.feed_forward, prefix),
            )
        )
    lm_head = load_vocabulary(reader, LM_HEAD, own.vocab_size, "dense") if spec.has_head else target.lm_head
    final_norm = PreNorm(reader.norm(spec.names.final_norm, size))
    return Decoder(
        spec=own,
        tp_group=target.tp_group,
        layer_range=range(depth, depth + len(layers)),
        layers=layers,
        rotaries=list(reader.rotaries.values()),
        vocab_start=reader.shard.rank * local_vocab_size(own.vocab_size, reader.shard),
        embed_tokens=None,
        final_norm=with_connection(reader, final_norm, f"{spec.names.layer}.hc_head", is_head=True),
        lm_head=lm_head,
        weights={},
        weight_formats={},
        bytes_by_use={},
        # An autoregressive drafter's next pass reads its own output, in place of the target's features.
        taps={} if spec.method == "dspark" else {depth + 1 if spec.norm_output else depth: [Tap()]},
    )


def _target_ids(checkpoint: Checkpoint, vocab_size: int) -> Tensor:
    """`Drafter.target_ids`. The tensor `d2t` holds what must be added to each id of a reduced vocabulary."""
    ids, tensors = torch.arange(checkpoint.spec.vocab_size), checkpoint.tensors
    if tensors is not None and (len(ids) < vocab_size or "d2t" in tensors):
        ids = ids + MappedTensors(tensors, meta=False).map("d2t", ("I64", "I32"), (len(ids),))
        if ids.min() < 0 or ids.max() >= vocab_size:
            raise ConfigError(f"tensor d2t gives token ids outside the target's {vocab_size}")
    return torch.cat((ids, ids[:1])).int()
