import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from atomlike.errors import ConfigError
from atomlike.frontend.outputs import Update, fold
from atomlike.text.formats import TOOL_FORMATS, choose_reasoning_format, choose_tool_format
from atomlike.text.frames import FRAMED_FORMATS
from atomlike.text.nested import NAMESPACE
from atomlike.text.parameters import ToolTypes, tool_types
from atomlike.text.parser import OutputSyntax, Parser, first_thinking_state
from atomlike.text.schema import Flattener


def types_of(properties, **others):
    return tool_types({"properties": properties, **others}, Flattener(), nested=True)


def namespaced(text):
    return text.replace("§", NAMESPACE)


TOOLS = {"weather": types_of({"city": {"type": "string"}, "days": {"type": "array"}}), "now": ToolTypes()}
WEATHER = {"city": "12", "days": [1, {"a": '}"<b>'}]}
ARGS = json.dumps(WEATHER)
DAYS = json.dumps(WEATHER["days"])
FIRST, SECOND = f'{{"name": "weather", "arguments": {ARGS}}}', '{"arguments": {}, "name": "now"}'

# In each format: perhaps the words "Let me see.", and then two calls.
SAMPLES = [
    ("hermes", f"Let me see.\n\n<tool_call>\n{FIRST}\n</tool_call>\n<tool_call>\n{SECOND}\n</tool_call>"),
    ("granite", f"<|tool_call|>[{FIRST}, {SECOND}]"),
    ("granite", f"<tool_call>[{FIRST}, {SECOND}]"),
    ("mistral", f"Let me see.[TOOL_CALLS] [{FIRST}, {SECOND}]"),
    ("mistral", f"Let me see.[TOOL_CALLS]weather[ARGS]{ARGS}[TOOL_CALLS]now[ARGS]{{}}"),
    ("mistral", f"[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{ARGS}[TOOL_CALLS]now{{}}"),
    *(
        (
            "deepseek_v32",
            f'Let me see.\n\n<｜DSML｜{section}>\n<｜DSML｜invoke name="weather">\n'
            '<｜DSML｜parameter name="city" string="true">12</｜DSML｜parameter>\n'
            f'<｜DSML｜parameter name="days" string="false">{DAYS}</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
            f'<｜DSML｜invoke name="now">\n</｜DSML｜invoke>\n</｜DSML｜{section}>',
        )
        for section in ("function_calls", "tool_calls")
    ),
    (
        "minimax_m2",
        'Let me see.\n<minimax:tool_call>\n<invoke name="weather">\n<parameter name="city">12</parameter>\n'
        f'<parameter name="days">{DAYS}</parameter>\n</invoke>\n<invoke name="now">\n</invoke>\n'
        "</minimax:tool_call>",
    ),
    (
        "minimax_m3",
        "Let me see."
        + namespaced(
            '§<tool_call>\n§<invoke name="weather">§<city>12§</city>§<days>§<item>1§</item>'
            '§<item>§<a>}"<b>§</a>§</item>§</days>§</invoke>\n§<invoke name="now">§</invoke>\n§</tool_call>'
        ),
    ),
    (
        "mimo",
        "Let me see.<tool_call>\n<function=weather>\n<parameter=city>12</parameter>\n"
        f"<parameter=days>{DAYS}</parameter>\n</function>\n</tool_call>"
        "<tool_call>\n<function=now>\n</function>\n</tool_call>",
    ),
    ("phi4_mini_json", f"Let me see.<|tool_call|>[{FIRST}, {SECOND}]<|/tool_call|>"),
    ("phi4_mini_json", f"Let me see. functools[{FIRST}, {SECOND}]"),
    ("pythonic", f'[weather(city="12", days={DAYS}), now()]'),
    ("pythonic", f'Let me see.<|python_start|>[weather(city="12", days={DAYS}), now()]<|python_end|>'),
    ("pythonic", f"<|python_start|><|python_end|>{FIRST}, {SECOND}"),
    ("pythonic", f'```json\n{FIRST}\n{{"name": "now"}}\n```'),
    ("llama3_json", f'{{"type": "function", "name": "weather", "parameters": {ARGS}}}; {{"name": "now"}}'),
    ("llama3_json", f'<|python_tag|>{{"name": "weather", "parameters": {json.dumps(ARGS)}}}; {SECOND}'),
    (
        "deepseek_v3",
        f"Let me see.<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>weather\n"
        f"```json\n{ARGS}\n```<｜tool▁call▁end｜>\n"
        "<｜tool▁call▁begin｜>now<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    (
        "kimi_k2",
        "Let me see.<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:0"
        f"<|tool_call_argument_begin|>{ARGS}<|tool_call_end|><|tool_call_begin|>functions.now:1"
        "<|tool_call_argument_begin|>{}<|tool_call_end|><|tool_calls_section_end|>",
    ),
    (
        "kimi_k3",
        'Let me see.<|close|>response<|sep|><|open|>tools<|sep|><|open|>call tool="weather" index="1"<|sep|>'
        '<|open|>argument key="city" type="string"<|sep|>12<|close|>argument<|sep|>'
        f'<|open|>argument key="days" type="array"<|sep|>{DAYS}<|close|>argument<|sep|><|close|>call<|sep|>'
        '<|open|>call tool="now" index="2"<|sep|><|close|>call<|sep|><|close|>tools<|sep|>'
        "<|close|>message<|sep|><|end_of_msg|>",
    ),
    (
        "qwen3_coder",
        "Let me see.\n<tool_call>\n<function=weather>\n<parameter=city>\n12\n</parameter>\n"
        f"<parameter=days>\n{DAYS}\n</parameter>\n</function>\n</tool_call>\n"
        "<tool_call>\n<function=now>\n</function>\n</tool_call>",
    ),
    (
        "glm45",
        "Let me see.\n<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>12</arg_value>\n"
        f"<arg_key>days</arg_key>\n<arg_value>{DAYS}</arg_value>\n</tool_call>\n<tool_call>now</tool_call>",
    ),
    (
        "gpt_oss",
        "<|channel|>commentary<|message|>Let me see.<|end|><|start|>assistant<|channel|>commentary "
        f"to=functions.weather <|constrain|>json<|message|>{ARGS}<|call|>"
        "<|start|>assistant to=functions.now<|channel|>commentary json<|message|>{}",
    ),
]


def syntax_for(name, **others):
    frame = name if name in FRAMED_FORMATS else None
    return OutputSyntax(tool_format=name, frame=frame, **{"tools": TOOLS} | others)


def parse(syntax, chunks, finished=False):
    parser = Parser(syntax)
    pieces = [piece for chunk in chunks for piece in parser.push(chunk)]
    pieces += parser.push("", last=True, finished=finished)
    content, reasoning, calls = fold(Update(0, [], "", pieces=pieces), syntax)
    return content, reasoning, [(call.name, call.arguments) for call in calls]


def test_every_format_has_a_sample():
    assert {name for name, _ in SAMPLES} == set(TOOL_FORMATS)


@pytest.mark.parametrize(("name", "text"), SAMPLES)
def test_calls_parse_whole_by_character_and_cut_anywhere(name, text):
    content, _, calls = whole = parse(syntax_for(name), [text])
    assert content == ("Let me see." if "Let me see." in text else "")
    assert [(tool, json.loads(arguments)) for tool, arguments in calls] == [("weather", WEATHER), ("now", {})]
    assert parse(syntax_for(name), text) == whole
    assert parse(syntax_for(name, one_call=True), [text])[2] == calls[:1]
    for end in range(len(text)):  # as max_tokens would cut it
        cut = parse(syntax_for(name), [text[:end]])
        assert parse(syntax_for(name), text[:end]) == cut
        for (tool, arguments), (whole_tool, whole_arguments) in zip(cut[2], calls, strict=False):
            assert tool == whole_tool and whole_arguments.startswith(arguments), text[:end]


FRAGMENTS = [
    *sorted({marker for f in TOOL_FORMATS.values() for marker in (*f.openers, *f.markers)}),
    *("<think>", "</think>", "<function=now>", "<parameter=city>", "</parameter>", "</function>", "```json"),
    *(
        '{"name": "now"',
        ', "arguments": ',
        FIRST,
        SECOND,
        "function",
        "analysis",
        " to=functions.now",
        "null",
    ),
    *("<parameter=days>", '<parameter name="city">', "</｜DSML｜invoke>", "</invoke>", " " * 300, "y" * 300),
    *(f"{NAMESPACE}<{tag}>" for tag in ("item", "/item", "days", "/days", "/invoke")),
    *("<mm:think>", "</mm:think>", "now(", "city=", "'''", "\\u00e", "True"),
    *"{}[]()=\"'\\,;: \n<>x",
]


@pytest.mark.parametrize("name", TOOL_FORMATS)
@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    random=st.randoms(use_true_random=True),
    thinking=st.sampled_from(["off", "optional", "open"]),
    bare=st.booleans(),
    finished=st.booleans(),
)
def test_damaged_output_parses_the_same_however_it_is_chunked(name, random, thinking, bare, finished):
    syntax = syntax_for(name, thinking=thinking, bare_calls=bare)
    for _ in range(4):
        text = random.choice([text for sample, text in SAMPLES if sample == name])
        for _ in range(random.randrange(5)):
            at = random.randrange(len(text) + 1)
            text = text[:at] + random.choice(FRAGMENTS) + text[at + random.choice([0, 1, 9, 60]) :]
        cuts = sorted(random.choices(range(len(text) + 1), k=12))
        chunks = [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]
        parser = Parser(syntax)  # A whole reply arrives together with its ending.
        at_once = fold(Update(0, [], "", pieces=parser.push(text, last=True, finished=finished)), syntax)
        whole = (*at_once[:2], [(call.name, call.arguments) for call in at_once[2]])
        assert parse(syntax, chunks, finished) == parse(syntax, text, finished) == whole, text


def test_arguments_stream_before_the_call_ends():
    pieces = Parser(syntax_for("hermes")).push('<tool_call>{"name": "weather", "arguments": {"city": "Par')
    assert pieces[0] == ("call", "weather")
    assert "".join(text for _, text in pieces[1:]) == '{"city": "Par'


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", "Write <tool_call> and then JSON. \n"),
        ("hermes", 'So \n<tool_call>{"nom": "x"}</tool_call> <tool_c'),
        ("llama3_json", '{"name": "Ada", "age": 36}'),
        ("llama3_json", " [1, 2]"),
        ("gpt_oss", "No channels here."),
    ],
)
def test_what_is_not_a_call_stays_content(name, text):
    assert parse(syntax_for(name), text) == (text, "", [])


@pytest.mark.parametrize(
    ("prompt_end", "text", "content", "reasoning"),
    [
        ("assistant\n", "<think>\nHm, <b>.\n</think>\n\nYes. ", "Yes. ", "Hm, <b>."),
        ("assistant\n", " Yes <think>", " Yes <think>", ""),
        ("assistant\n<think>\n", "Hm.</think>Yes", "Yes", "Hm."),
        ("assistant\n<think>\n", "Hm, </thi", "", "Hm, </thi"),
        ("<think>\n\n</think>\n\n", "<think>Yes", "<think>Yes", ""),
    ],
)
def test_the_prompt_decides_whether_output_starts_as_reasoning(prompt_end, text, content, reasoning):
    syntax = OutputSyntax(thinking=first_thinking_state(prompt_end))
    assert parse(syntax, text) == parse(syntax, [text]) == (content, reasoning, [])


def test_a_call_inside_reasoning_is_only_a_thought():
    text = f"<tool_call>{FIRST}</tool_call>"
    assert parse(syntax_for("hermes", thinking="open"), [text + "</think>No."]) == ("No.", text, [])


def test_harmony_channels():
    text = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes."
    assert parse(OutputSyntax(frame="gpt_oss"), text) == ("Yes.", "Hm.", [])


def test_formats_are_chosen_from_the_model_unless_named():
    for name, text in SAMPLES:
        if name not in ("llama3_json", "granite", "mimo", "phi4_mini_json", "pythonic"):
            assert choose_tool_format("auto", text) == name
    assert choose_tool_format("auto", "<|start_header_id|>ipython") == "llama3_json"
    assert choose_tool_format("auto", "", "<|tool_call|>") == "granite"
    assert choose_tool_format("Kimi-K2", "<tool_call>") == "kimi_k2"
    assert choose_tool_format("none", "<tool_call>") is None
    assert [choose_reasoning_format("auto", text) for text in ("</think>", "<|channel|>", "")] == [
        "think",
        "gpt_oss",
        None,
    ]
    with pytest.raises(ConfigError, match=r"--tool-call-parser.*hermes"):
        choose_tool_format("hermes2")
