"""The resident kernel against the reference ops: interpreted, and with `-m gpu` on a card."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from atomlike.mono.gpu import GpuRuntime, row_merge
from atomlike.mono.gpu.lower import lower, takes
from atomlike.mono.gpu.schedule import schedule
from atomlike.mono.gpu.segment import Segment
from atomlike.mono.gpu.target import Target
from atomlike.mono.program import Program
from atomlike.ops import calls
from atomlike.ops.device import emulated_arch
from atomlike.ops.guard import row_error
from atomlike.ops.ops import Ops
from atomlike.ops.triton import signals
from atomlike.ops.triton.cards import CARDS, INTERPRETER, card_of
from tests.mono.gpu.interpreting import StageByStage
from tests.mono.gpu.steps import TinyStep
from tests.support import op_cases
from tests.support.checkpoints import FAMILIES
from tests.support.devices import CUDA, GFX950, NEEDS_GPU, run_on
from tests.support.interpreter import interpreted
from tests.support.tiers import tiered_cases

RESIDENT = [name for name in op_cases.CASES if takes(op_cases.build(name))]
SMALL_TILES = replace(CARDS["gfx950"], elements=64)


def same(ours, theirs):
    for mine, expected in zip(ours, theirs, strict=True):
        torch.testing.assert_close(mine, expected, rtol=1e-4, atol=1e-4)


def joined(step, build):
    """A function that runs the step, with `build(calls)` for its resident segments."""
    runtime = mock.Mock(takes=takes, build=build)
    with mock.patch("atomlike.mono.program.record", return_value=mock.Mock(calls=step.calls, outputs=[])):
        program = Program(runtime, step.ops, None)
    return lambda: program.run(step.rows)


def _each_op(device):
    runtime = GpuRuntime(Ops(torch.device(device), torch.float32, {}))
    for name in RESIDENT:
        op_cases.check(name, lambda call: runtime.build([call])(call.num_rows), device)
    assert not runtime.failed()


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_each_op_alone(device):
    run_on(device, _each_op)


def _staged_op(name, dtype=torch.float32):
    op_cases.check(name, lambda call: StageByStage([call], SMALL_TILES, 5)(call.num_rows), dtype=dtype)


_HEAVY = ("attend", "delta", "experts")
_SOME = (
    "attend_selected-runs_decode",
    "attend-decode_window",
    "delta-drafts_keyed",
    "delta-replay",
    "experts-shard",
    "experts-mxfp4",
)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", tiered_cases([name for name in RESIDENT if not name.startswith(_HEAVY) or name in _SOME])
)
def test_each_op_on_many_workgroups(name):
    interpreted(_staged_op, name)


@pytest.mark.parametrize("name", ["linear-mxfp4", "linear-fp8", "linear-logits", "experts-mxfp4"])
def test_two_byte_activations(name):
    """MXFP4 then goes through the scaled dot. The interpreter's dot is wrong for bfloat16."""
    interpreted(_staged_op, name, torch.float16)


def _one_row(device, entries, most_bytes):
    dtype = torch.float32 if device == "cpu" and not emulated_arch(torch.device(device)) else torch.bfloat16
    call, expected = (
        op_cases.attend(op_cases.Maker(each, dtype), sequences=((entries, 1),), sinks=True)
        for each in (device, "cpu")
    )
    # Its splits are planned for a longer sequence, so the last ones have no entries.
    call = replace(call, metadata=replace(call.metadata, max_seq_len=4 * entries))
    with mock.patch.object(row_merge, "_MOST_BYTES", most_bytes):
        sched = schedule(lower([call], Target(CARDS["gfx950"], 24)), 24)
    attend, merge = sched.stages
    assert (merge.function, len(merge.tiles)) == (row_merge.merge_row, 1 if most_bytes else 6)
    attend.arguments["parts"].fill_(torch.nan)
    if dtype == torch.float32:
        with mock.patch.object(row_merge, "_MOST_BYTES", most_bytes):
            StageByStage([call], CARDS["gfx950"], 24)(1)
    else:
        Segment(sched, torch.zeros(1, dtype=torch.int32, device=device), card_of(torch.device(device)).xcds)(
            1
        )
    op_cases.REFERENCE.kernels[calls.Attend](expected)
    assert row_error(call.out.cpu(), expected.out) < max(2 * torch.finfo(dtype).eps, 1e-5)


@pytest.mark.parametrize("most_bytes", [0, 1 << 20], ids=["by head", "all heads"])
@pytest.mark.parametrize(
    ("device", "entries"),
    [
        ("cpu", 700),
        pytest.param("gfx950", 32767, marks=pytest.mark.slow),
        pytest.param("cuda", 32767, marks=NEEDS_GPU),
    ],
)
def test_one_row_merges_the_splits_that_are_in_use(device, entries, most_bytes):
    run_on(device, _one_row, entries, most_bytes)


def _crowded_experts():
    call, expected = (op_cases.experts(op_cases.Maker(), rows=64, bias=True) for _ in range(2))
    assert call.ids.flatten().bincount().max() > 32
    StageByStage([call], INTERPRETER, 3)(61)
    op_cases.REFERENCE.kernels[calls.FusedMoE](expected)
    same([call.out[:61]], [expected.out[:61]])
    assert (call.out[61:] == 77).all()


def test_an_expert_that_most_of_64_rows_choose():
    interpreted(_crowded_experts)


def _whole_step(device, family):
    step = TinyStep(family, device)
    runtime = GpuRuntime(step.ops)
    same(step.outcome(joined(step, runtime.build)), step.expected())
    assert not runtime.failed()


@pytest.mark.parametrize("device", [CUDA])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_step_with_drafts_on_a_card(device, family):
    _whole_step(device, family)


def test_a_step_with_drafts_on_one_workgroup():
    interpreted(_whole_step, "cpu", "llama")


def _staged_step(family):
    step = TinyStep(family)
    run = joined(step, lambda segment: StageByStage(segment, replace(INTERPRETER, elements=512), 3))
    same(step.outcome(run), step.expected())


@pytest.mark.parametrize("family", ["qwen3_moe", pytest.param("kimi_k3", marks=pytest.mark.slow)])
def test_a_step_on_many_workgroups_a_stage_at_a_time(family):
    interpreted(_staged_step, family)


def _two_products(device):
    maker = op_cases.Maker(device)
    x, between, out = maker.x(2, 40), maker.out(2, 40), maker.out(2, 40)
    weight = maker.weight("own", 40, 40)
    segment = [calls.Linear(x, weight, None, between), calls.Linear(between, weight, None, out)]
    return segment, out, x @ weight.data.T @ weight.data.T


def _many_launches():
    segment, out, expected = _two_products("cpu")
    staged = StageByStage(segment, INTERPRETER, 3)
    counters, launches = (staged.segment.tables[name] for name in ("counters", "launches"))
    staged(2)
    # Two launches short of where launch * target passes 2**32.
    launches.fill_(2**32 // 3 - 1)
    counters[counters > 0] = (2**32 // 3 - 1) * 3 - 2**32
    for _ in range(3):
        out.zero_()
        staged(2)
        same([out], [expected])
    assert counters.max() == 5


def test_counters_need_no_reset_and_may_wrap():
    interpreted(_many_launches)


def _time_out(device, has_poll):
    segment, out, _ = _two_products(device)
    runtime = GpuRuntime(Ops(torch.device(device), torch.float32, {}))
    sched = schedule(lower(segment, Target(card_of(torch.device(device)), 2)), 2)
    broken = Segment(sched, runtime.timeout_flag)
    broken.timeout_ns, broken.workgroups = 20_000, 1  # the second workgroup is never started
    with mock.patch.object(signals, "HAS_POLL", signals.tl.constexpr(has_poll)):
        assert not runtime.failed()
        broken(2)
        assert runtime.failed()
        assert (out == 77).all(), "a tile ran without its inputs"

        segment, out, expected = _two_products(device)
        working = runtime.build(segment)
        working(2)
        assert (segment[0].out == 77).all(), "a launch ran while the timeout flag was set"
        runtime.timeout_flag.zero_()
        working(2)
        same([out], [expected])


@pytest.mark.parametrize("device", ["cpu", GFX950, CUDA])
def test_a_wait_gives_up(device):
    run_on(device, _time_out, signals.HAS_POLL.value)


def _without_poll():
    _time_out("cpu", False)
    with mock.patch.object(signals, "HAS_POLL", signals.tl.constexpr(False)):
        _many_launches()


def test_waits_on_a_triton_without_atomic_poll():
    interpreted(_without_poll)
