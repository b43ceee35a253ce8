"""What the CPU kernels of sparse attention promise beyond matching the reference."""

import math
from dataclasses import replace

import pytest
import torch

from atomlike.ops import calls
from atomlike.ops.backend import choose
from atomlike.ops.cpu import CpuBackend, supported_isas
from atomlike.ops.ops import Ops
from atomlike.ops.reference import REFERENCE
from tests.support import op_cases

ROWS = 40


def cpu_ops(threads, isa="auto"):
    return Ops(torch.device("cpu"), torch.float32, choose(CpuBackend(threads, isa)))


def rows_of(metadata, rows):
    return replace(
        metadata, req_pool_indices=metadata.req_pool_indices[rows], seq_lens=metadata.seq_lens[rows]
    )


def sequence(make, cached, block_size, *widths, heads=1):
    """The metadata of ROWS new rows, and a cache of each width. No entry depends on `block_size`."""
    entries = [make.normal(cached + ROWS, heads, width) for width in widths]
    metadata, live = op_cases.Maker().attention_metadata([(cached, ROWS)], block_size)
    positions = torch.arange(cached + ROWS)
    where = (
        metadata.block_table[metadata.req_pool_indices[0], positions // block_size],
        positions % block_size,
    )
    caches = [
        torch.full((*live.shape, heads, width), math.nan).index_put(where, x)
        for width, x in zip(widths, entries, strict=True)
    ]
    return metadata, *(cache.bfloat16() for cache in caches)


@pytest.mark.parametrize("isa", supported_isas())
@pytest.mark.parametrize(("kv_heads", "span", "top_k"), [(1, 1, 300), (2, 24, 13)])
@pytest.mark.parametrize("cached", [280, 2100])  # The first straddles the length at which a row must choose.
def test_a_row_has_the_same_bits_in_any_chunk_on_any_threads(isa, kv_heads, span, top_k, cached):
    def run(threads, block_size, rows):
        ops, make = cpu_ops(threads, isa), op_cases.Maker()
        _, index_keys = sequence(make, cached, block_size, 20)
        metadata, keys, values = sequence(make, cached, block_size, 64, 32, heads=kv_heads)
        metadata, heads = rows_of(metadata, rows), 6 if span == 1 else kv_heads
        index_q, weights, q = (make.x(ROWS, *shape)[rows] for shape in ((heads, 20), (heads,), (6, 64)))
        indices = torch.empty(len(q), kv_heads, top_k, dtype=torch.int32)
        scores, weights = torch.empty(indices.shape), weights if span == 1 else None
        ops.run(calls.SelectEntries(index_q, weights, index_keys, metadata, 0.3, span, 0, indices, scores))
        return indices, scores, ops.attend_selected(q, metadata, keys, values, 0.1, indices, span)

    whole = run(1, 16, slice(None))
    for threads, block_size, rows in ((3, 7, slice(None)), (3, 16, slice(39, 40)), (2, 64, slice(18, 22))):
        for part, expected in zip(run(threads, block_size, rows), whole, strict=True):
            assert part.equal(expected[rows])


def test_selecting_everything_has_the_bits_of_dense_attention():
    ops, make = cpu_ops(2), op_cases.Maker()
    metadata, keys, values = sequence(make, 200, 16, 40, 24)
    q = make.x(ROWS, 5, 40)
    indices = ops.select_entries(q, metadata, keys, 240, head_weights=make.x(ROWS, 5))
    sparse = ops.attend_selected(q, metadata, keys, values, 0.1, indices)
    assert sparse.equal(ops.attend(q, metadata, keys, values, 0.1))


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_ties_go_to_the_lowest_position(backend):
    ops = cpu_ops(2) if backend == "cpu" else Ops(torch.device("cpu"), torch.float32, choose(REFERENCE))
    metadata, keys = sequence(op_cases.Maker(), 100, 16, 4)
    keys.fill_(-1)  # Every score is a zero, but those of entries 50 and 90.
    for entry in (50, 90):
        keys[metadata.block_table[metadata.req_pool_indices[0], entry // 16], entry % 16] = 1
    indices = ops.select_entries(torch.ones(ROWS, 2, 4), metadata, keys, 5, head_weights=torch.ones(ROWS, 2))
    assert indices[:, 0].tolist() == [[0, 1, 2, 50, 90]] * ROWS


@pytest.mark.parametrize("name", ["select_entries-long", "select_entries-runs_long"])
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_list_is_well_formed_whatever_the_scores(name, value):
    call = op_cases.build(name)
    call.k_cache[::2] = value
    cpu_ops(2).run(call)
    runs = call.indices[0, 0]
    assert runs[0] >= 0 and (runs.diff() > 0).all() and runs[-1] * call.span < call.metadata.seq_lens[0]
