"""Text, ids and conversations, made into jobs for the engine."""

from array import array
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from atomlike import hub
from atomlike.config import EngineConfig
from atomlike.errors import RequestError
from atomlike.models.loader.checkpoint import read_config
from atomlike.models.registry import read_spec
from atomlike.protocol.engine_messages import EngineCoreRequest
from atomlike.protocol.sampling import SamplingParams
from atomlike.protocol.token_ids import unpack_ids
from atomlike.text.chat import ChatTemplate, load_template
from atomlike.text.formats import choose_reasoning_format, choose_tool_format
from atomlike.text.frames import FRAMES
from atomlike.text.grammar import Constraint, build_grammar
from atomlike.text.parser import Layout, first_thinking_state
from atomlike.text.sandbox import OutOfTime
from atomlike.text.tokenizer import Tokenizer, load_tokenizer

MAX_TOOLS = 512
TEMPLATE_CPU_SECONDS = 5.0
_INLINE_CPU_SECONDS = 0.02
_INLINE_CHARACTERS = 16 << 10  # a few milliseconds of tokenizing
_SLICE = 256 << 10


class InlineBudgetExceeded(Exception):
    """This work would hold up an event loop; repeat it elsewhere, with a prompter that is not hasty."""


class ProcessedRequest(Struct, frozen=True):
    request: EngineCoreRequest
    layout: Layout | None = None  # None: the output is not parsed


class ChatInput(Struct, frozen=True, kw_only=True):
    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Mapping[str, Any]] | None = None
    tool_choice: str | Mapping[str, Any] | None = None
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: Mapping[str, Any] | None = None


def replace_surrogates(text: str) -> str:
    """Half a surrogate pair becomes U+FFFD."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


class InputProcessor:
    vocab_size: int  # these two come from the engine, once it is up
    max_model_len: int

    def __init__(
        self,
        config: EngineConfig,
        tool_call_parser: str = "auto",
        reasoning_parser: str = "auto",
        *,
        inline: bool = False,
    ) -> None:
        """A `hasty` prompter raises TooSlow in place of any long piece of work."""
        self.tokenizer: Tokenizer | None = None
        self.template: ChatTemplate | None = None
        self.folder: Path | None = None
        self._inline = inline
        if not config.skip_tokenizer_init:
            folder = self.folder = hub.locate(config.model)
            read_spec(read_config(config))  # an unsupported model is worse news than its missing tokenizer
            self.tokenizer = load_tokenizer(folder, trust_remote_code=config.trust_remote_code)
            self.template = load_template(folder, self.tokenizer, config.chat_template)
        evidence = (
            self.template.source if self.template else "",
            " ".join(self.tokenizer.added if self.tokenizer else ()),
        )
        self.tool_format = choose_tool_format(tool_call_parser, *evidence)
        self.reasoning_format = choose_reasoning_format(reasoning_parser, *evidence)

    def require_tokenizer(self, field: str) -> Tokenizer:
        if self.tokenizer is None:
            raise RequestError(field, "needs a tokenizer, and --skip-tokenizer-init is set; use token ids")
        return self.tokenizer

    def check_inline_budget(self, characters: int) -> None:
        if self._inline and characters > _INLINE_CHARACTERS:
            raise InlineBudgetExceeded

    def pack(self, ids: Iterable[int] | bytes, field: str) -> bytes:
        """Checked ids, as little-endian int32."""
        out_of_range = RequestError(field, f"token ids must be from 0 to {self.vocab_size - 1}")
        try:
            packed = ids if isinstance(ids, bytes) else array("i", ids).tobytes()
        except OverflowError:
            raise out_of_range from None
        except TypeError:
            raise RequestError(field, "must be a string or a list of token ids") from None
        if packed and np.frombuffer(packed, "<u4").max() >= self.vocab_size:
            raise out_of_range
        return packed

    def encode(self, text: str, field: str, *, add_special_tokens: bool = True, limit: int = 0) -> bytes:
        tokenizer = self.require_tokenizer(field)
        text = self._screened(text, field, limit)
        return self.pack(tokenizer.encode(text, add_special_tokens=add_special_tokens), field)

    def encode_chat(self, conversation: ChatInput, *, limit: int = 0) -> bytes:
        self.require_tokenizer("messages")
        if self.template is None:
            raise RequestError("messages", "this model has no chat template; pass one with --chat-template")
        _tool_parameters(conversation.tools)
        try:
            text = self.template.render(
                conversation.messages,
                tools=conversation.tools,
                add_generation_prompt=conversation.add_generation_prompt,
                continue_final_message=conversation.continue_final_message,
                variables=conversation.chat_template_kwargs,
                cpu_seconds=_INLINE_CPU_SECONDS if self._inline else TEMPLATE_CPU_SECONDS,
            )
        except OutOfTime:
            if self._inline:
                raise InlineBudgetExceeded from None
            raise RequestError(
                "messages", f"the chat template ran for over {TEMPLATE_CPU_SECONDS:g} s"
            ) from None
        return self.pack(self.template.encode(self._screened(text, "messages", limit)), "messages")

    def _screened(self, text: str, field: str, limit: int) -> str:
        """Tokenizing takes many times the text's size in memory, so a hopeless text is refused by slices."""
        self.check_inline_budget(len(text))
        text, limit = replace_surrogates(text), max(limit, self.max_model_len)
        if len(text) > max(_SLICE, 8 * limit):
            tokenizer, count = self.require_tokenizer(field), 0
            for start in range(0, len(text), _SLICE):
                count += len(tokenizer.encode(text[start : start + _SLICE])) - 4  # a cut may add a few
                if count > limit:
                    raise RequestError(field, f"is longer than the maximum context length, {limit} tokens")
        return text

    def processed(
        self,
        prompt: bytes,
        params: SamplingParams,
        constraint: Constraint | None = None,
        conversation: ChatInput | None = None,
    ) -> ProcessedRequest:
        """`prompt` is packed ids: those of `conversation`, if there is one."""
        if params.stop:
            self.require_tokenizer("stop")
        layout, calls = self._layout(prompt, conversation, constraint) if conversation else (Layout(), {})
        grammar = None
        if constraint or calls:
            tokenizer = self.require_tokenizer(constraint.field if constraint else "tool_choice")
            grammar = build_grammar(tokenizer, layout, constraint, calls)
        request = EngineCoreRequest(prompt=prompt, params=params, grammar=grammar)
        return ProcessedRequest(request, None if layout == Layout() else layout)

    def _layout(
        self, prompt: bytes, conversation: ChatInput, constraint: Constraint | None
    ) -> tuple[Layout, dict[str, Any]]:
        """How to read the output, and the parameters of the tools that a grammar has to offer."""
        tools, forced = _chosen_tools(conversation)
        if self.tokenizer is None and not tools:
            return Layout(), {}
        tokenizer = self.require_tokenizer("tools")
        if forced and constraint:
            raise RequestError(
                "tool_choice", f"cannot force a call while {constraint.field} binds the answer"
            )
        # A JSON answer leaves no room for the model's own way to call, so the grammar offers another.
        by_grammar = forced or (constraint is not None and constraint.kind == "json_schema")
        prompt_end = b"".join(map(tokenizer.token_bytes, unpack_ids(prompt[-128:]).tolist()))
        thinking = first_thinking_state(prompt_end.decode(errors="ignore"))
        frame = next((name for name in (self.tool_format, self.reasoning_format) if name in FRAMES), None)
        if frame == "gpt_oss" and conversation.continue_final_message:
            frame = None  # the prompt has written the header, and the rest is the answer
        layout = Layout(thinking=thinking if frame or self.reasoning_format else "off", frame=frame)
        if not tools:
            return layout, {}
        calls = (message.get("tool_calls") for message in conversation.messages)
        named = isinstance(conversation.tool_choice, Mapping)
        # A model that never learnt to call tools does not know when to stop, and repeats its first call.
        untrained = by_grammar and self.template is not None and not self.template.shows_tools
        layout = replace(
            layout,
            tool_format=self.tool_format,
            tools={name: _string_parameters(parameters) for name, parameters in tools.items()},
            bare_calls=by_grammar,
            one_call=named or untrained or not conversation.parallel_tool_calls,
            earlier_calls=sum(len(made) for made in calls if isinstance(made, list)),
        )
        return layout, tools if by_grammar else {}


def _tool_parameters(tools: Sequence[Mapping[str, Any]] | None) -> dict[str, Any]:
    if len(tools or ()) > MAX_TOOLS:
        raise RequestError("tools", f"has more than {MAX_TOOLS} entries")
    found = {}
    for i, tool in enumerate(tools or ()):
        function = tool.get("function") if isinstance(tool, Mapping) else None
        if not isinstance(function, Mapping) or tool.get("type", "function") != "function":
            raise RequestError(f"tools[{i}]", 'must be {"type": "function", "function": {...}}')
        name, parameters = function.get("name"), function.get("parameters") or {}
        if not isinstance(name, str) or not name or name in found:
            raise RequestError(f"tools[{i}].function.name", "must be a name that no other tool has")
        if not isinstance(parameters, Mapping):
            raise RequestError(f"tools[{i}].function.parameters", "must be a JSON schema")
        found[name] = parameters
    return found


def _chosen_tools(conversation: ChatInput) -> tuple[dict[str, Any], bool]:
    """The tools that may be called, and whether one has to be."""
    tools, choice = _tool_parameters(conversation.tools), conversation.tool_choice
    if choice in (None, "auto", "none"):
        return ({} if choice == "none" else tools), False
    if choice == "required":
        if not tools:
            raise RequestError("tool_choice", "requires a call, but there are no tools")
        return tools, True
    function = choice.get("function") if isinstance(choice, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else None
    if not isinstance(name, str):
        raise RequestError("tool_choice", 'must be "auto", "none", "required" or a named function')
    if name not in tools:
        raise RequestError("tool_choice", f"names {name!r}, which is not among the tools")
    return {name: tools[name]}, True


def _string_parameters(parameters: Mapping[str, Any]) -> list[str]:
    def takes_string(schema: Any) -> bool:
        if not isinstance(schema, Mapping):
            return False
        kind, options = schema.get("type"), schema.get("anyOf")
        listed = isinstance(kind, list) and "string" in kind
        return kind == "string" or listed or (isinstance(options, list) and any(map(takes_string, options)))

    properties = parameters.get("properties")
    return (
        [name for name, schema in properties.items() if takes_string(schema)]
        if isinstance(properties, Mapping)
        else []
    )
