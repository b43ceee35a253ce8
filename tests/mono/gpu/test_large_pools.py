"""Caches whose blocks lie further apart than 32 bits can count, in bytes or in elements."""

from dataclasses import replace

import pytest
import torch

from atomlike.mono.gpu import GpuRuntime
from atomlike.ops.cpu.memory import reserve
from atomlike.ops.ops import Ops
from atomlike.ops.probes import caches_of
from atomlike.ops.triton import run
from tests.support import op_cases
from tests.support.devices import CUDA, GFX950, GFX950_ONCE, run_on

_LARGE = 5 << 30  # a pool's elements, so that its last blocks are beyond 2**32; on a card, its bytes


def _spread(cache):
    """The same blocks, at equal distances in a large pool. On a CPU only the pages in use take memory."""
    pool = reserve(_LARGE * cache.itemsize) if cache.is_cpu else cache.new_empty(_LARGE, dtype=torch.uint8)
    pool = pool.view(cache.dtype)
    blocks = pool.as_strided(cache.shape, (len(pool) // len(cache) // 64 * 64, *cache.stride()[1:]))
    return blocks.copy_(cache)


def _check(device, name, resident):
    def in_a_large_pool(call):
        large = replace(call, **{field: _spread(cache) for field, cache in caches_of(call).items()})
        if resident:
            GpuRuntime(Ops(torch.device(device), torch.bfloat16, {})).build([large])(call.num_rows)
        else:
            run(large)
        for field in caches_of(call):
            getattr(call, field).copy_(getattr(large, field))

    if device == "cuda" and torch.cuda.mem_get_info()[0] < 8 * _LARGE:  # other tests may share the card
        pytest.skip("too little of the GPU's memory is free")
    op_cases.check(name, in_a_large_pool, device, torch.bfloat16)


@pytest.mark.parametrize("device", [GFX950_ONCE, CUDA])
@pytest.mark.parametrize("resident", [False, True], ids=["launched", "mono"])
@pytest.mark.parametrize(
    "name",
    ["rope_write-plain", "attend-decode", "attend-drafts", "conv-drafts", "delta-drafts", "compress-drafts"],
)
def test_a_pool_beyond_4_gb(device, name, resident):
    run_on(device, _check, name, resident)


@pytest.mark.parametrize("device", [GFX950, CUDA])
@pytest.mark.parametrize("name", ["attend-prefill", "delta-prefill"])
def test_a_prefill_over_a_pool_beyond_4_gb(device, name):
    run_on(device, _check, name, False)
