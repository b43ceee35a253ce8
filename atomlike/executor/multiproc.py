"""The executor for a model of several ranks, each in a process of its own.

The executor sends commands only to rank 0, which passes them on over gloo and returns the replies.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any, TypeVar

from atomlike.config import EngineConfig
from atomlike.errors import ConfigError
from atomlike.executor.local_ranks import LocalRanks
from atomlike.executor.rendezvous import LauncherEnv
from atomlike.protocol.executor import PlanInterrupts
from atomlike.protocol.plan import ModelRunnerOutput, Plan
from atomlike.protocol.worker_control import WorkerCommand, WorkerState
from atomlike.protocol.worker_messages import (
    CollectOutput,
    ExecutePlan,
    PlanDone,
    ProfileDone,
    ProfileRanks,
    RanksReady,
    StopRanks,
)

_Reply = TypeVar("_Reply", RanksReady, PlanDone, ProfileDone, WorkerState)
_STOP_S = 2.0  # how long rank 0 gets to stop the other ranks


class MultiprocExecutor:
    def __init__(self, config: EngineConfig, launcher: LauncherEnv, replica: int) -> None:
        self._ranks = LocalRanks(config, launcher, replica)
        self._rank_0 = self._ranks.children[0]
        # Replies by type, because a plan's output can arrive while a profile's reply is awaited.
        self._unread: defaultdict[type, deque[Any]] = defaultdict(deque)
        self._interrupts, self._has_more_steps = PlanInterrupts(), False
        try:
            ready = self._wait_for(RanksReady)
        except BaseException:
            self._ranks.close()
            raise
        self.info, self.kv_endpoints = ready.info, ready.kv_endpoints
        self.offload_endpoints = ready.offload_endpoints

    def _receive(self, timeout_s: float | None = None, descriptors: Sequence[int] = ()) -> None:
        if (reply := self._ranks.receive(timeout_s, descriptors)) is not None:
            self._unread[type(reply)].append(reply)

    def _wait_for(self, kind: type[_Reply]) -> _Reply:
        while not self._unread[kind]:
            self._receive()
        return self._unread[kind].popleft()

    def submit(self, plan: Plan) -> None:
        self._has_more_steps = plan.max_steps > 1
        self._rank_0.send(ExecutePlan(plan))

    def collect(self) -> ModelRunnerOutput:
        if self.info.async_scheduling:
            self._rank_0.send(CollectOutput())
        if self._has_more_steps and not self._unread[PlanDone]:
            # The ranks cannot watch the engine's descriptors. This returns at the plan's end or on input.
            self._receive(None, self._interrupts.descriptors)
            self._interrupts.last_start[0] = 0.0
        return self._wait_for(PlanDone).output

    def set_interrupts(self, interrupts: PlanInterrupts) -> None:
        interrupts.keep_in(self._ranks.interrupts_file)
        self._interrupts = interrupts

    def check(self) -> None:
        self._receive(0)

    def _profile(self, start: bool) -> list[str]:
        self._rank_0.send(ProfileRanks(start))
        reply = self._wait_for(ProfileDone)
        if reply.error:
            raise ConfigError(reply.error)
        return reply.paths

    def start_profile(self) -> None:
        self._profile(True)

    def stop_profile(self) -> list[str]:
        return self._profile(False)

    def control(self, command: WorkerCommand) -> WorkerState:
        self._rank_0.send(command)
        return self._wait_for(WorkerState)

    def close(self) -> None:
        self._rank_0.send(StopRanks())  # so that ranks on other hosts exit with status 0
        self._rank_0.wait(_STOP_S)
        self._ranks.close()
