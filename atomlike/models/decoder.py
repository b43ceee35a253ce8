"""The one decoder, which runs every model: one rank's share of one pipeline stage's layers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from atomlike.layers.context import Caches, ForwardContext, Mixer, RotaryEmbedding
from atomlike.layers.delta import DeltaRule
from atomlike.layers.feed_forward import MLP, MoE
from atomlike.layers.linear import LinearLayer, RMSNormLayer
from atomlike.layers.residual import AttentionResidualStream, HyperConnectedStream, PreNorm, ResidualStream
from atomlike.models.loader.weight_reader import WeightUse
from atomlike.models.spec import ModelSpec
from atomlike.models.stage_tensors import StageTensor, residual_tensors, shared_tensors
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
    mixer_output_norm: RMSNormLayer | None = None
    feed_forward_output_norm: RMSNormLayer | None = None


@dataclass(frozen=True)
class Tap:
    """A hidden state that a drafter reads. Its features are the sum of all the taps' results.

    Published drafters project their taps side by side with one matrix. That matrix is cut by columns here,
    so that only one sum crosses each pipeline stage, however many taps there are.
    """

    norm: RMSNormLayer | None = None
    projection: LinearLayer | None = None

    def __call__(self, ops: Ops, x: Tensor, features: Tensor | None) -> Tensor:
        """Adds the result for `x` to the earlier taps' `features`. All three are [T, hidden_size]."""
        x = x if self.norm is None else self.norm(ops, x)
        x = x if self.projection is None else self.projection(ops, x)
        return x if features is None else ops.add(x, features)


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
    # This stage's taps, by the layer whose output they read. -1 stands for the embedding, and the index
    # after the last layer's for the stream's `final_state`.
    taps: Mapping[int, Sequence[Tap]] = field(default_factory=dict)
    receives_features: bool = False  # whether an earlier stage has taps

    @property
    def weight_bytes(self) -> int:
        return sum(self.bytes_by_use.values())

    @cached_property
    def stage_inputs(self) -> list[StageTensor]:
        """What the previous stage sends: its residual stream, what layers share, and then features."""
        spec, first = self.spec, self.layer_range.start
        if self.embed_tokens is not None:
            return []
        features = [StageTensor("features", (spec.hidden_size,))] if self.receives_features else []
        return [*residual_tensors(spec, first), *self._shared_inputs, *features]

    @cached_property
    def _shared_inputs(self) -> list[StageTensor]:
        tp_size = self.tp_group.size if self.tp_group else 1
        return [each.on_rank(tp_size) for each in shared_tensors(self.spec, self.layer_range.start)]

    @cached_property
    def _shared_outputs(self) -> list[StageTensor]:
        return shared_tensors(self.spec, self.layer_range.stop)

    def empty_inputs(self, ops: Ops, num_tokens: int) -> list[Tensor]:
        """Allocates `stage_inputs` for so many tokens."""
        return empty_tensors(ops, self.stage_inputs, num_tokens)

    def cache_parts(self, block_size: int, kv_dtype: str) -> list[CachePart]:
        return [part for layer in self.layers for part in layer.mixer.cache_parts(block_size, kv_dtype)]

    def record_widths(self) -> dict[tuple[int, str], int]:
        """The size of one token's ReplaySSM records, by their keys among the caches."""
        recurrent = (layer.mixer for layer in self.layers if isinstance(layer.mixer, DeltaRule))
        return {key: width for mixer in recurrent for key, width in mixer.record_widths().items()}

    def context(self, ops: Ops, batch: ForwardBatch, caches: Caches) -> ForwardContext:
        cos_sin = {rope: ops.angles(batch.positions, rope.inv_freq, rope.scale) for rope in self.rotaries}
        return ForwardContext(ops, batch, caches, cos_sin)

    def forward(
        self,
        ops: Ops,
        batch: ForwardBatch,
        caches: Caches,
        intermediate_tensors: Sequence[Tensor] = (),
        mixer_input: Tensor | None = None,
        shared: dict[str, Tensor] | None = None,
    ) -> Sequence[Tensor]:
        """Runs this stage on the T tokens of `batch`.

        The last stage returns the final hidden states of the rows in `batch.logits_indices`, which must not
        be empty. Any other returns the next stage's `intermediate_tensors`, which its `stage_inputs`
        describe. Once a tap has been passed, the result ends with the features of all T tokens.

        `mixer_input` is given to the first layer's mixer in place of the normalized residual. `shared`
        serves as `ForwardContext.shared`, so that a drafter can pass what is in it from one pass to the next.
        """
        spec, tp_group, tensors = self.spec, self.tp_group, list(intermediate_tensors)
        features = tensors.pop() if self.receives_features else None
        shared = {} if shared is None else shared
        shared |= {each.name: tensors.pop() for each in reversed(self._shared_inputs)}
        stream_type = _stream_type(spec)
        if self.embed_tokens is not None:
            x = ops.embed(  # [T, hidden_size]
                batch.input_ids, self.embed_tokens, self.vocab_start, spec.embedding_scale, stream_type.dtype
            )
            tensors = [ops.all_reduce(x, tp_group)]
        stream = stream_type(ops, tensors, spec.residual_scale)
        ctx = replace(self.context(ops, batch, caches), shared=shared)
        for tap in self.taps.get(-1, ()):
            features = tap(ops, stream.running_sum(), features)
        last = self.layer_range[-1]
        # Rows do not interact after the last mixer, so those that nothing needs are dropped there.
        drops_early = self.final_norm is not None and not self.taps.keys() & {last, last + 1}
        drops_early &= not self.layers[-1].feed_forward.reads_token_ids
        for index, layer in zip(self.layer_range, self.layers, strict=True):
            x = stream.read(layer.input_norm) if mixer_input is None else mixer_input
            x, mixer_input = layer.mixer(ctx, x).flatten(1), None  # [T, num_heads * v_head_dim]
            if drops_early and index == last:  # from here on, T is len(logits_indices)
                x = ops.take(x, batch.logits_indices)
                stream.keep_rows(batch.logits_indices)
            x = layer.mixer.o_proj(ops, x)  # [T, hidden_size]
            stream.add(self._output(ops, x, layer.mixer_output_norm))
            x = layer.feed_forward(ops, stream.read(layer.post_mixer_norm), batch.input_ids)
            stream.add(self._output(ops, x, layer.feed_forward_output_norm))
            for tap in self.taps.get(index, ()):
                features = tap(ops, stream.running_sum(), features)
        outputs = [*stream.tensors, *(ctx.shared[each.name] for each in self._shared_outputs)]
        if self.final_norm is not None:
            x = stream.read(self.final_norm)
            for tap in self.taps.get(last + 1, ()):
                features = tap(ops, stream.final_state(x), features)
            outputs = [x if drops_early else ops.take(x, batch.logits_indices)]
        return outputs if features is None else [*outputs, features]

    def _output(self, ops: Ops, partial_sum: Tensor, norm: RMSNormLayer | None) -> Tensor:
        """A sublayer's output, from this rank's part of it. Both are [T, hidden_size]."""
        x = ops.all_reduce(partial_sum, self.tp_group)
        return x if norm is None else norm(ops, x)

    def logits(self, ops: Ops, hidden_states: Tensor) -> Tensor:
        """[T, hidden_size] -> float32 [T, vocab_size] on every rank. Under TP it may not be contiguous."""
        assert self.lm_head is not None
        logits = ops.linear(hidden_states, self.lm_head, dtype=torch.float32)  # [T, ceil(vocab_size / TP)]
        if self.lm_head.n == self.spec.vocab_size:
            return logits
        return ops.all_gather(logits, self.tp_group).flatten(1)[:, : self.spec.vocab_size]


def _stream_type(spec: ModelSpec) -> type[ResidualStream]:
    if spec.hyper_connections:
        return HyperConnectedStream
    return AttentionResidualStream if spec.attn_res_block_size else ResidualStream


def empty_tensors(ops: Ops, described: Sequence[StageTensor], num_tokens: int) -> list[Tensor]:
    return [
        ops.empty(num_tokens, *each.shape, dtype=getattr(torch, each.dtype) if each.dtype else None)
        for each in described
    ]
