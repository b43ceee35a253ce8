"""Loads one rank's part of a checkpoint into a `Decoder`, one tensor at a time."""

import logging
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.markup import escape
from rich.progress import track

from atomlike.config import EngineConfig
from atomlike.layers.residual import PreNorm
from atomlike.models.decoder import Decoder, DecoderLayer
from atomlike.models.loader.build_feed_forwards import build_feed_forward
from atomlike.models.loader.build_hyper_connections import with_connection
from atomlike.models.loader.build_mixers import build_mixer
from atomlike.models.loader.checkpoint import Checkpoint
from atomlike.models.loader.weight_reader import WeightReader, WeightUse
from atomlike.models.loader.weight_transforms import pad_rows
from atomlike.models.registry import read_spec
from atomlike.models.shard import Shard, stage_layers
from atomlike.models.spec import ModelSpec
from atomlike.ops.ops import Ops
from atomlike.ops.weights import Weight

EMBEDDING, LM_HEAD = "model.embed_tokens", "lm_head"
_ENDS = "the embedding and head"  # the part that has every weight outside the layers
# Models have these tensors, and the decoder does without them.
_SKIPPED = re.compile(
    r"(model\.)?(visual|vision_\w+|mm_projector|multi_modal_projector|patch_merge_mlp|mtp)\..*"
    r"|model\.layers\.0\.self_attention_res_.*"
    r"|.*\.(inv_freq|input_scale|input_global_scale|k_scale|v_scale)"
)

logger = logging.getLogger(__name__)


def load_decoder(checkpoint: Checkpoint, config: EngineConfig, ops: Ops, shard: Shard) -> Decoder:
    """On the meta device the decoder has only shapes. Its tensors must exist, but they are not loaded."""
    spec = checkpoint.spec
    # The ranks share a terminal, so only the first one reports progress.
    verbose = ops.device.type != "meta" and shard.rank == 0 and shard.pp_rank == 0
    if verbose and spec.has_vision:
        logger.info("skipping the vision tower of %s: this server takes text only", spec.architecture)
    if verbose and config.quantization == "mxfp4" and checkpoint.quantization is None:
        logger.warning("--quantization mxfp4 has no effect: the checkpoint is already MXFP4")
    if verbose and checkpoint.online_quant.patterns:
        _warn_of_unmatched_patterns(checkpoint)
    reader = WeightReader(checkpoint, ops, shard)
    loaders = decoder_parts(spec, shard)
    names: Iterable[str] = loaders
    if verbose:
        label = f"Loading weights of {escape(Path(config.model).name)}"
        names = track(loaders, label, console=Console(stderr=True))
    parts, placed = {}, {}
    for name in names:
        parts[name] = loaders[name](reader)
        placed[name] = reader.take_placed()
    embed_tokens, lm_head, final_norm = parts.pop(_ENDS)
    if spec.rounds_embedding_scale:
        spec = replace(spec, embedding_scale=torch.tensor(spec.embedding_scale).to(reader.dtype).item())
    return Decoder(
        spec=spec,
        tp_group=shard.tp_group,
        layer_range=_layer_range(spec, shard),
        layers=list(parts.values()),
        rotaries=list(reader.rotaries.values()),
        vocab_start=shard.rank * local_vocab_size(spec.vocab_size, shard),
        embed_tokens=embed_tokens,
        final_norm=final_norm,
        lm_head=lm_head,
        weights={name: [weight for weight, _ in each] for name, each in placed.items()},
        weight_formats={name: [format for _, format in each] for name, each in placed.items()},
        bytes_by_use=dict(reader.bytes_by_use),
    )


def decoder_parts(spec: ModelSpec, shard: Shard) -> dict[str, Callable[[WeightReader], Any]]:
    """The functions that load this rank's parts, by name: the model's two ends, and then each layer."""
    # The largest matrices load first, when their temporary copies add least to peak memory.
    layers = {f"model.layers.{index}": partial(_layer, index=index) for index in _layer_range(spec, shard)}
    return {_ENDS: _ends, **layers}


def part_of(tensor_name: str) -> str:
    layer = re.match(r"model\.layers\.\d+", tensor_name)
    return layer[0] if layer else _ENDS


def is_skipped(tensor_name: str) -> bool:
    return _SKIPPED.fullmatch(tensor_name) is not None


def _warn_of_unmatched_patterns(checkpoint: Checkpoint) -> None:
    """The modules of all stages and layers count, so their names come from a load that makes only shapes."""
    spec = read_spec(checkpoint.config_json)
    shapes = Checkpoint(spec=replace(spec, quantization=None), dtype=checkpoint.dtype)
    reader = WeightReader(shapes, Ops(torch.device("meta"), torch.float32, {}), Shard())
    for load_part in decoder_parts(spec, Shard()).values():
        load_part(reader)
    online = checkpoint.online_quant
    if unmatched := online.unmatched({*reader.modules, EMBEDDING, LM_HEAD}):
        logger.warning("--online-quant-config: no matrix of the model matches %s", ", ".join(unmatched))
    if idle := [
        each for each in online.unmatched(reader.roundable) if each not in (*unmatched, *online.excluded)
    ]:
        logger.warning(
            "--online-quant-config: only matrices that are never rounded match %s", ", ".join(idle)
        )


def _layer_range(spec: ModelSpec, shard: Shard) -> range:
    return stage_layers(spec, shard.pp_size)[shard.pp_rank]


def local_vocab_size(vocab_size: int, shard: Shard) -> int:
    """This is rounded up to the same size on every rank, so that logits can be all-gathered."""
    return -(-vocab_size // shard.size)


def load_vocabulary(
    reader: WeightReader, module: str, vocab_size: int, use: WeightUse, *, unquantized: bool = False
) -> Weight:
    """Loads this rank's rows of an embedding or of an LM head."""
    size = local_vocab_size(vocab_size, reader.shard)
    whole, start = (
        reader.open(module, vocab_size, reader.hidden_size, unquantized=True),
        reader.shard.rank * size,
    )
    local = replace(whole, module=LM_HEAD).outputs(slice(start, start + size))
    # Rounding a head's inputs would go straight into the logits.
    weight = replace(reader.convert(local, unquantized=unquantized).weight, input_format=None)
    return reader.place(pad_rows(weight, size), use)


def _ends(reader: WeightReader) -> tuple[Weight | None, Weight | None, PreNorm | None]:
    """Returns the embedding, the LM head and the final norm, or None for those that this stage lacks."""
    spec, shard = reader.spec, reader.shard
    is_first, is_last = shard.pp_rank == 0, shard.pp_rank == shard.pp_size - 1
    embed_tokens, lm_head = _embedding_and_head(reader, is_first, is_last)
    if not is_last:
        return embed_tokens, None, None
    # The logits are linear in this norm's weight, so their scale is folded into it.
    final_norm = _pre_norm(reader, "model.norm", "model.output_attn_res", scale=spec.logit_scale)
    return embed_tokens, lm_head, with_connection(reader, final_norm, "hc_head", is_head=True)


def _layer(reader: WeightReader, index: int) -> DecoderLayer:
    spec, prefix = reader.spec.layers[index], f"model.layers.{index}"
    # The first layer can read only the embedding, so it has no weights for attention residuals.
    attn_res = f"{prefix}.self_attention_res" if index else None
    block_size = reader.spec.attn_res_block_size
    starts_block = block_size > 0 and index % block_size == 0
    # A model with output norms has post_attention_layernorm as the first of those.
    second_norm = "pre_feedforward" if reader.spec.output_norms else "post_attention"
    output_norms = ("post_attention", "post_feedforward") if reader.spec.output_norms else ()
    input_norm = _pre_norm(
        reader, f"{prefix}.input_layernorm", attn_res, starts_block=starts_block, scale=spec.mixer_input_scale
    )
    post_mixer_norm = _pre_norm(reader, f"{prefix}.{second_norm}_layernorm", f"{prefix}.mlp_res")
    return DecoderLayer(
        with_connection(reader, input_norm, f"{prefix}.hc_attn"),
        build_mixer(reader, spec.mixer, index, prefix),
        with_connection(reader, post_mixer_norm, f"{prefix}.hc_ffn"),
        build_feed_forward(reader, spec.feed_forward, prefix),
        *(reader.norm(f"{prefix}.{name}_layernorm", reader.hidden_size) for name in output_norms),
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
    reader: WeightReader, is_first: bool, is_last: bool
) -> tuple[Weight | None, Weight | None]:
    """Returns this rank's rows of the embedding and of the LM head, or None on a stage that needs none."""
    spec, source = reader.spec, reader.source
    tied = spec.tie_word_embeddings

    def load(module: str, *, as_head: bool) -> Weight:
        # A tied embedding is quantized as the head is, on every stage, so that a pipeline computes what one
        # process does.
        unquantized = reader.is_excluded(EMBEDDING) if tied else not as_head
        use: WeightUse = "dense" if as_head else "lookup"
        return load_vocabulary(reader, module, spec.vocab_size, use, unquantized=unquantized)

    embedding = LM_HEAD if tied and source.has(LM_HEAD) and not source.has(EMBEDDING) else EMBEDDING
    shared = tied and is_last
    if shared and source.has(LM_HEAD) and embedding != LM_HEAD and not source.are_equal(embedding, LM_HEAD):
        logger.warning("tie_word_embeddings is set, but lm_head differs from the embedding; using lm_head")
        shared = False
    lm_head = load(embedding if shared else LM_HEAD, as_head=True) if is_last else None
    if not is_first:
        return None, lm_head
    return lm_head if shared else load(embedding, as_head=False), lm_head
