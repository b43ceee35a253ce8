"""/v1/responses on a real server, checked with the `openai` package's own types."""

import itertools
import json
import re

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseItemList

from tests.server.tools import FLAT_TOOLS, KEYS, SPEECH, TOOLS, refusal
from tests.support.responses import final_response, said

PATH = "/v1/responses"
NO_THINKING = {"reasoning": {"effort": "none"}}
EVERYTHING = {"input": "Hello", "tools": FLAT_TOOLS, "choice": [SPEECH]}
SAID = [("reasoning", "Hm 🙂."), ("message", "Let me see."), ("weather", '{"city": "Zürich"}'), ("now", "{}")]
PATCH = '*** Begin\n+print("é\\n🙂")\n'


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def custom_tool(syntax, definition):
    return {
        "type": "custom",
        "name": "go",
        "format": {"type": "grammar", "syntax": syntax, "definition": definition},
    }


def answer(server, **body):
    """Return the whole reply, after checking that the stream gives the same one."""
    body = {"input": "Hello", "seed": 1, "max_output_tokens": 400} | body
    whole, streamed = server.json(PATH, body), final_response(server.stream(PATH, body))
    Response.model_validate(whole)
    assert (said(streamed), streamed["status"]) == (said(whole), whole["status"])
    assert streamed["usage"]["output_tokens_details"] == whole["usage"]["output_tokens_details"]
    return whole


def prompt_of(server, **body):
    ids = server.json(PATH, body | {"max_output_tokens": 1, "return_token_ids": True})["prompt_token_ids"]
    return server.json("/detokenize", {"tokens": ids})["prompt"]


@pytest.fixture
def gpt(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def test_reasoning_text_and_calls_are_items_and_are_counted(server):
    response = answer(server, **EVERYTHING, metadata={"run": "7"}, instructions="Be brief.")
    assert said(response) == SAID and response["status"] == "completed"
    assert (response["metadata"], response["tools"]) == ({"run": "7"}, FLAT_TOOLS)
    usage = server.json(PATH, EVERYTHING | {"instructions": "Be brief."})["usage"]
    assert usage["output_tokens_details"]["reasoning_tokens"] == len(
        "Hm 🙂.".encode()
    )  # A token is a byte here.
    assert usage["input_tokens"] - 17 < usage["input_tokens_details"]["cached_tokens"] < usage["input_tokens"]


def test_a_reply_that_runs_out_of_tokens_is_incomplete_and_can_be_continued(server):
    speech = SPEECH.replace("Zürich", "#" * 500)
    response = answer(server, **EVERYTHING | {"choice": [speech]}, max_output_tokens=200)
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    assert [item["status"] for item in response["output"]] == ["completed", "completed", "incomplete"]
    assert "###" in prompt_of(server, previous_response_id=response["id"], input="Go on")


def test_a_reply_with_no_text_has_an_empty_message(server):
    assert said(answer(server, **NO_THINKING, choice=[""])) == [("message", "")]


def test_custom_tools_namespaces_and_tool_search_are_called_by_their_own_names(server):
    search = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
    tools = [{"type": "namespace", "name": "sky", "description": "Above", "tools": FLAT_TOOLS}, search]
    tools += [{"type": "custom", "name": "patch"}, {"type": "web_search", "external_web_access": False}]
    speech = call("patch", input=PATCH) + call("sky__now") + call("tool_search", query="tide")
    response = answer(server, tools=tools, choice=[speech], **NO_THINKING)
    assert said(response) == [("patch", PATCH), ("now", "{}"), ("tool_search_call", {"query": "tide"})]
    assert [(item["type"], item.get("namespace")) for item in response["output"][:2]] == [
        ("custom_tool_call", None),
        ("function_call", "sky"),
    ]
    assert response["tools"] == tools[:3]
    found = {"type": "tool_search_output", "call_id": "x", "tools": [{"type": "function", "name": "tide"}]}
    prompt = prompt_of(server, tools=tools, previous_response_id=response["id"], input=[found])
    assert all(
        part in prompt for part in ('"name": "tide"', '"sky__now"', "Above", '"query": "tide"', "*** Begin")
    )


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "weather"},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "weather"}]},
    ],
)
def test_tool_choice_forces_a_call(server, choice):
    response = answer(server, tools=FLAT_TOOLS, tool_choice=choice, parallel_tool_calls=False, **NO_THINKING)
    [(name, arguments)] = said(response)
    assert (name, list(json.loads(arguments))) == ("weather", ["city", "metric"])
    assert response["tool_choice"] == choice


@pytest.mark.parametrize(
    ("syntax", "definition"),
    [
        ("regex", r'go "\\[ab]{2}"\n'),
        ("lark", 'start: "go " QUOTE "\\\\" ("a".."b")~2 QUOTE LF\nQUOTE: /"/\n%import common.LF'),
    ],
)
def test_a_custom_tools_grammar_holds_a_model_that_knows_nothing(server, syntax, definition):
    tools = [custom_tool(syntax, definition)]
    forced = {"tool_choice": {"type": "custom", "name": "go"}, **NO_THINKING}
    [(_, text)] = said(answer(server, tools=tools, **forced))
    assert re.fullmatch(r'go "\\[ab]{2}"\n', text)
    prompt = prompt_of(server, input="x", tools=tools)
    assert json.dumps(definition)[1:-1] in prompt and '"pattern"' not in prompt


def test_vllms_truncation_applies(server):
    assert (
        answer(server, input="Hello " * 50, truncate_prompt_tokens=30, max_output_tokens=1)["usage"][
            "input_tokens"
        ]
        == 30
    )


def test_the_client_parses_structured_output(gpt):
    class Forecast(pydantic.BaseModel):
        rain: bool

    with gpt.responses.stream(model="tiny", input="Hello", text_format=Forecast, **NO_THINKING) as events:
        assert isinstance(events.get_final_response().output_parsed, Forecast)


def test_logprobs_are_those_of_the_messages_tokens(server):
    body = EVERYTHING | {"top_logprobs": 2, "include": ["message.output_text.logprobs"]}
    events = server.stream(PATH, body)
    [part] = final_response(events)["output"][1]["content"]
    assert "".join(score["token"] for score in part["logprobs"]) == "Let me see."
    assert {len(score["top_logprobs"]) for score in part["logprobs"]} == {2}
    deltas = [event for event in events if event["type"] == "response.output_text.delta"]
    assert [score for event in deltas for score in event["logprobs"]] == part["logprobs"]


def test_a_failure_inside_a_stream_reaches_the_client(server, gpt):
    schema = {"type": "object", "properties": {str(i): {} for i in range(600)}}
    body = {"model": "tiny", "input": "x", **NO_THINKING}
    body |= {"text": {"format": {"type": "json_schema", "name": "big", "schema": schema}}}
    *_, error, failed = server.stream(PATH, body)
    assert (error["param"], failed["response"]["error"]["code"]) == ("text.format", "invalid_prompt")
    with pytest.raises(openai.APIError, match=r"text\.format"):
        list(gpt.responses.create(**body, stream=True))


def test_an_id_a_reference_and_the_items_themselves_give_one_prompt(server):
    first = server.json(PATH, EVERYTHING | {"instructions": "Only once."})
    results = [
        {"type": "function_call_output", "call_id": item["call_id"], "output": f"Wet {i}"}
        for i, item in enumerate(first["output"][2:])
    ]
    [hello] = server.json(f"{PATH}/{first['id']}/input_items")["data"]
    references = [
        {"id": hello["id"]},
        *({"type": "item_reference", "id": item["id"]} for item in first["output"]),
    ]
    expected = prompt_of(server, input=[hello, *first["output"], *results])
    assert prompt_of(server, input=results, previous_response_id=first["id"]) == expected
    assert prompt_of(server, input=references + results) == expected
    assert all(text in expected for text in ("Hello", "Let me see.", "Zürich", '"now"', "Wet 0", "Wet 1"))
    assert "Only once." not in expected


def test_a_long_conversation_with_broken_text_is_stored_and_continued(server):
    text = "Half an emoji: \ud83d, NaN, and more. " * 2500  # It is prepared in another process.
    body = {"input": [{"role": "user", "content": text}], "max_output_tokens": 131000, "truncation": "auto"}
    body["input"].append({"role": "user", "content": "Short \ud83d NaN"})
    first = server.json(PATH, body | {"choice": ["Yes"], **NO_THINKING})
    assert first["usage"]["input_tokens"] < 72
    listed = server.json(f"{PATH}/{first['id']}/input_items?order=asc")["data"]
    assert [item["content"][0]["text"] for item in listed] == [item["content"] for item in body["input"]]
    body |= {"previous_response_id": first["id"], "input": "And?", "max_output_tokens": 130000}
    ids = server.json(PATH, body | {"choice": ["No"], "return_token_ids": True, **NO_THINKING})[
        "prompt_token_ids"
    ]
    prompt = server.json("/detokenize", {"tokens": ids})["prompt"]
    assert "Short \ufffd NaN" in prompt and "Yes" in prompt and "emoji" not in prompt


def test_the_client_retrieves_lists_and_deletes(server, gpt):
    items = [{"role": "assistant" if i % 2 else "user", "content": f"m{i}"} for i in range(5)]
    ask = {"model": "tiny", "input": items, "max_output_tokens": 2}
    first = gpt.responses.create(**ask)
    second = gpt.responses.create(**ask | {"input": "last"}, previous_response_id=first.id)
    assert gpt.responses.retrieve(first.id) == first
    listed = gpt.responses.input_items.list(first.id, limit=2)
    assert [item.content[0].text for item in listed] == ["m4", "m3", "m2", "m1", "m0"]
    ResponseItemList.model_validate(server.json(f"{PATH}/{second.id}/input_items"))
    gpt.responses.delete(first.id)
    assert "m0" in prompt_of(server, previous_response_id=second.id, input="x")
    for gone in (first.id, gpt.responses.create(**ask, store=False).id):
        for use in (gpt.responses.retrieve, gpt.responses.delete):
            with pytest.raises(openai.NotFoundError):
                use(gone)
        assert refusal(server, PATH, {"previous_response_id": gone}) == (404, "previous_response_id")


def test_paging_ends_even_if_items_share_an_id(gpt):
    items = [{"id": "__fake_id__", "role": "user", "content": f"m{i}"} for i in range(3)]
    response = gpt.responses.create(model="tiny", input=items, max_output_tokens=1)
    listed = gpt.responses.input_items.list(response.id, limit=1, order="asc")
    assert [item.content[0].text for item in itertools.islice(listed, 9)] == ["m0", "m1", "m2"]


def test_one_key_cannot_reach_anothers_responses(keyed):
    mine, other = ({"x-api-key": key} for key in KEYS)
    body = {"prompt_token_ids": [5, 6], "max_output_tokens": 1}
    response = json.loads(keyed.request(PATH, body, mine)[1])
    for path, fields in (
        (f"{PATH}/{response['id']}", None),
        (f"{PATH}/{response['id']}/input_items", None),
        (PATH, body | {"previous_response_id": response["id"]}),
    ):
        assert [keyed.request(path, fields, key)[0] for key in (mine, other)] == [200, 404]


def test_a_stream_resumes_from_any_token_with_the_same_items(server):
    body = EVERYTHING | {"request_id": "same", "created_at": 5, "return_token_ids": True, "seed": 3}
    body |= {"tools": [{"type": "custom", "name": "patch"}]}
    body |= {"choice": ["<think>Hm 🙂.</think>So." + call("patch", input=PATCH)]}
    whole = server.stream(PATH, body)
    cuts = [i + 1 for i, event in enumerate(whole[:-1]) if "token_ids" in event]
    for cut in cuts[:: 1 + len(cuts) // 12]:
        sent = [token for event in whole[:cut] for token in event.get("token_ids", ())]
        events = whole[:cut] + server.stream(PATH, body | {"resume_token_ids": [sent]})
        renumbered = [event | {"sequence_number": i} for i, event in enumerate(events)]
        assert final_response(renumbered)["output"] == whole[-1]["response"]["output"]


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"input": []}, "input"),
        ({"input": 5}, "input"),
        ({"input": [{}] * 20000}, "input"),
        ({"input": [{"role": "robot", "content": "x"}]}, "input[0].role"),
        ({"input": [{"role": "user"}]}, "input[0].content"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0]"),
        ({"input": [{"type": "web_search_call"}]}, "input[0].type"),
        ({"input": [{"type": "reasoning", "encrypted_content": "atomlike:!"}]}, "input[0].encrypted_content"),
        ({"tools": [{"type": "web_search"}]}, "tools[0]"),
        ({"tools": [*FLAT_TOOLS, {"type": "local_shell"}]}, "tools[2]"),
        ({"tools": [*FLAT_TOOLS, {"type": "custom", "name": "now"}]}, "tools[2].name"),
        ({"tools": FLAT_TOOLS, "tool_choice": {"type": "function", "name": "tide"}}, "tool_choice"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"top_logprobs": 99}, "top_logprobs"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt"),
        ({"prompt_logprobs": 0}, "prompt_logprobs"),
        ({"tools": [custom_tool("lark", "start: missing")]}, "tools[0].format.definition"),
        ({"tools": [custom_tool("regex", r"(a)\1")]}, "tools[0].format.definition"),
        ({"n": 2}, "n"),
        ({"previous_input_messages": [{"role": "user"}]}, "previous_input_messages"),
        ({"enable_response_messages": True}, "enable_response_messages"),
    ],
)
def test_a_refusal_names_its_field(server, body, field):
    assert refusal(server, PATH, {"input": "x"} | body) == (400, field)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"input": "x", "tools": TOOLS}, b"tools[0].name: is required"),
        ({"input": "x", "tools": FLAT_TOOLS, "tool_choice": TOOLS[0]}, b"tool_choice.name: is required"),
        (b'{"input": "a\nb"}', b"is not valid JSON: Invalid control character at: line 1 column 13"),
    ],
)
def test_a_common_mistake_is_explained(server, body, cause):
    status, reply = server.request(PATH, body)
    assert status == 400 and cause in reply
