"""Turns a conversation into prompt ids, through the checkpoint's chat template.

A marker is a control token such as <|im_start|>. Markers that appear in a user's or a tool's text are encoded
as plain text, so that such text cannot forge a turn of the conversation.
"""

import json
import logging
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import jinja2

from atomlike import hub
from atomlike.errors import ConfigError, RequestError
from atomlike.text.sandbox import OutOfTime, compile_template, render_with_limit
from atomlike.text.template_probe import ChatMessage, TemplateCapabilities, probe_template, text_parts
from atomlike.text.tokenizer import Tokenizer, tokenizer_settings

_TRUSTED_ROLES = ("system", "developer", "assistant")
_ROLES = (*_TRUSTED_ROLES, "user", "tool", "function", "ipython")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # Templates disagree on the name.
_RESERVED = ("messages", "tools", "chat_template", "add_generation_prompt", "self")
_TURN_MARKER = re.compile(r"<[|｜].*[|｜]>")  # DeepSeek's turn markers are not flagged as special.
_PROBE_SECONDS = 0.1

# These are random, so that no request can contain one. _CUT goes inside a marker that must be encoded as
# plain text, and _END shows where the prompt stops under `continue_final_message`.
_CUT, _END = secrets.token_hex(12), secrets.token_hex(12)

logger = logging.getLogger(__name__)


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, source: str, tools_source: str | None = None) -> None:
        """`tools_source` is a second template that some checkpoints have for requests with tools."""
        self.source = source + (tools_source or "")
        self._tokenizer = tokenizer
        self.shows_tools = self._mentions("tools")
        self._warned = False
        self._plain = _compile(source) if source else tokenizer.own_chat_renderer
        self._with_tools = _compile(tools_source) if tools_source else self._plain
        markers = [
            text
            for text, token in tokenizer.added.items()
            if len(text) > 1
            and (token in tokenizer.special_ids or (_TURN_MARKER.fullmatch(text) and self._mentions(text)))
        ]
        self._markers = re.compile("|".join(map(re.escape, sorted(markers, key=len, reverse=True))) or "(?!)")

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        variables: Mapping[str, Any] | None = None,
        cpu_seconds: float = 5.0,
    ) -> str:
        """Render the prompt for `encode`. Raises OutOfTime if that takes more than `cpu_seconds`."""
        if isinstance(messages, str | Mapping) or not messages:
            raise RequestError("messages", "must be a list with at least one message")
        for name in variables or ():
            if name in _RESERVED or name in self._tokenizer.named:
                raise RequestError("chat_template_kwargs", f"{name!r} cannot be set by a request")
        adapted = [self._adapt_message(message, f"messages[{i}]") for i, message in enumerate(messages)]
        if continue_final_message:
            adapted[-1]["content"] = self._content([*_texts(adapted[-1]["content"], "messages"), _END], "")
        if tools and not self.shows_tools and not self._warned:
            self._warned = True
            logger.warning("the chat template does not show tools to the model; see --chat-template")
        add_prompt = add_generation_prompt and not continue_final_message
        try:
            text = self._run(adapted, tools, add_prompt, variables or {}, cpu_seconds)
        except OutOfTime:
            raise
        except Exception as error:  # A template can raise any exception.
            reason = str(error).replace(_CUT, "")[:500].encode(errors="replace").decode()
            raise RequestError("messages", f"the chat template rejects this conversation: {reason}") from None
        if continue_final_message and _END not in text:
            raise RequestError("continue_final_message", "the chat template does not show the final message")
        return text.partition(_END)[0]

    def encode(self, rendered: str) -> list[int]:
        """Encode what `render` returned. This adds no BOS, because the template writes one if needed."""
        first, *rest = rendered.split(_CUT)
        ids = self._tokenizer.encode(first)
        for piece in rest:
            ids += self._tokenizer.encode_tail(piece)
        return ids

    def _run(
        self,
        messages: list[ChatMessage],
        tools: Any,
        add_generation_prompt: bool,
        variables: Mapping[str, Any],
        cpu_seconds: float,
    ) -> str:
        render = self._with_tools if tools else self._plain
        assert render is not None
        given = {"messages": messages, "tools": tools or None, "add_generation_prompt": add_generation_prompt}
        return render_with_limit(
            cpu_seconds, render, {**self._tokenizer.named, "documents": None, **variables, **given}
        )

    @cached_property
    def _capabilities(self) -> TemplateCapabilities:
        def attempt(messages: list[ChatMessage], tools: Any) -> str:
            try:
                return self._run(messages, tools, False, {}, _PROBE_SECONDS)
            except Exception:
                return ""

        return probe_template(attempt)

    def _mentions(self, word: str) -> bool:
        return word in self.source or not self.source

    def _adapt_message(self, given: Mapping[str, Any], field: str) -> ChatMessage:
        """Check one message, and convert it to the form that this template reads."""
        if not isinstance(given, Mapping) or given.get("role") not in _ROLES:
            raise RequestError(f"{field}.role", f"must be one of {', '.join(_ROLES)}")
        message, capabilities = (
            {key: value for key, value in given.items() if value is not None},
            self._capabilities,
        )
        if message["role"] == "developer" and not re.search("['\"]developer['\"]", self.source):
            message["role"] = "system"
        elif message["role"] == "tool" and capabilities.drops_results:
            message["role"] = "user"
        if "content" not in message and message["role"] != "assistant":
            raise RequestError(f"{field}.content", "is missing")
        texts = _texts(message.get("content"), f"{field}.content")
        if calls := self._calls(message.pop("tool_calls", []), f"{field}.tool_calls"):
            message["tool_calls"] = calls
            if "content" not in message and not capabilities.shows_calls:
                texts = [json.dumps(call["function"], ensure_ascii=False) for call in calls]
        if reasoning := next((message[key] for key in _REASONING_KEYS if key in message), None):
            message |= {"reasoning_content": reasoning, "thinking": reasoning}
        # Text parts stay separate only if the template reads parts, and only if together they spell no
        # marker.
        as_parts = (
            isinstance(message.get("content"), list) and message["role"] in capabilities.roles_with_parts
        )
        if message["role"] not in _TRUSTED_ROLES:
            message = {key: self._escape_markers(v) if key != "content" else v for key, v in message.items()}
            if self._markers.search(whole := "".join(texts)):
                texts = [self._escape_markers(whole if as_parts else "\n".join(texts))]
        if calls and capabilities.null_beside_calls and not any(texts):
            return message | {"content": None}
        return message | {"content": text_parts(texts) if as_parts else self._content(texts, "\n")}

    def _content(self, texts: list[str], separator: str) -> str | list[dict[str, str]]:
        text = separator.join(texts)
        return text_parts([text]) if self._capabilities.needs_parts else text

    def _calls(self, calls: Any, field: str) -> list[dict[str, Any]]:
        adapted = []
        for call in calls if isinstance(calls, list | tuple) else [{}]:
            function = call.get("function") if isinstance(call, Mapping) else None
            if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
                raise RequestError(field, "must be a list of calls, each with a function that has a name")
            arguments = function.get("arguments") or {}
            if isinstance(arguments, str) and not self._capabilities.string_arguments:
                arguments = _parsed(arguments)
            elif not isinstance(arguments, str) and self._capabilities.string_arguments:
                arguments = json.dumps(arguments, ensure_ascii=False)
            adapted.append({**call, "function": {**function, "arguments": arguments}})
        return adapted

    def _escape_markers(self, value: Any) -> Any:
        """Put _CUT in each marker before its first letter, where a tokenizer splits plain text anyway."""

        def cut(marker: re.Match[str]) -> str:
            at = next((i for i, char in enumerate(marker[0]) if i and char.isalnum()), 1)
            return marker[0][:at] + _CUT + marker[0][at:]

        while isinstance(value, str) and self._markers.search(value):  # One marker may overlap another.
            before, value = value, _CUT.join(self._markers.sub(cut, piece) for piece in value.split(_CUT))
            if value == before:
                break
        return value


def _texts(content: Any, field: str) -> list[str]:
    if content is None or isinstance(content, str):
        return [content or ""]
    if not isinstance(content, list):
        raise RequestError(field, "must be a string or a list of text parts")
    texts = []
    for part in content:
        kind = part.get("type", "text") if isinstance(part, Mapping) else None
        if kind not in ("text", "refusal"):
            raise RequestError(
                field, f"a part of type {kind!r} is not supported: this server reads text only"
            )
        if not isinstance(part.get(kind), str):
            raise RequestError(field, f"a {kind} part needs a string under {kind!r}")
        texts.append(part[kind])
    return texts


def _parsed(arguments: str) -> Any:
    """Agents send back calls that were cut short, so text that is not JSON is kept as it is."""
    try:
        return json.loads(arguments)
    except (ValueError, RecursionError):
        return arguments


def _compile(source: str) -> Callable[..., str]:
    try:
        return compile_template(source)
    except jinja2.TemplateSyntaxError as error:
        raise ConfigError(f"the chat template is not valid Jinja: line {error.lineno}: {error}") from None


def load_template(folder: Path, tokenizer: Tokenizer, override: str | None = None) -> ChatTemplate | None:
    """`override` is a template, or a file that holds one. None if the checkpoint has no template."""
    if override is not None:
        is_text = "{{" in override or "{%" in override
        return ChatTemplate(tokenizer, override if is_text else _read(Path(override).expanduser()))
    if (folder / "chat_template.jinja").is_file():
        for_tools = folder / "additional_chat_templates" / "tool_use.jinja"
        source = _read(folder / "chat_template.jinja")
        return ChatTemplate(tokenizer, source, _read(for_tools) if for_tools.is_file() else None)
    found = tokenizer_settings(folder).get("chat_template")
    if not found and (folder / "chat_template.json").is_file():
        found = hub.read_json(folder / "chat_template.json").get("chat_template")
    if isinstance(found, list) and found:
        by_name = {entry.get("name"): entry.get("template", "") for entry in found}
        return ChatTemplate(
            tokenizer, by_name.get("default") or found[0]["template"], by_name.get("tool_use")
        )
    return ChatTemplate(tokenizer, found or "") if found or tokenizer.own_chat_renderer else None


def _read(path: Path) -> str:
    try:
        source = path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read the chat template {path}: {error}") from None
    if not source.strip():
        raise ConfigError(f"the chat template {path} is empty")
    return source
