"""A generating request with its slow work done: parsed, checked, rendered and tokenized."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import orjson
import pybase64
from msgspec import Struct
from msgspec.structs import replace

from atomlike import envs
from atomlike.errors import RequestError
from atomlike.frontend.input_processor import ChatInput, InputProcessor, ProcessedRequest
from atomlike.protocol.sampling import SamplingParams
from atomlike.protocol.token_ids import unpack_ids
from atomlike.server.fields import BaseRequest
from atomlike.text.grammar import Constraint

MAX_SEQUENCES = 1024  # prompts times choices, in one request
_CALL_COST = 64  # of one call to the tokenizer, in characters
_ID_KEYS = ("prompt_token_ids", "prompt_token_ids_b64")


class Echo(Struct, frozen=True):
    text: str
    offsets: list[int]  # of each prompt token in `text`


class PreparedRequest(Struct, kw_only=True):
    batch: list[ProcessedRequest]  # one per prompt
    model: str
    request_id: str
    stream: bool
    cache_salt: str
    token_ids: bool  # whether the reply shows them
    prefill_only: bool
    names: dict[str, str]  # this route's names for the fields that the engine may blame
    prompt_ids_json: bytes | None = None  # written here, as a long list would hold up the event loop
    prompt_ids_b64: str | None = None
    # OpenAI's routes.
    include_usage: bool = False
    echoes: list[Echo] | None = None
    # /generate.
    listed: bool = False  # the reply is a list of choices
    scored_from: int = 0
    named_logprobs: bool = False


@contextmanager
def renaming_fields(names: Mapping[str, str]) -> Iterator[None]:
    """Blame fields by the names that the client used."""
    try:
        yield
    except RequestError as error:
        if error.field is None or error.field not in names:
            raise
        raise RequestError(names[error.field], error.reason, error.status) from None


def find_prompts(
    inputs: InputProcessor,
    request: BaseRequest,
    given: Sequence[Any],
    field: str,
    encode: Callable[[Any], bytes],
) -> tuple[list[bytes], str]:
    """Packed prompts, and the field that they came from. Ids sent beside a prompt spare tokenizing it."""
    transfer = request.kv_transfer_params
    copies = {
        "prompt_token_ids": request.prompt_token_ids,
        "kv_transfer_params.prompt_token_ids": transfer.get("prompt_token_ids"),
        "kv_transfer_params.prompt_token_ids_b64": _from_base64(transfer.get("prompt_token_ids_b64")),
    }
    packed = {name: inputs.pack(ids, name) for name, ids in copies.items() if ids is not None}
    if not packed:
        if not given:
            raise RequestError(field, "is required, and cannot be empty")
        if len(given) > MAX_SEQUENCES:
            raise RequestError(field, f"has {len(given)} prompts; the limit is {MAX_SEQUENCES}")
        inputs.check_inline_budget(sum(len(one) + _CALL_COST for one in given if isinstance(one, str)))
        return [inputs.pack(one, field) if isinstance(one, list) else encode(one) for one in given], field
    if len(given) > 1:
        raise RequestError(next(iter(packed)), f"holds one prompt, but {field} holds {len(given)}")
    if given and isinstance(given[0], list):
        packed = {field: inputs.pack(given[0], field)} | packed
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
    if len(packed) % 4:
        raise RequestError(field, f"holds {len(packed)} bytes, which is not a whole number of int32 ids")
    return packed


def split_batch(prompt: str | list[Any] | None, field: str) -> list[Any]:
    """A prompt is a string, ids, or a list of either."""
    if not isinstance(prompt, list):
        return [] if prompt is None else [prompt]
    kinds = set(map(type, prompt))
    if int in kinds and len(kinds) > 1:
        raise RequestError(field, "mixes token ids with whole prompts")
    return [prompt] if int in kinds else prompt


def make_prepared(
    inputs: InputProcessor,
    request: BaseRequest,
    prompts: list[bytes],
    sampling: dict[str, Any],
    names: dict[str, str],
    constraint: Constraint | None = None,
    conversation: ChatInput | None = None,
    usual_max_tokens: int | None = None,
) -> PreparedRequest:
    """`usual_max_tokens` holds where the client gave no limit, unless the context ends sooner."""
    transfer = {key: value for key, value in request.kv_transfer_params.items() if key not in _ID_KEYS}
    prefill_only = bool(transfer.get("do_remote_decode"))
    with renaming_fields(names):
        params = _prefill_params(sampling) if prefill_only else SamplingParams(**sampling)
        if len(prompts) * params.n > MAX_SEQUENCES:
            raise RequestError("n", f"times the number of prompts must be at most {MAX_SEQUENCES}")
        for prompt in prompts:
            _check_length(inputs, prompt)
        batch = [inputs.processed(prompts[0], params, constraint, conversation)]
    if len(prompts) > 1:
        transfer = {}  # a ticket covers one prompt, so decode computes a batch itself
    shared = replace(batch[0].request, kv_transfer_params=transfer or None)
    resumes = _resumes(inputs, None if prefill_only else request.resume_token_ids, len(prompts), params.n)

    def limited(prompt: bytes) -> SamplingParams:
        if usual_max_tokens is None or params.max_tokens is not None or params.min_tokens:
            return params
        fits = len(prompt) // 4 + usual_max_tokens <= inputs.max_model_len
        return replace(params, max_tokens=usual_max_tokens) if fits else params

    prepared = PreparedRequest(
        batch=[
            ProcessedRequest(replace(shared, prompt=p, params=limited(p), resume=r), batch[0].layout)
            for p, r in zip(prompts, resumes, strict=True)
        ],
        model=request.model,
        request_id=request.request_id,
        stream=request.stream,
        cache_salt=request.cache_salt,
        token_ids=request.return_token_ids or inputs.tokenizer is None,
        prefill_only=prefill_only,
        names=names,
    )
    if transfer.get("do_remote_decode") and envs.PD_PROMPT_IDS_B64.get():
        prepared.prompt_ids_b64 = pybase64.b64encode_as_string(prompts[0])
    elif request.return_token_ids and request.return_prompt_token_ids:
        arrays = [unpack_ids(prompt) for prompt in prompts]
        prepared.prompt_ids_json = orjson.dumps(
            arrays if len(arrays) > 1 else arrays[0], option=orjson.OPT_SERIALIZE_NUMPY
        )
    return prepared


def _prefill_params(sampling: dict[str, Any]) -> SamplingParams:
    """Prefill makes one token, whatever limits a router has left in. Stop strings are decode's to apply."""
    limits: dict[str, Any] = {"max_tokens": 1, "min_tokens": min(sampling.get("min_tokens", 0), 1)}
    return replace(SamplingParams(**sampling | limits), stop=())


def _check_length(inputs: InputProcessor, prompt: bytes) -> None:
    """The engine checks too, but by then an earlier prompt of the same request would have started."""
    if not prompt:
        raise RequestError("prompt", "has no tokens")
    if len(prompt) // 4 > inputs.max_model_len:
        raise RequestError(
            "prompt", f"has {len(prompt) // 4} tokens; the maximum context length is {inputs.max_model_len}"
        )


def _resumes(inputs: InputProcessor, given: list[list[int]] | None, prompts: int, n: int) -> list[Any]:
    if not given:
        return [None] * prompts
    if len(given) != prompts * n:
        raise RequestError("resume_token_ids", f"needs a list of ids for each of the {prompts * n} choices")
    for ids in given:
        inputs.pack(ids, "resume_token_ids")
    return [given[start : start + n] for start in range(0, len(given), n)]
