"""Makes the engine's request, and gathers what the reply's writer needs."""

import time
from bisect import bisect_left

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from atomlike.errors import RequestError
from atomlike.frontend.chat_input import ChatInput
from atomlike.frontend.input_processor import InputProcessor, TextTooLong, is_prefill_only
from atomlike.protocol.executor import context_length
from atomlike.protocol.sampling import SamplingParams
from atomlike.protocol.token_ids import count_ids
from atomlike.server.prepared import PreparedRequest, make_batch, make_prepared, renaming_fields
from atomlike.server.prompts import find_prompts
from atomlike.server.reply import Json
from atomlike.server.routes.responses.history import chat_messages
from atomlike.server.routes.responses.request import ResponsesRequest, TextFormat, TextSettings
from atomlike.server.routes.responses.tools import CallTarget, Toolbox, is_left_out
from atomlike.text.lark_pattern import MAX_PATTERN_CHARACTERS
from atomlike.text.template_probe import thinking_switch

_ECHOED = (
    "instructions",
    "max_output_tokens",
    "max_tool_calls",
    "metadata",
    "parallel_tool_calls",
    "previous_response_id",
    "prompt_cache_key",
    "safety_identifier",
    "store",
    "tool_choice",
    "top_logprobs",
    "truncation",
    "user",
)


class ResponsesOptions(Struct, frozen=True):
    echo: dict[str, bytes]  # The JSON of each field of the reply that is known from the request.
    targets: dict[str, CallTarget]
    packs_reasoning: bool
    is_stored: bool


def prepare(inputs: InputProcessor, request: ResponsesRequest) -> PreparedRequest[ResponsesOptions]:
    request.refuse_unsupported()
    if request.resume_token_ids and any(request.resume_token_ids) and not request.stream:
        raise RequestError("resume_token_ids", "needs stream: a whole response cannot begin inside an item")
    toolbox = Toolbox()
    conversation = _conversation(request, toolbox)
    inputs.check_inline_budget(toolbox.num_grammars * MAX_PATTERN_CHARACTERS)

    def encode(conversation: ChatInput) -> bytes:
        truncation = request.prompt_truncation(inputs)
        if request.truncation == "auto" and truncation is None:
            return _encode_what_fits(inputs, conversation, request.max_output_tokens or 1)
        return inputs.encode_chat(conversation, truncation=truncation)

    with renaming_fields(request.field_names()):
        given = [conversation] if conversation.messages else []
        prompts, field = find_prompts(inputs, request, given, "input", encode)
    names = request.field_names() | {"prompt": field}
    batch = make_batch(
        inputs,
        request,
        prompts,
        request.sampling(),
        names,
        constraint=request.constraint(),
        conversation=replace(conversation, tools=toolbox.enforced(conversation.tools or ())),
    )
    echo = _echo(request, batch[0].request.params)
    options = ResponsesOptions(
        echo,
        toolbox.targets,
        "reasoning.encrypted_content" in request.include,
        is_stored=request.store and not is_prefill_only(request.kv_transfer_params),
    )
    # The last event of a stream repeats all of the output.
    return make_prepared(
        inputs, request, batch, names, options, echo_bytes=sum(map(len, echo.values())), cumulative=True
    )


def _conversation(request: ResponsesRequest, toolbox: Toolbox) -> ChatInput:
    toolbox.add(request.tools, "tools")
    messages = [{"role": "system", "content": request.instructions}] if request.instructions else []
    messages += chat_messages(request, toolbox)
    tools, tool_choice = toolbox.choose(request.tool_choice)
    variables: Json = {"verbosity": request.text.verbosity} if request.text and request.text.verbosity else {}
    if effort := request.reasoning and request.reasoning.effort:
        variables |= thinking_switch(False) if effort == "none" else {"reasoning_effort": effort}
    return ChatInput(
        messages=messages,
        tools=tools,
        tool_choice=tool_choice,
        parallel_tool_calls=request.parallel_tool_calls,
        chat_template_kwargs=variables | request.chat_template_kwargs,
    )


def _encode_what_fits(inputs: InputProcessor, conversation: ChatInput, num_output_tokens: int) -> bytes:
    """Leave out as few of the oldest turns as possible. System and developer messages are all kept."""
    messages, room = conversation.messages, context_length(inputs.info) - num_output_tokens

    def encode(start: int) -> bytes:
        kept = [each for each in messages[:start] if each["role"] in ("system", "developer")]
        shorter = replace(conversation, messages=[*kept, *messages[start:]])
        return inputs.encode_chat(shorter)

    def encode_if_it_fits(start: int) -> bytes | None:
        try:
            prompt = encode(start)
        except TextTooLong:
            return None
        return prompt if count_ids(prompt) <= room else None

    if (whole := encode_if_it_fits(0)) is not None:
        return whole
    # If not even the last turn fits, it is still encoded, and is refused as any long prompt is.
    starts = [i for i, message in enumerate(messages) if message["role"] == "user"] or [0]
    first = bisect_left(starts, True, hi=len(starts) - 1, key=lambda i: encode_if_it_fits(i) is not None)
    return encode(starts[first])


def _echo(request: ResponsesRequest, params: SamplingParams) -> dict[str, bytes]:
    text = request.text or TextSettings()
    fields = {name: getattr(request, name) for name in _ECHOED} | {
        "created_at": request.created_at or int(time.time()),
        "background": False,
        "service_tier": "default",
        "temperature": params.temperature,
        "top_p": params.top_p,
        "tools": [tool for tool in request.tools if not is_left_out(tool)],
        "text": replace(text, format=text.format or TextFormat("text")),
        "reasoning": {"effort": request.reasoning and request.reasoning.effort, "summary": None},
    }
    return {name: msgspec.json.encode(value) for name, value in fields.items()}
