"""A generating request after its slow work is done: it has been parsed, rendered, tokenized and checked."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import orjson
import pybase64
from msgspec import Struct

from atomlike import envs
from atomlike.errors import RequestError
from atomlike.frontend.chat_input import ChatInput
from atomlike.frontend.input_processor import InputProcessor, ProcessedRequest, is_prefill_only
from atomlike.frontend.output_budget import check_output_size, token_bytes
from atomlike.protocol.engine_messages import EngineCoreRequest
from atomlike.protocol.executor import context_length
from atomlike.protocol.token_ids import count_ids, unpack_ids
from atomlike.server.fields import BaseRequest
from atomlike.server.prompts import ID_KEYS, MAX_SEQUENCES
from atomlike.text.grammar import Constraint

Options = TypeVar("Options")


class PreparedRequest(Struct, Generic[Options], frozen=True, kw_only=True):
    """All that the handler and the reply's writer need. It can be sent back from a preprocess process."""

    batch: list[ProcessedRequest]  # There is one for each prompt.
    options: Options  # These belong to one route, and only that route's writer reads them.
    request_id: str
    stream: bool
    is_prefill_only: bool
    keeps_output: bool  # Whether the writer holds all of the output until the request ends.
    echo_bytes: int  # The output that is known beforehand: the prompts' echoes and logprobs, or embeddings.
    return_token_ids: bool
    field_names: dict[str, str]  # This maps the engine's names for fields to the route's, for errors.
    # The reply may repeat the prompt's ids. They are encoded here, as that would stall the event loop.
    prompt_ids_json: list[bytes] | None  # There is one for each prompt.
    prompt_ids_b64: str | None


@contextmanager
def renaming_fields(field_names: Mapping[str, str]) -> Iterator[None]:
    """Make a `RequestError` blame a field by the name that the client used for it."""
    try:
        yield
    except RequestError as error:
        if error.field is None or error.field not in field_names:
            raise
        raise RequestError(field_names[error.field], error.reason, error.status) from None


def make_batch(
    inputs: InputProcessor,
    request: BaseRequest,
    prompts: list[bytes],
    sampling: dict[str, Any],
    field_names: dict[str, str],
    *,
    constraint: Constraint | None,
    conversation: ChatInput | None = None,
    default_max_tokens: int | None = None,
) -> list[ProcessedRequest]:
    """Return a checked engine request for each prompt. `sampling` has the keywords for `SamplingParams`."""
    if is_prefill_only(request.kv_transfer_params):
        # A router sets `max_tokens` to 1 for prefill, and may leave in a `min_tokens` that contradicts it.
        sampling = sampling | {"max_tokens": None}
    with renaming_fields(field_names):
        params = inputs.defaults.params(**sampling)
        if len(prompts) * params.n > MAX_SEQUENCES:
            raise RequestError("n", f"times the number of prompts must be at most {MAX_SEQUENCES}")
        return inputs.make_requests(
            prompts,
            params,
            constraint=constraint,
            conversation=conversation,
            cache_salt=request.cache_salt,
            resume=request.resume_token_ids,
            kv_transfer_params={k: v for k, v in request.kv_transfer_params.items() if k not in ID_KEYS},
            default_max_tokens=default_max_tokens,
            data_parallel_rank=request.data_parallel_rank,
        )


def _least_output_bytes(request: EngineCoreRequest, context: int) -> int:
    """Return the size of the tokens that a request is certain to generate."""
    params = request.params
    if request.grammar or request.resume:
        return 0
    count = params.min_tokens
    if params.ignore_eos and not params.stop and not params.stop_token_ids:
        count = context - count_ids(request.prompt) if params.max_tokens is None else params.max_tokens
    return count * params.n * token_bytes(params.logprobs)


def make_prepared(
    inputs: InputProcessor,
    request: BaseRequest,
    batch: list[ProcessedRequest],
    field_names: dict[str, str],
    options: Options,
    *,
    echo_bytes: int = 0,
    cumulative: bool = False,
    prompt_ids_in_choices: bool = False,
) -> PreparedRequest[Options]:
    """`cumulative` means that each chunk of a stream repeats the chunks before it."""
    keeps_output = cumulative or not request.stream
    if keeps_output:
        least = sum(
            _least_output_bytes(processed.request, context_length(inputs.info)) for processed in batch
        )
        with renaming_fields(field_names):
            check_output_size("max_tokens", echo_bytes + least, "ask for fewer tokens, choices or logprobs")
    ids_json = ids_b64 = None
    prefill_only = is_prefill_only(request.kv_transfer_params)
    if is_prefill_only(batch[0].request.kv_transfer_params) and envs.PD_PROMPT_IDS_B64.get():
        ids_b64 = pybase64.b64encode_as_string(batch[0].request.prompt)
    elif request.wants_prompt_ids() and not (prefill_only and batch[1:]):
        arrays = (unpack_ids(processed.request.prompt) for processed in batch)
        ids_json = [orjson.dumps(ids, option=orjson.OPT_SERIALIZE_NUMPY) for ids in arrays]
        if prompt_ids_in_choices and not prefill_only:
            echo_bytes += batch[0].request.params.n * sum(map(len, ids_json))
            check_output_size("return_token_ids", echo_bytes, "set return_prompt_token_ids to false")
    return PreparedRequest(
        batch=batch,
        options=options,
        request_id=request.reply_id(),
        stream=request.stream,
        is_prefill_only=prefill_only,
        keeps_output=keeps_output,
        echo_bytes=echo_bytes,
        return_token_ids=request.return_token_ids or inputs.tokenizer is None,
        field_names=field_names,
        prompt_ids_json=ids_json,
        prompt_ids_b64=ids_b64,
    )
