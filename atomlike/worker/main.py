"""The worker process: one rank of several, which runs the plans that the executor sends."""

import logging
import math
import os
import select
import shutil
import signal
import threading
import time
from typing import TYPE_CHECKING, BinaryIO, NoReturn

import msgspec
import zmq

from atomlike.errors import ConfigError
from atomlike.protocol.worker_messages import (
    CollectOutput,
    ExecutePlan,
    PlanDone,
    ProfileDone,
    RankArgs,
    RankCommand,
    RankFailed,
    RankReply,
    RanksReady,
    StopRanks,
)

if TYPE_CHECKING:  # an engine whose ranks are processes never loads torch
    from atomlike.worker.model_runner import ModelRunner

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_QUIET_S = 5.0  # a rank that was asked to leave does so after this long without a command
logger = logging.getLogger("atomlike.worker")


class _Rank:
    def __init__(self, assignment: RankArgs) -> None:
        self._assignment, self._number = assignment, assignment.rank
        self._context = zmq.Context()
        self._replies = self._context.socket(zmq.PUSH)
        self._replies.connect(f"ipc://{assignment.folder}/replies")
        self._replying = threading.Lock()
        self._stopping = False
        self._needed_until = 0.0

    def run(self) -> None:
        from atomlike.distributed.process_groups import DistributedParallelState
        from atomlike.worker.startup import make_model_runner, start_kv_endpoint

        given = self._assignment
        self._world = world = DistributedParallelState(
            given.config, given.replica, given.rank, given.local, given.store
        )
        for peer in range(1, world.size) if self._number == 0 else [0]:
            threading.Thread(target=self._watch, args=(peer,), daemon=True).start()
        worker = make_model_runner(given.config, world)
        attachments = world.share(start_kv_endpoint(worker), bytes)
        world.limit_collectives()  # every rank has finished starting, or the line above would still wait
        if self._number == 0:
            from_engine = zmq.Context().socket(zmq.PULL)  # `fail` ends the other context, from any thread
            from_engine.bind(f"ipc://{given.folder}/commands")
            self._reply(RanksReady(worker.info, attachments))
        decoder: msgspec.msgpack.Decoder[RankCommand] = msgspec.msgpack.Decoder(RankCommand)
        # Ranks that overlap steps collect on command, so that all have the same plans in flight at a redo.
        overlaps = worker.info.async_scheduling
        while True:
            message = from_engine.recv() if self._number == 0 else world.commands.receive(world.upstream)
            self._needed_until = math.inf
            command = decoder.decode(message)
            if isinstance(command, StopRanks):
                self._stop_all()
            for rank in world.downstream:
                world.commands.send(message, rank)
            if isinstance(command, ExecutePlan):
                worker.submit(command.plan)
                if not overlaps:
                    self._collect(worker)
            elif isinstance(command, CollectOutput):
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

    def _collect(self, worker: "ModelRunner") -> None:
        done = PlanDone(worker.collect())
        if self._number == self._world.size - self._assignment.config.tensor_parallel_size:
            if self._number == 0:
                self._reply(done)
            else:
                self._world.lifeline.send(msgspec.msgpack.encode(done), 0)

    def _profile(self, worker: "ModelRunner", start: bool) -> None:
        own = ProfileDone([], None)
        try:
            if start:
                worker.start_profile()
            else:
                own.paths = worker.stop_profile()
        except ConfigError as error:
            own.error = str(error)
        outcomes = self._world.share(own, ProfileDone)
        if self._number == 0:
            errors = (outcome.error for outcome in outcomes if outcome.error)
            self._reply(
                ProfileDone([path for outcome in outcomes for path in outcome.paths], next(errors, None))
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
                self.fail(RankFailed(f"rank {peer} died, or cannot be reached"))

    def _stop_all(self) -> NoReturn:
        self._stopping = True
        for rank in range(1, self._world.size):
            self._world.lifeline.send(b"stop", rank)
        os._exit(0)

    def _reply(self, reply: RankReply) -> None:
        with self._replying:
            self._replies.send(msgspec.msgpack.encode(reply))

    def fail(self, failure: RankFailed) -> NoReturn:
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
    assignment = msgspec.json.decode(pipe.readline(), type=RankArgs)
    rank = _Rank(assignment)
    threading.Thread(target=rank.watch_parent, args=(pipe,), daemon=True).start()
    try:
        rank.run()
    except ConfigError as error:
        rank.fail(RankFailed(str(error), misconfigured=True))
    except Exception as error:
        time.sleep(0.5)  # if this is only the echo of another rank's end, let the lifeline report that
        logger.exception("rank %d failed", assignment.rank)
        rank.fail(RankFailed(f"rank {assignment.rank} failed: {error!r}"))


if __name__ == "__main__":
    _main()
