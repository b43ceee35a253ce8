"""What the engine needs from a replica's workers, and what they report about themselves."""

import math
import mmap
from array import array
from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

from msgspec import Struct

from atomlike.protocol.cache_spec import CacheGroup, capacity
from atomlike.protocol.chunking import ChunkRule
from atomlike.protocol.plan import ModelRunnerOutput, Plan
from atomlike.protocol.pooling import PoolingParams
from atomlike.protocol.worker_control import WorkerCommand, WorkerState


class MonoInfo(Struct, frozen=True, kw_only=True):
    enabled: bool
    reason: str | None = None  # why it is off
    segments: int = 0  # resident launches in one decode step
    max_rows: int = 0  # the most tokens in a step that mono takes
    slower_at: tuple[int, ...] = ()  # the padded step sizes at which a graph proved faster, and is used


class WorkerInfo(Struct, frozen=True, kw_only=True):
    """What a replica's workers have loaded, and their limits. /server_info shows most of it by name."""

    architecture: str
    fingerprint: str  # of the model's math and weights; P/D peers must agree on it
    device: str  # "cpu", "cuda", or such as "emulated gfx950"
    dtype: str
    kv_cache_dtype: str
    threads: int
    vocab_size: int
    eos_token_ids: tuple[int, ...]
    max_model_len: int
    max_num_batched_tokens: int
    max_num_seqs: int
    groups: tuple[CacheGroup, ...]  # plans name a group by its index here
    depth: int  # plans that may be in flight
    async_scheduling: bool  # whether a plan may use PLACEHOLDER_TOKEN; a pipeline's first stage cannot
    ops: dict[str, str]  # the back end that runs each op
    mono: MonoInfo
    multi_step: bool = False  # whether a plan's `max_steps` may be above 1
    chunk_rule: ChunkRule | None = None  # without one, prompts may take all of `max_num_batched_tokens`
    weights_digest: str = ""  # of every weight on every rank; only KV offload needs it
    hidden_size: int = 0
    has_lm_head: bool = True  # without one, the model can embed but not generate
    pooling: PoolingParams | str = PoolingParams()  # how the checkpoint embeds, or else why it cannot


class PlanInterrupts:
    """What a worker checks between a plan's steps, to see if the plan must end."""

    def __init__(self, descriptors: Iterable[int] = ()) -> None:
        self.descriptors = list(descriptors)  # it ends if one of these is readable
        # No step starts after this time.monotonic(). Native code reads it in place, so any thread may set it.
        self.last_start: array[float] | memoryview[float] = array("d", [math.inf])

    def keep_in(self, path: Path) -> None:
        """Move `last_start` into a file, so that a rank's process sees what the engine's process sets."""
        with path.open("a+b") as file:
            file.truncate(self.last_start.itemsize)
            self.last_start = memoryview(mmap.mmap(file.fileno(), 0)).cast("d")


class Executor(Protocol):
    """One replica's workers. Plans finish in the order they were submitted."""

    @property
    def info(self) -> WorkerInfo: ...

    @property
    def kv_endpoints(self) -> list[bytes]:
        """By rank: how the KV connector reaches it. Only the connector reads these."""

    @property
    def offload_endpoints(self) -> list[bytes]:
        """By rank: how the block store reaches it."""

    def submit(self, plan: Plan) -> None:
        """Start a plan. At most `info.depth` may be in flight."""

    def collect(self) -> ModelRunnerOutput:
        """Wait for the oldest plan in flight. Raises EngineError if a worker has died."""

    def set_interrupts(self, interrupts: PlanInterrupts) -> None:
        """With `info.multi_step`: check these between the steps of every plan."""

    def check(self) -> None:
        """Raise EngineError if a worker has died. An idle engine calls this, so it must be cheap."""

    def start_profile(self) -> None: ...

    def stop_profile(self) -> list[str]:
        """Write a trace per rank, and return the paths."""

    def control(self, command: WorkerCommand) -> WorkerState:
        """Have every rank sleep, wake up or take new weights. No plan may be in flight."""

    def close(self) -> None: ...


def context_length(info: WorkerInfo) -> int:
    """The most tokens, prompt and output together, that one choice can have."""
    return min(info.max_model_len, capacity(info.groups))
