"""Ranks as real processes over gloo: intermediate tensors, collectives and their time limits."""

import os
import threading
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch

from atomlike import machine
from atomlike.config import make_config
from atomlike.distributed import process_groups
from atomlike.distributed.process_groups import DistributedParallelState
from atomlike.worker.cpu_model_runner import CpuModelRunner
from atomlike.worker.sizing import CPU_SHARES, CPU_WORKING_BYTES
from tests.support.checkpoints import tiny
from tests.support.processes import wait_until
from tests.support.ranks import on_ranks


def _relay_to_a_late_stage(parallel):
    """Stage s takes s tensors and sends s + 1. The last stage starts once the others are blocked."""
    made = [((5,), torch.bfloat16), ((1, 3), torch.int32)]  # by stage 0, and by stage 1
    incoming = [torch.empty(12, *shape, dtype=dtype) for shape, dtype in made[: parallel.stage]]
    reserved, seen = parallel.reserve_send_buffers(incoming), []

    def relay():
        for rows in range(12, 0, -1):
            tensors = [tensor[:rows] for tensor in incoming]
            if parallel.stage:
                parallel.receive_intermediate_tensors(tensors)
            if not parallel.is_last_stage:
                own = torch.full((rows, *made[parallel.stage][0]), 2**25 * parallel.stage + rows)
                parallel.send_intermediate_tensors([*tensors, own])
            seen.append([tensor.unique().item() for tensor in tensors])

    thread = threading.Thread(target=relay)
    if not parallel.is_last_stage:
        thread.start()
        wait_until(lambda: len(seen) >= (5, 2)[parallel.stage], "the first sends")
        time.sleep(0.5)
    sent_ahead = len(seen)
    parallel.share(None, None)
    if parallel.is_last_stage:
        thread.start()
    thread.join()
    parallel.share(None, None)
    return reserved, sent_ahead, seen


def test_a_stage_keeps_two_sends_in_flight_and_none_is_overwritten(tmp_path):
    reserved, sent_ahead, seen = zip(
        *on_ranks(_relay_to_a_late_stage, tmp_path, pipeline_parallel_size=3), strict=True
    )
    # The middle stage has sent two steps' tensors and holds a third, and two more are on their way to it.
    assert sent_ahead == (5, 2, 0)
    assert reserved == (128, 128 + 144, 0)
    assert seen[2] == [[rows, 2**25 + rows] for rows in range(12, 0, -1)]


def _tensors_kept_out_of_the_pools(parallel, free=1 << 32):
    config = make_config(model=tiny("llama"), device="cpu", pipeline_parallel_size=2, num_kv_blocks=8)
    with mock.patch.object(machine, "free_memory", lambda: free * parallel.ranks_on_host):
        runner = CpuModelRunner(config, parallel)
        left = runner.memory_for_pools()[0] / CPU_SHARES[0]
    return (free - CPU_WORKING_BYTES - left) / (runner.max_padded_tokens * runner.model.spec.hidden_size * 4)


def test_pools_leave_memory_for_the_intermediate_tensors(tmp_path):
    # A step sends two tensors. The first stage has two send buffers, and the second holds its input twice.
    assert on_ranks(_tensors_kept_out_of_the_pools, tmp_path, tiny("llama"), pipeline_parallel_size=2) == [
        4,
        4,
    ]


def _collectives(parallel):
    group = parallel.tp_group
    for rows, dtype in (1, torch.float32), (5, torch.bfloat16):
        wide = torch.randn(3, rows, 3, 8, generator=torch.Generator().manual_seed(0)).to(dtype)
        by_rank = wide[..., :6]  # [rank, rows, target rank, width], and not contiguous
        gathered, exchanged = torch.empty(rows, 3, 3, 6, dtype=dtype), torch.empty(rows, 3, 6, dtype=dtype)
        group.all_gather(by_rank[group.rank], gathered)
        group.all_to_all(by_rank[group.rank], exchanged)
        assert torch.equal(gathered, by_rank.transpose(0, 1))
        assert torch.equal(exchanged, by_rank[:, :, group.rank].transpose(0, 1))
        group._on_rccl, process_groups._REDUCE_SCATTER_BYTES = rows > 1, 0  # as RCCL does for large ones
        whole = (8 * wide).round()  # these sum exactly in any order
        group.all_reduce(whole[group.rank], summed := torch.empty_like(whole[0]))
        assert torch.equal(summed, whole.sum(0))
    return group.rank


def test_collectives_deliver_each_ranks_rows(tmp_path):
    assert on_ranks(_collectives, tmp_path, tensor_parallel_size=3) == [0, 1, 2]


def _limits(parallel):
    """The time limit of the tensor group during start-up, and then what a rank sees if its peer hangs."""
    starting = parallel.tp_group._group._get_backend(parallel.device).options._timeout
    process_groups._COLLECTIVE_LIMIT = timedelta(seconds=1)
    parallel.limit_collectives()
    if parallel.rank == 0:
        with pytest.raises(RuntimeError, match="Timed out"):
            parallel.tp_group.all_reduce(torch.ones(1), torch.empty(1))
    parallel.share(None, None)
    return starting


@pytest.mark.slow
def test_collectives_have_a_time_limit_only_after_start_up(tmp_path):
    assert min(on_ranks(_limits, tmp_path, tensor_parallel_size=2)) > timedelta(days=365)


@pytest.mark.parametrize(
    ("hip", "eager", "users", "wanted"),
    [
        ("6.4.43484-123eb5128", False, None, "1"),
        ("7.1.52802", False, None, "1"),
        ("7.2.26015-fc0010cf6a", False, None, "1"),  # ROCm 7.2.0
        ("7.2.53211-e1a6bc5663", False, None, None),  # ROCm 7.2.1
        ("7.14.0", False, None, None),
        (None, False, None, None),  # CUDA
        ("7.1.52802", True, None, None),
        ("7.1.52802", False, "0", "0"),
    ],
)
def test_older_rocm_gets_no_watchdog_beside_a_graph_capture(monkeypatch, hip, eager, users, wanted):
    name, seen = "TORCH_NCCL_BLOCKING_WAIT", set()
    dist = mock.Mock()
    dist.new_group = lambda *_, backend, timeout: backend == "nccl" and seen.add(os.environ.get(name))
    monkeypatch.setattr(process_groups, "dist", dist)
    monkeypatch.setattr(DistributedParallelState, "_connect", lambda _: None)
    monkeypatch.setattr("atomlike.distributed.parallel_state._device", lambda *_: torch.device("cuda", 0))
    monkeypatch.setattr(torch.version, "hip", hip)
    config = make_config(model="unused", tensor_parallel_size=2, enforce_eager=eager)
    with mock.patch.dict(os.environ, {name: users} if users else {}, clear=True):
        DistributedParallelState(config, 0, 0, (0, 2), "unused")
    assert seen == {wanted}
