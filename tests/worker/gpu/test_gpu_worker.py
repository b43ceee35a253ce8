"""The GPU worker: over the CPU kernels with a pretended device, interpreted, and with `-m gpu` on a card."""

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
from atomlike.ops.ops import Backend
from atomlike.ops.select import make_ops
from atomlike.worker.gpu import GpuModelRunner
from atomlike.worker.gpu.graphs import sizes_for
from tests.models.harness import ThreadGroup
from tests.support.devices import CUDA, each_device, run_on
from tests.worker.gpu.script import STEPS, Pretend, agree, expected, gpu_worker, play, settings

DECODES = [False, True, True, False, True, True, True]


def paths(results):
    return [result.mono for result in results]


@pytest.mark.parametrize("family", ["gpt_oss", "kimi_k3"])
@pytest.mark.parametrize("mono", ["0", "1"])
def test_overlapped_plans_give_the_bits_of_single_ones(monkeypatch, family, mono):
    monkeypatch.setenv("ATOMLIKE_MONO_ENABLE", mono)
    worker = gpu_worker(family, stand_in=(device := Pretend()))
    assert (worker.info.depth, worker.info.async_scheduling) == (2, True)
    results = play(worker, 2)
    agree(results, expected(family))
    assert paths(results) == [mono == "1" and decode for decode in DECODES]
    assert device.replays == ([] if mono == "1" else [2, 2, 2, 4, 1])


def test_enforce_eager_captures_nothing(monkeypatch):
    monkeypatch.setenv("ATOMLIKE_MONO_ENABLE", "0")
    worker = gpu_worker("llama", stand_in=(device := Pretend()), enforce_eager=True)
    agree(play(worker, 2), expected("llama"))
    assert not device.replays


def test_segments_and_their_launches_share_a_graph():
    with mock.patch.object(CpuRuntime, "takes", lambda _, call: not isinstance(call, calls.Attend)):
        worker = gpu_worker("deepseek_v3", stand_in=(device := Pretend()))
        results = play(worker, 2)
    agree(results, expected("deepseek_v3"))
    assert worker.info.mono.segments > 1
    assert (paths(results), device.replays) == (DECODES, [2, 2, 2, 4, 1])


def test_graph_sizes():
    assert sizes_for(5, 64) == [1, 2, 4, 8]
    assert sizes_for(40, 47) == [1, 2, 4, 8, 16, 32]
    assert sizes_for(9000, 16384)[-1] == 512


def test_a_failed_capture_names_the_way_out():
    device = Pretend()
    device.capture = mock.Mock(side_effect=torch.OutOfMemoryError("no memory"))
    with pytest.raises(ConfigError, match=r"no memory.*--enforce-eager"):
        gpu_worker("llama", stand_in=device)


def test_pools_take_the_measured_room():
    free = 2 * ((1 << 30) + (3 << 20))  # half of it, less the reserve, is 3 MiB
    changes = {"num_kv_blocks": None, "gpu_memory_utilization": 0.5}
    [pool] = gpu_worker("llama", stand_in=Pretend(free), **changes).pools.layouts
    assert pool.blocks == (3 << 20) // pool.block_bytes
    with pytest.raises(ConfigError, match="does not fit"):
        gpu_worker("llama", stand_in=Pretend(1 << 30), **changes)


@pytest.mark.parametrize(
    "changes", [{"num_kv_blocks": 1}, {"max_model_len": 2}, {"max_num_batched_tokens": 1}]
)
def test_warm_up_fits_the_smallest_settings(changes):
    assert gpu_worker("qwen3_next", stand_in=Pretend(), **changes).info.mono.enabled


class NoReading(TorchFunctionMode):
    READS = frozenset("item tolist numpy cpu nonzero unique __bool__ __int__ __index__ __float__".split())  # noqa: SIM905

    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function.__name__ not in self.READS, f"{function.__name__} waits for the device"
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_submitting_never_waits_for_the_device(device):
    stand_in = Pretend() if device == "cpu" else None
    worker = gpu_worker("qwen3_next", device, stand_in)
    submit = worker.submit

    def watched(plan):
        if stand_in:
            waits = stand_in.waits
            with NoReading():
                submit(plan)
            assert stand_in.waits == waits
            return
        torch.cuda.set_sync_debug_mode("error")
        try:
            submit(plan)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    worker.submit = watched
    assert paths(play(worker, 2)) == DECODES


def test_a_wrong_kernel_is_replaced_and_graphs_are_then_left_out(monkeypatch, caplog):
    def with_a_wrong_norm(*args):
        ops = make_ops(*args)
        wrong = Backend("wrong", {calls.RMSNorm: lambda call: call.out.zero_()})
        return replace(ops, choices=ops.choices | {calls.RMSNorm: [wrong, ops.choices[calls.RMSNorm][-1]]})

    monkeypatch.setenv("ATOMLIKE_MONO_ENABLE", "0")
    with mock.patch("atomlike.worker.model.make_ops", with_a_wrong_norm):
        worker = gpu_worker("llama", stand_in=(device := Pretend()))
    assert worker.info.ops["norm"] == "reference"
    agree(play(worker, 2), expected("llama"), within=1e-4)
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
    worker = gpu_worker("llama", stand_in=Pretend())
    results = play(worker, 2)
    agree(results, wanted)
    assert not any(paths(results))
    assert not worker.info.mono.enabled
    monkeypatch.setenv("ATOMLIKE_MONO_ENABLE", "require")
    with pytest.raises(ConfigError, match=f"require, but .*{reason}"):
        gpu_worker("llama", stand_in=Pretend())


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
    """Gives model runners that runtime. The result makes a `before` for `play` that starves it at a plan."""
    monkeypatch.setattr("atomlike.worker.mono_runner.CpuRuntime", TimingOutRuntime)

    def make_before(worker, first):
        def before(index):
            if index == first:
                worker.resident.runtime.starved = True

        return before

    return make_before


@pytest.mark.parametrize("at", [1, 2, 5, 6])
def test_a_void_step_and_the_one_behind_it_are_redone(at, caplog, time_out_from):
    worker = gpu_worker("qwen3_next", stand_in=Pretend())
    results = play(worker, 2, before=time_out_from(worker, at))
    agree(results, expected("qwen3_next"))
    assert paths(results) == DECODES[:at] + [False] * (len(STEPS) - at)
    assert "timed out" in worker.info.mono.reason
    assert caplog.text.count("mono decode off") == 1


class ThreadWorld(ParallelState):
    def __init__(self, config, rank, groups, slots, carries):
        super().__init__(config, rank=rank)
        self.tensor = groups[rank] if config.tensor_parallel_size > 1 else None
        self._slots, self._carries = slots, carries

    def share(self, value, kind):
        values, barrier = self._slots
        values[self.rank] = value
        barrier.wait(60)
        everyones = list(values)
        barrier.wait(60)
        return everyones

    def send_carry(self, carry):
        self._carries.put(torch.stack(list(carry)))

    def receive_carry(self, carry):
        carry.copy_(self._carries.get(timeout=60))


def on_two_ranks(config, work):
    shared = ThreadGroup.of(2), ([None, None], threading.Barrier(2)), Queue()
    with ThreadPoolExecutor(2) as pool:
        return list(
            pool.map(
                lambda rank: work(GpuModelRunner(config, ThreadWorld(config, rank, *shared), Pretend())),
                (0, 1),
            )
        )


def test_one_ranks_time_out_is_every_ranks(time_out_from):
    def work(worker):
        return play(worker, 2, before=time_out_from(worker, 2 if worker.world.rank == 1 else None))

    for results in on_two_ranks(settings("qwen3_next", tensor_parallel_size=2), work):
        agree(results, expected("qwen3_next"), within=1e-4)
        assert paths(results) == DECODES[:2] + [False] * 5


@pytest.mark.parametrize("layout", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_a_back_end_that_one_rank_drops_is_dropped_by_all(monkeypatch, layout):
    """`first` fails on one rank. `second` fails only on the other, which had no reason to check it."""
    faulty = iter(["first", "second"])

    def with_two_more_norms(*args):
        ops, wrong = make_ops(*args), next(faulty)
        native = ops.choices[calls.RMSNorm]
        added = [
            Backend(
                name, {calls.RMSNorm: lambda call: call.out.zero_()} if name == wrong else native[0].kernels
            )
            for name in ("first", "second")
        ]
        return replace(ops, choices=ops.choices | {calls.RMSNorm: [*added, *native]})

    monkeypatch.setattr("atomlike.worker.model.make_ops", with_two_more_norms)
    chosen = on_two_ranks(settings("deepseek_v3", **{layout: 2}), lambda worker: worker.info.ops["norm"])
    assert chosen == ["cpu", "cpu"]


def test_a_pipeline_stage_redoes_its_part_before_passing_it_on(time_out_from):
    wanted = expected("qwen3_next")

    def work(worker):
        if worker.world.is_last_stage:
            return play(worker, 1)
        answers, collect = iter(wanted), worker.collect
        worker.collect = lambda: collect() and next(answers)
        play(worker, 1, before=time_out_from(worker, 2))
        return worker.info.mono

    first, results = on_two_ranks(settings("qwen3_next", pipeline_parallel_size=2), work)
    agree(results, wanted)
    assert not first.enabled


def _real_time_out(device):
    """The last task waits for a count that never comes, when states and keys have been written."""
    steps = ((0,),) * 3
    with mock.patch.dict(os.environ, ATOMLIKE_BACKEND="triton"):
        worker = gpu_worker("qwen3_next", device)
    [segment] = (stage for stage in worker.resident.program(1)._stages if isinstance(stage, Segment))

    def before(index):
        if index == 1:
            segment.patience = 50_000_000
            segment.tables["tasks"][-1, kernel.COUNTER.value] = 0
            segment.tables["tasks"][-1, kernel.TARGET.value] = 1 << 20

    results = play(worker, 2, steps, before)
    agree(results, expected("qwen3_next", steps), within=1e-4)
    assert paths(results) == [False] * 3
    assert "timed out" in worker.info.mono.reason


@pytest.mark.slow
@each_device
def test_a_real_time_out_is_redone_with_the_right_result(device):
    run_on(device, _real_time_out)


@pytest.mark.parametrize("device", [CUDA])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gpt_oss", "kimi_k3"])
@pytest.mark.parametrize("mono", ["0", "require"])
def test_on_a_card(monkeypatch, device, family, mono):
    monkeypatch.setenv("ATOMLIKE_MONO_ENABLE", mono)
    agree(play(gpu_worker(family, device), 2), expected(family), within=1e-3)
