"""Finds a request's prompts, which may be text, token ids, or ids that a router has sent beside the text."""

from collections.abc import Callable, Sequence
from typing import Any

import pybase64

from atomlike.errors import RequestError
from atomlike.frontend.batches import naming_prompt
from atomlike.frontend.input_processor import InputProcessor
from atomlike.protocol.token_ids import ID_BYTES
from atomlike.server.fields import BaseRequest

MAX_SEQUENCES = 1024  # This bounds the number of prompts times `n` in one request.
ID_KEYS = ("prompt_token_ids", "prompt_token_ids_b64")  # The keys of `kv_transfer_params` that hold a prompt.
_CALL_COST = 64  # One call to the tokenizer costs about as much as this many characters.


def find_prompts(
    inputs: InputProcessor,
    request: BaseRequest,
    given: Sequence[Any],
    field: str,
    encode: Callable[[Any], bytes],
) -> tuple[list[bytes], str]:
    """Return the packed prompts, and the name of the field that they came from.

    `given` has the prompts from the route's own `field`, and `encode` tokenizes one of them. If the request
    also has the prompt's ids, nothing is tokenized, and all copies of the ids must agree.
    """
    transfer = request.kv_transfer_params
    copies = {
        "prompt_token_ids": request.prompt_token_ids,
        "kv_transfer_params.prompt_token_ids": transfer.get("prompt_token_ids"),
        "kv_transfer_params.prompt_token_ids_b64": _from_base64(transfer.get("prompt_token_ids_b64")),
    }
    truncation = request.prompt_truncation(inputs)

    def pack(ids: Any, name: str) -> bytes:
        # A prefill server returns ids that are already cut, so the copies are compared after cutting.
        return truncation.apply(inputs.pack(ids, name)) if truncation else inputs.pack(ids, name)

    packed = {name: pack(ids, name) for name, ids in copies.items() if ids is not None}
    if not packed:
        if not given:
            raise RequestError(field, "is required, and cannot be empty")
        if len(given) > MAX_SEQUENCES:
            raise RequestError(field, f"has {len(given)} prompts; the limit is {MAX_SEQUENCES}")
        inputs.check_inline_budget(sum(len(one) + _CALL_COST for one in given if isinstance(one, str)))
        prompts = []
        for index, one in enumerate(given):
            with naming_prompt(index, len(given)):
                prompts.append(pack(one, field) if isinstance(one, list) else encode(one))
        return prompts, field
    if len(given) > 1:
        raise RequestError(next(iter(packed)), f"holds one prompt, but {field} holds {len(given)}")
    if given and isinstance(given[0], list):
        packed = {field: pack(given[0], field)} | packed
    (first, prompt), *others = packed.items()
    for name, other in others:
        if other != prompt:
            raise RequestError(name, f"disagrees with {first}")
    return [prompt], first


def _from_base64(blob: object) -> bytes | None:
    field = "kv_transfer_params.prompt_token_ids_b64"
    if blob is None:
        return None
    try:
        packed = pybase64.b64decode(blob, validate=True)  # type: ignore[arg-type]
    except (ValueError, TypeError):
        raise RequestError(field, "is not valid base64") from None
    if len(packed) % ID_BYTES:
        raise RequestError(field, f"holds {len(packed)} bytes, which is not a whole number of int32 ids")
    return packed


def split_batch(prompt: str | list[Any] | None, field: str) -> list[Any]:
    """Return a list of prompts from a field that holds a string, a list of ids, or a list of either."""
    if not isinstance(prompt, list):
        return [] if prompt is None else [prompt]
    kinds = set(map(type, prompt))
    if int in kinds and len(kinds) > 1:
        raise RequestError(field, "mixes token ids with whole prompts")
    return [prompt] if int in kinds else prompt
