"""/v1/chat/completions, OpenAI's route for conversations."""

from functools import partial
from typing import Any, Literal

import orjson
from msgspec import Struct
from msgspec.structs import replace

from atomlike.errors import RequestError
from atomlike.frontend.chat_input import ChatInput
from atomlike.frontend.input_processor import InputProcessor, ProcessedRequest
from atomlike.frontend.output_budget import check_output_size
from atomlike.frontend.outputs import ToolCall, Update, fold
from atomlike.protocol.token_ids import unpack_ids
from atomlike.server.fields import ChoicesRequest, ReasoningEffort
from atomlike.server.json_list import JsonList
from atomlike.server.prepared import PreparedRequest, make_batch, make_prepared
from atomlike.server.prompts import find_prompts
from atomlike.server.reply import Json
from atomlike.server.routes.openai_writer import (
    SIZE_ADVICE,
    OpenAIOptions,
    OpenAIWriter,
    prompt_logprobs_bytes,
    shared_options,
)
from atomlike.text.template_probe import thinking_switch


class ThinkingSettings(Struct):
    """SGLang and several hosted APIs take this object, as `thinking` or as `reasoning`."""

    type: str | None = None  # Any but "disabled" turns thinking on, such as "adaptive" or "auto".
    enabled: bool | None = None
    effort: ReasoningEffort | None = None


class ChatRequest(ChoicesRequest, kw_only=True):
    messages: list[dict[str, Any]] = []
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: int = 0
    reasoning_effort: ReasoningEffort | None = None
    thinking: ThinkingSettings | bool | None = None
    reasoning: ThinkingSettings | bool | None = None
    include_reasoning: bool = True
    separate_reasoning: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    documents: list[dict[str, Any]] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    echo: bool = False
    add_special_tokens: bool = False
    return_prompt_text: bool = False
    input_ids: list[int] | None = None  # This is SGLang's name for `prompt_token_ids`.

    def conversation(self) -> ChatInput:
        variables: Json = {"documents": self.documents} if self.documents else {}
        effort = self.reasoning_effort
        for given in (self.reasoning, self.thinking):
            settings = given if isinstance(given, ThinkingSettings) else ThinkingSettings(enabled=given)
            effort = settings.effort or effort
            if (is_on := settings.type != "disabled" if settings.type else settings.enabled) is not None:
                variables |= thinking_switch(is_on, settings.type)
        if effort == "none":
            variables |= thinking_switch(False)
        elif effort:
            variables["reasoning_effort"] = effort
        return ChatInput(
            messages=self.messages,
            tools=self.tools,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            chat_template_kwargs=variables | self.chat_template_kwargs,
        )


class ChatReplyOptions(OpenAIOptions, frozen=True, kw_only=True):
    echo: str  # Each choice's content starts with this.
    include_reasoning: bool
    prompt_text: str | None


def prepare(inputs: InputProcessor, request: ChatRequest) -> PreparedRequest[ChatReplyOptions]:
    if request.top_logprobs and not request.logprobs:
        raise RequestError("top_logprobs", "needs logprobs to be true")
    if request.input_ids is not None:
        if request.prompt_token_ids not in (None, request.input_ids):
            raise RequestError("input_ids", "disagrees with prompt_token_ids")
        request.prompt_token_ids = request.input_ids
    conversation = request.conversation()
    given = [conversation] if request.messages else []
    encode = partial(
        inputs.encode_chat,
        add_special_tokens=request.add_special_tokens,
        truncation=request.prompt_truncation(inputs),
    )
    prompts, field = find_prompts(inputs, request, given, "messages", encode)
    logprobs, prompt_logprobs = request.top_logprobs if request.logprobs else None, request.prompt_logprobs
    if request.echo and prompt_logprobs is None:
        prompt_logprobs = logprobs
    sampling = request.sampling() | {"logprobs": logprobs, "prompt_logprobs": prompt_logprobs}
    names = {"prompt": field, "logprobs": "top_logprobs", **request.field_names()}
    batch = make_batch(
        inputs, request, prompts, sampling, names, constraint=request.constraint(), conversation=conversation
    )
    if not request.separate_reasoning:
        batch = [_with_reasoning_as_content(batch[0])]
    options = ChatReplyOptions(
        echo=_echo(request) if request.echo else "",
        include_reasoning=request.include_reasoning,
        prompt_text=_prompt_text(inputs, prompts[0]) if request.return_prompt_text else None,
        **shared_options(request, prompt_logprobs),
    )
    nbytes = prompt_logprobs_bytes("prompt_logprobs", batch, prompt_logprobs, 1)
    if options.echo:
        nbytes += 2 * batch[0].request.params.n * len(orjson.dumps(options.echo))
        check_output_size("echo", nbytes, SIZE_ADVICE)
    return make_prepared(
        inputs, request, batch, names, options, echo_bytes=nbytes, prompt_ids_in_choices=True
    )


def _with_reasoning_as_content(processed: ProcessedRequest) -> ProcessedRequest:
    if processed.syntax is None:
        return processed
    if processed.syntax.frame:
        raise RequestError("separate_reasoning", "must be true for this model, whose answer is inside markup")
    return replace(processed, syntax=replace(processed.syntax, thinking="off"))


def _echo(request: ChatRequest) -> str:
    """Return the text of the last message, if the reply goes on in that message's role."""
    last = request.messages[-1] if request.messages else {}
    starts_a_turn = request.add_generation_prompt and not request.continue_final_message
    if starts_a_turn and last.get("role") != "assistant":
        return ""
    content = last.get("content")
    parts = content if isinstance(content, list) else [content]
    texts = (part.get("text") if isinstance(part, dict) else part for part in parts)
    return "\n".join(text for text in texts if isinstance(text, str))


def _prompt_text(inputs: InputProcessor, prompt: bytes) -> str:
    """The ids are decoded, because a decode server gets them and does not render the conversation."""
    inputs.check_inline_budget(len(prompt))
    return inputs.require_tokenizer("return_prompt_text").decode(unpack_ids(prompt).tolist())


class ChatWriter(OpenAIWriter[ChatReplyOptions]):
    id_prefix = "chatcmpl-"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def about_prompt(self, first: Update) -> Json:
        text = {} if self.options.prompt_text is None else {"prompt_text": self.options.prompt_text}
        return super().about_prompt(first) | self.prompt_logprobs(first) | text

    def choice(self, update: Update, *, first: bool) -> Json:
        content, reasoning, calls = fold(update, self.syntax)
        if first:
            content = self.options.echo + content
        if reasoning and not self.options.include_reasoning:
            reasoning = ""
        stream = self.prepared.stream
        message: Json = {"role": "assistant"} if first else {}
        if not stream:
            message["content"] = content or (None if calls else "")
        elif first or content or not (calls or reasoning):
            # With `content` in every first chunk, a client joins the same message however fast it reads.
            message["content"] = content
        if reasoning:
            message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = [_call(call, stream) for call in calls]
        choice: Json = {
            "index": update.index,
            "delta" if stream else "message": message,
            "logprobs": None if self.params.logprobs is None else {"content": self._logprobs(update)},
            "finish_reason": update.finish_reason,
        }
        if self.prepared.return_token_ids:
            choice["token_ids"] = update.token_ids
        return choice

    def _logprobs(self, update: Update) -> orjson.Fragment:
        # Tokens that are being replayed have no logprobs, because another server sent those.
        return JsonList(map(self.token_logprobs, update.token_ids, update.logprobs or ())).fragment()


def _call(call: ToolCall, stream: bool) -> Json:
    if call.name is None:
        return {"index": call.index, "function": {"arguments": call.arguments}}
    whole = {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
    return {"index": call.index, **whole} if stream else whole
