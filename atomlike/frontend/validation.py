"""The checks that a request passes before it is sent to the engine, which does not repeat them."""

from collections.abc import Iterable
from typing import Any

import msgspec

from atomlike.errors import RequestError
from atomlike.protocol.engine_messages import EngineCoreRequest
from atomlike.protocol.executor import WorkerInfo, context_length
from atomlike.protocol.token_ids import count_ids


def check_encodable(field: str, value: object, kind: Any) -> None:
    """Refuse a value that the engine could not decode as `kind`, because that would crash the engine."""
    try:
        if value is not None:
            msgspec.msgpack.decode(msgspec.msgpack.encode(value), type=kind)
    except (TypeError, ValueError, OverflowError, RecursionError, msgspec.MsgspecError) as error:
        raise RequestError(field, f"is not valid: {error}") from None


def check_prompt(request: EngineCoreRequest, info: WorkerInfo) -> None:
    """Refuse a prompt that does not fit the context length, or resumed tokens that cannot follow it.

    The prompt's own ids have been checked already, when `InputProcessor.pack` packed them.
    """
    if not request.prompt:
        raise RequestError("prompt", "has no tokens")
    _check_length(request, info)
    if request.resume is not None:
        _check_resume(request, request.resume, request.stop_ids(info.eos_token_ids), info)


def check_settings(request: EngineCoreRequest, info: WorkerInfo) -> None:
    """Refuse sampling settings that do not fit the model's vocabulary. A batch's prompts share them."""
    if not info.has_lm_head:
        raise RequestError("model", "has no LM head, so it cannot generate; it only makes embeddings")
    params = request.params
    _check_ids("stop_token_ids", params.stop_token_ids, info)
    _check_ids("logit_bias", params.logit_bias or (), info)
    for field in ("logprobs", "prompt_logprobs"):
        if (getattr(params, field) or 0) > info.vocab_size:
            raise RequestError(field, f"is above the vocabulary's size, {info.vocab_size}")
    if params.min_tokens and len(request.stop_ids(info.eos_token_ids)) == info.vocab_size:
        raise RequestError("min_tokens", "cannot be met, because every token is a stop")
    if masks := request.token_masks:
        stops = request.stop_ids(info.eos_token_ids) if params.min_tokens and not request.grammar else ()
        if not masks.allowed_after(b"", info.vocab_size, stops).any():
            raise RequestError(masks.field, "leaves no token that bad_words and min_tokens allow")


def _check_ids(field: str, ids: Iterable[int], info: WorkerInfo) -> None:
    for token in ids:
        if not 0 <= token < info.vocab_size:
            raise RequestError(field, f"token id {token} is not from 0 to {info.vocab_size - 1}")


def _check_length(request: EngineCoreRequest, info: WorkerInfo) -> None:
    params, length, limit = request.params, count_ids(request.prompt), context_length(info)
    bound = (
        f"the maximum context length is {limit}"
        if limit == info.max_model_len
        else f"the KV cache holds {limit}"
    )
    if length + (params.max_tokens != 0) > limit:
        raise RequestError("prompt", f"has {length} tokens, which is too many to answer: {bound}")
    for field, wanted in (("max_tokens", params.max_tokens or 0), ("min_tokens", params.min_tokens)):
        if length + wanted > limit:
            raise RequestError(field, f"{wanted} after a prompt of {length} tokens is too many: {bound}")


def _check_resume(
    request: EngineCoreRequest, resume: list[list[int]], stops: frozenset[int], info: WorkerInfo
) -> None:
    field, params = "resume_token_ids", request.params
    remaining = context_length(info) - count_ids(request.prompt)
    limit = remaining if params.max_tokens is None else params.max_tokens
    for tokens in filter(None, resume):
        _check_ids(field, (min(tokens), max(tokens)), info)
        if len(tokens) > limit:
            raise RequestError(field, f"has {len(tokens)} tokens for a choice that may have {limit}")
        if not stops.isdisjoint(tokens[:-1]):
            raise RequestError(field, "goes on after a stop token")
