"""Turns a conversation into prompt ids, through the checkpoint's chat template.

A marker is a control token such as <|im_start|>. Markers that appear in a user's or a tool's text are encoded
as plain text, so that such text cannot forge a turn of the conversation.
"""

import contextlib
import json
import logging
import re
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from atomlike import hub
from atomlike.errors import ConfigError, RequestError
from atomlike.text.encoders import template_for_encoder
from atomlike.text.formats import TOOL_FORMATS, choose_tool_format
from atomlike.text.history import fit_history
from atomlike.text.sandbox import OutOfTime, compile_template, time_limit
from atomlike.text.template_probe import EFFORTS, ChatMessage, TemplateCapabilities, text_parts
from atomlike.text.tokenizer import Tokenizer, tokenizer_settings
from atomlike.text.tool_definitions import Tools, simpler_tools
from atomlike.text.turns import SYSTEM_ROLES, Turn, read_turns

_TRUSTED_ROLES = (*SYSTEM_ROLES, "assistant")
_RESERVED = ("messages", "tools", "chat_template", "add_generation_prompt", "self")
_TURN_MARKER = re.compile(r"<[|｜].*[|｜]>")  # DeepSeek's turn markers are not flagged as special.
_PROBE_SECONDS = 0.2

# These are random, so that no request can contain one. _CUT goes inside a marker that must be encoded as
# plain text, and _END shows where the prompt stops under `continue_final_message`. _TEXT goes on both sides
# of a turn's number, before the name of its first call, if its text has to be put in after rendering.
_CUT, _END, _TEXT = (secrets.token_hex(12) for _ in range(3))

# With these, a conversation is reduced to questions and answers in turn, which every template can show.
_PLAINEST = TemplateCapabilities(lambda messages, variables: "", with_tools=False)

logger = logging.getLogger(__name__)


class ChatTemplate:
    def __init__(
        self,
        tokenizer: Tokenizer,
        source: str,
        tools_source: str | None = None,
        tool_call_parser: str = "auto",
    ) -> None:
        """`tools_source` is a second template that some checkpoints have for requests with tools."""
        self.source = source + (tools_source or "")
        self._tokenizer = tokenizer
        self._knows_developer = re.search("['\"]developer['\"]", self.source) is not None
        self._warned = self._is_too_slow_to_probe = False
        self._plain = _compile(source) if source else tokenizer.own_chat_renderer
        self._with_tools = _compile(tools_source) if tools_source else self._plain
        # A template may treat a conversation differently if there are tools.
        self._capabilities = [TemplateCapabilities(self._probe, with_tools=flag) for flag in (False, True)]
        self._tools_prompt = self._find_tools_prompt(tool_call_parser)
        self.shows_tools = self._mentions("tools") or bool(self._tools_prompt)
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
        tools: Tools | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        variables: Mapping[str, Any] | None = None,
        cpu_seconds: float = 5.0,
    ) -> str:
        """Render the prompt for `encode`. Raises OutOfTime if that takes more than `cpu_seconds`."""
        for name in variables or ():
            if name in _RESERVED or name in self._tokenizer.named:
                raise RequestError("chat_template_kwargs", f"{name!r} cannot be set by a request")
        if tools and not self.shows_tools and not self._warned:
            self._warned = True
            logger.warning("the chat template does not show tools to the model; see --chat-template")
        can = self._capabilities[bool(tools)]
        variables = _with_thinking_mode(_with_effort(variables or {}, can), can)
        variables["add_generation_prompt"] = add_generation_prompt and not continue_final_message
        refusals = []
        with time_limit(cpu_seconds):
            for turns, shown_tools in self._forms(messages, tools, can):
                given = self._messages(turns, can, continue_final_message)
                try:
                    text = self._run(given, {**variables, "tools": shown_tools})
                except OutOfTime:
                    raise
                except Exception as error:  # A template can raise any exception.
                    refusals.append(str(error).replace(_CUT, "")[:500].encode(errors="replace").decode())
                    continue
                if continue_final_message and _END not in text:
                    raise RequestError(
                        "continue_final_message", "the chat template does not show the final message"
                    )
                return _with_text_before_calls(text, turns, can).partition(_END)[0]
        raise RequestError("messages", f"the chat template rejects this conversation: {refusals[0]}")

    def encode(self, rendered: str) -> list[int]:
        """Encode what `render` returned. This adds no BOS, because the template writes one if needed."""
        first, *rest = rendered.split(_CUT)
        ids = self._tokenizer.encode(first)
        for piece in rest:
            ids += self._tokenizer.encode_tail(piece)
        return ids

    def _find_tools_prompt(self, tool_call_parser: str) -> str:
        """The text that tells the model of the tools, if its format has one and the template does not."""
        prompt = TOOL_FORMATS[choose_tool_format(tool_call_parser, self.source) or "hermes"].tools_prompt
        return prompt if prompt and not self._capabilities[True].tools_are_shown else ""

    def _forms(
        self, messages: Any, tools: Tools | None, can: TemplateCapabilities
    ) -> Iterator[tuple[list[Turn], Tools | None]]:
        """Yield the turns and tools to render, and then plainer ones for as long as the template fails.

        Samples foretell how a template treats a conversation's shape, but not how it treats each text.
        """
        turns = self._read(messages, tools, can)
        if can.shows("user"):  # Otherwise it needs more than the samples have, such as a certain variable.
            turns = fit_history(turns, can, self._knows_developer)
        if not tools:
            tools = [] if can.needs_tool_list else None
        elif any("type" not in tool for tool in tools) and not can.untyped_tools:
            tools = [{"type": "function", **tool} for tool in tools]
        yield turns, tools
        if tools and not self._takes(tools, can):
            tools = next((form for form in simpler_tools(tools) if self._takes(form, can)), tools)
            yield turns, tools
        yield _without_markup(turns), tools
        yield _without_markup(fit_history(self._read(messages, tools, can), _PLAINEST, False)), tools

    def _read(self, messages: Any, tools: Tools | None, can: TemplateCapabilities) -> list[Turn]:
        """Check the messages, and defuse the markers in those that are not trusted."""
        turns = read_turns(messages)
        for turn in turns:
            if turn.role not in _TRUSTED_ROLES:
                # Parts stay separate only if together they spell no marker.
                if self._markers.search(whole := "".join(turn.texts)):
                    is_joined = turn.as_parts and can.reads_parts(turn.role)
                    turn.texts = [self._escape_markers(whole if is_joined else turn.text)]
                turn.reasoning = self._escape_markers(turn.reasoning)
            elif turn.reasoning and "</think>" in turn.text and not can.end_of_thinking_in_answer:
                turn.texts = [text.replace("</think>", f"</{_CUT}think>") for text in turn.texts]
        if tools and self._tools_prompt:
            _add_tools_prompt(turns, self._tools_prompt, tools)
        return turns

    def _messages(
        self, turns: list[Turn], can: TemplateCapabilities, is_continued: bool
    ) -> list[ChatMessage]:
        """Convert the turns to the form that this template reads."""
        messages = []
        for i, turn in enumerate(turns):
            message = {**turn.fields, "role": turn.role, "content": None}
            if turn.role not in _TRUSTED_ROLES:
                message = {key: self._escape_markers(value) for key, value in message.items()}
            if turn.calls:
                first, *others = turn.calls
                if turn.text_before_calls:
                    name = f"{_TEXT}{i}{_TEXT}{first['function']['name']}"
                    first = {**first, "function": {**first["function"], "name": name}}
                message["tool_calls"] = [first, *others]
            if turn.reasoning:  # Templates disagree on the name.
                message |= dict.fromkeys(("reasoning_content", "thinking", "reasoning"), turn.reasoning)
            message["content"] = _content(turn, can, _END if is_continued and turn is turns[-1] else "")
            messages.append(message)
        return messages

    def _run(self, messages: list[ChatMessage], variables: Mapping[str, Any]) -> str:
        render = self._with_tools if variables["tools"] else self._plain
        assert render is not None
        defaults = {**self._tokenizer.named, "documents": None, "add_generation_prompt": False}
        return render(**{**defaults, **variables, "messages": messages})

    def _try(self, messages: list[ChatMessage], variables: Mapping[str, Any]) -> str:
        """Return "" if the template fails."""
        try:
            return self._run(messages, variables)
        except OutOfTime:
            raise
        except Exception:
            return ""

    def _takes(self, tools: Tools, can: TemplateCapabilities) -> bool:
        return bool(self._try(self._messages([Turn("user", ["?"])], can, False), {"tools": tools}))

    def _probe(self, messages: list[ChatMessage], variables: Mapping[str, Any]) -> str:
        """The answer is kept, so a sample that meets a pause of the garbage collector gets a second try."""
        for _ in range(0 if self._is_too_slow_to_probe else 2):
            with contextlib.suppress(OutOfTime), time_limit(_PROBE_SECONDS):
                return self._try(messages, variables)
        self._is_too_slow_to_probe = True
        return ""

    def _mentions(self, word: str) -> bool:
        return word in self.source or not self.source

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


def _add_tools_prompt(turns: list[Turn], prompt: str, tools: Tools) -> None:
    if turns[0].role not in SYSTEM_ROLES:
        turns.insert(0, Turn("system", ["You are a helpful assistant."]))
    functions = json.dumps([tool["function"] for tool in tools], ensure_ascii=False, default=str)
    turns[0].texts, turns[0].as_parts = [turns[0].text + prompt.replace("$tools", functions)], False


def _content(turn: Turn, can: TemplateCapabilities, ending: str) -> str | list[dict[str, str]] | None:
    texts = turn.texts
    if turn.role == "assistant" and not (ending or any(texts)):
        if turn.calls and can.null_beside_calls:
            return None
        needs_text = not (turn.calls or can.shows("user empty user")) and can.shows("user assistant user")
        texts = [" " if needs_text else ""]
    as_parts = turn.as_parts and any(turn.texts) and can.reads_parts(turn.role, bool(turn.calls))
    if ending or not as_parts:
        texts, as_parts = [("" if as_parts else "\n").join(texts) + ending], can.needs_parts
    if turn.reasoning and turn.role == "assistant" and can.reasoning_as_part:
        return [{"type": "thinking", "thinking": turn.reasoning}, *text_parts(texts)]
    return text_parts(texts) if as_parts else texts[0]


def _with_text_before_calls(prompt: str, turns: list[Turn], can: TemplateCapabilities) -> str:
    if not any(turn.text_before_calls for turn in turns):
        return prompt
    pieces = prompt.split(_TEXT)
    for i in range(1, len(pieces), 2):
        text, pieces[i] = turns[int(pieces[i])].text_before_calls, ""
        if pieces[i - 1].endswith(can.call_opening):
            pieces[i - 1] = pieces[i - 1].removesuffix(can.call_opening) + text + can.call_opening
    return "".join(pieces)


def _without_markup(turns: list[Turn]) -> list[Turn]:
    """Defuse the markers in the assistant's text too, as a template may refuse to find its own there."""
    for turn in turns:
        if turn.role == "assistant":
            turn.reasoning, *turn.texts = (
                text.replace("<|", f"<|{_CUT}") for text in (turn.reasoning, *turn.texts)
            )
    return turns


def _with_effort(variables: Mapping[str, Any], can: TemplateCapabilities) -> dict[str, Any]:
    """Give `reasoning_effort` the name that the template reads, and the nearest level that it takes."""
    fitted, wanted = dict(variables), variables.get("reasoning_effort")
    if wanted in EFFORTS:
        for name in ("reasoning_effort", "thinking_effort"):
            if (levels := can.efforts(name)) and variables.get(name, wanted) == wanted:
                # Of two levels that are equally near, the higher comes first.
                fitted[name] = min(
                    reversed(levels), key=lambda level: abs(EFFORTS.index(level) - EFFORTS.index(wanted))
                )
    return fitted


def _with_thinking_mode(variables: dict[str, Any], can: TemplateCapabilities) -> dict[str, Any]:
    is_on = variables.get("enable_thinking", variables.get("thinking"))
    if isinstance(is_on, bool) and can.reads_thinking_mode:
        # A request that asks for adaptive thinking and also turns thinking off gets none.
        return (
            {"thinking_mode": "enabled", **variables} if is_on else {**variables, "thinking_mode": "disabled"}
        )
    return variables


def _compile(source: str) -> Callable[..., str]:
    try:
        return compile_template(source)
    except jinja2.TemplateSyntaxError as error:
        raise ConfigError(f"the chat template is not valid Jinja: line {error.lineno}: {error}") from None


def load_template(
    folder: Path, tokenizer: Tokenizer, override: str | None = None, tool_call_parser: str = "auto"
) -> ChatTemplate | None:
    """`override` is a template, or a file that holds one. None if the checkpoint has no template."""
    source, tools_source = _find_sources(folder, tokenizer, override)
    return None if source is None else ChatTemplate(tokenizer, source, tools_source, tool_call_parser)


def _find_sources(folder: Path, tokenizer: Tokenizer, override: str | None) -> tuple[str | None, str | None]:
    """The template, which is "" if the tokenizer renders chats itself, and any second one for tools."""
    if override is not None:
        is_text = "{{" in override or "{%" in override
        return override if is_text else _read(Path(override).expanduser()), None
    if (folder / "chat_template.jinja").is_file():
        for_tools = folder / "additional_chat_templates" / "tool_use.jinja"
        return _read(folder / "chat_template.jinja"), _read(for_tools) if for_tools.is_file() else None
    found = tokenizer_settings(folder).get("chat_template")
    if not found and (folder / "chat_template.json").is_file():
        found = hub.read_json(folder / "chat_template.json").get("chat_template")
    if isinstance(found, list) and found:
        by_name = {entry.get("name"): entry.get("template", "") for entry in found}
        return by_name.get("default") or found[0]["template"], by_name.get("tool_use")
    if found or tokenizer.own_chat_renderer:
        return found or "", None
    return template_for_encoder(folder, tokenizer.added), None


def _read(path: Path) -> str:
    try:
        source = path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read the chat template {path}: {error}") from None
    if not source.strip():
        raise ConfigError(f"the chat template {path} is empty")
    return source
