"""The messages between an executor and the rank processes that it starts."""

from msgspec import Struct

from atomlike.config import EngineConfig
from atomlike.protocol.executor import WorkerInfo
from atomlike.protocol.plan import ModelRunnerOutput, Plan
from atomlike.protocol.worker_control import WorkerCommand, WorkerState


class RankArgs(Struct):
    """What a rank process is started with."""

    config: EngineConfig
    replica: int
    rank: int
    local: tuple[int, int]  # this rank's index among the replica's ranks on this host, and their number
    store: str | None  # the file through which the ranks meet; None: MASTER_ADDR and MASTER_PORT
    interrupts: str  # the file for `PlanInterrupts.keep_in`, which only rank 0 uses


class ExecutePlan(Struct, tag=True):
    plan: Plan


class CollectOutput(Struct, tag=True):
    """Asks for the oldest plan's output under async scheduling. Otherwise the ranks send it unasked."""


class ProfileRanks(Struct, tag=True):
    """Starts or stops the profiler on every rank."""

    start: bool


class StopRanks(Struct, tag=True):
    """Makes every rank, on every host, exit with status 0."""


class ExitWhenIdle(Struct, tag=True):
    """Asks one rank, never rank 0, to exit once commands have stopped coming. Its parent got a signal."""


class RanksReady(Struct, tag=True):
    info: WorkerInfo
    kv_endpoints: list[bytes]  # by rank
    offload_endpoints: list[bytes]


class PlanDone(Struct, tag=True):
    output: ModelRunnerOutput


class ProfileDone(Struct, tag=True):
    paths: list[str]
    error: str | None


class RankFailed(Struct, tag=True):
    message: str
    misconfigured: bool = False  # whether the executor raises ConfigError rather than EngineError


# The executor sends a command to rank 0, which passes it on to the others.
RankCommand = ExecutePlan | CollectOutput | ProfileRanks | WorkerCommand | StopRanks
# Any rank may report a failure to its parent. All other replies come from rank 0.
RankReply = RanksReady | PlanDone | ProfileDone | WorkerState | RankFailed
