"""Turns text, token ids and conversations into requests for the engine.

Every request that generates is built and checked in `InputProcessor.make_requests`, and never changed later.
"""

from array import array
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, get_args

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from atomlike.errors import RequestError
from atomlike.frontend.batches import naming_prompt
from atomlike.frontend.chat_input import (
    ChatInput,
    chosen_tools,
    strict_tools,
    tool_parameters,
    types_for_parser,
)
from atomlike.frontend.request_size import check_batch_size, check_resume_size, check_transfer_size
from atomlike.frontend.token_masks import make_token_masks
from atomlike.frontend.tokenizer_bundle import TokenizerBundle
from atomlike.frontend.truncation import MAX_UNTRUNCATED, Truncation, find_truncation
from atomlike.frontend.validation import check_encodable, check_prompt, check_settings
from atomlike.protocol.engine_messages import EngineCoreRequest, Grammar
from atomlike.protocol.executor import WorkerInfo, context_length
from atomlike.protocol.sampling import SamplingParams
from atomlike.protocol.token_ids import count_ids, unpack_ids
from atomlike.protocol.token_masks import TokenMasks
from atomlike.text.formats import REASONING_TAGS, TOOL_FORMATS
from atomlike.text.frames import FRAMED_FORMATS
from atomlike.text.grammar import Constraint, ConstraintKind, build_grammar, only_constraint
from atomlike.text.parser import OutputSyntax, first_thinking_state
from atomlike.text.sandbox import OutOfTime
from atomlike.text.tokenizer import Tokenizer

TEMPLATE_CPU_SECONDS = 5.0
# These two are the inline budget: the most work that one request may do on the server's event loop.
_INLINE_CPU_SECONDS = 0.02
_INLINE_CHARACTERS = 16 << 10  # Tokenizing this many takes a few milliseconds.
_CHECK_CHARACTERS = 64  # Building and checking one request costs about as much as tokenizing this many.
_SLICE_CHARACTERS = 256 << 10
_PROMPT_TAIL_TOKENS = 32  # This many are enough to tell whether a prompt ends inside a thinking block.
_CONSTRAINT_KINDS = get_args(ConstraintKind)


class TextTooLong(RequestError):
    """A text is so far past its limit that it has not been tokenized."""


class InlineBudgetExceeded(Exception):
    """The work would stall an event loop. Repeat it elsewhere, with a processor that is not `inline`."""


class ProcessedRequest(Struct, frozen=True):
    """A checked request for the engine, and how to parse reasoning and tool calls out of its output."""

    request: EngineCoreRequest
    syntax: OutputSyntax | None = None  # If this is None, the output is plain text.
    data_parallel_rank: int | None = None  # If this is None, any replica may run it.
    starts_text: bool = False  # Whether the output is a text of its own, and does not continue the prompt's.


def replace_surrogates(text: str) -> str:
    """Replace each unpaired surrogate with U+FFFD, so that the text can be encoded as UTF-8."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


class InputProcessor:
    """Its methods raise `RequestError` for bad input. Their `field` argument is the name to blame."""

    def __init__(self, bundle: TokenizerBundle, info: WorkerInfo, *, inline: bool = False) -> None:
        """An `inline` processor runs on an event loop, and raises `InlineBudgetExceeded` for slow work."""
        self.tokenizer = bundle.tokenizer
        self.defaults = bundle.defaults
        self.info = info
        self._bundle = bundle
        self._inline = inline

    def require_tokenizer(self, field: str) -> Tokenizer:
        if self.tokenizer is None:
            raise RequestError(field, "needs a tokenizer, and --skip-tokenizer-init is set; use token ids")
        return self.tokenizer

    def check_inline_budget(self, characters: int) -> None:
        """Call this before work that costs about as much as tokenizing that many characters."""
        if self._inline and characters > _INLINE_CHARACTERS:
            raise InlineBudgetExceeded

    def pack(self, ids: Iterable[int] | bytes, field: str) -> bytes:
        """Return the ids as packed int32, after checking that they are in the vocabulary."""
        out_of_range = RequestError(field, f"token ids must be from 0 to {self.info.vocab_size - 1}")
        try:
            packed = ids if isinstance(ids, bytes) else array("i", ids).tobytes()
        except OverflowError:
            raise out_of_range from None
        except TypeError:
            raise RequestError(field, "must be a string or a list of token ids") from None
        # Read as unsigned, a negative id is too large, so one pass checks both ends of the range.
        if packed and np.frombuffer(packed, "<u4").max() >= self.info.vocab_size:
            raise out_of_range
        return packed

    def truncation(self, length: int | None, side: str | None) -> Truncation | None:
        """Check a request's `truncate_prompt_tokens` and `truncation_side`."""
        return find_truncation(length, side, context_length(self.info))

    def encode(
        self,
        text: str,
        field: str,
        *,
        add_special_tokens: bool = True,
        limit: int = 0,
        truncation: Truncation | None = None,
    ) -> bytes:
        """Tokenize a text into packed ids. A `limit` allows that many even if the context is shorter."""
        tokenizer = self.require_tokenizer(field)
        text = self._check_text(text, field, MAX_UNTRUNCATED if truncation else limit)
        packed = self.pack(tokenizer.encode(text, add_special_tokens=add_special_tokens), field)
        if truncation is None:
            return packed
        before, after = tokenizer.added_around if add_special_tokens else ([], [])
        return truncation.apply(packed, len(before), len(after))

    def encode_chat(
        self,
        conversation: ChatInput,
        *,
        add_special_tokens: bool = False,
        limit: int = 0,
        truncation: Truncation | None = None,
    ) -> bytes:
        """Render a conversation with the chat template, and tokenize it as `encode` does."""
        tokenizer = self.require_tokenizer("messages")
        template = self._bundle.template
        if template is None:
            raise RequestError("messages", "this model has no chat template; pass one with --chat-template")
        tool_parameters(conversation.tools)  # Refuse malformed tools before the template fails on them.
        try:
            text = template.render(
                conversation.messages,
                tools=conversation.tools,
                add_generation_prompt=conversation.add_generation_prompt,
                continue_final_message=conversation.continue_final_message,
                variables=self.defaults.template_variables(conversation.chat_template_kwargs or {}),
                cpu_seconds=_INLINE_CPU_SECONDS if self._inline else TEMPLATE_CPU_SECONDS,
            )
        except OutOfTime:
            if self._inline:
                raise InlineBudgetExceeded from None
            raise RequestError(
                "messages", f"the chat template ran for over {TEMPLATE_CPU_SECONDS:g} s"
            ) from None
        ids = template.encode(self._check_text(text, "messages", MAX_UNTRUNCATED if truncation else limit))
        before, after = tokenizer.added_around if add_special_tokens else ([], [])
        packed = self.pack([*before, *ids, *after] if add_special_tokens else ids, "messages")
        return truncation.apply(packed, len(before), len(after)) if truncation else packed

    def process_prompt(
        self,
        prompt: Any,
        params: SamplingParams | None,
        options: Mapping[str, Any],
        *,
        is_chat: bool = False,
        **request_fields: Any,
    ) -> ProcessedRequest:
        """Make the request for a call to `generate`. `request_fields` are passed to `make_requests`.

        If `is_chat`, the prompt is a conversation that the caller has rendered.
        """
        if unknown := options.keys() - _CONSTRAINT_KINDS:
            raise TypeError(f"unexpected keyword argument {unknown.pop()!r}")
        if isinstance(prompt, bytes | bytearray):
            raise RequestError("prompt", "must be a string or a list of token ids")
        params = params or self.defaults.params()
        if isinstance(prompt, str):
            packed = self.encode(prompt, "prompt", truncation=self._truncation_of(params))
        else:
            packed = self.pack(prompt, "prompt")
        conversation = ChatInput(messages=()) if is_chat else None
        return self.make_requests(
            [packed], params, constraint=_constraint(options), conversation=conversation, **request_fields
        )[0]

    def process_chat(
        self, messages: Any, params: SamplingParams | None, options: Mapping[str, Any], **request_fields: Any
    ) -> ProcessedRequest:
        """Make the request for a call to `chat`. `request_fields` are passed to `make_requests`."""
        chat_options = {name: value for name, value in options.items() if name not in _CONSTRAINT_KINDS}
        conversation = ChatInput(messages=messages, **chat_options)
        params = params or self.defaults.params()
        return self.make_requests(
            [self.encode_chat(conversation, truncation=self._truncation_of(params))],
            params,
            constraint=_constraint(options),
            conversation=conversation,
            **request_fields,
        )[0]

    def make_requests(
        self,
        prompts: Sequence[bytes],
        params: SamplingParams,
        *,
        constraint: Constraint | None = None,
        conversation: ChatInput | None = None,
        cache_salt: str | None = None,
        resume: list[list[int]] | None = None,
        kv_transfer_params: dict[str, Any] | None = None,
        default_max_tokens: int | None = None,
        data_parallel_rank: int | None = None,
    ) -> list[ProcessedRequest]:
        """Build and check a request for each packed prompt. One bad prompt refuses them all.

        If there is a `conversation`, it is what the only prompt was rendered from. `resume` lists, for each
        choice of each prompt, the tokens that another server has already sent. `default_max_tokens` applies
        if `params` has neither `max_tokens` nor `min_tokens`, to the prompts after which that many fit.
        """
        check_encodable("cache_salt", cache_salt, str | None)
        check_encodable("kv_transfer_params", kv_transfer_params, dict[str, Any] | None)
        if is_prefill_only(kv_transfer_params):
            # Prefill samples only the first token. Decode applies the limits and stop strings, and resumes.
            params, resume = (
                replace(params, max_tokens=1, min_tokens=min(params.min_tokens, 1), stop=()),
                None,
            )
        if len(prompts) > 1:
            kv_transfer_params = None  # A ticket covers one prompt, so decode computes a batch by itself.
        if resume and len(resume) != (num_choices := len(prompts) * params.n):
            raise RequestError(
                "resume_token_ids", f"needs a list of ids for each of the {num_choices} choices"
            )
        check_resume_size(resume or [], context_length(self.info))
        self.check_inline_budget(len(prompts) * (_CHECK_CHARACTERS + len(params.stop_token_ids)))
        if params.stop:
            self.require_tokenizer("stop")
        if truncation := self._truncation_of(params):
            prompts = [truncation.apply(prompt) for prompt in prompts]
        if token_masks := self._token_masks(params):
            params = replace(params, allowed_token_ids=None, bad_words=())
        syntax, calls = (
            self._syntax(prompts[0], conversation, constraint) if conversation else (OutputSyntax(), {})
        )
        grammar = self._grammar(syntax, constraint, calls)
        shortened = params
        if default_max_tokens is not None and params.max_tokens is None and not params.min_tokens:
            shortened = replace(params, max_tokens=default_max_tokens)
        room = context_length(self.info) - (default_max_tokens or 0)
        # A constraint spells out the whole answer, so under one even a leading space belongs to it.
        starts_text = bool(conversation and not conversation.continue_final_message and not constraint)
        batch = []
        for i, prompt in enumerate(prompts):
            own = shortened if count_ids(prompt) <= room else params
            if truncation and count_ids(prompt) + (own.max_tokens or 0) > context_length(self.info):
                own = replace(own, max_tokens=None)  # The answer is cut short too, as it is in vLLM.
            request = EngineCoreRequest(
                prompt=prompt,
                params=self.defaults.limited(own, context_length(self.info) - count_ids(prompt)),
                cache_salt=cache_salt or "",
                grammar=grammar,
                token_masks=token_masks,
                resume=resume[i * params.n : (i + 1) * params.n] if resume else None,
                kv_transfer_params=kv_transfer_params or None,
            )
            with naming_prompt(i, len(prompts)):
                check_prompt(request, self.info)
            if i == 0:
                check_settings(request, self.info)
                check_batch_size(request, len(prompts))
                check_transfer_size(request)
            parsed = None if syntax == OutputSyntax() else syntax
            batch.append(ProcessedRequest(request, parsed, data_parallel_rank, starts_text))
        return batch

    def _truncation_of(self, params: SamplingParams) -> Truncation | None:
        return self.truncation(params.truncate_prompt_tokens, params.truncation_side)

    def _token_masks(self, params: SamplingParams) -> TokenMasks | None:
        if params.allowed_token_ids is None and not params.bad_words:
            return None
        self.check_inline_budget(sum(4 * (len(word) + _CHECK_CHARACTERS) for word in params.bad_words))
        tokenizer = self.require_tokenizer("bad_words") if params.bad_words else None
        return make_token_masks(params, tokenizer, self.info.vocab_size)

    def _check_text(self, text: str, field: str, limit: int) -> str:
        """Return the text ready to be tokenized, unless it is far too long.

        Tokenizing takes many times the text's size in memory. So a very long text is first counted in
        slices, and is refused as soon as the count passes the limit.
        """
        self.check_inline_budget(len(text))
        text, limit = replace_surrogates(text), max(limit, self.info.max_model_len)
        if len(text) > max(_SLICE_CHARACTERS, 8 * limit):
            tokenizer, count = self.require_tokenizer(field), 0
            for start in range(0, len(text), _SLICE_CHARACTERS):
                # Cutting through a word may add a few tokens, which must not count against the text.
                count += len(tokenizer.encode(text[start : start + _SLICE_CHARACTERS])) - 4
                if count > limit:
                    raise TextTooLong(field, f"is longer than the maximum context length, {limit} tokens")
        return text

    def _grammar(
        self, syntax: OutputSyntax, constraint: Constraint | None, calls: dict[str, Any]
    ) -> Grammar | None:
        if not constraint and not calls:
            return None
        tokenizer = self.require_tokenizer(constraint.field if constraint else "tool_choice")
        grammar = build_grammar(tokenizer, syntax, constraint, calls, self.info.vocab_size)
        check_encodable(grammar.field, grammar, Grammar)
        return grammar

    def _syntax(
        self, prompt: bytes, conversation: ChatInput, constraint: Constraint | None
    ) -> tuple[OutputSyntax, dict[str, Any]]:
        """Return how to parse the output, and the parameters of the tools that a grammar must allow."""
        tools, forced = chosen_tools(conversation)
        if self.tokenizer is None and not tools:
            return OutputSyntax(), {}
        tokenizer, bundle = self.require_tokenizer("tools"), self._bundle
        if forced and constraint:
            raise RequestError(
                "tool_choice", f"cannot force a call while {constraint.field} binds the answer"
            )
        # A JSON schema would forbid the model's own syntax for calls, so the grammar allows them as JSON.
        by_grammar = forced or (constraint is not None and constraint.kind == "json_schema")
        tail = b"".join(map(tokenizer.token_bytes, unpack_ids(prompt)[-_PROMPT_TAIL_TOKENS:].tolist()))
        reasoning = bundle.reasoning_format if bundle.reasoning_format in REASONING_TAGS else "think"
        thinking = first_thinking_state(tail.decode(errors="ignore"), REASONING_TAGS[reasoning])
        frame = next(
            (name for name in (bundle.tool_format, bundle.reasoning_format) if name in FRAMED_FORMATS), None
        )
        if frame == "gpt_oss" and conversation.continue_final_message:
            frame = None  # The prompt already has the message's header, so all of the output is the answer.
        thinking = thinking if frame or bundle.reasoning_format else "off"
        syntax = OutputSyntax(thinking=thinking, reasoning_format=reasoning, frame=frame)
        if not tools:
            return syntax, {}
        calls = (message.get("tool_calls") for message in conversation.messages)
        named = isinstance(conversation.tool_choice, Mapping)
        # A model that never learnt to call tools does not know when to stop, and repeats its first call.
        untrained = by_grammar and bundle.template is not None and not bundle.template.shows_tools
        # Strict tools get a grammar of their own only if no other binds the answer, and calls are parsed.
        is_parsed = bundle.tool_format == frame if bundle.tool_format in FRAMED_FORMATS else not frame
        is_free = bundle.tool_format and is_parsed and not forced and not constraint
        strict = strict_tools(conversation) if is_free else set()
        is_nested = bundle.tool_format is not None and TOOL_FORMATS[bundle.tool_format].is_nested
        syntax = replace(
            syntax,
            tool_format=bundle.tool_format,
            tools=types_for_parser(tools, strict, nested=is_nested),
            bare_calls=by_grammar,
            one_call=named or untrained or not conversation.parallel_tool_calls,
            earlier_calls=sum(len(made) for made in calls if isinstance(made, list)),
        )
        return syntax, tools if by_grammar or strict else {}


def is_prefill_only(kv_transfer_params: Mapping[str, Any] | None) -> bool:
    """Whether a request asks only for its prefill, and for a ticket with which another server decodes."""
    return bool(kv_transfer_params and kv_transfer_params.get("do_remote_decode"))


def _constraint(options: Mapping[str, Any]) -> Constraint | None:
    return only_constraint([Constraint(kind, options.get(kind), kind) for kind in _CONSTRAINT_KINDS])
