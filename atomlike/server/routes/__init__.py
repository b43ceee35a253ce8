"""The table of the routes that take a JSON body. The server serves them, and the router forwards them.

To add one, write a module with its request type and its `prepare` function, and add a row to `ROUTES`.
A route that runs the model also needs a `ReplyWriter`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from atomlike.errors import RequestError
from atomlike.frontend.input_processor import InputProcessor
from atomlike.server.body import parse
from atomlike.server.http.openapi import Operation
from atomlike.server.prepared import PreparedRequest
from atomlike.server.reply import ReplyWriter
from atomlike.server.routes import chat, completions, embeddings, generate, messages, messages_writer, tokens
from atomlike.server.routes.responses import preparation as responses_preparation
from atomlike.server.routes.responses.request import ResponsesRequest
from atomlike.server.routes.responses.writer import ResponsesWriter
from atomlike.server.schemas import anthropic, openai, responses, sglang


class Route(NamedTuple):
    summary: str
    request: type
    response: Any  # The msgspec type of a reply that is not streamed.
    # This returns a request for the engine if the route runs the model, and otherwise the reply's JSON.
    prepare: Callable[[InputProcessor, Any], PreparedRequest[Any] | bytes]
    # The other fields are for routes that run the model.
    prepared_type: Any = bytes  # The type that `prepare` returns, which the preprocess pool has to decode.
    writer: type[ReplyWriter[Any]] | None = None
    event: Any = None  # The msgspec type of a stream's events.

    @property
    def runs_model(self) -> bool:
        return self.writer is not None

    @property
    def generates(self) -> bool:
        """Whether it has tokens to stream, and so a prefill and a decode that a router can split."""
        return self.event is not None

    def operation(self, path: str) -> Operation:
        return Operation("POST", path, self.summary, self.request, self.response, self.event, any_origin=True)


ROUTES = {
    "/v1/completions": Route(
        "Continue a text",
        request=completions.CompletionRequest,
        response=openai.CompletionResponse,
        event=openai.CompletionChunk,
        prepare=completions.prepare,
        prepared_type=PreparedRequest[completions.CompletionOptions],
        writer=completions.CompletionWriter,
    ),
    "/v1/chat/completions": Route(
        "Answer a conversation",
        request=chat.ChatRequest,
        response=openai.ChatResponse,
        event=openai.ChatChunk,
        prepare=chat.prepare,
        prepared_type=PreparedRequest[chat.ChatReplyOptions],
        writer=chat.ChatWriter,
    ),
    "/v1/responses": Route(
        "Answer a conversation, in the format that OpenAI's agents use",
        request=ResponsesRequest,
        response=responses.ResponseObject,
        event=responses.ResponsesEvent,
        prepare=responses_preparation.prepare,
        prepared_type=PreparedRequest[responses_preparation.ResponsesOptions],
        writer=ResponsesWriter,
    ),
    "/v1/messages": Route(
        "Answer a conversation, in Anthropic's format",
        request=messages.MessagesRequest,
        response=anthropic.MessagesResponse,
        event=anthropic.MessagesEvent,
        prepare=messages.prepare,
        prepared_type=PreparedRequest[None],
        writer=messages_writer.MessagesWriter,
    ),
    "/v1/messages/count_tokens": Route(
        "Count a conversation's tokens",
        request=messages.MessagesRequest,
        response=anthropic.CountTokensResponse,
        prepare=messages.count_tokens,
    ),
    "/generate": Route(
        "Continue a text, in SGLang's format",
        request=generate.GenerateRequest,
        response=sglang.GenerateResponse | list[sglang.GenerateResponse],
        event=sglang.GenerateResponse,
        prepare=generate.prepare,
        prepared_type=PreparedRequest[generate.GenerateOptions],
        writer=generate.GenerateWriter,
    ),
    "/v1/embeddings": Route(
        "Embed texts",
        request=embeddings.EmbeddingRequest,
        response=embeddings.EmbeddingResponse,
        prepare=embeddings.prepare,
        prepared_type=PreparedRequest[embeddings.Encoding],
        writer=embeddings.EmbeddingWriter,
    ),
    "/tokenize": Route(
        "Turn a text or a conversation into ids",
        request=tokens.TokenizeRequest,
        response=tokens.TokenizeResponse,
        prepare=tokens.tokenize,
    ),
    "/detokenize": Route(
        "Turn ids into text",
        request=tokens.DetokenizeRequest,
        response=tokens.DetokenizeResponse,
        prepare=tokens.detokenize,
    ),
}


def prepare(
    inputs: InputProcessor, path: str, body: bytes | bytearray, caller: str, model_names: Sequence[str]
) -> PreparedRequest[Any] | bytes:
    """Do all the work that grows with a request's size, on the event loop or in the preprocess pool.

    `caller` stands for the request's API key. `model_names` are the names that the model answers to, of which
    the first is the one that it is listed under.
    """
    route = ROUTES[path]
    request: Any = parse(body, route.request)
    if route.runs_model:
        if request.model and request.model not in model_names:
            raise RequestError(
                "model", f"{request.model[:200]!r} is not served here; {model_names[0]!r} is", 404
            )
        # Callers share no cached blocks. `caller` has a fixed length, so no salt can imitate another caller.
        request.cache_salt = caller + request.cache_salt
    return route.prepare(inputs, request)
