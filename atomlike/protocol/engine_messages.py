"""What passes between the API process and an engine process."""

from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct

from atomlike.config import EngineConfig
from atomlike.protocol.executor import WorkerInfo
from atomlike.protocol.kv_events import KVEventSource
from atomlike.protocol.plan import Logprobs
from atomlike.protocol.pooling import PoolingParams
from atomlike.protocol.sampling import SamplingParams
from atomlike.protocol.token_masks import TokenMasks
from atomlike.protocol.worker_control import WorkerCommand, WorkerState

FinishReason = Literal["stop", "length", "abort", "error"]


class EngineArgs(Struct, frozen=True):
    """What an engine process is started with."""

    config: EngineConfig
    replica: int
    stats_path: str  # the file behind its SharedStats


class Grammar(Struct, frozen=True, kw_only=True):
    source: str  # in llguidance's serialized form
    field: str  # the request field to blame if it does not compile


class EngineCoreRequest(Struct, frozen=True, kw_only=True):
    """A request as the engine takes it: tokenized, and checked against the model's limits."""

    prompt: bytes  # packed token ids
    params: SamplingParams
    cache_salt: str = ""  # requests with different salts never share cached blocks
    grammar: Grammar | None = None
    token_masks: TokenMasks | None = None  # in place of `allowed_token_ids` and `bad_words` in `params`
    resume: list[list[int]] | None = None  # per choice: tokens that another server already sent
    kv_transfer_params: dict[str, Any] | None = None  # without the prompt ids
    pooling: PoolingParams | None = None  # if set, the prompt is embedded, and nothing is sampled

    @property
    def needs_reply(self) -> bool:
        """Whether the engine may still refuse it, for a reason that the API process cannot check."""
        return self.grammar is not None or bool(self.kv_transfer_params)

    def stop_ids(self, eos_token_ids: tuple[int, ...]) -> frozenset[int]:
        # A complete grammar allows nothing but the end, so it overrides ignore_eos.
        ends_at_eos = self.grammar is not None or not self.params.ignore_eos
        return frozenset([*self.params.stop_token_ids, *(eos_token_ids if ends_at_eos else ())])


class EngineCoreOutput(Struct, array_like=True):
    """What is new in one choice. A choice's last output has a `finish_reason`, and no other one does."""

    index: int
    token_ids: list[int]  # a stop token is included
    finish_reason: FinishReason | None = None
    logprobs: list[Logprobs] | None = None  # one per token, if asked for
    cached_tokens: int | None = None  # only in a choice's first output
    prompt_logprobs: list[Logprobs] | None = None  # sent in one of those; from the second token on
    error: str | None = None
    kv_transfer_params: dict[str, Any] | None = None  # the ticket, in a prefill request's last output
    error_field: str | None = (
        None  # with `error`: the request's field, if that is at fault and not the engine
    )
    retryable: bool = False  # with `error`: this server cannot run the request now, but another one could
    embedding: bytes | None = None  # little-endian float32, in an embedding request's only output

    def merge(self, later: "EngineCoreOutput") -> None:
        """Merge the same choice's next output into this one."""
        self.token_ids += later.token_ids
        if later.logprobs:
            self.logprobs = self.logprobs or []
            self.logprobs += later.logprobs
        self.finish_reason = later.finish_reason
        self.error, self.error_field, self.retryable = later.error, later.error_field, later.retryable
        self.kv_transfer_params = later.kv_transfer_params


class AddRequest(Struct, frozen=True, tag=True, array_like=True):
    id: int  # never reused
    request: EngineCoreRequest
    arrival_time: float  # time.monotonic()


class AbortRequest(Struct, frozen=True, tag=True, array_like=True):
    """The reader has left, so the aborted choices get no last output."""

    id: int
    index: int | None  # None: every choice


class ProfileEngine(Struct, frozen=True, tag=True, array_like=True):
    id: int
    start: bool


class ResetPrefixCache(Struct, frozen=True, tag=True, array_like=True):
    id: int


class ControlWorkers(Struct, frozen=True, tag=True, array_like=True):
    """The API process sends this only while the engine has no request."""

    id: int
    command: WorkerCommand


# The engine runs these with no plan in flight.
ControlCommand = ProfileEngine | ResetPrefixCache | ControlWorkers
EngineCommand = AddRequest | AbortRequest | ControlCommand


class EngineReady(Struct, frozen=True, tag=True, array_like=True):
    info: WorkerInfo
    transfer_info: dict[str, Any] | None
    kv_events: KVEventSource | None = None


class PlainOutputs(Struct, frozen=True, array_like=True):
    """Outputs that have only tokens, and the same number each. As columns, they cost the engine less."""

    ids: list[int]
    indices: list[int]
    token_ids: list[int]  # choice by choice

    def deltas(self) -> Iterator[EngineCoreOutput]:
        count = len(self.token_ids) // len(self.ids)
        each = [self.token_ids[start : start + count] for start in range(0, len(self.token_ids), count)]
        return map(EngineCoreOutput, self.indices, each)


class EngineCoreOutputs(Struct, frozen=True, tag=True, array_like=True):
    """One plan's output for every request."""

    ids: list[int]
    deltas: list[EngineCoreOutput]
    plain: list[PlainOutputs] = []

    def by_request(self) -> Iterator[tuple[int, EngineCoreOutput]]:
        """Every output, with the id of its request."""
        for plain in self.plain:
            yield from zip(plain.ids, plain.deltas(), strict=True)
        yield from zip(self.ids, self.deltas, strict=True)


class EngineReply(Struct, frozen=True, tag=True, array_like=True):
    """The answer to a `ControlCommand`, or to an `AddRequest` whose request `needs_reply`."""

    id: int
    refusal: tuple[str | None, str, int] | None = None  # a RequestError's arguments
    paths: list[str] = []  # for ProfileEngine
    state: WorkerState | None = None  # for ControlWorkers


class EngineDied(Struct, frozen=True, tag=True, array_like=True):
    cause: str
    misconfigured: bool = False


EngineMessage = EngineReady | EngineCoreOutputs | EngineReply | EngineDied
