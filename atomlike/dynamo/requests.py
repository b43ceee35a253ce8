"""Reads a request from Dynamo's frontend, and turns it into the arguments of `AsyncLLM.generate`.

The frontend sends None for whatever the client left out. Fields that only its router reads are ignored.
"""

from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct, field, structs

from atomlike.errors import RequestError
from atomlike.protocol.sampling import SamplingParams
from atomlike.protocol.token_ids import unpack_ids

# Ignoring one of these would change the answer without a word.
_UNSUPPORTED = (
    "prompt_embeds",
    "multi_modal_data",
    "routing.lora_name",
    "sampling_options.use_beam_search",
    "sampling_options.guided_decoding.structural_tag",
    "sampling_options.guided_decoding.whitespace_pattern",
    "stop_conditions.max_thinking_tokens",
    "extra_args.sampling_options.bad_words_token_ids",
    "extra_args.sampling_options.logprob_token_ids",
)


class _GuidedDecoding(Struct):
    json_schema: Any = field(name="json", default=None)
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None


class _SamplingOptions(Struct):
    """All but the last field are keywords of `SamplingParams`."""

    n: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    guided_decoding: _GuidedDecoding | None = None


class _StopConditions(Struct):
    max_tokens: int | None = None
    min_tokens: int | None = None
    ignore_eos: bool | None = None
    stop: list[str] | None = None
    stop_token_ids: list[int] | None = None
    stop_token_ids_hidden: list[int] | None = None
    stop_token_ids_visible: list[int] | None = None


class _OutputOptions(Struct):
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    skip_special_tokens: bool | None = None


class _RoutingHints(Struct):
    dp_rank: int | None = None
    priority: int | None = None  # In Dynamo, a higher number goes first.
    cache_salt: str | None = None


class DynamoRequest(Struct):
    token_ids: list[int] | bytes  # With DYN_TOKEN_IDS_AS_BYTES, they are packed as ours are.
    eos_token_ids: list[int] | None = None
    sampling_options: _SamplingOptions = field(default_factory=_SamplingOptions)
    stop_conditions: _StopConditions = field(default_factory=_StopConditions)
    output_options: _OutputOptions = field(default_factory=_OutputOptions)
    routing: _RoutingHints | None = None
    extra_args: dict[str, Any] | None = None
    require_reasoning: bool | None = None

    @property
    def prompt(self) -> list[int]:
        return unpack_ids(self.token_ids).tolist() if isinstance(self.token_ids, bytes) else self.token_ids


def read_request(body: Mapping[str, Any]) -> DynamoRequest:
    for path in _UNSUPPORTED:
        value = lookup(body, path)
        if value or type(value) is int:  # A thinking budget of 0 is a budget too.
            raise RequestError(path.rpartition(".")[2], "is not supported by this worker")
    if isinstance(packed := body.get("token_ids"), bytes) and len(packed) % 4:
        raise RequestError("token_ids", f"has {len(packed)} bytes, but each packed id has 4")
    try:
        return msgspec.convert(body, DynamoRequest)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at `$.")
        raise RequestError(path.rstrip("`"), problem) from None


def lookup(value: Any, path: str) -> Any:
    """Follow dotted keys through nested dicts. Where one is missing, return None."""
    for key in path.split("."):
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def sampling_params(
    request: DynamoRequest, defaults: Mapping[str, Any], *, has_tokenizer: bool, is_prefill: bool
) -> SamplingParams:
    stops, routing = request.stop_conditions, request.routing or _RoutingHints()
    given = structs.asdict(request.sampling_options) | structs.asdict(request.output_options)
    del given["guided_decoding"]
    # The frontend finds stop strings itself, but cannot end just one of n choices. So the engine looks too.
    # Only the engine would match a string that begins within min_tokens, and the answer would then show it.
    stop = stops.stop if has_tokenizer and not stops.min_tokens else None
    if stops.stop and not stop and not is_prefill and request.output_options.prompt_logprobs is not None:
        # The frontend takes them only from the chunk that ends a choice, and we cannot tell which that is.
        raise RequestError(
            "prompt_logprobs", "cannot go with stop strings under min_tokens or --skip-tokenizer-init"
        )
    eos_ids = None if stops.ignore_eos else request.eos_token_ids
    stop_ids = eos_ids, stops.stop_token_ids, stops.stop_token_ids_hidden, stops.stop_token_ids_visible
    given |= {
        "max_tokens": stops.max_tokens,
        # Prefill is asked for one token, but still gets the client's min_tokens.
        "min_tokens": min(stops.min_tokens or 0, 1) if is_prefill else stops.min_tokens,
        "ignore_eos": stops.ignore_eos,
        "stop": stop,
        "detokenize": bool(stop),
        # The engine must look in the frontend's text, whatever the generation config says.
        "skip_special_tokens": request.output_options.skip_special_tokens is not False,
        "stop_token_ids": sorted({token for ids in stop_ids for token in ids or ()}),
        "allowed_token_ids": lookup(request.extra_args, "sampling_options.allowed_token_ids"),
        "priority": -(routing.priority or 0),
    }
    stated = {name: _as_written(value) for name, value in given.items() if value is not None}
    return SamplingParams(**{**defaults, **stated})


def generate_options(request: DynamoRequest) -> dict[str, Any]:
    """Return the keywords of `AsyncLLM.generate` that the request sets, except for its ticket."""
    routing, guided = request.routing or _RoutingHints(), request.sampling_options.guided_decoding
    options = {"cache_salt": routing.cache_salt, "data_parallel_rank": routing.dp_rank}
    if guided:
        options |= structs.asdict(guided) | {"allow_reasoning": request.require_reasoning}
    return {name: value for name, value in options.items() if value is not None}


def _as_written(value: Any) -> Any:
    """Undo the frontend's rounding to float32, which turns 0.9 into 0.8999999762."""
    return float(str(np.float32(value))) if isinstance(value, float) else value
