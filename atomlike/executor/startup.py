"""Chooses the executor for a layout, or runs the ranks of a process that does not serve."""

import contextlib
import signal

from msgspec.structs import replace

from atomlike import hub
from atomlike.config import EngineConfig
from atomlike.executor.local_ranks import LocalRanks
from atomlike.executor.multiproc import MultiprocExecutor
from atomlike.executor.rendezvous import read_launcher_env
from atomlike.models.loader.checkpoint import open_checkpoint
from atomlike.protocol.executor import Executor
from atomlike.protocol.worker_messages import ExitWhenIdle

_SIGNAL_CHECK_S = 0.25


def start_executor(config: EngineConfig, replica: int = 0, gpu: int | None = None) -> Executor:
    """Start one replica's ranks. For a model of one rank, `gpu` may give the index of its GPU."""
    if config.ranks == 1:
        from atomlike.executor.uniproc import UniProcExecutor  # only this executor loads torch

        return UniProcExecutor(config, replica, gpu)
    open_checkpoint(config)  # refuses a bad layout, and downloads once, before any rank starts
    return MultiprocExecutor(config, read_launcher_env(config), replica)


def follow(config: EngineConfig) -> bool:
    """In a launcher's process other than process 0, run its ranks until they stop, and return True.

    In any other process, return False at once.
    """
    launcher = read_launcher_env(config)
    if launcher.process == 0:
        return False
    # This downloads ahead of the rendezvous. There, the ranks take process 0's commit if it is another.
    config = replace(config, revision=hub.resolve(config.model, config.revision))
    open_checkpoint(config)
    # The handler only takes a note. It may interrupt a send, whose lock it would then wait for forever.
    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, _: signals.append(received))
    with contextlib.closing(LocalRanks(config, launcher, 0)) as ranks:
        while ranks.running and not signals:
            ranks.receive(_SIGNAL_CHECK_S)
        # A launcher signals every process, and process 0 still needs these ranks while it drains.
        for child in ranks.running:
            child.send(ExitWhenIdle())
        while ranks.running:
            if len(signals) > 1:
                ranks.stop()
            ranks.receive(_SIGNAL_CHECK_S)
    return True
