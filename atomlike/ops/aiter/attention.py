"""AITER's fused RoPE and cache write, and its paged attention.

Only these Triton kernels of AITER can read our pools, in which a layer's blocks lie far apart. Prefill goes
to its assembly flash attention where it can (flash.py).
"""

from dataclasses import dataclass, replace
from functools import cache
from weakref import WeakKeyDictionary

import torch
import triton.language as tl
from torch import Tensor

from atomlike.ops import calls
from atomlike.ops.aiter.flash import GroupedPrefill, attend_grouped
from atomlike.ops.aiter.shared import HALVES, find
from atomlike.ops.batch import AttentionMetadata
from atomlike.ops.expansion import runs_of
from atomlike.ops.kv_layout import values_in_keys
from atomlike.ops.triton.cards import Tile
from atomlike.ops.triton.execute import execute
from atomlike.ops.triton.launch import cdiv, kernel, launch, padded
from atomlike.ops.triton.tiles import row_at, tile_coords

_TILE = Tile(1, 1024)


def _power_of_two(size: int) -> bool:
    return size == padded(size)


@cache
def _counting(num_tokens: int, device: torch.device) -> Tensor:
    return torch.arange(num_tokens, device=device)


def takes_rope_write(call: calls.RopeWrite) -> bool:
    """The two halves of a whole head must rotate, with no QK-norm. FP8 caches are declined, because AITER
    does not clamp to them."""
    head_dim, block_size = call.q.shape[2], call.k_cache.shape[1]
    if call.angles is None or call.v is None or call.q_norm is not None or call.k_norm is not None:
        return False
    whole = call.angles.shape[1] == call.v.shape[2] == head_dim and not call.interleaved
    return (
        whole
        and _power_of_two(head_dim)
        and _power_of_two(block_size)
        and call.k_cache.dtype == torch.bfloat16
    )


def rope_write(call: calls.RopeWrite) -> None:
    assert call.angles is not None
    # AITER looks angles up by position, and ours are by row.
    num_tokens = _counting(padded(len(call.q)), call.q.device)[: len(call.q)]
    cos, sin = call.angles.chunk(2, dim=1)
    find("ops.triton.fusions.fused_kv_cache.fused_qk_rope_reshape_and_cache")(
        call.q, call.k, call.v, call.k_cache, call.v_cache, call.metadata.slot_mapping, num_tokens, cos, sin,
        k_scale=None, v_scale=None, is_neox=True, flash_layout=True, apply_scale=False,
        q_out=call.out, output_zeros=False,
    )  # fmt: skip


def _latent(call: calls.Attend) -> bool:
    return values_in_keys(call.k_cache, call.v_cache) and call.v_cache.shape[3] < call.k_cache.shape[3]


def takes_attend(call: calls.Attend) -> bool:
    """Sliding windows are declined because AITER reads from before them, and so is DCP, which needs `lse`.

    AITER is given one length for each sequence and masks its rows causally, so other steps are declined too.
    """
    if not call.metadata.causal:
        return False
    (_, block_size, _, head_dim), v_head_dim = call.k_cache.shape, call.v_cache.shape[3]
    typed = call.q.dtype in HALVES and call.k_cache.dtype in (call.q.dtype, find("dtypes").fp8)
    if not typed or call.window or call.lse is not None or not _power_of_two(block_size) or block_size < 16:
        return False
    if _latent(call):
        # AITER's MLA prefill kernel rounds the softmax weights to the cache's type, so with FP8 it loses the
        # small ones. With any type it never splits a long cache, and its grid can exceed HIP's limit.
        plain = call.metadata.max_query_len == 1 and call.sinks is None
        return plain and _power_of_two(v_head_dim) and _power_of_two(head_dim - v_head_dim)
    return head_dim == v_head_dim


@kernel
def by_sequence(
    at, block_table, block_table_row, req_pool_indices, seq_lens, query_start_loc, tables, tables_row,
    seqused_k, BLOCK_SIZE: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    """Gather each sequence's blocks and length."""
    sequence, _, _ = tile_coords(at)
    first, end = tl.load(query_start_loc + sequence), tl.load(query_start_loc + sequence + 1)
    length = tl.load(seq_lens + end - 1, first < end, other=0)
    blocks = row_at(block_table, tl.load(req_pool_indices + first, first < end, other=0), block_table_row)
    tl.store(seqused_k + sequence, length)
    for start in range(0, tables_row, N):
        index = start + tl.arange(0, N)
        # Block 0 stands in for stale block ids, which AITER turns into addresses before it masks them.
        block = tl.load(blocks + index, index * BLOCK_SIZE < length, other=0)
        tl.store(row_at(tables, sequence, tables_row) + index, block, index < tables_row)


@kernel
def zero_tails(
    at, tables, tables_row, seqused_k, cache, cache_block,
    BLOCK_SIZE: tl.constexpr, ENTRY: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    """Zero the rest of each sequence's last block.

    AITER weighs those entries by zero but does read them, and an earlier request may have left NaN there.
    """
    sequence, _, _ = tile_coords(at)
    length = tl.load(seqused_k + sequence)
    if length % BLOCK_SIZE != 0:
        last = row_at(
            cache, tl.load(row_at(tables, sequence, tables_row) + length // BLOCK_SIZE), cache_block
        )
        for start in range(length % BLOCK_SIZE * ENTRY, BLOCK_SIZE * ENTRY, N):
            index = start + tl.arange(0, N)
            tl.store(last + index, 0.0, index < BLOCK_SIZE * ENTRY)


@dataclass(frozen=True)
class _SequenceTables:
    first_cache: int  # the address of the cache of the step's first layer
    tables: Tensor  # [B, blocks]
    seqused_k: Tensor  # [B]


_TABLES = WeakKeyDictionary[AttentionMetadata, _SequenceTables]()


def _sequence_tables(metadata: AttentionMetadata, cache: Tensor) -> _SequenceTables:
    """A step's first layer makes these for all its layers.

    A recorded step runs again and again with the same `metadata`, so that layer fills them every time.
    """
    num_seqs, block_size = len(metadata.query_start_loc) - 1, cache.shape[1]
    if metadata not in _TABLES:
        width, empty = 16 * cdiv(metadata.max_seq_len + 64, 16 * block_size), metadata.block_table.new_empty
        _TABLES[metadata] = _SequenceTables(cache.data_ptr(), empty(num_seqs, width), empty(num_seqs))
    if (made := _TABLES[metadata]).first_cache == cache.data_ptr():
        fill = launch(
            by_sequence, (num_seqs,), _TILE,
            block_table=metadata.block_table, req_pool_indices=metadata.req_pool_indices,
            seq_lens=metadata.seq_lens, query_start_loc=metadata.query_start_loc, tables=made.tables,
            seqused_k=made.seqused_k, BLOCK_SIZE=block_size, N=_TILE.n,
        )  # fmt: skip
        execute([fill], cache.device)
    return made


def attend(call: calls.Attend) -> None:
    """Unlike the reference, this leaves a padding row's output undefined."""
    prefill = GroupedPrefill.of(call)
    if prefill is None or not (runs := runs_of(call.metadata, prefill)):
        _attend_paged(call)
        return
    for run in runs:
        part = replace(call, q=call.q[run.rows], metadata=run.metadata, out=call.out[run.rows])
        if run.expanded:
            attend_grouped(part, prefill.capacity)
        else:
            _attend_paged(part)


def _attend_paged(call: calls.Attend) -> None:
    metadata, latent = call.metadata, _latent(call)
    values = call.k_cache if latent else call.v_cache
    made, (_, block_size, num_heads, head_dim) = _sequence_tables(metadata, values), values.shape
    tables, seqused_k = made.tables, made.seqused_k
    zero = launch(
        zero_tails, (len(tables),), _TILE,
        tables=tables, seqused_k=seqused_k, cache=values, BLOCK_SIZE=block_size, ENTRY=num_heads * head_dim,
        N=_TILE.n,
    )  # fmt: skip
    execute([zero], values.device)
    common = {
        "cu_seqlens_q": metadata.query_start_loc,
        "seqused_k": seqused_k,
        "softmax_scale": call.scale,
        "causal": True,
    }
    if latent:
        kv_lora_rank = call.v_cache.shape[3]
        find("ops.triton.attention.mla.mla_decode_fwd")(
            call.q, call.k_cache, call.out, max_seqlen_kv=metadata.max_seq_len, block_tables=tables,
            kv_lora_rank=kv_lora_rank, qk_rope_head_dim=head_dim - kv_lora_rank, q_descale=None,
            kv_descale=None, **common,
        )  # fmt: skip
    else:
        find("ops.triton.attention.unified_attention.unified_attention")(
            call.q, call.k_cache, call.v_cache, call.out, max_seqlen_q=metadata.max_query_len,
            max_seqlen_k=metadata.max_seq_len, window_size=(-1, -1), block_table=tables, softcap=0,
            q_descale=None, k_descale=None, v_descale=None, sinks=call.sinks, **common,
        )  # fmt: skip
