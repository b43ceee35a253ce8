"""The replies of the routes that take no body: health, the model list, settings and profiling."""

from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType

from atomlike.config import TierName
from atomlike.errors import RequestError
from atomlike.protocol.executor import MonoInfo
from atomlike.protocol.kv_events import KVEventSource
from atomlike.server.http.openapi import Operation


class HealthResponse(Struct):
    """`tokenizer` is false if the server has none, which tells a router that replies hold only token ids.

    `forced_acceptance_length` is present if acceptance is forced, so that a router can report it.
    """

    status: Literal["ok"]
    tokenizer: bool | UnsetType = UNSET
    forced_acceptance_length: float | UnsetType = UNSET


class ModelCard(Struct):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int


class ModelList(Struct):
    object: Literal["list"]
    data: list[ModelCard]

    def find(self, name: str) -> ModelCard:
        for card in self.data:
            if card.id == name:
                return card
        raise RequestError("model", f"{name[:200]!r} is not served here; /v1/models lists the names", 404)


GET_MODEL = Operation("GET", "/v1/models/{id:path}", "One entry of /v1/models", response=ModelCard)


class ParallelInfo(Struct, kw_only=True):
    tp_size: int
    pp_size: int
    dp_size: int
    dcp_size: int
    kv_role: str | None


class ServerInfo(ParallelInfo, kw_only=True):
    """`config` has the settings as they were given. The other fields have the values that are in force.

    Unless `forced_acceptance_length` is null, the generated text is meaningless. A router reports the
    largest among all its workers.
    """

    version: str
    model_id: str
    served_model_name: str
    architecture: str
    fingerprint: str
    device: str
    dtype: str
    kv_cache_dtype: str
    threads: int
    vocab_size: int
    eos_token_ids: list[int]
    max_model_len: int
    max_num_batched_tokens: int
    depth: int
    ops: dict[str, str]
    mono: MonoInfo
    speculative_method: str | None
    num_speculative_tokens: int  # This is 0 without a method.
    forced_acceptance_length: float | None
    tool_call_parser: str | None
    reasoning_parser: str | None
    kv_tiers: list[TierName]  # These are the offload tiers in use, fastest first.
    kv_events: list[KVEventSource]  # There is one for each replica, or none if no events are published.
    # The schema of `EngineConfig` has patterns in Python's syntax, which OpenAPI tools would reject.
    config: dict[str, Any]


class KVTransferInfo(ParallelInfo, kw_only=True):
    """The optional fields need a `kv_role`, and only a prefill server has `host` and `engine_id`."""

    handshake_port: int | None = None
    layout_version: int | UnsetType = UNSET
    kv_connector: str | UnsetType = UNSET
    protocol: str | UnsetType = UNSET
    dtype: str | UnsetType = UNSET
    kv_cache_dtype: str | UnsetType = UNSET
    model: str | UnsetType = UNSET
    block_size: int | UnsetType = UNSET
    dp_rank: int | UnsetType = UNSET
    ib_devices: list[list[str]] | UnsetType = UNSET
    host: str | UnsetType = UNSET
    engine_id: str | UnsetType = UNSET


class ModelInfo(Struct):
    """The model, under the names that SGLang's and ATOM's routers read."""

    model_path: str
    tokenizer_path: str | None
    is_generation: bool
    architectures: list[str]


class LoadInfo(Struct):
    """`num_tokens` counts the prompts and the output so far of the `num_reqs` open generating requests."""

    num_reqs: int
    num_tokens: int


class StatusResponse(Struct):
    status: Literal["ok"]


class StopProfileResponse(Struct):
    status: Literal["ok"]
    traces: list[str]
