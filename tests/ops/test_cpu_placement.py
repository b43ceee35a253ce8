"""Where the CPU back end puts its threads and weights, and how it chooses a prefetch distance."""

import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from atomlike import machine
from atomlike.errors import ConfigError
from atomlike.ops import calls
from atomlike.ops.cpu import CpuBackend, tuning
from atomlike.ops.cpu.layout import Packer
from atomlike.ops.cpu.memory import HUGE_PAGE, Slabs
from atomlike.ops.cpu.numa import NumaPlacement, nodes_of_threads
from atomlike.ops.select import make_ops
from atomlike.ops.weights import Weight

TWO = {0: {0, 1, 2, 3}, 1: {4, 5, 6, 7}}
FOUR = {node: {2 * node, 2 * node + 1} for node in range(4)}


@pytest.mark.parametrize(
    ("nodes", "threads", "rank", "ranks", "expected"),
    [
        ({}, 4, 0, 1, []),
        ({0: {0, 1}}, 2, 0, 1, []),
        (TWO, 6, 0, 1, [0, 0, 0, 1, 1, 1]),
        (TWO, 4, 0, 1, []),
        (TWO, 1, 1, 2, []),
        (TWO, 1, 0, 1, []),
        (TWO, 9, 0, 1, []),
        (TWO, 4, 1, 2, [1, 1, 1, 1]),
        (TWO, 2, 1, 4, [0, 0]),
        (TWO, 2, 2, 4, [1, 1]),
        (TWO, 2, 2, 3, []),
        (FOUR, 4, 1, 2, [2, 2, 3, 3]),
        ({0: {0}, 2: {4, 5, 6}}, 4, 0, 1, [0, 2, 2, 2]),
    ],
)
def test_threads_are_dealt_to_the_nodes(nodes, threads, rank, ranks, expected):
    assert nodes_of_threads(nodes, threads, rank, ranks) == expected


def test_nodes_have_only_the_cpus_that_this_process_may_use(tmp_path):
    cpu = min(os.sched_getaffinity(0))
    for name in (f"node3/cpu{cpu}", "node3/cpulist", "node3/cpu9998", "node4/cpu9999"):
        (tmp_path / "sys/devices/system/node" / name).mkdir(parents=True)
    (tmp_path / "proc/self").mkdir(parents=True)
    for policy, expected in (("default", {3: {cpu}}), ("interleave:0-1", {})):
        (tmp_path / "proc/self/numa_maps").write_text(f"55d0c8a00000 {policy} file=/usr/bin/python\n")
        assert machine.numa_nodes(tmp_path) == expected


def test_a_weight_is_cut_between_nodes_as_the_threads_are():
    asked = []
    native = SimpleNamespace(prefer_node=lambda *range_and_node: asked.append(range_and_node))
    backend = SimpleNamespace(native=native, thread_pool=SimpleNamespace(bind=lambda *_: None))
    panels = Slabs().empty((8 * HUGE_PAGE,), torch.uint8)
    NumaPlacement(backend, TWO, [0, 1, 1, 1]).place(panels)
    start = panels.data_ptr()
    assert asked == [(start, 2 * HUGE_PAGE, 0), (start + 2 * HUGE_PAGE, 6 * HUGE_PAGE, 1)]


def test_the_kernel_takes_the_placement_or_the_log_says_why_not(caplog):
    node, cpus = min(machine.numa_nodes().items(), default=(0, os.sched_getaffinity(0)))
    cpu, before = min(cpus), set(Path("/proc/self/task").iterdir())
    backend = CpuBackend(2)
    (thread,) = set(Path("/proc/self/task").iterdir()) - before
    packer = Packer(backend, placement=NumaPlacement(backend, {node: {cpu}}, [node, node]))
    packed = packer(Weight.plain(torch.ones(1024, 1024)))
    assert os.sched_getaffinity(int(thread.name)) == {cpu}
    if "cannot be placed" not in caplog.text:
        assert f"{packed.data.data_ptr():x} prefer:{node} " in Path("/proc/self/numa_maps").read_text()


@pytest.mark.parametrize("threads", [1, 2])
def test_a_node_that_refuses_weights_or_threads_costs_one_warning(caplog, threads):
    backend = CpuBackend(threads)
    packer = Packer(backend, placement=NumaPlacement(backend, {900: {9000}}, [900] * threads))
    for _ in range(2):
        assert packer(Weight.plain(torch.ones(1024, 1024))).dense().all()
    assert caplog.text.count("cannot be placed by NUMA node") == 1


@pytest.mark.parametrize(
    ("seconds", "gain", "chosen"), [(1e-3, 1.1, 4096), (1e-3, 1.01, 8192), (1, 1.1, 8192)]
)
def test_the_prefetch_distance_changes_only_for_a_clear_gain_that_is_quick_to_find(
    monkeypatch, seconds, gain, chosen
):
    backend, now = CpuBackend(1), [0.0]

    def clock():
        now[0] += seconds / (gain if backend.thread_pool.tuning.prefetch_bytes == 4096 else 1)
        return now[0]

    monkeypatch.setattr(tuning, "time", SimpleNamespace(perf_counter=clock))
    monkeypatch.setattr(tuning, "_LEAST_BYTES", 1000)
    tuning.tune_prefetch(backend, [Packer(backend)(Weight.plain(torch.ones(2, 40, 50)))])
    assert backend.thread_pool.tuning.prefetch_bytes == chosen


@pytest.mark.parametrize("drift", [0.9, 1.1])
def test_a_drift_in_the_machines_speed_does_not_choose_the_prefetch(monkeypatch, drift):
    backend, now, runs = CpuBackend(1), [0.0], [0]

    def run(program, rows):  # each pass over the 48 matrices is a tenth faster or slower than the one before
        runs[0] += len(program)
        gain = 1.05 if pool.tuning.prefetch_bytes == 16384 else 1
        now[0] += 1e-7 * len(program) * drift ** (runs[0] / 48) / gain

    pool = SimpleNamespace(run=run, tuning=backend.thread_pool.tuning)
    monkeypatch.setattr(tuning, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    monkeypatch.setattr(tuning, "_LEAST_BYTES", 1000)
    weights = [Packer(backend)(Weight.plain(torch.ones(48, 16, 8)))]
    tuning.tune_prefetch(SimpleNamespace(thread_pool=pool, program=list), weights)
    assert pool.tuning.prefetch_bytes == 16384


def test_no_prefetch_distance_changes_a_product():
    ops = make_ops(torch.device("cpu"), torch.bfloat16, 2, "cpu")
    x, weight = torch.randn(2, 700), ops.pack(Weight.plain(torch.randn(200, 700).bfloat16()))
    expected = ops.linear(x, weight)
    settings = ops.choices[calls.Linear][0].thread_pool.tuning
    for choice in tuning.PREFETCHES:
        settings.prefetch_bytes, settings.prefetch_to_l1 = choice
        assert ops.linear(x, weight).equal(expected)


def test_twelve_bits_can_be_turned_off(monkeypatch):
    monkeypatch.setenv("ATOMLIKE_CPU_12_BIT", "0")
    ops = make_ops(torch.device("cpu"), torch.bfloat16, 1, "cpu")
    assert ops.pack(Weight.plain(torch.ones(16, 64).bfloat16())).nbytes == 2 * 16 * 64


def test_only_the_cpu_kernels_take_an_activation_dtype():
    with pytest.raises(ConfigError, match="--activation-dtype bfloat16 is only for the CPU kernels"):
        make_ops(torch.device("cpu"), torch.bfloat16, 1, "reference", activation_dtype="bfloat16")
