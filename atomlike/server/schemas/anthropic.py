"""The replies of /v1/messages and /v1/messages/count_tokens."""

from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType

from atomlike.server.schemas.common import RouterFields

StopReason = Literal["end_turn", "max_tokens", "stop_sequence", "tool_use", "pause_turn"]


class TextBlock(Struct, tag="text"):
    text: str


class ThinkingBlock(Struct, tag="thinking"):
    thinking: str
    signature: str


class ToolUseBlock(Struct, tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any]


ContentBlock = TextBlock | ThinkingBlock | ToolUseBlock


class MessagesUsage(Struct):
    input_tokens: int  # These are the prompt's tokens that were not read from the cache.
    cache_creation_input_tokens: int
    cache_read_input_tokens: int
    output_tokens: int


class MessagesResponse(RouterFields, kw_only=True, tag="message"):
    id: str
    role: Literal["assistant"]
    model: str
    content: list[ContentBlock]
    stop_reason: StopReason | None
    stop_sequence: str | None
    usage: MessagesUsage
    token_ids: list[int] | UnsetType = UNSET


class TextDelta(Struct, tag="text_delta"):
    text: str


class ThinkingDelta(Struct, tag="thinking_delta"):
    thinking: str


class SignatureDelta(Struct, tag="signature_delta"):
    signature: str


class InputJsonDelta(Struct, tag="input_json_delta"):
    partial_json: str


class StopDetails(Struct):
    stop_reason: StopReason
    stop_sequence: str | None


class _MessagesEventBase(RouterFields, kw_only=True):
    token_ids: list[int] | UnsetType = UNSET


class MessageStartEvent(_MessagesEventBase, tag="message_start"):
    message: MessagesResponse


class ContentBlockStartEvent(_MessagesEventBase, tag="content_block_start"):
    index: int
    content_block: ContentBlock


class ContentBlockDeltaEvent(_MessagesEventBase, tag="content_block_delta"):
    index: int
    delta: TextDelta | ThinkingDelta | SignatureDelta | InputJsonDelta


class ContentBlockStopEvent(_MessagesEventBase, tag="content_block_stop"):
    index: int


class MessageDeltaEvent(_MessagesEventBase, tag="message_delta"):
    delta: StopDetails
    usage: MessagesUsage


class MessageStopEvent(_MessagesEventBase, tag="message_stop"):
    pass


class PingEvent(_MessagesEventBase, tag="ping"):
    """Holds the `token_ids` of tokens that have added no text yet."""


MessagesEvent = (
    MessageStartEvent
    | ContentBlockStartEvent
    | ContentBlockDeltaEvent
    | ContentBlockStopEvent
    | MessageDeltaEvent
    | MessageStopEvent
    | PingEvent
)


class CountTokensResponse(Struct):
    input_tokens: int
