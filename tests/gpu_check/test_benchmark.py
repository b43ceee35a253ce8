"""The arithmetic behind the shares of bandwidth that benchmarks/mono.py prints on a card."""

import pytest

from atomlike.config import make_config
from atomlike.executor.uniproc import UniProcExecutor
from benchmarks import mono
from tests.support.checkpoints import tiny


def test_a_share_is_bytes_over_time_against_the_bandwidth():
    words = mono.line(8, standard=4e-3, mono=2e-3, moved=3 * 10**9, bandwidth=3e12).split()
    assert words == ["8", "4.00", "2.00", "2.00x", "3.00", "25%", "50%"]
    assert mono.line(8, 4e-3, 2e-3, 0, None).split() == words[:4]


def test_a_step_moves_the_chosen_experts_and_the_cache_but_not_the_other_experts(monkeypatch):
    monkeypatch.setenv("ATOMLIKE_BACKEND", "reference")

    def moved(context=16, **changes):
        folder = tiny("qwen3_moe")
        worker = UniProcExecutor(
            make_config(model=folder, load_dummy=True, hf_overrides=changes, device="cpu", num_kv_blocks=8)
        ).runner
        for plan in mono.plans(worker, 1, context, 1):
            worker.submit(plan)
            worker.collect()
        return mono.bytes_a_step(worker, plan)

    layers, expert, entry = 2, 3 * 72 * 40 * 2, 2 * 2 * 24 * 2  # bytes, in bfloat16
    base = moved()
    assert moved(context=48) - base == layers * 32 * entry
    assert moved(num_experts_per_tok=4) - base == pytest.approx(layers * expert, rel=0.01)
    assert 0 < moved(num_experts=12, num_local_experts=12) - base < expert
