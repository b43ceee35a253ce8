"""The request of /v1/responses."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from atomlike.errors import RequestError
from atomlike.server.fields import OpenAIRequest, ReasoningEffort, Schema
from atomlike.text.grammar import Constraint, only_constraint


class CustomToolFormat(Struct, omit_defaults=True):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class SingleToolSpec(Struct, omit_defaults=True):
    """A tool of any type. Each type uses only some of the fields."""

    type: str
    name: str | None = None
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None
    format: CustomToolFormat | None = None
    execution: Literal["server", "client"] | None = None
    external_web_access: bool | None = None


class ToolSpec(SingleToolSpec):
    tools: list[SingleToolSpec] | None = None  # These are the members of a namespace.


class ToolSelector(Struct, omit_defaults=True):
    type: str
    name: str | None = None
    namespace: str | None = None


class ToolChoiceSpec(ToolSelector):
    mode: Literal["auto", "required"] | None = None
    tools: list[ToolSelector] | None = None  # These are the tools that `allowed_tools` lists.


class InputPart(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None


class InputItem(Struct):
    """An item of any type. Each type uses only some of the fields, and a message may leave its type out."""

    type: str | None = None
    id: str | None = None
    role: str | None = None
    content: str | list[InputPart] | None = None
    summary: list[InputPart] | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | dict[str, Any] | None = None
    input: str | None = None
    output: str | list[InputPart] | dict[str, Any] | None = None
    tools: list[ToolSpec] | None = None


class TextFormat(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema: Schema | None = None
    strict: bool | None = None


class TextSettings(Struct, omit_defaults=True):
    format: TextFormat | None = None
    verbosity: Literal["low", "medium", "high"] | None = None


class ReasoningSettings(Struct):
    effort: ReasoningEffort | None = None
    summary: Literal["auto", "concise", "detailed", "none"] | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None
    mode: Literal["standard"] | None = None


class PromptCacheOptions(Struct):
    prewarm: bool | None = None


class ResponsesRequest(OpenAIRequest, kw_only=True):
    input: str | list[InputItem] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: int | None = None
    tools: list[ToolSpec] = []
    tool_choice: Literal["auto", "none", "required"] | ToolChoiceSpec = "auto"
    parallel_tool_calls: bool = True
    text: TextSettings | None = None
    reasoning: ReasoningSettings | None = None
    include: list[str] = []
    top_logprobs: int = 0
    truncation: Literal["auto", "disabled"] = "disabled"
    chat_template_kwargs: dict[str, Any] = {}
    # These do not affect the answer, and the reply repeats them.
    metadata: Annotated[dict[str, str], Meta(max_length=1024)] = {}
    max_tool_calls: int | None = None
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None
    user: str | None = None
    # These are refused if they ask for anything.
    background: bool = False
    conversation: Any = None
    prompt: Any = None
    moderation: Any = None
    context_management: Any = None
    prompt_logprobs: int | None = None
    return_tokens_as_token_ids: bool = False
    prompt_cache_options: PromptCacheOptions | None = None
    previous_input_messages: Any = None
    enable_response_messages: bool = False
    # The process that has the store sets these. The first is what `previous_response_id` stands for.
    previous_items: list[InputItem] = []
    created_at: int | None = None

    def refuse_unsupported(self) -> None:
        prewarm = self.prompt_cache_options and self.prompt_cache_options.prewarm
        counts_usage = self.stream_options and self.stream_options.continuous_usage_stats
        for field, value, advice in (
            ("background", self.background, "use stream for a long answer"),
            ("conversation", self.conversation, "use previous_response_id, or send all of the input"),
            ("prompt", self.prompt, "there are no stored prompts, so use instructions and input"),
            ("moderation", self.moderation, "there is no moderation model"),
            ("context_management", self.context_management, 'use "truncation": "auto"'),
            ("prompt_cache_options.prewarm", prewarm, "ask for one token, which caches the prompt too"),
            ("stream_options.continuous_usage_stats", counts_usage, "only the last event has usage"),
            ("prompt_logprobs", self.prompt_logprobs is not None, "use /v1/chat/completions"),
            ("return_tokens_as_token_ids", self.return_tokens_as_token_ids, "use return_token_ids"),
            ("previous_input_messages", self.previous_input_messages, "put the history in input"),
            ("enable_response_messages", self.enable_response_messages, "use return_token_ids"),
            ("n", self.n not in (None, 1), "a response has no choices"),
        ):
            if value:
                raise RequestError(field, f"is not supported here; {advice}")

    def sampling(self) -> dict[str, Any]:
        limit = {} if self.max_output_tokens is None else {"max_tokens": self.max_output_tokens}
        is_scored = self.top_logprobs or "message.output_text.logprobs" in self.include
        return super().sampling() | limit | {"logprobs": self.top_logprobs if is_scored else None}

    def field_names(self) -> dict[str, str]:
        limit = {} if self.max_output_tokens is None else {"max_tokens": "max_output_tokens"}
        return super().field_names() | limit | {"messages": "input", "logprobs": "top_logprobs"}

    def constraint(self) -> Constraint | None:
        wanted, other = self.text and self.text.format, super().constraint()
        if not wanted or wanted.type == "text":
            return other
        schema = {"type": "object"} if wanted.type == "json_object" else wanted.schema
        if schema is None:
            raise RequestError("text.format.schema", "is required")
        return only_constraint([Constraint("json_schema", schema, "text.format"), *filter(None, [other])])
