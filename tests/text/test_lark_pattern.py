"""A Lark grammar's pattern takes the same strings as the grammar, with llguidance as the oracle."""

import itertools
import json

import llguidance
import pytest

from atomlike.text.lark_pattern import lark_pattern
from atomlike.text.rules import json_rule

TOKENIZER = llguidance.LLTokenizer("byte")
SUMS = 'start: sum\n?sum: atom ("+" atom)* -> add\natom: "1" | "(" sum ")"  // A comment.'


def matcher_for(grammar):
    matcher = llguidance.LLMatcher(TOKENIZER, llguidance.LLMatcher.grammar_from_lark(grammar), log_level=0)
    assert not matcher.is_error(), matcher.get_error()

    def accepts(text):
        each = matcher.deep_copy()
        return all(map(each.consume_token, text.encode())) and each.is_accepting()

    return accepts


def as_json_string(grammar):
    accepts = matcher_for(
        "start: " + json_rule({"type": "string", "pattern": f"^{lark_pattern(grammar)}$"}, "")
    )
    return lambda text: accepts(json.dumps(text, ensure_ascii=False))


@pytest.mark.parametrize(
    ("grammar", "alphabet"),
    [
        (SUMS, "1+()"),
        ('start: line+ "." LF?\nline: ("+" | "\\"") /(.+)/ LF\n%import common.LF', '+".\n'),
        ('start: [A] "é"i ~ 1 .. 2\n  | "\\\\" /b|a/i\nA: "a".."b"', "aBéÉ\\"),
        ('start: N ("," N)*\n%import common.INT -> N\n%import common (WS_INLINE)\n%ignore WS_INLINE', "1, "),
    ],
)
def test_the_pattern_agrees_with_the_grammar(grammar, alphabet):
    texts = ["".join(each) for length in range(5) for each in itertools.product(alphabet, repeat=length)]
    # Lark also ignores text at the two ends, which llguidance does not.
    texts = [text for text in texts if text == text.strip(" ")]
    expected = list(filter(matcher_for(grammar), texts))
    assert len(expected) > 2 and list(filter(as_json_string(grammar), texts)) == expected


def test_recursion_is_unrolled_as_far_as_the_size_allows():
    accepts = as_json_string('start: "(" start ")" | "1"')
    assert [accepts("(" * depth + "1" + ")" * depth) for depth in (7, 8)] == [True, False]


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ("begin: /a/", "no rule named 'start'"),
        ("start: /a/\nb: %json {}", "line 2"),
        ("start: A\n%import common.SH", "common.SH"),
        (
            "start: r0\n" + "".join(f"r{i}: r{i + 1} r{i + 1}\n" for i in range(30)) + "r30:",
            "pattern of over",
        ),
    ],
)
def test_a_grammar_that_no_pattern_can_stand_for_is_refused(grammar, cause):
    with pytest.raises(ValueError, match=cause):
        lark_pattern(grammar)
