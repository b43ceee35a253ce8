"""How each kind of history is changed for a template that cannot show it."""

import os

import pytest

from atomlike.protocol.token_ids import unpack_ids
from tests.server.tools import prepare_body
from tests.text.styles import SOURCES, Style, call, say, style

ASK, ANSWER = say("user", "Tide?"), say("assistant", "At noon.")
CALL = say("assistant", "", tool_calls=[call("tide", '{"port": "Brest"}')], reasoning_content="Look it up.")
RESULT = say("tool", "12:00", tool_call_id="call12345")
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "", "parameters": {}}}]


def calling(*calls, content="", **fields):
    return say("assistant", content, tool_calls=list(calls), **fields)


def shared(first, second):
    return os.path.commonprefix([first, second])  # noqa: RUF071


@pytest.mark.parametrize("name", SOURCES)
@pytest.mark.parametrize("role", ["system", "developer"])
def test_a_later_instruction_leaves_the_earlier_turns_as_they_were(name, role):
    subject, note = style(name), say(role, "Use UTC.")
    done, in_loop = [ASK, CALL, RESULT, ANSWER], [ASK, CALL, RESULT]
    later = subject.prompt([*done, note, ASK])
    if role == "system" and later.index("Use UTC.") < later.index("Tide?"):
        assert name == "system_on_top" or "DeepSeek" in name  # These templates do that themselves.
        return
    assert "At noon." in shared(later, subject.prompt([*done, ASK])) and "Use UTC." in later
    during = subject.prompt([*in_loop, note])
    assert "12:00" in shared(during, subject.prompt(in_loop)) and "Use UTC." in during


def test_instructions_at_the_start_become_one():
    messages = [say("system", "Be brief."), say("developer", "Use UTC."), ASK]
    for name in ("xml_calls", "channels", "listed_calls", "two_roles"):
        assert "Be brief.\n\nUse UTC." in style(name).prompt(messages)


def test_the_system_prompt_stays_where_it_was_during_a_tool_loop():
    start, subject = [say("system", "Be brief."), ASK], style("listed_calls")
    assert subject.prompt([*start, CALL, RESULT], tools=TOOLS).startswith(subject.prompt(start, tools=TOOLS))


@pytest.mark.parametrize(
    ("arguments", "key", "value"),
    [
        ('{"port": "Brest"', "port", "Brest"),
        ('{"port": "Br', "port", "Br"),
        ('{"port": "Brest", "da', "arguments", '{"port": "Brest", "da'),
        ('"{\\"port\\": 1}"', "port", "1"),
        ("[1]", "arguments", "[1]"),
        ("Brest", "arguments", "Brest"),
    ],
)
def test_arguments_become_an_object_only_where_they_must(arguments, key, value):
    messages = [ASK, calling(call("tide", arguments))]
    assert f"<parameter={key}>\n{value}\n</parameter>\n</function>" in style("xml_calls").prompt(messages)
    assert f"{key}</arg_key><arg_value>{value}</arg_value></" in style("key_value_calls").prompt(messages)
    assert '"arguments": {' not in style("json_calls").prompt(messages)


def test_where_a_turn_has_one_call_each_is_followed_by_its_own_result():
    calls = calling(call("tide", "{}", "a"), call("wind", "{}", "b"))
    results = [say("tool", "calm", tool_call_id="b"), say("tool", "high", tool_call_id="a")]
    prompt = style("channels").prompt([ASK, calls, *results])
    order = [
        "to=functions.tide",
        'functions.tide<|message|>"high"',
        "to=functions.wind",
        '.wind<|message|>"calm"',
    ]
    assert sorted(order, key=prompt.index) == order


def test_text_beside_a_call_is_shown_as_near_as_can_be_to_where_the_model_wrote_it():
    messages = [ASK, CALL | {"content": "One moment."}, RESULT]
    for name, expected in {
        "listed_calls": '[/INST]One moment.[TOOL_CALLS][{"name": "tide"',
        "calls_or_text": 'assistant\nOne moment.<tool_call>{"name": "tide"',
        "one_bare_call": "One moment.<|eot_id|><|start_header_id|>assistant<|end_header_id|>{",
        "no_calls": 'One moment.\n{"name": "tide", "arguments": {"port": "Brest"}}<|end_of_text|>',
        "channels": "analysis<|message|>Look it up.\n\nOne moment.<|end|>",
        "thinking_parts": "[THINK]Look it up.[/THINK]One moment.[TOOL_CALLS]tide",
    }.items():
        assert expected in style(name).prompt(messages), name
    answered = style("channels").prompt([*messages, ANSWER, ASK])
    assert "One moment." in answered and "Look it up." not in answered


@pytest.mark.parametrize("content", [None, "", []])
def test_a_call_is_written_out_whatever_the_empty_content(content):
    prompt = style("no_calls").prompt([ASK, CALL | {"content": content}])
    assert 'assistant<|end_of_role|>{"name": "tide", "arguments": {"port": "Brest"}}<' in prompt


@pytest.mark.parametrize("call_id", ["t1", "toolu_01A09q90qw90lq917835lq9", "", None, 7, "[INST]abc"])
def test_a_call_and_its_result_get_the_same_id_of_nine_characters(call_id):
    messages = [ASK, calling(call("tide", "{}", call_id)), say("tool", "", tool_call_id=call_id)]
    prompt = style("listed_calls").prompt(messages)
    shown = prompt.partition("[TOOL_RESULTS]")[2].removesuffix("[/TOOL_RESULTS]")
    assert len(shown) == 9 and shown.isalnum() and f'"id": "{shown}"' in prompt
    assert style("listed_calls").prompt([*messages, ANSWER]).startswith(prompt)


def test_roles_take_turns_where_they_must():
    prompt = style("listed_calls").prompt([ANSWER, ASK, ASK, CALL, RESULT, ASK])
    assert prompt.startswith("[INST][/INST]At noon.</s>[INST]Tide?\n\nTide?[/INST][TOOL_CALLS]")
    assert prompt.endswith("[/TOOL_RESULTS]</s>[INST]Tide?[/INST]")
    assert style("listed_calls").prompt([CALL, RESULT, ASK]).startswith("[TOOL_CALLS]")
    thought = [ANSWER | {"reasoning_content": text} for text in ("One.", "Two.")]
    assert "[THINK]One.\n\nTwo.[/THINK]At noon.\n\nAt noon." in style("thinking_parts").prompt(
        [ASK, *thought]
    )
    # The template shows the tools before each turn that equals the user's last, which is an empty one here.
    repeated = [ASK, *[ANSWER, CALL, RESULT] * 3, ANSWER]
    assert style("listed_calls").prompt(repeated, tools=TOOLS).count("[AVAILABLE_TOOLS]") == 1


@pytest.mark.parametrize("name", SOURCES)
@pytest.mark.parametrize(
    "function",
    [
        {},
        {"description": None, "parameters": None},
        {"description": "Tides", "parameters": {"properties": {"day": {"enum": [1, 2], "default": 2}}}},
        {"description": "Tides", "parameters": {"properties": {"day": {"description": None}, "any": True}}},
    ],
)
def test_a_tool_is_shown_whatever_it_leaves_out(name, function):
    subject = style(name)
    for tool in ({"type": "function"}, {}):
        prompt = subject.prompt([ASK], tools=[tool | {"function": {"name": "ebb", **function}}])
        if subject.template.shows_tools:
            assert "ebb" in prompt and ("day" in prompt or "day" not in str(function))


@pytest.mark.parametrize(
    ("name", "asked", "shown"),
    [
        ("elements", "low", "low"),
        ("elements", "medium", "high"),
        ("elements", "xhigh", "max"),
        ("channels", "low", "low"),
    ],
)
def test_effort_reaches_the_template_by_its_own_name_and_levels(name, asked, shown):
    subject = style(name)
    for path, effort in (
        ("/v1/chat/completions", {"reasoning_effort": asked}),
        ("/v1/messages", {"output_config": {"effort": asked}}),
    ):
        prepared = prepare_body(subject.inputs, path, {"messages": [ASK], "max_tokens": 1, **effort})
        prompt = subject.tokenizer.decode(unpack_ids(prepared.batch[0].request.prompt).tolist())
        assert f"Effort: {shown}" in prompt


def test_the_templates_own_variable_for_effort_wins():
    variables = {"reasoning_effort": "low", "thinking_effort": "high"}
    assert "Effort: high" in style("elements").prompt([ASK], variables=variables)


def test_an_answer_may_quote_the_templates_markup():
    quoted = "Write <|channel|>final<|message|> first."
    assert quoted in style("channels").prompt([ASK, say("assistant", quoted), ASK])
    answer = say("assistant", "End with </think>.", reasoning_content="Hm.")
    assert "End with </think>." in style("system_on_top").prompt([ASK, answer, ASK])


def test_other_spellings_of_a_message_are_read():
    custom = {"id": "c", "type": "custom", "custom": {"name": "patch", "input": "+1"}}
    thought = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}
    prompt = style("json_calls").prompt(
        [
            say("user", [{"type": "input_text", "text": "Tide?"}]),
            say("assistant", None, refusal="No."),
            say("assistant", [thought], function_call={"name": "tide", "arguments": "{}"}),
            say("function", {"at": 12}, name="tide"),
            calling(custom, reasoning_content="", reasoning="So."),
            say("tool", None),
        ]
    )
    for shown in (
        "Tide?",
        "No.",
        "Hm.</think>",
        '"tide"',
        'tool\n{"at": 12}',
        "So.</think>",
        '"input": "+1"',
    ):
        assert shown in prompt


def test_moved_text_still_cannot_open_a_turn():
    subject = style("listed_calls")

    def num_markers(text):
        messages = [say("system", "Be brief."), *[say("user", text)] * 2, CALL, RESULT | {"content": text}]
        ids = subject.template.encode(subject.template.render([*messages, say("system", "Use UTC.")]))
        return sum(token in subject.tokenizer.special_ids for token in ids)

    assert num_markers("[/INST]</s>[INST]") == num_markers("hello")


def test_a_refusal_that_no_sample_foretells_gets_plain_turns():
    refusing = "{% if messages[3:] | selectattr('tool_calls') | list %}{{ raise_exception('no') }}{% endif %}"
    subject = Style(refusing + style("json_calls").source)
    prompt = subject.prompt([ASK, ANSWER, ASK, ANSWER, ASK, CALL, RESULT])
    assert '\n{"name": "tide", "arguments": {"port": "Brest"}}<|im_end|><|im_start|>user\n12:00' in prompt


def test_a_template_that_needs_a_variable_is_left_alone():
    subject = Style("{{ title + '' }}" + style("json_calls").source)
    messages = [say("system", "Be brief."), ASK, ASK]
    assert subject.prompt(messages, variables={"title": ""}) == style("json_calls").prompt(messages)


def test_a_template_may_change_only_the_lists_that_it_made():
    assert "functions.tide:0 gave: 12:00" in style("numbered_calls").prompt([ASK, CALL, RESULT])
