"""Chooses how the kernels prefetch, by timing them on this CPU. The choice changes no result."""

import logging
import math
import time
from collections.abc import Iterable, Iterator

import torch

from atomlike.ops import calls
from atomlike.ops.cpu import CpuBackend
from atomlike.ops.weights import Weight

# How many bytes ahead, and whether into L1. The first is the default.
PREFETCHES = ((8192, False), (8192, True), (4096, False), (4096, True), (16384, False), (0, False))
_LEAST_BYTES = 64 << 20  # fewer weights than this stay in the CPU's caches
_MOST_BYTES = 256 << 20
_ROUNDS = 6
_MOST_SECONDS = 0.5
_LEAST_GAIN = 1.02  # a smaller one may be noise

logger = logging.getLogger(__name__)


def tune_prefetch(backend: CpuBackend, weights: Iterable[Weight]) -> None:
    products = list(_products(weights))
    if sum(call.weight.data.nbytes for call in products) < _LEAST_BYTES:
        return
    pool, program = backend.thread_pool, backend.program(products)
    pool.run(program, 1)  # the first run is slower, and would count against the default
    seconds = dict.fromkeys(PREFETCHES, math.inf)
    deadline = time.perf_counter() + _MOST_SECONDS
    for choice in _ROUNDS * PREFETCHES:
        pool.tuning.prefetch_bytes, pool.tuning.prefetch_to_l1 = choice
        if (started := time.perf_counter()) > deadline:
            break
        pool.run(program, 1)
        seconds[choice] = min(seconds[choice], time.perf_counter() - started)
    seconds[PREFETCHES[0]] /= _LEAST_GAIN
    pool.tuning.prefetch_bytes, pool.tuning.prefetch_to_l1 = best = min(seconds, key=seconds.__getitem__)
    logger.debug("the kernels prefetch %d bytes ahead; into L1: %s", *best)


def _products(weights: Iterable[Weight]) -> Iterator[calls.Linear]:
    """One row by each of the first matrices."""
    total = 0
    for weight in weights:
        for matrix in map(weight.select, range(len(weight.data))) if weight.data.dim() == 4 else [weight]:
            if total + matrix.data.nbytes <= _MOST_BYTES:
                total += matrix.data.nbytes
                yield calls.Linear(torch.ones(1, matrix.k), matrix, None, torch.empty(1, matrix.n))
            elif total >= _MOST_BYTES // 2:
                return
