"""`Ops`: all the math that a layer may do.

Each method allocates its outputs, describes the work as a call (calls.py has the shapes), and passes that to
`run`, which finds a back end for it. record.py overrides `run` to collect the calls instead.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from atomlike.ops import calls
from atomlike.ops.batch import AttentionMetadata, RecurrentMetadata
from atomlike.ops.calls import Activation, Call, HyperConnection, ProcessGroup, Routing
from atomlike.ops.expansion import CHUNK_ENTRIES
from atomlike.ops.rounding import InputFormat
from atomlike.ops.weights import Weight

Kernel = Callable[[Any], None]
Attended = tuple[Tensor, Tensor | None]  # the result of attention, and its `lse` if that is needed


@dataclass(eq=False)
class Backend:
    """Kernels for some or all ops, by call type."""

    name: str
    kernels: Mapping[type[Call], Kernel]
    # Whether the kernel takes this call's shapes and types. If not, the next back end is asked.
    accepts: Callable[[Call], bool] = lambda call: True
    # Called with the tensors whose values an update has replaced, if the back end keeps what it made of them.
    weights_changed: Callable[[Sequence[Tensor]], None] = lambda tensors: None
    # Called by all ranks of a group together, before the back end is asked to take any of its collectives.
    # If those cannot raise an error, it returns a tensor that is nonzero once one of them has timed out.
    connect: Callable[[ProcessGroup], Tensor | None] = lambda group: None


@dataclass
class Ops:
    device: torch.device
    dtype: torch.dtype  # of activations
    choices: dict[type[Call], list[Backend]]  # for each op, in order of preference
    pack: Callable[[Weight], Weight] = lambda weight: weight  # converts to the layout that the kernels read
    # For each format that a weight's inputs may be meant for, the `input_format` that the loader gives it.
    input_formats: Mapping[InputFormat, InputFormat] = field(default_factory=dict)
    # If this is set, each call runs inside the context that it returns. The profiler labels ops this way.
    observer: Callable[[Call], AbstractContextManager[object]] | None = None
    collective_timeouts: list[Tensor] = field(default_factory=list)  # see `Backend.connect`

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.device)

    def backend_for(self, call: Call) -> Backend:
        for backend in self.choices[type(call)]:
            if backend.accepts(call):
                return backend
        raise NotImplementedError(f"no back end takes this {call.name} call")

    def has_kernel(self, op: type[Call]) -> bool:
        """Whether any back end but the reference has this op."""
        return any(backend.name != "reference" for backend in self.choices.get(op, ()))

    def weights_changed(self, tensors: Sequence[Tensor]) -> None:
        for backend in {backend for choices in self.choices.values() for backend in choices}:
            backend.weights_changed(tensors)

    def connect(self, group: ProcessGroup) -> None:
        """Let the back ends set up their own collectives. Otherwise the group's library runs them."""
        for backend in self.choices[calls.AllReduce]:
            if (flag := backend.connect(group)) is not None:
                self.collective_timeouts.append(flag)

    def run(self, call: Call) -> None:
        kernel = self.backend_for(call).kernels[type(call)]
        if self.observer is None:
            kernel(call)
        else:
            with self.observer(call):
                kernel(call)

    def embed(
        self,
        ids: Tensor,
        weight: Weight,
        first: int = 0,
        scale: float = 1.0,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        out = self.empty(ids.shape[0], weight.k, dtype=dtype)
        self.run(calls.Embed(ids, weight, first, scale, out))
        return out

    def take(self, x: Tensor, rows: Tensor | None) -> Tensor:
        if rows is None:
            return x
        out = self.empty(rows.shape[0], x.shape[1], dtype=x.dtype)
        self.run(calls.Take(x, rows, out))
        return out

    def add(
        self, x: Tensor, residual: Tensor, scale: float = 1.0, dtype: torch.dtype | None = None
    ) -> Tensor:
        out = self.empty(*x.shape, dtype=dtype)
        self.run(calls.Add(x, residual, scale, out))
        return out

    def concat(self, left: Tensor, right: Tensor) -> Tensor:
        out = self.empty(*left.shape[:2], left.shape[2] + right.shape[2])
        self.run(calls.Concat(left, right, out))
        return out

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = self.empty(*x.shape)
        self.run(calls.RMSNorm(x, weight, eps, out))
        return out

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        out = self.empty(*x.shape)
        self.run(calls.LayerNorm(x, weight, bias, eps, out))
        return out

    def add_rms_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float, scale: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """Return the normalized sum and the sum itself.

        The sum is the residual stream, and stays in float32. Rounding it to 16 bits in every layer would
        double the error of the logprobs.
        """
        out, total = self.empty(*x.shape), self.empty(*x.shape, dtype=torch.float32)
        self.run(calls.AddRMSNorm(x, residual, scale, weight, eps, out, total))
        return out, total

    def linear(
        self, x: Tensor, weight: Weight, bias: Tensor | None = None, dtype: torch.dtype | None = None
    ) -> Tensor:
        out = self.empty(x.shape[0], weight.n, dtype=dtype)
        self.run(calls.Linear(x, weight, bias, out))
        return out

    def head_linear(self, x: Tensor, weight: Weight, out: Tensor | None = None) -> Tensor:
        out = self.empty(*x.shape[:2], weight.n) if out is None else out
        self.run(calls.HeadLinear(x, weight, out))
        return out

    def activate(self, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        out = self.empty(*up.shape)
        self.run(calls.Activate(gate, up, activation, out))
        return out

    def mean_squares(self, q: Tensor, k: Tensor, q_count: int, k_count: int) -> Tensor:
        out = self.empty(q.shape[0], 2, dtype=torch.float32)
        self.run(calls.MeanSquares(q, k, q_count, k_count, out))
        return out

    def norm_all_heads(
        self, q: Tensor, k: Tensor, mean_squares: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float
    ) -> Tensor:
        out = self.empty(q.shape[0], q.shape[1] + k.shape[1])
        self.run(calls.NormAllHeads(q, k, mean_squares, q_weight, k_weight, eps, out))
        return out

    def scale_by_position(
        self, x: Tensor, positions: Tensor, growth: float, period: int, offset: int
    ) -> Tensor:
        out = self.empty(*x.shape)
        self.run(calls.ScaleByPosition(x, positions, growth, period, offset, out))
        return out

    def angles(self, positions: Tensor, frequencies: Tensor, scale: float = 1.0) -> Tensor:
        out = self.empty(positions.shape[0], 2 * frequencies.shape[0], dtype=torch.float32)
        self.run(calls.Angles(positions, frequencies, scale, out))
        return out

    def rope_write(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor | None,
        metadata: AttentionMetadata,
        k_cache: Tensor,
        v_cache: Tensor | None,
        *,
        angles: Tensor | None,
        rotary_start: int = 0,
        q_norm: Tensor | None = None,
        k_norm: Tensor | None = None,
        eps: float = 0.0,
        interleaved: bool = False,
    ) -> Tensor:
        out, where = self.empty(*q.shape), (metadata, k_cache, v_cache)
        self.run(
            calls.RopeWrite(q, k, v, q_norm, k_norm, eps, angles, rotary_start, *where, out, interleaved)
        )
        return out

    def rotate(self, x: Tensor, angles: Tensor) -> Tensor:
        out = self.empty(*x.shape)
        self.run(calls.Rotate(x, angles, False, out))
        return out

    def rotate_back(self, angles: Tensor, first: Attended, second: Attended | None = None) -> Tensor:
        """Merge the results of attention over one or two caches, and undo RoPE."""
        (x, lse), out = first, self.empty(*first[0].shape)
        self.run(calls.Rotate(x, angles, True, out, *((lse, *second) if second else ())))
        return out

    def compress(
        self,
        values: Tensor,
        gates: Tensor,
        tails: tuple[AttentionMetadata, Tensor],
        entries: tuple[AttentionMetadata, Tensor],
        *,
        position_bias: Tensor,
        norm: Tensor,
        eps: float,
        frequencies: Tensor,
    ) -> None:
        """`tails` and `entries` are the two caches, each after its metadata."""
        metadata, cache = entries
        weights = position_bias, norm, eps, frequencies
        self.run(calls.Compress(values, gates, *weights, *tails, metadata.slot_mapping, cache))

    def attend(
        self,
        q: Tensor,
        metadata: AttentionMetadata,
        k_cache: Tensor,
        v_cache: Tensor,
        scale: float,
        window: int = 0,
        sinks: Tensor | None = None,
        chunked: bool = False,
    ) -> Tensor:
        out = self.empty(*q.shape[:2], v_cache.shape[-1])
        self.run(calls.Attend(q, k_cache, v_cache, metadata, scale, window, sinks, out, None, chunked))
        return out

    def select_entries(
        self,
        q: Tensor,
        metadata: AttentionMetadata,
        k_cache: Tensor,
        top_k: int,
        *,
        head_weights: Tensor | None = None,
        scale: float = 1.0,
        span: int = 1,
        num_local: int = 0,
        group: ProcessGroup | None = None,
    ) -> Tensor:
        """Return a selection, [T, lists, top_k].

        `group` has the ranks that split the cache under DCP. Each selects among its own entries, and then
        keeps those that are among the best of all. That needs `head_weights`.
        """
        shape = len(q), q.shape[1] if head_weights is None else 1, top_k
        indices = self.empty(*shape, dtype=torch.int32)
        scores = None if group is None else self.empty(*shape, dtype=torch.float32)
        self.run(
            calls.SelectEntries(q, head_weights, k_cache, metadata, scale, span, num_local, indices, scores)
        )
        if group is None or scores is None:
            return indices
        all_indices, all_scores = (self.all_gather(x[:, 0], group) for x in (indices, scores))
        out = self.empty(*shape, dtype=torch.int32)
        self.run(calls.JoinSelections(all_indices, all_scores, group.rank, k_cache.shape[1], out))
        return out

    def attend_selected(
        self,
        q: Tensor,
        metadata: AttentionMetadata,
        k_cache: Tensor,
        v_cache: Tensor,
        scale: float,
        indices: Tensor,
        span: int = 1,
    ) -> Tensor:
        out = self.empty(*q.shape[:2], v_cache.shape[-1])
        self.run(calls.AttendSelected(q, k_cache, v_cache, metadata, indices, span, scale, out, None))
        return out

    def attend_partial(
        self,
        q: Tensor,
        metadata: AttentionMetadata,
        k_cache: Tensor,
        v_cache: Tensor,
        scale: float,
        *,
        window: int = 0,
        sinks: Tensor | None = None,
        indices: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Attend to part of what a softmax covers. Return the result, and the `lse` by which parts merge.

        `indices` is a selection of single entries. It cannot be combined with a window or sinks.
        """
        out = self.empty(*q.shape[:2], v_cache.shape[-1])
        lse = self.empty(*q.shape[:2], dtype=torch.float32)
        if indices is None:
            self.run(calls.Attend(q, k_cache, v_cache, metadata, scale, window, sinks, out, lse))
        else:
            assert not window and sinks is None
            self.run(calls.AttendSelected(q, k_cache, v_cache, metadata, indices, 1, scale, out, lse))
        return out, lse

    def attend_across(
        self,
        q: Tensor,
        metadata: AttentionMetadata,
        k_cache: Tensor,
        v_cache: Tensor,
        scale: float,
        group: ProcessGroup,
        indices: Tensor | None = None,
    ) -> Tensor:
        """Attention under decode context parallelism (DCP), where each rank of `group` holds part of the KV.

        Every rank attends to its own blocks with the query heads of all ranks. The partial results then go
        back to the ranks that own the heads, which merge them. `indices` selects among this rank's entries.
        """
        num_tokens, num_heads = q.shape[:2]
        gathered = self.all_gather(q, group).flatten(1, 2)  # [T, ranks * num_heads, head_dim]
        part, lse = self.attend_partial(gathered, metadata, k_cache, v_cache, scale, indices=indices)
        del gathered  # frees the memory for the exchange
        # Each rank receives the partial results for its own heads only: [T, ranks, num_heads, ...].
        parts, lses = (self.all_to_all(x.unflatten(1, (group.size, num_heads)), group) for x in (part, lse))
        out = self.empty(num_tokens, num_heads, v_cache.shape[-1])
        self.run(calls.MergeAttnStates(parts, lses, out))
        return out

    def attend_expanded(
        self,
        q: Tensor,
        angles: Tensor | None,
        metadata: AttentionMetadata,
        k_cache: Tensor,
        weights: tuple[Weight, Weight],
        scale: float,
        group: ProcessGroup | None,
        out: Tensor,
    ) -> None:
        """`weights` is w_uk and w_uv. `group` has the ranks that split the cache under DCP.

        A rank can expand only for its own heads, so under DCP it gathers one sequence's latents at a time.
        """
        (w_uk, w_uv), block_table, req_pool_indices = weights, metadata.block_table, metadata.req_pool_indices
        call = calls.AttendExpanded(
            q, angles, k_cache, block_table, req_pool_indices, metadata.prefix_lens, metadata.query_lens,
            w_uk, w_uv, scale, CHUNK_ENTRIES, out,
        )  # fmt: skip
        if group is None:
            self.run(call)
        else:
            for first_row, prefix_len, count in zip(
                accumulate(call.query_lens, initial=0), call.prefix_lens, call.query_lens, strict=False
            ):
                self.run(self._gathered(call, slice(first_row, first_row + count), prefix_len, group))

    def _gathered(
        self, call: calls.AttendExpanded, rows: slice, prefix_len: int, group: ProcessGroup
    ) -> calls.AttendExpanded:
        """The part of `call` for one sequence, over a copy of all the ranks' blocks of it."""
        cache, count = call.k_cache, rows.stop - rows.start
        num_blocks = -(-(prefix_len + count) // (group.size * cache.shape[1]))
        blocks = call.block_table[:, :num_blocks].index_select(0, call.req_pool_indices[rows][:1])[0]
        # The ranks hold a sequence's blocks in turn, so [num_blocks, ranks] has them in order.
        gathered = self.all_gather(self.take(cache.flatten(1).view(torch.uint8), blocks), group)
        return replace(
            call,
            q=call.q[rows],
            angles=None if call.angles is None else call.angles[rows],
            k_cache=gathered.view(cache.dtype).view(-1, *cache.shape[1:]),
            block_table=torch.arange(num_blocks * group.size, dtype=torch.int32, device=blocks.device)[None],
            req_pool_indices=blocks.new_zeros(count),
            prefix_lens=(prefix_len,),
            query_lens=(count,),
            out=call.out[rows],
        )

    def select_experts(
        self,
        logits: Tensor,
        routing: Routing,
        bias: Tensor | None = None,
        table: Tensor | None = None,
        token_ids: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the chosen experts' ids and weights, both [T, top_k]."""
        ids = self.empty(logits.shape[0], routing.top_k, dtype=torch.int32)
        weights = self.empty(logits.shape[0], routing.top_k, dtype=torch.float32)
        self.run(calls.SelectExperts(logits, bias, routing, ids, weights, table, token_ids))
        return ids, weights

    def fused_moe(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        gate_up: Weight,
        down: Weight,
        activation: Activation,
        *,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        first_expert: int = 0,
        num_experts: int | None = None,
    ) -> Tensor:
        """Under expert parallelism, this rank's experts start at `first_expert`, of `num_experts` in all."""
        out = self.empty(x.shape[0], down.n)
        biases, shard = (gate_up_bias, down_bias), (first_expert, num_experts or len(down.data))
        self.run(calls.FusedMoE(x, ids, weights, gate_up, down, *biases, activation, *shard, out))
        return out

    def causal_conv1d(
        self,
        x: Tensor,
        weight: Tensor,
        metadata: RecurrentMetadata,
        cache: Tensor,
        records: Tensor | None = None,
    ) -> Tensor:
        out = self.empty(*x.shape)
        self.run(calls.CausalConv1d(x, weight, metadata, cache, out, records))
        return out

    def gated_delta_rule(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        metadata: RecurrentMetadata,
        cache: Tensor,
        *,
        decay: Tensor,
        beta: Tensor,
        decay_bias: Tensor,
        rate: Tensor,
        bound: float | None = None,
        records: Tensor | None = None,
    ) -> Tensor:
        out = self.empty(*v.shape)
        self.run(
            calls.GatedDeltaRule(q, k, v, decay, beta, decay_bias, rate, bound, metadata, cache, out, records)
        )
        return out

    def attention_residual(self, vectors: Sequence[Tensor], weight: Tensor, eps: float) -> Tensor:
        out = self.empty(*vectors[0].shape)
        self.run(calls.AttentionResidual(tuple(vectors), weight, eps, out))
        return out

    def mix_streams(
        self,
        streams: Tensor,
        added: tuple[Tensor, Tensor] | None,
        connection: HyperConnection,
        weight: Tensor,
        eps: float,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """`added` is a sublayer's output and its mixing. Return `out`, `total` and `next_mixing`."""
        (size, width), rows = connection.projection.shape, len(streams)
        out, total, count = self.empty(rows, len(weight)), self.empty(rows, width), width // len(weight)
        mixing = self.empty(rows, size - count, dtype=torch.float32) if size > count else None
        x, last_mixing = added or (None, None)
        self.run(calls.MixStreams(streams, x, last_mixing, *connection, weight, eps, out, total, mixing))
        return out, total, mixing

    def sample(self, logits: Tensor, settings: Tensor) -> Tensor:
        out = self.empty(logits.shape[0], dtype=torch.int32)
        self.run(calls.Sample(logits, settings, out))
        return out

    def log_sum_exp(self, logits: Tensor) -> Tensor:
        out = self.empty(logits.shape[0], dtype=torch.float32)
        self.run(calls.LogSumExp(logits, out))
        return out

    def all_reduce(self, x: Tensor, group: ProcessGroup | None) -> Tensor:
        if group is None or group.size == 1:
            return x
        out = self.empty(*x.shape, dtype=x.dtype)
        self.run(calls.AllReduce(x, group, out))
        return out

    def all_gather(self, x: Tensor, group: ProcessGroup | None) -> Tensor:
        if group is None or group.size == 1:
            return x.unsqueeze(1)
        out = self.empty(x.shape[0], group.size, *x.shape[1:], dtype=x.dtype)
        self.run(calls.AllGather(x, group, out))
        return out

    def all_to_all(self, x: Tensor, group: ProcessGroup) -> Tensor:
        out = self.empty(*x.shape, dtype=x.dtype)
        self.run(calls.AllToAll(x, group, out))
        return out


def choose(*backends: Backend) -> dict[type[Call], list[Backend]]:
    """For each op, list those of `backends` that have a kernel for it, in the order given."""
    return {op: [backend for backend in backends if op in backend.kernels] for op in calls.CALLS}
