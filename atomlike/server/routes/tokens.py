"""/tokenize and /detokenize."""

from typing import Any

import orjson
from msgspec import UNSET, Struct, UnsetType

from atomlike.errors import RequestError
from atomlike.frontend.input_processor import InputProcessor
from atomlike.protocol.token_ids import count_ids, unpack_ids
from atomlike.server.fields import TrueByDefault
from atomlike.server.routes.chat import ChatRequest

MAX_COUNTED = 1 << 20  # Up to this many tokens are counted, even if the model's context is shorter.


class TokenizeRequest(ChatRequest, kw_only=True):
    """The body is either a chat request or has a `prompt`."""

    prompt: str | None = None
    # A conversation gets them only if the client asks, because its template has written them already.
    add_special_tokens: TrueByDefault | UnsetType = UNSET  # type: ignore[assignment]
    return_token_strs: bool = False


class DetokenizeRequest(Struct):
    tokens: list[int]
    skip_special_tokens: bool = False


class TokenizeResponse(Struct):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str | None] | UnsetType = UNSET


class DetokenizeResponse(Struct):
    prompt: str


def tokenize(inputs: InputProcessor, request: TokenizeRequest) -> bytes:
    if (request.prompt is None) == (not request.messages):
        raise RequestError("prompt", "send either a prompt or messages")
    special, truncation = request.add_special_tokens, request.prompt_truncation(inputs)
    if request.prompt is None:
        packed = inputs.encode_chat(
            request.conversation(),
            add_special_tokens=special is True,
            limit=MAX_COUNTED,
            truncation=truncation,
        )
    else:
        packed = inputs.encode(
            request.prompt,
            "prompt",
            add_special_tokens=special is not False,
            limit=MAX_COUNTED,
            truncation=truncation,
        )
    # This is a `TokenizeResponse`, written by orjson because it reads the ids straight from the array.
    answer: dict[str, Any] = {"count": count_ids(packed), "max_model_len": inputs.info.max_model_len}
    if request.return_token_strs:
        spelling = inputs.require_tokenizer("return_token_strs").spelling
        answer["token_strs"] = list(map(spelling, unpack_ids(packed).tolist()))
    return orjson.dumps(answer | {"tokens": unpack_ids(packed)}, option=orjson.OPT_SERIALIZE_NUMPY)


def detokenize(inputs: InputProcessor, request: DetokenizeRequest) -> bytes:
    tokenizer = inputs.require_tokenizer("tokens")
    if len(request.tokens) > (limit := max(MAX_COUNTED, inputs.info.max_model_len)):
        raise RequestError("tokens", f"has more than {limit} ids")
    inputs.check_inline_budget(len(inputs.pack(request.tokens, "tokens")))
    return orjson.dumps(
        {"prompt": tokenizer.decode(request.tokens, skip_special_tokens=request.skip_special_tokens)}
    )
