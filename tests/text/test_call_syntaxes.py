"""What is particular to calls in Python's syntax, to MiniMax-M3's elements and to MiMo's values."""

import ast
import json

import pytest
from llguidance import LLMatcher

from atomlike.text.formats import choose_reasoning_format, choose_tool_format
from atomlike.text.grammar import Constraint, build_grammar
from atomlike.text.parameters import ToolTypes
from atomlike.text.parser import OutputSyntax, Parser
from tests.server.tools import prepare_body
from tests.text.styles import Style, say, style
from tests.text.test_parser import namespaced, parse, syntax_for, types_of
from tests.text.test_round_trip import CHAT
from tests.text.test_strict import SCHEMAS, rig  # noqa: F401
from tests.text.test_untidy_calls import NULL, STRING, read

INTEGER = {"type": "integer"}
PYTHON = syntax_for("pythonic", tools={"f": types_of({"text": STRING, "count": INTEGER}), "g": ToolTypes()})


@pytest.mark.parametrize(
    "literal",
    [
        r"'it\'s \"so\"\n\\ \x41\u00e9\U0001F642'",
        "'''a \"b\" 'c'\n)]'''",
        '""',
        "-1.5e3",
        "None",
        "[True, (1, 'a,)'), {'k': [None,], \"l\": {}},]",
    ],
)
def test_a_literal_has_the_value_that_python_gives_it(literal):
    expected = json.loads(json.dumps(ast.literal_eval(literal)))
    assert read(PYTHON, f"[g(v={literal}, w = 1,)]") == ("", "", [("g", {"v": expected, "w": 1})])


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ('text=3.10, count="5"', {"text": "3.10", "count": 5}),  # Llama 4 has seen every value in quotes.
        ("'a=b', 2", {"text": "a=b", "count": 2}),
        (r'text="\d \ud83d\ude42 \ud83d"', {"text": "\\d 🙂 ?"}),
        ("other=[true, null]", {"other": [True, None]}),
    ],
)
def test_python_calls_take_their_names_and_types_from_the_schema(written, arguments):
    assert read(PYTHON, f"[f({written})]") == ("", "", [("f", arguments)])


@pytest.mark.parametrize(
    "text", ["[h(x=1)]", "[f (x)]", "[1, 2]", "See [f(count=1)].", '```json\n{"a": 1}\n```']
)
def test_an_answer_that_only_looks_like_python_calls_is_content(text):
    assert read(PYTHON, text) == (text, "", [])


def test_text_between_llama_4s_markers_is_content_without_them():
    text = '<|python_start|>One moment.<|python_end|>{"name": "g", "parameters": {}}'
    assert read(PYTHON, text) == ("One moment.", "", [("g", {})])


@pytest.mark.parametrize(
    ("name", "text", "sent"),
    [
        ("pythonic", "[weather(city='Par", '{"city": "Par'),
        ("minimax_m3", '§<invoke name="weather">§<days>§<item>1§</item>§<item>', '{"days": [1'),
    ],
)
def test_arguments_are_sent_before_the_call_ends(name, text, sent):
    pieces = Parser(syntax_for(name)).push(namespaced(text))
    assert "".join(piece.text for piece in pieces if piece.kind == "arguments") == sent


NODE = {
    "type": "object",
    "properties": {
        "version": STRING,
        "item": INTEGER,
        "children": {"anyOf": [{"type": "array", "items": {"$ref": "#"}}, NULL]},
        "labels": {"type": "object", "additionalProperties": STRING},
    },
}


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        (
            "§<children>\n§<item>§<version>3.10§</version>§<item>2§</item>§<children>§</children>§</item>\n"
            "§</children>",
            {"children": [{"version": "3.10", "item": 2, "children": []}]},
        ),
        ("§<labels>§<item>1§</item>§<b>§</b>§</labels>", {"labels": {"item": "1", "b": ""}}),
        ("§<labels>§</labels>§<version> <b>]</b>\n§</version>", {"labels": {}, "version": " <b>]</b>\n"}),
        ("§<free>§<item>§<a>true§</a>§</item>§</free>", {"free": [{"a": True}]}),
        ("§<version>1§<labels>§<a>2§</labels>§<item>3", {"version": "1", "labels": {"a": "2"}, "item": 3}),
    ],
)
def test_elements_take_their_types_from_the_schema_at_every_depth(written, arguments):
    subject, tools = style("nested_calls"), [{"function": {"name": "f", "parameters": NODE}}]
    prepared = prepare_body(subject.inputs, CHAT, {"messages": [say("user", "?")], "tools": tools})
    text = namespaced(f'§<tool_call>\n§<invoke name="f">{written}§</invoke>\n§</tool_call>')
    assert read(prepared.batch[0].syntax, text) == ("", "", [("f", arguments)])


def test_elements_that_nest_without_end_still_give_json():
    text = namespaced('§<invoke name="now">' + "§<a>" * 2000)
    [(_, arguments)] = parse(syntax_for("minimax_m3"), [text], finished=True)[2]
    assert json.loads(arguments)["a"]["a"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("pythonic", "```tool_code\n[weather(city='Paris'"),
        ("pythonic", "[now(), weather(days=[])"),
        ("pythonic", '[now(a=["""'),
        ("pythonic", '```json\n{"name": "weather", "arguments": {}'),
        ("minimax_m3", '§<invoke name="now">§<a>1§</a>§</invoke>§<tool_call>{'),
    ],
)
def test_a_tool_that_is_not_strict_is_no_way_to_an_unchecked_call(rig, name, text):  # noqa: F811
    rig.start(name, SCHEMAS, ["weather"])
    assert rig.after(namespaced(text[:7])) and not rig.after(namespaced(text))


@pytest.mark.parametrize(
    ("text", "answer"), [("</mm:think>Yes.", ("Yes.", "")), ("<mm:think>Hm.</mm:think>Yes.", ("Yes.", "Hm."))]
)
def test_a_model_that_decides_whether_to_reason_may_write_only_the_end(rig, text, answer):  # noqa: F811
    syntax = OutputSyntax(thinking="optional", reasoning_format="minimax_m3")
    assert read(syntax, text)[:2] == answer
    source = build_grammar(rig.tokenizer, syntax, Constraint("choice", ["Yes."], "choice"), {}).source
    rig.matcher = LLMatcher(rig.vocabulary, source, log_level=0)
    assert rig.accepts(text)


@pytest.mark.parametrize(
    ("fields", "thinking"),
    [
        ({}, "optional"),
        ({"reasoning_effort": "none"}, "off"),
        ({"chat_template_kwargs": {"enable_thinking": True}}, "open"),
        ({"chat_template_kwargs": {"thinking": True, "thinking_mode": "adaptive"}}, "optional"),
        ({"thinking": {"type": "adaptive"}}, "optional"),
    ],
)
def test_the_usual_switches_set_a_templates_thinking_mode(fields, thinking):
    prepared = prepare_body(style("nested_calls").inputs, CHAT, {"messages": [say("user", "?")], **fields})
    assert prepared.batch[0].syntax.thinking == thinking


def test_tools_reach_a_model_whose_template_ignores_them():
    functions, question = [{"name": "f", "parameters": {}}], say("user", "?")
    tools, subject = [{"type": "function", "function": functions[0]}], style("tools_in_system")
    as_published = subject.prompt([say("system", "Be brief.", tools=json.dumps(functions)), question])
    assert subject.prompt([say("system", "Be brief."), question], tools=tools) == as_published
    turns = "{% for m in messages %}<start_of_turn>{{ m.content }}{% endfor %}"
    assert json.dumps(functions) in Style(turns).prompt([question], tools=tools)
    assert Style(turns).prompt([question]) == "<start_of_turn>?"
    assert Style(turns + "{{ tools | tojson }}").prompt([question], tools=tools).count('"f"') == 1


@pytest.mark.parametrize(
    ("template", "formats"),
    [
        ("<parameter=example_parameter_1>value_1</parameter> </think>", ("mimo", "think")),
        ("<parameter=example_parameter_1>\\nvalue_1", ("qwen3_coder", None)),
        (namespaced("§<tool_call> </mm:think>"), ("minimax_m3", "minimax_m3")),
        ("<|tool|><|/tool|><|end|>", ("phi4_mini_json", None)),
        ("<|user|><|end|>", ("pythonic", None)),
        ("<|header_start|>", ("pythonic", None)),
        ("<start_of_turn> <tool_call>", ("hermes", None)),
    ],
)
def test_a_template_tells_its_formats(template, formats):
    assert (choose_tool_format("auto", template), choose_reasoning_format("auto", template)) == formats


def test_a_fine_tune_with_another_template_does_not_get_its_base_models_format():
    assert choose_tool_format("auto", "<|im_start|>", "<|end|> <start_of_turn> <|im_start|>") == "hermes"


def test_other_servers_names_for_the_parsers_are_known():
    tools = ["llama4_pythonic", "llama4_json", "minimax", "minimax-m3", "minimax-m2", "gpt-oss"]
    expected = ["pythonic", "pythonic", "minimax_m3", "minimax_m3", "minimax_m2", "gpt_oss"]
    assert list(map(choose_tool_format, tools)) == expected
    reasoning = ["minimax", "minimax-append-think", "minimax-m3", "deepseek-v4"]
    assert list(map(choose_reasoning_format, reasoning)) == ["think", "think", "minimax_m3", "think"]
