"""Sleep and weight updates in the GPU's model runner, whose memory moves and whose graphs hold addresses."""

from unittest import mock

import pytest
import torch

from atomlike.protocol.worker_control import LoadCheckpoint, Sleep, WakeUp
from atomlike.worker.control import RankControl
from tests.support.checkpoints import tiny
from tests.support.devices import CUDA, each_device, run_on
from tests.worker.gpu.script import STEPS, FakeGpu, agree, gpu_runner, run_steps

WAKE = WakeUp(weights=True, kv_cache=True)


def sleep_and_update(family, device, make_gpu=lambda: None, steps=STEPS):
    """Return the runner, after checking each stage against what it gave before or against a fresh one."""
    runner = gpu_runner(family, device, make_gpu())
    fresh = gpu_runner(family, device, make_gpu(), model=tiny(family, seed=1))
    control, old, new = RankControl(runner), run_steps(runner, 2, steps), run_steps(fresh, 2, steps)
    assert old != new
    update = LoadCheckpoint(str(tiny(family, seed=1)), None)
    for commands, wanted in [
        ([Sleep(keep_weights=True), WAKE], old),
        ([update], new),
        ([Sleep(keep_weights=False), LoadCheckpoint(str(tiny(family)), None), WAKE], old),
    ]:
        for command in commands:
            assert control.run(command).error is None
            if isinstance(command, Sleep):
                assert runner.decoder.final_norm.norm.weight.untyped_storage().nbytes() == 0
        outputs = run_steps(runner, 2, steps)
        assert [output.mono for output in outputs] == [output.mono for output in wanted]
        agree(outputs, wanted)
    return runner


@pytest.mark.parametrize("mono", ["0", "1"])
def test_programs_and_graphs_follow_the_weights(monkeypatch, mono):
    monkeypatch.setenv("ATOMLIKE_MONO_ENABLE", mono)
    runner = sleep_and_update("qwen3_next", "cpu", FakeGpu)
    runner.device.replays.clear()
    outputs = run_steps(runner, 2)
    assert any(output.mono for output in outputs) if mono == "1" else runner.device.replays


def test_waking_can_be_tried_again_if_the_device_is_full():
    runner = gpu_runner("llama", fake_gpu=FakeGpu())
    control, old = RankControl(runner), run_steps(runner, 2)
    control.run(Sleep(keep_weights=True))
    resize, room = torch.UntypedStorage.resize_, iter(range(3))

    def resize_a_few(storage, nbytes):
        if next(room, None) is None:
            raise torch.OutOfMemoryError("out of memory")
        return resize(storage, nbytes)

    with mock.patch.object(torch.UntypedStorage, "resize_", resize_a_few):
        state = control.run(WAKE)
    assert state.is_asleep and "out of memory" in state.error
    assert not control.run(WAKE).is_asleep
    agree(run_steps(runner, 2), old)


def test_the_graphs_memory_is_given_up_even_if_the_host_has_no_room_for_the_weights():
    runner = gpu_runner("llama", fake_gpu=FakeGpu())
    control, old = RankControl(runner), run_steps(runner, 2)
    with (
        mock.patch("atomlike.worker.releasable._bytes_of", side_effect=MemoryError),
        mock.patch.object(runner.device, "free_cached_memory") as free_cached_memory,
    ):
        assert "MemoryError" in control.run(Sleep(keep_weights=True)).error
    free_cached_memory.assert_called_once()  # Otherwise waking would capture into a pool that has gone.
    assert not control.run(WAKE).is_asleep
    agree(run_steps(runner, 2), old)


def _on_triton(device):
    with mock.patch.dict("os.environ", ATOMLIKE_BACKEND="triton"):
        assert sleep_and_update("llama", device, steps=((0,), (0,))).info.mono.enabled


@pytest.mark.slow
@each_device
def test_the_resident_kernel_follows_the_weights(device):
    run_on(device, _on_triton)


@pytest.mark.parametrize("device", [CUDA])
def test_a_card_gets_its_memory_back(device):
    runner = sleep_and_update("qwen3_moe", device)
    before, pools = torch.cuda.memory_allocated(), runner.pools.memory[0].nbytes
    RankControl(runner).run(Sleep(keep_weights=True))
    assert before - torch.cuda.memory_allocated() >= runner.decoder.weight_bytes * 0.9 + pools
