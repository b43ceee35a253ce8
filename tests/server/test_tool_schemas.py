"""Tools' and formats' schemas, through a server whose model knows nothing."""

import json

import jsonschema_rs
import pytest

from atomlike.frontend.chat_input import ChatInput
from atomlike.protocol.sampling import SamplingParams
from tests.server.tools import HELLO, TOOLS, WEATHER, input_processor

CHAT = "/v1/chat/completions"
STRICT = [{"type": "function", "function": {**TOOLS[0]["function"], "strict": True}}, TOOLS[1]]


def test_a_strict_call_that_the_model_begins_by_itself_follows_its_schema(server):
    # Random weights never open a call, so the request resumes from an answer that has just done so.
    begun = server.json("/tokenize", {"prompt": 'So.<tool_call>{"name": "weather"'})["tokens"]
    closer = server.json("/tokenize", {"prompt": "}"})["tokens"][0]
    body = {
        "messages": HELLO,
        "max_tokens": 150,
        "seed": 1,
        "resume_token_ids": [begun],
        "logit_bias": {closer: 9},
    }

    def arguments(tools):
        message = server.json(CHAT, body | {"tools": tools})["choices"][0]["message"]
        return message["tool_calls"][0]["function"]["arguments"]

    assert jsonschema_rs.is_valid(WEATHER, json.loads(arguments(STRICT)))
    assert "metric" not in arguments(TOOLS)


@pytest.mark.parametrize(
    ("tools", "choice", "has_grammar"),
    [(STRICT, None, True), (STRICT, "none", False), (TOOLS, "auto", False)],
)
def test_only_strict_tools_cost_a_grammar(tools, choice, has_grammar):
    inputs, conversation = input_processor(), ChatInput(messages=HELLO, tools=tools, tool_choice=choice)
    [processed] = inputs.make_requests(
        [inputs.encode_chat(conversation)], SamplingParams(), conversation=conversation
    )
    assert (processed.request.grammar is not None) == has_grammar


def test_keywords_that_llguidance_lacks_are_accepted_in_tools_and_in_formats(server):
    properties = {
        "id": {"type": "string", "format": "uuid4"},
        "mail": {"type": "string", "pattern": r"^(?!\.)[a-z.]{1,3}@[a-z]$"},
        "size": {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
        "wide": {"type": "integer", "exclusiveMaximum": 2**128},
        "counts": {"type": "object", "propertyNames": {"type": "string"}},
    }
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema, "strict": True}}]
    for fields in (
        {"tools": tools},
        {"tools": tools, "tool_choice": "required"},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}},
    ):
        reply = server.json(CHAT, {"messages": HELLO, "max_tokens": 2, "min_tokens": 2} | fields)
        assert reply["usage"]["completion_tokens"] == 2


def test_a_number_of_over_64_bits_may_be_in_a_schema_and_in_an_earlier_call(server):
    schema = {"type": "object", "properties": {"n": {"type": "integer", "maximum": 2**64}}}
    used = {
        "role": "assistant",
        "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {"n": 9**30}}],
    }
    tools = [{"name": "f", "input_schema": schema}]
    assert server.json("/v1/messages", {"messages": [*HELLO, used], "tools": tools, "max_tokens": 1})["usage"]
    tools = [{"type": "function", "name": "f", "parameters": schema}]
    text = {"format": {"type": "json_schema", "name": "f", "schema": schema}}
    reply = server.json(
        "/v1/responses", {"input": "?", "tools": tools, "text": text, "max_output_tokens": 16}
    )
    assert reply["tools"][0]["parameters"] == schema


def test_generate_takes_sglangs_ebnf(server):
    body = {
        "text": "x",
        "sampling_params": {"ebnf": 'root ::= "(" root ")" | "a"', "max_new_tokens": 200, "sampling_seed": 1},
    }
    assert server.json("/generate", body)["text"].strip("()") == "a"
