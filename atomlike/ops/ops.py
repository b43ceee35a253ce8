"""`Ops`: all the math that a layer may do. This file has the ops on caches, and stateless_ops.py the others.

Each method allocates its outputs, describes the work as a call (calls.py has the shapes), and passes that to
`run`, which finds a back end for it. record.py overrides `run` to collect the calls instead.
"""

from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor

from atomlike.ops import calls
from atomlike.ops.batch import AttentionMetadata, RecurrentMetadata
from atomlike.ops.calls import ProcessGroup
from atomlike.ops.expansion import CHUNK_ENTRIES
from atomlike.ops.stateless_ops import StatelessOps
from atomlike.ops.weights import Weight

Attended = tuple[Tensor, Tensor | None]  # the result of attention, and its `lse` if that is needed


class Ops(StatelessOps):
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
