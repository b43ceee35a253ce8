"""Estimates and limits the memory that a request's own fields take, here and in the engine."""

from typing import Any

from atomlike.errors import RequestError
from atomlike.protocol.engine_messages import EngineCoreRequest
from atomlike.protocol.token_ids import count_ids

MAX_REPEATED_BYTES = 128 << 20  # This bounds a batch's prompts times the settings that each one carries.
MAX_RESUMED_TOKENS = 1 << 20  # A model with a longer context may resume that many instead.
MAX_TRANSFER_VALUES = 1024
MAX_TRANSFER_CHARACTERS = 1 << 20  # A ticket may also have the prompt's logprobs, if they are asked for.

_ENTRY_BYTES = 100  # This is about what an entry of a dict or a set takes, with its numbers.
_RESUMED_TOKEN_BYTES = 48
_TICKET_CHARACTERS_PER_LOGPROB = 32


def request_bytes(request: EngineCoreRequest) -> int:
    num_values, num_characters = _measure(request.kv_transfer_params)
    resumed = sum(map(len, request.resume or ())) * _RESUMED_TOKEN_BYTES
    fields = sum(_repeated_bytes(request).values())
    return len(request.prompt) + fields + resumed + num_values * _ENTRY_BYTES + num_characters


def check_batch_size(request: EngineCoreRequest, num_prompts: int) -> None:
    """The engine gets a request for each prompt, and each has its own copy of the batch's settings."""
    sizes = _repeated_bytes(request)
    if num_prompts * (each := sum(sizes.values())) > MAX_REPEATED_BYTES:
        most = MAX_REPEATED_BYTES // each
        reason = f"is too large to repeat for {num_prompts} prompts; send at most {most} at a time"
        raise RequestError(max(sizes, key=sizes.__getitem__), reason)


def check_resume_size(resume: list[list[int]], context: int) -> None:
    if (count := sum(map(len, resume))) > (limit := max(MAX_RESUMED_TOKENS, context)):
        raise RequestError("resume_token_ids", f"has {count} ids in all; the limit is {limit}")


def check_transfer_size(request: EngineCoreRequest) -> None:
    """The engine reads `kv_transfer_params` in its step loop, so they may be no larger than a ticket is."""
    field, limit = "kv_transfer_params", MAX_TRANSFER_CHARACTERS
    if (alternatives := request.params.prompt_logprobs) is not None:
        limit += count_ids(request.prompt) * (alternatives + 1) * _TICKET_CHARACTERS_PER_LOGPROB
    num_values, num_characters = _measure(request.kv_transfer_params)
    if num_values > MAX_TRANSFER_VALUES:
        raise RequestError(field, f"has more than {MAX_TRANSFER_VALUES} keys and values")
    if num_characters > limit:
        raise RequestError(field, f"has {num_characters} characters; the limit for this request is {limit}")


def _repeated_bytes(request: EngineCoreRequest) -> dict[str, int]:
    """Return the size of each field that can be large and that a batch's prompts share."""
    params, grammar, masks = request.params, request.grammar, request.token_masks
    banned = masks.banned_after.items() if masks else ()
    return {
        "logit_bias": len(params.logit_bias or ()) * _ENTRY_BYTES,
        "stop_token_ids": len(params.stop_token_ids) * _ENTRY_BYTES,
        "stop": sum(map(len, params.stop)),
        "allowed_token_ids": len(masks.allowed or b"") if masks else 0,
        "bad_words": sum(_ENTRY_BYTES + len(before) + len(last) for before, last in banned),
    } | ({grammar.field: len(grammar.source)} if grammar else {})


def _measure(root: Any) -> tuple[int, int]:
    """Count the keys and values in JSON data, and their characters. Counting stops just past the limit."""
    values, num_characters = [root], 0
    for value in values:  # The list grows during the loop.
        if isinstance(value, str | bytes):
            num_characters += len(value)
        elif isinstance(value, dict | list | tuple):
            if len(values) + len(value) > MAX_TRANSFER_VALUES:
                return len(values) + len(value), num_characters
            values += [*value, *value.values()] if isinstance(value, dict) else value
    return len(values), num_characters
