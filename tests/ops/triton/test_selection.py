"""What the cases of op_cases.py leave out of an indexer's kernels: passes, rounds, and their real sizes."""

import math
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch

from atomlike.mono.gpu import GpuRuntime
from atomlike.mono.gpu.lower import lower
from atomlike.mono.gpu.target import Target
from atomlike.ops import calls, selection_scratch
from atomlike.ops.backend import choose
from atomlike.ops.guard import guard
from atomlike.ops.ops import Ops
from atomlike.ops.probes import make_attention_metadata
from atomlike.ops.reference import REFERENCE
from atomlike.ops.triton import TRITON, launches_for, run, top_k
from atomlike.ops.triton.cards import CARDS, INTERPRETER
from tests.mono.gpu.interpreting import StageByStage
from tests.support import op_cases, sparse_cases
from tests.support.devices import CUDA, cache_fp8, run_on
from tests.support.interpreter import interpreted
from tests.support.op_cases import PAD, Maker
from tests.support.tiers import EXHAUSTIVE

SMALL_CHUNKS = replace(INTERPRETER, units=4, elements=16)  # a top-2 then takes chunks of 16 candidates
REAL_DEVICES = [*(pytest.param(arch, marks=EXHAUSTIVE) for arch in ("gfx950", "gfx942")), CUDA]


def agree(build, launch, device="cpu", dtype=torch.float32):
    ours, theirs = (build(Maker(each, dtype, fp8=cache_fp8(device))) for each in (device, "cpu"))
    launch(ours)
    REFERENCE.kernels[type(theirs)](theirs)
    for name in theirs.writes:
        if (expected := getattr(theirs, name)) is not None:
            close = 0.02 if isinstance(theirs, calls.AttendSelected) else 0
            torch.testing.assert_close(getattr(ours, name).cpu(), expected, rtol=close, atol=close)


def captured(call):
    """A graph's batch has bounds far above the step's, and spare sequences."""
    starts = call.metadata.query_start_loc
    starts, bounds = torch.cat((starts, starts[-1:].repeat(2))), {"query_lens": (), "prefix_lens": ()}
    longest = 4 * call.metadata.max_seq_len
    return replace(
        call, metadata=replace(call.metadata, query_start_loc=starts, max_seq_len=longest, **bounds)
    )


def _in_passes(is_captured):
    def launch(call):
        call = captured(call) if is_captured else call
        with mock.patch.object(selection_scratch, "SCORE_BYTES", 0):
            assert len(launches_for(call, INTERPRETER)) == 4
            run(call)

    agree(partial(sparse_cases.select_entries, sequences=((20, 3), (30, 15), PAD)), launch)


@pytest.mark.parametrize("is_captured", [False, True])
def test_a_sequence_may_straddle_two_passes(is_captured):
    interpreted(_in_passes, is_captured)


def _in_rounds(resident):
    def launch(call):
        call = captured(call)
        assert sum(each.kernel is top_k.keep_best for each in launches_for(call, SMALL_CHUNKS)) == 3
        StageByStage([call], SMALL_CHUNKS, 3)(len(call.q)) if resident else run(call, SMALL_CHUNKS)

    # The rows end in the third round, in the second and in the first. DCP's scores are asked for too.
    sequences = (280, 1), (50, 1), (30, 1), PAD
    agree(partial(sparse_cases.select_entries, sequences=sequences, top_k=2, dcp=True), launch)


@pytest.mark.parametrize("resident", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_each_row_takes_the_rounds_that_its_length_needs(resident):
    interpreted(_in_rounds, resident)


def _all_tied():
    def tied(m):
        call = sparse_cases.select_entries(m, sequences=((40, 1),))
        call.head_weights.zero_()
        return call

    with mock.patch.object(top_k, "_WRITTEN_AT_ONCE", 8):
        agree(tied, run)


def test_ties_are_counted_across_the_parts_of_a_chunk():
    interpreted(_all_tied)


@pytest.mark.parametrize("rank", [0, 2])
def test_the_last_tie_that_is_joined_may_be_any_ranks(rank):
    interpreted(agree, partial(sparse_cases.join_selections, rank=rank), run)


def _with_nan():
    call = sparse_cases.select_entries(Maker(), sequences=((40, 2),), weighted=False, heads=1)
    call.q[0], call.k_cache[:, ::2] = math.nan, -math.nan
    run(call)
    return call.indices[:, 0].tolist()


def test_nan_scores_still_give_ascending_entries_that_exist():
    for listed in interpreted(_with_nan):
        assert listed == sorted(set(listed) & set(range(42)))


@pytest.mark.parametrize(("lists", "span", "wanted"), [(1, 1, 2048), (4, 128, 16)], ids=["entries", "runs"])
@pytest.mark.parametrize(("rows", "context"), [(16384, 1 << 20), (64, 1 << 20), (1024, 140_000)])
def test_the_scratch_memory_is_within_what_is_planned(lists, span, wanted, rows, context):
    empty = partial(torch.empty, device="meta", dtype=torch.bfloat16)
    metadata, _ = make_attention_metadata(((0, rows),), 16, torch.device("meta"))
    call = calls.SelectEntries(
        empty(rows, 4, 128), empty(rows, 4) if span == 1 else None, empty(9, 16, 1, 128),
        replace(metadata, max_seq_len=context), 1.0, span, 0,
        empty(rows, lists, wanted, dtype=torch.int32), None,
    )  # fmt: skip
    rounds = [each.args for each in launches_for(call, CARDS["gfx950"]) if each.kernel is top_k.keep_best]
    storages = {args[name].untyped_storage() for args in rounds for name in ("scores", "ids")}
    planned = selection_scratch.scratch_bytes(rows, lists, -(-context // span))
    assert 0.7 * planned < sum(each.nbytes() for each in storages) <= planned < 1.4 * 2**30


def test_monos_programs_for_all_numbers_of_rows_share_their_scores():
    target = Target(CARDS["gfx950"], 256)
    steps = (sparse_cases.select_entries(Maker(), sequences=((90, 1),) * rows) for rows in (1, 8))
    one, eight = (lower([call], target)[0].arguments["out"] for call in steps)
    assert one.untyped_storage() is eight.untyped_storage()


_LONG = (19000, 3), (2047, 2), (9, 1), PAD
_INDEXER = {"sequences": _LONG, "head_dim": 128, "cache": "fp8"}
_ATTENTION = {"sequences": _LONG, "heads": 16, "cache": "fp8"}
_RUNS = {"span": 128, "top_k": 16}
REAL_SIZES = {
    "indexer": partial(sparse_cases.select_entries, heads=32, top_k=2048, **_INDEXER),
    "indexer_dcp": partial(sparse_cases.select_entries, heads=64, top_k=2048, dcp=True, **_INDEXER),
    "indexer_runs": partial(
        sparse_cases.select_entries, heads=1, weighted=False, num_local=1, **_RUNS, **_INDEXER
    ),
    "join": partial(sparse_cases.join_selections, ranks=8, top_k=2048, block_size=16),
    "mla": partial(sparse_cases.attend_selected, dims=(576, 512), top_k=2048, **_ATTENTION),
    "shared_kv": partial(sparse_cases.attend_selected, dims=(512, 512), top_k=1024, lse=True, **_ATTENTION),
    "runs": partial(sparse_cases.attend_selected, dims=(128, 128), latent=False, **_RUNS, **_ATTENTION),
}


def _at_real_size(device, name, resident):
    def in_mono(call):
        runtime = GpuRuntime(Ops(torch.device(device), torch.bfloat16, {}))
        runtime.build([call])(call.num_rows)
        assert not runtime.failed()

    agree(REAL_SIZES[name], in_mono if resident else run, device, torch.bfloat16)


@pytest.mark.parametrize("resident", [False, True], ids=["launched", "resident"])
@pytest.mark.parametrize("name", REAL_SIZES)
@pytest.mark.parametrize("device", REAL_DEVICES)
def test_the_sizes_of_published_models(device, name, resident):
    run_on(device, _at_real_size, name, resident)


def _guarded(device):
    names = "select_entries-dcp", "select_entries-runs_long", "join_selections", "attend_selected-shared_kv"
    ops = Ops(torch.device(device), torch.bfloat16, choose(TRITON, REFERENCE))
    results = guard(ops, [op_cases.build(name, device, torch.bfloat16) for name in names])
    return [(list(result.errors), result.dropped) for result in results]


@pytest.mark.parametrize("device", REAL_DEVICES)
def test_the_kernels_pass_the_guard(device):
    assert run_on(device, _guarded) == [(["triton"], {})] * 3
