"""AITER's fused RoPE and cache write, and its paged attention. These are its kernels that take a cache with a
free block stride; the assembly ones need each layer's blocks side by side, in a shuffled layout."""

from functools import cache

import torch
import triton.language as tl
from torch import Tensor

from atomlike.ops import calls
from atomlike.ops.aiter.shared import HALVES, find
from atomlike.ops.triton.cards import Tile
from atomlike.ops.triton.launch import cdiv, kernel, launch, padded
from atomlike.ops.triton.tiles import here, row_at


def _power_of_two(size: int) -> bool:
    return size == padded(size)


@cache
def _counting(rows: int, device: torch.device) -> Tensor:
    return torch.arange(rows, device=device)


def takes_rope_write(call: calls.RopeWrite) -> bool:
    """Whole heads rotated and no norm. Not FP8, which AITER stores without clamping."""
    width, block_size = call.q.shape[2], call.k_cache.shape[1]
    if call.angles is None or call.v is None or call.q_norm is not None or call.k_norm is not None:
        return False
    whole = call.angles.shape[1] == call.v.shape[2] == width
    return (
        whole and _power_of_two(width) and _power_of_two(block_size) and call.k_cache.dtype == torch.bfloat16
    )


def rope_write(call: calls.RopeWrite) -> None:
    assert call.angles is not None
    # AITER looks angles up by position, and ours are by row.
    rows = _counting(padded(len(call.q)), call.q.device)[: len(call.q)]
    cos, sin = call.angles.chunk(2, dim=1)
    find("ops.triton.fusions.fused_kv_cache.fused_qk_rope_reshape_and_cache")(
        call.q, call.k, call.v, call.k_cache, call.v_cache, call.metadata.slot_mapping, rows, cos, sin,
        k_scale=None, v_scale=None, is_neox=True, flash_layout=True, apply_scale=False,
        q_out=call.out, output_zeros=False,
    )  # fmt: skip


def _latent(call: calls.Attend) -> bool:
    return (
        call.v_cache.data_ptr() == call.k_cache.data_ptr() and call.v_cache.shape[3] < call.k_cache.shape[3]
    )


def takes_attend(call: calls.Attend) -> bool:
    """Not windows, because AITER reads from before one, nor the thinned caches that ask for `lse`."""
    (_, block_size, _, width), v_width = call.k_cache.shape, call.v_cache.shape[3]
    typed = call.q.dtype in HALVES and call.k_cache.dtype in (call.q.dtype, find("dtypes").fp8)
    if not typed or call.window or call.lse is not None or not _power_of_two(block_size) or block_size < 16:
        return False
    if _latent(call):
        # AITER's MLA prefill kernel rounds the softmax weights to the cache's type, so with FP8 it loses the
        # small ones. With any type it never splits a long cache, and its grid can exceed HIP's limit.
        plain = call.metadata.max_query_len == 1 and call.sinks is None
        return plain and _power_of_two(v_width) and _power_of_two(width - v_width)
    return width == v_width


@kernel
def by_sequence(
    at, table, table_row, lanes, lengths, starts, tables, tables_row, totals, cache, cache_block,
    BLOCK_SIZE: tl.constexpr, ENTRY: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    """Gather each sequence's blocks and length, and zero the rest of its last block in `cache`.

    AITER weighs those entries by zero but does read them, and an earlier request may have left NaN there.
    """
    sequence, _, _ = here(at)
    first, end = tl.load(starts + sequence), tl.load(starts + sequence + 1)
    length = tl.load(lengths + end - 1, first < end, other=0)
    blocks = row_at(table, tl.load(lanes + first, first < end, other=0), table_row)
    used = (length + BLOCK_SIZE - 1) // BLOCK_SIZE
    tl.store(totals + sequence, length)
    for start in range(0, tables_row, N):
        index = start + tl.arange(0, N)
        # Block 0 stands in for stale numbers, which AITER turns into addresses before it masks them.
        block = tl.load(blocks + index, index < used, other=0)
        tl.store(row_at(tables, sequence, tables_row) + index, block, index < tables_row)
    if length % BLOCK_SIZE != 0:
        last = row_at(cache, tl.load(blocks + used - 1), cache_block)
        for start in range(length % BLOCK_SIZE * ENTRY, BLOCK_SIZE * ENTRY, N):
            index = start + tl.arange(0, N)
            tl.store(last + index, 0.0, index < BLOCK_SIZE * ENTRY)


def attend(call: calls.Attend) -> None:
    """Unlike the reference, this leaves a padding row's output undefined."""
    pages, latent = call.metadata, _latent(call)
    values, sequences = call.k_cache if latent else call.v_cache, len(pages.query_start_loc) - 1
    _, block_size, heads, width = values.shape
    tables = pages.block_table.new_empty(sequences, 16 * cdiv(pages.max_seq_len + 64, 16 * block_size))
    totals = pages.block_table.new_empty(sequences)
    launch(
        by_sequence, (sequences,), Tile(1, 1024),
        table=pages.block_table, lanes=pages.req_pool_indices, lengths=pages.seq_lens,
        starts=pages.query_start_loc, tables=tables, totals=totals, cache=values, BLOCK_SIZE=block_size,
        ENTRY=heads * width, N=1024,
    )()  # fmt: skip
    common = {
        "cu_seqlens_q": pages.query_start_loc,
        "seqused_k": totals,
        "softmax_scale": call.scale,
        "causal": True,
    }
    if latent:
        rank = call.v_cache.shape[3]
        find("ops.triton.attention.mla.mla_decode_fwd")(
            call.q, call.k_cache, call.out, max_seqlen_kv=pages.max_seq_len, block_tables=tables,
            kv_lora_rank=rank, qk_rope_head_dim=width - rank, q_descale=None, kv_descale=None, **common,
        )  # fmt: skip
    else:
        find("ops.triton.attention.unified_attention.unified_attention")(
            call.q, call.k_cache, call.v_cache, call.out, max_seqlen_q=pages.max_query_len,
            max_seqlen_k=pages.max_seq_len, window_size=(-1, -1), block_table=tables, softcap=0,
            q_descale=None, k_descale=None, v_descale=None, sinks=call.sinks, **common,
        )  # fmt: skip
