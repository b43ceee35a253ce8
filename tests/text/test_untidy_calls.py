"""A call that a person would recognise is a call, with the types that its schema gives."""

import json

import pytest

from atomlike.text.formats import choose_reasoning_format, choose_tool_format
from atomlike.text.parser import OutputSyntax, Parser
from tests.text.test_parser import SAMPLES, WEATHER, namespaced, parse, syntax_for, types_of

# For each format that writes values without quotes, the text around the value of `v` in a call of `f`.
AROUND_A_VALUE = {
    "qwen3_coder": (
        "<tool_call>\n<function=f>\n<parameter=v>\n",
        "\n</parameter>\n</function>\n</tool_call>",
    ),
    "mimo": ("<tool_call>\n<function=f>\n<parameter=v>", "</parameter>\n</function>\n</tool_call>"),
    "minimax_m3": (
        namespaced('§<tool_call>§<invoke name="f">§<v>'),
        namespaced("§</v>§</invoke>§</tool_call>"),
    ),
    "glm45": ("<tool_call>f<arg_key>v</arg_key><arg_value>", "</arg_value></tool_call>"),
    "minimax_m2": (
        '<minimax:tool_call><invoke name="f"><parameter name="v">',
        "</parameter></invoke></minimax:tool_call>",
    ),
    "deepseek_v32": (
        '<｜DSML｜tool_calls><｜DSML｜invoke name="f"><｜DSML｜parameter name="v">',
        "</｜DSML｜parameter></｜DSML｜invoke></｜DSML｜tool_calls>",
    ),
    "kimi_k3": (
        '<|open|>call tool="f"<|sep|><|open|>argument key="v"<|sep|>',
        "<|close|>argument<|sep|><|close|>call<|sep|>",
    ),
}
STRING, NULL = {"type": "string"}, {"type": "null"}
XML = "<a>\n  <parameter>1</parameter>\n  <b/>\n</function>\n</a>"
DEFINITIONS = {"$defs": {"version": STRING, "loop": {"anyOf": [{"$ref": "#/$defs/loop"}] * 9}}}


def read(syntax, text):
    """Parse a reply that the model has ended, whole and by character."""
    content, reasoning, calls = whole = parse(syntax, [text], finished=True)
    assert parse(syntax, text, finished=True) == whole
    return content, reasoning, [(name, json.loads(arguments)) for name, arguments in calls]


def value_read(name, schema, written):
    syntax = syntax_for(name, tools={"f": types_of({"v": schema}, **DEFINITIONS)})
    before, after = AROUND_A_VALUE[name]
    content, _, [(_, arguments)] = read(syntax, before + written + after)
    assert not content
    return arguments["v"]


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"$ref": "#/$defs/version"}, "3.10", "3.10"),
        ({"allOf": [{"$ref": "#/$defs/version"}], "description": "d"}, "true", "true"),
        ({"oneOf": [STRING, NULL]}, "3.10", "3.10"),
        ({"enum": ["3.9", "3.10"]}, "3.10", "3.10"),
        ({"const": "1"}, "1", "1"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"anyOf": [STRING, NULL]}, "null", None),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": "string", "nullable": True}, "null", None),
        ({"anyOf": [{"enum": ["null"]}, NULL]}, "null", "null"),
        ({"anyOf": [{"not": {}}, STRING]}, "12", "12"),
        (STRING, "null", "null"),
        (STRING, "", ""),
        (STRING, '\n "a" \\ é\n', '\n "a" \\ é\n'),
        (STRING, XML, XML),
        ({"type": ["string", "number"]}, "3.10", "3.10"),
        ({"type": ["string", "number"]}, "3", 3),
        ({"type": ["string", "array"]}, json.dumps(["a" * 99]), ["a" * 99]),
        ({"type": ["string", "array"]}, "[a]", "[a]"),
        ({"type": "number"}, "3.10", 3.1),
        ({"type": "integer"}, '"5"', 5),
        ({"type": "integer"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"$ref": "#/$defs/loop"}, "5", 5),
        ({}, "five", "five"),
    ],
    ids=repr,
)
def test_a_value_has_the_type_that_its_schema_gives(schema, written, value):
    for name in AROUND_A_VALUE:
        assert repr(value_read(name, schema, written)) == repr(value), name


def test_none_is_null_only_where_the_template_writes_it_so():
    assert value_read("qwen3_coder", {"type": ["string", "null"]}, "None") is None
    assert value_read("glm45", {"type": ["string", "null"]}, "None") == "None"


@pytest.mark.parametrize(
    ("kinds", "flag", "value"),
    [(["string", "null"], "true", "null"), (["string", "null"], "false", None), ("string", "false", "null")],
)
def test_dsml_says_what_is_a_string_unless_the_schema_disagrees(kinds, flag, value):
    before, after = AROUND_A_VALUE["deepseek_v32"]
    syntax = syntax_for("deepseek_v32", tools={"f": types_of({"v": {"type": kinds}})})
    assert read(syntax, f'{before[:-1]} string="{flag}">null{after}')[2] == [("f", {"v": value})]


@pytest.mark.parametrize("schema", [STRING, {"type": ["string", "null"]}, {}], ids=repr)
@pytest.mark.parametrize("name", AROUND_A_VALUE)
def test_a_long_string_is_streamed(name, schema):
    parser, text = Parser(syntax_for(name, tools={"f": types_of({"v": schema})})), 'a "b"\nc' * 400
    pieces = parser.push(AROUND_A_VALUE[name][0] + text)
    assert "".join(text for kind, text in pieces if kind == "arguments") == json.dumps({"v": text})[:-2]


# What a model may leave out of its format.
OMISSIONS = {
    "qwen3_coder": ["<tool_call>", "</tool_call>", "</parameter>\n", "</function>"],
    "glm45": ["</arg_value>", "<arg_value>", "</tool_call>"],
    "minimax_m2": ["<minimax:tool_call>", "</minimax:tool_call>", "</parameter>", "</invoke>"],
    "deepseek_v32": [
        "<｜DSML｜tool_calls>",
        "</｜DSML｜tool_calls>",
        "</｜DSML｜parameter>",
        "</｜DSML｜invoke>",
    ],
    "kimi_k2": ["<|tool_calls_section_begin|>", "<|tool_call_end|>", "<|tool_calls_section_end|>"],
    "deepseek_v3": ["<｜tool▁calls▁begin｜>", "<｜tool▁call▁end｜>", "<｜tool▁calls▁end｜>"],
    "kimi_k3": ["<|close|>argument<|sep|>", "<|close|>call<|sep|>"],
    "hermes": ["</tool_call>"],
}
BOTH_CALLS = [("weather", WEATHER), ("now", {})]
SAMPLE = dict(SAMPLES)


@pytest.mark.parametrize(("name", "tag"), [(name, tag) for name, tags in OMISSIONS.items() for tag in tags])
def test_a_tag_may_be_missing(name, tag):
    text = SAMPLE[name].replace("<|end_of_msg|>", "")
    assert tag in text
    for damaged in (text.replace(tag, ""), text.replace(tag, "", 1), "".join(text.rsplit(tag, 1))):
        assert read(syntax_for(name), damaged) == ("Let me see.", "", BOTH_CALLS), damaged


@pytest.mark.parametrize("name", AROUND_A_VALUE)
def test_a_call_that_the_model_leaves_open_is_closed_and_one_that_a_limit_cuts_is_not(name):
    syntax, text = syntax_for(name, tools={"f": types_of({"v": STRING})}), AROUND_A_VALUE[name][0] + "Brest"
    assert read(syntax, text)[2] == [("f", {"v": "Brest"})]
    assert parse(syntax, text)[2] == [("f", '{"v": "Brest')]
    untyped = syntax_for(name, tools={"f": types_of({})})
    assert parse(untyped, text)[2] == [("f", '{"v": "Brest')]
    assert parse(untyped, text.replace("Brest", '[1, "a'))[2] == [("f", '{"v": [1, "a')]


@pytest.mark.parametrize(
    ("name", "begin"),
    [
        ("kimi_k2", "<|tool_call_begin|>"),
        ("deepseek_v3", "<｜tool▁call▁begin｜>"),
        ("deepseek_v32", "<｜DSML｜invoke"),
        ("minimax_m2", "<invoke"),
        ("qwen3_coder", "<function="),
    ],
)
def test_stray_text_among_calls_is_content(name, begin):
    text = SAMPLE[name].replace(begin, " Hm. " + begin)
    assert read(syntax_for(name), text) == ("Let me see.Hm.Hm.", "", BOTH_CALLS)


@pytest.mark.parametrize("name", ["qwen3_coder", "glm45"])
def test_a_model_may_fall_back_on_json(name):
    assert read(syntax_for(name), SAMPLE["hermes"]) == ("Let me see.", "", BOTH_CALLS)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3_coder", "Write <function=name> and then <parameter=key>."),
        ("qwen3_coder", "A <tool_call> tag ends with </tool_call>."),
        ("qwen3_coder", "I could use <function=weather> here, but it is dry."),
        ("glm45", "A <tool_call> tag ends with </tool_call>."),
        ("glm45", "It goes between <tool_call> and </tool_call>, as in <tool_call>...</tool_call>."),
        ("mistral", "[TOOL_CALLS] comes before {the arguments}."),
    ],
)
def test_talk_of_tags_is_not_a_call(name, text):
    assert read(syntax_for(name), text) == (text, "", [])


@pytest.mark.parametrize(
    ("name", "text"), [sample for sample in SAMPLES if sample[0] not in ("gpt_oss", "kimi_k3", "pythonic")]
)
def test_calls_that_end_the_reasoning_are_calls_and_others_are_thoughts(name, text):
    syntax, calls = syntax_for(name, thinking="open"), text.removeprefix("Let me see.").strip()
    if calls.startswith("{"):
        calls = "<|python_tag|>" + calls
    for ending in ("", "\n", "\n</think>\n\n"):
        assert read(syntax, f"Hm.\n{calls}{ending}") == ("", "Hm.", BOTH_CALLS)
    assert read(syntax, f"Hm. {calls} No.</think>Yes.") == ("Yes.", f"Hm. {calls} No.", [])
    assert read(syntax, f"Hm. {calls}</think>{calls}") == ("", f"Hm. {calls}", BOTH_CALLS)
    unknown = calls.replace("weather", "other").replace("now", "then")
    assert read(syntax, unknown) == ("", unknown, [])
    unclosed = calls[: calls.index("12")]
    assert read(syntax, f"{unclosed}</think>Yes.") == ("Yes.", unclosed.rstrip(), [])
    if name != "hermes":
        assert read(syntax, f"Hm.{calls}</think>Wait.") == ("Wait.", "Hm.", BOTH_CALLS)


@pytest.mark.parametrize(
    ("name", "template", "text"),
    [
        ("mistral", "[THINK]{{ x }}[/THINK]", "[THINK]Hm.[/THINK]Yes."),
        ("granite", "<think></think> <response></response>", "<think>Hm.</think><response>Yes.</response>"),
    ],
)
def test_other_tags_for_reasoning(name, template, text):
    assert choose_reasoning_format("auto", template) == name
    assert read(OutputSyntax(thinking="optional", reasoning_format=name), text) == ("Yes.", "Hm.", [])


def test_other_engines_names_for_the_parsers():
    tools = {"deepseekv31": "deepseek_v3", "deepseekv4": "deepseek_v32", "glm47": "glm45", "qwen": "hermes"}
    assert {alias: choose_tool_format(alias) for alias in tools} == tools
    assert choose_tool_format("qwen", "<parameter=") == "qwen3_coder"
    for alias in ("deepseek-v4", "qwen3-thinking", "glm47", "minimax_m2"):
        assert choose_reasoning_format(alias) == "think"


OSLO, NOW = '{"city": "Oslo"}', '{"name": "now"}'
IN_OSLO = [("weather", {"city": "Oslo"})]
THEN_NOW = [*IN_OSLO, ("now", {})]
QWEN_NOW = "<tool_call>\n<function=now>\n</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("name", "text", "calls"),
    [
        ("qwen3_coder", f"<tool_call>\n<function=weather>\n{OSLO}\n</function>\n</tool_call>", IN_OSLO),
        ("qwen3_coder", f"<function=weather>{OSLO}</function>", IN_OSLO),
        ("deepseek_v32", f'<｜DSML｜invoke name="weather">\n{OSLO}\n</｜DSML｜invoke>', IN_OSLO),
        ("glm45", f"<tool_call>weather\n{OSLO}\n</tool_call>", IN_OSLO),
        ("glm45", "<tool_call>weather<arg_key>city<arg_value>Oslo</arg_value></tool_call>", IN_OSLO),
        ("glm45", "<tool_call>now<tool_call>now</tool_call>", [("now", {})] * 2),
        ("qwen3_coder", "<function=weather>\n<parameter=city\nOslo\n</parameter>\n</function>", IN_OSLO),
        ("qwen3_coder", f"<tool_call><function=weather>{' ' * 300}<parameter=city>Oslo", IN_OSLO),
        ("qwen3_coder", f"<function=weather>\n<parameter=city>\nOslo\n</tool_call>\n{QWEN_NOW}", THEN_NOW),
        ("qwen3_coder", f"<function=weather>\n<parameter=city>Oslo</parameter>\n{QWEN_NOW}", THEN_NOW),
        ("hermes", f'<tool_call>{{"name": "weather", "args": {OSLO}}}</tool_call>', IN_OSLO),
        ("hermes", f'<tool_call>{{"id": 1, "name": "weather", "x": null, "arguments": {OSLO}}}', IN_OSLO),
        ("hermes", f'<tool_call>{{"function": {{"name": "weather", "arguments": {OSLO}}}}}', IN_OSLO),
        ("hermes", f'<tool_call>{{"name": "weather", "arguments": {OSLO}}}}}\n</tool_call>', IN_OSLO),
        ("hermes", f'<tool_call>{{"name": "weather", "arguments": {OSLO[:-1]}\n</tool_call>', IN_OSLO),
        ("hermes", f'<tool_call>{{"name": "weather", "arguments": {OSLO}}}\n{NOW}</tool_call>', THEN_NOW),
        ("llama3_json", f'{{"name": "weather", "parameters": {OSLO}}}\n{NOW}', THEN_NOW),
        ("mistral", '[TOOL_CALLS]now[ARGS]{"a":\n"b\n\tc"}', [("now", {"a": "b\n\tc"})]),
        ("gpt_oss", "<|channel|>commentary to=functions.now json<|message|>", [("now", {})]),
    ],
)
def test_a_slip_in_a_call_loses_no_argument(name, text, calls):
    assert read(syntax_for(name), text) == ("", "", calls)


def test_text_in_a_call_that_is_no_argument_is_content():
    text = "<tool_call><function=weather>\n<days>2</days>\n<parameter=city>Oslo</parameter></function>"
    assert read(syntax_for("qwen3_coder"), text) == ("<days>2</days>", "", IN_OSLO)


@pytest.mark.parametrize(
    ("name", "text"),
    [("hermes", "<tool_call>{}</tool_call>"), ("llama3_json", "{}"), ("mistral", "[TOOL_CALLS][{}]")],
)
def test_arguments_may_stand_beside_the_name(name, text):
    call = '{"name": "weather", "id": 7, "city": "Brest", "days": [1, 2], "hour": null}'
    tools = {"weather": types_of({"city": STRING, "days": {"type": "array"}, "hour": NULL})}
    arguments = {"city": "Brest", "days": [1, 2], "hour": None}
    assert read(syntax_for(name, tools=tools), text.format(call)) == ("", "", [("weather", arguments)])
