"""Graphs for steps with prompt tokens and for a drafter's passes, and the steps that must not use them."""

import os
from itertools import pairwise
from unittest import mock

import pytest
import torch

from atomlike.worker.gpu import mixed_graphs
from atomlike.worker.gpu.mixed_graphs import mixed_sizes
from tests.drafters.harness import PROMPTS, RealRig, random_drafter
from tests.support.devices import CUDA, run_on
from tests.support.tiers import EXHAUSTIVE
from tests.worker.gpu.script import FakeGpu, agree, expected, gpu_runner, run_steps, settings

MIXED = ((2, 0), (2, 0, 1))  # 26 prompt tokens, and then two decodes beside 14 more


def test_sizes_cover_the_budget_up_to_4096_tokens_and_pad_by_at_most_a_quarter():
    assert mixed_sizes(settings("llama"), 40) == [16, 32, 40]
    sizes = mixed_sizes(settings("llama"), 16384)
    assert sizes[-1] == 4096
    assert all(size <= 1.25 * below for below, size in pairwise(sizes) if below >= 256)
    assert not mixed_sizes(settings("llama", pipeline_parallel_size=2), 16384)
    assert not mixed_sizes(settings("llama", kv_transfer_config={"kv_role": "kv_consumer"}), 16384)


def test_a_step_that_is_larger_than_every_graph_is_launched(monkeypatch):
    monkeypatch.setattr(mixed_graphs, "_SIZES", (16,))
    runner = gpu_runner("qwen3_next", fake_gpu=(device := FakeGpu()))
    agree(run_steps(runner, 2, MIXED), expected("qwen3_next", MIXED))
    assert device.replays == [16]


@pytest.mark.parametrize(("family", "replays"), [("deepseek_v3", [16]), ("llama", [32, 16])])
def test_only_mla_over_many_keys_is_launched_instead(monkeypatch, family, replays):
    monkeypatch.setattr(mixed_graphs, "_MAX_LATENT_PAIRS", 100)
    runner = gpu_runner(family, fake_gpu=(device := FakeGpu()))
    agree(run_steps(runner, 2, MIXED), expected(family, MIXED))
    assert device.replays == replays


def test_a_graph_has_room_for_the_most_sequences_and_the_padding():
    runner = gpu_runner("kimi_k3", fake_gpu=FakeGpu(), max_num_seqs=3)
    run_steps(runner, 1, ((2, 0, 1),))
    batch = runner.inputs.mixed_batch(64)
    assert batch.recurrent.query_start_loc.tolist() == [0, 21, 26, 40, 64]


def test_the_pools_leave_room_for_what_the_graphs_hold():
    class Measuring(FakeGpu):
        def measure_free_memory(self, work, share):
            with mock.patch("torch.empty", wraps=torch.empty) as empty:
                work()
            return self.free - (1 << 20) * bool(empty.call_count)

    def pool_mib(**changes):
        [pool] = gpu_runner(
            "llama", fake_gpu=Measuring((1 << 30) + (3 << 20)), num_kv_blocks=None, **changes
        ).pools.layouts
        return round(pool.blocks * pool.block_bytes / 2**20)

    assert (pool_mib(enforce_eager=True), pool_mib()) == (2, 1)


@pytest.mark.parametrize(("family", "kind"), [("glm_moe_dsa", "mtp"), ("qwen3", "dspark_gqa")])
def test_a_drafters_graphs_give_the_drafts_of_its_launches(family, kind):
    model, drafter = random_drafter(family, kind)
    requests = [(prompt, {"max_tokens": 6}) for prompt in (*PROMPTS, PROMPTS[0][:9])]
    drafts = []
    for eager in (True, False):
        changes = {"enforce_eager": eager, "num_speculative_tokens": 3, "max_num_batched_tokens": 64}
        changes["spec_decode_acceptance_length"] = 1.5  # so that every step makes all its drafts
        rig = RealRig(model, {"ATOMLIKE_MONO_ENABLE": "0"}, FakeGpu(), **changes, **drafter)
        runner = rig.runner.draft_runner
        runner.replays = [mock.Mock(wraps=replay) for replay in runner.replays]
        rig.generate(*requests)
        drafts.append([output.draft_token_ids for output in rig.outputs])
    assert drafts[0] == drafts[1] and any(drafts[0])
    assert len(runner.replays) == (2 if kind == "mtp" else 1)  # GLM's later passes reuse a selection
    assert all(mock.call(4, 3) in replay.mock_calls for replay in runner.replays)


def _on_triton(device, family):
    """The kernels must be right from a graph's upper bounds alone."""
    with mock.patch.dict(os.environ, ATOMLIKE_BACKEND="triton", ATOMLIKE_MONO_ENABLE="0"):
        runner = gpu_runner(family, device, max_num_batched_tokens=32)
    if not runner._graphs.mixed.sizes:  # A simulated device captures nothing by itself.
        runner._graphs.capture_mixed_steps()
    with mock.patch.object(runner.inputs, "batch", side_effect=AssertionError("the step was launched")):
        results = run_steps(runner, 2, MIXED)
    agree(results, expected(family, MIXED), within=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("gfx950", marks=EXHAUSTIVE), CUDA])
@pytest.mark.parametrize("family", ["kimi_k3", pytest.param("gpt_oss", marks=EXHAUSTIVE)])
def test_the_triton_kernels_take_a_graphs_metadata(device, family):
    run_on(device, _on_triton, family)
