"""The replies of /v1/completions and /v1/chat/completions."""

from typing import Literal

from msgspec import UNSET, Struct, UnsetType

from atomlike.server.schemas.common import RouterFields


class PromptTokensDetails(Struct):
    cached_tokens: int


class UsageInfo(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails


class RankedLogprob(Struct):
    logprob: float
    rank: int | None
    decoded_token: str | None


# Each of the prompt's tokens has its own logprob and the alternatives, by token id. The first has null.
PromptLogprobs = list[dict[str, RankedLogprob] | None]


class OpenAIChoice(Struct, kw_only=True):
    """In a stream, a choice's first chunk has `prompt_token_ids`, and its last has `stop_reason`."""

    token_ids: list[int] | UnsetType = UNSET
    prompt_token_ids: list[int] | UnsetType = UNSET
    stop_reason: int | str | UnsetType | None = UNSET


class OpenAIResponse(RouterFields, kw_only=True):
    id: str
    created: int
    model: str


class CompletionLogprobs(Struct):
    """Each list has an entry for every token. The first token of an echoed prompt has no logprob."""

    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(OpenAIChoice):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: Literal["stop", "length", "abort"] | None
    prompt_logprobs: PromptLogprobs | UnsetType = UNSET


class CompletionResponse(OpenAIResponse, kw_only=True):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]
    usage: UsageInfo


class CompletionChunk(OpenAIResponse, kw_only=True):
    """With `stream_options.include_usage`, the last chunk has `usage` and no choices."""

    object: Literal["text_completion"]
    choices: list[CompletionChoice]
    usage: UsageInfo | UnsetType = UNSET


class TopLogprob(Struct):
    token: str
    logprob: float
    bytes: list[int] | None


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(Struct):
    content: list[TokenLogprob]


class FunctionCall(Struct):
    name: str
    arguments: str


class ChatToolCall(Struct):
    id: str
    type: Literal["function"]
    function: FunctionCall


class ChatMessage(Struct):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: str | UnsetType = UNSET
    tool_calls: list[ChatToolCall] | UnsetType = UNSET


class ChatChoice(OpenAIChoice):
    index: int
    message: ChatMessage
    logprobs: ChatLogprobs | None
    finish_reason: Literal["stop", "length", "abort", "tool_calls"]


class AboutChatPrompt(OpenAIResponse, kw_only=True):
    prompt_logprobs: PromptLogprobs | UnsetType = UNSET
    prompt_text: str | UnsetType = UNSET


class ChatResponse(AboutChatPrompt, kw_only=True):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]
    usage: UsageInfo


class DeltaFunctionCall(Struct):
    arguments: str
    name: str | UnsetType = UNSET


class DeltaToolCall(Struct):
    """Only the first delta of a call has `id`, `type` and `function.name`."""

    index: int
    function: DeltaFunctionCall
    id: str | UnsetType = UNSET
    type: Literal["function"] | UnsetType = UNSET


class DeltaMessage(Struct):
    role: Literal["assistant"] | UnsetType = UNSET
    content: str | UnsetType = UNSET
    reasoning_content: str | UnsetType = UNSET
    tool_calls: list[DeltaToolCall] | UnsetType = UNSET


class ChatChunkChoice(OpenAIChoice):
    index: int
    delta: DeltaMessage
    logprobs: ChatLogprobs | None
    finish_reason: Literal["stop", "length", "abort", "tool_calls"] | None


class ChatChunk(AboutChatPrompt, kw_only=True):
    """With `stream_options.include_usage`, the last chunk has `usage` and no choices."""

    object: Literal["chat.completion.chunk"]
    choices: list[ChatChunkChoice]
    usage: UsageInfo | UnsetType = UNSET
