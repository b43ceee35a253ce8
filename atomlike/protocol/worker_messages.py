"""What passes between an engine and its rank processes."""

from msgspec import Struct

from atomlike.config import EngineConfig
from atomlike.protocol.executor import WorkerInfo
from atomlike.protocol.plan import Plan, StepResult


class Assignment(Struct):
    """The first line of a rank's standard input."""

    config: EngineConfig
    replica: int
    rank: int
    local: tuple[int, int]
    folder: str  # private; holds the sockets
    store: str | None


class Step(Struct, tag=True):
    plan: Plan


class Collect(Struct, tag=True):
    """Only for workers that overlap their steps. The others answer each `Step` as soon as they can."""


class Profile(Struct, tag=True):
    start: bool


class Stop(Struct, tag=True):
    pass


class Ready(Struct, tag=True):
    info: WorkerInfo
    attachments: list[bytes]


class Done(Struct, tag=True):
    result: StepResult


class Profiled(Struct, tag=True):
    paths: list[str]
    error: str | None


class Failed(Struct, tag=True):
    message: str
    misconfigured: bool = False


Command = Step | Collect | Profile | Stop
Reply = Ready | Done | Profiled | Failed
