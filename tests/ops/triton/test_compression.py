"""The kernels of DeepSeek-V4's own ops at its published sizes, and their probes."""

from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch

from atomlike.ops.probes import probes
from atomlike.ops.triton import run
from tests.support import op_cases
from tests.support.devices import CUDA, cache_fp8, run_on
from tests.support.op_cases import PAD
from tests.support.tiers import EXHAUSTIVE

_DECODE = ((255, 1), (0, 1), (126, 4), (3, 1), PAD)
_PREFILL = ((100, 170), (0, 9), (383, 1), PAD)
_ENTRIES = {"head_dim": 512, "rotary": 64, "cache": "fp8"}
_DISJOINT = {"ratio": 128, "overlap": False, **_ENTRIES}


def _mix_streams(m, **keywords):
    return replace(op_cases.mix_streams(m, **keywords), iterations=20, mix_eps=1e-6)


CASES = {
    "overlapping-decode": partial(op_cases.compress, sequences=_DECODE, **_ENTRIES),
    "overlapping-prefill": partial(op_cases.compress, sequences=_PREFILL, **_ENTRIES),
    "disjoint-decode": partial(op_cases.compress, sequences=_DECODE, **_DISJOINT),
    "disjoint-prefill": partial(op_cases.compress, sequences=_PREFILL, **_DISJOINT),
    "index_keys": partial(op_cases.compress, sequences=_DECODE, **_ENTRIES | {"head_dim": 128}),
    "streams-one_row": partial(_mix_streams, rows=1, hidden=7168),
    "streams-drafts": partial(_mix_streams, rows=35, hidden=4096),
    "streams-prefill": partial(_mix_streams, rows=70, hidden=7168),
    "streams-three": partial(_mix_streams, n=3),
    "rotate": partial(op_cases.rotate, merged=True, heads=16, head_dim=512, rotary=64),
}


def _check(device, name):
    with mock.patch.dict(op_cases.CASES, CASES):
        op_cases.check(name, run, device, torch.bfloat16, fp8=cache_fp8(device))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    "device", [*(pytest.param(arch, marks=EXHAUSTIVE) for arch in ("gfx950", "gfx942")), CUDA]
)
def test_at_published_sizes(device, name):
    run_on(device, _check, name)


@pytest.mark.parametrize("entries_stride", [128, 8192])
def test_a_probe_keeps_entries_and_tails_apart_in_one_arena(entries_stride):
    call, arena = op_cases.build("compress-decode"), torch.zeros(1 << 20)
    for name, stride in {"tails": 1024, "cache": entries_stride}.items():
        block = getattr(call, name)[0]
        setattr(call, name, arena.view(-1, stride)[:, : block.numel()].unflatten(1, block.shape))
    for probe in probes(call, 200):
        arena.zero_()
        probe.tails.add_(1), probe.cache.add_(1)
        assert (arena.max(), arena.sum()) == (1, probe.tails.numel() + probe.cache.numel())
        assert 0 <= probe.slot_mapping.max() < probe.cache.shape[:2].numel()
