"""A rank's main loop: receive a command, pass it on to the next ranks, and run it on the model runner."""

from pathlib import Path
from typing import NoReturn

import msgspec

from atomlike import hub, ipc
from atomlike.config import EngineConfig
from atomlike.distributed.process_groups import DistributedParallelState
from atomlike.errors import ConfigError
from atomlike.protocol.worker_messages import (
    CollectOutput,
    ExecutePlan,
    PlanDone,
    ProfileDone,
    ProfileRanks,
    RankArgs,
    RankCommand,
    RanksReady,
    StopRanks,
)
from atomlike.worker.control import RankControl
from atomlike.worker.liveness import IdleExit, PeerMonitor
from atomlike.worker.startup import make_model_runner, start_kv_endpoint, start_offload_endpoint


def _at_rank_0s_commit(config: EngineConfig, parallel: DistributedParallelState) -> EngineConfig:
    """Another host may have resolved the model's branch after it moved, or from an older cache."""
    commit = parallel.share(config.revision, str | None)[0]
    if None in (commit, config.revision) or commit == config.revision:
        return config
    return msgspec.structs.replace(config, revision=hub.resolve(config.model, commit))


class CommandLoop:
    def __init__(self, args: RankArgs, parent: ipc.Parent[msgspec.Raw], idle_exit: IdleExit) -> None:
        """Join the other ranks and load the model. Rank 0 then tells the executor that all are ready."""
        self._parent, self._idle_exit = parent, idle_exit
        parallel = DistributedParallelState(args.config, args.replica, args.rank, args.local, args.store)
        self._parallel, self._peers = parallel, PeerMonitor(parallel, parent)
        self._runner = make_model_runner(_at_rank_0s_commit(args.config, parallel), parallel)
        self._control = RankControl(self._runner)
        # Every TP rank of the last stage samples the same tokens, and the first of them reports them.
        self._output_rank = parallel.size - args.config.tensor_parallel_size
        kv_endpoints = parallel.share(start_kv_endpoint(self._runner), bytes)
        offload_endpoints = parallel.share(start_offload_endpoint(self._runner), bytes)
        parallel.limit_collectives()  # the line above has waited until every rank finished starting
        if parallel.rank == 0:
            if self._runner.info.multi_step:
                self._runner.interrupts.keep_in(Path(args.interrupts))
            parent.send(RanksReady(self._runner.info, kv_endpoints, offload_endpoints))

    def run(self) -> NoReturn:
        parallel, runner = self._parallel, self._runner
        decoder: msgspec.msgpack.Decoder[RankCommand] = msgspec.msgpack.Decoder(RankCommand)
        # Under async scheduling, ranks collect an output only when told to. They then all have the same
        # plans in flight if a mono step times out and those plans must be run again.
        collects_on_command = runner.info.async_scheduling
        while True:
            message = self._receive()
            self._idle_exit.command_started()
            command = decoder.decode(message)
            if isinstance(command, StopRanks):
                self._peers.stop_all_ranks()
            for rank in parallel.downstream:
                parallel.command_queue.send(message, rank)
            if isinstance(command, ExecutePlan):
                runner.submit(command.plan)
                if not collects_on_command:
                    self._collect()
            elif isinstance(command, CollectOutput):
                self._collect()
            elif isinstance(command, ProfileRanks):
                self._profile(command.start)
            else:
                state = self._control.run(command)
                if parallel.rank == 0:
                    self._parent.send(state)
            self._idle_exit.command_finished()

    def _receive(self) -> bytes:
        if self._parallel.rank == 0:
            return bytes(self._parent.receive())
        return self._parallel.command_queue.receive(self._parallel.upstream)

    def _collect(self) -> None:
        done = PlanDone(self._runner.collect())
        if self._parallel.rank != self._output_rank:
            return
        if self._output_rank == 0:
            self._parent.send(done)
        else:
            self._parallel.monitor_queue.send(msgspec.msgpack.encode(done), 0)

    def _profile(self, start: bool) -> None:
        own = ProfileDone([], None)
        try:
            if start:
                self._runner.start_profile()
            else:
                own.paths = self._runner.stop_profile()
        except ConfigError as error:
            own.error = str(error)
        by_rank = self._parallel.share(own, ProfileDone)
        if self._parallel.rank == 0:
            paths = [path for reply in by_rank for path in reply.paths]
            first_error = next((reply.error for reply in by_rank if reply.error), None)
            self._parent.send(ProfileDone(paths, first_error))
