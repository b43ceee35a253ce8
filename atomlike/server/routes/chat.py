"""/v1/chat/completions, OpenAI's route for conversations."""

from typing import Any, Literal

import orjson

from atomlike.errors import RequestError
from atomlike.frontend.chat_input import ChatInput
from atomlike.frontend.input_processor import InputProcessor
from atomlike.frontend.outputs import ToolCall, Update, fold
from atomlike.server.fields import OpenAIRequest
from atomlike.server.json_list import JsonList
from atomlike.server.prepared import PreparedRequest, make_batch, make_prepared
from atomlike.server.prompts import find_prompts
from atomlike.server.reply import Json
from atomlike.server.routes.openai_writer import OpenAIOptions, OpenAIWriter


class ChatRequest(OpenAIRequest, kw_only=True):
    messages: list[dict[str, Any]] = []
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: int = 0
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    chat_template_kwargs: dict[str, Any] = {}
    documents: list[dict[str, Any]] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    echo: bool = False
    add_special_tokens: bool = False

    def conversation(self) -> ChatInput:
        variables: Json = {"documents": self.documents} if self.documents else {}
        if self.reasoning_effort == "none":
            variables |= thinking_switch(False)
        elif self.reasoning_effort:
            variables["reasoning_effort"] = self.reasoning_effort
        return ChatInput(
            messages=self.messages,
            tools=self.tools,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            chat_template_kwargs=variables | self.chat_template_kwargs,
        )


def thinking_switch(on: bool) -> Json:
    """Qwen's and GLM's templates read the first variable, and DeepSeek's and Kimi's read the second."""
    return {"enable_thinking": on, "thinking": on}


def prepare(inputs: InputProcessor, request: ChatRequest) -> PreparedRequest[OpenAIOptions]:
    if request.top_logprobs and not request.logprobs:
        raise RequestError("top_logprobs", "needs logprobs to be true")
    if request.echo or request.add_special_tokens:
        raise RequestError("echo" if request.echo else "add_special_tokens", "works on /v1/completions only")
    conversation = request.conversation()
    given = [conversation] if request.messages else []
    prompts, field = find_prompts(inputs, request, given, "messages", inputs.encode_chat)
    sampling = request.sampling() | {"logprobs": request.top_logprobs if request.logprobs else None}
    names = {"prompt": field, "logprobs": "top_logprobs", **request.field_names()}
    batch = make_batch(
        inputs, request, prompts, sampling, names, constraint=request.constraint(), conversation=conversation
    )
    return make_prepared(inputs, request, batch, names, OpenAIOptions(request.include_usage()))


class ChatWriter(OpenAIWriter[OpenAIOptions]):
    id_prefix = "chatcmpl-"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def choice(self, update: Update, *, first: bool) -> Json:
        content, reasoning, calls = fold(update, self.syntax)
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
