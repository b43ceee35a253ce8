"""The drafters that read the target model's hidden states: MTP, EAGLE3 and DSpark.

The target's taps give `features` for each token. `write_context` turns them into the drafter's cache entry
at that token's position, which takes no attention and no MLP. Only the rows that draft run whole layers.
Unless a shape is given, a tensor is [T, hidden_size], where T is the number of rows. Features have the
width `DrafterSpec.feature_size`.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce

import torch
from torch import Tensor

from atomlike.layers.attention import Attention
from atomlike.layers.compressed_attention import CompressedAttention
from atomlike.layers.context import Caches
from atomlike.layers.indexed_attention import IndexedAttention
from atomlike.layers.latent_attention import LatentAttention
from atomlike.layers.linear import LinearLayer, RMSNormLayer
from atomlike.layers.residual import HyperConnectedStream
from atomlike.models.decoder import Decoder
from atomlike.models.drafter_spec import DrafterSpec
from atomlike.ops.batch import ForwardBatch
from atomlike.ops.ops import Ops
from atomlike.ops.weights import Weight


@dataclass(frozen=True, kw_only=True)
class Drafter(ABC):
    """One rank's share. It lives on the last pipeline stage."""

    spec: DrafterSpec
    decoder: Decoder  # its layers are numbered on from the target's
    embed_tokens: Weight
    vocab_start: int  # the first token id in this rank's part of `embed_tokens`
    hidden_norm: RMSNormLayer
    # int32 [draft vocabulary + 1]: the target's id for each of its own. The last entry, which a failed draw
    # of -1 selects, is some valid id.
    target_ids: Tensor

    def write_context(
        self, ops: Ops, batch: ForwardBatch, caches: Caches, features: Tensor, next_ids: Tensor
    ) -> None:
        """Stores the cache entries of the target's rows. `next_ids` is [T]: the token after each row."""
        ctx, x = self.decoder.context(ops, batch, caches), self._context_input(ops, features, next_ids)
        for layer in self.decoder.layers:
            assert isinstance(layer.mixer, Attention | LatentAttention | CompressedAttention)
            layer.mixer.write_cache(ctx, x)

    @abstractmethod
    def _context_input(self, ops: Ops, features: Tensor, next_ids: Tensor) -> Tensor:
        """What every layer's attention makes its keys and values from."""

    def _embed(self, ops: Ops, ids: Tensor) -> Tensor:
        return ops.all_reduce(ops.embed(ids, self.embed_tokens, self.vocab_start), self.decoder.tp_group)


@dataclass(frozen=True, kw_only=True)
class AutoregressiveDrafter(Drafter):
    """It has one layer, whose row reads a token's features and the token after it, and drafts the next."""

    def draft(
        self, ops: Ops, batch: ForwardBatch, caches: Caches, features: Tensor, reused: Sequence[Tensor] = ()
    ) -> Sequence[Tensor]:
        """Returns float32 logits, [T, draft vocabulary], and the features for the next pass.

        A first pass then also returns the tensors of `spec.reused`, which later ones are given as `reused`.
        """
        x, *residual = self._layer_inputs(ops, features, batch.input_ids)
        shared = {each.name: tensor for each, tensor in zip(self.spec.reused, reused, strict=False)}
        decoder = self._without_indexer if reused else self.decoder
        hidden, features = decoder.forward(ops, batch, caches, residual, mixer_input=x, shared=shared)
        made = [] if reused else [shared[each.name] for each in self.spec.reused]
        return decoder.logits(ops, hidden), features, *made

    @cached_property
    def _without_indexer(self) -> Decoder:
        [layer] = self.decoder.layers
        assert isinstance(layer.mixer, IndexedAttention)
        return replace(self.decoder, layers=[replace(layer, mixer=replace(layer.mixer, indexer=None))])

    def _context_input(self, ops: Ops, features: Tensor, next_ids: Tensor) -> Tensor:
        return self._layer_inputs(ops, features, next_ids)[0]

    @abstractmethod
    def _layer_inputs(self, ops: Ops, features: Tensor, next_ids: Tensor) -> Sequence[Tensor]:
        """The input of the layer's attention, followed by the tensors of the residual stream."""


@dataclass(frozen=True, kw_only=True)
class MTP(AutoregressiveDrafter):
    embedding_norm: RMSNormLayer
    projection: LinearLayer  # 2 * hidden_size -> hidden_size

    def _layer_inputs(self, ops: Ops, features: Tensor, next_ids: Tensor) -> Sequence[Tensor]:
        embedded = self.embedding_norm(ops, self._embed(ops, next_ids))
        x = self.projection(ops, _side_by_side(ops, embedded, self.hidden_norm(ops, features)))
        return self.decoder.layers[0].input_norm.norm(ops, x), x


@dataclass(frozen=True, kw_only=True)
class MultiStreamMTP(AutoregressiveDrafter):
    """DeepSeek-V4's. Its features are the residual streams, and it adds the embedding to each of them."""

    embedding_norm: RMSNormLayer
    embedding_projection: LinearLayer
    stream_projection: LinearLayer

    def _layer_inputs(self, ops: Ops, features: Tensor, next_ids: Tensor) -> Sequence[Tensor]:
        embedded = self.embedding_projection(ops, self.embedding_norm(ops, self._embed(ops, next_ids)))
        normalized = self.hidden_norm(ops, features.unflatten(1, (-1, embedded.shape[1])))
        # The streams are not stacked into one matmul, because a recorded call has one row for each token.
        sums = [ops.add(self.stream_projection(ops, x), embedded) for x in normalized.unbind(1)]
        stream = HyperConnectedStream(ops, [reduce(partial(_side_by_side, ops), sums)], residual_scale=1.0)
        return stream.read(self.decoder.layers[0].input_norm), *stream.tensors


@dataclass(frozen=True, kw_only=True)
class Eagle3(AutoregressiveDrafter):
    def _layer_inputs(self, ops: Ops, features: Tensor, next_ids: Tensor) -> Sequence[Tensor]:
        embedded = self.decoder.layers[0].input_norm.norm(ops, self._embed(ops, next_ids))
        normalized = self.hidden_norm(ops, features)
        x = _side_by_side(ops, embedded, normalized)  # [T, 2 * hidden_size]
        return x, normalized if self.spec.norm_before_residual else features


@dataclass(frozen=True, kw_only=True)
class DSpark(Drafter):
    """It drafts a block at once, from the newest token and mask tokens, which all attend to each other."""

    markov_embedding: Weight | None  # [vocab_size, markov_rank]
    markov_head: LinearLayer | None  # markov_rank -> vocab_size
    confidence_head: LinearLayer | None  # hidden_size, and perhaps markov_rank more, -> 1

    def block(self, ops: Ops, batch: ForwardBatch, caches: Caches) -> Sequence[Tensor]:
        """Returns float32 logits, [T, vocab_size], which lack the Markov head's part, and hidden states."""
        [hidden] = self.decoder.forward(ops, batch, caches, [self._embed(ops, batch.input_ids)])
        return self.decoder.logits(ops, hidden), hidden

    def refine(self, ops: Ops, logits: Tensor, hidden: Tensor, previous_ids: Tensor) -> Sequence[Tensor]:
        """Finishes one row of each block, now that the token before its draft is known.

        Returns its logits and, if there is that head, float32 [T, 1]: the logit of its confidence.
        """
        if self.markov_embedding is not None and self.markov_head is not None:
            previous = ops.embed(previous_ids, self.markov_embedding)  # [T, markov_rank]
            logits = ops.add(self.markov_head(ops, previous, torch.float32), logits, dtype=torch.float32)
            if self.confidence_head is not None and self.spec.confidence_with_markov:
                hidden = _side_by_side(ops, hidden, previous)
        if self.confidence_head is None:
            return [logits]
        return logits, self.confidence_head(ops, hidden, torch.float32)

    def _context_input(self, ops: Ops, features: Tensor, next_ids: Tensor) -> Tensor:
        return self.hidden_norm(ops, features)


def _side_by_side(ops: Ops, left: Tensor, right: Tensor) -> Tensor:
    return ops.concat(left.unsqueeze(1), right.unsqueeze(1)).flatten(1)
