"""Stop strings and the parsers do work that is linear in the text, whatever the text is."""

import sys

import pytest

from atomlike.text.nested import NAMESPACE
from atomlike.text.parameters import ToolTypes
from atomlike.text.parser import OutputSyntax, Parser
from atomlike.text.scanner import Scanner
from atomlike.text.stops import StopStrings


def calls_made_by(work):
    count = 0

    def note(_frame, event, _argument):
        nonlocal count
        count += event in ("call", "c_call")

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    return count


def test_64_long_stops_that_keep_nearly_matching():
    # Each stop matches a run of "a" up to a different point, and the last matches all but its own end.
    stops = StopStrings([("a" * (16 * i + 15)).ljust(1024, "b") for i in range(64)])
    pieces, sent = ["aaaa"] * 400, []
    assert calls_made_by(lambda: sent.extend(map(stops.push, pieces))) < 10 * 1600
    assert ("".join(sent), stops.held, stops.matched) == ("a" * 577, "a" * 1023, None)
    assert (stops.push("b"), stops.matched) == ("", "a" * 1023 + "b")


SECTION = "<|tool_calls_section_begin|><|tool_call_begin|>"
# The format, how the text starts, and what it then repeats.
HARD_TEXTS = [
    ("hermes", "", " "),
    ("hermes", "<think>a", "\n"),
    ("hermes", "<think></think>a", " "),
    ("hermes", "<tool_call>", " "),
    ("hermes", '<tool_call>{"name": "f", "arguments": {"a": "', '\\"'),
    ("mistral", "", '[TOOL_CALLS]{"a": ['),
    ("kimi_k2", "", SECTION),
    ("qwen3_coder", "", "<tool_call>"),
    ("glm45", "<tool_call>", "a"),
    ("mistral", "", "[TOOL_CALLS]a b"),
    ("qwen3_coder", "", "<function=g>"),
    ("qwen3_coder", "<function=f><parameter=name>", "</function> <parameter=name></parameter>x"),
    ("qwen3_coder", "<function=f><parameter=name>[", " "),
    ("qwen3_coder", "<think>", "<function=f><parameter=a>1</parameter></function>so"),
    ("qwen3_coder", "<think>", "<function=g><parameter=a>"),
    ("deepseek_v32", "", "<｜DSML｜tool_calls>"),
    ("minimax_m3", f'{NAMESPACE}<invoke name="f">', f"{NAMESPACE}<item>"),
    ("pythonic", "[f(name=", "[('a', "),
]


@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize(("name", "start", "repeated"), HARD_TEXTS)
def test_four_times_the_text_is_about_four_times_the_work(monkeypatch, name, start, repeated, streamed):
    """Each use of a scanner's unread text may search or copy all of it, so that is what is counted."""
    seen = 0

    def read_text(scanner):
        nonlocal seen
        seen += len(scanner.counted_text) + 1
        return scanner.counted_text

    counted = property(read_text, lambda scanner, text: setattr(scanner, "counted_text", text))
    monkeypatch.setattr(Scanner, "text", counted, raising=False)

    def work_for(length):
        text, before = start + repeated * (length // len(repeated)), seen
        parser = Parser(OutputSyntax(thinking="optional", tool_format=name, tools={"f": ToolTypes()}))
        chunks = [text[at : at + 4] for at in range(0, len(text), 4)] if streamed else [text]
        pieces = [piece for chunk in chunks for piece in parser.push(chunk)] + parser.push("", last=True)
        if "think" not in start and "name" not in start:
            assert "".join(piece.text for piece in pieces) == text
        return seen - before

    assert work_for(6000) < 6 * work_for(1500)
