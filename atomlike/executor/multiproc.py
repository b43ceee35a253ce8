"""An executor whose ranks are processes. The engine talks to rank 0, which passes commands on."""

import contextlib
import shutil
import subprocess
from collections import defaultdict, deque
from typing import Any, TypeVar

import msgspec
import zmq

from atomlike import children
from atomlike.config import EngineConfig
from atomlike.errors import ConfigError, EngineError
from atomlike.executor.rendezvous import LauncherEnv
from atomlike.protocol.plan import ModelRunnerOutput, Plan
from atomlike.protocol.worker_messages import (
    CollectOutput,
    ExecutePlan,
    PlanDone,
    ProfileDone,
    ProfileRanks,
    RankArgs,
    RankCommand,
    RankFailed,
    RankReply,
    RanksReady,
    StopRanks,
)

_R = TypeVar("_R", RanksReady, PlanDone, ProfileDone)
_WORKER_MODULE = "atomlike.worker.main"
_LOOK_MS = 250  # how often a wait checks that the ranks are alive


class LocalRanks:
    """This process's share of a replica's ranks. Each exits when its standard input closes."""

    def __init__(self, config: EngineConfig, launch: LauncherEnv, replica: int) -> None:
        self.folder = str(children.socket_folder())
        self._context = zmq.Context()
        self._replies = self._context.socket(zmq.PULL)
        self._replies.bind(f"ipc://{self.folder}/replies")
        self._decoder: msgspec.msgpack.Decoder[RankReply] = msgspec.msgpack.Decoder(RankReply)
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        ranks, store = launch.ranks(config), f"{self.folder}/store" if launch.processes == 1 else None
        for index, rank in enumerate(ranks):
            local = launch.place_on_host * len(ranks) + index, launch.processes_on_host * len(ranks)
            assignment = RankArgs(config, replica, rank, local, self.folder, store)
            self._processes[rank] = children.start(_WORKER_MODULE, msgspec.json.encode(assignment))

    def listen(self, milliseconds: int) -> RankReply | None:
        """The next reply, if one comes in time. Raises if a rank has failed."""
        if self._replies.poll(milliseconds):
            reply = self._decoder.decode(self._replies.recv())
            if isinstance(reply, RankFailed):
                raise (ConfigError if reply.misconfigured else EngineError)(reply.message)
            return reply
        for rank, process in self._processes.items():
            if process.poll() and not self._replies.poll(_LOOK_MS):  # its last words may be on their way
                raise EngineError(f"rank {rank} died with exit code {process.returncode}")
        return None

    def ask_to_leave(self) -> None:
        """Each rank exits once no more work comes, or at once if it is asked again."""
        for process in self._processes.values():
            assert process.stdin
            with contextlib.suppress(OSError, ValueError):  # it has gone already
                process.stdin.write(b"!")

    def wait(self) -> None:
        """Until the ranks have been told to stop, or have left."""
        while any(process.poll() != 0 for process in self._processes.values()):
            self.listen(_LOOK_MS)

    def close(self) -> None:
        for process in self._processes.values():
            process.kill()
        for process in self._processes.values():
            process.communicate()
        self._processes.clear()
        self._context.destroy(linger=0)
        shutil.rmtree(self.folder, ignore_errors=True)


class MultiprocExecutor(LocalRanks):
    def __init__(self, config: EngineConfig, launch: LauncherEnv, replica: int) -> None:
        super().__init__(config, launch, replica)
        self._commands = self._context.socket(zmq.PUSH)
        self._commands.connect(f"ipc://{self.folder}/commands")
        self._unread: defaultdict[type, deque[Any]] = defaultdict(deque)
        try:
            ready = self._await(RanksReady)
        except BaseException:
            super().close()
            raise
        self.info, self.kv_endpoints = ready.info, ready.attachments

    def _send(self, command: RankCommand) -> None:
        self._commands.send(msgspec.msgpack.encode(command))

    def _keep(self, reply: RankReply | None) -> None:
        if reply is not None:
            self._unread[type(reply)].append(reply)

    def _await(self, kind: type[_R]) -> _R:
        while not self._unread[kind]:
            self._keep(self.listen(_LOOK_MS))
        return self._unread[kind].popleft()

    def submit(self, plan: Plan) -> None:
        self._send(ExecutePlan(plan))

    def collect(self) -> ModelRunnerOutput:
        if self.info.async_scheduling:
            self._send(CollectOutput())
        return self._await(PlanDone).result

    def check(self) -> None:
        self._keep(self.listen(0))

    def _profile(self, start: bool) -> list[str]:
        self._send(ProfileRanks(start))
        reply = self._await(ProfileDone)
        if reply.error:
            raise ConfigError(reply.error)
        return reply.paths

    def start_profile(self) -> None:
        self._profile(True)

    def stop_profile(self) -> list[str]:
        return self._profile(False)

    def close(self) -> None:
        if self._processes:
            self._send(StopRanks())  # so that ranks on other hosts exit with 0
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._processes[0].wait(2)
        super().close()
