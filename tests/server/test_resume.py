"""A stream that another server began goes on exactly where it stopped, wherever that was."""

import pytest

from tests.server.tools import HELLO, SPEECH, TOOLS, WEATHER
from tests.support.pd import lasting

COMMON = {"max_tokens": 300, "seed": 4, "return_token_ids": True, "stream_options": {"include_usage": True}}


def message(events):
    """Split a chat stream into characters, each labelled with the field or the call that it belongs to."""
    labelled = []
    for choice in (choice for event in events for choice in event["choices"]):
        delta = choice["delta"]
        labelled += [("role", delta["role"])] if "role" in delta else []
        labelled += [(key, char) for key in ("reasoning_content", "content") for char in delta.get(key, "")]
        for call in delta.get("tool_calls", ()):
            labelled += [(call["index"], call["function"]["name"])] if "id" in call else []
            labelled += [(call["index"], char) for char in call["function"]["arguments"]]
    return sorted(labelled, key=lambda part: str(part[0]))


@pytest.mark.parametrize("stop", [None, '"now"', "see.\n<tool_call>{}"])
def test_chat_resumes_inside_characters_markers_stop_prefixes_and_calls(server, stop):
    path = "/v1/chat/completions"
    body = {**COMMON, "messages": HELLO, "tools": TOOLS, "choice": [SPEECH], "stop": stop}
    *whole, usage = server.stream(path, body)
    ids = [token for event in whole for token in event["choices"][0]["token_ids"]]
    for sent in range(1, len(whole), 1 + len(whole) // 20):
        cut = sum(len(event["choices"][0]["token_ids"]) for event in whole[:sent])
        *rest, rest_usage = server.stream(path, {**body, "resume_token_ids": [ids[:cut]]})
        assert [token for event in rest for token in event["choices"][0]["token_ids"]] == ids[cut:]
        assert message(whole[:sent] + rest) == message(whole)
        assert rest[-1]["choices"][0]["finish_reason"] == whole[-1]["choices"][0]["finish_reason"]
        assert rest_usage["usage"]["completion_tokens"] == usage["usage"]["completion_tokens"]
        assert "prompt_token_ids" not in rest[0]


def test_chat_resumes_with_the_logprobs_of_what_follows(server):
    path = "/v1/chat/completions"
    body = {**COMMON, "messages": HELLO, "max_tokens": 9, "ignore_eos": True, "logprobs": True}
    [whole] = server.json(path, body)["choices"]
    *rest, _ = server.stream(path, {**body, "resume_token_ids": [whole["token_ids"][:4]]})
    scores = [score for event in rest for score in event["choices"][0]["logprobs"]["content"]]
    assert scores == whole["logprobs"]["content"][4:]


def test_choices_resume_each_from_their_own_place(server):
    path, body = "/v1/completions", {**COMMON, "prompt": "x", "n": 3, "max_tokens": 20, "ignore_eos": True}
    ids = [choice["token_ids"] for choice in server.json(path, body)["choices"]]
    reply = server.json(path, {**body, "resume_token_ids": [[], ids[1][:7], ids[2]]})
    assert [choice["token_ids"] for choice in reply["choices"]] == [ids[0], ids[1][7:], []]
    assert reply["usage"]["completion_tokens"] == 60


def test_a_choice_that_had_met_its_stop_string_only_ends(server):
    body = {**COMMON, "prompt": "x", "choice": ["ab!cdef"], "stop": "!"}
    ids = server.json("/v1/completions", body)["choices"][0]["token_ids"]
    [choice] = server.json("/v1/completions", {**body, "resume_token_ids": [ids]})["choices"]
    assert (choice["text"], choice["token_ids"], choice["finish_reason"]) == ("", [], "stop")


def test_messages_resume_inside_an_open_block(server):
    body = {**COMMON, "messages": HELLO, "thinking": {"type": "disabled"}}
    body |= {
        "tools": [{"name": "weather", "input_schema": WEATHER}],
        "tool_choice": {"type": "tool", "name": "weather"},
    }
    whole = server.stream("/v1/messages", body)
    ids = [token for event in whole for token in event.get("token_ids", ())]
    rest = server.stream("/v1/messages", {**body, "resume_token_ids": [ids[:-9]]})
    kinds = [event["type"] for event in rest if event["type"] not in ("ping", "content_block_delta")]
    assert kinds == ["content_block_stop", "message_delta", "message_stop"]
    assert lasting(rest[-2]) == lasting(whole[-2]) and rest[-2]["usage"]["output_tokens"] == len(ids)


def test_generate_resumes_with_its_cumulative_text(server):
    body = {"text": "x", "sampling_params": {"max_new_tokens": 30, "seed": 2, "ignore_eos": True}}
    whole = server.json("/generate", body)
    last = server.stream("/generate", {**body, "resume_token_ids": [whole["output_ids"][:11]]})[-1]
    assert (last["text"], last["output_ids"]) == (whole["text"], whole["output_ids"])
