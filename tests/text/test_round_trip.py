"""On each style of template, nothing is lost from what a client sends or from what the model has written.

To check other templates too: CHAT_TEMPLATES=FOLDER CHAT_EXAMPLES=1000 pytest tests/text/test_round_trip.py
"""

import contextlib
import itertools
import json
import re
from types import SimpleNamespace

import jiter
import orjson
import pytest
from hypothesis import HealthCheck, Phase, given, note, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from atomlike.frontend.outputs import Update, merge
from atomlike.protocol.token_ids import unpack_ids
from atomlike.server.routes import ROUTES
from atomlike.text import chat
from atomlike.text.parser import Parser
from tests.server.tools import prepare_body
from tests.text.styles import NUM_EXAMPLES, SOURCES, call, say, style

CHAT, MESSAGES = "/v1/chat/completions", "/v1/messages"
NOISE = ["", " ", "\n\n", '"', "\\", "é🙂", "{", "]", "<b>", "{{ x }}", "\\n", "'", "&", ", "]
ITEMS = {"type": "array", "items": {"type": ["object", "null"]}}
SCHEMA = {
    "type": "object",
    "properties": {"text": {"type": "string"}, "count": {"type": "integer"}, "items": ITEMS},
}
NAMES = ("look_up", "note")
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "", "parameters": SCHEMA}}
    for name in NAMES
]
WITH_A_TOOLS_PROMPT = [
    name
    for name, source in SOURCES.items()
    if "<start_of_turn>" in source or ("<|end|>" in source and "tool_calls" not in source)
]
WORD = re.compile(r"W\d+[az]")

each_style = pytest.mark.parametrize("name", SOURCES)
examples = settings(
    max_examples=NUM_EXAMPLES,
    deadline=None,
    derandomize=True,
    database=None,
    phases=[Phase.generate],  # Shrinking a seed gives no simpler example.
    suppress_health_check=list(HealthCheck),
)


@pytest.fixture(autouse=True)
def no_last_resort(monkeypatch):
    """The last resort accepts anything, but writes calls as plain text. No test here may need it."""
    monkeypatch.setattr(chat, "_without_markup", lambda turns: pytest.fail(f"the template refused {turns}"))


class Writer:
    """Draws texts, each of which starts and ends with a word that is nowhere else."""

    def __init__(self, random):
        self.random = random
        self._numbers = itertools.count()

    def text(self):
        number = next(self._numbers)
        return f"W{number}a{''.join(self.random.choices(NOISE, k=self.random.randrange(4)))}W{number}z"

    def maybe_text(self):
        return self.text() if self.random.random() < 0.6 else ""

    def arguments(self):
        values = {
            "text": self.text(),
            "count": 7000 + next(self._numbers),
            "items": [{"k": self.text()}, None],
        }
        return {key: values[key] for key in self.random.sample(list(values), self.random.randrange(4))}

    def calls(self):
        count = self.random.choice([0, 0, 1, 1, 2, 3])
        return [(self.random.choice(NAMES), self.arguments()) for _ in range(count)]


def leaves(value):
    if isinstance(value, dict | list):
        return [
            leaf for part in (value.values() if isinstance(value, dict) else value) for leaf in leaves(part)
        ]
    return [str(value)] if value else []


def assert_shown(texts, prompt):
    """A template may quote a text as JSON or Python does, and arguments cut short are quoted already."""
    for text in texts:
        once = json.dumps(text, ensure_ascii=False)[1:-1]
        forms = text, once, json.dumps(once, ensure_ascii=False)[1:-1], repr(text)[1:-1]
        assert any(form in prompt for form in forms), f"{text!r} is not in {prompt[-1500:]!r}"


def any_history(writer):
    """Return messages in any order, and the texts in them that a prompt must show."""
    random, messages, texts, open_ids = writer.random, [], [], []
    for _ in range(random.randint(1, 8)):
        role = random.choice(["system", "developer", "function", *["user", "assistant", "tool"] * 3])
        if open_ids and random.random() < 0.7:
            role = "tool"
        parts = [writer.maybe_text() for _ in range(random.choice([1, 1, 1, 2]))]
        message = say(role, parts[0] if len(parts) == 1 else [{"type": "text", "text": t} for t in parts])
        texts += parts
        if role == "assistant":
            open_ids = []
            if reasoning := writer.maybe_text():
                message["reasoning_content"] = reasoning
            for name, arguments in writer.calls():
                written = json.dumps(arguments, ensure_ascii=False)
                form = random.choice(["object", "text", "text", "cut", "list", "word"])
                if form == "cut":
                    arguments = written[: random.randint(1, len(written) - 1)]
                    texts += WORD.findall(arguments)
                elif form == "word":
                    texts.append(arguments := writer.text())
                else:
                    texts += leaves(arguments)
                    arguments = {"object": arguments, "text": written, "list": f"[{written}]"}[form]
                number = len(texts) * 10 + len(open_ids)
                open_ids.append(
                    random.choice([f"t{number}", f"{number:09}", f"toolu_{number:024}", "", None])
                )
                message.setdefault("tool_calls", []).append(call(name, arguments, open_ids[-1]))
            if not any(parts) and random.random() < 0.5:
                message["content"] = None
        elif role == "tool":
            message["tool_call_id"] = open_ids.pop(random.randrange(len(open_ids))) if open_ids else "lost"
        messages.append(message)
    return messages, texts


@each_style
@examples
@given(random=st.randoms(use_true_random=True), tools=st.sampled_from([None, TOOLS]))
def test_any_history_is_accepted_and_shown(name, random, tools):
    messages, texts = any_history(Writer(random))
    before = json.dumps(messages)
    note(before)
    prompt = style(name).prompt(messages, tools=tools)
    assert_shown(texts, prompt)
    assert json.dumps(messages) == before
    if not tools:
        made = [one["function"]["name"] for message in messages for one in message.get("tool_calls", ())]
        assert all(prompt.count(tool) >= made.count(tool) for tool in NAMES)


def clean_history(writer):
    """Return messages as `transformers` wants them, mostly but not always in the usual order."""
    random = writer.random
    messages = [say("system", writer.text())] if random.random() < 0.5 else []
    for _ in range(random.randint(1, 6)):
        usual = "assistant" if messages and messages[-1]["role"] in ("user", "tool") else "user"
        role = usual if random.random() < 0.8 else random.choice(["system", "user", "assistant"])
        calls = writer.calls() if role == "assistant" else []
        messages.append(say(role, writer.maybe_text() if calls else writer.text()))
        if role == "assistant" and (reasoning := writer.maybe_text()):
            messages[-1] |= {"reasoning_content": reasoning, "thinking": reasoning}
        if calls:
            ids = [f"{len(messages):05}{i:04}" for i in range(len(calls))]
            messages[-1]["tool_calls"] = [
                call(name, arguments | {"text": writer.text()}, call_id)
                for (name, arguments), call_id in zip(calls, ids, strict=True)
            ]
            messages += [say("tool", writer.text(), tool_call_id=call_id) for call_id in ids]
    return messages


@each_style
def test_what_a_template_shows_whole_keeps_the_ids_that_transformers_gives(name):
    from transformers.utils.chat_template_utils import render_jinja_template

    subject, compared = style(name), []

    @examples
    @given(random=st.randoms(use_true_random=True), tools=st.sampled_from([None, TOOLS]))
    def compare(random, tools):
        messages, theirs = clean_history(Writer(random)), None
        ours = subject.template.render(messages, tools=tools)
        if tools and name in WITH_A_TOOLS_PROMPT:
            return
        with contextlib.suppress(Exception):  # The template refuses it.
            [theirs], _ = render_jinja_template(
                [messages],
                tools=tools,
                chat_template=subject.source,
                add_generation_prompt=True,
                **subject.tokenizer.named,
            )
        if theirs and set(WORD.findall(ours)) <= set(WORD.findall(theirs)):
            compared.append(messages)
            assert ours == theirs
            assert subject.template.encode(ours) == subject.tokenizer.encode(theirs)

    compare()
    print(f"{name}: {len(compared)} compared")
    assert compared


def parsed(prepared, chunks, finish_reason):
    """Return an update for each chunk of a model's output."""
    parser, updates, num_calls = Parser(prepared.batch[0].syntax), [], 0
    for i, chunk in enumerate(chunks, 1):
        ending = finish_reason if i == len(chunks) else None
        pieces = parser.push(chunk, last=bool(ending), finished=ending == "stop")
        updates.append(Update(0, [], chunk, ending, pieces=pieces, calls_before=num_calls))
        num_calls += sum(piece.kind == "call" for piece in pieces)
    return updates


def writer_for(subject, path, prepared):
    counts = SimpleNamespace(cached_tokens=0, completion_tokens=0, kv_transfer_params=None)
    return ROUTES[path].writer(prepared, [counts], subject.tokenizer, "tiny")


def whole_message(subject, path, prepared, updates):
    whole = orjson.loads(orjson.dumps(writer_for(subject, path, prepared).whole([merge(updates)])))
    return whole["choices"][0]["message"] if path == CHAT else say("assistant", whole["content"])


def streamed_message(subject, path, prepared, updates):
    """Join a stream's events as a client does."""
    stream = b"".join(map(writer_for(subject, path, replace(prepared, stream=True)).chunk, updates))
    events = [json.loads(line[6:]) for line in stream.splitlines() if line.startswith(b"data: ")]
    if path == CHAT:
        message = say("assistant", "", reasoning_content="", tool_calls=[])
        for delta in (event["choices"][0]["delta"] for event in events):
            for key in ("content", "reasoning_content"):
                message[key] += delta.get(key) or ""
            for part in delta.get("tool_calls", ()):
                if "id" in part:
                    message["tool_calls"].append(part)
                else:
                    message["tool_calls"][part["index"]]["function"]["arguments"] += part["function"][
                        "arguments"
                    ]
        return message
    blocks = [event["content_block"] for event in events if event["type"] == "content_block_start"]
    for event in (event for event in events if event["type"] == "content_block_delta"):
        for key in event["delta"].keys() - {"type"}:
            blocks[event["index"]][key] = blocks[event["index"]].get(key, "") + event["delta"][key]
    for block in blocks:
        if written := block.pop("partial_json", ""):
            block["input"] = jiter.from_json(written.encode(), partial_mode=True)
    return say("assistant", blocks)


def contents(message):
    """Return the reasoning, text and calls of either route's message. A call is (id, name, arguments)."""
    if isinstance(blocks := message["content"], list):
        reasoning, text = ("".join(block.get(key, "") for block in blocks) for key in ("thinking", "text"))
        return reasoning, text, [(b["id"], b["name"], json.dumps(b["input"])) for b in blocks if "input" in b]
    calls = [
        (c["id"], c["function"]["name"], c["function"]["arguments"]) for c in message.get("tool_calls", ())
    ]
    return message.get("reasoning_content", ""), message["content"] or "", calls


def without_ids(message):
    reasoning, text, calls = contents(message)
    return reasoning, text, [one[1:] for one in calls]


@each_style
@examples
@given(random=st.randoms(use_true_random=True), path=st.sampled_from([CHAT, MESSAGES]), thinks=st.booleans())
def test_what_a_model_writes_is_parsed_sent_back_and_shown(name, random, path, thinks):
    subject, writer = style(name), Writer(random)
    texts = [writer.text(), writer.text()]
    messages = [say("system", texts[0]), say("user", texts[1])]
    body = {"messages": messages, "max_tokens": 9, "chat_template_kwargs": {"thinking": thinks}}
    body["tools"] = TOOLS if path == CHAT else [{"name": tool, "input_schema": SCHEMA} for tool in NAMES]
    for is_last in (False, False, False, True):
        prepared = prepare_body(subject.inputs, path, body)
        prompt = subject.tokenizer.decode(unpack_ids(prepared.batch[0].request.prompt).tolist())
        assert_shown(texts, prompt)
        if is_last:
            break
        calls = writer.calls()
        output, reasoning, text = subject.write(prompt, writer.maybe_text(), writer.maybe_text(), calls)
        is_cut = bool(output) and random.random() < 0.4  # As `max_tokens` cuts it.
        output = output[: random.randrange(len(output))] if is_cut else output
        edges = [0, *sorted(random.choices(range(len(output) + 1), k=random.choice([1, 5, 200]))), None]
        chunks, ending = [output[a:b] for a, b in itertools.pairwise(edges)], "length" if is_cut else "stop"
        whole = whole_message(subject, path, prepared, parsed(prepared, [output], ending))
        streamed = streamed_message(subject, path, prepared, parsed(prepared, chunks, ending))
        note(json.dumps([output, whole], ensure_ascii=False))
        assert without_ids(streamed) == without_ids(whole)
        message = random.choice([whole, streamed])
        got_reasoning, got_text, got_calls = contents(message)
        if not is_cut:
            made = [(tool, json.loads(arguments)) for _, tool, arguments in got_calls]
            assert (got_reasoning, got_text, made) == (reasoning, text, calls), output
            texts += [text, *leaves([arguments for _, arguments in calls])]
        else:
            # Anthropic's format has only objects for arguments, so it has no place for an unfinished value.
            expected = WORD.findall(output) if path == CHAT else WORD.findall(reasoning + text)
            assert {word for word in expected if word in output} <= set(WORD.findall(str(message))), output
            texts += WORD.findall(got_text + str(got_calls))
        messages.append(message)
        for call_id, _, _ in got_calls:
            texts.append(result := writer.text())
            block = {"type": "tool_result", "tool_use_id": call_id, "content": result}
            messages.append(
                say("tool", result, tool_call_id=call_id) if path == CHAT else say("user", [block])
            )
        for role in ("system", "user"):
            if random.random() < 0.25 or (role == "user" and not got_calls):
                texts.append(writer.text())
                messages.append(say(role, texts[-1]))


@pytest.mark.parametrize(
    ("tool_format", "output"),
    [
        ("hermes", "<tool_call>{}</tool_call>"),
        ("granite", "<|tool_call|>[{}]"),
        ("llama3_json", "{}"),
        ("mistral", "[TOOL_CALLS][{}]"),
        ("qwen3_coder", "<tool_call>{}</tool_call>"),
    ],
)
def test_arguments_beside_a_calls_name_reach_the_client(tool_format, output):
    subject = next(each for each in map(style, SOURCES) if each.tool_format == tool_format)
    prepared = prepare_body(subject.inputs, CHAT, {"messages": [say("user", "?")], "tools": TOOLS})
    output = "</think>" * (prepared.batch[0].syntax.thinking == "open") + output
    output = output.format('{"name": "note", "id": 7, "text": "Brest", "count": 2}')
    message = whole_message(subject, CHAT, prepared, parsed(prepared, [output], "stop"))
    assert without_ids(message) == ("", "", [("note", '{"text": "Brest", "count": 2}')])
