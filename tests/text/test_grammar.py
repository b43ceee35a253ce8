"""The grammars, compiled and walked by llguidance as the engine does it."""

import pytest
from llguidance import LLMatcher

from atomlike.config import make_config
from atomlike.errors import RequestError
from atomlike.text import grammar as grammar_module
from atomlike.text.formats import TOOL_FORMATS
from atomlike.text.grammar import Constraint, build_grammar, grammar_tokenizer
from atomlike.text.parameters import ToolTypes
from atomlike.text.parser import OutputSyntax, first_thinking_state
from atomlike.text.tokenizer import Tokenizer
from tests.text import vocabularies
from tests.text.test_parser import parse

COUNT = Constraint(
    "json_schema", {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}, "f"
)
TOOLS = {
    "add": {
        "properties": {"to": {"$ref": "#/$defs/x"}},
        "required": ["to"],
        "$defs": {"x": {"type": "integer"}},
    },
    "now": {},
}


@pytest.fixture(scope="module", params=["marker tokens", "markers as text"])
def accepts(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("grammar")
    (folder / "config.json").write_text("{}")
    whole = request.param == "marker tokens"
    special = ("<|eos|>", *TOOL_FORMATS["gpt_oss"].markers, *TOOL_FORMATS["kimi_k3"].markers)
    tokenizer = vocabularies.byte_level(folder, special, plain=["<think>", "</think>"] if whole else [])
    vocabulary = grammar_tokenizer(
        make_config(model=folder), tokenizer.size + 5, [tokenizer.added["<|eos|>"]]
    )

    def accepts(text, constraint=None, calls=None, **syntax):
        grammar = build_grammar(tokenizer, OutputSyntax(**syntax), constraint, calls or {})
        matcher = LLMatcher(vocabulary, grammar.source, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        for token in tokenizer.encode(text):
            if not matcher.compute_logit_bias()[token]:
                return False
            matcher.consume_token(token)
        return matcher.is_accepting()

    return accepts


def test_a_mask_does_not_tokenize_all_of_a_long_forced_text(accepts, monkeypatch):
    lengths, encode_tail = [], Tokenizer.encode_tail
    monkeypatch.setattr(
        Tokenizer, "encode_tail", lambda self, text: lengths.append(len(text)) or encode_tail(self, text)
    )
    monkeypatch.setattr(grammar_module, "_FORCED_LOOKAHEAD", 100)
    text = "A tide of 5 m é🙂. " * 20
    assert accepts(text, Constraint("choice", [text], "f")) and max(lengths) == 100
    assert not accepts(text[:200] + "x" + text[200:], Constraint("choice", [text], "f"))


def test_white_space_is_capped(accepts):
    assert accepts('{"n":1}', COUNT) and accepts('{\n    "n": 1\n}', COUNT)
    assert not accepts('{"n":   1}', COUNT) and not accepts('{\n\n"n":1}', COUNT)
    loosened = Constraint("json_schema", {**COUNT.value, "x-guidance": {"whitespace_pattern": " *"}}, "f")
    assert not accepts('{"n":   1}', loosened)


def test_regex_and_choice_take_any_characters(accepts):
    assert accepts("a/é\n7", Constraint("regex", r"a/é\n\d", "f"))
    assert not accepts("a/é\n", Constraint("regex", r"a/é\n\d", "f"))
    choices = ['say "hi" 🙂\n', "a\\b\x7f", ""]
    assert all(accepts(text, Constraint("choice", choices, "f")) for text in choices)
    assert not accepts("say", Constraint("choice", choices, "f"))


def test_the_schema_binds_the_answer_and_not_the_thinking(accepts):
    assert accepts('Hm {, <b>.</think>\n\n{"n":1}', COUNT, thinking="open")
    assert not accepts("Hm.</think>No.", COUNT, thinking="open")
    assert not accepts('Hm.</think>No.</think>{"n":1}', COUNT, thinking="open")
    assert not accepts('{"n":1}', COUNT, thinking="open")
    assert accepts('<think>Hm.</think>{"n":1}', COUNT, thinking="optional")
    assert accepts('{"n":1}', COUNT, thinking="optional")
    assert not accepts('<think>Hm.</think>{"n":1}', COUNT, thinking="off")


def test_forced_calls_fit_their_tools_and_parse(accepts):
    text = '[{"name": "add", "arguments": {"to": 2}}, {"name": "now", "arguments": {}}]'
    assert accepts(text, calls=TOOLS)
    syntax = OutputSyntax(tools=dict.fromkeys(TOOLS, ToolTypes()), bare_calls=True)
    assert parse(syntax, text) == ("", "", [("add", '{"to": 2}'), ("now", "{}")])
    assert not accepts(text, calls=TOOLS, one_call=True)
    for wrong in (text.replace("2", '"2"'), text.replace("now", "then"), text.replace("{}", '{"x":1}'), "[]"):
        assert not accepts(wrong, calls=TOOLS)
    assert accepts(text, COUNT, TOOLS) and accepts('{"n":1}', COUNT, TOOLS)


def test_harmony_answers_and_calls_in_its_own_channels(accepts):
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    assert accepts(thought + '<|channel|>final<|message|>{"n":1}', COUNT, frame="gpt_oss")
    assert not accepts(thought + "<|channel|>final<|message|>No.", COUNT, frame="gpt_oss")
    call = '<|channel|>commentary to=functions.add json<|message|>{"to":2}'
    assert accepts(thought + call, calls=TOOLS, frame="gpt_oss")
    assert parse(OutputSyntax(frame="gpt_oss", tools={"add": ToolTypes()}), thought + call) == (
        "",
        "Hm.",
        [("add", '{"to":2}')],
    )


@pytest.mark.parametrize(
    ("kind", "value"),
    [("json_schema", "{"), ("json_schema", False), ("choice", []), ("regex", "x" * 300_000)],
    ids=range(4),
)
def test_bad_constraints_name_their_field(accepts, kind, value):
    with pytest.raises(RequestError) as refusal:
        accepts("", Constraint(kind, value, "the_field"))
    assert refusal.value.field == "the_field"


@pytest.mark.parametrize("eos", [["<|eos|>"], []])
def test_forced_text_may_spell_a_marker(tmp_path, eos):
    (tmp_path / "config.json").write_text("{}")
    tokenizer = vocabularies.byte_level(tmp_path, ["<|eos|>"], plain=["<think>", "</think>"])
    vocabulary = grammar_tokenizer(
        make_config(model=tmp_path), tokenizer.size, [tokenizer.added[t] for t in eos]
    )
    text = "<think>a</think> <|eos|>"
    grammar = build_grammar(
        tokenizer, OutputSyntax(thinking="optional"), Constraint("choice", [text], "f"), {}
    )
    matcher, ids = LLMatcher(vocabulary, grammar.source, log_level=0), []
    while not matcher.is_stopped():
        ids.append(matcher.compute_logit_bias().index(200))
        matcher.consume_token(ids[-1])
    assert tokenizer.decode(ids) == text and not set(ids) & set(tokenizer.added.values())


def test_kimi_k3_answers_and_calls_in_its_own_elements(accepts):
    syntax = {"frame": "kimi_k3", "thinking": first_thinking_state("<|open|>think<|sep|>")}
    thought, end = "Hm.<|close|>think<|sep|><|open|>response<|sep|>", "<|close|>message<|sep|>"
    answer = '{"n":1}<|close|>response<|sep|>' + end
    assert accepts(thought + answer, COUNT, **syntax) and not accepts(answer, COUNT, **syntax)
    assert accepts(answer, COUNT, frame="kimi_k3")
    assert parse(OutputSyntax(**syntax), thought + answer) == ('{"n":1}', "Hm.", [])
    call = (
        '<|close|>response<|sep|><|open|>tools<|sep|><|open|>call tool="add" index="1"<|sep|>'
        '<|open|>json type="object"<|sep|>{"to":2}<|close|>json<|sep|>'
        "<|close|>call<|sep|><|close|>tools<|sep|>"
    )
    assert accepts(thought + call + end, calls=TOOLS, **syntax)
    assert parse(OutputSyntax(**syntax, tools={"add": ToolTypes()}), thought + call + end) == (
        "",
        "Hm.",
        [("add", '{"to":2}')],
    )


def test_a_tool_may_use_keywords_that_no_grammar_enforces(accepts):
    tags = {"type": "array", "uniqueItems": True, "items": {"type": "string", "format": "colour"}}
    assert accepts(
        '[{"name": "f", "arguments": {"tags": ["a"]}}]', calls={"f": {"properties": {"tags": tags}}}
    )


SUMS = """
    # White space before a rule, comments and continued lines are all allowed.
    root ::= sum-of-terms "=" [0-9]{1, 3}
    sum-of-terms ::= Term ("+" Term)*
    Term ::= [a-c]+  # a variable
        | "(" sum-of-terms ")"
"""
LARK_SUMS = """
?start: sum "=" INT
sum: term ("+" term)* -> add
term: /[a-c]+/ | "(" sum ")"
%import common.INT
%ignore " "
"""


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        (SUMS, ["a=1", "(a+(bc+c))+a=123"], ["a=", "(a=1", "d=1", "a=1234", "a = 1"]),
        (LARK_SUMS, ["(a+bc)+a=123", "a + b = 1"], ["(a=1", "d=1"]),
        ('root ::= digits "0"\ndigits ::= [0-9]+', ["10", "100"], ["0", "11"]),
        (r'root ::= "\u00e9\x41\"/\\.\n" . [^\]"^a-c] [+*/-]', ['éA"/\\.\n\nd-'], ['éA"/\\.\n\n]-']),
        ('root ::= "a" ws ("b" | ) "🙂"\nws ::= | " " | ""', ["a🙂", "a b🙂"], ["a  🙂"]),
        ('root ::= "[" root? "]" | start\nstart ::= "x"', ["[[x]]", "[]"], ["[x"]),
    ],
    ids=range(6),
)
def test_a_grammar_may_be_ebnf_or_lark(accepts, grammar, good, bad):
    constraint = Constraint("grammar", grammar, "f")
    assert [text for text in good + bad if accepts(text, constraint)] == good
    assert accepts("Hm, so.</think>\n\n" + good[0], constraint, thinking="open")


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ("root ::= x", "no rule named 'x'"),
        ('answer ::= "a"', "no rule named 'root'"),
        ('root ::= "a"\nb ::= "b', "line 2 has an unexpected '\"'"),
        ('root ::= "a"\nroot ::= "b"', "line 2 has a second rule named 'root'"),
        (" ", "must be a grammar"),
    ],
)
def test_a_bad_grammar_is_refused_with_its_cause(accepts, grammar, cause):
    with pytest.raises(RequestError, match=cause):
        accepts("", Constraint("grammar", grammar, "f"))
