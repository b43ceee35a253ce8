"""The adapters against a stand-in with AITER's signatures and layouts, and with `-m gpu` against AITER."""

import os
import sys
from contextlib import nullcontext
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from atomlike.ops import aiter, calls
from atomlike.ops.aiter.flash import GroupedPrefill
from atomlike.ops.backend import choose
from atomlike.ops.expansion import runs_of
from atomlike.ops.guard import guard, row_error, weights_of
from atomlike.ops.ops import Ops
from atomlike.ops.reference import REFERENCE
from atomlike.ops.triton.execute import execute
from tests.ops.aiter import stand_in
from tests.ops.aiter.examples import DECLINED, TAKEN, compare
from tests.support.interpreter import interpreted
from tests.support.op_cases import Maker
from tests.support.targets import emulated


def compare_with_stand_in(name):
    with stand_in.installed():
        # The stand-in rounds a product's inputs as the reference does, so another format would show.
        compare(aiter.load(), name, most=0.015 if name.startswith(("linear", "experts")) else 1.0)


_MULTIPLYING = "attend_expanded"  # our kernel multiplies bfloat16 there, which the interpreter cannot


@pytest.mark.parametrize("name", [name for name in TAKEN if name != _MULTIPLYING])
def test_adapter(name):
    interpreted(compare_with_stand_in, name)


@pytest.mark.slow
def test_the_adapter_for_expanded_mla():
    emulated("gfx950", compare_with_stand_in, _MULTIPLYING)


def _launched_by(*steps):
    """Runs the calls, and returns the names of our kernels that each launched."""
    names = []
    with stand_in.installed(), mock.patch("atomlike.ops.aiter.attention.execute", wraps=execute) as spy:
        for call in steps:
            spy.reset_mock()
            aiter.load().kernels[calls.Attend](call)
            names.append(
                [each.kernel.__name__ for (launches, _), _ in spy.call_args_list for each in launches]
            )
    return names


def _two_layers_twice():
    first = TAKEN["attend-decode"](Maker(dtype=torch.bfloat16))
    second = replace(first, k_cache=first.k_cache.clone(), v_cache=first.v_cache.clone())
    return _launched_by(first, second, first, second)


def test_only_a_steps_first_layer_builds_the_block_table_and_does_so_in_every_replay():
    assert interpreted(_two_layers_twice) == [["by_sequence", "zero_tails"], ["zero_tails"]] * 2


def test_a_mixed_step_sends_only_its_prefill_chunks_to_flash_attention():
    call = TAKEN["attend-flash"](Maker(dtype=torch.bfloat16))
    runs = runs_of(call.metadata, GroupedPrefill.of(call))
    expected = [((70, 64), True), ((1, 3), False), ((80,), True)]
    assert [(run.metadata.query_lens, run.expanded) for run in runs] == expected


@pytest.mark.gpu
@pytest.mark.parametrize("name", TAKEN)
def test_adapter_on_a_gpu(name):
    if not torch.cuda.is_available() or aiter.problem():
        pytest.skip("needs an AMD GPU and AITER")
    backend, fp8 = aiter.load(), sys.modules["aiter"].dtypes.fp8
    if fp8 != stand_in.FP8 and any(weight.scale is not None for weight in weights_of(TAKEN[name](Maker()))):
        pytest.skip("this card has neither the checkpoints' FP8 nor FP4")
    with mock.patch.dict(os.environ):  # the adapters set some of AITER's variables
        compare(backend, name, "cuda", fp8=fp8)


def _norm_after_an_update():
    with stand_in.installed():
        backend, call = aiter.load(), TAKEN["norm"](Maker("cpu", torch.bfloat16))
        backend.kernels[calls.RMSNorm](call)
        before = call.out.clone()
        call.weight.mul_(2)
        Ops(torch.device("cpu"), torch.bfloat16, choose(backend, REFERENCE)).weights_changed([call.weight])
        backend.kernels[calls.RMSNorm](call)
        assert before.any() and torch.equal(call.out, 2 * before)


def test_the_copy_of_a_norms_weight_follows_an_update():
    interpreted(_norm_after_an_update)


def test_every_adapter_has_an_example():
    with stand_in.installed():
        assert {op.name for op in aiter.load().kernels} == {name.partition("-")[0] for name in TAKEN}


@pytest.mark.parametrize("name", DECLINED)
def test_what_does_not_fit_is_declined(name):
    with stand_in.installed():
        assert not aiter.load().accepts(DECLINED[name](Maker(dtype=torch.bfloat16)))


def test_checkpoint_fp8_is_declined_where_the_card_has_fnuz():
    with stand_in.installed(fp8=torch.float8_e4m3fnuz):
        assert not aiter.load().accepts(TAKEN["linear-rows"](Maker(dtype=torch.bfloat16)))


def test_a_limit_on_silu_is_declined_without_the_kernels_that_apply_it():
    with stand_in.installed():
        sys.modules["aiter.ops.flydsl.utils"].is_flydsl_available = lambda: False
        assert not aiter.load().accepts(TAKEN["experts-clamped_silu"](Maker(dtype=torch.bfloat16)))


def _limited_experts_with(name, value):
    with mock.patch.dict(os.environ, {name: value}):
        compare_with_stand_in("experts-clamped_silu")


@pytest.mark.parametrize(
    ("name", "value"), [("AITER_FLYDSL_FORCE", "0"), ("AITER_BF16_FP8_MOE_BOUND", "256")]
)
def test_the_environment_cannot_turn_off_a_limit_on_silu(name, value):
    interpreted(_limited_experts_with, name, value)


def _guard_high_limits(ignored):
    """Returns the ops that AITER loses, if a limit lies far above what inputs of unit size give."""
    limit = calls.Activation("clamped_silu", b=10.0)
    names = "activate-clamped", "experts-clamped_silu"
    unlimited = mock.patch.object(stand_in, "_silu_mul", lambda gate, up, limit: F.silu(gate) * up)
    with stand_in.installed(), unlimited if ignored else nullcontext():
        ops = Ops(torch.device("cpu"), torch.bfloat16, choose(aiter.load(), REFERENCE))
        limited = [replace(TAKEN[name](Maker(dtype=torch.bfloat16)), activation=limit) for name in names]
        results = guard(ops, limited, max_num_tokens=8)
    return [result.op for result in results if "off by" in result.dropped.get("aiter", "")]


def test_the_guard_finds_kernels_that_ignore_a_limit_on_silu():
    assert interpreted(_guard_high_limits, ignored=True) == ["activate", "experts"]
    assert interpreted(_guard_high_limits, ignored=False) == []


def guard_each():
    with stand_in.installed():
        ops = Ops(torch.device("cpu"), torch.bfloat16, choose(aiter.load(), REFERENCE))
        del sys.modules["aiter"].silu_and_mul  # as if a release had moved it
        chosen = ("norm", "activate", "route-grouped", "attend-decode", "linear-blocks", "experts-plain")
        results = guard(ops, [TAKEN[name](Maker(dtype=torch.bfloat16)) for name in chosen])
        return {result.op: (set(result.errors), set(result.dropped)) for result in results}


def test_the_guard_chooses_aiter_op_by_op():
    assert interpreted(guard_each) == {
        **{op: ({"aiter"}, set()) for op in ("norm", "route", "attend", "experts")},
        "linear": ({"aiter", "reference"}, set()),
        "activate": ({"reference"}, {"aiter"}),
    }


def _experts_after_an_update(name):
    with stand_in.installed():
        backend, call = aiter.load(), TAKEN[name](Maker(dtype=torch.bfloat16))
        backend.kernels[calls.FusedMoE](call)
        new = TAKEN[name](Maker(dtype=torch.bfloat16, seed=1), pack=lambda weight, **_: weight)
        changed = [*call.gate_up.tensors, *call.down.tensors]
        call.gate_up.copy_from(new.gate_up), call.down.copy_from(new.down)
        if call.gate_up_bias is not None:
            changed += [call.gate_up_bias.copy_(new.gate_up_bias), call.down_bias.copy_(new.down_bias)]
        backend.weights_changed(changed)
        backend.kernels[calls.FusedMoE](call)
        assert call.gate_up.dense().equal(new.gate_up.dense()) and call.down.dense().equal(new.down.dense())
        REFERENCE.kernels[calls.FusedMoE](expected := replace(call, out=new.out))
        assert row_error(call.out, expected.out) < 0.015


@pytest.mark.parametrize("name", ["experts-blocks", "experts-gpt_oss", "experts-padded"])
def test_experts_in_aiters_layout_follow_an_update(name):
    interpreted(_experts_after_an_update, name)


def test_broken_logits_do_not_reach_the_router():
    call = TAKEN["route-softmax"](Maker())
    call.logits[2] = torch.nan
    with stand_in.installed():
        aiter.load().kernels[calls.SelectExperts](call)
    assert call.weights.isfinite().all()


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("async def aiter(): ...", "PyPI's namesake"),
        ("raise RuntimeError('rocminfo found no GPU')", "failed: RuntimeError: rocminfo found no GPU"),
        ("import flydsl_that_is_absent", "failed: ModuleNotFoundError"),
    ],
)
def test_an_aiter_that_cannot_serve_is_off_with_its_reason(tmp_path, monkeypatch, source, reason):
    (tmp_path / "aiter.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    with stand_in.apart():
        assert aiter.load() is None and reason in aiter.problem()
