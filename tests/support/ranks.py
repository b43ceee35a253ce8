"""Runs a function on every rank of a layout, each in a process of its own."""

import os
from concurrent.futures import ProcessPoolExecutor

from atomlike.config import make_config
from atomlike.distributed.process_groups import DistributedParallelState
from tests.support.children import with_torch_imported


def _join(work, config, rank, store, environment):
    os.environ.clear()
    os.environ.update(environment)
    return work(DistributedParallelState(config, 0, rank, (rank, config.ranks), store))


def on_ranks(work, folder, model="unused", environment=None, device="cpu", **layout):
    """What `work(parallel)` returns on each rank. `work` must be at module level."""
    config = make_config(model=model, device=device, **layout)
    environment = {**os.environ, **(environment or {})}
    with ProcessPoolExecutor(config.ranks, with_torch_imported()) as pool:
        ranks = [
            pool.submit(_join, work, config, rank, f"{folder}/store", environment)
            for rank in range(config.ranks)
        ]
        return [rank.result(timeout=600) for rank in ranks]
