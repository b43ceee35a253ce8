"""The one decoder. It runs a rank's share of a run of layers, of any model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from atomlike.layers.context import Caches, ForwardContext, Mixer, Rotary
from atomlike.layers.feed_forward import MLP, MoE
from atomlike.layers.residual import BankedStream, Stream, Tap
from atomlike.models.loader.weight_reader import Use
from atomlike.models.spec import ModelSpec
from atomlike.ops.batch import ForwardBatch
from atomlike.ops.calls import ProcessGroup
from atomlike.ops.ops import Ops
from atomlike.ops.weights import Weight
from atomlike.protocol.cache_spec import CachePart


@dataclass(frozen=True)
class Layer:
    before_mixer: Tap
    mixer: Mixer
    before_feed_forward: Tap
    feed_forward: MLP | MoE


@dataclass(frozen=True, kw_only=True)
class Decoder:
    spec: ModelSpec
    tp: ProcessGroup | None
    span: range  # this stage's layers
    layers: Sequence[Layer]
    rotaries: Sequence[Rotary]
    first_token: int  # of this rank's part of the vocabulary
    embedding: Weight | None  # on the first stage
    final: Tap | None  # on the last stage, with the head
    head: Weight | None
    bytes_by_use: Mapping[Use, int]

    @property
    def weight_bytes(self) -> int:
        return sum(self.bytes_by_use.values())

    @property
    def num_intermediate_tensors(self) -> int:
        """How many [T, hidden] tensors come from the stage before."""
        if self.span.start == 0:
            return 0
        block = self.spec.residual_block
        return 1 + -(-self.span.start // block) if block else 2

    def cache_parts(self, block_size: int, kv_dtype: str) -> list[CachePart]:
        return [part for layer in self.layers for part in layer.mixer.cache_parts(block_size, kv_dtype)]

    def forward(
        self, ops: Ops, batch: ForwardBatch, caches: Caches, carry: Sequence[Tensor] = ()
    ) -> Sequence[Tensor]:
        """The next stage's carry or, on the last stage, the final hidden states of `batch.picks`."""
        spec = self.spec
        kind = BankedStream if spec.residual_block else Stream
        if self.embedding is not None:
            x = ops.embed(batch.input_ids, self.embedding, self.first_token, spec.embedding_scale, kind.dtype)
            carry = [ops.all_reduce(x, self.tp)]
        stream = kind(ops, carry, spec.residual_scale)
        angles = {each: ops.angles(batch.positions, each.frequencies, each.scale) for each in self.rotaries}
        step = ForwardContext(ops, batch, caches, angles)
        for layer in self.layers:
            x = layer.mixer(step, stream.read(layer.before_mixer)).flatten(1)
            if self.final is not None and layer is self.layers[-1]:  # nothing later looks across rows
                x = ops.take(x, batch.logits_indices)
                stream.take(batch.logits_indices)
            stream.add(ops.all_reduce(layer.mixer.out(ops, x), self.tp))
            x = layer.feed_forward(ops, stream.read(layer.before_feed_forward))
            stream.add(ops.all_reduce(x, self.tp))
        return stream.tensors if self.final is None else [stream.read(self.final)]

    def logits(self, ops: Ops, hidden: Tensor) -> Tensor:
        """float32 [rows, vocabulary] on every rank. Under TP the rows may have padding between them."""
        assert self.head is not None
        logits = ops.linear(hidden, self.head, dtype=torch.float32)
        if self.head.n == self.spec.vocab_size:
            return logits
        return ops.all_gather(logits, self.tp).flatten(1)[:, : self.spec.vocab_size]
