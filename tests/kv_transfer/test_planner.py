import random

import msgspec
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from atomlike.kv_transfer.copy_list import BATCH_PIECES, DIRECT_BATCH_BYTES, CopyList
from atomlike.kv_transfer.pd.planner import PlanError, map_ranks, plan_copies
from atomlike.protocol.kv_connector import BlockSpan
from tests.kv_transfer.layouts import (
    COMPRESSED,
    KIMI_K3,
    MIXED,
    Shape,
    attention,
    cells,
    layouts_by_rank,
    spans_for,
)


def batches_for(sources, target, receiver, held, wanted, length):
    for sender in range(len(sources)):
        if mapping := map_ranks(sources, sender, target, receiver):
            yield from ((sender, batch) for batch in plan_copies(mapping, held, wanted, length))


def check_every_byte(model, prefill, decode, length, cached, seed):
    draw = random.Random(seed)
    blocks = 2 * length // min(prefill.block_size, decode.block_size) + 2
    senders, receivers = layouts_by_rank(model, prefill, blocks), layouts_by_rank(model, decode, blocks)
    held = spans_for(senders[0], prefill, length, draw)
    wanted = spans_for(receivers[0], decode, length, draw, cached)
    for group in range(len(held)):
        sources = [layouts[group] for layouts in senders]
        # One address space for all senders, to look up what any source byte is part of.
        source_cells = np.concatenate(
            [
                cells(layout, held[group], length) + np.array([[0], [rank << 48], [0]])
                for rank, layout in enumerate(sources)
            ],
            axis=1,
        )
        source_cells = source_cells[:, np.argsort(source_cells[1])]
        for receiver, layouts in enumerate(receivers):
            sent = list(batches_for(sources, layouts[group], receiver, held[group], wanted[group], length))
            check_rank(sent, source_cells, cells(layouts[group], wanted[group], length))


def check_rank(sent, source_cells, target_cells):
    _, offsets, sizes = target_cells
    assert sum(batch.nbytes for _, batch in sent) == sizes.sum()
    if not sent:
        return
    assert all(0 < batch.nbytes <= DIRECT_BATCH_BYTES for _, batch in sent)
    pieces = np.concatenate([[b.sources + (rank << 48), b.targets, b.lengths] for rank, b in sent], axis=1)
    sources, targets, lengths = pieces[:, np.argsort(pieces[1])]
    assert (targets[1:] >= (targets + lengths)[:-1]).all(), "a byte is written twice"
    # Every place where a cell or a piece begins or ends. Between two of them nothing can change.
    probes = np.concatenate([offsets, offsets + sizes - 1, targets, targets + lengths - 1])
    piece = np.searchsorted(targets, probes, "right") - 1
    assert ((piece >= 0) & (probes < targets[piece] + lengths[piece])).all(), "a byte is not written"
    got = identify(sources[piece] + probes - targets[piece], source_cells)
    assert (got == identify(probes, target_cells[:, np.argsort(offsets)])).all(), (
        "a byte has the wrong source"
    )


def identify(addresses, sorted_cells):
    names, offsets, sizes = sorted_cells[:, np.searchsorted(sorted_cells[1], addresses, "right") - 1]
    assert ((offsets <= addresses) & (addresses < offsets + sizes)).all(), "a byte is outside the prompt"
    return np.stack([names, addresses - offsets])


@st.composite
def shapes(draw, splits_context, most_stages):
    tp = draw(st.sampled_from([1, 2, 4, 8]))
    dcp = draw(st.sampled_from([size for size in (1, 2, 4, 8) if size <= tp])) if splits_context else 1
    pp = draw(st.integers(1, min(most_stages, 8 // tp + 1)))
    return Shape(tp, pp, dcp, draw(st.sampled_from([1, 5, 16, 64, 128])))


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(shapes(False, 8), shapes(False, 8), st.integers(1, 300), st.floats(0, 1), st.integers())
def test_heads_windows_and_states_between_any_layouts(prefill, decode, length, hit, seed):
    cached = int(hit * length) // decode.block_size * decode.block_size
    check_every_byte(MIXED, prefill, decode, length, cached, seed)


@settings(max_examples=8, deadline=None, derandomize=True, database=None)
@given(shapes(True, 8), shapes(True, 8), st.integers(1, 3000), st.floats(0, 1), st.integers())
@example(Shape(pp=8, block_size=128), Shape(tp=8, dcp=8, block_size=128), 20_011, 0.1, 0)
@example(Shape(tp=8, dcp=4), Shape(pp=8, block_size=64), 1000, 0.0, 0)
def test_kimi_k3_at_its_real_sizes(prefill, decode, length, hit, seed):
    tokens = decode.block_size * decode.dcp
    check_every_byte(KIMI_K3, prefill, decode, length, int(hit * length) // tokens * tokens, seed)


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(shapes(True, 4), shapes(True, 4), st.integers(1, 1500), st.floats(0, 1), st.integers())
@example(Shape(), Shape(block_size=1), 3, 0.0, 0)  # no entry is complete
@example(Shape(block_size=1), Shape(), 383, 0.7, 0)  # nor is any that follows the hit in one group
def test_compressed_caches_send_only_their_complete_entries(prefill, decode, length, hit, seed):
    check_every_byte(COMPRESSED, prefill, decode, length, int(hit * length), seed)


def paged(model, shape, blocks=64):
    return [layouts[0] for layouts in layouts_by_rank(model, shape, blocks)]


def test_neighbouring_blocks_go_as_one_piece():
    [layout] = paged([attention()] * 3, Shape())
    [(_, batch)] = batches_for(
        [layout], layout, 0, BlockSpan(0, [3, 4, 5, 9]), BlockSpan(0, [7, 8, 9, 10]), 64
    )
    size = layout.block_bytes
    assert batch.sources.tolist() == [3 * size, 9 * size]
    assert batch.lengths.tolist() == [3 * size, size]


def test_replicas_of_a_head_share_the_sending():
    sources = paged([attention(heads=1)], Shape(tp=4))
    senders = [[s for s in range(4) if map_ranks(sources, s, sources[r], r)] for r in range(4)]
    assert senders == [[0], [1], [2], [3]]


def test_batches_are_bounded_in_pieces_too():
    count = BATCH_PIECES * 2 + 1
    pieces = CopyList(np.arange(count) * 4, np.arange(count) * 8, np.full(count, 2))
    assert [len(batch) for batch in pieces.batches()] == [BATCH_PIECES, BATCH_PIECES, 1]


@pytest.mark.parametrize(("field", "value"), [("dtype", "float16"), ("width", 4), ("total_heads", 8)])
def test_a_part_that_differs_is_named(field, value):
    [layout] = paged([attention()], Shape())
    changed = tuple(msgspec.structs.replace(part, **{field: value}) for part in layout.parts)
    with pytest.raises(PlanError, match=f"the {field} of layer 0's k cache"):
        map_ranks([layout], 0, msgspec.structs.replace(layout, parts=changed), 0)


def test_a_layer_that_prefill_lacks_is_named():
    with pytest.raises(PlanError, match="layer 1's k cache"):
        map_ranks(paged([attention()], Shape()), 0, paged([attention()] * 2, Shape())[0], 0)


@pytest.mark.parametrize(
    "wanted", [BlockSpan(0, [1]), BlockSpan(0, [1, 64]), BlockSpan(0, [-1, 2]), BlockSpan(-16, [1, 2, 3])]
)
def test_blocks_that_do_not_fit_are_refused(wanted):
    [layout] = paged([attention()], Shape())
    with pytest.raises(PlanError):
        list(batches_for([layout], layout, 0, BlockSpan(0, [1, 2]), wanted, 32))
