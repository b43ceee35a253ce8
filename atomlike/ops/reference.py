"""What each op computes, in plain float32 torch. Every other back end is tested against this one."""

import math
from collections.abc import Callable
from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor

from atomlike.ops import calls, scaling_reference, sparse_reference
from atomlike.ops.backend import Backend
from atomlike.ops.batch import NO_REPLAY, PREVIOUS_ROW
from atomlike.ops.weights import Weight
from atomlike.protocol.cache_spec import ZERO_STATE

_QUERY_ROWS = 256  # attention scores are made for this many rows at a time


def _rms(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    x = x.float()
    return x if weight is None else x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


def _activated(gate: Tensor, up: Tensor, activation: calls.Activation) -> Tensor:
    gate, up, a, b = gate.float(), up.float(), activation.a, activation.b
    if activation.kind == "clamped":
        gate = gate.clamp(max=b)
        return gate * torch.sigmoid(a * gate) * (up.clamp(-b, b) + 1)
    if activation.kind == "clamped_silu":
        return F.silu(gate.clamp(max=b)) * up.clamp(-b, b)
    if activation.kind == "situ":
        return a * torch.tanh(gate / a) * torch.sigmoid(gate) * b * torch.tanh(up / b)
    if activation.kind == "gelu":
        return F.gelu(gate, approximate="tanh") * up
    if activation.kind == "product":
        return gate * up
    return (F.silu(gate) if activation.kind == "silu" else torch.sigmoid(gate)) * up


def embed(call: calls.Embed) -> None:
    ids = call.ids.long() - call.first
    inside = (ids >= 0) & (ids < call.weight.n)
    call.out.copy_(call.weight.dense()[ids * inside] * inside[:, None] * call.scale)


def take(call: calls.Take) -> None:
    call.out.copy_(call.x[call.rows.long()])


def add(call: calls.Add) -> None:
    call.out.copy_(call.residual.float() + call.scale * call.x.float())


def concat(call: calls.Concat) -> None:
    call.out.copy_(torch.cat((call.left, call.right), dim=-1))


def norm(call: calls.RMSNorm) -> None:
    call.out.copy_(_rms(call.x, call.weight, call.eps))


def add_norm(call: calls.AddRMSNorm) -> None:
    total = call.residual.float() + call.scale * call.x.float()
    call.total.copy_(total)
    call.out.copy_(_rms(total, call.weight, call.eps))


def _product(x: Tensor, weight: Weight, bias: Tensor | None, step: Tensor) -> Tensor:
    """`step` has the rows of the whole step, in the activations' type, from which any rounding starts."""
    rounding = weight.rounding(len(step))
    return F.linear(rounding(x.to(step.dtype)) if rounding else x.float(), weight.dense(), bias)


def linear(call: calls.Linear) -> None:
    call.out.copy_(_product(call.x, call.weight, call.bias, call.x))


def head_linear(call: calls.HeadLinear) -> None:
    call.out.copy_(torch.einsum("thk,hnk->thn", call.x.float(), call.weight.dense()))


def activate(call: calls.Activate) -> None:
    call.out.copy_(_activated(call.gate, call.up, call.activation))


def angles(call: calls.Angles) -> None:
    radians = call.positions.float()[:, None] * call.frequencies
    call.out.copy_(torch.cat((radians.cos(), radians.sin()), dim=-1) * call.scale)


def _rotated(x: Tensor, cos_sin: Tensor | None, start: int, interleaved: bool = False) -> Tensor:
    if cos_sin is None:
        return x
    cos, sin = cos_sin[:, None].chunk(2, dim=-1)
    end = start + cos_sin.shape[-1]
    pair_axis, shape = (-1, (-1, 2)) if interleaved else (-2, (2, -1))
    low, high = x[..., start:end].unflatten(-1, shape).unbind(pair_axis)
    turned = torch.stack((low * cos - high * sin, high * cos + low * sin), pair_axis).flatten(-2)
    return torch.cat((x[..., :start], turned, x[..., end:]), dim=-1)


def _raw(cache: Tensor) -> Tensor:
    """torch cannot index FP8 tensors on every device, so they are moved as bytes."""
    return cache.view(torch.uint8) if cache.element_size() == 1 else cache


def _store(values: Tensor, cache: Tensor, slot_mapping: Tensor) -> None:
    stored = slot_mapping >= 0
    slots, block_size = slot_mapping[stored].long(), cache.shape[1]
    if cache.element_size() == 1:
        values = values.float().clamp(-torch.finfo(cache.dtype).max, torch.finfo(cache.dtype).max)
    _raw(cache)[slots // block_size, slots % block_size] = _raw(values[stored].to(cache.dtype))


def rope_write(call: calls.RopeWrite) -> None:
    rope = call.angles, call.rotary_start, call.interleaved
    call.out.copy_(_rotated(_rms(call.q, call.q_norm, call.eps), *rope))
    _store(_rotated(_rms(call.k, call.k_norm, call.eps), *rope), call.k_cache, call.metadata.slot_mapping)
    if call.v is not None and call.v_cache is not None:
        _store(call.v, call.v_cache, call.metadata.slot_mapping)


def rotate(call: calls.Rotate) -> None:
    x, (cos, sin) = call.x.float(), call.angles.chunk(2, dim=-1)
    if call.other is not None:
        assert call.lse is not None and call.other_lse is not None
        x = x.lerp(call.other.float(), (call.other_lse - call.lse).sigmoid()[..., None])
    cos_sin = torch.cat((cos, -sin if call.backwards else sin), dim=-1)
    call.out.copy_(_rotated(x, cos_sin, x.shape[-1] - cos_sin.shape[-1], interleaved=True))


def compress(call: calls.Compress) -> None:
    metadata, block_size = call.metadata, call.tails.shape[1]
    (ratio, width), head_dim = call.position_bias.shape, len(call.norm)
    _store(torch.cat((call.values, call.gates), dim=-1)[:, None], call.tails, metadata.slot_mapping)
    ends = call.slot_mapping >= 0
    starts = metadata.seq_lens[ends].long() - ratio
    # The tokens that each softmax covers: [groups, tokens]. Those before the sequence's start get no weight.
    offsets = torch.arange(ratio - ratio * width // head_dim, ratio, device=starts.device)
    positions = starts[:, None] + offsets
    present = positions.clamp(min=0)
    blocks = metadata.block_table[metadata.req_pool_indices[ends, None].long(), present // block_size].long()
    values, gates = call.tails[blocks, present % block_size, 0].float().chunk(2, dim=-1)
    gates = (gates + call.position_bias[offsets % ratio]).masked_fill(positions[..., None] < 0, -math.inf)
    values, gates = (
        torch.where(offsets[:, None] < 0, x[..., :head_dim], x[..., -head_dim:]) for x in (values, gates)
    )
    entries = _rms((values * gates.softmax(1)).sum(1, keepdim=True), call.norm, call.eps)
    radians = starts.float()[:, None] * call.frequencies
    cos_sin = torch.cat((radians.cos(), radians.sin()), dim=-1)
    entries = _rotated(entries, cos_sin, head_dim - cos_sin.shape[-1], interleaved=True)
    _store(entries, call.cache, call.slot_mapping[ends])


def attend(call: calls.Attend) -> None:
    row = 0
    for req_pool_idx, run in groupby(call.metadata.req_pool_indices.tolist()):
        end = row + len(list(run))
        for first in range(row, end, _QUERY_ROWS):
            _attend_rows(call, req_pool_idx, slice(first, min(first + _QUERY_ROWS, end)))
        row = end


def _attend_rows(call: calls.Attend, req_pool_idx: int, rows: slice) -> None:
    seq_lens = call.metadata.seq_lens[rows, None]
    oldest = call.oldest_entries(seq_lens)
    entries = torch.arange(int(oldest.min()), int(seq_lens.max()), device=seq_lens.device)
    block_size, num_kv_heads = call.k_cache.shape[1:3]
    where = call.metadata.block_table[req_pool_idx, entries // block_size].long(), entries % block_size
    k, v = (_raw(cache)[where].view(cache.dtype).float() for cache in (call.k_cache, call.v_cache))
    scores = (
        torch.einsum("tgrd,egd->tgre", call.q[rows].float().unflatten(1, (num_kv_heads, -1)), k) * call.scale
    )
    scores.masked_fill_(((entries < oldest) | (entries >= seq_lens))[:, None, None], -math.inf)
    lse = scores.logsumexp(-1)
    if call.sinks is not None:
        lse = torch.logaddexp(lse, call.sinks.view(num_kv_heads, -1))
    probs = (scores - lse.clamp(min=torch.finfo(torch.float32).min)[..., None]).exp()
    call.out[rows] = torch.einsum("tgre,egd->tgrd", probs, v).flatten(1, 2)
    if call.lse is not None:
        call.lse[rows] = lse.flatten(1)


def attend_expanded(call: calls.AttendExpanded) -> None:
    (_, num_heads, _), block_size, row = call.q.shape, call.k_cache.shape[1], 0
    q = _rotated(call.q.float(), call.angles, call.w_uk.k).to(call.q.dtype).float()
    w_uk, w_uv = call.w_uk.dense(), call.w_uv.dense()
    for prefix_len, count in zip(call.prefix_lens, call.query_lens, strict=True):
        entries = torch.arange(prefix_len + count, device=q.device)
        blocks = call.block_table[int(call.req_pool_indices[row]), entries // block_size].long()
        cached = _raw(call.k_cache)[blocks, entries % block_size].view(call.k_cache.dtype).float()
        latent, shared = cached[:, 0, : call.w_uk.n], cached[..., call.w_uk.n :].expand(-1, num_heads, -1)
        k = torch.cat((torch.einsum("el,hld->ehd", latent, w_uk), shared), dim=-1).to(call.q.dtype).float()
        v = torch.einsum("el,hdl->ehd", latent, w_uv).to(call.q.dtype).float()
        for positions in entries[prefix_len:].split(_QUERY_ROWS):
            rows = slice(row, row + len(positions))
            scores = torch.einsum("thd,ehd->the", q[rows], k) * call.scale
            scores.masked_fill_(entries > positions[:, None, None], -math.inf)
            call.out[rows], row = torch.einsum("the,ehd->thd", scores.softmax(-1), v), rows.stop


def merge(call: calls.MergeAttnStates) -> None:
    call.out.copy_((call.parts.float() * call.lse.softmax(1)[..., None]).sum(1))


def _best(values: Tensor, count: int) -> Tensor:
    return values.argsort(dim=-1, descending=True, stable=True)[..., :count]


def route(call: calls.SelectExperts) -> None:
    routing = call.routing
    if routing.scoring == "sqrtsoftplus":
        scores = F.softplus(call.logits).sqrt()
    else:
        scores = call.logits.softmax(-1) if routing.scoring == "softmax" else call.logits.sigmoid()
    biased = scores if call.bias is None else scores + call.bias
    if routing.groups > 1:
        grouped = biased.unflatten(-1, (routing.groups, -1))
        group_scores = grouped.topk(min(2, grouped.shape[-1])).values.sum(-1)
        excluded = torch.ones_like(group_scores, dtype=torch.bool)
        excluded.scatter_(-1, _best(group_scores, routing.top_groups), False)
        biased = grouped.masked_fill(excluded[..., None], -math.inf).flatten(-2)
    if call.table is None or call.token_ids is None:
        ids = _best(biased, routing.top_k)
        weights = scores.gather(-1, ids)
    else:
        ids, counts = call.table[call.token_ids.long().clamp(0, len(call.table) - 1)].long().chunk(2, -1)
        weights = scores.gather(-1, ids) * counts
    if routing.renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    call.ids.copy_(ids)
    call.weights.copy_(weights * routing.scale)


def experts(call: calls.FusedMoE) -> None:
    total = torch.zeros_like(call.out, dtype=torch.float32)
    local = call.ids - call.first
    for expert in local[(local >= 0) & (local < call.down.data.shape[0])].unique().tolist():
        rows, k_indices = (local == expert).nonzero(as_tuple=True)
        up_bias, down_bias = (None if b is None else b[expert] for b in (call.gate_up_bias, call.down_bias))
        gate, up = _product(call.x[rows], call.gate_up.select(expert), up_bias, call.x).chunk(2, -1)
        out = _product(_activated(gate, up, call.activation), call.down.select(expert), down_bias, call.x)
        total.index_add_(0, rows, out * call.weights[rows, k_indices, None])
    call.out.copy_(total)


def _recur(
    call: calls.CausalConv1d | calls.GatedDeltaRule,
    inputs: Tensor,
    advance: Callable[[Tensor, Tensor, int | None], Tensor],
) -> None:
    """Take each sequence's state through its records, and then through its rows of `inputs` [T, width].

    `advance(state, a token's inputs, row)` returns the next state, and writes that row of the output. A token
    that is replayed has no row.
    """
    metadata, replay, state = call.metadata, call.metadata.replay, call.cache[0]
    for row, (read, write) in enumerate(
        zip(metadata.state_reads.tolist(), metadata.state_writes.tolist(), strict=True)
    ):
        if read != PREVIOUS_ROW:
            state = torch.zeros_like(state) if read == ZERO_STATE else call.cache[read]
        if replay is not None and (state_len := int(replay.state_lens[row])) != NO_REPLAY:
            assert call.records is not None
            ring, position = call.records[int(replay.req_pool_indices[row])], int(replay.positions[row])
            fold_len, fold_write = int(replay.fold_lens[row]), int(replay.fold_writes[row])
            for replayed in () if read == PREVIOUS_ROW else range(state_len, position):
                state = advance(state, ring[replayed % len(ring)].float(), None)
                if fold_write >= 0 and replayed + 1 == fold_len:
                    call.cache[fold_write] = state
            ring[position % len(ring)] = inputs[row]
        state = advance(state, inputs[row].float(), row)
        if write >= 0:
            call.cache[write] = state


def conv(call: calls.CausalConv1d) -> None:
    def advance(state: Tensor, x: Tensor, row: int | None) -> Tensor:
        window = torch.cat((state, x[None]))
        if row is not None:
            call.out[row] = F.silu((window * call.weight).sum(0))
        return window[1:]

    _recur(call, call.x, advance)


def delta(call: calls.GatedDeltaRule) -> None:
    def unit(x: Tensor) -> Tensor:
        x = x.repeat_interleave(num_heads // x.shape[-2], dim=-2)
        return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)

    def advance(state: Tensor, inputs: Tensor, row: int | None) -> Tensor:
        k, v, decay, beta = inputs.split(widths)
        k, z = unit(k.view(call.k.shape[1:])), decay.view(num_heads, -1) + call.decay_bias
        g = -rate * F.softplus(z) if call.bound is None else call.bound * torch.sigmoid(rate * z)
        state = state * g.exp()[:, :, None]
        correction = beta.sigmoid()[:, None] * (v.view(num_heads, -1) - torch.einsum("hkv,hk->hv", state, k))
        state = state + k[:, :, None] * correction[:, None]
        if row is not None:
            call.out[row] = torch.einsum("hkv,hk->hv", state, q[row])
        return state

    num_heads, rate = call.v.shape[1], call.rate[:, None]
    q = unit(call.q.float()) * call.q.shape[-1] ** -0.5
    recorded = [x.flatten(1) for x in (call.k, call.v, call.decay, call.beta)]
    widths = [x.shape[1] for x in recorded]
    _recur(call, torch.cat(recorded, dim=1), advance)


def mix(call: calls.AttentionResidual) -> None:
    vectors = torch.stack(call.vectors, dim=1).float()
    probs = _rms(vectors, call.weight, call.eps).sum(-1).softmax(-1)
    call.out.copy_((vectors * probs[..., None]).sum(1))


def mix_streams(call: calls.MixStreams) -> None:
    hidden_size, eps = len(call.weight), call.mix_eps
    n = call.total.shape[1] // hidden_size
    streams = call.streams.float().unflatten(1, (-1, hidden_size)).expand(-1, n, -1)
    if call.x is not None and call.mixing is not None:
        post, matrix = call.mixing[:, :n, None], call.mixing[:, n:].unflatten(1, (n, n))
        streams = post * call.x.float()[:, None] + matrix.mT @ streams
    total = call.total.copy_(streams.flatten(1)).float()
    logits = F.linear(total, call.projection) * torch.rsqrt(total.square().mean(-1, keepdim=True) + call.eps)
    parts = (torch.arange(len(call.base), device=total.device) // n).clamp(max=2)
    logits = logits * call.scale[parts] + call.base
    pre = logits[:, :n, None].sigmoid() + eps
    call.out.copy_(_rms((pre * total.unflatten(1, (n, -1))).sum(1), call.weight, call.eps))
    if call.next_mixing is not None:
        matrix = logits[:, 2 * n :].unflatten(1, (n, n)).softmax(-1) + eps
        for axis in (1, *(2, 1) * (call.iterations - 1)):
            matrix = matrix / (matrix.sum(axis, keepdim=True) + eps)
        call.next_mixing.copy_(torch.cat((2 * logits[:, n : 2 * n].sigmoid(), matrix.flatten(1)), dim=1))


def sample(call: calls.Sample) -> None:
    temperature, top_k, top_p, min_p, uniform = call.settings.double().split(1, dim=-1)
    largest = call.logits.amax(-1, keepdim=True)
    usable = largest.isfinite()
    shifted = torch.where(usable, call.logits - largest, 0).double()
    probs = (shifted / torch.where(temperature > 0, temperature, 1)).exp()
    ranked, vocab_size = probs.sort(descending=True).values, probs.shape[-1]
    threshold = ranked.gather(-1, torch.where(top_k > 0, top_k.clamp(max=vocab_size), vocab_size).long() - 1)
    mass = (ranked * (ranked >= threshold)).cumsum(-1)
    needed = (mass < top_p * mass[:, -1:]).sum(-1, keepdim=True)
    threshold = torch.maximum(threshold, torch.where(top_p < 1, ranked.gather(-1, needed), 0)).maximum(min_p)
    running = (probs * (probs >= threshold)).cumsum(-1)
    drawn = (running <= uniform * running[:, -1:]).sum(-1, keepdim=True)
    token = torch.where(temperature > 0, drawn, shifted.argmax(-1, keepdim=True))
    call.out.copy_(torch.where(usable, token, -1)[:, 0])


def log_sum_exp(call: calls.LogSumExp) -> None:
    call.out.copy_(call.logits.logsumexp(-1))


def all_reduce(call: calls.AllReduce) -> None:
    call.group.all_reduce(call.x, call.out)


def all_gather(call: calls.AllGather) -> None:
    call.group.all_gather(call.x, call.out)


def all_to_all(call: calls.AllToAll) -> None:
    call.group.all_to_all(call.x, call.out)


_DEFINITIONS = (
    vars(scaling_reference) | vars(sparse_reference) | globals()
)  # each op's function has the op's name
REFERENCE = Backend("reference", {op: _DEFINITIONS[op.name] for op in calls.CALLS})
