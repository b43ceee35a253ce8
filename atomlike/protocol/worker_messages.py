"""What passes between an engine and its rank processes."""

from msgspec import Struct

from atomlike.config import EngineConfig
from atomlike.protocol.executor import WorkerInfo
from atomlike.protocol.plan import ModelRunnerOutput, Plan


class RankArgs(Struct):
    """The first line of a rank's standard input."""

    config: EngineConfig
    replica: int
    rank: int
    local: tuple[int, int]
    folder: str  # private; holds the sockets
    store: str | None


class ExecutePlan(Struct, tag=True):
    plan: Plan


class CollectOutput(Struct, tag=True):
    """Only for workers that overlap their steps. The others answer each `ExecutePlan` as soon as they can."""


class ProfileRanks(Struct, tag=True):
    start: bool


class StopRanks(Struct, tag=True):
    pass


class RanksReady(Struct, tag=True):
    info: WorkerInfo
    attachments: list[bytes]


class PlanDone(Struct, tag=True):
    result: ModelRunnerOutput


class ProfileDone(Struct, tag=True):
    paths: list[str]
    error: str | None


class RankFailed(Struct, tag=True):
    message: str
    misconfigured: bool = False


RankCommand = ExecutePlan | CollectOutput | ProfileRanks | StopRanks
RankReply = RanksReady | PlanDone | ProfileDone | RankFailed
