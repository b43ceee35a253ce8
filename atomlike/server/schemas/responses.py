"""The replies of /v1/responses, and of the routes that read its store."""

from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType

from atomlike.server.http.errors import ErrorInfo
from atomlike.server.schemas.common import RouterFields
from atomlike.server.schemas.openai import TokenLogprob

ItemStatus = Literal["in_progress", "completed", "incomplete"]
FailureCode = Literal["server_error", "rate_limit_exceeded", "invalid_prompt"]


class OutputTextPart(Struct, tag="output_text"):
    text: str
    annotations: list[dict[str, Any]]
    logprobs: list[TokenLogprob]


class ReasoningTextPart(Struct, tag="reasoning_text"):
    text: str


class _OutputItemBase(Struct):
    id: str
    status: ItemStatus


class MessageItem(_OutputItemBase, tag="message"):
    role: Literal["assistant"]
    content: list[OutputTextPart]


class ReasoningItem(_OutputItemBase, tag="reasoning"):
    summary: list[dict[str, Any]]
    content: list[ReasoningTextPart]
    encrypted_content: str | UnsetType = UNSET


class FunctionCallItem(_OutputItemBase, tag="function_call"):
    call_id: str
    name: str
    arguments: str
    namespace: str | UnsetType = UNSET


class CustomToolCallItem(_OutputItemBase, tag="custom_tool_call"):
    call_id: str
    name: str
    input: str
    namespace: str | UnsetType = UNSET


class ToolSearchCallItem(_OutputItemBase, tag="tool_search_call"):
    """`arguments` is a string if the model did not write a whole object."""

    call_id: str
    execution: Literal["client"]
    arguments: dict[str, Any] | str


OutputItem = MessageItem | ReasoningItem | FunctionCallItem | CustomToolCallItem | ToolSearchCallItem


class InputTokensDetails(Struct):
    cached_tokens: int
    cache_write_tokens: int


class OutputTokensDetails(Struct):
    reasoning_tokens: int


class ResponseUsage(Struct):
    input_tokens: int
    input_tokens_details: InputTokensDetails
    output_tokens: int
    output_tokens_details: OutputTokensDetails
    total_tokens: int


class ResponseFailure(Struct):
    code: FailureCode
    message: str


class IncompleteDetails(Struct):
    reason: Literal["max_output_tokens"]


class ResponseObject(RouterFields, kw_only=True):
    """The fields after `usage` give the request's settings."""

    id: str
    object: Literal["response"]
    model: str
    created_at: int
    completed_at: int | None
    status: Literal["in_progress", "completed", "incomplete", "failed"]
    error: ResponseFailure | None
    incomplete_details: IncompleteDetails | None
    output: list[OutputItem]
    token_ids: list[int] | UnsetType = UNSET
    usage: ResponseUsage | None
    background: bool
    instructions: str | None
    max_output_tokens: int | None
    max_tool_calls: int | None
    metadata: dict[str, str]
    parallel_tool_calls: bool
    previous_response_id: str | None
    prompt_cache_key: str | None
    reasoning: dict[str, Any]
    safety_identifier: str | None
    service_tier: Literal["default"]
    store: bool
    temperature: float
    text: dict[str, Any]
    tool_choice: str | dict[str, Any]
    tools: list[dict[str, Any]]
    top_logprobs: int
    top_p: float
    truncation: Literal["auto", "disabled"]
    user: str | None


class _ResponsesEventBase(RouterFields, kw_only=True):
    sequence_number: int
    token_ids: list[int] | UnsetType = UNSET


class ResponseCreatedEvent(_ResponsesEventBase, tag="response.created"):
    response: ResponseObject


class ResponseInProgressEvent(ResponseCreatedEvent, tag="response.in_progress"):
    pass


class ResponseCompletedEvent(ResponseCreatedEvent, tag="response.completed"):
    pass


class ResponseIncompleteEvent(ResponseCreatedEvent, tag="response.incomplete"):
    pass


class ResponseFailedEvent(ResponseCreatedEvent, tag="response.failed"):
    pass


class ResponseErrorEvent(_ResponsesEventBase, tag="error"):
    code: FailureCode
    message: str
    param: str | None
    error: ErrorInfo


class OutputItemAddedEvent(_ResponsesEventBase, tag="response.output_item.added"):
    output_index: int
    item: OutputItem


class OutputItemDoneEvent(OutputItemAddedEvent, tag="response.output_item.done"):
    pass


class _ItemEventBase(_ResponsesEventBase):
    item_id: str
    output_index: int


class ContentPartAddedEvent(_ItemEventBase, tag="response.content_part.added"):
    content_index: int
    part: OutputTextPart | ReasoningTextPart


class ContentPartDoneEvent(ContentPartAddedEvent, tag="response.content_part.done"):
    pass


class ReasoningTextDeltaEvent(_ItemEventBase, tag="response.reasoning_text.delta"):
    content_index: int
    delta: str


class ReasoningTextDoneEvent(_ItemEventBase, tag="response.reasoning_text.done"):
    content_index: int
    text: str


class OutputTextDeltaEvent(ReasoningTextDeltaEvent, tag="response.output_text.delta"):
    logprobs: list[TokenLogprob]


class OutputTextDoneEvent(ReasoningTextDoneEvent, tag="response.output_text.done"):
    logprobs: list[TokenLogprob]


class ArgumentsDeltaEvent(_ItemEventBase, tag="response.function_call_arguments.delta"):
    delta: str


class ArgumentsDoneEvent(_ItemEventBase, tag="response.function_call_arguments.done"):
    arguments: str


class CustomInputDeltaEvent(_ItemEventBase, tag="response.custom_tool_call_input.delta"):
    delta: str


class CustomInputDoneEvent(_ItemEventBase, tag="response.custom_tool_call_input.done"):
    input: str


ResponsesEvent = (
    ResponseCreatedEvent
    | ResponseInProgressEvent
    | ResponseCompletedEvent
    | ResponseIncompleteEvent
    | ResponseFailedEvent
    | ResponseErrorEvent
    | OutputItemAddedEvent
    | OutputItemDoneEvent
    | ContentPartAddedEvent
    | ContentPartDoneEvent
    | ReasoningTextDeltaEvent
    | ReasoningTextDoneEvent
    | OutputTextDeltaEvent
    | OutputTextDoneEvent
    | ArgumentsDeltaEvent
    | ArgumentsDoneEvent
    | CustomInputDeltaEvent
    | CustomInputDoneEvent
)


class DeletedResponse(Struct):
    id: str
    object: Literal["response"]
    deleted: bool


class InputItemList(Struct):
    object: Literal["list"]
    data: list[dict[str, Any]]
    first_id: str | None
    last_id: str | None
    has_more: bool
