"""The one decoder, which runs every model: one rank's share of one pipeline stage's layers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from atomlike.layers.context import Caches, ForwardContext, Mixer, RotaryEmbedding
from atomlike.layers.feed_forward import MLP, MoE
from atomlike.layers.residual import AttentionResidualStream, PreNorm, ResidualStream
from atomlike.models.loader.weight_reader import WeightUse
from atomlike.models.spec import ModelSpec
from atomlike.ops.batch import ForwardBatch
from atomlike.ops.calls import ProcessGroup
from atomlike.ops.ops import Ops
from atomlike.ops.weights import Weight
from atomlike.protocol.cache_spec import CachePart


@dataclass(frozen=True)
class DecoderLayer:
    input_norm: PreNorm
    mixer: Mixer  # attention or linear attention
    post_mixer_norm: PreNorm
    feed_forward: MLP | MoE


@dataclass(frozen=True, kw_only=True)
class Decoder:
    spec: ModelSpec
    tp_group: ProcessGroup | None
    layer_range: range  # the indices of this stage's layers in the whole model
    layers: Sequence[DecoderLayer]
    rotaries: Sequence[RotaryEmbedding]
    vocab_start: int  # the first token id in this rank's part of the vocabulary
    embed_tokens: Weight | None  # only on the first stage
    final_norm: PreNorm | None  # only on the last stage
    lm_head: Weight | None  # only on the last stage
    # The same weights again, by the part of the model that has them, in the order in which they were loaded.
    weights: Mapping[str, Sequence[Weight | Tensor]]
    weight_formats: Mapping[str, Sequence[str]]  # of each of those, before a back end packed it
    bytes_by_use: Mapping[WeightUse, int]

    @property
    def weight_bytes(self) -> int:
        return sum(self.bytes_by_use.values())

    @property
    def num_intermediate_tensors(self) -> int:
        """How many [T, hidden_size] tensors come from the previous stage: those of its residual stream."""
        if self.layer_range.start == 0:
            return 0
        block_size = self.spec.attn_res_block_size
        return 1 + -(-self.layer_range.start // block_size) if block_size else 2

    def cache_parts(self, block_size: int, kv_dtype: str) -> list[CachePart]:
        return [part for layer in self.layers for part in layer.mixer.cache_parts(block_size, kv_dtype)]

    def forward(
        self, ops: Ops, batch: ForwardBatch, caches: Caches, intermediate_tensors: Sequence[Tensor] = ()
    ) -> Sequence[Tensor]:
        """Runs this stage on the T tokens of `batch`.

        The last stage returns one tensor: the final hidden states of the rows in `batch.logits_indices`,
        which must not be empty. Any other returns the next stage's `intermediate_tensors`, each of which is
        [T, hidden_size].
        """
        spec, tp_group = self.spec, self.tp_group
        stream_type = AttentionResidualStream if spec.attn_res_block_size else ResidualStream
        if self.embed_tokens is not None:
            x = ops.embed(  # [T, hidden_size]
                batch.input_ids, self.embed_tokens, self.vocab_start, spec.embedding_scale, stream_type.dtype
            )
            intermediate_tensors = [ops.all_reduce(x, tp_group)]
        stream = stream_type(ops, intermediate_tensors, spec.residual_scale)
        cos_sin = {rope: ops.angles(batch.positions, rope.inv_freq, rope.scale) for rope in self.rotaries}
        ctx = ForwardContext(ops, batch, caches, cos_sin)
        for layer in self.layers:
            x = layer.mixer(ctx, stream.read(layer.input_norm)).flatten(1)  # [T, num_heads * v_head_dim]
            if self.final_norm is not None and layer is self.layers[-1]:
                # Rows do not interact after the last mixer, so from here on T is len(logits_indices).
                x = ops.take(x, batch.logits_indices)
                stream.keep_rows(batch.logits_indices)
            stream.add(ops.all_reduce(layer.mixer.o_proj(ops, x), tp_group))  # [T, hidden_size]
            x = layer.feed_forward(ops, stream.read(layer.post_mixer_norm))  # [T, hidden_size]
            stream.add(ops.all_reduce(x, tp_group))
        return stream.tensors if self.final_norm is None else [stream.read(self.final_norm)]

    def logits(self, ops: Ops, hidden_states: Tensor) -> Tensor:
        """[T, hidden_size] -> float32 [T, vocab_size] on every rank. Under TP it may not be contiguous."""
        assert self.lm_head is not None
        logits = ops.linear(hidden_states, self.lm_head, dtype=torch.float32)  # [T, ceil(vocab_size / TP)]
        if self.lm_head.n == self.spec.vocab_size:
            return logits
        return ops.all_gather(logits, self.tp_group).flatten(1)[:, : self.spec.vocab_size]
