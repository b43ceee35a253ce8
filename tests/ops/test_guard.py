import logging
import math
from types import SimpleNamespace

import pytest
import torch

from atomlike.ops import calls
from atomlike.ops import guard as guard_module
from atomlike.ops.backend import Backend, choose
from atomlike.ops.device import wrong_build
from atomlike.ops.guard import guard
from atomlike.ops.ops import Ops
from atomlike.ops.probes import distinct, probes
from atomlike.ops.record import operands
from atomlike.ops.reference import REFERENCE
from tests.support import op_cases
from tests.support.interpreter import interpreted

CORRECT = Backend("correct", REFERENCE.kernels)
ONE_OF_EACH = [op_cases.names(op)[0] for op in calls.CALLS if op_cases.names(op)]


def ops_with(*backends, dtype=torch.float32):
    return Ops(torch.device("cpu"), dtype, choose(*backends, REFERENCE))


def flawed(op, flaw, name="flawed", accepts=lambda call: True):
    def kernel(call):
        REFERENCE.kernels[op](call)
        flaw(call)

    return Backend(name, {op: kernel}, accepts)


def names(ops, op):
    return [backend.name for backend in ops.choices[op]]


@pytest.mark.parametrize(
    "name",
    [*ONE_OF_EACH, "attend-decode_latent", "rope_write-fp8", "delta-prefill", "conv-replay", "delta-replay"],
)
def test_a_correct_kernel_stays_and_the_recorded_call_is_untouched(name):
    call, ops = op_cases.build(name), ops_with(CORRECT)
    [result] = guard(ops, [call], max_num_tokens=200)
    assert (result.errors, result.reason) == ({"correct": 0.0}, "first choice")
    for (after, _), (before, _) in zip(operands(call), operands(op_cases.build(name)), strict=True):
        torch.testing.assert_close(after.float(), before.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_one_wrong_row_replaces_the_kernel(name, caplog):
    call = op_cases.build(name)
    ops = ops_with(flawed(type(call), lambda call: getattr(call, call.writes[0])[-1].add_(1)), CORRECT)
    with caplog.at_level(logging.WARNING):
        [result] = guard(ops, [call], max_num_tokens=200)
    assert names(ops, type(call)) == ["correct", "reference"]
    assert list(result.errors) == ["correct"] and result.reason.startswith("flawed is off by")
    assert f"{call.name}: flawed is off" in caplog.text and "correct takes its place" in caplog.text


def crash(call):
    raise RuntimeError("hipErrorNoBinaryForGpu")


@pytest.mark.parametrize("backend", [flawed(calls.RMSNorm, crash), flawed(calls.RMSNorm, id, accepts=crash)])
def test_a_kernel_that_fails_is_replaced_for_its_op_alone(backend):
    backend = Backend("flawed", {**REFERENCE.kernels, **backend.kernels}, backend.accepts)
    ops = ops_with(backend)
    [result] = guard(ops, [op_cases.build("norm-rows")])
    assert result.reason == "flawed failed with RuntimeError: hipErrorNoBinaryForGpu"
    assert (names(ops, calls.RMSNorm), names(ops, calls.Add)) == (["reference"], ["flawed", "reference"])


def spoil_folds(call):
    blocks = call.metadata.replay.fold_writes
    call.cache[blocks[blocks >= 0]] = 0


@pytest.mark.parametrize(
    ("name", "flaw"),
    [
        ("linear-int8", lambda call: len(call.x) > 512 and call.out.zero_()),
        ("experts-own", lambda call: len(call.x) == 1 and call.out.zero_()),
        ("attend-decode", lambda call: call.metadata.max_query_len > 16 and call.out.zero_()),
        ("attend-decode", lambda call: call.out.add_(0 * call.v_cache.sum())),  # reads past the end
        ("delta-decode", lambda call: call.cache[1].zero_()),
        ("rope_write-plain", lambda call: call.v_cache.mul_(1.1)),
        ("delta-replay", lambda call: call.records[..., -1].mul_(1.001)),
        ("delta-replay", lambda call: call.out.add_(0 * call.records.sum())),  # reads a stale record
        ("delta-replay", lambda call: call.metadata.max_query_len > 16 and spoil_folds(call)),
        ("conv-replay", lambda call: call.metadata.max_query_len == 1 and spoil_folds(call)),
    ],
)
def test_a_flaw_in_one_kind_of_step_or_in_a_cache_is_found(name, flaw):
    call = op_cases.build(name)
    ops = ops_with(flawed(type(call), flaw))
    guard(ops, [call])
    assert names(ops, type(call)) == ["reference"]


def guard_with_one_ring(name, ring_len):
    from atomlike.ops.triton import TRITON

    call = op_cases.build(name)
    call.records = torch.zeros_like(call.records[:1, :ring_len])
    [result] = guard(ops_with(TRITON), [call])
    return list(result.errors), bool(call.records.any())


@pytest.mark.parametrize(("name", "ring_len"), [("conv-replay", 1), ("delta-replay", 5)])
def test_a_single_short_ring_is_enough_and_is_left_as_it_was(name, ring_len):
    assert interpreted(guard_with_one_ring, name, ring_len) == (["triton"], False)


def rounding_attention(dtype, splits=1):
    """Flash attention over one KV head, which rounds its softmax weights to `dtype` after summing them."""

    def kernel(call):
        metadata, size = call.metadata, call.k_cache.shape[1]
        keys, values = call.k_cache.float()[:, :, 0], call.v_cache.float()[:, :, 0]
        for row, (req_pool_idx, length) in enumerate(
            zip(metadata.req_pool_indices.tolist(), metadata.seq_lens.tolist(), strict=True)
        ):
            parts, lses = [], []
            for entries in torch.arange(length)[-call.window :].chunk(splits):
                where = metadata.block_table[req_pool_idx, entries // size], entries % size
                scores = call.q[row].float() @ keys[where].T * call.scale
                weights = (scores - scores.amax(1, keepdim=True)).exp()
                parts.append(weights.to(dtype).float() @ values[where] / weights.sum(1, keepdim=True))
                lses.append(scores.logsumexp(1, keepdim=True))
            call.out[row] = (torch.stack(parts) * torch.stack(lses).softmax(0)).sum(0)

    return Backend("rounding", {calls.Attend: kernel})


LAYOUTS = {
    "latent": {"head_dim": 576, "v_head_dim": 512, "latent": True},
    "plain": {"head_dim": 128, "v_head_dim": 128},
    "window": {"head_dim": 64, "v_head_dim": 64, "window": 128},
}


def fp8_attention(layout, dtype):
    maker = op_cases.Maker(dtype=dtype)
    return op_cases.CASES["attend-decode"](maker, heads=8, kv_heads=1, cache="fp8", **LAYOUTS[layout])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("fp8", "splits"), [(torch.float8_e4m3fn, 1), (torch.float8_e4m3fnuz, 1), (torch.float8_e4m3fn, 8)]
)
def test_only_a_long_cache_with_a_sink_exposes_softmax_weights_in_fp8(layout, fp8, splits, monkeypatch):
    call = fp8_attention(layout, torch.bfloat16)

    def dropped(wanted):
        monkeypatch.setattr(guard_module, "probes", lambda *args: filter(wanted, probes(*args)))
        return guard(ops_with(rounding_attention(fp8, splits), dtype=torch.bfloat16), [call])[0].dropped

    assert not dropped(lambda probe: probe.metadata.max_seq_len < 1000)
    assert dropped(lambda probe: probe.metadata.max_seq_len > 1000 and probe.metadata.max_query_len == 1)
    assert dropped(lambda probe: probe.metadata.max_seq_len > 1000 and probe.metadata.max_query_len > 1)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_softmax_weights_in_the_activations_type_pass(layout, dtype):
    [result] = guard(ops_with(rounding_attention(dtype), dtype=dtype), [fp8_attention(layout, dtype)])
    assert list(result.errors) == ["rounding"] and not result.dropped


def guard_triton(layout):
    from atomlike.ops.triton import TRITON

    def long_only(probe):  # the interpreter is slow, and other tests give it short caches
        return probe.metadata.max_seq_len > 1000

    ops = ops_with(Backend("triton", TRITON.kernels, long_only), dtype=torch.float16)
    return guard(ops, [fp8_attention(layout, torch.float16)])[0]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_triton_kernel_passes_the_long_probes(layout):
    result = interpreted(guard_triton, layout)
    assert "triton" in result.errors and not result.dropped


def test_long_probes_have_few_rows_and_outgrow_a_small_pool():
    call = fp8_attention("latent", torch.bfloat16)
    long = [probe for probe in probes(call, 1) if probe.metadata.max_seq_len > 1000]
    assert [len(probe.q) for probe in long] == [1, 2]
    for probe in long:
        assert len(probe.k_cache) > len(call.k_cache) and probe.v_cache.data_ptr() == probe.k_cache.data_ptr()


def test_a_kernel_that_writes_nothing_is_found():
    ops = ops_with(Backend("idle", {calls.Add: id}))
    assert "idle is off by inf" in guard(ops, [op_cases.build("add")])[0].reason


def test_running_out_of_memory_is_no_fault_of_a_kernel():
    def exhaust(call):
        raise torch.OutOfMemoryError

    ops = ops_with(flawed(calls.RMSNorm, exhaust))
    assert "for want of memory" in guard(ops, [op_cases.build("norm-rows")])[0].reason
    assert names(ops, calls.RMSNorm) == ["flawed", "reference"]


def test_a_successor_must_pass_the_shapes_that_went_before():
    first = flawed(calls.RMSNorm, lambda call: call.x.dim() == 3 and call.out.fill_(math.nan), "first")
    second = flawed(calls.RMSNorm, lambda call: call.x.dim() == 2 and call.out.fill_(math.nan), "second")
    ops = ops_with(first, second, CORRECT)
    guard(ops, [op_cases.build("norm-rows"), op_cases.build("norm-heads")])
    assert names(ops, calls.RMSNorm) == ["correct", "reference"]


def test_the_choice_and_its_reason_are_logged(caplog):
    ops = ops_with(flawed(calls.RMSNorm, crash, "choosy", accepts=lambda call: False), CORRECT)
    with caplog.at_level(logging.INFO):
        guard(ops, [op_cases.build("norm-rows")])
    assert "norm runs on correct (choosy does not take these shapes or types)" in caplog.text
    assert names(ops, calls.RMSNorm) == ["choosy", "correct", "reference"]


def test_layers_of_one_shape_are_probed_once_and_with_their_strides():
    recorded = [op_cases.build(name, seed=seed) for name in ("linear-int8", "linear-fp8") for seed in (0, 1)]
    assert len(distinct(recorded)) == 2
    assert {probe.x.stride() for probe in probes(recorded[0], 100)} == {recorded[0].x.stride()}


@pytest.mark.parametrize(
    ("card", "built", "refused"),
    [
        ("gfx950:sramecc+:xnack-", ["gfx942", "gfx950"], False),
        ("gfx1201", ["gfx942", "gfx950"], True),
        ("gfx1201", ["gfx12-generic"], False),
        ("gfx1399", ["gfx1399"], False),  # there is no list of allowed cards
    ],
)
def test_an_image_built_for_another_card_is_named(monkeypatch, card, built, refused):
    monkeypatch.setattr(torch.version, "hip", "7.2")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(gcnArchName=card))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: built)
    problem = wrong_build(torch.device("cuda", 0))
    assert "built for gfx942, gfx950, and this GPU is gfx1201" in problem if refused else problem is None
