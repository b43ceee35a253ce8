"""The routes that take a JSON body. Each module reads its requests and writes its replies."""

from collections.abc import Callable
from typing import Any, NamedTuple

from atomlike.frontend.input_processor import InputProcessor
from atomlike.server.body import parse
from atomlike.server.order import Order
from atomlike.server.reply import Reply
from atomlike.server.routes import chat, completions, generate, messages, tokens


class Route(NamedTuple):
    summary: str
    request: type
    prepare: Callable[[InputProcessor, Any], Order | bytes]  # bytes: the JSON answer, which needs no engine
    reply: type[Reply] | None = None


ROUTES = {
    "/v1/completions": Route(
        "Continue a text", completions.CompletionRequest, completions.prepare, completions.CompletionReply
    ),
    "/v1/chat/completions": Route("Answer a conversation", chat.ChatRequest, chat.prepare, chat.ChatReply),
    "/v1/messages": Route(
        "Answer a conversation, in Anthropic's format",
        messages.MessagesRequest,
        messages.prepare,
        messages.MessagesReply,
    ),
    "/v1/messages/count_tokens": Route(
        "Count a conversation's tokens", messages.MessagesRequest, messages.count_tokens
    ),
    "/generate": Route(
        "Continue a text, in SGLang's format",
        generate.GenerateRequest,
        generate.prepare,
        generate.GenerateReply,
    ),
    "/tokenize": Route("Turn a text or a conversation into ids", tokens.TokenizeRequest, tokens.tokenize),
    "/detokenize": Route("Turn ids into text", tokens.DetokenizeRequest, tokens.detokenize),
}


def prepare(prompter: InputProcessor, path: str, body: bytes | bytearray) -> Order | bytes:
    """All the work on a request that grows with its size. It runs in the server's process or in a helper."""
    route = ROUTES[path]
    return route.prepare(prompter, parse(body, route.request))
