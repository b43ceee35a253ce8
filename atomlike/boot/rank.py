"""Starts a replica's workers. As a program, it is one rank of several."""

import contextlib
import logging
import math
import os
import pkgutil
import select
import shutil
import signal
import threading
import time
from typing import TYPE_CHECKING, BinaryIO, NoReturn

import msgspec
import zmq

from atomlike import envs
from atomlike.config import EngineConfig
from atomlike.errors import ConfigError
from atomlike.models.checkpoint import open_checkpoint
from atomlike.plan import Executor
from atomlike.worker.commands import (
    Assignment,
    Collect,
    Command,
    Done,
    Failed,
    Profiled,
    Ready,
    Reply,
    Step,
    Stop,
)
from atomlike.worker.ranks import LocalRanks, RankExecutor
from atomlike.worker.rendezvous import find_launch

if TYPE_CHECKING:  # an engine whose ranks are processes never loads torch
    from atomlike.worker.worker import Worker
    from atomlike.worker.world import World

_ENTRY = "atomlike.boot.rank"
_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_QUIET_S = 5.0  # a rank that was asked to leave does so after this long without a command
logger = logging.getLogger(_ENTRY)


def start_executor(
    config: EngineConfig, replica: int = 0, attach: str | None = None, gpu: int | None = None
) -> tuple[Executor, list[bytes]]:
    """`attach` names a "module:function" that each rank calls with (config, rank, info, layouts, memory)
    once its pools exist. The list holds what it returned, by rank. `gpu` places a model of one rank on
    the GPU with that index."""
    if config.ranks == 1:
        from atomlike.worker.world import World

        worker = _make_worker(config, World(config, replica, gpu=gpu))
        return worker, [_attach(attach, worker)]
    open_checkpoint(config)  # refuses a bad layout, and downloads once, before any rank starts
    executor = RankExecutor(config, find_launch(config), _ENTRY, replica, attach)
    return executor, executor.attachments


def follow(config: EngineConfig, attach: str | None = None) -> bool:
    """If a launcher made this a process other than the first, run its ranks until they stop, and say so."""
    launch = find_launch(config)
    if launch.process == 0:
        return False
    open_checkpoint(config)
    with contextlib.closing(LocalRanks(config, launch, _ENTRY, 0, attach)) as ranks:
        for number in _SIGNALS:  # a launcher signals every process, and process 0 needs these ranks to drain
            signal.signal(number, lambda *_: ranks.ask_to_leave())
        ranks.wait()
    return True


def _make_worker(config: EngineConfig, world: "World") -> "Worker":
    on_cpu = envs.emulated_arch() or envs.BACKEND.get() == "triton"  # emulated, or interpreted
    if world.device.type == "cuda" or on_cpu:
        from atomlike.worker.gpu import GpuWorker

        return GpuWorker(config, world)
    from atomlike.worker.worker import Worker

    return Worker(config, world)


def _attach(function: str | None, worker: "Worker") -> bytes:
    if function is None:
        return b""
    pools = worker.pools
    return pkgutil.resolve_name(function)(
        worker.config, worker.world.rank, worker.info, pools.layouts, pools.memory
    )


class _Rank:
    def __init__(self, assignment: Assignment) -> None:
        self._assignment, self._number = assignment, assignment.rank
        self._context = zmq.Context()
        self._replies = self._context.socket(zmq.PUSH)
        self._replies.connect(f"ipc://{assignment.folder}/replies")
        self._replying = threading.Lock()
        self._stopping = False
        self._needed_until = 0.0

    def run(self) -> None:
        from atomlike.worker.connected import ConnectedWorld

        given = self._assignment
        self._world = world = ConnectedWorld(
            given.config, given.replica, given.rank, given.local, given.store
        )
        for peer in range(1, world.size) if self._number == 0 else [0]:
            threading.Thread(target=self._watch, args=(peer,), daemon=True).start()
        worker = _make_worker(given.config, world)
        attachments = world.share(_attach(world.share(given.attach, str | None)[0], worker), bytes)
        world.limit_collectives()  # every rank has finished starting, or the line above would still wait
        if self._number == 0:
            from_engine = zmq.Context().socket(zmq.PULL)  # `fail` ends the other context, from any thread
            from_engine.bind(f"ipc://{given.folder}/commands")
            self._reply(Ready(worker.info, attachments))
        decoder: msgspec.msgpack.Decoder[Command] = msgspec.msgpack.Decoder(Command)
        # Ranks that overlap steps collect on command, so that all have the same plans in flight at a redo.
        overlaps = worker.info.resolves_pending
        while True:
            message = from_engine.recv() if self._number == 0 else world.commands.receive(world.upstream)
            self._needed_until = math.inf
            command = decoder.decode(message)
            if isinstance(command, Stop):
                self._stop_all()
            for rank in world.downstream:
                world.commands.send(message, rank)
            if isinstance(command, Step):
                worker.submit(command.plan)
                if not overlaps:
                    self._collect(worker)
            elif isinstance(command, Collect):
                self._collect(worker)
            else:
                self._profile(worker, command.start)
            self._needed_until = time.monotonic() + _QUIET_S

    def watch_parent(self, pipe: BinaryIO) -> NoReturn:
        """A byte asks this rank to leave once it is not needed. Another, or the pipe's end, ends it now."""
        if pipe.read(1):
            while not select.select([pipe], [], [], _QUIET_S)[0]:
                if time.monotonic() > self._needed_until:
                    os._exit(0)
        shutil.rmtree(self._assignment.folder, ignore_errors=True)  # a parent that was killed has left it
        os._exit(1)

    def _collect(self, worker: "Worker") -> None:
        done = Done(worker.collect())
        if self._number == self._world.size - self._assignment.config.tensor_parallel_size:
            if self._number == 0:
                self._reply(done)
            else:
                self._world.lifeline.send(msgspec.msgpack.encode(done), 0)

    def _profile(self, worker: "Worker", start: bool) -> None:
        own = Profiled([], None)
        try:
            if start:
                worker.start_profile()
            else:
                own.paths = worker.stop_profile()
        except ConfigError as error:
            own.error = str(error)
        outcomes = self._world.share(own, Profiled)
        if self._number == 0:
            errors = (outcome.error for outcome in outcomes if outcome.error)
            self._reply(
                Profiled([path for outcome in outcomes for path in outcome.paths], next(errors, None))
            )

    def _watch(self, peer: int) -> None:
        """A blocked receive fails as soon as its peer dies. Results and the stop come this way too."""
        try:
            while True:
                message = self._world.lifeline.receive(peer)
                if self._number != 0:
                    os._exit(0)
                with self._replying:
                    self._replies.send(message)
        except RuntimeError:
            if not self._stopping:
                self.fail(Failed(f"rank {peer} died, or cannot be reached"))

    def _stop_all(self) -> NoReturn:
        self._stopping = True
        for rank in range(1, self._world.size):
            self._world.lifeline.send(b"stop", rank)
        os._exit(0)

    def _reply(self, reply: Reply) -> None:
        with self._replying:
            self._replies.send(msgspec.msgpack.encode(reply))

    def fail(self, failure: Failed) -> NoReturn:
        with self._replying:
            self._replies.send(msgspec.msgpack.encode(failure))
            self._context.destroy(linger=1000)
            os._exit(1)


def _main() -> None:
    # A signal to the whole process group must leave the ranks running while the server drains.
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("atomlike").setLevel(logging.INFO)
    pipe = os.fdopen(0, "rb", buffering=0)
    assignment = msgspec.json.decode(pipe.readline(), type=Assignment)
    rank = _Rank(assignment)
    threading.Thread(target=rank.watch_parent, args=(pipe,), daemon=True).start()
    try:
        rank.run()
    except ConfigError as error:
        rank.fail(Failed(str(error), misconfigured=True))
    except Exception as error:
        time.sleep(0.5)  # if this is only the echo of another rank's end, let the lifeline report that
        logger.exception("rank %d failed", assignment.rank)
        rank.fail(Failed(f"rank {assignment.rank} failed: {error!r}"))


if __name__ == "__main__":
    _main()
