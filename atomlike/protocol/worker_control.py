"""The commands that put a replica's workers to sleep, wake them and replace their weights."""

from msgspec import Struct


class Sleep(Struct, frozen=True, tag=True):
    """Frees the KV cache and the device's copy of the weights."""

    keep_weights: bool  # whether the weights stay in the host's memory


class WakeUp(Struct, frozen=True, tag=True):
    """Takes memory back. The workers are awake once they have both parts."""

    weights: bool
    kv_cache: bool


class LoadCheckpoint(Struct, frozen=True, tag=True):
    """Replaces all the weights with a checkpoint's."""

    model: str  # an absolute path or a hub id
    revision: str | None


class StagedTensor(Struct, frozen=True, array_like=True):
    name: str
    dtype: str  # torch's name for it, such as "bfloat16"
    shape: tuple[int, ...]
    start: int  # byte offsets in the file
    end: int


class LoadTensors(Struct, frozen=True, tag=True):
    """Replaces some or all of the weights with tensors that the API process has written to a file."""

    path: str
    tensors: list[StagedTensor]


WorkerCommand = Sleep | WakeUp | LoadCheckpoint | LoadTensors


class WorkerState(Struct, frozen=True, kw_only=True, tag=True):
    """How a command has left the workers."""

    fingerprint: str
    weights_digest: str = ""  # as in `WorkerInfo`
    error: str | None = None  # why the command failed
    is_asleep: bool = False
    lost_weights: str | None = None  # why the workers cannot serve until their weights are updated
    files: list[str] = []  # the files that the workers may read again
