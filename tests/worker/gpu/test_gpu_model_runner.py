"""The GPU's model runner: on a fake device with the CPU kernels, interpreted, and with `-m gpu` on a GPU."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from queue import Queue
from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode

from atomlike.distributed.parallel_state import ParallelState
from atomlike.errors import ConfigError
from atomlike.mono.cpu import CpuRuntime
from atomlike.mono.gpu import kernel
from atomlike.mono.gpu.segment import Segment
from atomlike.ops import calls
from atomlike.ops.backend import Backend
from atomlike.ops.select import make_ops
from atomlike.worker.gpu import GpuModelRunner
from atomlike.worker.gpu.graphs import capture_sizes
from tests.models.harness import ThreadGroup
from tests.support.devices import CUDA, run_on
from tests.support.tiers import EXHAUSTIVE
from tests.worker.gpu.script import STEPS, FakeGpu, agree, expected, gpu_runner, run_steps, settings

DECODES = [False, True, True, False, True, True, True]


def paths(results):
    return [result.mono for result in results]


@pytest.mark.parametrize("family", ["gpt_oss", "kimi_k3"])
@pytest.mark.parametrize("mono", ["0", "1"])
def test_overlapped_plans_give_the_bits_of_single_ones(monkeypatch, family, mono):
    monkeypatch.setenv("ATOMLIKE_MONO_ENABLE", mono)
    runner = gpu_runner(family, fake_gpu=(device := FakeGpu()))
    assert (runner.info.depth, runner.info.async_scheduling) == (2, True)
    results = run_steps(runner, 2)
    agree(results, expected(family))
    assert paths(results) == [mono == "1" and decode for decode in DECODES]
    assert device.replays == ([32, 16] if mono == "1" else [32, 2, 2, 16, 2, 4, 1])


@pytest.mark.parametrize("mono", ["1", "require"])
def test_each_bucket_takes_the_faster_path_unless_mono_is_required(monkeypatch, caplog, mono):
    monkeypatch.setenv("ATOMLIKE_MONO_ENABLE", mono)
    device = FakeGpu()
    device.graph_wins = {2}
    with caplog.at_level("INFO"):
        results = run_steps(gpu_runner("kimi_k3", fake_gpu=device), 2)
    agree(results, expected("kimi_k3"))
    wanted = [
        decode and (len(seqs) != 2 or mono == "require") for decode, seqs in zip(DECODES, STEPS, strict=True)
    ]
    assert paths(results) == wanted
    assert "at 2 row(s), mono takes 2000.00 ms and the graph 1000.00 ms" in caplog.text


def test_a_bucket_is_timed_against_the_graph_that_its_steps_would_take():
    device = FakeGpu()
    device.graph_wins = {48}
    assert gpu_runner("llama", fake_gpu=device, max_num_seqs=40, num_kv_blocks=64).info.mono.slower_at == (
        64,
    )


def test_a_time_out_while_timing_turns_mono_off():
    device = FakeGpu()
    device.seconds = mock.Mock(return_value=1.0)
    with mock.patch.object(CpuRuntime, "failed", lambda _: device.seconds.called):
        assert "timed out" in gpu_runner("llama", fake_gpu=device).info.mono.reason


def test_enforce_eager_captures_nothing(monkeypatch):
    monkeypatch.setenv("ATOMLIKE_MONO_ENABLE", "0")
    runner = gpu_runner("llama", fake_gpu=(device := FakeGpu()), enforce_eager=True)
    agree(run_steps(runner, 2), expected("llama"))
    assert not device.replays


def test_segments_and_their_launches_share_a_graph():
    with mock.patch.object(CpuRuntime, "takes", lambda _, call: not isinstance(call, calls.Attend)):
        runner = gpu_runner("deepseek_v3", fake_gpu=(device := FakeGpu()))
        results = run_steps(runner, 2)
    agree(results, expected("deepseek_v3"))
    assert runner.info.mono.segments > 1
    assert (paths(results), device.replays) == (DECODES, [32, 2, 2, 16, 2, 4, 1])


def test_graph_sizes():
    assert capture_sizes(5, 64) == [1, 2, 4, 8]
    assert capture_sizes(40, 47) == [1, 2, 4, 8, 16, 32]
    assert capture_sizes(9000, 16384)[-1] == 512


def test_a_failed_capture_names_the_way_out():
    device = FakeGpu()
    device.capture = mock.Mock(side_effect=torch.OutOfMemoryError("no memory"))
    with pytest.raises(ConfigError, match=r"no memory.*--enforce-eager"):
        gpu_runner("llama", fake_gpu=device)


def test_pools_take_the_measured_free_memory():
    free = 2 * ((1 << 30) + (3 << 20))  # half of it, less the reserve, is 3 MiB
    changes = {"num_kv_blocks": None, "gpu_memory_utilization": 0.5}
    [pool] = gpu_runner("llama", fake_gpu=FakeGpu(free), **changes).pools.layouts
    assert pool.blocks == (3 << 20) // pool.block_bytes
    with pytest.raises(ConfigError, match="does not fit"):
        gpu_runner("llama", fake_gpu=FakeGpu(1 << 30), **changes)


@pytest.mark.parametrize(
    "changes", [{"num_kv_blocks": 1}, {"max_model_len": 2}, {"max_num_batched_tokens": 1}]
)
def test_warm_up_fits_the_smallest_settings(changes):
    assert gpu_runner("qwen3_next", fake_gpu=FakeGpu(), **changes).info.mono.enabled


class NoReading(TorchFunctionMode):
    READS = frozenset("item tolist numpy cpu nonzero unique __bool__ __int__ __index__ __float__".split())  # noqa: SIM905

    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function.__name__ not in self.READS, f"{function.__name__} waits for the device"
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_submitting_never_waits_for_the_device(device):
    fake_gpu = FakeGpu() if device == "cpu" else None
    runner = gpu_runner("qwen3_next", device, fake_gpu)
    submit = runner.submit

    def watched(plan):
        if fake_gpu:
            waits = fake_gpu.waits
            with NoReading():
                submit(plan)
            assert fake_gpu.waits == waits
            return
        torch.cuda.set_sync_debug_mode("error")
        try:
            submit(plan)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    runner.submit = watched
    assert paths(run_steps(runner, 2)) == DECODES


def test_a_wrong_kernel_is_replaced_and_graphs_are_then_left_out(monkeypatch, caplog):
    def with_a_wrong_norm(*args, **options):
        ops = make_ops(*args, **options)
        wrong = Backend("wrong", {calls.RMSNorm: lambda call: call.out.zero_()})
        return replace(ops, choices=ops.choices | {calls.RMSNorm: [wrong, ops.choices[calls.RMSNorm][-1]]})

    monkeypatch.setenv("ATOMLIKE_MONO_ENABLE", "0")
    with mock.patch("atomlike.worker.model.make_ops", with_a_wrong_norm):
        runner = gpu_runner("llama", fake_gpu=(device := FakeGpu()))
    assert runner.info.ops["norm"] == "reference"
    agree(run_steps(runner, 2), expected("llama"), within=1e-4)
    assert not device.replays
    assert "no graphs" in caplog.text


def skipping_attention(build):
    def built(runtime, segment):
        if len(segment[0].out) == 4:
            segment = [
                replace(call, scale=0.0) if isinstance(call, calls.Attend) else call for call in segment
            ]
        return build(runtime, segment)

    return built


def failing_at_8_rows(build):
    return lambda runtime, segment: 1 / (len(segment[0].out) - 8) and build(runtime, segment)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [(skipping_attention, r"off by .* at 4 row"), (failing_at_8_rows, "failed to build with ZeroDivision")],
)
def test_a_faulty_mono_is_found_at_start_up(monkeypatch, fault, reason):
    wanted = expected("llama")
    monkeypatch.setattr(CpuRuntime, "build", fault(CpuRuntime.build))
    runner = gpu_runner("llama", fake_gpu=FakeGpu())
    results = run_steps(runner, 2)
    agree(results, wanted)
    assert not any(paths(results))
    assert not runner.info.mono.enabled
    monkeypatch.setenv("ATOMLIKE_MONO_ENABLE", "require")
    with pytest.raises(ConfigError, match=f"require, but .*{reason}"):
        gpu_runner("llama", fake_gpu=FakeGpu())


class TimingOutRuntime(CpuRuntime):
    """Runs on the CPU kernels, but can time out as a GPU's runtime does.

    While `starved` is set, a segment raises the flag and leaves wrong results, in the caches too.
    """

    def __init__(self, backend):
        super().__init__(backend)
        self.timeout_flag, self.starved = torch.zeros(1, dtype=torch.int32), False

    def build(self, segment):
        run = super().build(segment)

        def run_or_time_out(num_tokens):
            if self.starved:
                self.timeout_flag.fill_(1)
                if isinstance(segment[0], calls.Embed):
                    segment[0].ids[:num_tokens] = 7
            run(num_tokens)

        return run_or_time_out

    def failed(self):
        return bool(self.timeout_flag)


@pytest.fixture
def time_out_from(monkeypatch):
    """Installs that runtime. The result makes a `before` for `run_steps`, which starves it at a plan."""
    monkeypatch.setattr("atomlike.worker.mono_runner.CpuRuntime", TimingOutRuntime)

    def make_before(runner, first):
        def before(index):
            if index == first:
                runner.mono.runtime.starved = True

        return before

    return make_before


@pytest.mark.parametrize("at", [1, 2, 5, 6])
def test_a_step_that_times_out_and_the_one_behind_it_are_redone(at, caplog, time_out_from):
    runner = gpu_runner("qwen3_next", fake_gpu=FakeGpu())
    results = run_steps(runner, 2, before=time_out_from(runner, at))
    agree(results, expected("qwen3_next"))
    assert paths(results) == DECODES[:at] + [False] * (len(STEPS) - at)
    assert "timed out" in runner.info.mono.reason
    assert caplog.text.count("mono decode off") == 1


class ThreadParallelState(ParallelState):
    def __init__(self, config, rank, groups, shared_values, intermediates):
        super().__init__(config, rank=rank)
        self.tp_group = groups[rank] if config.tensor_parallel_size > 1 else None
        self._shared_values, self._intermediates = shared_values, intermediates

    def share(self, value, kind):
        values, barrier = self._shared_values
        values[self.rank] = value
        barrier.wait(60)
        by_rank = list(values)
        barrier.wait(60)
        return by_rank

    def send_intermediate_tensors(self, tensors):
        self._intermediates.put([tensor.clone() for tensor in tensors])

    def receive_intermediate_tensors(self, tensors):
        torch._foreach_copy_(tensors, self._intermediates.get(timeout=60))


def on_two_ranks(config, work):
    shared = ThreadGroup.of(2), ([None, None], threading.Barrier(2)), Queue()
    with ThreadPoolExecutor(2) as pool:
        return list(
            pool.map(
                lambda rank: work(
                    GpuModelRunner(config, ThreadParallelState(config, rank, *shared), FakeGpu())
                ),
                (0, 1),
            )
        )


def test_a_collective_that_has_timed_out_is_an_error():
    runner = gpu_runner("llama", fake_gpu=FakeGpu())
    runner.ops.collective_timeouts.append(torch.ones(1, dtype=torch.int32))
    with pytest.raises(RuntimeError, match="a collective timed out"):
        run_steps(runner, 2)


def test_a_collective_that_has_timed_out_during_start_up_fails_it(monkeypatch):
    def time_out(runner):
        runner.ops.collective_timeouts.append(torch.ones(1, dtype=torch.int32))

    monkeypatch.setattr(GpuModelRunner, "prepare_ops", time_out)
    with pytest.raises(RuntimeError, match="a collective timed out"):
        gpu_runner("llama", fake_gpu=FakeGpu())


def test_one_ranks_time_out_is_every_ranks(time_out_from):
    def work(runner):
        return run_steps(runner, 2, before=time_out_from(runner, 2 if runner.parallel.rank == 1 else None))

    for results in on_two_ranks(settings("qwen3_next", tensor_parallel_size=2), work):
        agree(results, expected("qwen3_next"), within=1e-4)
        assert paths(results) == DECODES[:2] + [False] * 5


@pytest.mark.parametrize("layout", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_a_back_end_that_one_rank_drops_is_dropped_by_all(monkeypatch, layout):
    """`first` fails on one rank. `second` fails only on the other, which had no reason to check it."""
    faulty = iter(["first", "second"])

    def with_two_more_norms(*args, **options):
        ops, wrong = make_ops(*args, **options), next(faulty)
        native = ops.choices[calls.RMSNorm]
        added = [
            Backend(
                name, {calls.RMSNorm: lambda call: call.out.zero_()} if name == wrong else native[0].kernels
            )
            for name in ("first", "second")
        ]
        return replace(ops, choices=ops.choices | {calls.RMSNorm: [*added, *native]})

    monkeypatch.setattr("atomlike.worker.model.make_ops", with_two_more_norms)
    chosen = on_two_ranks(settings("deepseek_v3", **{layout: 2}), lambda runner: runner.info.ops["norm"])
    assert chosen == ["cpu", "cpu"]


def test_a_pipeline_stage_redoes_its_part_before_passing_it_on(time_out_from):
    wanted = expected("qwen3_next")

    def work(runner):
        if runner.parallel.is_last_stage:
            return run_steps(runner, 1)
        answers, collect = iter(wanted), runner.collect
        runner.collect = lambda: collect() and next(answers)
        run_steps(runner, 1, before=time_out_from(runner, 2))
        return runner.info.mono

    first, results = on_two_ranks(settings("qwen3_next", pipeline_parallel_size=2), work)
    agree(results, wanted)
    assert not first.enabled


def _real_time_out(device):
    """The last task waits for a counter that never gets there, after states and keys have been written."""
    steps = ((0,),) * 3
    with mock.patch.dict(os.environ, ATOMLIKE_BACKEND="triton"):
        runner = gpu_runner("qwen3_next", device)
    [segment] = (part for part in runner.mono.program(1)._parts if isinstance(part, Segment))

    def before(index):
        if index == 1:
            segment.timeout_ns = 50_000_000
            segment.tables["tasks"][-1, kernel.COUNTER.value] = 0
            segment.tables["tasks"][-1, kernel.TARGET.value] = 1 << 20

    results = run_steps(runner, 2, steps, before)
    agree(results, expected("qwen3_next", steps), within=1e-4)
    assert paths(results) == [False] * 3
    assert "timed out" in runner.info.mono.reason


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("gfx950", marks=EXHAUSTIVE), CUDA])
def test_a_real_time_out_is_redone_with_the_right_result(device):
    run_on(device, _real_time_out)


def _on_shared_pools(device, family):
    steps = ((1,), (1,))
    with mock.patch.dict(os.environ, ATOMLIKE_BACKEND="triton"):
        runner = gpu_runner(family, device)
    assert runner.info.ops["attend"] == "triton"
    results = run_steps(runner, 2, steps)
    agree(results, expected(family, steps), within=1e-3)
    assert paths(results) == [False, True]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_5"])
def test_triton_and_mono_read_nothing_that_another_cache_group_has_left(family):
    run_on("cpu", _on_shared_pools, family)


@pytest.mark.parametrize("device", [CUDA])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gpt_oss", "kimi_k3"])
@pytest.mark.parametrize("mono", ["0", "require"])
def test_on_a_card(monkeypatch, device, family, mono):
    monkeypatch.setenv("ATOMLIKE_MONO_ENABLE", mono)
    agree(run_steps(gpu_runner(family, device), 2), expected(family), within=1e-3)
