"""Chooses the executor for a layout, or runs the ranks of a process that does not serve."""

import contextlib
import signal

from atomlike.config import EngineConfig
from atomlike.executor.multiproc import LocalRanks, MultiprocExecutor
from atomlike.executor.rendezvous import read_launcher_env
from atomlike.models.loader.checkpoint import open_checkpoint
from atomlike.protocol.executor import Executor


def start_executor(config: EngineConfig, replica: int = 0, gpu: int | None = None) -> Executor:
    """`gpu` places a model of one rank on the GPU with that index."""
    if config.ranks == 1:
        from atomlike.executor.uniproc import UniProcExecutor  # loads torch, which the other one never does

        return UniProcExecutor(config, replica, gpu)
    open_checkpoint(config)  # refuses a bad layout, and downloads once, before any rank starts
    return MultiprocExecutor(config, read_launcher_env(config), replica)


def follow(config: EngineConfig) -> bool:
    """If a launcher made this a process other than the first, run its ranks until they stop, and say so."""
    launch = read_launcher_env(config)
    if launch.process == 0:
        return False
    open_checkpoint(config)
    with contextlib.closing(LocalRanks(config, launch, 0)) as ranks:
        # A launcher signals every process, and process 0 needs these ranks while it drains.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: ranks.ask_to_leave())
        ranks.wait()
    return True
