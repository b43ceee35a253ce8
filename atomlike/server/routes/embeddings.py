"""/v1/embeddings, OpenAI's route for embedding texts."""

import time
from typing import Annotated, Literal

import numpy as np
import orjson
import pybase64
from msgspec import Meta, Struct

from atomlike.errors import RequestError
from atomlike.frontend.batches import naming_prompt
from atomlike.frontend.embedding_input import EmbeddingInputs, EmbeddingOptions
from atomlike.frontend.input_processor import InputProcessor, ProcessedRequest
from atomlike.frontend.output_budget import check_output_size
from atomlike.frontend.outputs import Update
from atomlike.protocol.executor import context_length
from atomlike.protocol.token_ids import count_ids
from atomlike.server.prepared import PreparedRequest
from atomlike.server.prompts import split_batch
from atomlike.server.reply import Json, ReplyWriter

MAX_INPUTS = 2048  # This is OpenAI's limit too, which clients keep their batches under.
MAX_TOKENS = 1 << 20  # This bounds all of a request's inputs together, unless the context is longer.
_INPUT_COST = 128  # Making a request of one input costs about as much as tokenizing this many characters.
# What one value takes until the reply has been sent: four bytes from the engine, and then its JSON.
_VALUE_BYTES = {"float": 4 + 13, "base64": 4 + 6}

Encoding = Literal["float", "base64"]


class EmbeddingRequest(Struct, kw_only=True):
    input: str | list[int | str | list[int]]
    model: str = ""
    encoding_format: Encoding = "float"
    dimensions: int | None = None
    # The other fields are vLLM's.
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    add_special_tokens: bool = True
    use_activation: bool | None = None
    normalize: bool | None = None  # This is the older name of `use_activation`.
    priority: int = 0
    request_id: Annotated[str, Meta(pattern="^[ -~]*$", max_length=256)] = ""
    cache_salt: Annotated[str, Meta(max_length=1024)] = ""
    data_parallel_rank: int | None = None
    embed_dtype: Literal["float32"] = "float32"
    endianness: Literal["native", "little"] = "little"


class EmbeddingData(Struct):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class EmbeddingUsage(Struct):
    prompt_tokens: int
    total_tokens: int


class EmbeddingResponse(Struct):
    id: str
    object: Literal["list"]
    created: int
    model: str
    data: list[EmbeddingData]
    usage: EmbeddingUsage


def prepare(inputs: InputProcessor, request: EmbeddingRequest) -> PreparedRequest[Encoding]:
    options = EmbeddingOptions(
        dimensions=request.dimensions,
        normalize=request.normalize if request.use_activation is None else request.use_activation,
        truncate_prompt_tokens=request.truncate_prompt_tokens,
        truncation_side=request.truncation_side,
        add_special_tokens=request.add_special_tokens,
        priority=request.priority,
    )
    embedding_inputs = EmbeddingInputs(inputs, options, "input")
    given = split_batch(request.input, "input")
    if not 1 <= len(given) <= MAX_INPUTS:
        raise RequestError("input", f"has {len(given)} entries, and must have from 1 to {MAX_INPUTS}")
    reply_bytes = len(given) * embedding_inputs.dimensions * _VALUE_BYTES[request.encoding_format]
    check_output_size("input", reply_bytes, "send fewer, or ask for base64 or fewer dimensions")
    inputs.check_inline_budget(sum(len(one) + _INPUT_COST for one in given))
    batch: list[ProcessedRequest] = []
    num_tokens, limit = 0, max(MAX_TOKENS, context_length(inputs.info))
    for index, one in enumerate(given):
        with naming_prompt(index, len(given)):
            batch.append(embedding_inputs.process_one(one, request.cache_salt, request.data_parallel_rank))
        if (num_tokens := num_tokens + count_ids(batch[-1].request.prompt)) > limit:
            raise RequestError("input", f"has more than {limit} tokens in all; send fewer at a time")
    return PreparedRequest(
        batch=batch,
        options=request.encoding_format,
        request_id=request.request_id,
        stream=False,
        is_prefill_only=False,
        keeps_output=True,
        echo_bytes=reply_bytes,
        return_token_ids=False,
        field_names={},
        prompt_ids_json=None,
        prompt_ids_b64=None,
    )


class EmbeddingWriter(ReplyWriter[Encoding]):
    id_prefix = "embd-"

    def chunk(self, update: Update) -> bytes:
        raise AssertionError("embeddings are never streamed")

    def whole(self, choices: list[Update]) -> Json:
        data = [
            {"object": "embedding", "index": index, "embedding": self._encoded(processor.embedding)}
            for index, processor in enumerate(self.processors)
        ]
        return {
            "id": self.id,
            "object": "list",
            "created": int(time.time()),
            "model": self.model,
            "data": data,
            "usage": {"prompt_tokens": self.prompt_tokens, "total_tokens": self.prompt_tokens},
        }

    def _encoded(self, embedding: bytes | None) -> str | orjson.Fragment:
        """Each is encoded by a call of its own, so that the event loop gets the GIL between them."""
        if embedding is None:
            raise RequestError(None, "sleep or a weight update has aborted the request", 503)
        if self.options == "base64":
            return pybase64.b64encode_as_string(embedding)
        values = np.frombuffer(embedding, np.float32)
        return orjson.Fragment(orjson.dumps(values, option=orjson.OPT_SERIALIZE_NUMPY))
