"""/tokenize and /detokenize."""

from typing import Any

import orjson
from msgspec import Struct

from atomlike.errors import RequestError
from atomlike.frontend.input_processor import InputProcessor
from atomlike.protocol.token_ids import count_ids, unpack_ids
from atomlike.server.routes.chat import ChatRequest

MAX_COUNTED = 1 << 20  # Up to this many tokens are counted, even if the model's context is shorter.


class TokenizeRequest(ChatRequest, kw_only=True):
    """The body is either a chat request or has a `prompt`."""

    prompt: str | None = None
    add_special_tokens: bool = True


class DetokenizeRequest(Struct):
    tokens: list[int]
    skip_special_tokens: bool = False


class TokenizeResponse(Struct):
    count: int
    max_model_len: int
    tokens: list[int]


class DetokenizeResponse(Struct):
    prompt: str


def tokenize(inputs: InputProcessor, request: TokenizeRequest) -> bytes:
    if (request.prompt is None) == (not request.messages):
        raise RequestError("prompt", "send either a prompt or messages")
    if request.prompt is None:
        packed = inputs.encode_chat(request.conversation(), limit=MAX_COUNTED)
    else:
        packed = inputs.encode(
            request.prompt, "prompt", add_special_tokens=request.add_special_tokens, limit=MAX_COUNTED
        )
    # This is a `TokenizeResponse`, written by orjson because it reads the ids straight from the array.
    answer: dict[str, Any] = {"count": count_ids(packed), "max_model_len": inputs.info.max_model_len}
    return orjson.dumps(answer | {"tokens": unpack_ids(packed)}, option=orjson.OPT_SERIALIZE_NUMPY)


def detokenize(inputs: InputProcessor, request: DetokenizeRequest) -> bytes:
    tokenizer = inputs.require_tokenizer("tokens")
    if len(request.tokens) > (limit := max(MAX_COUNTED, inputs.info.max_model_len)):
        raise RequestError("tokens", f"has more than {limit} ids")
    inputs.check_inline_budget(len(inputs.pack(request.tokens, "tokens")))
    return orjson.dumps(
        {"prompt": tokenizer.decode(request.tokens, skip_special_tokens=request.skip_special_tokens)}
    )
