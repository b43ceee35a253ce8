"""Chooses how the kernels prefetch, by timing them on this CPU. The choice changes no result."""

import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from atomlike.ops import calls
from atomlike.ops.cpu import CpuBackend
from atomlike.ops.weights import Weight

# How many bytes ahead, and whether into L1. The first is the default.
PREFETCHES = ((8192, False), (8192, True), (4096, False), (4096, True), (16384, False), (0, False))
_LEAST_BYTES = 64 << 20  # fewer weights than this stay in the CPU's caches
_MOST_BYTES = 256 << 20
_PIECE_PRODUCTS = 4  # these are timed together, so that the call from Python hardly counts
_ROUNDS = 7
_MOST_SECONDS = 0.5
_LEAST_GAIN = 1.02  # a smaller one may be noise

logger = logging.getLogger(__name__)


def tune_prefetch(backend: CpuBackend, weights: Iterable[Weight]) -> None:
    products = list(_products(weights))
    if sum(call.weight.data.nbytes for call in products) < _LEAST_BYTES:
        return
    pieces = [products[at : at + _PIECE_PRODUCTS] for at in range(0, len(products), _PIECE_PRODUCTS)]
    pool, programs = backend.thread_pool, list(map(backend.program, pieces))
    rounds: list[np.ndarray] = []
    deadline = time.perf_counter() + _MOST_SECONDS
    while len(rounds) < _ROUNDS and (seconds := _time_round(pool, programs, deadline)) is not None:
        rounds.append(seconds)
    best = 0
    if rounds:
        totals = np.median(rounds, axis=0).sum(axis=1)
        totals[0] /= _LEAST_GAIN
        best = int(totals.argmin())
    pool.tuning.prefetch_bytes, pool.tuning.prefetch_to_l1 = PREFETCHES[best]
    logger.debug("the kernels prefetch %d bytes ahead; into L1: %s", *PREFETCHES[best])


def _time_round(pool: Any, programs: Sequence[Any], deadline: float) -> np.ndarray | None:
    """Returns the seconds of [choice, program], or None if the deadline comes first.

    The choice changes from each program to the next. A machine's speed drifts by more than the choices
    differ, and in this way it slows them all alike.
    """
    seconds = np.empty((len(PREFETCHES), len(programs)))
    for shift in range(len(PREFETCHES)):
        for index, program in enumerate(programs):
            choice = (index + shift) % len(PREFETCHES)
            pool.tuning.prefetch_bytes, pool.tuning.prefetch_to_l1 = PREFETCHES[choice]
            if (started := time.perf_counter()) > deadline:
                return None
            pool.run(program, 1)
            seconds[choice, index] = time.perf_counter() - started
    return seconds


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
