"""The least work of each op, whatever kernel runs it.

An op reads its inputs and writes its outputs once, and all activations count at the model's own precision.
What only moves data about costs nothing, so that an implementation cannot raise its floor by copying more.
"""

from collections.abc import Callable
from functools import singledispatch
from typing import Any

from torch import Tensor

from atomlike.costs.step import Step
from atomlike.costs.work import Flops, Work, nbytes, rate_of
from atomlike.ops import calls
from atomlike.ops.kv_layout import entry_bytes, values_in_keys
from atomlike.ops.weights import Weight


@singledispatch
def floor(call: calls.Call, step: Step) -> list[Work]:
    """The parts of a call's floor, whose times add up. A call that fuses several ops has one for each."""
    raise NotImplementedError(f"the op {call.name} has no floor in {__name__}")


def activations(step: Step, *tensors: Tensor | None) -> int:
    """The bytes of these tensors' rows, without padding rows."""
    present = [x for x in tensors if x is not None]
    return sum(min(len(x), step.num_tokens) * x.shape[1:].numel() for x in present) * step.itemsize


def weight_bytes(weight: Weight) -> float:
    """Its values and scales. 8-bit formats have so few scales that those are not counted."""
    values = len(weight.data) * weight.n * weight.k if weight.data.dim() == 3 else weight.n * weight.k
    group_scales = values / weight.group * weight.scale.itemsize if weight.scale is not None else 0
    return values * weight.format.bits / 8 + (group_scales if weight.format.bits < 8 else 0)


def product(weight: Weight, rows: float) -> Flops:
    """`rows` rows by one matrix, at the peak rate of its format. 4-bit integers multiply as 8-bit ones."""
    rate = "fp4" if weight.format.codes == "e2m1" else rate_of(weight.format.dtype)
    return Flops({rate: 2.0 * rows * weight.n * weight.k})


def _rows(step: Step, x: Tensor) -> int:
    return min(len(x), step.num_tokens)


def _streaming(reads: str, vectors: str = "") -> Callable[[Any, Step], list[Work]]:
    """The floor of an op that reads the activations named in `reads` and the weights named in `vectors`."""

    def work(call: Any, step: Step) -> list[Work]:
        read = activations(step, *(getattr(call, name) for name in reads.split()))
        read += nbytes(*(getattr(call, name) for name in vectors.split()))
        return [Work(read, activations(step, *(getattr(call, name) for name in call.writes)))]

    return work


floor.register(calls.Embed, _streaming("out"))
floor.register(calls.Add, _streaming("x residual"))
floor.register(calls.RMSNorm, _streaming("x", "weight"))
floor.register(calls.LayerNorm, _streaming("x", "weight bias"))
floor.register(calls.JoinSelections, _streaming("indices scores"))
floor.register(calls.AddRMSNorm, _streaming("x residual", "weight"))
floor.register(calls.Activate, _streaming("gate up"))
floor.register(calls.NormAllHeads, _streaming("q k", "q_weight k_weight"))
floor.register(calls.Angles, _streaming(""))
floor.register(calls.SelectExperts, _streaming("logits", "bias"))
floor.register(calls.Sample, _streaming("logits"))
floor.register(calls.LogSumExp, _streaming("logits"))


@floor.register
def _moves_data(call: calls.Take | calls.Concat | calls.MergeAttnStates, step: Step) -> list[Work]:
    return []


@floor.register
def _fusable(call: calls.MeanSquares | calls.ScaleByPosition, step: Step) -> list[Work]:
    """These could be done by an op that has the same rows in hand already."""
    return []


@floor.register
def _mix(call: calls.AttentionResidual, step: Step) -> list[Work]:
    return [Work(activations(step, *call.vectors) + nbytes(call.weight), activations(step, call.out))]


@floor.register
def _mix_streams(call: calls.MixStreams, step: Step) -> list[Work]:
    """Streams that nothing is added to are only copied, and those in front of the LM head are not kept."""
    read = activations(step, call.streams, call.x, call.mixing) + nbytes(call.projection, call.weight)
    total = None if call.x is None or call.next_mixing is None else call.total
    return [Work(read, activations(step, call.out, total, call.next_mixing))]


@floor.register
def _linear(call: calls.Linear, step: Step) -> list[Work]:
    read = weight_bytes(call.weight) + nbytes(call.bias) + activations(step, call.x)
    return [Work(read, activations(step, call.out), product(call.weight, _rows(step, call.x)))]


def latent_projection(weight: Weight, rows: int) -> Work:
    """One of MLA's two matrices for each head. Absorbing it takes as many FLOPs as expanding the new rows.

    Its activations depend on which of those is done, so they are not counted.
    """
    return Work(weight_bytes(weight), flops=product(weight, rows * len(weight.data)))


@floor.register
def _head_linear(call: calls.HeadLinear, step: Step) -> list[Work]:
    return [latent_projection(call.weight, _rows(step, call.x))]


@floor.register
def _experts(call: calls.FusedMoE, step: Step) -> list[Work]:
    rows = len(call.down.data) * step.expert_rows(len(call.x))
    weights = weight_bytes(call.gate_up) + weight_bytes(call.down) + nbytes(call.gate_up_bias, call.down_bias)
    read = weights * step.expert_tiles(len(call.x)) + activations(step, call.x)
    return [Work(read, activations(step, call.out), product(call.gate_up, rows) + product(call.down, rows))]


@floor.register
def _rope_write(call: calls.RopeWrite, step: Step) -> list[Work]:
    """Features of q that are neither normalized nor rotated could stay where they are."""
    rotated = 0 if call.angles is None else call.angles.shape[1]
    q, entries = activations(step, call.q[..., :rotated] if call.q_norm is None else call.q), (call.k, call.v)
    stored = activations(step, *entries) / step.itemsize * call.k_cache.itemsize / step.dcp_size
    return [Work(q + activations(step, *entries), q + stored)]


@floor.register
def _rotate(call: calls.Rotate, step: Step) -> list[Work]:
    """Only the rotated features count. One softmax over both caches would need no merge."""
    rotated = activations(step, call.x[..., : call.angles.shape[1]])
    return [Work(rotated, rotated)]


@floor.register
def _compress(call: calls.Compress, step: Step) -> list[Work]:
    """Only the tails that a later step may pool need to be stored."""
    ratio, groups = len(call.position_bias), call.values.shape[1] // len(call.norm)
    tail, entries = call.tails[0, 0].nbytes, int(step.ends_group(ratio).sum())
    read = step.query_len * tail + step.pooled_earlier(ratio, groups) * tail / groups
    written = min(step.query_len, groups * ratio) * tail + entries * call.cache[0, 0].nbytes
    weights = nbytes(call.position_bias, call.norm) if entries else 0
    return [Work(step.num_seqs * read + weights, step.num_seqs * written)]


def latent_attention(cache: Tensor, latent_dim: int, num_heads: int, step: Step) -> Work:
    """MLA over `cache`, in whichever of its absorbed and expanded forms takes fewer FLOPs."""
    (key_dim, value_dim), rope_dim = step.expanded_dims, cache.shape[3] - latent_dim
    pairs, earlier = float(step.seq_lens.sum()), int(step.seq_lens[0]) - 1
    absorbed = pairs * (2 * latent_dim + rope_dim)
    expanded = pairs * (key_dim + rope_dim + value_dim) + earlier * latent_dim * (key_dim + value_dim)
    head_bytes = step.num_tokens * num_heads * step.itemsize
    return Work(
        step.num_seqs * step.entries() * cache[0, 0].nbytes + head_bytes * (key_dim + rope_dim),
        head_bytes * value_dim,
        Flops({"bf16": 2 * step.num_seqs * num_heads * min(absorbed, expanded)}),
    )


def paged_attention(call: calls.Attend, step: Step) -> Work:
    """Attention in the form in which the call gives it. A sequence's rows share one read of its entries."""
    (_, num_heads, head_dim), v_head_dim = call.q.shape, call.out.shape[2]
    pairs = float((step.seq_lens - step.oldest_entries(call.window, call.chunked)).sum())
    entry = entry_bytes(call.k_cache, call.v_cache)
    return Work(
        step.num_seqs * step.entries(call.window, call.chunked) * entry + activations(step, call.q),
        activations(step, call.out),
        Flops({rate_of(call.q.dtype): 2 * step.num_seqs * pairs * num_heads * (head_dim + v_head_dim)}),
    )


def _is_latent(call: calls.Attend | calls.AttendSelected) -> bool:
    return call.v_cache.shape[3] < call.k_cache.shape[3] and values_in_keys(call.k_cache, call.v_cache)


@floor.register
def _attend(call: calls.Attend, step: Step) -> list[Work]:
    if _is_latent(call):
        return [latent_attention(call.k_cache, call.v_cache.shape[3], call.q.shape[1], step)]
    return [paged_attention(call, step)]


@floor.register
def _attend_expanded(call: calls.AttendExpanded, step: Step) -> list[Work]:
    """It has the floors of the absorbed form's calls. Those rotate the queries in the cache write, which here
    counts only one head of them."""
    rotated = 0 if call.angles is None else activations(step, call.q[:, 1:, call.w_uk.k :])
    return [
        latent_attention(call.k_cache, call.w_uk.n, call.q.shape[1] * step.dcp_size, step),
        *(latent_projection(weight, _rows(step, call.q)) for weight in (call.w_uk, call.w_uv)),
        Work(rotated, rotated),
    ]


@floor.register
def _select_entries(call: calls.SelectEntries, step: Step) -> list[Work]:
    """A row that keeps all its entries need not score them. The choice itself is taken to cost nothing."""
    unscored = call.indices.shape[2] * call.span if call.scores is None else 0
    scored = step.seq_lens[step.seq_lens > unscored]
    read = step.num_seqs * scored.max(initial=0) * call.k_cache[0, 0].nbytes
    read += activations(step, call.q, call.head_weights) * len(scored) / step.query_len
    flops = Flops({rate_of(call.q.dtype): 2.0 * step.num_seqs * scored.sum() * call.q[0].numel()})
    return [Work(read, activations(step, call.indices, call.scores), flops)]


@floor.register
def _attend_selected(call: calls.AttendSelected, step: Step) -> list[Work]:
    """MLA may instead mask its expanded form, which takes fewer FLOPs where most entries are selected."""
    (_, num_heads, head_dim), v_head_dim, top_k = call.q.shape, call.out.shape[2], call.indices.shape[2]
    count = 2.0 * step.num_seqs * step.selected(top_k, call.span).sum() * num_heads * (head_dim + v_head_dim)
    queries, out = float(activations(step, call.q)), activations(step, call.out)
    entry = entry_bytes(call.k_cache, call.v_cache)
    if _is_latent(call):
        dense = latent_attention(call.k_cache, v_head_dim, num_heads, step)
        queries, out = dense.read - step.num_seqs * step.entries() * entry, round(dense.written)
        count = min(count, dense.flops.total)
    read = step.num_seqs * step.selected_entries(top_k, call.span) * entry + activations(step, call.indices)
    return [Work(read + queries, out, Flops({rate_of(call.q.dtype): count}))]


def _states(call: calls.CausalConv1d | calls.GatedDeltaRule, step: Step) -> tuple[int, int]:
    """The bytes of state that are read and written. ReplaySSM lets a decode step write records instead."""
    states = step.num_seqs * call.cache[0].nbytes
    read = states if step.context > step.query_len else 0
    if call.records is not None and step.decoding:
        return read, step.num_tokens * call.records[0, 0].nbytes
    return read, states


@floor.register
def _conv(call: calls.CausalConv1d, step: Step) -> list[Work]:
    read, written = _states(call, step)
    return [
        Work(read + activations(step, call.x) + nbytes(call.weight), written + activations(step, call.out))
    ]


@floor.register
def _delta(call: calls.GatedDeltaRule, step: Step) -> list[Work]:
    """A row takes three products with the state: to predict its value, to update it, and to read it."""
    read, written = _states(call, step)
    read += activations(step, call.q, call.k, call.v, call.decay, call.beta)
    flops = Flops({"bf16": 6.0 * step.num_tokens * call.cache[0].numel()})
    return [Work(read, written + activations(step, call.out), flops)]


# Every rank has a link to each other rank, and all links carry data at once.


@floor.register
def _all_reduce(call: calls.AllReduce, step: Step) -> list[Work]:
    """Each rank is sent its slice by every peer, and sends every peer that slice's sum."""
    size = activations(step, call.x)
    return [Work(size, size, exchanged=2 * size / call.group.size)]


@floor.register
def _exchange(call: calls.AllGather | calls.AllToAll, step: Step) -> list[Work]:
    size = activations(step, call.out)
    return [Work(activations(step, call.x), size, exchanged=size / call.group.size)]
