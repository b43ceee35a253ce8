"""The real `openai` and `anthropic` clients work against the server without changes."""

import json
import re
import unicodedata

import anthropic
import openai
import pydantic
import pytest

from tests.server.tools import HELLO, KEYS, SPEECH, TOOLS, WEATHER
from tests.support.checkpoints import EOS

pytestmark = pytest.mark.filterwarnings(
    "ignore:deprecated:DeprecationWarning"
)  # `completions.create` gives it.

ASK = {"model": "tiny", "messages": HELLO, "max_tokens": 400}
CLAUDE_TOOLS = [{"name": t["function"]["name"], "input_schema": t["function"]["parameters"]} for t in TOOLS]


class Forecast(pydantic.BaseModel):
    rain: bool
    snow: bool


@pytest.fixture
def gpt(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture
def claude(server):
    with anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0) as client:
        yield client


def whole_and_streamed(gpt, **asked):
    """Return the reply's only choice, after checking that streaming gives the same one."""

    def essence(choice):
        message = choice.message
        calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
        return message.content or "", getattr(message, "reasoning_content", ""), calls, choice.finish_reason

    asked = {**ASK, "seed": 1, **asked}
    [whole] = gpt.chat.completions.create(**asked).choices
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in gpt.chat.completions.create(**asked, stream=True):
        state.handle_chunk(chunk)
    [streamed] = state.current_completion_snapshot.choices
    assert essence(streamed) == essence(whole) and streamed.message.role == "assistant"
    assert streamed.logprobs == whole.logprobs
    return essence(whole)


def test_chat_streams_with_logprobs(gpt):
    assert [model.id for model in gpt.models.list()] == ["tiny"]
    asked = {
        "logprobs": True,
        "top_logprobs": 3,
        "reasoning_effort": "none",
        "extra_body": {"choice": ["Hi 🙂"]},
    }
    assert whole_and_streamed(gpt, **asked) == ("Hi 🙂", "", [], "stop")
    scores = gpt.chat.completions.create(**ASK, **asked).choices[0].logprobs.content
    assert b"".join(bytes(score.bytes) for score in scores) == "Hi 🙂<|im_end|>".encode()
    assert {len(score.top_logprobs) for score in scores} == {3}


def test_reasoning_content_and_calls_come_apart(gpt):
    calls = [("weather", '{"city": "Zürich"}'), ("now", "{}")]
    said = {"tools": TOOLS, "extra_body": {"choice": [SPEECH]}}
    assert whole_and_streamed(gpt, **said) == ("Let me see.", "Hm 🙂.", calls, "tool_calls")
    assert whole_and_streamed(gpt, **said, parallel_tool_calls=False)[2] == calls[:1]
    assert whole_and_streamed(gpt, **said, tool_choice="none") == (
        SPEECH.partition("</think>")[2],
        "Hm 🙂.",
        [],
        "stop",
    )


def test_a_call_that_max_tokens_cuts_ends_with_length(gpt):
    said = {"tools": TOOLS, "extra_body": {"choice": [SPEECH.replace("Zürich", "#" * 500)]}}
    _, _, [(name, arguments)], finish_reason = whole_and_streamed(gpt, **said, max_tokens=200)
    assert (name, finish_reason) == ("weather", "length")
    assert arguments.startswith('{"city": "###') and arguments.endswith("#")


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "weather"}}])
def test_a_forced_call_works_on_a_model_that_knows_nothing(gpt, choice):
    asked = {"tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False, "reasoning_effort": "none"}
    content, _, [(name, arguments)], finish_reason = whole_and_streamed(gpt, **asked)
    assert (content, finish_reason) == ("", "tool_calls")
    assert list(json.loads(arguments)) == {"weather": ["city", "metric"], "now": []}[name]
    assert choice == "required" or name == "weather"


def test_an_agent_sends_its_history_back(gpt, server):
    message = (
        gpt.chat.completions.create(**ASK, tools=TOOLS, extra_body={"choice": [SPEECH]}).choices[0].message
    )
    result = {
        "role": "tool",
        "tool_call_id": message.tool_calls[0].id,
        "content": [{"type": "text", "text": "Wet"}],
    }
    asked = {**ASK, "messages": [*HELLO, message, result], "tools": TOOLS, "max_tokens": 1}
    ids = gpt.chat.completions.create(**asked, extra_body={"return_token_ids": True}).prompt_token_ids
    prompt = server.json("/detokenize", {"tokens": ids})["prompt"]
    assert '"arguments": {"city": "Zürich"}' in prompt and "tool\nWet<|im_end|>" in prompt
    history = [*HELLO, message.model_dump(), result]
    assert server.json("/tokenize", {"messages": history, "tools": TOOLS})["tokens"] == ids


def test_structured_output_parses(gpt):
    asked = {**ASK, "reasoning_effort": "none"}
    assert isinstance(
        gpt.chat.completions.parse(**asked, response_format=Forecast).choices[0].message.parsed, Forecast
    )
    with gpt.chat.completions.stream(**asked, response_format=Forecast) as stream:
        assert isinstance(stream.get_final_completion().choices[0].message.parsed, Forecast)


def test_a_model_that_prefers_spaces_and_eos_still_finishes_its_object(gpt, server):
    space, newline, brace = (server.json("/tokenize", {"prompt": text})["tokens"][0] for text in " \n}")
    biased = {"logit_bias": {EOS: 100, space: 80, newline: 60, brace: 40}, "reasoning_effort": "none"}
    content, _, _, finish_reason = whole_and_streamed(gpt, **biased, response_format={"type": "json_object"})
    assert (content, finish_reason) == ("{ }", "stop")


def test_the_schema_binds_only_what_follows_the_thinking(gpt):
    asked = {"response_format": {"type": "json_schema", "json_schema": {"name": "w", "schema": WEATHER}}}
    thinking = {"chat_template_kwargs": {"enable_thinking": True}}
    content, reasoning, _, finish_reason = whole_and_streamed(
        gpt, **asked, max_tokens=30, extra_body=thinking
    )
    assert (content, finish_reason) == ("", "length") and reasoning and not reasoning.startswith("{")


@pytest.mark.parametrize(
    "spelling",
    [
        {"regex": "[0-9]{3}"},
        {"structured_outputs": {"regex": "[0-9]{3}"}},
        {"guided_choice": ["123"]},
        {"guided_grammar": "root ::= digit digit digit\ndigit ::= [0-9]"},
        {"structured_outputs": {"grammar": "start: DIGIT~3\nDIGIT: /[0-9]/"}},
        {"ebnf": "root ::= [0-9]{3}"},
        {"json_schema": {"const": 123}},
    ],
)
def test_regex_and_choice(gpt, spelling):
    text = gpt.completions.create(model="tiny", prompt="x", seed=1, extra_body=spelling).choices[0].text
    assert re.fullmatch("[0-9]{3}", text)


def test_a_digit_is_of_any_script_in_a_regex_but_ascii_in_a_schema(gpt):
    def answers(**spelling):
        reply = gpt.completions.create(model="tiny", prompt="x", seed=1, n=32, extra_body=spelling)
        return [choice.text for choice in reply.choices]

    texts = answers(regex=r"\d{3}")
    assert {len(text) for text in texts} == {3} and not all(map(str.isascii, texts))
    # The grammar may know a later Unicode than Python, which calls the newer digits unassigned (Cn).
    assert set(map(unicodedata.category, "".join(texts))) <= {"Nd", "Cn"}
    for text in answers(json_schema={"type": "string", "pattern": r"^\d{3}$"}):
        assert re.fullmatch("[0-9]{3}", json.loads(text))


def test_errors_reach_the_clients_as_their_own_types(gpt, claude, keyed):
    with pytest.raises(openai.BadRequestError) as refusal:
        gpt.chat.completions.create(**ASK, temperature=-1)
    assert refusal.value.param == "temperature"
    with pytest.raises(openai.NotFoundError, match="'tiny' is"):
        gpt.completions.create(model="other", prompt="x")
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    with pytest.raises(anthropic.BadRequestError, match="image"):
        claude.messages.create(**{**ASK, "messages": [{"role": "user", "content": [image]}]})
    with pytest.raises(anthropic.AuthenticationError):
        claude.with_options(base_url=keyed.url).messages.create(**ASK)
    assert gpt.with_options(base_url=f"{keyed.url}/v1", api_key=KEYS[1]).models.list().data


def message_whole_and_streamed(claude, **asked):
    def essence(message):
        blocks = [
            block.model_dump(include={"type", "text", "thinking", "signature", "name", "input"})
            for block in message.content
        ]
        return (
            blocks,
            message.stop_reason,
            message.stop_sequence,
            message.usage.input_tokens + message.usage.cache_read_input_tokens,
            message.usage.output_tokens,
        )

    asked = {**ASK, **asked, "extra_body": {"seed": 1, **asked.get("extra_body", {})}}
    whole = claude.messages.create(**asked)
    with claude.messages.stream(**asked) as stream:
        assert essence(stream.get_final_message()) == essence(whole)
    return whole


def test_messages_stream_and_stop(claude):
    message = message_whole_and_streamed(
        claude, system="Be brief.", max_tokens=30, extra_body={"ignore_eos": True}
    )
    assert (message.stop_reason, message.usage.output_tokens) == ("max_tokens", 30)
    counted = claude.messages.count_tokens(model="tiny", messages=HELLO, system="Be brief.")
    assert counted.input_tokens == message.usage.input_tokens + message.usage.cache_read_input_tokens
    text = message.content[0].text
    stopped = message_whole_and_streamed(
        claude, system="Be brief.", stop_sequences=[text[9:13]], extra_body={"ignore_eos": True}
    )
    assert (stopped.content[0].text, stopped.stop_reason) == (text.partition(text[9:13])[0], "stop_sequence")
    assert stopped.stop_sequence == text[9:13]


def test_messages_call_a_tool_and_take_its_result(claude, server):
    forced = {
        "tools": CLAUDE_TOOLS,
        "tool_choice": {"type": "tool", "name": "weather"},
        "thinking": {"type": "disabled"},
    }
    message = message_whole_and_streamed(claude, **forced)
    [use] = message.content
    assert (message.stop_reason, use.name, list(use.input)) == ("tool_use", "weather", ["city", "metric"])
    result = [
        {"type": "tool_result", "tool_use_id": use.id, "content": "Wet"},
        {"type": "text", "text": "So?"},
    ]
    history = [*HELLO, {"role": "assistant", "content": message.content}, {"role": "user", "content": result}]
    history.append({"role": "assistant", "content": "It is"})
    reply = claude.messages.create(
        model="tiny", messages=history, max_tokens=1, extra_body={"return_token_ids": True}
    )
    prompt = server.json("/detokenize", {"tokens": reply.prompt_token_ids})["prompt"]
    assert json.dumps(use.input, ensure_ascii=False) in prompt
    assert prompt.endswith(
        "tool\nWet<|im_end|>\n<|im_start|>user\nSo?<|im_end|>\n<|im_start|>assistant\nIt is"
    )


def test_messages_think_and_give_structured_output(claude):
    thought = message_whole_and_streamed(
        claude, thinking={"type": "enabled", "budget_tokens": 1024}, max_tokens=9
    )
    assert [block.type for block in thought.content] == ["thinking"]
    parsed = claude.messages.parse(**ASK, thinking={"type": "disabled"}, output_format=Forecast)
    assert isinstance(parsed.parsed_output, Forecast)
