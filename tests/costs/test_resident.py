"""Mono: its own tile functions against the emulator's counters, and the time of a whole segment."""

from dataclasses import dataclass, replace
from functools import partial

import pytest
import torch

import atomlike.mono.gpu
from atomlike.costs import shortened
from atomlike.costs.resident import ResidentSegment, as_launch
from atomlike.costs.rows import RoleCosts
from atomlike.costs.step import Step
from atomlike.costs.work import Peaks
from atomlike.deploy.costs import role_setup
from atomlike.deploy.recipe import load_recipe
from atomlike.mono.gpu import kernel
from atomlike.mono.gpu.lower import lower
from atomlike.mono.gpu.schedule import schedule
from atomlike.mono.gpu.segment import Segment
from atomlike.mono.gpu.target import Target
from atomlike.ops import calls
from atomlike.ops.calls import Activation
from tests.costs import counted
from tests.deploy.recipes import MONO, R1, edited
from tests.support import op_cases
from tests.support.targets import emulated
from tests.support.tiers import EXHAUSTIVE, tiered

WORKGROUPS = 4  # so few that the schedule's own tables are a small part of the bytes


@dataclass(frozen=True)
class _LoneRank:
    """A rank whose peers' memory is there, although they are not."""

    rank: int = 0
    size: int = 4

    @property
    def peers(self):
        return self

    def allocate(self, nbytes, cached=False):
        return [torch.empty(nbytes, dtype=torch.uint8) for _ in range(self.size)]


def _dense(m, format, rows):
    """A product that is fused with its activation, and one that is followed by a sum."""
    both, gated, down = m.out(rows, 512), m.out(rows, 256), m.out(rows, 1024)
    segment = [
        calls.Linear(m.x(rows, 1024), m.weight(format, 512, 1024), None, both),
        calls.Activate(*both.chunk(2, dim=1), Activation(), gated),
        calls.Linear(gated, m.weight(format, 1024, 256), None, down),
        calls.Add(down, m.x(rows, 1024), 1.0, m.out(rows, 1024)),
    ]
    return segment, Step(rows, 1, 1)


def _experts(m, format, rows):
    weights, ids = m.normal(rows, 8).softmax(-1).topk(2)
    stacks = m.weight(format, 6, 256, 512), m.weight(format, 6, 512, 128)
    x, out = m.x(rows, 512), m.out(rows, 512)
    call, step = counted.rowwise(
        lambda m: calls.FusedMoE(x, m.ints(ids), weights, *stacks, None, None, Activation(), 1, 8, out)
    )(m)
    return [call], step


def _collective(m, op, rows):
    shape = (rows, 4, 1024) if op is calls.AllToAll else (rows, 4096)
    out = m.out(rows, 4, 4096) if op is calls.AllGather else m.out(*shape)
    return [op(m.x(*shape).contiguous(), _LoneRank(), out)], Step(rows, 1, 1)


def _alone(case, m):
    call, step = case(m)
    return [call], step


_STANDARD = ("attend-decode", "attend-latent", "compress-drafts", "mix_streams")
SEGMENTS = {
    "dense": partial(_dense, format="own", rows=8),
    "dense-fp8": partial(_dense, format="fp8", rows=32),
    "experts-few_rows": partial(_experts, format="mxfp4", rows=2),
    "experts": partial(_experts, format="fp8", rows=32),
    "all_reduce": partial(_collective, op=calls.AllReduce, rows=2),
    "all_reduce-many_rows": partial(_collective, op=calls.AllReduce, rows=32),
    "all_gather": partial(_collective, op=calls.AllGather, rows=2),
    "all_to_all": partial(_collective, op=calls.AllToAll, rows=2),
    # These are the standard path's kernels, with mono's tiles and its eight waves.
    **{name: partial(_alone, counted.CASES[name]) for name in _STANDARD},
    "attend-one_row": partial(_alone, counted.sequences(op_cases.attend, 1, 1, 2048, **counted.MLA)),
}


def _stages(name):
    segment, step = SEGMENTS[name](op_cases.Maker(dtype=torch.bfloat16))
    return lower(segment, Target(counted.CARD, WORKGROUPS)), step


def _check(name):
    stages, step = _stages(name)
    for stage in stages:  # each is a launch of its own, which waits for nothing
        alone = schedule([replace(stage, sends=None, receives=None)], WORKGROUPS)
        segment = Segment(alone, torch.zeros(1, dtype=torch.int32), counted.CARD.xcds)
        counts = counted.counts_of(segment.launch(step.num_tokens))
        tables = sum(table.nbytes for table in segment.tables.values())
        counted.check(as_launch(stage, step.num_tokens), step, counts, slack=tables)


@pytest.mark.slow
@pytest.mark.parametrize("name", tiered(SEGMENTS, ("experts-few_rows", "all_reduce")))
def test_a_stages_bytes_and_matrix_instructions_are_the_emulators(name):
    emulated("gfx950", _check, name)


def test_the_segments_reach_every_tile_function():
    reached = {stage.function.fn for name in SEGMENTS for stage in _stages(name)[0]}
    assert counted.kernels_in(atomlike.mono.gpu) - reached == {kernel.mono.fn}


def test_a_narrow_stage_idles_the_card_unless_another_runs_beside_it():
    m, peaks = op_cases.Maker("meta", torch.bfloat16), Peaks(4, 1e3, 1, {"bf16": 1e15})

    def seconds(*segment):
        charges = ResidentSegment(segment, Target(counted.CARD, 4)).charges(
            [Step(1, 1, 1)] * len(segment), peaks
        )
        return sum(charge.seconds for each in charges for charge in each)

    norms = [calls.RMSNorm(m.x(1, 4096), m.floats(4096), 0.1, m.out(1, 4096)) for _ in range(5)]
    on_one_unit = 4096 * (2 + 4 + 2) / (1e3 / 4)
    assert [seconds(*norms[:count]) / on_one_unit for count in (1, 4, 5)] == pytest.approx([1, 1, 2])
    assert seconds(norms[0], replace(norms[1], x=norms[0].out)) == pytest.approx(2 * on_one_unit)


@pytest.mark.parametrize(
    ("recipe", "name", "changes", "rows"),
    [
        (R1, "unified", [("num_hidden_layers: 61", "num_hidden_layers: 13")], 1),
        pytest.param(R1, "unified", [], 32, marks=EXHAUSTIVE),
        pytest.param(MONO, "decode", [], 1, marks=EXHAUSTIVE),
        pytest.param(MONO, "decode", [], 64, marks=EXHAUSTIVE),
        pytest.param(MONO, "prefill", [], 8192, marks=EXHAUSTIVE),
    ],
)
def test_leaving_out_equal_layers_changes_no_figure(recipe, name, changes, rows, tmp_path, monkeypatch):
    def row():
        costs = RoleCosts(role_setup(load_recipe(edited(recipe, tmp_path, *changes)), name))
        return costs.row(next(step for step in costs.steps() if step.num_tokens == rows))

    short = row()
    monkeypatch.setattr(shortened, "_LEADING_LAYERS", 1000)
    whole = row()
    for figure in ("launches", "collectives", "handoffs", "floor_ms"):
        assert getattr(short, figure) == pytest.approx(getattr(whole, figure))
    assert short.work_ms == pytest.approx(whole.work_ms, rel=0.005)
