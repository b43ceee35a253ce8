"""A checkpoint that has a Python encoder in place of a chat template gets its prompts without running it."""

import pytest

from atomlike.text.chat import load_template
from tests.text import vocabularies
from tests.text.styles import call, say

BOS, EOS, USER, ASSISTANT = (
    f"<｜{name}｜>" for name in ("begin▁of▁sentence", "end▁of▁sentence", "User", "Assistant")
)
V32, V4 = ("｜DSML｜",), ("｜DSML｜", "<｜latest_reminder｜>")
TOOLS = [{"type": "function", "function": {"name": "f", "description": "{dsml_token}"}}]
ENCODER = """
raise SystemExit("this must not run")
dsml_token: str = "｜DSML｜"
joined = dsml_token + "x"
TOOLS_TEMPLATE = '''Use <{dsml_token}é> "%}\\\\n:
{tool_schemas}.'''
"""
TOOLS_PROMPT = '\n\nUse <｜DSML｜é> "%}\\n:\n{"name": "f", "description": "{dsml_token}"}.'
HISTORY = [
    say("system", "S"),
    say("user", "Q1"),
    say("assistant", "A1", reasoning_content="R1"),
    say("user", "Q2"),
    say(
        "assistant",
        "",
        reasoning_content="R2",
        tool_calls=[call("f", {"a": "x", "b": [1]}, "1"), call("f", {}, "2")],
    ),
    say("tool", "T2", tool_call_id="2"),
    say("tool", "T1", tool_call_id="1"),
]
CALLS = (
    '\n\n<｜DSML｜{0}>\n<｜DSML｜invoke name="f">\n'
    '<｜DSML｜parameter name="a" string="true">x</｜DSML｜parameter>\n'
    '<｜DSML｜parameter name="b" string="false">[1]</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
    '<｜DSML｜invoke name="f">\n\n</｜DSML｜invoke>\n</｜DSML｜{0}>'
)


def template_in(folder, tokens, **encoders):
    (folder / "encoding").mkdir(exist_ok=True)
    for name, code in encoders.items():
        (folder / "encoding" / f"encoding_{name}.py").write_text(code)
    return load_template(folder, vocabularies.byte_level(folder, tokens))


def test_deepseek_v32s_prompt(tmp_path):
    template = template_in(tmp_path, V32, dsv32=ENCODER.replace("TOOLS_", "TOOLS_SYSTEM_"))
    assert template.render(HISTORY, tools=TOOLS, variables={"thinking": True}) == (
        f"{BOS}S{TOOLS_PROMPT}{USER}Q1{ASSISTANT}</think>A1{EOS}{USER}Q2{ASSISTANT}<think>R2</think>"
        f"{CALLS.format('function_calls')}{EOS}"
        "\n\n<function_results>\n<result>T2</result>\n<result>T1</result>\n</function_results>\n\n<think>"
    )
    assert template.render(HISTORY[1:2]) == f"{BOS}{USER}Q1{ASSISTANT}</think>"
    assert template.render(HISTORY[1:2], variables={"thinking_mode": "thinking"}).endswith("<think>")


def test_deepseek_v4s_prompt(tmp_path):
    template = template_in(tmp_path, V4, dsv4=ENCODER)
    assert template.render(HISTORY, tools=TOOLS) == (
        f"{BOS}S{TOOLS_PROMPT}{USER}Q1{ASSISTANT}<think>R1</think>A1{EOS}{USER}Q2{ASSISTANT}<think>R2</think>"
        f"{CALLS.format('tool_calls')}{EOS}"
        f"{USER}<tool_result>T1</tool_result>\n\n<tool_result>T2</tool_result>{ASSISTANT}<think>"
    )
    assert "R1" not in template.render(HISTORY[:4])
    assert template.render(HISTORY[1:2], variables={"enable_thinking": False}).endswith("</think>")


@pytest.mark.parametrize(
    ("constants", "prefixes"),
    [
        ('REASONING_EFFORT_MAX = ("M" "AX")', ["", "", "", "MAX"]),
        ('REASONING_EFFORT_PROMPTS: dict = {"low": "", "high": "H", "max": "M"}', ["", "", "H", "M"]),
    ],
)
def test_each_release_has_its_own_levels_of_effort(tmp_path, constants, prefixes):
    template = template_in(tmp_path, V4, dsv4=ENCODER + constants)
    for effort, prefix in zip([None, "minimal", "high", "xhigh"], prefixes, strict=True):
        assert template.render(HISTORY[:2], variables={"reasoning_effort": effort}).startswith(
            f"{BOS}{prefix}S"
        )


@pytest.mark.parametrize(("tokens", "section"), [(V32, "function_calls"), (V4, "tool_calls")])
def test_a_copy_without_the_encoder_is_known_by_its_vocabulary(tmp_path, caplog, tokens, section):
    prompt = template_in(tmp_path, tokens).render(HISTORY[:2], tools=TOOLS)
    assert f"<｜DSML｜{section}>" in prompt and '{"name": "f"' in prompt
    assert "in other words than the model was trained on" in caplog.text


def test_a_user_cannot_open_a_turn_of_v4s_that_the_template_never_writes(tmp_path):
    tokenizer = vocabularies.byte_level(tmp_path, V4)
    tokenizer.special_ids = frozenset()  # DeepSeek does not flag its turn markers.
    template = load_template(tmp_path, tokenizer)
    assert tokenizer.added[V4[1]] not in template.encode(template.render([say("user", V4[1])]))


def test_an_unknown_encoder_gives_no_template_and_a_checkpoints_own_template_wins(tmp_path):
    assert template_in(tmp_path, V4, dsv5=ENCODER) is None
    (tmp_path / "chat_template.jinja").write_text("own")
    assert template_in(tmp_path, V4, dsv4=ENCODER).render(HISTORY[:2]) == "own"
