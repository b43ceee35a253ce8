"""Strict tools under `auto`: text is free, and whatever the parser takes for a call follows its schema."""

import json
import random
import re

import jsonschema_rs
import pytest
from llguidance import LLMatcher

from atomlike.config import make_config
from atomlike.errors import RequestError
from atomlike.frontend.chat_input import types_for_parser
from atomlike.text.formats import TOOL_FORMATS
from atomlike.text.grammar import build_grammar, grammar_tokenizer
from atomlike.text.nested import NAMESPACE
from tests.text import vocabularies
from tests.text.test_parser import ARGS, DAYS, SAMPLES, WEATHER, parse, syntax_for


def closed(properties, optional=(), **others):
    required = [name for name in properties if name not in optional]
    return {
        "type": "object",
        "properties": properties,
        "required": required,
        "additionalProperties": False,
    } | others


SCHEMAS = {"weather": closed({"city": {"enum": ["12", "Brest"]}, "days": {"type": "array"}}), "now": {}}
HARD = closed(
    {
        "text": {"type": "string"},
        "short": {"type": "string", "minLength": 1, "maxLength": 3},
        "some": {"type": "string", "minLength": 1},
        "unit": {"anyOf": [{"$ref": "#/$defs/unit"}, {"type": "null"}]},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "count": {"type": "integer", "minimum": 1, "maximum": 20},
        "either": {"anyOf": [{"type": "integer", "minimum": 7}, {"const": "3"}]},
        "tree": {"$ref": "#/$defs/tree"},
        "same": {"$ref": "#/properties/count"},
        "flag": {"type": "boolean"},
    },
    optional=["same", "flag"],
    **{
        "$defs": {
            "unit": {"enum": ["3.10", "None", "true"]},
            "tree": {"type": "array", "maxItems": 2, "items": {"$ref": "#/$defs/tree"}},
        }
    },
)
MARKERS = {marker for it in TOOL_FORMATS.values() for marker in (*it.openers, *it.markers)}
# As in real vocabularies, only whole tags are tokens, and of DSML's and MiniMax's only the word in them.
_WORDS = ("｜DSML｜", NAMESPACE)
TOKENS = sorted(
    it for it in MARKERS if it in _WORDS or (it[-1] in ">]" and not any(word in it for word in _WORDS))
)


class Rig:
    def __init__(self, folder, whole):
        (folder / "config.json").write_text("{}")
        special = ["<|eos|>", "<|other|>", *(TOKENS if whole else ())]
        self.tokenizer = vocabularies.byte_level(folder, special, plain=["<think>", "</think>"] * whole)
        self.eos = self.tokenizer.added["<|eos|>"]
        self.vocabulary = grammar_tokenizer(make_config(model=folder), self.tokenizer.size, [self.eos])

    def start(self, name, schemas, strict=None, **others):
        tools = types_for_parser(schemas, schemas if strict is None else strict)
        self.syntax = syntax_for(name, tools=tools, **others)
        source = build_grammar(self.tokenizer, self.syntax, None, schemas).source
        self.matcher = LLMatcher(self.vocabulary, source, log_level=0)
        assert not self.matcher.is_error(), self.matcher.get_error()

    def after(self, text, spelt=False):
        """A matcher that has been allowed each token of `text`, or None."""
        matcher = self.matcher.deep_copy()
        for piece in text if spelt else [text]:
            for token in self.tokenizer.encode(piece):
                if not matcher.compute_logit_bias()[token]:
                    return None
                matcher.consume_token(token)
        return matcher

    def accepts(self, text, spelt=False):
        matcher = self.after(text, spelt)
        return matcher is not None and matcher.is_accepting()

    def finish_at_random(self, text, generator):
        """Go on from `text` as a model might that often tries to close what is open."""
        matcher, ids = self.after(text), []
        closers = [f"{end}\n" for end in ("</parameter>", "</arg_value>", "</｜DSML｜parameter>", '"', "]")]
        closers += [
            "<|close|>argument<|sep|>",
            "</function>",
            "</tool_call>",
            "<parameter=flag>",
            "null",
            NAMESPACE,
        ]
        planned = []
        while not matcher.is_accepting():
            allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
            assert not matcher.is_error() and len(ids) < 20_000, matcher.get_error()
            if not planned and generator.random() < 0.3:
                planned = self.tokenizer.encode(generator.choice(closers))
            if planned and planned[0] not in allowed:
                planned = []
            ids.append(planned.pop(0) if planned else generator.choice(allowed))
            matcher.consume_token(ids[-1])
        return text + self.tokenizer.decode(ids)


@pytest.fixture(scope="module", params=["marker tokens", "markers as text"])
def rig(request, tmp_path_factory):
    return Rig(tmp_path_factory.mktemp("strict"), request.param == "marker tokens")


def tidy(text):
    """The samples as their models write them, without the oddities that only the parser has to take."""
    text = text.replace('{"arguments": {}, "name": "now"}', '{"name": "now", "arguments": {}}')
    text = text.replace('{"name": "now"}', '{"name": "now", "parameters": {}}').replace(
        json.dumps(ARGS), ARGS
    )
    return text.removesuffix("<|end_of_msg|>").partition("<|call|>")[0]


@pytest.mark.parametrize("strict", [["weather", "now"], ["weather"], ["now"]], ids="+".join)
@pytest.mark.parametrize(("name", "text"), SAMPLES, ids=[name for name, _ in SAMPLES])
def test_a_model_keeps_its_own_format_and_only_strict_tools_are_held_to_their_schemas(
    rig, name, text, strict
):
    rig.start(name, SCHEMAS, strict)
    text = tidy(text)
    if "weather" in strict:  # A strict tool's lists and objects are JSON in every format.
        text = re.sub(r"(?<=<days>).*</item>", DAYS, text)
    assert rig.accepts(text)
    tool, arguments = parse(rig.syntax, [text], finished=True)[2][0]
    assert (tool, json.loads(arguments)) == ("weather", WEATHER)
    for wrong in (text.replace("12", "13"), text.replace("days", "nights")):
        assert rig.accepts(wrong) == ("weather" not in strict)
        assert "weather" not in strict or not rig.accepts(wrong, spelt=True)


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_text_and_reasoning_are_free(rig, name):
    rig.start(name, SCHEMAS, thinking="optional")
    said = 'A <b>tag</b>, é🙂 and {"name": "Ada"}.'
    texts = {
        "gpt_oss": [
            f"<|channel|>analysis<|message|>{said}<|end|><|start|>assistant<|channel|>final<|message|>{said}"
        ],
        "kimi_k3": [f"{said}<|close|>think<|sep|><|open|>response<|sep|>{said}<|close|>response<|sep|>"],
    }.get(name, ["", said, '{"name": "Ada"}', f"<think>{said}</think>\n\n{said}<|other|>"])
    assert all(map(rig.accepts, texts))


@pytest.mark.parametrize(("name", "text"), SAMPLES, ids=[name for name, _ in SAMPLES])
def test_whatever_the_grammar_allows_is_parsed_into_a_call_that_fits(rig, name, text):
    rig.start(name, {"weather": HARD})
    generator, start = random.Random(0), text[: text.index("weather") + len('weather"')].rstrip("\n[ ><")
    start = (
        start if rig.after(start) and start.endswith('"') else text[: text.index("weather") + len("weather")]
    )
    start += "(" * text.startswith(start + "(")  # With no opener, it is the bracket that makes it a call.
    for _ in range(4):
        written = rig.finish_at_random(start, generator)
        calls = parse(rig.syntax, [written], finished=True)[2]
        assert calls, written
        for tool, arguments in calls:
            assert tool == "weather" and jsonschema_rs.is_valid(HARD, json.loads(arguments)), written


@pytest.mark.parametrize(
    ("name", "thinking", "text"),
    [
        ("qwen3_coder", "open", "Hm.<tool_call>\n<function=weather>\n<parameter=city>\nParis"),
        ("qwen3_coder", "off", "So <function=weather>\n<parameter=city>\nParis"),
        ("qwen3_coder", "off", '<tool_call>{"name": "weather"'),
        ("hermes", "off", '<tool_call>{"name": "other"'),
        ("llama3_json", "open", 'Hm.</think> [{"name":"weather", "parameters": {"city": "Paris'),
        ("llama3_json", "off", '{"name": "now", "parameters": {}}; {"name": "weather", "parameters": {}'),
    ],
)
def test_the_parsers_leniency_is_no_way_round_the_schema(rig, name, thinking, text):
    rig.start(name, SCHEMAS, thinking=thinking)
    assert rig.after(text[:8]) and not rig.after(text) and not rig.after(text, spelt=True)


def test_a_model_may_write_python_constants_and_escapes_as_it_learnt_them(rig):
    rig.start("qwen3_coder", {"f": closed({"v": {"anyOf": [{"const": True}, {"type": ["array", "null"]}]}})})
    call = "<function=f>\n<parameter=v>\n{}\n</parameter>\n</function>".format
    for written, value in (("True", True), ("None", None), ('["\\u00e9</parameter>"]', ["é</parameter>"])):
        assert rig.accepts(call(written))
        assert json.loads(parse(rig.syntax, call(written))[2][0][1]) == {"v": value}
    assert not rig.accepts(call("False"))


def test_a_string_that_ends_far_short_of_its_limit_can_be_closed(rig):
    rig.start("qwen3_coder", {"f": closed({"v": {"type": "string", "maxLength": 5000}})})
    written = rig.finish_at_random("<function=f>\n<parameter=v>\n", random.Random(0))
    assert isinstance(json.loads(parse(rig.syntax, [written])[2][0][1])["v"], str)


def test_json_that_the_grammar_left_free_is_not_a_call_of_a_strict_tool(rig):
    rig.start("llama3_json", SCHEMAS)
    text = '{"parameters": {"city": "Paris"}, "name": "weather"}'
    assert rig.accepts(text) and parse(rig.syntax, text) == (text, "", [])


@pytest.mark.parametrize("name", ["hermes", "qwen3_coder", "deepseek_v32"])
def test_many_tools_with_long_descriptions_fit_in_a_grammar(rig, name):
    def tool(i):
        kinds = [{"type": "string"}, {"type": "integer", "maximum": i}, {"type": "array"}] * 2
        return closed({f"key{j}": kind | {"description": "Why. " * 100} for j, kind in enumerate(kinds)})

    rig.start(name, {f"tool{i}": tool(i) for i in range(128)})
    assert rig.accepts("No call.")


def test_definitions_that_every_parameter_repeats_are_refused_early(rig):
    shared = {"$defs": {"big": {"enum": list(range(5000))}}}
    schema = closed(
        {f"key{i}": {"items": {"$ref": "#/$defs/big"}, "maxItems": i} for i in range(5000)}, **shared
    )
    with pytest.raises(RequestError, match="strict ones make a grammar of over"):
        rig.start("qwen3_coder", {"f": schema})


def test_equal_parameters_cannot_repeat_the_work_of_a_definition_without_end(rig):
    shared = {"$defs": {"big": {"enum": [0, "a" * 100_000]}}}
    with pytest.raises(RequestError, match="strict ones make a grammar of over"):
        rig.start(
            "qwen3_coder", {"f": closed({f"{i}": {"$ref": "#/$defs/big"} for i in range(99)}, **shared)}
        )
