"""What the ops of sparse_calls.py compute, in plain float32 torch."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from atomlike.ops import calls


def _read(cache: Tensor, blocks: Tensor, entries: Tensor, head: int) -> Tensor:
    """[entries, width] of one sequence. They are moved as bytes, because not every device can index FP8."""
    where = blocks[entries // cache.shape[1]].long(), entries % cache.shape[1], head
    return cache.view(torch.uint8)[where].view(cache.dtype).float()


def _best_in_order(scores: Tensor, count: int) -> Tensor:
    """The ascending indices of the `count` largest scores. Among equal ones, the first are taken."""
    return scores.argsort(descending=True, stable=True)[..., :count].sort().values


def layer_norm(call: calls.LayerNorm) -> None:
    call.out.copy_(F.layer_norm(call.x.float(), call.weight.shape, call.weight, call.bias, call.eps))


def select_entries(call: calls.SelectEntries) -> None:
    metadata, top_k = call.metadata, call.indices.shape[2]
    for row, seq_len in enumerate(metadata.seq_lens.tolist()):
        blocks = metadata.block_table[metadata.req_pool_indices[row]]
        keys = _read(call.k_cache, blocks, torch.arange(seq_len, device=blocks.device), 0)
        scores = call.q[row].float() @ keys.T * call.scale  # [index heads, seq_len]
        if call.head_weights is not None:
            scores = call.head_weights[row, None].float() @ scores.relu()
        num_runs = -(-seq_len // call.span)
        scores = F.pad(scores, (0, -seq_len % call.span), value=-math.inf)
        scores = scores.unflatten(1, (num_runs, call.span)).amax(-1)  # [lists, num_runs]
        scores[:, max(num_runs - call.num_local, 0) :] = math.inf
        chosen, padding = _best_in_order(scores, top_k), (0, max(top_k - num_runs, 0))
        call.indices[row] = F.pad(chosen, padding, value=-1)
        if call.scores is not None:
            call.scores[row] = F.pad(scores.gather(1, chosen), padding, value=-math.inf)


def join_selections(call: calls.JoinSelections) -> None:
    (_, num_ranks, top_k), size = call.indices.shape, call.block_size
    call.out.fill_(-1)
    for row, indices in enumerate(call.indices):
        listed = indices >= 0
        entries, ranks = indices[listed], listed.nonzero()[:, 0]
        order = ((entries // size * num_ranks + ranks) * size + entries % size).argsort()
        chosen = order[_best_in_order(call.scores[row][listed][order], top_k)]
        own = entries[chosen[ranks[chosen] == call.rank]]
        call.out[row, 0, : len(own)] = own


def attend_selected(call: calls.AttendSelected) -> None:
    metadata, group = call.metadata, call.q.shape[1] // call.k_cache.shape[2]
    offsets = torch.arange(call.span, device=call.q.device)
    for row, seq_len in enumerate(metadata.seq_lens.tolist()):
        blocks = metadata.block_table[metadata.req_pool_indices[row]]
        for kv_head, runs in enumerate(call.indices[row]):
            entries = (runs[runs >= 0, None] * call.span + offsets).flatten()
            k, v = (
                _read(x, blocks, entries[entries < seq_len], kv_head) for x in (call.k_cache, call.v_cache)
            )
            heads = slice(kv_head * group, (kv_head + 1) * group)
            scores = call.q[row, heads].float() @ k.T * call.scale
            call.out[row, heads] = scores.softmax(-1) @ v
            if call.lse is not None:
                call.lse[row, heads] = scores.logsumexp(-1)
