"""Stream a rank's part of a checkpoint into a decoder, a tensor at a time."""

import logging
from collections.abc import Iterable
from pathlib import Path

import torch
from rich.console import Console
from rich.markup import escape
from rich.progress import track

from atomlike.config import EngineConfig
from atomlike.layers.residual import Tap
from atomlike.models.decoder import Decoder, Layer
from atomlike.models.loader.build_feed_forwards import build_feed_forward
from atomlike.models.loader.build_mixers import build_mixer
from atomlike.models.loader.checkpoint import Checkpoint
from atomlike.models.loader.weight_reader import Reader
from atomlike.models.loader.weight_transforms import format_of, pad_rows, take_rows
from atomlike.models.shard import Shard, stage_layers
from atomlike.ops.ops import Ops
from atomlike.ops.weights import Weight

_EMBEDDING, _HEAD = "model.embed_tokens", "lm_head"

logger = logging.getLogger(__name__)


def load_decoder(checkpoint: Checkpoint, config: EngineConfig, ops: Ops, shard: Shard) -> Decoder:
    """On the meta device the decoder has only shapes: tensors are checked to be there, but are not read."""
    spec = checkpoint.spec
    speaks = ops.device.type != "meta" and shard.rank == 0 and shard.stage == 0  # ranks share a terminal
    if speaks and spec.has_vision:
        logger.info("skipping the vision tower of %s: this server takes text only", spec.architecture)
    reader = Reader(checkpoint, ops, shard)
    span = stage_layers(spec, shard.stages)[shard.stage]
    last = span.stop == len(spec.layers)
    tokens = -(-spec.vocab_size // shard.size)  # the same on every rank, so that logits can be gathered
    # The largest matrices go first, while their passing copies add least to peak memory.
    embedding, head = _vocabulary(reader, tokens, span.start == 0, last)
    indices: Iterable[int] = span
    if speaks:
        indices = track(
            span, f"Loading weights of {escape(Path(config.model).name)}", console=Console(stderr=True)
        )
    layers = [_layer(reader, index) for index in indices]
    return Decoder(
        spec=spec,
        tp=shard.tp,
        span=span,
        layers=layers,
        rotaries=list(reader.rotaries.values()),
        first_token=shard.rank * tokens,
        embedding=embedding,
        final=_tap(reader, "model.norm", "model.output_attn_res", gain=spec.logit_scale) if last else None,
        head=head,
        bytes_by_use=dict(reader.bytes),
    )


def _layer(reader: Reader, index: int) -> Layer:
    spec, at, block = reader.spec.layers[index], f"model.layers.{index}", reader.spec.residual_block
    scorer = f"{at}.self_attention_res" if index else None  # the first layer has only the embedding to read
    return Layer(
        _tap(reader, f"{at}.input_layernorm", scorer, banks=block > 0 and index % block == 0),
        build_mixer(reader, spec.mixer, index, at),
        _tap(reader, f"{at}.post_attention_layernorm", f"{at}.mlp_res"),
        build_feed_forward(reader, spec.feed_forward, at),
    )


def _tap(reader: Reader, module: str, scorer: str | None, *, banks: bool = False, gain: float = 1.0) -> Tap:
    norm = reader.norm(module, reader.hidden, gain=gain)
    if scorer is None or not reader.spec.residual_block:
        return Tap(norm, None, banks)
    scale, query = (reader.source.tensor(f"{scorer}_{n}.weight", (reader.hidden,)) for n in ("norm", "proj"))
    return Tap(norm, reader.vector(scale.float() * query.float()), banks)


def _vocabulary(reader: Reader, tokens: int, first: bool, last: bool) -> tuple[Weight | None, Weight | None]:
    """This rank's rows of the embedding and of the head, on the stages that need them."""
    spec, source, start = reader.spec, reader.source, reader.shard.rank * tokens

    def opened(module: str) -> Weight:
        whole = source.matrix(module, (spec.vocab_size, spec.hidden_size), exact=True)
        return take_rows(whole, slice(start, start + tokens))

    def placed(module: str, *, multiplied: bool) -> Weight:
        # A tied embedding is quantized on every stage, so that a pipeline computes what one process does.
        weight = reader.convert(opened(module), exact=not multiplied and not spec.tied)
        return reader.place(pad_rows(weight, tokens), "dense" if multiplied else "lookup")

    table = _HEAD if spec.tied and source.has(_HEAD) and not source.has(_EMBEDDING) else _EMBEDDING
    tied = spec.tied and last
    if tied and source.has(_HEAD) and not _same(opened(table), opened(_HEAD)):
        logger.warning("tie_word_embeddings is set, but lm_head differs from the embedding; using lm_head")
        tied = False
    head = placed(table if tied else _HEAD, multiplied=True) if last else None
    if not first:
        return None, head
    return head if tied else placed(table, multiplied=False), head


def _same(one: Weight, other: Weight) -> bool:
    if format_of(one) != format_of(other) or one.scale is not None:
        return False
    return one.data.is_meta or torch.equal(one.data, other.data)
