"""Finds out which conversations a chat template can show whole, by rendering a sample of each kind."""

import functools
import json
import re
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

ChatMessage = dict[str, Any]
# This takes messages, and variables such as `tools`. It returns "" if the template fails on them.
Render = Callable[[list[ChatMessage], Mapping[str, Any]], str]

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")

_ID = "123456789"  # Mistral's templates require a call id of nine characters.
_PROBE = re.compile(r"PROBE\d*")
_FUNCTION = {"name": "PROBE0", "description": "", "parameters": {"type": "object", "properties": {}}}
_TOOLS = [{"type": "function", "function": {**_FUNCTION, "name": "f"}}]


def text_parts(texts: list[str]) -> list[dict[str, str]]:
    return [{"type": "text", "text": text} for text in texts]


def thinking_switch(on: bool, kind: str | None = None) -> dict[str, Any]:
    """Qwen's and GLM's templates read the first variable, and DeepSeek's and Kimi's read the second.

    `kind` is the type in a request's `thinking`. Only MiniMax-M3's template can leave it to the model.
    """
    return {"enable_thinking": on, "thinking": on} | ({"thinking_mode": kind} if kind == "adaptive" else {})


class TemplateCapabilities:
    """What a template can do. Each question is answered when a conversation first raises it, and only once.

    A sample is shown if the template renders it, and every word like PROBE1 in it is in the result.
    """

    def __init__(self, render: Render, *, with_tools: bool) -> None:
        self._render = render
        self._tools = _TOOLS if with_tools else None
        self.shows = functools.cache(self._shows)
        self.reads_parts = functools.cache(self._reads_parts)
        self.efforts = functools.cache(self._efforts)

    def _text(self, messages: list[ChatMessage], **variables: Any) -> str:
        tools = self._tools or ([] if self.needs_tool_list else None)
        return self._render(messages, {"tools": tools, **thinking_switch(True), **variables})

    def _whole(self, messages: list[ChatMessage]) -> bool:
        text = self._text(messages)
        return bool(text) and all(word in text for word in _PROBE.findall(json.dumps(messages)))

    def _say(self, role: str, text: str = "?", **fields: Any) -> ChatMessage:
        return {"role": role, "content": text_parts([text]) if self.needs_parts else text, **fields}

    def _call(self, *values: str, text: str = "", arguments: Any = None, name: str = "f") -> ChatMessage:
        """Make a turn with a call for each value, in the form that the template reads."""
        if not self.calls:
            return self._say("assistant", text or "?")
        calls = []
        for value in values or ("?",):
            usual = json.dumps({"key": value}) if self.string_arguments else {"key": value}
            function = {"name": name, "arguments": arguments or usual}
            calls.append({"id": _ID, "type": "function", "function": function})
        message = self._say("assistant", text, tool_calls=calls)
        return message | {"content": None} if self.null_beside_calls and not text else message

    def _shows(self, sample: str) -> bool:
        return self._whole(self._sample(sample))

    def _sample(self, sample: str) -> list[ChatMessage]:
        """`sample` names the turns. Each is a role, or is "call", "calls", "text+call" or "empty"."""
        messages = []
        for i, kind in enumerate(sample.split()):
            word = f"PROBE{i}0"
            if kind == "call":
                messages.append(self._call(word))
            elif kind == "calls":
                messages.append(self._call(word, f"PROBE{i}1"))
            elif kind == "text+call":
                messages.append(self._call(word, text=f"PROBE{i}1"))
            elif kind == "empty":
                messages.append(self._say("assistant", ""))
            else:
                messages.append(self._say(kind, word, **({"tool_call_id": _ID} if kind == "tool" else {})))
        return messages

    def _reads_parts(self, role: str, beside_calls: bool = False) -> bool:
        """Whether the content of such a turn may be a list of text parts."""
        messages = self._sample({"assistant": "user", "tool": "user call"}.get(role, ""))
        message = self._call() if beside_calls else self._say(role, tool_call_id=_ID)
        messages.append(message | {"content": text_parts(["PROBE", "PART"])})
        after = [self._say("user")] if role == "system" else []
        return re.search(r"PROBE\s*PART", self._text(messages + after)) is not None

    @cached_property
    def needs_tool_list(self) -> bool:
        """Whether `tools` must be a list even if there are none."""
        question = [{"role": "user", "content": "?"}]
        return not self._render(question, {"tools": None}) and bool(self._render(question, {"tools": []}))

    @cached_property
    def needs_parts(self) -> bool:
        """Whether all content must be a list of text parts."""
        as_string, as_parts = (
            "PROBE" in self._text([{"role": "user", "content": content}])
            for content in ("PROBE", text_parts(["PROBE"]))
        )
        return as_parts and not as_string

    @cached_property
    def _call_form(self) -> tuple[Any, str | None] | None:
        """The first arguments and content with which a call is shown."""
        for content in ("", None):
            for arguments in ({"key": "PROBE"}, '{"key": "PROBE"}'):
                call = {"id": _ID, "type": "function", "function": {"name": "f", "arguments": arguments}}
                message = {"role": "assistant", "content": content, "tool_calls": [call]}
                text = self._text([self._say("user"), message])
                if "PROBE" in text and "{'key'" not in text:  # The second is a dict printed as Python.
                    return arguments, content
        return None

    @property
    def calls(self) -> bool:
        return self._call_form is not None

    @property
    def string_arguments(self) -> bool:
        return self._call_form is not None and isinstance(self._call_form[0], str)

    @property
    def null_beside_calls(self) -> bool:
        """Whether calls are shown only if the content is null, and not if it is empty."""
        return self._call_form is not None and self._call_form[1] is None

    @cached_property
    def cut_arguments(self) -> bool:
        return self._whole([self._say("user"), self._call(arguments='{"key": "PROBE')])

    @cached_property
    def list_arguments(self) -> bool:
        return self._whole([self._say("user"), self._call(arguments=["PROBE"])])

    def _takes_id(self, call_id: Any) -> bool:
        """Whether a call and its result may have this id, or if it is None, have none."""
        messages = self._sample("user call tool" if self.shows("user call tool") else "user call")
        holders = [(call, "id") for call in messages[1].get("tool_calls", ())]
        for holder, key in holders + [(result, "tool_call_id") for result in messages[2:]]:
            del holder[key]
            holder.update({} if call_id is None else {key: call_id})
        return self._whole(messages)

    @cached_property
    def any_id(self) -> bool:
        return self._takes_id("t-1")

    @cached_property
    def no_id(self) -> bool:
        return self._takes_id(None)

    @cached_property
    def call_opening(self) -> str:
        """The markup from the end of the generation prompt to a call's name, or "" if there is none."""
        question = self._say("user")
        prompt = self._text([question], add_generation_prompt=True)
        before, name, _ = self._text([question, self._call(name="PROBE")]).partition("PROBE")
        opening = before[len(prompt) :] if name and before.startswith(prompt) else ""
        return opening if opening.startswith(("<", "[")) else ""

    @cached_property
    def reasoning_beside_text_and_call(self) -> bool:
        """Whether a turn may have all three. The template may still leave the reasoning out."""
        reasoning = {"reasoning_content": "?", "thinking": "?"}
        return self._whole([self._say("user"), self._call("PROBE1", text="PROBE2") | reasoning])

    @cached_property
    def reasoning_as_part(self) -> bool:
        """Whether reasoning is shown only if it is a part of the content."""
        question, answer = self._say("user"), self._say("assistant", "PROBE1")
        as_field = answer | {"reasoning_content": "PROBE2", "thinking": "PROBE2"}
        as_part = answer | {"content": [{"type": "thinking", "thinking": "PROBE2"}, *text_parts(["PROBE1"])]}
        text = self._text([question, as_part])
        is_read = "PROBE1" in text and "PROBE2" in text and not re.search("PROBE2['\"]", text)
        return is_read and not self._whole([question, as_field])

    @cached_property
    def end_of_thinking_in_answer(self) -> bool:
        """Whether an answer that has its reasoning in a field of its own may mention </think>."""
        answer = self._say("assistant", "PROBE1</think>PROBE2", reasoning_content="?")
        return self._whole([self._say("user"), answer, self._say("user")])

    @cached_property
    def moves_system_up(self) -> bool:
        """Whether a later system message is shown at the top, which changes the prefix of earlier turns."""
        text = self._text(self._sample("user assistant system user"))
        return 0 <= text.find("PROBE20") < text.find("PROBE10")

    @cached_property
    def user_in_tool_loop(self) -> bool:
        """Whether a user's turn may follow a tool result, and leaves the turns before it as they were."""
        messages = self._sample("user call tool user")
        messages[1] |= {"reasoning_content": "?", "thinking": "?"}
        before = self._text(messages[:3]).partition("PROBE20")[0]
        return self.shows("user call tool user") and self._text(messages).startswith(before)

    @cached_property
    def untyped_tools(self) -> bool:
        """Whether a tool that lacks `"type": "function"` is shown, if any is."""
        typed, untyped = (
            "PROBE0" in self._text([self._say("user")], tools=[{**kind, "function": _FUNCTION}])
            for kind in ({"type": "function"}, {})
        )
        return untyped or not typed

    @cached_property
    def tools_are_shown(self) -> bool:
        return "PROBE0" in self._text(
            [self._say("user")], tools=[{"type": "function", "function": _FUNCTION}]
        )

    @cached_property
    def reads_thinking_mode(self) -> bool:
        """Whether `thinking_mode` turns thinking on and off, as it does in MiniMax-M3's template."""
        on, off = (
            self._text([self._say("user")], thinking_mode=mode, add_generation_prompt=True)
            for mode in ("enabled", "disabled")
        )
        return bool(on and off) and on != off

    def _efforts(self, variable: str) -> list[str]:
        """The levels of effort that the template takes in this variable. There are none if it ignores it."""
        texts = {level: self._text([self._say("user")], **{variable: level}) for level in EFFORTS}
        return [level for level, text in texts.items() if text] if len(set(texts.values())) > 1 else []
