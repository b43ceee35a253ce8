"""The routes that take a JSON body. Each module reads its requests and writes its replies."""

from collections.abc import Callable
from typing import Any, NamedTuple

from atomlike.frontend.input_processor import InputProcessor
from atomlike.server.body import parse
from atomlike.server.http.openapi import Operation
from atomlike.server.prepared import PreparedRequest
from atomlike.server.reply import ReplyWriter
from atomlike.server.routes import chat, completions, generate, messages, tokens
from atomlike.server.schemas import anthropic, openai, sglang


class Route(NamedTuple):
    summary: str
    request: type
    response: Any  # The msgspec type of a reply that is not streamed.
    prepare: Callable[[InputProcessor, Any], PreparedRequest | bytes]
    reply: type[ReplyWriter] | None = None
    event: Any = None  # The msgspec type of a stream's events, if the route generates.

    @property
    def generates(self) -> bool:
        return self.reply is not None

    def operation(self, path: str) -> Operation:
        return Operation("POST", path, self.summary, self.request, self.response, self.event)


ROUTES = {
    "/v1/completions": Route(
        "Continue a text",
        request=completions.CompletionRequest,
        response=openai.CompletionResponse,
        event=openai.CompletionChunk,
        prepare=completions.prepare,
        reply=completions.CompletionWriter,
    ),
    "/v1/chat/completions": Route(
        "Answer a conversation",
        request=chat.ChatRequest,
        response=openai.ChatResponse,
        event=openai.ChatChunk,
        prepare=chat.prepare,
        reply=chat.ChatWriter,
    ),
    "/v1/messages": Route(
        "Answer a conversation, in Anthropic's format",
        request=messages.MessagesRequest,
        response=anthropic.MessagesResponse,
        event=anthropic.MessagesEvent,
        prepare=messages.prepare,
        reply=messages.MessagesWriter,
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
        reply=generate.GenerateWriter,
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


def prepare(inputs: InputProcessor, path: str, body: bytes | bytearray) -> PreparedRequest | bytes:
    """All the work on a request that grows with its size. It runs in the server's process or in a helper."""
    route = ROUTES[path]
    return route.prepare(inputs, parse(body, route.request))
