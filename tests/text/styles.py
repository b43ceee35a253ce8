"""A chat template of each style, ready to render, and a model that writes in that style.

CHAT_TEMPLATES may name a folder of further templates, and CHAT_EXAMPLES sets how many examples each gets.
"""

import functools
import json
import os
import re
import tempfile
from pathlib import Path

from atomlike.frontend.input_processor import InputProcessor
from atomlike.frontend.tokenizer_bundle import TokenizerBundle
from atomlike.text.chat import ChatTemplate
from atomlike.text.encoders import supplied_template
from atomlike.text.formats import REASONING_TAGS, choose_reasoning_format, choose_tool_format
from tests.server.tools import worker_info
from tests.text import vocabularies

_FOLDERS = [Path(__file__).with_name("templates"), *map(Path, filter(None, [os.getenv("CHAT_TEMPLATES")]))]
SOURCES = {path.stem: path.read_text() for folder in _FOLDERS for path in sorted(folder.glob("*.jinja"))}
SOURCES |= {name: supplied_template(name) for name in ("encoding_dsv32", "encoding_dsv4")}
NUM_EXAMPLES = int(os.getenv("CHAT_EXAMPLES", "25"))
_MARKER = re.compile(r"<[|｜]/?[\w▁]+[|｜]>|\]<\]minimax\[>\[|\[/?[A-Z_]{4,}\]")


def call(name, arguments, call_id="call12345"):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


class Style:
    """A template, with a vocabulary in which its markers are special tokens."""

    def __init__(self, source):
        self.source = source
        special = sorted({"<s>", "</s>", *_MARKER.findall(source)})
        with tempfile.TemporaryDirectory() as folder:
            self.tokenizer = vocabularies.byte_level(Path(folder), special, bos_token="<s>", eos_token="</s>")
        self.template = ChatTemplate(self.tokenizer, source)
        self.tool_format = choose_tool_format("auto", source)
        self.reasoning_format = choose_reasoning_format("auto", source)
        bundle = TokenizerBundle(None, self.tokenizer, self.template, self.tool_format, self.reasoning_format)
        self.inputs = InputProcessor(bundle, worker_info(vocab_size=self.tokenizer.size))

    def prompt(self, messages, **options):
        return self.tokenizer.decode(self.template.encode(self.template.render(messages, **options)))

    def write(self, prompt, reasoning, text, calls):
        """Return what a model would write after `prompt`, and the reasoning and text that found a place."""
        if self.tool_format == "gpt_oss":
            return _channels(reasoning, text, calls), reasoning, text
        if self.tool_format == "kimi_k3":
            return _elements(reasoning, text, calls), reasoning, text
        tags = REASONING_TAGS[self.reasoning_format or "think"]
        opener, closer = tags.begin, tags.end
        if prompt.rstrip().endswith(opener):
            thought = reasoning + closer
        elif reasoning and closer in self.source and not prompt.rstrip().endswith(closer):
            thought = opener + reasoning + closer
        else:
            thought, reasoning = closer * (tags.lone_end and not prompt.endswith(closer)), ""
        written = self._write_calls(calls) if calls else ""
        if text and written.startswith(
            ("{", "[{", *(f"[{name}(" for name, _ in calls))
        ):  # A bare call after text needs Llama's marker.
            written = "<|python_tag|>" + written
        return thought + text + written, reasoning, text

    def _write_calls(self, calls):
        """A model writes calls as its template does, so they are cut out of a rendered turn."""
        listed = [{"name": name, "arguments": arguments} for name, arguments in calls]
        if "tool_calls" not in self.source:
            if self.tool_format == "granite":
                return "<|tool_call|>" + json.dumps(listed)
            if self.tool_format == "phi4_mini_json":
                return f"<|tool_call|>{json.dumps(listed)}<|/tool_call|>"
            if self.tool_format == "pythonic":
                return "\n".join(map(json.dumps, listed))
            return "".join(f"<tool_call>{json.dumps(one)}</tool_call>" for one in listed)
        if self.tool_format == "llama3_json" and len(calls) > 1:
            return "; ".join(self._write_calls([one]) for one in calls)
        before, after = self._turn(say("assistant", "W0a")).split("W0a")
        turn = self._turn(say("assistant", "", tool_calls=[call(*one) for one in calls]))
        assert turn.startswith(before) and turn.endswith(after), turn
        return turn.removeprefix(before).removesuffix(after)

    def _turn(self, message):
        return self.template.render([say("user", "?"), message], add_generation_prompt=False)


def _channels(reasoning, text, calls):
    messages = [f"<|channel|>analysis<|message|>{reasoning}"] if reasoning else []
    if text or not calls:
        messages.append(f"<|channel|>{'commentary' if calls else 'final'}<|message|>{text}")
    for name, arguments in calls:
        messages.append(f"<|channel|>commentary to=functions.{name} json<|message|>{json.dumps(arguments)}")
    return "<|end|><|start|>assistant".join(messages)


def _elements(reasoning, text, calls):
    def element(tag, body, attributes=""):
        return f"<|open|>{tag}{attributes}<|sep|>{body}<|close|>{tag}<|sep|>"

    def argument(key, value):
        kind, body = ("string", value) if isinstance(value, str) else ("object", json.dumps(value))
        return element("argument", body, f' key="{key}" type="{kind}"')

    made = "".join(
        element("call", "".join(map(argument, arguments, arguments.values())), f' tool="{name}"')
        for name, arguments in calls
    )
    return f"{reasoning}<|close|>think<|sep|>{element('response', text)}{made and element('tools', made)}"


@functools.cache
def style(name):
    return Style(SOURCES[name])
